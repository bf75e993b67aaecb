//! An engine that is down, overloaded or slow loses nothing, and holds up nothing else.

use std::collections::HashSet;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use super::gateway::{Reply, Request};
use super::{Setup, TITLES};
use crate::support::*;

fn has_error(setup: &Setup, words: &str) -> bool {
    let status = setup.status();
    status["state"] == "retrying" && status["last_error"].as_str().unwrap().contains(words)
}

on_each!(shared overloaded_items_are_retried_alone_and_never_parked: opensearch, opensearch2);
fn overloaded_items_are_retried_alone_and_never_parked(server: &Server) {
    let (setup, gateway) =
        Setup::behind_a_gateway(server, &format!("{MUSIC} {}", more_albums(38)), TITLES);
    let written = Arc::new(AtomicUsize::new(0));
    let counter = written.clone();
    let refused_once = Mutex::new(HashSet::new());
    // The engine answers 200, and turns down each even id the first time.
    gateway.on_writes(move |request| {
        let lines: Vec<_> = request.body.split_inclusive('\n').collect();
        let judge = |item: &[&str]| {
            let action: Value = serde_json::from_str(item[0]).unwrap();
            let id: u32 = action["index"]["_id"].as_str().unwrap().parse().unwrap();
            if id.is_multiple_of(2) && refused_once.lock().unwrap().insert(id) {
                let status = if id.is_multiple_of(4) { 429 } else { 503 };
                return json!({ "index": { "status": status, "error": { "reason": "the queue is full" } } });
            }
            let mut alone = request.clone();
            alone.body = item.concat();
            let outcome = alone.forward().json()["items"][0].take();
            counter.fetch_add(outcome["index"]["error"].is_null().into(), SeqCst);
            outcome
        };
        Reply::Answer(200, json!({ "items": Vec::from_iter(lines.chunks(2).map(judge)) }).to_string())
    });
    assert!(setup.ok(&["run", "--once"]).err.contains("the queue is full"));
    assert_eq!(setup.documents().as_object().unwrap().len(), 40);
    assert_eq!(written.load(SeqCst), 40, "what the engine took is not sent again");
}

on_each!(shared an_outage_parks_nothing: opensearch, meilisearch);
fn an_outage_parks_nothing(server: &Server) {
    let (setup, gateway) = Setup::behind_a_gateway(server, MUSIC, TITLES);
    let _running = setup.start();
    for status in [429, 503, 401, 400] {
        gateway.on_writes(move |_| Reply::Answer(status, "<html>".into()));
        setup.sql(&format!("UPDATE album SET title = 'Took {status}'"));
        eventually(|| has_error(&setup, &format!("answered {status}")));
        gateway.heal();
        assert_eq!(setup.after("")["2"]["title"], format!("Took {status}"));
    }
}

on_each!(shared an_engine_that_briefly_knows_no_index_causes_no_load: opensearch);
fn an_engine_that_briefly_knows_no_index_causes_no_load(server: &Server) {
    let (setup, gateway) = Setup::behind_a_gateway(server, MUSIC, TITLES);
    let _running = setup.start();
    // As a node does that has started, and not yet read the cluster's state.
    let absent = json!({ "error": { "type": "index_not_found_exception" } }).to_string();
    gateway.set(move |request| match request.method.as_str() {
        "GET" => Reply::Answer(404, absent.clone()),
        _ => Reply::Answer(503, String::new()),
    });
    setup.sql("UPDATE album SET title = 'Again'");
    eventually(|| setup.read("run.log").contains("deleted or replaced"));
    gateway.heal();
    assert_eq!(setup.after("")["1"]["title"], "Again");
    assert_eq!(setup.read("run.log").matches("loading every document").count(), 1);
}

on_each!(shared a_blocked_or_closed_index_parks_nothing: opensearch, opensearch2);
fn a_blocked_or_closed_index_parks_nothing(server: &Server) {
    let setup = Setup::new(server, MUSIC, TITLES);
    let _running = setup.start();
    let call =
        |method, path, body| setup.engine.call(method, &format!("{}/{path}", setup.index()), body);
    call("PUT", "_settings", json!({ "index.blocks.write": true }));
    setup.sql("UPDATE album SET title = 'Blocked'");
    eventually(|| has_error(&setup, "lift the block"));
    call("PUT", "_settings", json!({ "index.blocks.write": null }));
    assert_eq!(setup.after("")["1"]["title"], "Blocked");

    call("POST", "_close", json!(null));
    setup.sql("UPDATE album SET title = 'Closed'");
    eventually(|| setup.read("run.log").contains("closed"));
    call("POST", "_open", json!(null));
    assert_eq!(setup.after("")["1"]["title"], "Closed");
}

