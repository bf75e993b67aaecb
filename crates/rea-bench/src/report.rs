//! Figures and verdicts, printed alike for every benchmark.

/// The value below which `fraction` of the samples lie.
pub fn percentile(samples: &[f64], fraction: f64) -> Option<f64> {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    let rank = (sorted.len() as f64 * fraction) as usize;
    sorted.get(rank.min(sorted.len().checked_sub(1)?)).copied()
}

pub fn median(samples: &[f64]) -> Option<f64> {
    percentile(samples, 0.5)
}

pub fn verdict(is_met: bool) -> &'static str {
    if is_met { "met" } else { "MISSED" }
}
