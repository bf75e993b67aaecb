//! The settings and mappings that an index should have, and reading back those that it has.

use std::collections::HashSet;

use serde_json::{Map, Value, json};

use super::generation::FORMAT;
use crate::plan::{ColumnKind, RESERVED_FIELD};
use crate::sink::engine::{Field, Owner, short_digest};

/// The real id, which unlike `_id` can be sorted by, and be of any length.
pub(super) const ID_FIELD: &str = "_rea.id";
/// Untyped fields are stored and not indexed, so that no value can conflict with another. The words
/// in each are indexed under this.
const TEXT_PREFIX: &str = "_rea.text.";

/// No document may have these at its top, in one engine or the other.
const METADATA_FIELDS: [&str; 15] = [
    "_data_stream_timestamp",
    "_doc_count",
    "_feature",
    "_field_names",
    "_id",
    "_ignored",
    "_ignored_source",
    "_index",
    "_nested_path",
    "_routing",
    "_seq_no",
    "_source",
    "_tier",
    "_tsid",
    "_version",
];
const DEFAULT_ANALYZER: &str = "index.analysis.analyzer.default";
const DEFAULT_FIELD_LIMIT: usize = 1_000;
const DEFAULT_DEPTH_LIMIT: usize = 20;
/// The most letters that always fit a Lucene term.
const MAX_KEYWORD_CHARS: usize = 8_191;

pub(super) struct Mapping {
    /// In the form in which the engine returns them: flat, and as text.
    pub settings: Map<String, Value>,
    pub mappings: Value,
    pub digest: String,
    is_derived: bool,
}

impl Mapping {
    pub fn new(
        fields: &[Field],
        own: Option<&Map<String, Value>>,
        owner: &Owner,
        index: &str,
    ) -> Result<Self, String> {
        let mut top = fields.iter().map(|field| field.path[0].as_str());
        if let Some(name) = top.find(|name| METADATA_FIELDS.contains(name)) {
            return Err(format!(
                "the engine reserves the field name `{name}`; leave it out of `fields`, and rename it \
                 with a line such as computed = {{ {} = \"{name}\" }}",
                &name[1..]
            ));
        }
        let untyped = fields.iter().filter(|field| own.is_none() && field.is_untyped());
        let mut whole = own.map_or_else(|| derived(fields), |own| own.clone().into());
        let (mut settings, mut mappings) = (Map::new(), whole["mappings"].take());
        flatten("", &whole["settings"], &mut settings);
        if !settings.keys().any(|key| key.starts_with(&format!("{DEFAULT_ANALYZER}."))) {
            let folding =
                json!({ "tokenizer": "standard", "filter": ["lowercase", "asciifolding"] });
            flatten("", &json!({ DEFAULT_ANALYZER: folding }), &mut settings);
        }

        let notes = &mut mappings["properties"][RESERVED_FIELD];
        *notes = json!({ "properties": { "id": { "type": "keyword" } } });
        for field in untyped {
            notes["properties"]["text"]["properties"][field.dotted()] = json!({ "type": "text" });
        }
        let digest = short_digest(json!([settings, mappings]).to_string());
        mappings["_meta"]["rea"] = json!({
            "format": FORMAT,
            "deployment": owner.deployment,
            "database": owner.database,
            "index": index,
            "mapping": digest,
        });
        Ok(Self { settings, mappings, digest, is_derived: own.is_none() })
    }

    /// For creating an index.
    pub fn body(&self) -> Value {
        json!({ "settings": self.settings, "mappings": self.mappings })
    }

    /// The message for a mapping that the engine does not take.
    pub fn unfit(&self, reason: &str) -> String {
        let fix = match self.is_derived {
            true => "rename the field with `computed`, or write a `mapping` file",
            false => "correct the `mapping` file",
        };
        format!("the mapping is refused ({reason}); {fix}")
    }
}

fn derived(fields: &[Field]) -> Value {
    let mut mappings =
        if fields.is_empty() { of_any_fields() } else { json!({ "dynamic": false }) };
    for field in fields {
        *field.path.iter().fold(&mut mappings, |object, name| &mut object["properties"][name]) =
            of_kind(field.kind);
    }
    // rea refreshes whenever it has written.
    let mut settings = json!({ "refresh_interval": "30s" });
    // Each object on a path counts as a field, and again under `_rea.text`.
    let depths = || fields.iter().map(|field| field.dotted().split('.').count() + 2);
    let (count, depth) = (2 * depths().sum::<usize>(), depths().max().unwrap_or(0));
    if count > DEFAULT_FIELD_LIMIT {
        settings["mapping.total_fields.limit"] = count.into();
    }
    if depth > DEFAULT_DEPTH_LIMIT {
        settings["mapping.depth.limit"] = depth.into();
    }
    json!({ "settings": settings, "mappings": mappings })
}

