//! Mappings and ingest pipelines: what `rea check` foresees, and whose fault a failed document is.

use serde_json::{Value, json};

use super::gateway::Reply;
use super::{Setup, TITLES};
use crate::support::*;

/// An ingest pipeline with the name of the test's index.
struct Pipeline<'a>(&'a Setup);

impl<'a> Pipeline<'a> {
    fn new(setup: &'a Setup, processors: Value) -> Self {
        let path = format!("_ingest/pipeline/{}", setup.index());
        let answer = setup.engine.call("PUT", &path, json!({ "processors": processors }));
        assert_eq!(answer["acknowledged"], true, "{answer}");
        Self(setup)
    }
}

impl Drop for Pipeline<'_> {
    fn drop(&mut self) {
        self.0.engine.call("DELETE", &format!("_ingest/pipeline/{}", self.0.index()), Value::Null);
    }
}

/// The reasons, by id.
fn parked(setup: &Setup) -> Value {
    let listing: Value = serde_json::from_str(&setup.rea(&["dead", "list", "--json"]).out).unwrap();
    let documents = listing["documents"].as_array().unwrap().iter();
    documents.map(|parked| (parked["id"].as_str().unwrap(), parked["reason"].clone())).collect()
}

on_each!(shared what_a_pipeline_fails_is_parked_with_its_own_reason: opensearch, opensearch2);
fn what_a_pipeline_fails_is_parked_with_its_own_reason(server: &Server) {
    let setup = Setup::new(server, &format!("{MUSIC} {}", more_albums(8)), TITLES);
    let _pipeline = Pipeline::new(
        &setup,
        json!([
            { "fail": { "if": "ctx.title == 'Second'", "message": "no shard wants seconds" } },
            { "script": { "source": "if (ctx.title == 'Odd') { ctx.no.such = 1 }" } },
        ]),
    );
    setup.map(TITLES, &json!({ "settings": { "default_pipeline": setup.index() } }));
    setup.sql("UPDATE album SET title = 'Odd' WHERE id = 7");
    assert_eq!(setup.rea(&["run", "--once"]).code, 3);
    let (parked, documents) = (parked(&setup), setup.documents());
    assert_eq!(parked["2"], "fail_processor_exception: no shard wants seconds");
    assert!(parked["7"].as_str().unwrap().starts_with("script_exception"), "{parked}");
    assert_eq!(parked.as_object().unwrap().len(), 2);
    assert!(["1", "3", "4", "5", "6", "8", "9", "10"].iter().all(|id| documents.get(id).is_some()));
}

on_each!(shared a_missing_pipeline_blocks_the_index: opensearch, opensearch2);
fn a_missing_pipeline_blocks_the_index(server: &Server) {
    let (setup, gateway) = Setup::behind_a_gateway(server, MUSIC, TITLES);
    setup.write("m.json", json!({ "settings": { "default_pipeline": setup.index() } }).to_string());
    let index = setup.engine.place(&format!("{TITLES}\nmapping = 'm.json'"));
    setup.configure(&(setup.engine.sink_at(&gateway.url) + &index));
    let words = ["`index.default_pipeline` does not exist", "create it"];
    setup.refuses(&["check"], 1, &words);
    setup.refuses(&["run", "--once"], 1, &words);

    // Without the right to look, the writes tell.
    gateway.set(|request| match request.path.starts_with("/_ingest") {
        true => Reply::Answer(403, String::new()),
        false => request.forward(),
    });
    let _running = setup.spawn(&[]);
    setup.refuses(&["wait"], 1, &words);
    assert_eq!(setup.status()["state"], "blocked");
    gateway.heal();
    let _pipeline = Pipeline::new(&setup, json!([]));
    assert_eq!(setup.after("")["1"]["title"], "First");
}

