//! Random transactions and SIGKILL, against documents that the test works out by itself.

use std::time::Duration;

use fastrand::Rng;
use rusqlite::Connection;
use rusqlite::types::Value as Cell;
use serde_json::Value;

use crate::model::{self, INDEXES, SCHEMA, random_statement, random_transaction, seeds};
use crate::support::*;

fn expected(database: &Connection) -> [Value; 2] {
    let text = |cell| match cell {
        Cell::Integer(number) => Some(number.to_string()),
        Cell::Text(text) => Some(text),
        _ => None,
    };
    model::expected(|query| {
        let mut statement = database.prepare(query).unwrap();
        let columns = statement.column_count();
        let rows =
            statement.query_map([], |row| (0..columns).map(|nth| row.get(nth).map(text)).collect());
        rows.unwrap().map(Result::unwrap).collect()
    })
}

fn run(seed: u64) {
    let mut random = Rng::with_seed(seed);
    let filling: String = (0..1_500).map(|_| random_statement(&mut random, true, true)).collect();
    let unique = "CREATE UNIQUE INDEX track_name ON track (name)";
    let site =
        Site::new(&format!("BEGIN; {SCHEMA} WITHOUT ROWID; {unique}; {filling} COMMIT;"), INDEXES);
    let database = site.connect();
    database.execute_batch("PRAGMA synchronous = OFF").unwrap();
    let transact = |count: u32, random: &mut Rng| {
        for _ in 0..count {
            database.execute_batch(&random_transaction(random, true)).unwrap();
            std::thread::sleep(Duration::from_millis(random.u64(..12)));
        }
    };
    for life in 1..=24 {
        let running = site.spawn(&[]);
        transact(random.u32(..30), &mut random);
        // A later change to the same document would hide a lost one, so it is checked often.
        if life % 4 == 0 {
            site.wait();
            assert_eq!(
                [site.dump("main"), site.dump("listings")],
                expected(&database),
                "seed {seed}, life {life}"
            );
        }
        drop(running);
        transact(random.u32(..3), &mut random);
    }
    assert_eq!([site.synced(), site.dump("listings")], expected(&database), "seed {seed}");
    // A reload would hide lost changes too.
    assert!(!site.read("run.log").contains("may have been missed"), "seed {seed}");
}

#[test]
fn the_indexes_end_equal_to_the_database_whenever_the_process_is_killed() {
    seeds(4).for_each(run);
}

#[test]
fn a_full_load_goes_on_from_where_it_was_killed() {
    const ALBUMS_IN_ALL: u64 = 400_002;
    let site = Site::new(
        &format!("{MUSIC} {}", more_albums(400_000)),
        "[index.main]\ntable = 'album'\nfields = []",
    );
    let running = site.spawn(&[]);
    let backlog = || site.status()["backlog"].as_u64().unwrap();
    eventually(|| site.status()["documents"] != 0 && backlog() < ALBUMS_IN_ALL - 1_000);
    let left = backlog();
    drop(running);

    let _running = site.spawn(&[]);
    assert!(backlog() <= left);
    site.wait();
    assert_eq!(site.search("main", "*").0, ALBUMS_IN_ALL);
    assert_eq!(site.read("run.log").matches("loading every document").count(), 1);
}
