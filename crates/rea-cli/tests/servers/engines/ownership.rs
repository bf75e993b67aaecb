//! Whose an index is, and what happens when it, or its mapping, changes.

use serde_json::{Value, json};

use super::Setup;
use crate::support::*;

/// Makes an index by the readers' name, as someone else would. Returns where to see its documents.
fn create_foreign(setup: &Setup) -> String {
    let (engine, index) = (&setup.engine, setup.index());
    if engine.is_meilisearch {
        engine.call("POST", &format!("indexes/{index}/documents"), json!([{ "id": 1 }]));
        return format!("indexes/{index}/documents");
    }
    engine.call("PUT", &format!("{index}/_doc/1?refresh=true"), json!({ "id": 1 }));
    format!("{index}/_search?filter_path=hits.hits._source")
}

fn delete_index(setup: &Setup) {
    for path in setup.engine.paths() {
        setup.engine.call("DELETE", &path, Value::Null);
    }
}

on_each!(shared an_index_that_rea_did_not_create_is_left_alone: opensearch, opensearch2, meilisearch);
fn an_index_that_rea_did_not_create_is_left_alone(server: &Server) {
    let setup = Setup::new(server, MUSIC, ALBUMS);
    let documents = create_foreign(&setup);
    let before = setup.engine.get(&documents);
    for command in [&["check"][..], &["run", "--once", "--force"]] {
        setup.refuses(command, 1, &["was not created by rea", "another name"]);
    }
    let _running = setup.spawn(&[]);
    setup.refuses(&["wait"], 1, &["was not created by rea"]);
    assert_eq!((setup.engine.get(&documents), setup.engine.paths().len()), (before, 1));

    delete_index(&setup);
    assert_eq!(setup.after("")["1"]["title"], "First");
}

on_each!(shared an_alias_that_rea_did_not_create_is_left_alone: opensearch);
fn an_alias_that_rea_did_not_create_is_left_alone(server: &Server) {
    let setup = Setup::new(server, MUSIC, ALBUMS);
    let theirs = format!("{}_v7", setup.index());
    setup.engine.call("PUT", &theirs, json!({ "aliases": { setup.index(): {} } }));
    setup.refuses(&["run", "--once"], 1, &["was not created by rea"]);
    assert_eq!(setup.engine.paths(), [theirs]);
}

on_each!(shared only_its_own_deployment_finds_an_index_again: opensearch, meilisearch);
fn only_its_own_deployment_finds_an_index_again(server: &Server) {
    let mut setup = Setup::new(server, MUSIC, ALBUMS);
    setup.engine.index = setup.engine.index.to_uppercase();
    setup.define(ALBUMS);
    setup.synced();
    std::fs::remove_dir_all(setup.path("rea-data")).unwrap();
    setup.sql("DELETE FROM album WHERE id = 1; UPDATE album SET title = 'Later'");
    let documents = setup.synced();
    assert_eq!((documents.get("1"), &documents["2"]["title"]), (None, &json!("Later")));
    assert_eq!(setup.engine.paths().len(), 1);

    let other = Site::new(MUSIC, &(setup.engine.sink() + &setup.engine.place(ALBUMS)));
    other.write(
        "named.toml",
        format!("name = 'other'\ndata_dir = 'other'\n{}", other.read("rea.toml")),
    );
    other.ok(&["setup", "--yes", "--config", "named.toml"]);
    other.refuses(
        &["run", "--once", "--force", "-c", "named.toml"],
        1,
        &["the rea named `default`"],
    );
    other.refuses(&["run", "--once"], 1, &["another address", "--force"]);
    assert_eq!(setup.documents(), documents);

    other.ok(&["run", "--once", "--force"]);
    other.ok(&["run", "--once"]);
    assert_eq!(setup.documents()["1"]["title"], "First");
}

