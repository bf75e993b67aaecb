//! Whose fault a failed item of a bulk request is.
//!
//! A reason may quote the document's id and values, so only types and the start of a reason count.

use reqwest::StatusCode;
use serde_json::Value;

/// Parts of the types that code throws for a value, in a pipeline, a script or a parser.
const THROWN_FOR_A_VALUE: [&str; 13] = [
    "processor_exception",
    "script_exception",
    "pars",
    "x_content",
    "illegal_argument",
    "null_pointer",
    "class_cast",
    "arithmetic",
    "number_format",
    "date_time",
    "out_of_bounds",
    "no_such_element",
    "unsupported_operation",
];
/// Parts of the types that mean overload, whatever wraps them.
const OVERLOAD: [&str; 2] = ["circuit_breaking", "rejected_execution"];
/// Parts of the types that mean trouble with a shard, a disk or the cluster.
const OUTAGE: [&str; 10] = [
    "shard",
    "engine",
    "translog",
    "i_o_",
    "file_system",
    "closed",
    "node_",
    "cluster_",
    "connect",
    "timeout",
];
/// The types of a 400 that any document would get.
const ABOUT_THE_INDEX: [&str; 5] = [
    "index_closed_exception",
    "index_not_found_exception",
    "invalid_index_name_exception",
    "routing_missing_exception",
    "validation_exception",
];
/// The types with which a shard, having read one document, turns it down.
const FROM_THE_MAPPING: [&str; 3] =
    ["mapper_parsing_exception", "document_parsing_exception", "strict_dynamic_mapping_exception"];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Blame {
    Document,
    /// A document of the request. OpenSearch runs a pipeline over all of them at once, and may give
    /// one's failure to another, or to all.
    SomeDocument,
    /// The index names an ingest pipeline that does not exist.
    MissingPipeline,
    /// Also whatever is not known: that is retried, as an outage must never be parked.
    Engine,
}

impl Blame {
    pub fn of(status: StatusCode, error: &Value) -> Self {
        let (kind, reason) = (error["type"].as_str().unwrap_or_default(), error["reason"].as_str());
        let begins = |of_kind: &str, words: &str| {
            kind == of_kind && reason.is_some_and(|reason| reason.starts_with(words))
        };
        let involves = |parts: &[&str]| {
            std::iter::successors(Some(error), |error| error.get("caused_by"))
                .filter_map(|error| error["type"].as_str())
                .any(|kind| parts.iter().any(|part| kind.contains(part)))
        };
        if begins("illegal_argument_exception", "pipeline with id [") {
            return Self::MissingPipeline;
        }
        let is_a_documents = match status {
            StatusCode::BAD_REQUEST => {
                !ABOUT_THE_INDEX.contains(&kind)
                    && !begins("illegal_argument_exception", "no write index is defined")
            }
            StatusCode::INTERNAL_SERVER_ERROR => {
                (involves(&THROWN_FOR_A_VALUE) && !involves(&OUTAGE))
                    || begins("illegal_state_exception", "Pipeline processor configured")
                    || begins("illegal_state_exception", "Cycle detected for pipeline")
            }
            _ => false,
        };
        if !is_a_documents || involves(&OVERLOAD) {
            Self::Engine
        } else if FROM_THE_MAPPING.contains(&kind) {
            Self::Document
        } else {
            Self::SomeDocument
        }
    }
}