on_each!(shared an_items_500_is_parked_only_if_it_is_the_documents: opensearch);
fn an_items_500_is_parked_only_if_it_is_the_documents(server: &Server) {
    let (setup, gateway) = Setup::behind_a_gateway(server, MUSIC, TITLES);
    let _running = setup.start();
    let fail_with = |kind: &str, cause: &str| {
        let error = json!({ "type": kind, "caused_by": { "type": cause, "reason": cause } });
        let items = json!({ "items": [{ "index": { "status": 500, "error": error } }] });
        gateway.on_writes(move |_| Reply::Answer(200, items.to_string()));
        setup.sql(&format!("UPDATE album SET title = '{cause}' WHERE id = 2"));
    };
    for (kind, cause) in [
        ("general_script_exception", "circuit_breaking_exception"),
        ("exception", "i_o_exception"),
        ("exception", "unheard_of_exception"),
    ] {
        fail_with(kind, cause);
        eventually(|| setup.status()["last_error"].to_string().contains(cause));
        let status = setup.status();
        assert!(status["last_error"].as_str().unwrap().contains("document \"2\""), "{status}");
        assert_eq!(status["parked"], 0);
    }
    fail_with("exception", "class_cast_exception");
    assert_eq!(setup.rea(&["wait"]).code, 3);
}

on_each!(shared a_value_that_reads_like_an_outage_is_parked: opensearch, opensearch2);
fn a_value_that_reads_like_an_outage_is_parked(server: &Server) {
    let setup = Setup::new(server, MUSIC, TITLES);
    setup.map(TITLES, &json!({ "mappings": { "properties": { "title": { "type": "integer" } } } }));
    setup.sql(
        "UPDATE album SET title = iif(id = 1, 'no write index is defined', 'pipeline with id [')",
    );
    let _running = setup.spawn(&[]);
    assert_eq!(setup.rea(&["wait", "--timeout", "60"]).code, 3);
    assert_eq!(parked(&setup).as_object().unwrap().len(), 2);
}

on_each!(shared a_column_of_another_type_starts_a_rebuild: opensearch, opensearch2);
fn a_column_of_another_type_starts_a_rebuild(server: &Server) {
    let setup = Setup::new(server, MUSIC, TITLES);
    setup.synced();
    setup.ok(&["teardown", "--yes"]);
    setup.sql("ALTER TABLE album DROP COLUMN title; ALTER TABLE album ADD COLUMN title INTEGER");
    setup.sql("UPDATE album SET title = 9 + id");
    setup.ok(&["setup", "--yes"]);
    assert!(setup.ok(&["check"]).out.contains("its mapping has changed"));
    setup.synced();
    assert_eq!(setup.found("title:[9 TO 10]"), "1");
}

on_each!(shared a_mapping_file_can_be_added_later: opensearch, opensearch2);
fn a_mapping_file_can_be_added_later(server: &Server) {
    let setup = Setup::new(server, &format!("{MUSIC} UPDATE album SET title = 'Café'"), TITLES);
    setup.synced();
    let title = json!({ "type": "text", "fields": { "raw": { "type": "keyword" } } });
    setup.map(TITLES, &json!({ "mappings": { "properties": { "title": title } } }));
    setup.ok(&["check"]);
    setup.synced();
    assert_eq!(setup.found("cafe"), "1 2");
}

on_each!(shared the_words_of_any_json_are_indexed: opensearch, opensearch2);
fn the_words_of_any_json_are_indexed(server: &Server) {
    let schema = r#"CREATE TABLE thing (id INTEGER PRIMARY KEY, extra JSON);
        INSERT INTO thing VALUES
            (1, '{"huge": 1e999, "a\"b" : ["c:\\", "wal\u006eut", null, 42, {"pecan": "\"hazel\""}]}')"#;
    let setup = Setup::new(server, schema, "[index.main]\ntable = 'thing'");
    setup.ok(&["run", "--once"]);
    for (word, count) in [("walnut", 1), ("hazel", 1), ("42", 1), ("pecan", 0), ("null", 0)] {
        let path = format!("{}/_count?q=_rea.text.extra:{word}", setup.index());
        assert_eq!(setup.engine.get(&path)["count"], count, "{word}");
    }
}
