use rea_bus::{Bus, MAX_TOPIC_BYTES, Refusal, SubscribeError};

use crate::support::*;

fn receives(pattern: &str, topic: &str) -> bool {
    let bus = Bus::new();
    let _subscription = bus.subscribe::<u32>(pattern).handle(|_| {}).unwrap();
    bus.event(topic, 1_u32).publish_tracked_blocking().unwrap().wait_blocking().is_handled()
}

#[test]
fn the_shared_grammar_cases_hold() {
    let Some(shared) = std::env::var_os("REA_SHARED_DIR") else {
        eprintln!("did not run: REA_SHARED_DIR is not set");
        return;
    };
    let cases =
        std::fs::read_to_string(std::path::Path::new(&shared).join("cases/subjects.tsv")).unwrap();
    let escapes = [
        ("\\e", ""),
        ("\\s", " "),
        ("\\t", "\t"),
        ("\\n", "\n"),
        ("\\r", "\r"),
        ("\\f", "\x0c"),
        ("\\0", "\0"),
    ];
    let unescape =
        |text: &str| escapes.iter().fold(text.to_owned(), |t, (from, to)| t.replace(from, to));
    let bus = Bus::new();
    assert!(cases.lines().count() > 100);
    for line in cases.lines().skip(1) {
        let [kind, pattern, topic, expected, _] =
            &line.split('\t').map(unescape).collect::<Vec<_>>()[..]
        else {
            panic!("five fields: {line}");
        };
        let actual = match kind.as_str() {
            "match" => receives(pattern, topic),
            "valid_pattern" => bus.subscribe::<u32>(pattern).handle(|_| {}).is_ok(),
            "valid_subject" => bus.try_publish(topic, 1_u32).is_ok(),
            other => panic!("unknown kind {other}"),
        };
        assert_eq!(actual.to_string(), *expected, "{line}");
    }
}

#[test]
fn a_star_is_one_token_and_an_arrow_is_one_or_more() {
    assert!(
        receives("a.*.c", "a.b.c") && receives("a.>", "a.b.c") && receives("订单.*", "订单.已付")
    );
    assert!(!receives("a.*", "a.b.c") && !receives("a.>", "a") && !receives("a.b", "a.B"));
}

#[test]
fn a_wrong_topic_names_the_fix_and_returns_the_payload() {
    let bus = Bus::new();
    let long = "x".repeat(MAX_TOPIC_BYTES + 1);
    let cases = [
        ("", "order.paid"),
        ("a..b", "dot"),
        ("a b", "`_`"),
        ("a.*", "exact topic"),
        (&long, "payload"),
    ];
    for (topic, fix) in cases {
        let error = bus.publish_blocking(topic, 7_u32).unwrap_err();
        assert!(matches!(error.refusal(), Refusal::InvalidTopic(_)));
        assert!(error.to_string().contains(fix), "{error}");
        assert_eq!(error.into_payload(), 7);
    }
    assert_eq!(bus.snapshot().published, 0);
}

#[test]
fn a_half_wildcard_is_refused_with_a_hint() {
    let error = Bus::new().subscribe::<u32>("order*").handle(|_| {}).unwrap_err();
    assert!(matches!(error, SubscribeError::InvalidPattern(_)));
    assert!(error.to_string().contains("\"order.*\""), "{error}");
}

#[test]
fn the_deepest_pattern_works() {
    let deep = ["a"; MAX_TOPIC_BYTES / 2].join(".");
    assert!(receives(&deep.replace('a', "*"), &deep));
}

#[test]
fn mixed_topics_reach_each_matching_subscription_once_and_in_order() {
    let bus = Bus::new();
    let [all, even, zero] =
        ["n.>", "n.even.*", "n.*.0"].map(|pattern| recording(bus.subscribe(pattern)));
    for number in 0..50_000_u32 {
        let topic = format!("n.{}.{}", ["even", "odd"][number as usize % 2], number % 5);
        bus.publish_blocking(&topic, number).unwrap();
    }
    idle(&bus);
    assert_eq!(all.1.now(), Vec::from_iter(0..50_000));
    assert_eq!(even.1.now(), Vec::from_iter((0..50_000).step_by(2)));
    assert_eq!(zero.1.now(), Vec::from_iter((0..50_000).step_by(5)));
}

#[test]
fn an_event_of_another_type_or_topic_is_counted_as_unrouted() {
    let bus = Bus::new();
    let (_subscription, seen) = recording(bus.subscribe("t"));
    bus.publish_blocking("t", "text").unwrap();
    bus.publish_blocking("other", 1_u32).unwrap();
    bus.publish_blocking("t", 2_u32).unwrap();
    idle(&bus);
    let snapshot = bus.snapshot();
    assert_eq!((snapshot.published, snapshot.unrouted, seen.now()), (3, 2, vec![2]));
}

#[test]
fn chained_filters_must_all_pass() {
    let bus = Bus::new();
    let builder =
        bus.subscribe::<u32>("t").filter(|e| e.payload() % 2 == 0).filter(|e| e.payload() % 3 == 0);
    let (subscription, seen) = recording(builder);
    publish_all(&bus, "t", 1..=20);
    let counts = subscription.close_blocking().counts;
    assert_eq!((seen.now(), counts.accepted, counts.filtered), (vec![6, 12, 18], 3, 17));
}
