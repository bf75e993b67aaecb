//! Documents that are altered, deleted and added behind rea's back.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use serde_json::{Value, json};

use super::{TITLES, title};
use crate::support::*;

/// The exit code, and the ids that are missing, stale and orphaned.
fn verify(rig: &Rig, flags: &str) -> (i32, Value) {
    let ran = rig.run(format!("verify --json {flags}").trim());
    let found: Value = serde_json::from_str(&ran.out).unwrap_or_else(|_| panic!("{ran:#?}"));
    (ran.code, ["missing", "stale", "orphaned"].map(|kind| found[kind]["ids"].clone()).into())
}

fn metrics(rig: &Rig) -> String {
    rig.request("GET /metrics").send().unwrap().error_for_status().unwrap().text().unwrap()
}

in_every_sink!(all_that_was_done_behind_its_back_is_found_and_repaired);
fn all_that_was_done_behind_its_back_is_found_and_repaired(sink: Option<&Server>) {
    let definition =
        ALBUMS.replacen("\n    [index.main.one", "\nwhere = 'id <> 5'\n[index.main.one", 1);
    let rig = Rig::new(sink, &format!("{MUSIC} {}", more_albums(9_000)), &definition);
    rig.ok(&["run", "--once"]);
    let right = rig.documents();
    let mut altered = right["1"].clone();
    altered["tracks"][1]["name"] = json!("too");
    rig.tamper(&[
        ("1", Some(altered)),
        ("2", Some(right["2"].clone())),
        ("5", title("Left out")),
        ("8999", None),
        ("stray", title("Stray")),
    ]);
    let _running = rig.start();
    let (code, mut found) = verify(&rig, "");
    found[2].as_array_mut().unwrap().sort_by_key(Value::to_string);
    assert_eq!((code, found), (3, json!([["8999"], ["1"], ["5", "stray"]])), "{}", rig.log());
    rig.says("verify", 3, &["Compared 9002", "1 missing: \"8999\"", "2 orphaned", "--repair"]);
    assert_ne!(rig.documents(), right);

    rig.says("verify --repair", 0, &["They are repaired"]);
    assert!(rig.documents() == right);
    assert_eq!(verify(&rig, ""), (0, json!([[], [], []])));
}

on_each!(shared what_is_changed_in_a_running_engine_is_found_at_once: opensearch, opensearch2);
fn what_is_changed_in_a_running_engine_is_found_at_once(server: &Server) {
    let rig = Rig::new(Some(server), &format!("{MUSIC} {}", more_albums(8)), TITLES);
    let _running = rig.start();
    let right = rig.documents();
    // Each write raises the document's version, at last above any that rea has given.
    (0..30).for_each(|_| rig.tamper(&[("1", title("Altered"))]));
    rig.tamper(&[("2", None), ("11", title("Added"))]);
    assert_eq!(verify(&rig, "--repair"), (0, json!([["2"], ["1"], ["11"]])));
    assert_eq!(rig.documents(), right);
}

in_every_sink!(writes_in_flight_raise_no_alarm);
fn writes_in_flight_raise_no_alarm(sink: Option<&Server>) {
    let rig = Rig::new(sink, &format!("{MUSIC} {}", more_albums(500)), ALBUMS);
    let (_running, is_done, database) = (rig.start(), AtomicBool::new(false), rig.connect());
    let found = std::thread::scope(|scope| {
        let is_done = &is_done;
        scope.spawn(move || {
            let mut random = fastrand::Rng::with_seed(1);
            while !is_done.load(SeqCst) {
                let (id, number) = (random.u32(3..600), random.u32(..));
                let statement = match random.u8(..20) {
                    0 => format!("UPDATE artist SET name = '{number}'"),
                    1..8 => format!("DELETE FROM album WHERE id = {id}"),
                    _ => format!("REPLACE INTO album VALUES ({id}, '{number}', 1)"),
                };
                database.execute_batch(&statement).unwrap();
                std::thread::sleep(std::time::Duration::from_millis(3));
            }
        });
        let found = Vec::from_iter((0..4).map(|_| rig.run("verify")));
        is_done.store(true, SeqCst);
        found
    });
    assert!(found.iter().all(|ran| ran.code == 0), "{found:#?}");
}

