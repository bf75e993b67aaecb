//! Documents go in, and come out again as they were.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use serde_json::{Value, json};

use super::Setup;
use crate::support::*;

on_each!(shared changes_reach_the_engine: opensearch, opensearch2, meilisearch);
fn changes_reach_the_engine(server: &Server) {
    let setup = Setup::new(server, MUSIC, ALBUMS);
    setup.refuses(&["dump", setup.index()], 1, &["has not been built yet"]);
    setup.ok(&["check"]);
    assert!(setup.engine.paths().is_empty(), "check changes nothing");

    let _running = setup.start();
    let documents = setup.after(
        "UPDATE artist SET name = 'Cy' WHERE id = 1; DELETE FROM track WHERE id = 2;
         DELETE FROM album WHERE id = 2",
    );
    let first =
        json!({ "title": "First", "artist": { "name": "Cy" }, "tracks": [{ "name": "one" }] });
    assert_eq!(documents, json!({ "1": first }));
    assert_eq!(setup.found("cy one"), "1");
    let status = setup.status();
    assert_eq!((&status["state"], &status["documents"]), (&json!("ready"), &json!(1)));
    setup.ok(&["check"]);
}

const NOTES: &str = "[index.main]\ntable = 'note'\nfields = ['text']";

on_each!(shared any_id_comes_back_as_it_was: opensearch, opensearch2, meilisearch);
fn any_id_comes_back_as_it_was(server: &Server) {
    let long = "é".repeat(400);
    let ids = [
        "",
        "..",
        "a b",
        "a_20b",
        "A-1",
        "_rea:1",
        "__",
        "x/y?z#\"\\",
        "北京\n",
        &long,
        &format!("{long}2"),
    ];
    let setup = Setup::new(server, "CREATE TABLE note (id TEXT PRIMARY KEY, text TEXT)", NOTES);
    for (place, id) in ids.iter().enumerate() {
        setup
            .connect()
            .execute("INSERT INTO note VALUES (?, ?)", [id, &*format!("word{place}x")])
            .unwrap();
    }
    let _running = setup.start();
    let expected =
        ids.iter().enumerate().map(|(place, id)| (*id, json!({ "text": format!("word{place}x") })));
    assert_eq!(setup.documents(), Value::from_iter(expected));
    assert_eq!(setup.search(setup.index(), "\"word9x\""), (1, vec![long.clone()]));
    for (id, path) in [("a b", "a%20b"), (&long, &long)] {
        let (status, found) = setup.api(&format!("indexes/{}/docs/{path}", setup.index()));
        assert_eq!((status, &found["id"], found["doc"].get("_rea")), (200, &json!(id), None));
    }
    assert_eq!(setup.api(&format!("indexes/{}/docs/absent", setup.index())).0, 404);
    assert_eq!(setup.after("DELETE FROM note"), json!({}));
}

on_each!(shared no_value_conflicts_with_a_derived_mapping: opensearch, opensearch2, meilisearch);
fn no_value_conflicts_with_a_derived_mapping(server: &Server) {
    let schema = r#"
        CREATE TABLE thing (id INTEGER PRIMARY KEY, extra JSON, loose, day DATE, n INTEGER, "a.b" TEXT, bytes BLOB);
        INSERT INTO thing VALUES
            (1, '{"k": "2021-01-01", "exact": 123456789012345678901234567890.10}', 1, '2021-03-01', 9223372036854775807, 'dotted', x'00ff'),
            (2, '{"k": {"deep": ["walnut", 1, {"": null, "x..y": true}]}}', 'hazel', '+010000-01-01', 'many', NULL, 'text'),
            (3, '"plain"', 1.5, 'someday', 1.5, NULL, NULL),
            (4, (WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n LIMIT 1500)
                 SELECT json_group_object('key' || i, i) FROM n), NULL, NULL, NULL, NULL, NULL);"#;
    let definition =
        "[index.main]\ntable = 'thing'\ncomputed = { mixed = \"iif(id = 1, 'almond', id)\" }";
    let (setup, embedded) = (Setup::new(server, schema, definition), Site::new(schema, definition));
    let (mut documents, mut expected) = (setup.synced(), embedded.synced());
    if setup.engine.is_meilisearch {
        let [found, exact] =
            [&mut documents, &mut expected].map(|all| all["1"]["extra"]["exact"].take());
        assert!((found.as_f64().unwrap() / exact.as_f64().unwrap() - 1.0).abs() < 1e-15);
    } else {
        assert_eq!(setup.dump_text(setup.index()), embedded.dump_text("main"));
        let mapping = setup.engine.get(&format!("{}/_mapping", setup.index())).to_string();
        assert!(!mapping.contains("key1") && !mapping.contains("exact"), "{mapping}");
        assert_eq!(setup.found("extra:walnut"), "2");
    }
    assert_eq!(documents, expected);
    for (query, ids) in
        [("walnut", "2"), ("hazel", "2"), ("mixed:almond", "1"), ("a.b:dotted", "1")]
    {
        assert_eq!(setup.found(query), ids, "{query}");
    }
}

