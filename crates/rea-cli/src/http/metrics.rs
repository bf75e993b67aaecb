//! Each index's status, in Prometheus's text format.

use axum::extract::State;
use axum::http::header;
use axum::response::IntoResponse;
use prometheus::{GaugeVec, Opts, Registry, TEXT_FORMAT, TextEncoder};
use rea_sync::{IndexStatus, RebuildState};

use super::routes::{Refusal, Shared};

/// A name, its help, and its value for an index that has one.
type Gauge = (&'static str, &'static str, fn(&IndexStatus) -> Option<f64>);

const GAUGES: &[Gauge] = &[
    ("rea_index_working", "1 unless the index is retrying, blocked or misconfigured.", |index| {
        Some(index.state.is_working().into())
    }),
    ("rea_index_documents", "Documents that readers can find.", |index| {
        Some(index.documents as f64)
    }),
    ("rea_index_backlog", "Documents and links that are known to need work.", |index| {
        Some(index.backlog as f64)
    }),
    ("rea_index_lag_seconds", "How long the oldest unfinished work has waited.", |index| {
        Some(index.lag_seconds)
    }),
    ("rea_index_parked_documents", "Documents that could not be built or written.", |index| {
        Some(index.parked as f64)
    }),
    ("rea_index_generation", "The generation that readers use.", |index| {
        Some(index.generation.into())
    }),
    ("rea_source_retained_bytes", "WAL that the index's source keeps for rea.", |index| {
        Some(index.retained_bytes? as f64)
    }),
    (
        "rea_other_generation_working",
        "1 while the standby, or the last generation, is kept current.",
        |index| Some(index.other.as_ref()?.state.is_working().into()),
    ),
    ("rea_rebuild_running", "1 from the start of a rebuild until its switch.", |index| {
        Some(index.rebuild.is_some().into())
    }),
    ("rea_rebuild_stuck", "1 while a rebuild waits for a person.", |index| {
        let is_moving = |state| matches!(state, RebuildState::Filling | RebuildState::Retrying);
        Some(index.rebuild.as_ref().is_some_and(|rebuild| !is_moving(rebuild.state)).into())
    }),
    (
        "rea_rebuild_documents_left",
        "About how many documents a rebuild has yet to load.",
        |index| Some(index.rebuild.as_ref()?.progress.left as f64),
    ),
    ("rea_verify_compared_documents", "Documents that the last verification compared.", |index| {
        Some(index.verification.as_ref()?.compared as f64)
    }),
    ("rea_verify_missing_documents", "Documents that it found missing.", |index| {
        Some(index.verification.as_ref()?.missing.count as f64)
    }),
    ("rea_verify_stale_documents", "Documents that it found stale.", |index| {
        Some(index.verification.as_ref()?.stale.count as f64)
    }),
    ("rea_verify_orphaned_documents", "Documents that it found without a row.", |index| {
        Some(index.verification.as_ref()?.orphaned.count as f64)
    }),
    ("rea_verify_repaired", "1 if it repaired all that it found.", |index| {
        Some(index.verification.as_ref()?.repaired.into())
    }),
    ("rea_verify_duration_seconds", "How long it took.", |index| {
        Some(index.verification.as_ref()?.seconds)
    }),
    ("rea_verify_finished_timestamp_seconds", "When it ended.", |index| {
        Some(index.verification.as_ref()?.finished_at)
    }),
];

pub(super) async fn metrics(State(service): Shared) -> Result<impl IntoResponse, Refusal> {
    let text = encode(&service.status(&[]).await?).expect("the names are valid and distinct");
    Ok(([(header::CONTENT_TYPE, TEXT_FORMAT)], text))
}

fn encode(indexes: &[IndexStatus]) -> prometheus::Result<String> {
    let registry = Registry::new();
    for (name, help, value_of) in GAUGES {
        let gauge = GaugeVec::new(Opts::new(*name, *help), &["index"])?;
        for index in indexes {
            if let Some(value) = value_of(index) {
                gauge.with_label_values(&[&index.name]).set(value);
            }
        }
        registry.register(Box::new(gauge))?;
    }
    TextEncoder::new().encode_to_string(&registry.gather())
}