on_each!(shared requests_shrink_to_the_limit_and_one_oversized_document_is_parked: opensearch, meilisearch);
fn requests_shrink_to_the_limit_and_one_oversized_document_is_parked(server: &Server) {
    let schema = format!(
        "{MUSIC} {} UPDATE album SET title = printf('%.30000c', 'x') WHERE id = 200",
        more_albums(498)
    );
    let (setup, gateway) = Setup::behind_a_gateway(server, &schema, TITLES);
    let refusals = Arc::new(AtomicUsize::new(0));
    let counter = refusals.clone();
    gateway.on_writes(move |request| {
        if request.body.len() <= 20_000 {
            return request.forward();
        }
        counter.fetch_add(1, SeqCst);
        Reply::Answer(413, String::new())
    });
    let ran = setup.rea(&["run", "--once"]);
    assert!(
        ran.code == 3 && ran.out.contains("\"200\" is parked") && ran.out.contains("413"),
        "{ran:?}"
    );
    assert_eq!(setup.documents().as_object().unwrap().len(), 499);
    assert!(refusals.load(SeqCst) < 10);
}

on_each!(shared a_late_request_takes_no_document_back: opensearch, opensearch2, meilisearch);
fn a_late_request_takes_no_document_back(server: &Server) {
    let (setup, gateway) =
        Setup::behind_a_gateway(server, &format!("{MUSIC} {}", more_albums(2)), TITLES);
    let mut running = setup.start();
    if !setup.engine.is_meilisearch {
        // The engine then forgets the version of a deleted document at once.
        let path = format!("{}/_settings", setup.index());
        setup.engine.call("PUT", &path, json!({ "index.gc_deletes": "0s" }));
    }
    for (is_killed, deleted) in [(false, 3), (true, 4)] {
        let held = Arc::new(Mutex::new(None::<Request>));
        let holder = held.clone();
        gateway.on_writes(move |request| {
            holder.lock().unwrap().get_or_insert_with(|| request.clone());
            if is_killed { Reply::Silence } else { Reply::Cut }
        });
        setup.sql("UPDATE album SET title = 'Old'");
        eventually(|| held.lock().unwrap().is_some());
        gateway.heal();
        if is_killed {
            drop(running);
            running = setup.spawn(&[]);
        }
        let newer = setup.after(&format!(
            "UPDATE album SET title = 'New'; DELETE FROM album WHERE id = {deleted}"
        ));
        assert_eq!(newer["1"]["title"], "New");

        let answer = held.lock().unwrap().take().unwrap().forward().json();
        if setup.engine.is_meilisearch {
            assert_eq!(answer["status"], "enqueued");
        } else {
            assert!(
                answer["items"]
                    .as_array()
                    .unwrap()
                    .iter()
                    .all(|item| item["index"]["status"] == 404)
            );
        }
        assert_eq!((setup.after(""), setup.engine.paths().len()), (newer, 1));
    }
}

on_each!(shared versions_only_rise_and_a_conflict_is_written_over: opensearch, opensearch2);
fn versions_only_rise_and_a_conflict_is_written_over(server: &Server) {
    let setup = Setup::new(server, MUSIC, TITLES);
    let path = format!("{}/_doc/1", setup.index());
    let version = || setup.engine.get(&path)["_version"].as_u64().unwrap();
    let write = |version: u64| {
        let path = format!("{path}?version_type=external&version={version}");
        setup.engine.call("PUT", &path, json!({ "title": "By hand" }))
    };
    let running = setup.start();
    let first = version();
    setup.after("DELETE FROM album WHERE id = 1");
    assert_eq!(write(first + 1)["status"], 409, "a delete has a version too");
    setup.after("INSERT INTO album VALUES (1, 'Back', 1)");
    assert_eq!(write(version())["status"], 409, "an equal version is a conflict");

    let foreign = version() + (1_000_000 << 30);
    write(foreign);
    assert_eq!(setup.after("UPDATE album SET title = 'Ours'")["1"]["title"], "Ours");
    assert!(setup.read("run.log").contains("something else has written"));

    // Neither the log nor the clock knows of versions this high.
    drop(running);
    std::fs::remove_dir_all(setup.path("rea-data")).unwrap();
    let before = version();
    setup.sql("UPDATE album SET title = 'Later'");
    assert!(!setup.ok(&["run", "--once"]).err.contains("something else"));
    assert!(version() > before && before > foreign);
}

on_each!(shared the_later_of_two_writers_keeps_the_index: opensearch);
fn the_later_of_two_writers_keeps_the_index(server: &Server) {
    let setup = Setup::new(server, MUSIC, TITLES);
    let _running = setup.start();
    let twin = Site::new(MUSIC, &(setup.engine.sink() + &setup.engine.place(TITLES)));
    twin.ok(&["run", "--once", "--force"]);
    setup.sql("UPDATE album SET title = 'Ousted'");
    setup.refuses(&["wait"], 1, &["another rea", "stop one"]);
    assert_eq!(setup.documents()["1"]["title"], "First");
}

