//! One test for every source and every sink: random transactions while rea is killed, connections
//! are cut and servers restart, against documents that the test works out by itself.

use std::time::Duration;

use fastrand::Rng;

use crate::engines::Engine;
use crate::model::{INDEXES, SCHEMA, expected, random_statement, random_transaction, seeds};
use crate::support::*;

const LIVES: u32 = 12;

/// `restarted` goes down once in mid-run, and `proxies` stand before the servers.
fn survive(
    seed: u64,
    database: &Database,
    site: &Site,
    names: [&str; 2],
    restarted: &Server,
    proxies: &[&Proxy],
) {
    let mut random = Rng::with_seed(seed);
    let filling: String = (0..1_000).map(|_| random_statement(&mut random, true, false)).collect();
    database.sql(&format!("{SCHEMA}; BEGIN; {filling} COMMIT"));
    site.ok(&["setup", "--yes"]);
    let transact = |count: u32, random: &mut Rng| {
        for _ in 0..count {
            if let Err(error) = database.try_rows(&random_transaction(random, false)) {
                assert!(error.to_lowercase().contains("duplicate"), "{error}");
                database.sql("ROLLBACK");
            }
            std::thread::sleep(Duration::from_millis(random.u64(..12)));
        }
    };
    let check = |life| {
        site.wait();
        let (found, expected) =
            (names.map(|name| site.dump(name)), expected(|query| database.rows(query)));
        assert!(found == expected, "seed {seed}, life {life}:\n{}", site.read("run.log"));
    };
    for life in 1..=LIVES {
        // A later change to the same document would hide a lost one, so it is checked often.
        let is_checked = life % 3 == 0;
        let running = if is_checked { site.start() } else { site.spawn(&[]) };
        transact(random.u32(..40), &mut random);
        if is_checked {
            proxies.iter().for_each(|proxy| proxy.cut());
            transact(random.u32(..20), &mut random);
            if life == LIVES / 2 {
                database.disconnect();
                restarted.stop();
                restarted.start();
                transact(20, &mut random);
            }
            check(life);
        }
        drop(running);
        transact(random.u32(..3), &mut random);
    }
    // A reload would hide lost changes too.
    let log = site.read("run.log");
    assert!(!log.contains("may have been missed"), "seed {seed}:\n{log}");
}

fn every_source_ends_equal_to_its_database(server: &Server) {
    for seed in seeds(1) {
        let (database, proxy, site) = (Database::create(server), Proxy::to(server), Site::empty());
        site.write("rea.toml", database.config(&proxy.url(&database.url), INDEXES));
        survive(
            seed + u64::from(server.port()),
            &database,
            &site,
            ["main", "listings"],
            server,
            &[&proxy],
        );
    }
}
on_each_database!(alone every_source_ends_equal_to_its_database);

/// Each engine has another kind of database before it.
fn every_sink_ends_equal_to_its_database(source: &'static str, sink: &'static str) {
    let (Some(source), Some(sink)) = (Server::shared(source), Server::alone(sink)) else { return };
    for seed in seeds(1) {
        let (database, engine, site) =
            (Database::create(&source), Engine::on(&sink), Site::empty());
        let (to_source, to_sink) = (Proxy::to(&source), Proxy::to(&sink));
        let listings = format!("{}_listings", engine.index);
        let indexes = engine
            .place(INDEXES)
            .replace("[index.listings]", &format!("[index.{listings}]\nsink = 'engine'"));
        let rest = engine.sink_at(&to_sink.url(&engine.url)) + &indexes;
        site.write("rea.toml", database.config(&to_source.url(&database.url), &rest));
        let (seed, names) = (seed + u64::from(sink.port()), [&*engine.index, &listings]);
        survive(seed, &database, &site, names, &sink, &[&to_source, &to_sink]);
    }
}

mod every_sink_ends_equal_to_its_database {
    use super::every_sink_ends_equal_to_its_database as test;

    #[test]
    fn opensearch() {
        test("postgres", "opensearch");
    }

    #[test]
    fn opensearch2() {
        test("mysql", "opensearch2");
    }

    #[test]
    fn meilisearch() {
        test("mariadb", "meilisearch");
    }
}
