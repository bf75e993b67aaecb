//! A capturing process and its workers.

use std::sync::{Arc, Mutex};

use serde_json::json;

use super::*;
use crate::engines::{Gateway, Reply};

const SCHEMA: &str = "CREATE TABLE item (id INT PRIMARY KEY, name VARCHAR(20)); INSERT INTO item VALUES (1, '1'), (2, '2')";
const ITEMS: &str = "[index.main]\ntable = 'item'\n";

fn rig_on(source: &Server, sink: &'static str) -> Option<(Rig, Server, String)> {
    let (sink, brokers) = (Server::shared(sink)?, shared_brokers()?);
    Some((Rig::from(Some(source), Some(&sink), SCHEMA, ITEMS), sink, brokers))
}

on_each!(shared commands_work_across_the_workers: postgres, mysql, mariadb);
fn commands_work_across_the_workers(source: &Server) {
    let Some((rig, _sink, brokers)) = rig_on(source, "opensearch") else { return };
    rig.write("mapping.json", r#"{"mappings": {"properties": {"name": {"type": "integer"}}}}"#);
    rig.define(&format!("{ITEMS}mapping = '{}'", rig.path("mapping.json").display()));
    move_to_kafka(&rig, &brokers);
    let (_capture, hands) = (rig.spawn(&CAPTURE), beside(&rig));
    eventually(|| {
        rig.status()["last_error"].as_str().is_some_and(|it| it.contains("--role index"))
    });
    let _crew = [(); 2].map(|()| hands.spawn(&INDEX));
    rig.sql(&format!("INSERT INTO item SELECT i + 2, '3' FROM {}", numbers(3_000)));
    rig.wait();
    assert_eq!((rig.size(), rig.status()["documents"].as_u64()), (3_002, Some(3_002)));
    eventually(|| workers(&rig) == 2);
    assert!(rig.ok(&["status"]).out.contains("worker: process"));
    assert!(!hands.path("rea-data").exists());

    rig.sql("UPDATE item SET name = 'no number' WHERE id = 1");
    assert_ne!(rig.rea(&["wait"]).code, 0);
    assert!(rig.rea(&["dead", "list"]).out.contains("no number"));
    rig.sql("UPDATE item SET name = '7' WHERE id = 1; DELETE FROM item WHERE id > 2; ALTER TABLE item ADD more INT");
    eventually(|| rig.rea(&["wait"]).code == 0);
    rig.says("rebuild", 0, &[]);
    rig.says("verify", 0, &["None is missing"]);
    let item = |id, name| json!({ "id": id, "name": name, "more": null });
    assert_eq!(rig.documents(), json!({ "1": item(1, "7"), "2": item(2, "2") }));
}

on_each!(shared a_frozen_workers_late_write_revives_nothing: postgres);
fn a_frozen_workers_late_write_revives_nothing(source: &Server) {
    let Some((rig, sink, brokers)) = rig_on(source, "opensearch") else { return };
    move_to_kafka(&rig, &brokers);
    let (gateway, late, other) = (Gateway::to(&sink.url), beside(&rig), beside(&rig));
    late.write("rea.toml", rig.read("rea.toml").replace(&sink.url, &gateway.url));
    let (_capture, frozen) = (rig.spawn(&CAPTURE), late.spawn(&INDEX));
    rig.wait();
    // Versions alone would protect a deleted document only for a minute.
    rig.engine().call("PUT", &format!("{}/_settings", rig.index()), json!({ "gc_deletes": "0s" }));

    let held = Arc::new(Mutex::new(None));
    let holder = held.clone();
    gateway.set(move |request| {
        holder.lock().unwrap().get_or_insert(request.clone());
        Reply::Silence
    });
    rig.sql("UPDATE item SET name = 'stale' WHERE id = 1");
    eventually(|| held.lock().unwrap().is_some());
    frozen.signal("STOP");
    let _other = other.spawn(&INDEX);
    let expected = json!({ "2": { "id": 2, "name": "2" } });
    assert_eq!(rig.after("DELETE FROM item WHERE id = 1"), expected);

    let request = held.lock().unwrap().take().unwrap();
    assert!(
        request.body.contains("stale")
            && request.forward().json().to_string().contains("index_not_found")
    );
    gateway.heal();
    frozen.signal("CONT");
    eventually(|| workers(&rig) == 2);
    assert_eq!(
        rig.after("INSERT INTO item VALUES (3, '3'); DELETE FROM item WHERE id = 3"),
        expected
    );
}

on_each!(shared a_deployment_moves_to_kafka_and_back_with_all_that_it_holds: postgres);
fn a_deployment_moves_to_kafka_and_back_with_all_that_it_holds(source: &Server) {
    let Some((rig, _sink, brokers)) = rig_on(source, "meilisearch") else { return };
    let (running, alone) = (rig.start(), rig.read("rea.toml"));
    rig.says("pause", 0, &[]);
    rig.sql("INSERT INTO item VALUES (3, 'in the log')");
    eventually(|| rig.status()["backlog"] == 1);
    assert_eq!(running.terminate(), Some(0));
    rig.sql("INSERT INTO item VALUES (4, 'in the database')");

    move_to_kafka(&rig, &brokers);
    rig.refuses(&["run", "--role", "index"], 2, &["OpenSearch", "late write"]);
    let (first, second) = (rig.spawn(&[]), beside(&rig));
    until_it_says(&rig, "listening on", 2);
    let standby = second.spawn(&[]);
    until_it_says(&second, "standing by", 1);
    assert_eq!(second.request("GET /healthz").send().unwrap().status(), 503);
    second.refuses(&["status"], 1, &["stands by"]);
    beside(&rig).refuses(&["run", "--once"], 1, &["in use by process"]);

    assert_eq!(first.terminate(), Some(0));
    until_it_says(&second, "listening on", 1);
    assert_eq!(second.status()["state"], "paused");
    second.ok(&["resume", rig.index()]);
    second.wait();
    assert_eq!(rig.size(), 4);

    assert_eq!(standby.terminate(), Some(0));
    rig.sql("DELETE FROM item WHERE id = 1");
    second.write("rea.toml", alone);
    let last = second.ok(&["run", "--once"]).err;
    assert_eq!(rig.size(), 3);
    let logs = [rig.log(), second.read("run.log"), last].concat();
    assert!(logs.matches("every document").count() == 1, "{logs}");
}

#[test]
fn a_capturing_process_that_was_frozen_stands_by() {
    let (Some(sink), Some(brokers)) = (Server::shared("opensearch"), shared_brokers()) else {
        return;
    };
    let engine = crate::engines::Engine::on(&sink);
    let file = format!(
        "name = '{}'\nlisten = '127.0.0.1:0'\ntoken = 'the-same-on-every-machine'\n[log]\nkafka = '{brokers}'\n{}{}",
        unique_name(),
        engine.sink(),
        engine.place("[index.main]\npush = true\n")
    );
    let [first, second] = [(); 2].map(|()| Site::empty());
    [&first, &second].iter().for_each(|site| site.write("rea.toml", &file));
    let push = |site: &Site, id: u32| {
        let line = format!("POST /indexes/{}/docs", engine.index);
        site.call_as(
            "the-same-on-every-machine",
            &line,
            &json!({ "id": id, "data": {} }).to_string(),
        )
        .0
    };
    let frozen = first.start();
    first.ok(&["pause", &engine.index]);
    assert_eq!(push(&first, 1) / 100, 2);
    let successor = second.spawn(&[]);
    until_it_says(&second, "standing by", 1);
    assert_eq!(push(&second, 2), 503);

    frozen.signal("STOP");
    until_it_says(&second, "listening on", 1);
    assert_eq!(push(&second, 3) / 100, 2);
    frozen.signal("CONT");
    until_it_says(&first, "standing by", 1);
    drop(successor);
    until_it_says(&first, "listening on", 2);
    first.ok(&["resume", &engine.index]);
    first.wait();
    assert_eq!(first.dump(&engine.index), json!({ "1": {}, "3": {} }));
}

on_each!(shared workers_follow_edits_and_refuse_another_database: postgres);
fn workers_follow_edits_and_refuse_another_database(source: &Server) {
    let Some((rig, sink, brokers)) = rig_on(source, "opensearch") else { return };
    move_to_kafka(&rig, &brokers);
    let (hands, file) = (beside(&rig), rig.read("rea.toml"));
    hands.write(
        "rea.toml",
        file.replace(&format!("/{}'", rig.database.as_ref().unwrap().name), "/rea'"),
    );
    let _running = (rig.spawn(&CAPTURE), hands.spawn(&INDEX));
    eventually(|| {
        rig.status()["last_error"].as_str().is_some_and(|it| it.contains("another database"))
    });
    hands.write("rea.toml", &file);
    rig.wait();

    // One that no worker takes holds up no other.
    let second = crate::engines::Engine::on(&sink);
    let edited = format!("{file}{}fields = ['name']", second.place(ITEMS));
    rig.write("rea.toml", &edited);
    until_it_says(&rig, "does not take it", 1);
    rig.sql("DELETE FROM item WHERE id = 2");
    rig.says("wait", 0, &[]);
    assert_eq!(rig.size(), 1);
    hands.write("rea.toml", edited);
    rig.wait();
    assert_eq!(rig.dump(&second.index), json!({ "1": { "name": "1" } }));
}

on_each!(shared a_standby_takes_the_database_from_a_process_that_is_frozen: postgres, mysql, mariadb);
fn a_standby_takes_the_database_from_a_process_that_is_frozen(source: &Server) {
    let Some(brokers) = shared_brokers() else { return };
    let rig = Rig::from(Some(source), None, SCHEMA, ITEMS);
    move_to_kafka(&rig, &brokers);
    let (frozen, second) = (rig.start(), beside(&rig));
    let _standby = second.spawn(&[]);
    until_it_says(&second, "standing by", 1);
    frozen.signal("STOP");
    rig.sql("DELETE FROM item WHERE id = 1");
    until_it_says(&second, "listening on", 1);
    second.wait();
    frozen.signal("CONT");
    until_it_says(&rig, "standing by", 1);
    rig.sql("UPDATE item SET name = 'new'");
    second.wait();
    assert_eq!(second.dump("main"), json!({ "2": { "id": 2, "name": "new" } }));
}

on_each!(shared neither_a_missing_topic_nor_a_worker_without_its_engine_holds_up_the_rest: postgres);
fn neither_a_missing_topic_nor_a_worker_without_its_engine_holds_up_the_rest(source: &Server) {
    let Some((rig, sink, _)) = rig_on(source, "opensearch") else { return };
    let (cluster, second) =
        (rdkafka::mocking::MockCluster::new(1).unwrap(), crate::engines::Engine::on(&sink));
    // It cannot be asked to create a topic.
    let create = |name: &str, partitions| {
        let topic = format!("rea.{}.{name}", rig.database.as_ref().unwrap().name);
        cluster.create_topic(&topic, partitions, 1).unwrap();
    };
    let create_for = |index| {
        ["live", "bulk"].into_iter().for_each(|kind| create(&format!("index.{index}.{kind}"), 6))
    };
    ["journal", "snapshots", "workers", "answers"].into_iter().for_each(|name| create(name, 1));
    create_for(rig.index());
    rig.write("rea.toml", rig.read("rea.toml") + &second.place(ITEMS));
    move_to_kafka(&rig, &cluster.bootstrap_servers());
    let (gateway, healthy, cut_off) = (Gateway::to(&sink.url), beside(&rig), beside(&rig));
    gateway.set(|_| Reply::Cut);
    cut_off.write("rea.toml", rig.read("rea.toml").replace(&sink.url, &gateway.url));
    let _running = [rig.spawn(&CAPTURE), healthy.spawn(&INDEX), cut_off.spawn(&INDEX)];
    until_it_says(&cut_off, "of 2 workers", 1);

    rig.sql(&format!("INSERT INTO item SELECT i + 2, '3' FROM {}", numbers(100)));
    rig.ok(&["wait", rig.index(), "--timeout", "60"]);
    assert_eq!(rig.size(), 102);
    until_it_says(&rig, "cannot be created", 1);
    create_for(&second.index);
    rig.wait();
    assert_eq!(rig.dump_text(&second.index).len(), 102);
    assert!(
        rig.log().contains("the worker in process")
            && cut_off.read("run.log").contains(&gateway.url),
        "{}",
        rig.log()
    );
}

#[test]
fn settings_that_cannot_work_are_refused() {
    let site = Site::new(MUSIC, ALBUMS);
    for role in ["capture", "index"] {
        site.refuses(&["run", "--role", role], 2, &["add [log]"]);
    }
    let log = |rest: &str| format!("{ALBUMS}\n[log]\nkafka = 'localhost:9092'\n{rest}");
    let topic = "changes = { brokers = 'localhost:9092', topic = 'a', format = 'canal' }";
    for (file, words) in [
        (format!("{ALBUMS}\n[log]\nkafka = 'kafka://me:secret@host:9092'"), "HOST:PORT"),
        (log("user = 'me'"), "both `user` and `password`"),
        (log("security = 'plaintext'\nuser = 'me'\npassword = 'secret'"), "begins with \"sasl\""),
        (log("security = 'SASL-SSL'"), "did you mean `sasl_ssl`"),
        (log("security = 'plaintext'\nca_file = 'ca.pem'"), "need TLS"),
        (log("partitions = 0"), "from 1 to 256"),
        (log("[index.pushed]\npush = true"), "give it a `sink`"),
        (
            format!("[source.b]\n{topic}\n[index.a]\nsource = 'b'\ntable = 'a'\nwhere = 'id > 1'"),
            "give source `b` a `url`",
        ),
        (
            format!("[source.b]\n{}\n{ALBUMS}", topic.replace("canal", "cannal")),
            "did you mean `canal`",
        ),
    ] {
        site.configure(&file);
        let ran = site.rea(&["run", "--once"]);
        assert!(
            ran.code == 2 && ran.err.contains(words) && !ran.err.contains("secret"),
            "{file}: {ran:#?}"
        );
    }
}