#[test]
fn a_repair_deletes_most_of_an_index_only_with_force() {
    let rig = Rig::new(None, MUSIC, TITLES);
    rig.ok(&["run", "--once"]);
    let ids = Vec::from_iter((100..300).map(|id| id.to_string()));
    rig.tamper(&Vec::from_iter(ids.iter().map(|id| (id.as_str(), title("Stray")))));
    rig.tamper(&[("1", None)]);
    let _running = rig.start();
    rig.says("verify --repair", 3, &["200 orphaned", "kept for now", "--force"]);
    assert_eq!(rig.size(), 202);
    rig.says("verify --repair --force", 0, &["They are repaired"]);
    assert_eq!(rig.size(), 2);
}

#[test]
fn a_schedule_puts_its_results_in_the_metrics() {
    let rig = Rig::new(None, MUSIC, TITLES);
    rig.ok(&["run", "--once"]);
    rig.tamper(&[("1", title("Altered")), ("3", title("Added")), ("4", title("Added"))]);
    let has = |line: &str| metrics(&rig).contains(&line.replace(' ', "{index=\"main\"} "));
    let running = rig.start();
    assert!(has("rea_index_documents 4\n") && !metrics(&rig).contains("rea_verify"));
    drop(running);

    rig.define(&format!("{TITLES}verify_every = '1s'"));
    let running = rig.start();
    eventually(|| has("rea_verify_stale_documents 1\n"));
    assert!(has("rea_verify_orphaned_documents 2\n") && has("rea_verify_missing_documents 0\n"));
    assert!(rig.ok(&["status"]).out.contains("3 documents differed"));
    drop(running);

    rig.define(&format!("{TITLES}verify_every = '1s'\nverify_repair = true"));
    let _running = rig.start();
    eventually(|| has("rea_verify_repaired 1\n"));
    assert_eq!(rig.documents(), json!({ "1": title("First"), "2": title("Second") }));
}

#[test]
fn rows_that_stop_matching_unlogged_are_guarded_like_rows_that_are_gone() {
    let rig = Rig::new(
        None,
        &format!("{MUSIC} {}", more_albums(298)),
        &format!("{TITLES}where = 'artist_id > 0'"),
    );
    let running = rig.start();
    rig.unlogged("UPDATE album SET artist_id = NULL");
    rig.says("verify --repair", 3, &["300 orphaned", "--force"]);
    drop(running);
    rig.sql("CREATE TABLE migration (id)");
    rig.refuses(&["run", "--once"], 1, &["300 of its 300", "--force"]);
    assert_eq!(rig.size(), 300);
    rig.ok(&["run", "--once", "--force"]);
    assert_eq!(rig.size(), 0);
}

#[test]
fn a_rollback_undoes_no_repair() {
    for other in ["rebuild = 'standby'", "where = 'id > 0'"] {
        let rig = Rig::new(None, MUSIC, TITLES);
        rig.ok(&["run", "--once"]);
        rig.define(&format!("{TITLES}{other}"));
        let _running = rig.start();
        if other.contains("standby") {
            rig.says("rebuild", 0, &[]);
        }
        rig.unlogged("UPDATE album SET title = 'New'; DELETE FROM album WHERE id = 2");
        rig.says("verify --repair", 0, &["1 stale", "1 orphaned"]);
        rig.says("rollback", 0, &["generation 1"]);
        assert_eq!(rig.documents(), json!({ "1": title("New") }));
    }
}

on_each!(shared copies_under_other_ids_are_orphans: opensearch, opensearch2, meilisearch);
fn copies_under_other_ids_are_orphans(server: &Server) {
    let rig = Rig::new(Some(server), &format!("{MUSIC} {}", more_albums(8_998)), TITLES);
    let (_running, engine, index) = (rig.start(), rig.engine(), rig.index());
    let ids = (1..=9_000).step_by(500);
    if engine.is_meilisearch {
        let path = format!("indexes/{index}");
        let key = engine.get(&path)["primaryKey"].as_str().unwrap().to_owned();
        let copy = |id| {
            let mut document = engine.get(&format!("{path}/documents/{id}"));
            document["_rea"][&key["_rea.".len()..]] = format!("copy{id}").into();
            document
        };
        let flat = json!({ &key: "flat", "title": "Flat" });
        engine.call("POST", &format!("{path}/documents"), ids.map(copy).chain([flat]).collect());
    } else {
        for id in ids {
            rig.tamper(&[(
                &format!("copy{id}"),
                Some(engine.get(&format!("{index}/_source/{id}"))),
            )]);
        }
        rig.says("verify", 3, &["18 orphaned"]);
    }
    rig.says("verify --repair", 0, &[]);
    assert_eq!(rig.status()["documents"], 9_000);
}
