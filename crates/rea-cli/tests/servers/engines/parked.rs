//! Documents that an engine rejects, and `rea dead`.

use serde_json::{Value, json};

use super::Setup;
use crate::support::*;

const DEFINITION: &str = "[index.main]\ntable = 'place'";

/// Of 20 places, 7 and 13 have a position that the engine does not take.
fn with_two_bad_places(server: &Server) -> Setup {
    let schema = r#"
        CREATE TABLE place (id INTEGER PRIMARY KEY, _geo JSON);
        WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n LIMIT 20)
        INSERT INTO place SELECT i, json_object('lat', iif(i IN (7, 13), 'north', i), 'lng', 0) FROM n"#;
    let setup = Setup::new(server, schema, DEFINITION);
    let mapping = match setup.engine.is_meilisearch {
        true => json!({ "filterableAttributes": ["_geo"] }),
        false => json!({ "mappings": { "properties": { "_geo.lat": { "type": "double" } } } }),
    };
    setup.map(DEFINITION, &mapping);
    setup
}

/// The exit code, and the JSON that was printed.
fn dead(site: &Site, arguments: &[&str]) -> (i32, Value) {
    let ran = site.rea(&[&["dead"], arguments, &["--json"]].concat());
    (ran.code, serde_json::from_str(&ran.out).unwrap_or_else(|_| panic!("{ran:?}")))
}

fn listed(site: &Site, arguments: &[&str]) -> Vec<String> {
    let (code, listing) = dead(site, &[&["list"], arguments].concat());
    let documents = listing["documents"].as_array().unwrap();
    assert_eq!(code, if documents.is_empty() { 0 } else { 3 });
    documents.iter().map(|parked| parked["id"].as_str().unwrap().into()).collect()
}

on_each!(shared a_rejected_document_is_parked_and_the_rest_go_on: opensearch, opensearch2, meilisearch);
fn a_rejected_document_is_parked_and_the_rest_go_on(server: &Server) {
    let setup = with_two_bad_places(server);
    let (_running, index) = (setup.spawn(&[]), setup.index());
    assert_eq!(setup.rea(&["wait"]).code, 3);
    assert_eq!(setup.documents().as_object().unwrap().len(), 18);
    let ran = setup.rea(&["dead", "list"]);
    assert!(ran.out.starts_with(&format!("{index}\t13\t")) && ran.out.contains("north"), "{ran:?}");
    assert_eq!(
        dead(&setup, &["replay", index, "7"]),
        (3, json!({ "replayed": 1, "still_parked": 1 }))
    );

    setup.sql("UPDATE place SET _geo = NULL WHERE id = 7");
    assert_eq!(setup.rea(&["wait"]).code, 3);
    assert_eq!(
        (listed(&setup, &[]), &setup.documents()["7"]["id"]),
        (vec!["13".into()], &json!(7))
    );

    // The engine keeps the last version that it took.
    assert_eq!(dead(&setup, &["drop", index, "13"]), (0, json!({ "dropped": 1 })));
    setup.sql("UPDATE place SET _geo = json_object('lat', 'south', 'lng', 0) WHERE id = 1");
    assert_eq!(setup.rea(&["wait"]).code, 3);
    assert_eq!(
        (listed(&setup, &[]), &setup.documents()["1"]["_geo"]["lat"]),
        (vec!["1".into()], &json!(1))
    );
    assert_eq!(setup.after("DELETE FROM place WHERE id = 1").get("1"), None);
}

on_each!(shared replay_writes_what_the_engine_now_takes: opensearch);
fn replay_writes_what_the_engine_now_takes(server: &Server) {
    let setup = with_two_bad_places(server);
    let (_running, index) = (setup.spawn(&[]), setup.index());
    assert_eq!(setup.rea(&["wait"]).code, 3);
    let lenient =
        json!({ "properties": { "_geo.lat": { "type": "double", "ignore_malformed": true } } });
    setup.engine.call("PUT", &format!("{index}/_mapping"), lenient);
    setup.refuses(&["dead", "replay", index, "7", "8"], 2, &["no parked document \"8\""]);
    assert_eq!(
        dead(&setup, &["replay", index, "7"]),
        (0, json!({ "replayed": 1, "still_parked": 0 }))
    );
    assert_eq!(listed(&setup, &[index]), ["13"]);
    assert_eq!(dead(&setup, &["replay"]), (0, json!({ "replayed": 1, "still_parked": 0 })));
    assert_eq!(setup.after("").as_object().unwrap().len(), 20);
}

#[test]
fn many_parked_documents_are_paged_with_or_without_the_service() {
    let schema = "CREATE TABLE place (id INTEGER PRIMARY KEY, extra JSON);
        WITH RECURSIVE n(i) AS (SELECT 1000 UNION ALL SELECT i + 1 FROM n LIMIT 1200)
        INSERT INTO place SELECT i, '{' FROM n";
    let site = Site::new(schema, DEFINITION);
    let running = site.spawn(&[]);
    assert_eq!(site.rea(&["wait"]).code, 3);
    assert_eq!(listed(&site, &[]).len(), 1_200);
    assert_eq!(listed(&site, &["main", "--after", "2100", "--limit", "2"]), ["2101", "2102"]);
    assert_eq!(dead(&site, &["list", "--limit", "1"]).1["more"], true);
    assert_eq!(listed(&site, &["main", "2199", "5"]), ["2199"]);
    site.refuses(&["dead", "list", "mian"], 2, &["`main`"]);

    drop(running);
    assert_eq!(dead(&site, &["drop"]), (0, json!({ "dropped": 1_200 })));
    assert!(listed(&site, &[]).is_empty());
}
