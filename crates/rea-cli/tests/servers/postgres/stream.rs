//! The slot and the stream: gaps, idleness, large values and large transactions.

use serde_json::json;

use super::cluster::Cluster;
use super::on_both;
use crate::sources::{MUSIC, tracks};
use crate::support::*;

const OWN_SLOT: &str = "FROM pg_replication_slots WHERE database = current_database()";

fn a_slot_that_was_dropped_moved_or_lost_ends_in_a_right_index(server: &Server) {
    let cluster = Cluster::new(
        server,
        "max_slot_wal_keep_size = 0\nmax_wal_size = 32MB\nmin_wal_size = 32MB",
    );
    let database = cluster.database();
    let site = database
        .site(&format!("{MUSIC} INSERT INTO album VALUES (3, 'Third'), (4, 'Fourth')"), ALBUMS);
    site.synced();
    let harms = [
        format!("SELECT pg_drop_replication_slot(slot_name) {OWN_SLOT}"),
        format!("SELECT pg_replication_slot_advance(slot_name, pg_current_wal_lsn()) {OWN_SLOT}"),
        "SELECT pg_switch_wal(); CHECKPOINT; SELECT pg_switch_wal(); CHECKPOINT".into(),
    ];
    for (harm, id) in harms.iter().zip(2..) {
        eventually(|| database.value(&format!("SELECT active {OWN_SLOT}")) == "f");
        database
            .sql(&format!("DELETE FROM album WHERE id = {id}; UPDATE album SET title = '{id}'"));
        database.sql(harm);
        assert!(id < 4 || database.value(&format!("SELECT wal_status {OWN_SLOT}")) == "lost");
        assert!(site.ok(&["run", "--once"]).err.contains("may have been missed"), "{harm}");
        let albums = site.dump("main");
        assert_eq!(
            (albums.get(id.to_string()), &albums["1"]["title"]),
            (None, &json!(id.to_string()))
        );
    }
}
on_both!(a_slot_that_was_dropped_moved_or_lost_ends_in_a_right_index);

fn an_idle_source_retains_no_wal(server: &Server) {
    let (database, other) = (Database::create(server), Database::create(server));
    let site = database.site(MUSIC, ALBUMS);
    let _running = site.start();
    for busy in [&database, &other] {
        busy.sql("CREATE TABLE unwatched AS SELECT generate_series(1, 20000)");
    }
    let end = database.value("SELECT pg_current_wal_lsn()");
    // A checkpoint logs the open transactions, and only such a record lets the slot's start move.
    eventually(|| {
        database.value(&format!("CHECKPOINT; SELECT restart_lsn >= '{end}' {OWN_SLOT}")) == "t"
    });
    site.wait();
    assert!(site.status()["retained_bytes"].is_u64());
}
on_both!(an_idle_source_retains_no_wal);

fn large_values_that_an_update_leaves_out_of_the_log_are_kept(server: &Server) {
    let database = Database::create(server);
    let site = database.site(
        "CREATE TABLE tag (name TEXT PRIMARY KEY); CREATE TABLE post (id INT PRIMARY KEY, n INT, body TEXT, tag TEXT);
         ALTER TABLE post ALTER body SET STORAGE EXTERNAL, ALTER tag SET STORAGE EXTERNAL;
         INSERT INTO tag VALUES (repeat('t', 5000)); INSERT INTO post VALUES (1, 0, repeat('b', 50000), repeat('t', 5000))",
        "[index.main]\ntable = 'tag'\nfields = []\nmany.posts = { table = 'post', on = { name = 'tag' }, fields = ['n', 'body'] }",
    );
    let _running = site.start();
    let posts = json!({"posts": [{"n": 1, "body": "b".repeat(50_000)}]});
    assert_eq!(database.after(&site, "UPDATE post SET n = 1"), json!({"t".repeat(5_000): posts}));
}
on_both!(large_values_that_an_update_leaves_out_of_the_log_are_kept);

fn a_large_transaction_is_whole_though_rea_is_killed_within_it(server: &Server) {
    let database = Database::create(server);
    let site = database.site(MUSIC, "[index.main]\ntable = 'album'\nfields = []");
    let running = site.start();
    database.sql("INSERT INTO album (id) SELECT generate_series(3, 100000)");
    eventually(|| site.status()["backlog"] != 0 || site.status()["documents"] != 2);
    drop(running);
    assert!(!site.ok(&["run", "--once"]).err.contains("loading every document"));
    assert_eq!(site.search("main", "*").0, 100_000);
}
on_both!(a_large_transaction_is_whole_though_rea_is_killed_within_it);

fn a_transaction_that_spans_the_load_is_not_missed(server: &Server) {
    let database = Database::create(server);
    let (site, writer) = (database.site(MUSIC, ALBUMS), Database::open(&database.url));
    writer.sql(
        "BEGIN; DELETE FROM track WHERE id = 1; SAVEPOINT s; DELETE FROM track; ROLLBACK TO s",
    );
    let _running = site.start();
    assert_eq!(tracks(&site.dump("main")["1"]), ["one", "two"]);
    assert_eq!(
        tracks(&writer.after(&site, "SET LOCAL synchronous_commit = off; COMMIT")["1"]),
        ["two"]
    );
}
on_both!(a_transaction_that_spans_the_load_is_not_missed);
