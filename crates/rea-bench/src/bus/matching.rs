//! Finding the patterns that match a topic, among 100,000 with wildcards, when no topic repeats.

use std::time::Instant;

use anyhow::{Context, ensure};
use mqtt_topic_engine::topic_matcher::TopicMatcherNode;
use mqtt_topic_engine::{CacheStrategy, TopicPath, TopicPatternPath};
use rea_bus::Matcher;

use crate::report::{median, verdict};

const PATTERNS: u64 = 100_000;
const TOPICS: u64 = 500_000;
const SITES: u64 = 100;
const TARGET: f64 = 2.0;

fn pattern(device: u64) -> String {
    match device % 3 {
        0 => format!("site.{}.device.{device}.*", device % SITES),
        1 => format!("site.{}.device.{device}.>", device % SITES),
        _ => format!("site.*.device.{device}.*"),
    }
}

fn in_mqtt(text: &str) -> String {
    text.replace('.', "/").replace('*', "+").replace('>', "#")
}

/// Returns millions of topics a second. `find` returns the sum of the matching patterns' devices.
fn rate(topics: &[String], expected: u64, find: impl FnMut(&String) -> u64) -> anyhow::Result<f64> {
    let began = Instant::now();
    ensure!(topics.iter().map(find).sum::<u64>() == expected, "the wrong patterns matched");
    Ok(topics.len() as f64 / began.elapsed().as_secs_f64() / 1e6)
}

pub fn compare_matching(samples: u32) -> anyhow::Result<()> {
    let (mut rea, mut peer) =
        (Matcher::<u64>::default(), TopicMatcherNode::<std::collections::HashSet<u64>>::new());
    for device in 0..PATTERNS {
        *rea.entry(&pattern(device)) = device;
        let path =
            TopicPatternPath::new_from_string(in_mqtt(&pattern(device)), CacheStrategy::NoCache)?;
        peer.get_or_create_subscription_table(&path).insert(device);
    }
    let mut random = fastrand::Rng::with_seed(1);
    let devices: Vec<_> = (0..TOPICS).map(|_| random.u64(..PATTERNS)).collect();
    let topics: Vec<_> = devices
        .iter()
        .enumerate()
        .map(|(n, device)| format!("site.{}.device.{device}.m{n}", device % SITES))
        .collect();
    let (mqtt_topics, expected): (Vec<_>, _) =
        (topics.iter().map(|topic| in_mqtt(topic)).collect(), devices.iter().sum());

    let (mut own, mut others) = (Vec::new(), Vec::new());
    for _ in 0..samples {
        own.push(rate(&topics, expected, |topic| {
            let (numbers, devices) = rea.find(topic);
            numbers.iter().map(|number| devices[*number as usize]).sum()
        })?);
        others.push(rate(&mqtt_topics, expected, |topic| {
            TopicPath::new(topic)
                .map_or(0, |path| peer.find_by_path(&path).into_iter().flatten().sum())
        })?);
    }
    let (own, other) = median(&own).zip(median(&others)).context("no samples")?;
    println!("\nmatching: distinct topics among 100,000 wildcard patterns");
    let ratio = own / other;
    println!(
        "  rea {own:.1}, mqtt-topic-engine {other:.1} million a second: {ratio:.1}x; target {TARGET}x: {}",
        verdict(ratio >= TARGET)
    );
    Ok(())
}
