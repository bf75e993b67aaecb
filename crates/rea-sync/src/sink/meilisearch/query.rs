//! Turns a parsed query into a search. Meilisearch takes one list of words, all in one set of
//! fields, and one filter. What does not fit that is refused, rather than answered wrongly.

use std::ops::Bound;

use serde::Deserialize;
use serde_json::{Value, json};

use super::keys::PART_FIELD;
use crate::sink::SinkError;
use crate::sink::engine::Result;
use crate::sink::engine::search::{Paths, has_words, is_number, is_under};
use crate::sink::syntax::{Node, Text};

#[derive(Deserialize)]
pub(super) struct Attributes {
    #[serde(rename = "searchableAttributes")]
    searchable: Vec<String>,
    #[serde(rename = "filterableAttributes")]
    filterable: Vec<String>,
}

impl Attributes {
    pub fn hide_own(&mut self) {
        self.filterable.retain(|name| name != PART_FIELD);
    }

    pub fn paths(&self) -> Paths {
        let only_filterable = self.filterable.iter().filter(|name| !self.searchable.contains(name));
        Paths::new(self.searchable.iter().chain(only_filterable).cloned())
    }

    /// The searchable fields that `name` stands for. It may lead into one, or be any if all are.
    fn searchable_under(&self, name: &str) -> Vec<String> {
        if self.searchable.iter().any(|known| known == "*" || is_inside(name, known)) {
            return vec![name.into()];
        }
        self.searchable.iter().filter(|path| is_under(path, name)).cloned().collect()
    }

    /// The filterable fields that `name` stands for, unless it has others too.
    fn filterable_under(&self, name: &str) -> Option<Vec<&String>> {
        let found: Vec<_> = self.filterable.iter().filter(|path| is_under(path, name)).collect();
        let mut searchable = self.searchable.iter().filter(|path| is_under(path, name));
        (!found.is_empty() && searchable.all(|path| found.contains(&path))).then_some(found)
    }
}

fn is_inside(path: &str, name: &str) -> bool {
    path.len() > name.len() && is_under(path, name)
}

struct Search<'a> {
    attributes: &'a Attributes,
    paths: &'a Paths,
    words: Vec<String>,
    /// The fields that the words are looked for in; none stands for all.
    within: Vec<String>,
    filters: Vec<String>,
    has_wordless_text: bool,
}

pub(super) fn compile(node: &Node, attributes: &Attributes, paths: &Paths) -> Result<Value> {
    let (words, within, filters) = Default::default();
    let mut search = Search { attributes, paths, words, within, filters, has_wordless_text: false };
    search.require(node, &[])?;
    if search.has_wordless_text && search.words.is_empty() && search.filters.is_empty() {
        search.filters.push(format!("{PART_FIELD} < 0"));
    }
    let within = Some(search.within).filter(|within| !within.is_empty());
    Ok(json!({
        "q": search.words.join(" "),
        "matchingStrategy": "all",
        "attributesToSearchOn": within,
        "filter": search.filters,
    }))
}

impl Search<'_> {
    fn require(&mut self, node: &Node, within: &[String]) -> Result<()> {
        if let Some(filter) = self.filter(node, &[]).filter(|_| within.is_empty()) {
            self.filters.push(filter);
            return Ok(());
        }
        match node {
            Node::Anything if within.is_empty() => Ok(()),
            Node::Text(text) => self.require_text(text, within),
            Node::All(nodes) => nodes.iter().try_for_each(|node| self.require(node, within)),
            Node::Field { name, inner, as_text } => match self.attributes.searchable_under(name) {
                named if !named.is_empty() => self.require(inner, &named),
                _ if self.attributes.filterable_under(name).is_some() => Err(needs_a_filter()),
                _ => self.require_text(self.paths.instead(name, as_text.as_ref())?, &[]),
            },
            _ => Err(needs_a_filter()),
        }
    }

    fn require_text(&mut self, text: &Text, within: &[String]) -> Result<()> {
        if !has_words(text) {
            self.has_wordless_text = true;
            return Ok(());
        }
        if !self.words.is_empty() && self.within != within {
            return Err(SinkError::BadQuery(
                "Meilisearch looks for all words in the same fields; name one text field for all of \
                 them, as in title:(let rock), or none"
                    .into(),
            ));
        }
        self.within = within.into();
        // To the engine a quote begins a phrase, and to later versions a minus excludes.
        let words = text.text.replace('"', " ");
        self.words.push(match text.is_quoted && !text.is_prefix {
            true => format!("\"{words}\""),
            false => words.trim_start_matches('-').into(),
        });
        Ok(())
    }

    /// `None` unless all of `node` is about filterable fields. `fields` are those of the enclosing `field:`.
    fn filter(&self, node: &Node, fields: &[&String]) -> Option<String> {
        let joined = |nodes: &[Node], operator: &str| {
            let each = nodes.iter().map(|node| self.filter(node, fields));
            Some(format!("({})", each.collect::<Option<Vec<_>>>()?.join(operator)))
        };
        let in_any = |condition: &dyn Fn(&str) -> Option<String>| {
            let each = fields.iter().map(|field| condition(&quoted(field)));
            let each = each.collect::<Option<Vec<_>>>().filter(|each| !each.is_empty())?;
            Some(format!("({})", each.join(" OR ")))
        };
        match node {
            Node::Field { name, inner, .. } => {
                self.filter(inner, &self.attributes.filterable_under(name)?)
            }
            Node::Not(excluded) => Some(format!("NOT {}", self.filter(excluded, fields)?)),
            Node::All(nodes) => joined(nodes, " AND "),
            Node::Any(nodes) => joined(nodes, " OR "),
            Node::Anything => in_any(&|field| Some(present(field))),
            Node::Text(text) if text.is_prefix => None,
            Node::Text(text) => in_any(&|field| Some(format!("{field} = {}", quoted(&text.text)))),
            Node::Range(low, high) => in_any(&|field| range(field, low, high)),
        }
    }
}

fn present(field: &str) -> String {
    format!("{field} EXISTS AND {field} IS NOT NULL AND {field} IS NOT EMPTY")
}

/// As one condition, since in a list one value could meet each bound of two.
fn range(field: &str, low: &Bound<String>, high: &Bound<String>) -> Option<String> {
    let limit = |bound: &Bound<String>, inward: fn(f64) -> f64, open: f64| match bound {
        Bound::Included(text) | Bound::Excluded(text) if !is_number(text) => None,
        Bound::Included(text) => text.parse().ok(),
        Bound::Excluded(text) => text.parse().ok().map(inward),
        Bound::Unbounded => Some(open),
    };
    let (low, high) = (limit(low, f64::next_up, f64::MIN)?, limit(high, f64::next_down, f64::MAX)?);
    Some(format!("{field} \"{low:e}\" TO \"{high:e}\""))
}

fn quoted(text: &str) -> String {
    format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\""))
}

fn needs_a_filter() -> SinkError {
    SinkError::BadQuery(
        "in Meilisearch, OR, NOT, `field:*` and ranges work only on filterable fields, and ranges only \
         on numbers; search for plain words, or add the field to `filterableAttributes` in the \
         index's `mapping`"
            .into(),
    )
}
