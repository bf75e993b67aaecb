//! Documents go in, and come out again as they were.

use serde_json::json;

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
