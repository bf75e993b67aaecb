//! The time from publishing an event to its handler, at a steady rate.

use std::sync::mpsc;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use rea_bus::{Bus, Overflow};

use super::rea::PATIENCE;
use crate::report::{median, percentile, verdict};

/// 64 bytes.
type Stamped = (Instant, [u64; 6]);

const EVENTS: u32 = 30_000;
const INTERVAL: Duration = Duration::from_micros(10);
const BLOCKING: Duration = Duration::from_millis(20);
const TARGET_BESIDE_BLOCKERS_MICROS: f64 = 5_000.0;

fn publish_steadily(interval: Duration, publish: impl Fn(Stamped)) {
    let began = Instant::now();
    for number in 0..EVENTS {
        while began.elapsed() < interval * number {
            std::hint::spin_loop();
        }
        publish((Instant::now(), [0; 6]));
    }
}

fn micros_since((sent, _): &Stamped) -> f64 {
    sent.elapsed().as_secs_f64() * 1e6
}

fn through_rea(interval: Duration, blockers: usize) -> anyhow::Result<Vec<f64>> {
    let (bus, (done, all)) = (Bus::new(), mpsc::channel());
    for _ in 0..blockers {
        let builder = bus.subscribe::<Stamped>("shop.order").buffer(1, Overflow::DropNewest);
        builder
            .filter(|event| u128::from(event.id()) % 100 == 0)
            .handle(|_| std::thread::sleep(BLOCKING))?
            .detach();
    }
    let mut micros = Vec::with_capacity(EVENTS as usize);
    let _timed = bus.subscribe::<Stamped>("shop.order").handle_mut(move |event| {
        micros.push(micros_since(event.payload()));
        if micros.len() == EVENTS as usize {
            done.send(std::mem::take(&mut micros))
        } else {
            Ok(())
        }
    })?;
    publish_steadily(interval, |event| {
        bus.publish_blocking("shop.order", event).expect("the bus is open")
    });
    let micros = all.recv_timeout(PATIENCE)?;
    bus.shutdown_blocking(PATIENCE);
    Ok(micros)
}

fn through_tokio() -> anyhow::Result<Vec<f64>> {
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).build()?;
    let (sender, mut receiver) = tokio::sync::mpsc::channel(EVENTS as usize);
    let reader = runtime.spawn(async move {
        let mut micros = Vec::with_capacity(EVENTS as usize);
        while let Some(event) = receiver.recv().await {
            micros.push(micros_since(&event));
        }
        micros
    });
    publish_steadily(INTERVAL, move |event| sender.try_send(event).expect("there is room for all"));
    let micros = runtime.block_on(reader)?;
    ensure!(micros.len() == EVENTS as usize, "events were lost");
    Ok(micros)
}

pub fn compare_latency(samples: u32) -> anyhow::Result<()> {
    let mut runs = [Vec::new(), Vec::new()];
    for _ in 0..samples {
        runs[0].push(through_rea(INTERVAL, 0)?);
        runs[1].push(through_tokio()?);
    }
    println!("\nlatency: from publish to handler at 100,000 events a second");
    for (name, fraction, allowed) in [("p50", 0.5, 0.5), ("p99", 0.99, 2.0)] {
        let typical = |runs: &Vec<Vec<f64>>| {
            median(&runs.iter().filter_map(|run| percentile(run, fraction)).collect::<Vec<_>>())
        };
        let (rea, tokio) = typical(&runs[0]).zip(typical(&runs[1])).context("no samples")?;
        let ratio = rea / tokio;
        println!(
            "  {name}: rea {rea:.1} µs, tokio mpsc {tokio:.1} µs: {ratio:.2}x; target {allowed}x at most: {}",
            verdict(ratio <= allowed)
        );
    }
    Ok(())
}

pub fn time_beside_blockers() -> anyhow::Result<()> {
    println!(
        "\nneighbours: 10,000 events a second, beside subscribers that block 20 ms in every call"
    );
    for blockers in [1, 8, 64] {
        let p99 = percentile(&through_rea(10 * INTERVAL, blockers)?, 0.99).context("no samples")?;
        println!(
            "  {blockers:>2} of them: p99 {p99:.0} µs; target under 5 ms: {}",
            verdict(p99 < TARGET_BESIDE_BLOCKERS_MICROS)
        );
    }
    Ok(())
}