/// For documents that are supplied. The engine's own guesses would make a price whose first value
/// is whole an integer, and a text whose first value looks like a date reject all others.
fn of_any_fields() -> Value {
    let template = |(found, kind): (&str, ColumnKind)| json!({ found: { "match_mapping_type": found, "mapping": of_kind(kind) } });
    let kinds =
        [("string", ColumnKind::Text), ("long", ColumnKind::Float), ("double", ColumnKind::Float)];
    json!({ "date_detection": false, "dynamic_templates": kinds.map(template) })
}

/// A value beyond a type's range, such as a year of five digits, stays in the document and is not indexed.
fn of_kind(kind: ColumnKind) -> Value {
    match kind {
        ColumnKind::Boolean => json!({ "type": "boolean" }),
        ColumnKind::Integer => json!({ "type": "long", "ignore_malformed": true }),
        ColumnKind::Decimal | ColumnKind::Float => {
            json!({ "type": "double", "ignore_malformed": true })
        }
        ColumnKind::Text => json!({ "type": "text" }),
        ColumnKind::Label => json!({ "type": "keyword", "ignore_above": MAX_KEYWORD_CHARS }),
        ColumnKind::Date | ColumnKind::Timestamp => {
            json!({ "type": "date", "format": "strict_date_optional_time", "ignore_malformed": true })
        }
        ColumnKind::Plain | ColumnKind::Json | ColumnKind::Binary => {
            json!({ "type": "object", "enabled": false })
        }
    }
}

/// The engine takes `"false"` for `false`, and `"2"` for `2`.
fn text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), String::from)
}

fn flatten(path: &str, value: &Value, flat: &mut Map<String, Value>) {
    let value = match value {
        Value::Null => return,
        Value::Object(inner) => {
            return inner.iter().for_each(|(key, v)| flatten(&format!("{path}.{key}"), v, flat));
        }
        Value::Array(items) => items.iter().map(text).collect(),
        other => text(other).into(),
    };
    flat.insert(format!("index.{}", path.strip_prefix(".index.").unwrap_or(&path[1..])), value);
}

/// Those of `fields` whose words an index with these mappings takes under `_rea.text`.
pub(super) fn copied_fields(fields: &[Field], mappings: &Value) -> Vec<Field> {
    let mapped: HashSet<_> = mapped_fields(mappings).into_iter().map(|field| field.path).collect();
    let is_copied = |field: &&Field| mapped.contains(&format!("{TEXT_PREFIX}{}", field.dotted()));
    fields.iter().filter(is_copied).cloned().collect()
}

/// `visit` also gets the innermost field of type `nested` that each is in.
fn for_each_field<'a>(
    mappings: &'a Value,
    mut visit: impl FnMut(String, &'a Value, Option<String>),
) {
    let mut objects = vec![(String::new(), mappings, None)];
    while let Some((prefix, object, nested_in)) = objects.pop() {
        let inner = ["properties", "fields"].map(|key| object[key].as_object());
        for (name, field) in inner.into_iter().flatten().flatten() {
            let path = format!("{prefix}{name}");
            let nested_in =
                if field["type"] == "nested" { Some(path.clone()) } else { nested_in.clone() };
            objects.push((format!("{path}."), field, nested_in.clone()));
            visit(path, field, nested_in);
        }
    }
}

/// A field that can be searched.
pub(super) struct MappedField {
    /// As a query names it.
    pub name: String,
    pub path: String,
    pub kind: String,
    /// The innermost field of type `nested` that it is in.
    pub nested_in: Option<String>,
}

pub(super) fn mapped_fields(mappings: &Value) -> Vec<MappedField> {
    let mut found = Vec::new();
    for_each_field(mappings, |path, field, nested_in| {
        let kind = field["type"].as_str().unwrap_or("object");
        if !matches!(kind, "object" | "nested") && field["index"] != false && path != ID_FIELD {
            let name = path.strip_prefix(TEXT_PREFIX).unwrap_or(&path).into();
            found.push(MappedField { name, path, kind: kind.into(), nested_in });
        }
    });
    found
}
