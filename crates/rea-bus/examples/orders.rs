//! Checkout publishes one event; stock, mail, audit and points follow, and mail is failing.
//!
//! Run it with `cargo run -p rea-bus --example orders`.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rea_bus::{Bus, Retry};

#[derive(Debug, Clone)]
struct Order {
    number: u32,
    customer: &'static str,
    cents: u32,
}

const PATIENCE: Duration = Duration::from_secs(10);

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let bus = Bus::new();

    // One call at a time, so it can own its state without a lock.
    let mut in_stock = 100;
    let stock = bus.subscribe::<Order>("order.paid").name("stock").handle_mut(move |e| {
        in_stock -= 1;
        println!("stock:  reserved for order {}, {in_stock} left", e.payload().number);
    })?;
    stock.detach();

    // Several at once, but each customer's in order. Its failures hold up nobody else.
    let server_is_up = Arc::new(AtomicBool::new(false));
    let is_up = server_is_up.clone();
    let mail =
        bus.subscribe::<Order>("order.paid").name("mail").concurrency(4).retry(Retry::times(1));
    let mail = mail.handle(move |e| {
        if !is_up.load(Ordering::Relaxed) {
            return Err("the mail server does not answer");
        }
        println!("mail:   thanked {} for order {}", e.payload().customer, e.payload().number);
        Ok(())
    })?;

    // A handler may publish in turn.
    let (publisher, mut balances) = (bus.clone(), BTreeMap::<_, u32>::new());
    let points =
        bus.subscribe::<Order>("order.paid").name("points").filter(|e| e.payload().cents >= 1_000);
    let points = points.handle_mut(move |e| {
        let balance = balances.entry(e.payload().customer).or_default();
        *balance += e.payload().cents / 100;
        publisher.event("points.changed", *balance).key(e.payload().customer).publish_blocking()
    })?;
    points.detach();

    // Every event, whatever its type.
    let audit = bus.subscribe_any(">").name("audit");
    audit.handle(|e| println!("audit:  {} for {:?}", e.topic(), e.key()))?.detach();

    // Checkout knows none of the above.
    for (number, customer, cents) in [(1, "ada", 2_500), (2, "bo", 400), (3, "ada", 1_200)] {
        bus.event("order.paid", Order { number, customer, cents })
            .key(customer)
            .publish_blocking()?;
    }
    assert!(bus.wait_idle_blocking(PATIENCE));

    let letters = mail.dead_letters();
    for letter in &letters {
        println!(
            "dead:   {} after {} attempts: {}",
            letter.topic(),
            letter.attempts(),
            letter.cause()
        );
    }
    server_is_up.store(true, Ordering::Relaxed);
    assert_eq!(mail.replay_dead_letters(&letters), 3);

    assert!(bus.shutdown_blocking(PATIENCE).drained);
    assert_eq!(mail.stats().counts.handled, 3);
    println!("{}", bus.snapshot());
    Ok(())
}

#[test]
fn it_runs() {
    main().unwrap();
}