on_each!(shared a_deleted_index_is_made_and_loaded_again: opensearch, opensearch2, meilisearch);
fn a_deleted_index_is_made_and_loaded_again(server: &Server) {
    let setup = Setup::new(server, &format!("{MUSIC} {}", more_albums(1)), ALBUMS);
    let running = setup.start();
    let before = setup.documents();
    delete_index(&setup);
    assert_eq!(setup.after(""), before);

    // A versioned delete by itself would create an index, and with no mapping.
    for change in ["DELETE FROM album WHERE id = 3", "UPDATE album SET title = 'New' WHERE id = 2"]
    {
        delete_index(&setup);
        assert_eq!(setup.after(change).as_object().unwrap().len(), 2);
        assert_eq!((setup.engine.paths().len(), setup.found("artist.name:ada")), (1, "1".into()));
    }
    drop(running);
    delete_index(&setup);
    assert_eq!(setup.synced()["2"]["title"], "New");
}

on_each!(shared an_index_that_is_replaced_under_rea_is_left_alone: opensearch, meilisearch);
fn an_index_that_is_replaced_under_rea_is_left_alone(server: &Server) {
    let (setup, gateway) = Setup::behind_a_gateway(server, MUSIC, ALBUMS);
    let _running = setup.start();
    gateway.set(|_| super::gateway::Reply::Cut);
    delete_index(&setup);
    let documents = create_foreign(&setup);
    let before = setup.engine.get(&documents);
    setup.sql("UPDATE album SET title = 'New'");
    gateway.heal();
    setup.refuses(&["wait"], 1, &["was not created by rea"]);
    assert_eq!((setup.engine.get(&documents), setup.engine.paths().len()), (before, 1));
}

on_each!(shared a_new_column_can_be_searched: opensearch, meilisearch);
fn a_new_column_can_be_searched(server: &Server) {
    let setup = Setup::new(server, MUSIC, "[index.main]\ntable = 'artist'");
    let _running = setup.start();
    setup.after("ALTER TABLE artist ADD COLUMN born INTEGER; UPDATE artist SET born = 1800 + id");
    assert_eq!(setup.found("born:>1801"), "2");
}

on_each!(shared a_changed_mapping_is_applied_or_refused: opensearch, opensearch2);
fn a_changed_mapping_is_applied_or_refused(server: &Server) {
    let setup = Setup::new(server, MUSIC, ALBUMS);
    let mut mapping = json!({
        "settings": { "number_of_shards": 2, "index": { "max_result_window": 20000 } },
        "mappings": { "dynamic": false, "properties": { "title": { "type": "text" } } },
    });
    setup.map(ALBUMS, &mapping);
    setup.synced();
    assert_eq!((setup.found("first"), setup.found("ada")), ("1".into(), "".into()));

    mapping["settings"]["index"] = json!({ "number_of_replicas": 0 });
    mapping["mappings"]["properties"] = json!({ "artist.name": { "type": "text" } });
    setup.map(ALBUMS, &mapping);
    assert!(setup.ok(&["check"]).out.contains("its mapping has changed"));
    assert!(setup.ok(&["run", "--once"]).err.contains("rebuilt as generation 2"));
    assert_eq!((setup.found("first"), setup.found("ada")), ("".into(), "1".into()));
    let settings = setup.engine.get(&format!("{}/_settings", setup.index())).to_string();
    assert!(settings.contains(r#""number_of_replicas":"0""#) && !settings.contains("20000"));

    setup.map(ALBUMS, &json!({ "mappings": { "properties": { "title": { "type": "prose" } } } }));
    for command in [&["check"][..], &["run", "--once"]] {
        setup.refuses(command, 1, &["prose", "correct the `mapping` file"]);
    }
    assert_eq!(setup.found("ada"), "1");
}

on_each!(shared changed_settings_are_applied_or_refused: meilisearch);
fn changed_settings_are_applied_or_refused(server: &Server) {
    let setup = Setup::new(server, MUSIC, ALBUMS);
    let settings = json!({ "synonyms": { "debut": ["first"] }, "filterableAttributes": ["title"], "displayedAttributes": ["title"] });
    setup.map(ALBUMS, &settings);
    setup.ok(&["check"]);
    setup.synced();
    assert_eq!((setup.found("debut"), setup.found("-title:first")), ("1".into(), "2".into()));

    setup.map(ALBUMS, &json!({}));
    setup.synced();
    assert_eq!(setup.found("debut"), "");

    setup.map(ALBUMS, &json!({ "synonym": {} }));
    for command in [&["check"][..], &["run", "--once"]] {
        setup.refuses(command, 1, &["`synonym`", "correct the `mapping` file"]);
    }
}
