//! A rebuild's load beside the changes that overtake it.

use std::sync::{Mutex, mpsc};

use serde_json::json;

use super::{TITLES, title};
use crate::support::*;

on_each!(shared a_batch_that_was_read_earlier_undoes_no_update_and_no_delete: opensearch, meilisearch);
fn a_batch_that_was_read_earlier_undoes_no_update_and_no_delete(server: &Server) {
    let (rig, gateway) = Rig::behind_a_gateway(server, MUSIC, TITLES);
    let _running = rig.start();
    let ((read, is_read), (release, released)) = (mpsc::channel(), mpsc::channel::<()>());
    let released = Mutex::new(released);
    gateway.on_writes(move |request| {
        if request.body.contains("First") {
            read.send(()).unwrap();
            let _ = released.lock().unwrap().recv();
        }
        request.forward()
    });
    rig.says("rebuild --detach", 0, &[]);
    is_read.recv_timeout(PATIENCE).unwrap();
    let right =
        rig.after("UPDATE album SET title = 'Later' WHERE id = 1; DELETE FROM album WHERE id = 2");
    assert_eq!(right, json!({ "1": title("Later") }));
    drop(release);
    eventually(|| rig.status()["generation"] == 2);
    assert_eq!(rig.documents(), right);
}

/// With pages by offset, each delete before the cursor would make the load skip a row.
#[test]
fn a_killed_rebuild_goes_on_from_its_cursor_whatever_was_deleted_before_that() {
    let definition = "[index.main]\ntable = 'album'\nfields = []";
    let rig = Rig::new(None, &format!("{MUSIC} {}", more_albums(299_998)), definition);
    let running = rig.start();
    let left = || rig.status()["rebuild"]["left"].as_u64();
    rig.says("rebuild --rate 5000 --detach", 0, &[]);
    eventually(|| left().is_some_and(|left| (1..280_000).contains(&left)));
    drop(running);
    rig.sql("DELETE FROM album WHERE id BETWEEN 3 AND 1002");

    let _running = rig.spawn(&[]);
    eventually(|| left() > Some(0));
    assert!(left() < Some(299_000));
    rig.says("rebuild --rate 0", 0, &["generation 2, with 299000 documents"]);
    assert_eq!(rig.log().matches("loading every document").count(), 2, "{}", rig.log());
}

on_each_database!(shared a_transaction_that_straddles_the_load_is_not_lost);
fn a_transaction_that_straddles_the_load_is_not_lost(server: &Server) {
    let schema = format!(
        "CREATE TABLE album (id INT PRIMARY KEY, title TEXT); INSERT INTO album SELECT i, 'Old' FROM {}",
        numbers(100)
    );
    let rig = Rig::from(Some(server), None, &schema, TITLES);
    let _running = rig.start();
    rig.sql(
        "BEGIN; UPDATE album SET title = 'New' WHERE id = 1; DELETE FROM album WHERE id = 2;
             INSERT INTO album VALUES (0, 'New')",
    );
    rig.says("rebuild --rate 10 --detach", 0, &[]);
    eventually(|| rig.status()["rebuild"]["done"].as_u64() >= Some(3));
    rig.sql("COMMIT");
    rig.says("rebuild --rate 0", 0, &["generation 2, with 100 documents"]);
    let found = rig.documents();
    assert_eq!(
        [0, 1, 2].map(|id| found.get(id.to_string()).cloned()),
        [title("New"), title("New"), None]
    );
}

on_each_database!(shared binary_keys_are_paged_and_verified_in_the_databases_own_order);
fn binary_keys_are_paged_and_verified_in_the_databases_own_order(server: &Server) {
    let (kind, bytes) = match server.name.starts_with("postgres") {
        true => ("BYTEA", "decode(md5(i::text), 'hex')"),
        false => ("VARBINARY(16)", "UNHEX(SUBSTR(SHA2(i, 256), 1, 32))"),
    };
    let schema = format!(
        "CREATE TABLE album (id {kind} PRIMARY KEY, title TEXT); INSERT INTO album SELECT {bytes}, 'A' FROM {}",
        numbers(9_000)
    );
    let rig = Rig::from(Some(server), None, &schema, TITLES);
    let _running = rig.start();
    rig.says("rebuild", 0, &["with 9000 documents"]);
    rig.says("verify", 0, &["Compared 9000"]);
}
