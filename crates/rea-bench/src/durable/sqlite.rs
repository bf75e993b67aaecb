//! A queue of one row for each event, flushed to the disk as rea's file is.

use std::path::Path;
use std::time::Instant;

use anyhow::ensure;
use rea_log::Store;
use rusqlite::Connection;

use super::{Habit, KEYS, Rates, payload, rate, report, through_rea};
use crate::report::Target;

const EVENTS: u64 = 1_000_000;
const PER_TRANSACTION: usize = 1_000;
const HABITS: [(&str, Habit); 3] = [
    ("16 tasks, 1,000 at a time", Habit { tasks: 16, at_once: PER_TRANSACTION }),
    ("one task, 1,000 at a time", Habit { tasks: 1, at_once: PER_TRANSACTION }),
    ("1,000 tasks, one at a time", Habit { tasks: 1_000, at_once: 1 }),
];

/// It is given the bytes ready-made, and parses nothing.
fn through_rows(path: &Path) -> anyhow::Result<Rates> {
    let mut connection = Connection::open(path)?;
    connection.execute_batch(
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;
         CREATE TABLE event (number INTEGER PRIMARY KEY, key INTEGER, payload BLOB)",
    )?;
    let events = Vec::from_iter(
        (0..EVENTS).map(|it| (it % KEYS, format!("{:?}", payload(it)).into_bytes())),
    );
    let began = Instant::now();
    for some in events.chunks(PER_TRANSACTION) {
        let transaction = connection.transaction()?;
        let mut insert =
            transaction.prepare_cached("INSERT INTO event (key, payload) VALUES (?, ?)")?;
        some.iter().try_for_each(|(key, payload)| insert.execute((key, payload)).map(drop))?;
        drop(insert);
        transaction.commit()?;
    }
    let (stored, began, mut bytes) = (rate(EVENTS, began.elapsed()), Instant::now(), 0);
    for through in (1..=EVENTS / PER_TRANSACTION as u64).map(|nth| nth * PER_TRANSACTION as u64) {
        let mut select =
            connection.prepare_cached("SELECT key, payload FROM event WHERE number <= ?")?;
        for length in
            select.query_map([through], |row| Ok(row.get_ref(1)?.as_bytes()?.len() as u64))?
        {
            bytes += length?;
        }
        connection.prepare_cached("DELETE FROM event WHERE number <= ?")?.execute([through])?;
    }
    ensure!(bytes == EVENTS * 64, "the rows held {bytes} bytes");
    Ok(Rates { stored, handled: rate(EVENTS, began.elapsed()) })
}

pub fn compare_with_sqlite(samples: u32) -> anyhow::Result<()> {
    println!(
        "\ndurable: {EVENTS} events of 64 bytes; events a second, median of {samples}\n{:>60}{:>10}",
        "rea", "rows"
    );
    let (runtime, mut own, mut peer) =
        (tokio::runtime::Runtime::new()?, HABITS.map(|_| Vec::new()), Vec::new());
    for _ in 0..samples {
        peer.push(through_rows(&tempfile::tempdir()?.path().join("rows.db"))?);
        for ((_, habit), own) in HABITS.iter().zip(&mut own) {
            let folder = tempfile::tempdir()?;
            own.push(runtime.block_on(through_rea(
                &Store::file(folder.path().join("events.db"))?,
                EVENTS,
                *habit,
            ))?);
        }
    }
    HABITS
        .iter()
        .zip(&own)
        .for_each(|((what, _), own)| report(what, own, &peer, Target::AtLeast(3.0)));
    Ok(())
}