on_each!(shared a_task_is_followed_to_its_end: meilisearch);
fn a_task_is_followed_to_its_end(server: &Server) {
    let (setup, gateway) = Setup::behind_a_gateway(server, MUSIC, TITLES);
    let _running = setup.start();
    let tasks_are = |status: &'static str| {
        let error = json!({ "code": "no_space_left_on_device", "message": "The disk is full." });
        let task = json!({ "uid": 0, "status": status, "error": error }).to_string();
        gateway.set(move |request| match request.path.starts_with("/tasks/") {
            true => Reply::Answer(200, task.clone()),
            false => request.forward(),
        });
    };
    tasks_are("processing");
    setup.sql("UPDATE album SET title = 'Accepted'");
    eventually(|| setup.documents()["1"]["title"] == "Accepted");
    setup.refuses(&["wait", "--timeout", "0.3"], 1, &["not caught up"]);
    tasks_are("failed");
    eventually(|| has_error(&setup, "The disk is full"));
    gateway.heal();
    assert_eq!(setup.after("")["1"]["title"], "Accepted");
    assert_eq!(setup.read("run.log").matches("loading every document").count(), 1);
}

on_each!(shared a_silent_engine_holds_up_only_its_own_index: opensearch, meilisearch);
fn a_silent_engine_holds_up_only_its_own_index(server: &Server) {
    let definition = format!("{TITLES}\n[index.local]\ntable = 'album'");
    let (setup, gateway) = Setup::behind_a_gateway(server, MUSIC, &definition);
    gateway.set(|_| Reply::Silence);
    let running = setup.spawn(&[]);
    setup.sql(
        "ALTER TABLE album ADD COLUMN year DEFAULT 1977; UPDATE album SET title = 'Meanwhile'",
    );
    // Less than any request's timeout.
    setup.ok(&["wait", "local", "--timeout", "8"]);
    assert_eq!(setup.dump("local")["1"]["year"], 1977);
    setup.refuses(&["wait", "--timeout", "0.1"], 1, &["not caught up"]);

    eventually(|| has_error(&setup, "did not answer in time"));
    assert_eq!(setup.api("healthz").0, 503);
    assert_eq!(running.terminate(), Some(0));
    gateway.heal();
    assert_eq!(setup.synced()["1"]["title"], "Meanwhile");
}

on_each!(shared an_unanswered_write_holds_up_neither_a_new_schema_nor_a_stop: opensearch, meilisearch);
fn an_unanswered_write_holds_up_neither_a_new_schema_nor_a_stop(server: &Server) {
    let definition = format!("{TITLES}\n[index.local]\ntable = 'album'");
    let (setup, gateway) = Setup::behind_a_gateway(server, MUSIC, &definition);
    let (running, unanswered) = (setup.start(), Arc::new(AtomicUsize::new(0)));
    let counter = unanswered.clone();
    gateway.on_writes(move |_| {
        counter.fetch_add(1, SeqCst);
        Reply::Silence
    });
    setup.sql("UPDATE album SET title = 'Unanswered'");
    eventually(|| unanswered.load(SeqCst) > 0);
    setup.sql("ALTER TABLE album ADD COLUMN year DEFAULT 1977");
    // Less than a write's timeout.
    setup.ok(&["wait", "local", "--timeout", "30"]);
    assert_eq!(setup.dump("local")["1"]["year"], 1977);
    eventually(|| unanswered.load(SeqCst) > 1);
    assert_eq!(running.terminate(), Some(0));
    assert!(!setup.read("run.log").contains("did not answer"));
    gateway.heal();
    assert_eq!(setup.synced()["1"]["title"], "Unanswered");
}

on_each!(shared an_engine_that_is_down_at_the_start_is_loaded_when_it_returns: opensearch, meilisearch);
fn an_engine_that_is_down_at_the_start_is_loaded_when_it_returns(server: &Server) {
    let (setup, proxy) = (Setup::new(server, MUSIC, TITLES), Proxy::to(server));
    setup.configure(&(setup.engine.sink_at(&proxy.url(&server.url)) + &setup.engine.place(TITLES)));
    proxy.block();
    setup.refuses(&["check"], 1, &["sink `engine`", "cannot be reached"]);
    let _running = setup.spawn(&[]);
    eventually(|| has_error(&setup, "cannot be reached"));
    proxy.cut();
    assert_eq!(setup.after("")["2"]["title"], "Second");
    assert_eq!(setup.api("healthz").0, 200);
}
