//! Turns a parsed query into the engine's. Text goes only where no syntax is read in it.

use std::ops::Bound;

use serde_json::{Map, Value, json};

use super::mapping::MappedField;
use crate::sink::SinkError;
use crate::sink::engine::Result;
use crate::sink::engine::search::{Paths, has_words, is_number, is_under};
use crate::sink::syntax::{Node, Text};

/// The engine's default is 50 words that may end a phrase, and it drops the rest in silence.
const MAX_PHRASE_ENDINGS: usize = 500;

/// `None` stands for a clause with no words, such as `&`, which is left out of whatever holds it.
type Compiled = Result<Option<Value>>;
/// The fields that the enclosing `field:` names; `None` outside any.
type Scope<'a> = Option<&'a [&'a MappedField]>;

#[derive(PartialEq)]
enum Class {
    Text,
    Keyword,
    Number,
    Time,
    Boolean,
    Other,
}

fn class(field: &MappedField) -> Class {
    match field.kind.as_str() {
        "text" | "match_only_text" | "search_as_you_type" => Class::Text,
        "keyword" | "wildcard" => Class::Keyword,
        "long" | "integer" | "short" | "byte" | "unsigned_long" => Class::Number,
        "double" | "float" | "half_float" | "scaled_float" => Class::Number,
        "date" | "date_nanos" => Class::Time,
        "boolean" => Class::Boolean,
        _ => Class::Other,
    }
}

pub(super) fn compile(node: &Node, fields: &[MappedField], paths: &Paths) -> Result<Value> {
    let compiler = Compiler { fields: fields.iter().collect(), paths };
    Ok(compiler.node(node, None)?.unwrap_or_else(|| any(Vec::new())))
}

struct Compiler<'a> {
    fields: Vec<&'a MappedField>,
    paths: &'a Paths,
}

impl Compiler<'_> {
    fn node(&self, node: &Node, scope: Scope) -> Compiled {
        let fields = scope.unwrap_or(&self.fields);
        Ok(match node {
            Node::Anything if scope.is_none() => Some(json!({ "match_all": {} })),
            Node::Anything => {
                Some(in_any(fields, |field| Some(json!({ "exists": { "field": field.path } }))))
            }
            Node::Text(text) => text_in(text, fields, scope.is_some()),
            Node::Range(low, high) => Some(range_in(low, high, fields)?),
            Node::Field { name, inner, as_text } => {
                let mut named = self.fields.clone();
                named.retain(|field| is_under(&field.name, name));
                if named.is_empty() {
                    return Ok(text_in(self.paths.instead(name, as_text.as_ref())?, fields, false));
                }
                // Leaving out `title:?` would answer as if it held for every document.
                Some(self.node(inner, Some(&named))?.unwrap_or_else(|| any(Vec::new())))
            }
            Node::Not(excluded) => {
                self.node(excluded, scope)?.map(|query| json!({ "bool": { "must_not": query } }))
            }
            Node::All(nodes) => {
                self.each(nodes, scope)?.map(|all| json!({ "bool": { "must": all } }))
            }
            Node::Any(nodes) => self.each(nodes, scope)?.map(any),
        })
    }

    fn each(&self, nodes: &[Node], scope: Scope) -> Result<Option<Vec<Value>>> {
        let queries = nodes.iter().filter_map(|node| self.node(node, scope).transpose());
        Ok(Some(queries.collect::<Result<Vec<_>>>()?).filter(|queries| !queries.is_empty()))
    }
}

fn any(queries: Vec<Value>) -> Value {
    if queries.is_empty() {
        return json!({ "match_none": {} });
    }
    json!({ "bool": { "should": queries } })
}

fn in_any(fields: &[&MappedField], query: impl Fn(&MappedField) -> Option<Value>) -> Value {
    let reaching = |field: &&MappedField| {
        let query = query(field)?;
        Some(match &field.nested_in {
            Some(path) => json!({ "nested": { "path": path, "query": query } }),
            None => query,
        })
    };
    any(fields.iter().filter_map(reaching).collect())
}

fn text_in(text: &Text, fields: &[&MappedField], is_named: bool) -> Option<Value> {
    let Text { text: words, is_quoted, is_prefix } = text;
    let is_one_word =
        !is_quoted && words.chars().all(|letter| letter.is_alphanumeric() && letter < '\u{e00}');
    let query = |field: &MappedField| {
        let (verb, terms) = match (class(field), is_prefix) {
            (Class::Text, false) => ("match_phrase", json!(words)),
            (Class::Text, true) if is_one_word => ("match_bool_prefix", json!(words)),
            (Class::Text, true) => (
                "match_phrase_prefix",
                json!({ "query": words, "max_expansions": MAX_PHRASE_ENDINGS }),
            ),
            (Class::Keyword, _) => (
                if *is_prefix { "prefix" } else { "term" },
                json!({ "value": words, "case_insensitive": true }),
            ),
            (Class::Number, false) if is_number(words) => {
                ("match", json!({ "query": words, "lenient": true }))
            }
            (Class::Boolean, false) if matches!(words.as_str(), "true" | "false") => {
                ("term", json!(words))
            }
            (Class::Time, false) if is_named || words.contains('-') => {
                let bound = Bound::Included(words.clone());
                ("range", limits(&bound, &bound, Class::Time)?)
            }
            _ => return None,
        };
        Some(json!({ verb: { &field.path: terms } }))
    };
    has_words(text).then(|| in_any(fields, query))
}

fn range_in(low: &Bound<String>, high: &Bound<String>, fields: &[&MappedField]) -> Result<Value> {
    if fields.iter().all(|field| limits(low, high, class(field)).is_none()) {
        return Err(SinkError::BadQuery(
            "a range needs a field that is mapped as a number or a date, and bounds like 9.99, \
             2021-03-01 or 2021-03-01T10:00:00Z to match"
                .into(),
        ));
    }
    let query = |field: &MappedField| {
        Some(json!({ "range": { &field.path: limits(low, high, class(field))? } }))
    };
    Ok(in_any(fields, query))
}

/// `None` unless both bounds are of this class.
fn limits(low: &Bound<String>, high: &Bound<String>, class: Class) -> Option<Value> {
    let mut limits = Map::new();
    let value = match class {
        Class::Number => |text: &str| is_number(text).then(|| text.to_owned()),
        Class::Time => {
            limits.insert("format".into(), "strict_date_optional_time".into());
            period
        }
        _ => return None,
    };
    for (bound, [included, excluded]) in [(low, ["gte", "gt"]), (high, ["lte", "lt"])] {
        match bound {
            Bound::Included(text) => limits.insert(included.into(), value(text)?.into()),
            Bound::Excluded(text) => limits.insert(excluded.into(), value(text)?.into()),
            Bound::Unbounded => None,
        };
    }
    Some(limits.into())
}

/// A year, a month or a date is rounded, so that a bound takes in or leaves out all of it.
fn period(text: &str) -> Option<String> {
    let (first_day, unit) = match text.len() {
        4 => (format!("{text}-01-01"), "||/y"),
        7 => (format!("{text}-01"), "||/M"),
        10 => (text.to_owned(), "||/d"),
        _ => (text.to_owned(), ""),
    };
    let is_time = first_day.parse::<jiff::civil::DateTime>().is_ok()
        || first_day.parse::<jiff::Timestamp>().is_ok();
    (is_time && first_day.get(4..5) == Some("-")).then(|| first_day + unit)
}
