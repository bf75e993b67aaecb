//! An engine that has gone back, or on, without rea.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use serde_json::{Value, json};

use super::gateway::Reply;
use super::{Setup, TITLES};
use crate::support::*;

fn loads(setup: &Setup) -> usize {
    setup.read("run.log").matches(" every document").count()
}

/// Returns what takes document 1, and the engine's record of writes, back to how they are now. That
/// is all that rea can see of restored disks.
fn back_up(setup: &Setup) -> Box<dyn Fn() + '_> {
    let (engine, index) = (&setup.engine, setup.index());
    if engine.is_meilisearch {
        let tasks = move || {
            let listed = engine.get(&format!("tasks?indexUids={index}&limit=1000"));
            Vec::from_iter(
                listed["results"].as_array().unwrap().iter().map(|t| t["uid"].to_string()),
            )
        };
        let (document, kept) = (engine.get(&format!("indexes/{index}/documents/1")), tasks());
        return Box::new(move || {
            engine.call("POST", &format!("indexes/{index}/documents"), document.clone());
            let later = Vec::from_iter(tasks().into_iter().filter(|uid| !kept.contains(uid)));
            engine.call("DELETE", &format!("tasks?uids={}", later.join(",")), Value::Null);
        });
    }
    let real = format!("{index}_rea1");
    let document = engine.get(&format!("{index}/_source/1"));
    let aliases = engine.get(&format!("{real}/_alias/*_W*"))[&real]["aliases"].take();
    Box::new(move || {
        engine.call("PUT", &format!("{index}/_doc/1?refresh=true"), document.clone());
        let old = aliases.as_object().unwrap().keys().next().unwrap();
        engine.call("DELETE", &format!("{real}/_alias/*_W*"), Value::Null);
        engine.call("PUT", &format!("{real}/_alias/{old}"), json!({}));
    })
}

on_each!(shared a_restored_engine_is_loaded_again: opensearch, opensearch2, meilisearch);
fn a_restored_engine_is_loaded_again(server: &Server) {
    let (setup, gateway) = Setup::behind_a_gateway(server, MUSIC, TITLES);
    setup.synced();
    let restore = back_up(&setup);
    setup.sql("UPDATE album SET title = 'Later'");
    setup.synced();
    restore();
    assert_eq!(setup.documents()["1"]["title"], "First");
    let _running = setup.start();
    assert_eq!((&setup.documents()["1"]["title"], loads(&setup)), (&json!("Later"), 1));

    gateway.set(|_| Reply::Cut);
    restore();
    gateway.heal();
    assert_eq!((&setup.after("")["1"]["title"], loads(&setup)), (&json!("Later"), 2));
    assert!(setup.read("run.log").contains("restored from a backup"));
}

on_each!(shared a_snapshot_restored_over_the_index_is_loaded_again: opensearch);
fn a_snapshot_restored_over_the_index_is_loaded_again(server: &Server) {
    let (setup, gateway) = Setup::behind_a_gateway(server, MUSIC, TITLES);
    // The test servers have no snapshot repository, and only a restore can set this.
    let restore = |history: &str| {
        let path = format!("{}/_doc/1?refresh=true", setup.index());
        setup.engine.call("PUT", &path, json!({ "title": "Old" }));
        let settings = format!(r#""index.history.uuid":"{history}","index.uuid""#);
        gateway.set(move |request| match request.forward() {
            Reply::Answer(status, body) => {
                Reply::Answer(status, body.replace(r#""index.uuid""#, &settings))
            }
            other => other,
        });
    };
    let running = setup.start();
    restore("one");
    assert_eq!(setup.after("")["1"]["title"], "First");
    drop(running);
    restore("two");
    assert_eq!(setup.synced()["1"]["title"], "First");
}

on_each!(shared a_task_that_came_while_rea_was_stopped_is_undone: meilisearch);
fn a_task_that_came_while_rea_was_stopped_is_undone(server: &Server) {
    let setup = Setup::new(server, MUSIC, TITLES);
    drop(setup.start());
    let before = setup.documents();
    setup.engine.call("DELETE", &format!("indexes/{}/documents", setup.index()), Value::Null);
    assert_eq!(setup.synced(), before);
}

on_each!(shared a_kill_in_mid_write_causes_no_load: opensearch, meilisearch);
fn a_kill_in_mid_write_causes_no_load(server: &Server) {
    let (setup, gateway) = Setup::behind_a_gateway(server, MUSIC, TITLES);
    let mut running = setup.start();
    for change in ["UPDATE album SET title = 'New'", "DELETE FROM album WHERE id = 2"] {
        let arrived = Arc::new(AtomicBool::new(false));
        let flag = arrived.clone();
        gateway.on_writes(move |request| {
            request.forward();
            flag.store(true, SeqCst);
            Reply::Silence
        });
        setup.sql(change);
        eventually(|| arrived.load(SeqCst));
        drop(running);
        gateway.heal();
        running = setup.start();
    }
    assert_eq!((setup.documents(), loads(&setup)), (json!({ "1": { "title": "New" } }), 1));
}

on_each!(shared two_writers_do_not_load_for_ever: meilisearch);
fn two_writers_do_not_load_for_ever(server: &Server) {
    let setup = Setup::new(server, MUSIC, TITLES);
    let running = setup.start();
    let twin = Site::new(MUSIC, &(setup.engine.sink() + &setup.engine.place(TITLES)));
    twin.sql("UPDATE album SET title = 'Twin'");
    let twin_running = twin.spawn(&["--force"]);
    let blocked =
        || [&setup.site, &twin].into_iter().find(|site| site.read("run.log").contains("in a row"));
    eventually(|| blocked().is_some());
    let blocked = blocked().unwrap();
    assert_eq!(blocked.status()["state"], "blocked");
    blocked.refuses(&["wait"], 1, &["another rea", "stop that"]);

    drop((running, twin_running));
    assert_eq!(setup.synced()["1"]["title"], "First");
}
