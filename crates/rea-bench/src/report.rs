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

/// For rea's figure divided by a peer's.
#[cfg(feature = "sync")]
#[derive(Clone, Copy)]
pub enum Target {
    AtLeast(f64),
    AtMost(f64),
}

#[cfg(feature = "sync")]
impl Target {
    pub fn judge(self, ratio: f64) -> String {
        let (bound, target, is_met) = match self {
            Self::AtLeast(target) => ("least", target, ratio >= target),
            Self::AtMost(target) => ("most", target, ratio <= target),
        };
        format!("{ratio:.2}x; target at {bound} {target}x: {}", verdict(is_met))
    }
}
