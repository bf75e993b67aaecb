//! Each index's status, in Prometheus's text format.

use axum::Extension;
use axum::extract::State;
use axum::http::header;
use axum::response::IntoResponse;
use prometheus::{GaugeVec, Opts, Registry, TEXT_FORMAT, TextEncoder};
use rea_sync::{IndexState, IndexStatus, RebuildState};

use super::access::Shared;
use super::refusal::Refusal;
use super::tokens::Caller;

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
    (
        "rea_index_backlog_bytes",
        "What its work and its parked documents take in the log.",
        |index| Some(index.backlog_bytes as f64),
    ),
    ("rea_index_backlog_budget_bytes", "What they may take.", |index| {
        Some(index.backlog_budget_bytes as f64)
    }),
    ("rea_index_paused", "1 while the index is paused.", |index| {
        Some((index.state == IndexState::Paused).into())
    }),
    ("rea_index_alert", "1 if it may be wrong, and has no source to be mended from.", |index| {
        Some(index.alert.is_some().into())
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
    (
        "rea_source_unpublished_changes",
        "Row changes of the index's source that wait to be published.",
        |index| Some(index.unpublished? as f64),
    ),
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
        let is_moving = |state| {
            matches!(
                state,
                RebuildState::Filling | RebuildState::Receiving | RebuildState::Retrying
            )
        };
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

pub(super) async fn metrics(
    State(api): Shared,
    Extension(caller): Extension<Caller>,
) -> Result<impl IntoResponse, Refusal> {
    let text = encode(&caller.status(&api, &[]).await?).expect("the names are valid and distinct");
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
    let help = "1, for joining an index's metrics with its tenant.";
    let tenants = GaugeVec::new(Opts::new("rea_index_tenant", help), &["index", "tenant"])?;
    for (index, tenant) in indexes.iter().filter_map(|it| Some((&it.name, it.tenant.as_ref()?))) {
        tenants.with_label_values(&[index, tenant]).set(1.0);
    }
    registry.register(Box::new(tenants))?;
    TextEncoder::new().encode_to_string(&registry.gather())
}
