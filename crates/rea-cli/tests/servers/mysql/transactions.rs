//! The shapes that a transaction can take in the binlog.

use serde_json::json;

use super::{MUSIC, NOTE_INDEX, NOTES, assert_follows, notes, plant_marker, prepare};
use crate::support::{ALBUMS, Database, Server, eventually, on_each};

on_all!(documents_are_loaded_and_then_follow_their_rows_across_restarts);
fn documents_are_loaded_and_then_follow_their_rows_across_restarts(server: &Server) {
    let (database, site) = prepare(server, MUSIC, ALBUMS);
    let running = site.start();
    let first = json!({"title": "First", "artist": {"name": "Ada"}, "tracks": [{"name": "one"}, {"name": "two"}]});
    assert_eq!(site.dump("main")["1"], first);
    let moved =
        database.after(&site, "UPDATE track SET album_id = 1; UPDATE artist SET name = 'Cy'");
    assert_eq!(moved["2"], json!({"title": "Second", "artist": {"name": "Cy"}, "tracks": []}));
    drop(running);
    database.sql("DELETE FROM album WHERE id = 1");
    assert_eq!(site.synced(), json!({"2": moved["2"]}));
}

on_all!(unused_columns_other_tables_and_restarts_cause_no_work);
fn unused_columns_other_tables_and_restarts_cause_no_work(server: &Server) {
    let (database, site) = prepare(server, NOTES, NOTE_INDEX);
    let (running, before) = (site.start(), notes(&database));
    plant_marker(&database, 1);
    let idle = "UPDATE note SET views = 5; CREATE TABLE _note_new LIKE note; ALTER TABLE _note_new ADD note INT;
        INSERT INTO _note_new (id) VALUES (1); TRUNCATE _note_new; CREATE TABLE copy (PRIMARY KEY (id)) SELECT * FROM note;
        ANALYZE TABLE note; CREATE VIEW v AS SELECT * FROM note; CREATE INDEX by_views ON note (views); DROP TABLE _note_new;
        CREATE TABLE IF NOT EXISTS note (id INT)";
    assert_eq!(database.after(&site, idle), before);
    drop(running);
    assert_eq!(site.synced(), before);
}

// A feed that starts between an XA transaction's two phases reloads, whatever its database.
on_each!(alone an_xa_transaction_counts_when_it_commits: mysql, mysql9, mariadb);
fn an_xa_transaction_counts_when_it_commits(server: &Server) {
    let (database, site) = prepare(server, NOTES, NOTE_INDEX);
    let (other, xid) = (Database::open(&database.url), format!("'{}', 'b', 7", database.name));
    let write = |body: &str| {
        format!("XA START {xid}; UPDATE note SET body = '{body}' WHERE id = 1; XA END {xid}; XA")
    };
    let prepare = |body: &str| {
        other.sql(&format!("{} PREPARE {xid}", write(body)));
        assert_follows(
            &database,
            &site,
            "INSERT INTO note SELECT MAX(id) + 1, 'more', 0 FROM note",
        );
    };
    let running = site.start();
    plant_marker(&database, 2);
    let mut expected = site.dump("main");
    for (steps, body) in [
        (vec![format!("{} COMMIT {xid} ONE PHASE", write("one"))], "one"),
        (vec![format!("{} PREPARE {xid}", write("two")), format!("XA COMMIT {xid}")], "two"),
        (vec![format!("{} PREPARE {xid}", write("never")), format!("XA ROLLBACK {xid}")], "two"),
    ] {
        let documents = steps.iter().map(|step| other.after(&site, step)).last();
        expected["1"]["body"] = body.into();
        assert_eq!(documents.unwrap(), expected);
    }

    database.sql("UPDATE note SET body = 'seen' WHERE id = 2");
    prepare("later");
    drop(running);
    let _running = site.start();
    assert_follows(&other, &site, &format!("XA COMMIT {xid}"));
    assert_eq!(site.dump("main")["1"]["body"], "later");
}

on_all!(a_rollback_to_a_savepoint_does_not_end_its_transaction);
fn a_rollback_to_a_savepoint_does_not_end_its_transaction(server: &Server) {
    let schema = format!("{NOTES} CREATE TABLE plain (id INT) ENGINE = MyISAM");
    let (database, site) = prepare(server, &schema, NOTE_INDEX);
    let _running = site.start();
    // The server logs the rollback only because it cannot undo the write to MyISAM.
    let transaction = "BEGIN; INSERT INTO plain VALUES (1); UPDATE note SET body = 'kept' WHERE id = 1; SAVEPOINT s;
        DELETE FROM note; ROLLBACK TO s; INSERT INTO note VALUES (3, 'after', 0); COMMIT";
    assert_follows(&database, &site, transaction);
    assert_eq!(site.dump_text("main").len(), 3);
}

