//! Every way in which a row can change reaches the documents that hold it.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use serde_json::{Value, json};

use crate::support::*;

fn tracks(documents: &Value, album: &str) -> Vec<String> {
    documents[album]["tracks"]
        .as_array()
        .unwrap()
        .iter()
        .map(|track| track["name"].as_str().unwrap().into())
        .collect()
}

#[test]
fn children_come_move_and_go() {
    let site = Site::new(MUSIC, ALBUMS);
    let _running = site.start();
    assert_eq!(
        tracks(&site.after("INSERT INTO track VALUES (4, 'four', 2)"), "2"),
        ["three", "four"]
    );
    let moved = site.after("UPDATE track SET album_id = 2 WHERE id = 1");
    assert_eq!((tracks(&moved, "1"), tracks(&moved, "2").len()), (vec!["two".into()], 3));
    assert_eq!(site.after("DELETE FROM track WHERE id = 2")["1"]["tracks"], json!([]));
    assert_eq!(
        site.after("UPDATE album SET artist_id = NULL WHERE id = 1")["1"]["artist"],
        Value::Null
    );
    assert_eq!(site.after("BEGIN; DELETE FROM album; ROLLBACK;").as_object().unwrap().len(), 2);
    assert_eq!(site.after("DELETE FROM album WHERE id = 2").as_object().unwrap().len(), 1);
}

#[test]
fn changed_primary_keys_move_documents_and_break_links() {
    let site = Site::new(MUSIC, ALBUMS);
    let _running = site.start();
    let documents = site.after("PRAGMA foreign_keys = OFF; UPDATE album SET id = 9 WHERE id = 1; UPDATE artist SET rowid = 7 WHERE id = 2");
    let expected = json!({
        "2": { "title": "Second", "artist": null, "tracks": [{ "name": "three" }] },
        "9": { "title": "First", "artist": { "name": "Ada" }, "tracks": [] },
    });
    assert_eq!(documents, expected);
}

#[test]
fn a_cascade_reaches_other_indexes() {
    let site = Site::new(MUSIC, &format!("{ALBUMS}\n[index.tracks]\ntable = 'track'\nfields = []"));
    let _running = site.start();
    site.after("DELETE FROM album WHERE id = 1");
    assert_eq!(site.dump("tracks"), json!({ "3": {} }));
}

#[test]
fn rows_that_replace_displaces_are_seen_whichever_index_they_collide_in() {
    let site = Site::new(
        "CREATE TABLE t (
            id TEXT PRIMARY KEY, code TEXT UNIQUE COLLATE NOCASE, mail TEXT, slot INT, live INT,
            kind TEXT NOT NULL DEFAULT plain, rank INT, UNIQUE (kind, rank));
        CREATE UNIQUE INDEX by_mail ON t (lower(trim(mail, ', ')) DESC);
        CREATE UNIQUE INDEX by_slot ON t (slot) WHERE live = 1 -- only these
        ;
        INSERT INTO t (rowid, id, code, mail, slot, live, rank) VALUES
            (1, 'code', 'x', NULL, NULL, NULL, NULL), (2, 'mail', NULL, 'A@b', NULL, NULL, NULL),
            (3, 'slot', NULL, NULL, 5, 1, NULL), (4, 'default', NULL, NULL, NULL, NULL, 8),
            (5, 'rowid', NULL, NULL, NULL, NULL, NULL), (6, 'update', 'y', NULL, NULL, NULL, NULL);",
        "[index.main]\ntable = 't'\nfields = []",
    );
    let _running = site.start();
    let documents = site.after(
        "REPLACE INTO t (id, code) VALUES ('1', 'X');
        REPLACE INTO t (id, mail) VALUES ('2', 'a@B, ');
        REPLACE INTO t (id, slot, live) VALUES ('3', 5, 1);
        REPLACE INTO t (id, kind, rank) VALUES ('4', NULL, 8);
        REPLACE INTO t (rowid, id) VALUES (5, '5');
        UPDATE OR REPLACE t SET code = 'y' WHERE id = '1';",
    );
    assert_eq!(documents, json!({ "1": {}, "2": {}, "3": {}, "4": {}, "5": {} }));
}

#[test]
fn a_child_replaced_into_another_parent_leaves_the_first() {
    let site = Site::new(MUSIC, ALBUMS);
    let _running = site.start();
    let documents = site.after("REPLACE INTO track VALUES (1, 'one', 2)");
    assert_eq!((tracks(&documents, "1").len(), tracks(&documents, "2").len()), (1, 2));
}

#[test]
fn writes_made_while_stopped_arrive_without_a_new_load() {
    let site = Site::new(MUSIC, ALBUMS);
    assert_eq!(site.start().terminate(), Some(0));
    site.sql(
        "INSERT INTO track VALUES (4, 'four', 1), (5, 'five', 2); DELETE FROM track WHERE id = 1",
    );
    assert!(!site.ok(&["run", "--once"]).err.contains("loading"));
    let documents = site.dump("main");
    assert_eq!(
        [tracks(&documents, "1"), tracks(&documents, "2")],
        [["two", "four"], ["three", "five"]]
    );
}

