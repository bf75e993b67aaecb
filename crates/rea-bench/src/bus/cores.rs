//! How far apart two cores are now. A virtual machine's cores move, and every result moves with them.

use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

const ROUND_TRIPS: u32 = 500;
const ROUNDS: u32 = 8;
/// Cores that share a cache answer in about 85 ns; others in about 400.
const NEAR: Duration = Duration::from_nanos(220);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Distance {
    Near,
    Far,
}

pub fn distance() -> Distance {
    let cores = core_affinity::get_core_ids().unwrap_or_default();
    let [first, second, ..] = cores[..] else { return Distance::Near };
    let ball = AtomicU32::new(0);
    let hit = |turn: u32| {
        #[expect(clippy::missing_spin_loop, reason = "the pause would be part of what is timed")]
        while ball.load(Ordering::Acquire) != turn {}
        ball.store(turn + 1, Ordering::Release);
    };
    let quickest_round = std::thread::scope(|scope| {
        scope.spawn(|| {
            core_affinity::set_for_current(second);
            (0..ROUNDS * ROUND_TRIPS).for_each(|trip| hit(2 * trip + 1));
        });
        let server = scope.spawn(|| {
            core_affinity::set_for_current(first);
            let time_round = |round| {
                let began = Instant::now();
                (0..ROUND_TRIPS).for_each(|trip| hit(2 * (round * ROUND_TRIPS + trip)));
                began.elapsed()
            };
            (0..ROUNDS).map(time_round).min().unwrap_or_default()
        });
        server.join().expect("the probe does not panic")
    });
    if quickest_round / ROUND_TRIPS < NEAR { Distance::Near } else { Distance::Far }
}
