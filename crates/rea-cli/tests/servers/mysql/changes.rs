//! `rea changes`.

use serde_json::{Value, json};

use super::values::table_of_fields;
use super::{NOTE_INDEX, NOTES, assert_follows, assert_no_warning, prepare};
use crate::support::{Proxy, Server, eventually};

on_all!(changes_show_every_type_as_documents_do);
fn changes_show_every_type_as_documents_do(server: &Server) {
    let (create, insert, json) = table_of_fields(server);
    let (database, site) = prepare(server, &create, "[index.main]\ntable = 't'");
    let mut changes = site.changes("db");
    database.sql(&insert);
    let line = changes.line();
    assert!(line.contains(&json), "{line}\nlacks {json}");
}

on_all!(changes_reconnect_and_say_that_some_may_have_been_missed);
fn changes_reconnect_and_say_that_some_may_have_been_missed(server: &Server) {
    let ((database, site), proxy) = (prepare(server, NOTES, NOTE_INDEX), Proxy::to(server));
    site.write("rea.toml", database.config(&proxy.url(&database.url), NOTE_INDEX));
    let mut changes = site.changes("db");
    proxy.block();
    eventually(|| site.read("changes.log").contains("connecting again"));
    database.sql("DELETE FROM note WHERE id = 1");
    proxy.cut();
    eventually(|| site.read("changes.log").contains("may have been missed"));
    database.sql("DELETE FROM note WHERE id = 2");
    assert_eq!(serde_json::from_str::<Value>(&changes.line()).unwrap()["content"]["id"], 2);
}

// Alone, for its XA transaction.
crate::support::on_each!(alone changes_show_what_was_committed_and_disturb_no_other_reader: mysql, mysql9, mariadb);
fn changes_show_what_was_committed_and_disturb_no_other_reader(server: &Server) {
    let (database, site) = prepare(
        server,
        &format!("{NOTES} CREATE TABLE plain (id INT) ENGINE = MyISAM"),
        NOTE_INDEX,
    );
    let (_running, mut readers) = (site.start(), [site.changes("db"), site.changes("db")]);
    let xid = format!("'{}'", database.name);
    let statements = format!(
        "XA START {xid}; DELETE FROM note; XA END {xid}; XA PREPARE {xid}; XA ROLLBACK {xid};
         BEGIN; INSERT INTO plain VALUES (1); UPDATE note SET views = 1 WHERE id = 1; SAVEPOINT s; DELETE FROM note;
         ROLLBACK TO S; DELETE FROM note WHERE id = 2; COMMIT;
         SET binlog_row_image = 'MINIMAL'; DELETE FROM note"
    );
    assert_follows(&database, &site, &statements);
    // Apart, as it would fail a read that is under way, and that is logged.
    assert_follows(&database, &site, "TRUNCATE note");
    for reader in &mut readers {
        let mut next = || {
            let change: Value = serde_json::from_str(&reader.line()).unwrap();
            json!([change["type"], change["content"], change["changed"]])
        };
        assert_eq!(
            next(),
            json!(["UPDATE", {"id": 1, "body": "a", "views": 1}, {"views": {"before": 0, "after": 1}}])
        );
        assert_eq!(next(), json!(["DELETE", {"id": 2, "body": "b", "views": 0}, {}]));
        assert_eq!(next(), json!(["DELETE", {"id": 1}, {}]));
        assert_eq!(next(), json!(["TRUNCATE", {}, {}]));
    }
    assert_no_warning(&site);
}
