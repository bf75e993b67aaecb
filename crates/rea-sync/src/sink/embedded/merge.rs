//! Which segments to merge, so that neither their number nor their deleted documents pile up.

use tantivy::SegmentMeta;
use tantivy::indexer::{MergeCandidate, MergePolicy};

/// Segments of like size, which are merged into one when there are enough of them.
struct Tier {
    below_docs: u32,
    merge_at: usize,
}

/// Small segments come with every commit and cost little to merge. Large ones come from loads, which
/// each merge slows by about as much as indexing its documents did, so they wait for more company.
/// Segments above the last tier are rewritten only to drop deleted documents.
const TIERS: [Tier; 4] = [
    Tier { below_docs: 128, merge_at: 10 },
    Tier { below_docs: 1_024, merge_at: 8 },
    Tier { below_docs: 32_768, merge_at: 24 },
    Tier { below_docs: 1_048_576, merge_at: 12 },
];

/// Spares the newest segments a rewrite at each commit when a few documents change all the time.
const TOLERATED_DELETES: u32 = 32;

#[derive(Debug)]
pub struct TieredMerges;

impl MergePolicy for TieredMerges {
    fn compute_merge_candidates(&self, segments: &[SegmentMeta]) -> Vec<MergeCandidate> {
        let mut merges = Vec::new();
        let mut members = TIERS.map(|_| Vec::new());
        for segment in segments {
            if segment.num_deleted_docs() > TOLERATED_DELETES.max(segment.max_doc() / 4) {
                merges.push(MergeCandidate(vec![segment.id()]));
            } else if let Some(tier) =
                TIERS.iter().position(|tier| segment.num_docs() < tier.below_docs)
            {
                members[tier].push(segment.id());
            }
        }
        let full = members.into_iter().zip(TIERS).filter(|(ids, tier)| ids.len() >= tier.merge_at);
        merges.extend(full.map(|(ids, _)| MergeCandidate(ids)));
        merges
    }
}
