//! Durable topics through their public API. `compliance` holds both stores to one contract.

mod compliance;
mod crashes;
mod file;
#[cfg(feature = "kafka")]
mod kafka;
#[cfg(feature = "kafka")]
mod shared_log;
mod support;

#[cfg(not(feature = "kafka"))]
#[test]
fn without_the_feature_it_says_how_to_get_it() {
    let refusal = rea_log::kafka::Kafka::new("127.0.0.1:1").connect().err().unwrap();
    assert!(refusal.to_string().contains("--features kafka"), "{refusal}");
}
