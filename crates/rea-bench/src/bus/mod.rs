//! The bus's throughput, beside channels wired up as buses.

mod cores;
mod latency;
mod matching;
mod peers;
mod rea;
mod workload;

use std::time::Duration;

use anyhow::ensure;

use crate::report::{median, verdict};
use cores::Distance;
pub use latency::{compare_latency, time_beside_blockers};
pub use matching::compare_matching;
pub use workload::Workload;
use workload::{Message, OnHeap, Plain, Twist};

/// How long one run took, and the sum of what its subscribers counted.
struct Run {
    took: Duration,
    sum: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    Rea,
    Peer,
    /// Shown for scale: it is no bus.
    Baseline,
}

type Runner = Box<dyn Fn(&Workload, usize) -> Run>;

struct Contestant {
    name: &'static str,
    role: Role,
    /// The same contestant under each of its settings, with a description.
    settings: Vec<(String, Runner)>,
}

/// A sample should last this long: enough to even out, too short for the cores to move often.
const SAMPLE_SECONDS: f64 = 0.15;
const TRIAL_SECONDS: f64 = 0.05;
const FIRST_TRIAL_DELIVERIES: usize = 100_000;

/// Returns events a second.
fn measure(workload: &Workload, runner: &Runner, events: usize) -> anyhow::Result<f64> {
    let events = workload.round(events);
    let run = runner(workload, events);
    ensure!(run.sum == workload.expected_sum(events), "{}: events were lost", workload.name);
    Ok(events as f64 / run.took.as_secs_f64())
}

/// Tries every setting, and returns the quickest with its rate.
fn best_setting<'a>(
    workload: &Workload,
    contestant: &'a Contestant,
) -> anyhow::Result<(&'a (String, Runner), f64)> {
    let mut best = (&contestant.settings[0], 0.0);
    for setting in &contestant.settings {
        let rough =
            measure(workload, &setting.1, FIRST_TRIAL_DELIVERIES / workload.subscribers_per_topic)?;
        let rate = measure(workload, &setting.1, (rough * TRIAL_SECONDS) as usize)?;
        if rate > best.1 {
            best = (setting, rate);
        }
    }
    Ok(best)
}

fn contestants<M: Message>(workload: &Workload, only_rea: bool) -> Vec<Contestant> {
    let peers = if only_rea { Vec::new() } else { peers::contestants::<M>(workload) };
    std::iter::once(rea::contestant::<M>()).chain(peers).collect()
}

pub fn compare(workload: &Workload, samples: u32, only_rea: bool) -> anyhow::Result<()> {
    let contestants = match workload.twist {
        Twist::Heap => contestants::<OnHeap>(workload, only_rea),
        _ => contestants::<Plain>(workload, only_rea),
    };
    let chosen = contestants.iter().map(|contestant| best_setting(workload, contestant));
    let chosen = chosen.collect::<anyhow::Result<Vec<_>>>()?;

    // By contestant, then by distance. Contestants take turns, so that all meet the same machine.
    let mut rates = vec![[Vec::new(), Vec::new()]; contestants.len()];
    for _ in 0..samples {
        for (((_, runner), trial_rate), rates) in chosen.iter().zip(&mut rates) {
            let before = cores::distance();
            let rate = measure(workload, runner, (trial_rate * SAMPLE_SECONDS) as usize)?;
            if cores::distance() == before {
                rates[before as usize].push(rate * workload.units_per_event() / 1e6);
            }
        }
    }

    println!("\n{}: {}", workload.name, workload.description);
    println!(
        "  {:<34}{:>14}{:>14}  best setting",
        "millions a second (samples)", "cores near", "cores far"
    );
    for ((contestant, ((setting, _), _)), rates) in contestants.iter().zip(&chosen).zip(&rates) {
        let [near, far] = rates.each_ref().map(|rates| {
            median(rates).map_or("-".into(), |rate| format!("{rate:.1} ({})", rates.len()))
        });
        println!("  {:<34}{near:>14}{far:>14}  {setting}", contestant.name);
    }
    for distance in [Distance::Near, Distance::Far] {
        let medians = |role| {
            let of_role = contestants.iter().zip(&rates).filter(move |(c, _)| c.role == role);
            of_role.map(|(_, rates)| median(&rates[distance as usize])).collect::<Option<Vec<_>>>()
        };
        // A verdict needs every peer to have been seen in this state.
        let best = |role| medians(role)?.into_iter().max_by(f64::total_cmp);
        if let (Some(rea), Some(peer)) = (best(Role::Rea), best(Role::Peer)) {
            let (ratio, target) = (rea / peer, workload.target);
            println!(
                "  {distance:?}: {ratio:.1}x the best bus; target {target}x: {}",
                verdict(ratio >= target)
            );
        }
    }
    Ok(())
}