on_each!(shared a_reserved_field_name_is_refused_with_its_fix: opensearch);
fn a_reserved_field_name_is_refused_with_its_fix(server: &Server) {
    let schema = "CREATE TABLE note (_id INTEGER PRIMARY KEY); INSERT INTO note VALUES (7)";
    let setup = Setup::new(server, schema, "[index.main]\ntable = 'note'");
    setup.refuses(&["check"], 1, &["`_id`", "computed = { id = \"_id\" }"]);
    setup.refuses(&["run", "--once"], 1, &["`_id`"]);
    setup.define("[index.main]\ntable = 'note'\nfields = []\ncomputed = { id = '_id' }");
    assert_eq!(setup.synced(), json!({ "7": { "id": 7 } }));
}

on_each!(shared paging_misses_nothing_while_documents_are_deleted: opensearch, meilisearch);
fn paging_misses_nothing_while_documents_are_deleted(server: &Server) {
    let definition = "[index.main]\ntable = 'album'\nfields = ['title']";
    let setup = Setup::new(server, &format!("{MUSIC} {}", more_albums(8_998)), definition);
    let running = setup.start();
    // The dump stops at a full pipe while what it has printed is deleted.
    let mut dump =
        Running(setup.command(&["dump", setup.index()]).stdout(Stdio::piped()).spawn().unwrap());
    let mut ids = BufReader::new(dump.0.stdout.take().unwrap()).lines().map(|line| {
        serde_json::from_str::<Value>(&line.unwrap()).unwrap()["id"]
            .as_str()
            .unwrap()
            .parse()
            .unwrap()
    });
    let mut seen: Vec<u32> = ids.by_ref().take(500).collect();
    setup.sql(&format!("DELETE FROM album WHERE id IN (SELECT value FROM json_each('{seen:?}'))"));
    setup.wait();
    seen.extend(ids);
    seen.sort();
    assert!(seen.into_iter().eq(1..=9_000));
    drop(running);

    // The sweep deletes from each page before it reads the next.
    setup.ok(&["teardown", "--yes"]);
    setup.sql("DELETE FROM album WHERE id % 10 <> 0");
    setup.ok(&["setup", "--yes"]);
    setup.ok(&["run", "--once", "--force"]);
    let left = setup.documents();
    assert_eq!(left.as_object().unwrap().len() as u64, setup.count("album"));
    assert!(left.as_object().unwrap().keys().all(|id| id.ends_with('0')));
}

on_each!(shared a_document_from_elsewhere_is_shown_and_swept: opensearch, meilisearch);
fn a_document_from_elsewhere_is_shown_and_swept(server: &Server) {
    let setup = Setup::new(server, MUSIC, ALBUMS);
    let before = setup.synced();
    let (engine, index) = (&setup.engine, setup.index());
    if engine.is_meilisearch {
        let key = engine.get(&format!("indexes/{index}"))["primaryKey"].take();
        let stray = json!({ "_rea": { &key.as_str().unwrap()[5..]: "15" }, "title": "Stray" });
        engine.call("POST", &format!("indexes/{index}/documents"), stray);
    } else {
        engine.call("PUT", &format!("{index}/_doc/15?refresh=true"), json!({ "title": "Stray" }));
    }
    assert_eq!(setup.documents()["15"], json!({ "title": "Stray" }));
    std::fs::remove_dir_all(setup.path("rea-data")).unwrap();
    assert_eq!(setup.synced(), before);
}