on_all!(writes_that_a_session_logs_poorly_still_reach_the_index);
fn writes_that_a_session_logs_poorly_still_reach_the_index(server: &Server) {
    let (database, site) = prepare(server, MUSIC, ALBUMS);
    let _running = site.start();
    let moved = database.after(
        &site,
        "SET binlog_row_image = 'MINIMAL'; UPDATE track SET album_id = 2 WHERE id < 3",
    );
    assert_eq!(
        (&moved["1"]["tracks"], moved["2"]["tracks"].as_array().unwrap().len()),
        (&json!([]), 3)
    );
    assert_eq!(
        database.after(&site, "UPDATE album SET id = 5 WHERE id = 1"),
        json!({"2": moved["2"], "5": moved["1"]})
    );

    database.sql("CREATE TABLE inbox (id INT); CREATE TRIGGER t AFTER INSERT ON inbox FOR EACH ROW DELETE FROM album WHERE id = NEW.id");
    assert_eq!(
        database.after(&site, "SET binlog_format = 'STATEMENT'; INSERT INTO inbox VALUES (5)"),
        json!({"2": moved["2"]})
    );
}

on_each!(shared a_write_under_analyze_is_a_write: mariadb);
fn a_write_under_analyze_is_a_write(server: &Server) {
    let (database, site) = prepare(server, NOTES, NOTE_INDEX);
    let _running = site.start();
    assert_follows(
        &database,
        &site,
        "SET binlog_format = 'STATEMENT'; ANALYZE UPDATE note SET body = 'new'",
    );
}

on_all!(indexes_of_a_locked_table_leave_sessions_for_the_others);
fn indexes_of_a_locked_table_leave_sessions_for_the_others(server: &Server) {
    let schema = format!("{NOTES} CREATE TABLE busy (id INT PRIMARY KEY)");
    let busy: String = (0..9).map(|nth| format!("[index.busy{nth}]\ntable = 'busy'\n")).collect();
    let (database, site) = prepare(server, &schema, &format!("{NOTE_INDEX}{busy}"));
    let (running, locker) = (site.start(), Database::open(&database.url));
    locker.sql("LOCK TABLES busy WRITE; INSERT INTO busy VALUES (1)");
    eventually(|| site.read("run.log").contains("Lock wait timeout"));
    database.sql("UPDATE note SET body = 'new'");
    eventually(|| site.dump("main") == notes(&database));
    // Nor does the lock hold up a start.
    drop(running);
    database.sql("DELETE FROM note WHERE id = 1");
    let _running = site.spawn(&[]);
    site.ok(&["wait", "main", "--timeout", "30"]);
    assert_eq!(site.dump("main"), notes(&database));
    locker.sql("UNLOCK TABLES");
    site.wait();
    assert_eq!(site.dump("busy8"), json!({"1": {"id": 1}}));
}

on_each!(shared compressed_transactions_partial_json_and_tagged_gtids_are_read: mysql, mysql9);
fn compressed_transactions_partial_json_and_tagged_gtids_are_read(server: &Server) {
    let schema = format!(
        "{NOTES} ALTER TABLE note ADD doc JSON AFTER id; UPDATE note SET doc = JSON_OBJECT('a', 1, 'b', REPEAT('x', 99))"
    );
    let (database, site) = prepare(server, &schema, NOTE_INDEX);
    let running = site.start();
    plant_marker(&database, 2);
    let change = |before: &str, body: &str| {
        database.sql(&format!("{before}; UPDATE note SET body = REPEAT('{body}', 999), doc = JSON_SET(doc, '$.a', '{body}') WHERE id = 1"));
        database.sql("SET gtid_next = 'AUTOMATIC'");
        json!({"1": {"body": body.repeat(999)}, "2": {"body": "b"}})
    };
    for (before, body) in [
        ("SET binlog_transaction_compression = ON", "x"),
        ("SET binlog_row_value_options = 'PARTIAL_JSON'", "y"),
        ("SET gtid_next = 'AUTOMATIC:tagged'", "z"),
    ] {
        let expected = change(before, body);
        site.wait();
        assert_eq!(site.dump("main"), expected, "{before}");
    }
    drop(running);
    let expected = change("SET gtid_next = 'AUTOMATIC:tagged'", "w");
    assert_eq!(site.synced(), expected);
}