#[test]
fn one_row_that_100_000_documents_share_reaches_them_all_across_a_crash() {
    let site = Site::new(&format!("{MUSIC} {}", more_albums(99_999)), ALBUMS);
    let running = site.start();
    site.sql("UPDATE artist SET name = name || ' Renamed'");
    eventually(|| {
        site.status()["backlog"].as_u64().unwrap() > 8_000 || site.search("main", "renamed").0 > 1
    });
    drop(running);
    site.ok(&["run", "--once"]);
    assert_eq!(
        (site.search("main", "\"ada renamed\"").0, site.search("main", "\"bo renamed\"").0),
        (100_000, 1)
    );
}

#[test]
fn many_links_of_middling_size_all_resolve() {
    let spread = "INSERT INTO artist SELECT id, 'x' FROM album WHERE id > 2; UPDATE album SET artist_id = 1 + iif(id < 9000, id % 3, id - 1);";
    let site = Site::new(&format!("{MUSIC} {} {spread}", more_albums(15_000)), ALBUMS);
    let _running = site.start();
    site.sql("UPDATE artist SET name = 'renamed'");
    site.wait();
    assert_eq!(site.search("main", "renamed").0, 15_002);
}

#[test]
fn an_application_that_never_waits_is_never_refused_and_wait_is_not_prolonged() {
    let site = Site::new(MUSIC, ALBUMS);
    let _running = site.start();
    let (application, is_done) = (site.connect(), AtomicBool::new(false));
    application.busy_timeout(Duration::ZERO).unwrap();
    application.pragma_update(None, "synchronous", "OFF").unwrap();
    let writes = std::thread::scope(|scope| {
        let is_done = &is_done;
        let writer = scope.spawn(move || {
            let mut writes = 0;
            while !is_done.load(Relaxed) || writes < 2_000 {
                writes += 1;
                application.execute("UPDATE track SET name = ? WHERE id = 3", [writes]).unwrap();
            }
            writes
        });
        let waits = [(); 3].map(|()| site.rea(&["wait", "--timeout", "100"]).code);
        is_done.store(true, Relaxed);
        assert_eq!(waits, [0; 3]);
        writer.join().unwrap()
    });
    assert_eq!(tracks(&site.after(""), "2"), [writes.to_string()]);
    eventually(|| site.count("_rea_default_changes") == 1);
}

#[test]
fn displaced_rows_are_seen_through_generated_columns_and_under_any_table_name() {
    for (table, storage) in [("t", "STORED"), ("old", "VIRTUAL"), ("new", "STORED")] {
        let site = Site::new(
            &format!(
                "CREATE TABLE {table} (id INTEGER PRIMARY KEY, tenant INT, mail TEXT, k TEXT AS (tenant || lower(mail)) {storage});
                CREATE UNIQUE INDEX u ON {table} (k);
                INSERT INTO {table} VALUES (1, 1, 'a'), (2, 1, 'b'), (3, 1, 'c');"
            ),
            &format!("[index.main]\ntable = '{table}'\nfields = []"),
        );
        site.synced();
        site.sql(&format!("UPDATE OR REPLACE {table} SET mail = 'A' WHERE id = 2"));
        assert_eq!(site.count("_rea_default_changes"), 3, "{table}");
        assert_eq!(site.synced(), json!({ "2": {}, "3": {} }), "{table}");
    }
}

#[test]
fn the_triggers_accept_every_write_that_a_partial_index_does() {
    let site = Site::new(
        r#"CREATE TABLE t (id INTEGER PRIMARY KEY, data TEXT);
        CREATE UNIQUE INDEX u ON t (json_extract(data, '$.a')) WHERE json_valid(t.data);
        INSERT INTO t VALUES (1, '{"a": 1}'), (2, 'plain');"#,
        "[index.main]\ntable = 't'\nfields = []",
    );
    let _running = site.start();
    let documents = site.after(r#"INSERT INTO t VALUES (3, 'plain too'); UPDATE t SET id = id; REPLACE INTO t VALUES (4, '{"a":1}')"#);
    assert_eq!(documents, json!({ "2": {}, "3": {}, "4": {} }));
}

#[test]
fn pruning_never_fails_a_transaction_that_reads_and_then_writes() {
    let site = Site::new(&format!("{MUSIC} {}", more_albums(500)), ALBUMS);
    let running = site.start();
    let application = site.connect();
    application
        .execute_batch("UPDATE album SET title = 'x'; BEGIN; SELECT count(*) FROM album")
        .unwrap();
    site.wait();
    // Stopping prunes without waiting for a lull.
    assert_eq!(running.terminate(), Some(0));
    application.execute_batch("UPDATE album SET title = 'y'; COMMIT").unwrap();
    assert_eq!(site.synced()["1"]["title"], "y");
    assert_eq!(site.count("_rea_default_changes"), 1);
}

#[test]
fn the_keys_and_links_of_changed_rows_are_printed() {
    let site = Site::new(MUSIC, ALBUMS);
    let mut changes = site.changes("db");
    site.sql("UPDATE track SET album_id = 2 WHERE id = 1");
    let line: serde_json::Value = serde_json::from_str(&changes.line()).unwrap();
    assert_eq!([&line["table"], &line["type"]], ["track", "UPDATE"]);
    assert_eq!(line["changed"], json!({"album_id": {"before": 1, "after": 2}}));
}
