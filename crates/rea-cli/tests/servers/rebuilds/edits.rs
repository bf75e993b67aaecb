//! What rea does unasked when the file is edited, or the index is lost.

use serde_json::{Value, json};

use super::{TITLES, title};
use crate::engines::Reply;
use crate::support::*;

const WITH_ARTIST: &str = "one.artist = { table = 'artist', fields = ['name'] }";

fn with_artist(title: &str, artist: &str) -> Value {
    json!({ "title": title, "artist": { "name": artist } })
}

in_every_sink!(the_old_generation_goes_on_under_its_old_definition);
fn the_old_generation_goes_on_under_its_old_definition(sink: Option<&Server>) {
    let rig = Rig::new(sink, MUSIC, &format!("{TITLES}{WITH_ARTIST}"));
    rig.ok(&["run", "--once"]);
    // It is held for being so small, and the file no longer names the artists' table.
    rig.define(&format!("{TITLES}where = 'id > 2'"));
    rig.ok(&["setup", "--yes"]);
    let running = rig.spawn(&[]);
    rig.sql("UPDATE artist SET name = 'Cy' WHERE id = 1");
    rig.says("wait", 3, &["it has 0 documents"]);
    assert_eq!(rig.documents()["1"], with_artist("First", "Cy"));

    rig.sql("INSERT INTO album VALUES (3, 'Third', 1)");
    rig.wait();
    assert_eq!(rig.documents(), json!({ "3": title("Third") }));

    // A rollback stands, though the file is as it was.
    rig.says("rollback", 0, &["generation 1", "differs from rea.toml"]);
    drop(running);
    let running = rig.start();
    assert_eq!(rig.after("UPDATE artist SET name = 'Di'")["3"], with_artist("Third", "Di"));
    assert_eq!(rig.status()["differs_from_file"], true);

    drop(running);
    rig.define(TITLES);
    assert!(rig.ok(&["run", "--once"]).err.contains("rebuilt as generation 3"));
    assert_eq!(
        rig.documents(),
        json!({ "1": title("First"), "2": title("Second"), "3": title("Third") })
    );
}

#[test]
fn an_edit_that_is_undone_needs_no_load_and_one_that_says_the_same_no_rebuild() {
    let rig = Rig::new(None, MUSIC, &format!("{TITLES}{WITH_ARTIST}"));
    rig.ok(&["run", "--once"]);
    rig.define(&format!("# A note\n\n{TITLES}grace_period = '2h'\n{WITH_ARTIST}"));
    assert_eq!(rig.ok(&["run", "--once"]).err, "");
    rig.define(TITLES);
    rig.ok(&["run", "--once"]);
    rig.define(&format!("{TITLES}{WITH_ARTIST}"));
    let log = rig.ok(&["run", "--once"]).err;
    assert!(log.contains("readers now use generation 1") && !log.contains("loading"), "{log}");
    assert_eq!(rig.documents()["2"], with_artist("Second", "Bo"));
}

#[test]
fn a_wrong_edit_leaves_readers_their_index() {
    let rig = Rig::new(None, MUSIC, TITLES);
    rig.ok(&["run", "--once"]);
    rig.define("[index.main]\ntable = 'album'\nfields = ['titel']");
    let _running = rig.spawn(&[]);
    rig.sql("UPDATE album SET title = 'New'");
    rig.says("wait", 2, &["titel"]);
    assert_eq!(rig.documents()["1"]["title"], "New");
}

on_each!(shared a_lost_index_is_restored_unasked: opensearch, opensearch2, meilisearch);
fn a_lost_index_is_restored_unasked(server: &Server) {
    let (rig, gateway) =
        Rig::behind_a_gateway(server, &format!("{MUSIC} {}", more_albums(98)), TITLES);
    let (engine, index) = (rig.engine(), rig.index());
    let empty = || match engine.is_meilisearch {
        true => engine.call("DELETE", &format!("indexes/{index}/documents"), Value::Null),
        false => {
            let all = json!({ "query": { "match_all": {} } });
            engine.call("POST", &format!("{index}/_delete_by_query?refresh=true"), all)
        }
    };
    let delete = || engine.call("DELETE", &engine.paths()[0], Value::Null);
    let count = || match engine.is_meilisearch {
        true => engine.get(&format!("indexes/{index}/stats"))["numberOfDocuments"].as_u64(),
        false => engine.get(&format!("{index}/_count"))["count"].as_u64(),
    };
    let running = rig.start();
    for harm in [&empty as &dyn Fn() -> Value, &delete] {
        rig.wait();
        gateway.set(|_| Reply::Cut);
        harm();
        assert_eq!(count().unwrap_or(0), 0);
        gateway.heal();
        eventually(|| count() == Some(100));
    }
    rig.wait();
    drop(running);
    empty();
    rig.ok(&["run", "--once"]);
    assert_eq!(count(), Some(100));
}

#[test]
fn a_deleted_embedded_index_is_restored_unasked() {
    let rig = Rig::new(None, MUSIC, TITLES);
    let _running = rig.start();
    std::fs::rename(rig.path("rea-data/indexes"), rig.path("moved")).unwrap();
    eventually(|| rig.run("dump").out.lines().count() == 2);
    assert_eq!(rig.after("DELETE FROM album WHERE id = 1"), json!({ "2": title("Second") }));
}

#[test]
fn a_damaged_embedded_index_is_replaced_by_a_rebuild() {
    let rig = Rig::new(None, MUSIC, TITLES);
    rig.ok(&["run", "--once"]);
    rig.write("rea-data/indexes/main/1/meta.json", "damaged");
    let _running = rig.spawn(&[]);
    rig.says("wait", 1, &["rea rebuild"]);
    rig.says("rebuild", 0, &["generation 2, with 2 documents"]);
    rig.says("rollback", 1, &["no longer current"]);
}

#[test]
fn a_rollback_stands_only_against_the_file_that_it_was_made_under() {
    let rig = Rig::new(None, MUSIC, TITLES);
    rig.ok(&["run", "--once"]);
    rig.define(&format!("{TITLES}{WITH_ARTIST}"));
    rig.ok(&["setup", "--yes"]);
    let running = rig.start();
    rig.says("rollback", 0, &[]);
    drop(running);
    for definition in [TITLES.into(), format!("{TITLES}{WITH_ARTIST}")] {
        rig.define(&definition);
        rig.ok(&["run", "--once"]);
    }
    assert_eq!(rig.documents()["1"], with_artist("First", "Ada"));
}

#[test]
fn an_edit_ends_a_rollback_that_is_held() {
    let rig = Rig::new(None, MUSIC, &format!("{TITLES}computed = {{ json = 'json(title)' }}"));
    assert_eq!(rig.rea(&["run", "--once"]).code, 3);
    rig.define(TITLES);
    let running = rig.start();
    rig.says("rollback", 3, &["parked", "rea rollback main --force"]);
    drop(running);
    rig.define(&format!("{TITLES}{WITH_ARTIST}"));
    rig.ok(&["setup", "--yes"]);
    rig.ok(&["run", "--once"]);
    assert_eq!(rig.documents()["1"], with_artist("First", "Ada"));
}
