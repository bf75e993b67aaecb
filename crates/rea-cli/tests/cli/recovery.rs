//! When the changes alone cannot be trusted, the index is compared with the tables.

use serde_json::json;

use crate::support::*;

fn ids(documents: &serde_json::Value) -> Vec<&str> {
    documents.as_object().unwrap().keys().map(String::as_str).collect()
}

const REBUILD_TRACK: &str = "
    BEGIN;
    CREATE TABLE new_track (id INTEGER PRIMARY KEY, name TEXT, album_id INTEGER REFERENCES album);
    INSERT INTO new_track SELECT id, upper(name), album_id FROM track;
    DROP TABLE track;
    ALTER TABLE new_track RENAME TO track;
    COMMIT;";

#[test]
fn a_migration_that_drops_the_triggers_holds_up_only_its_index_until_setup() {
    let site = Site::new(MUSIC, &format!("{ALBUMS}\n[index.artists]\ntable = 'artist'"));
    let _running = site.start();
    site.sql(REBUILD_TRACK);
    site.sql("INSERT INTO artist VALUES (3, 'Cy'); DELETE FROM track WHERE id = 3; DELETE FROM album WHERE id = 2");
    site.refuses(&["wait"], 1, &["`main`", "`track`", "rea setup"]);
    assert_eq!(site.status()["state"], "blocked");
    site.ok(&["wait", "artists"]);
    assert_eq!(site.dump("artists")["3"]["name"], "Cy");

    site.ok(&["setup", "--yes"]);
    let documents = site.after("");
    assert_eq!((ids(&documents), &documents["1"]["tracks"][0]["name"]), (vec!["1"], &json!("ONE")));
}

#[test]
fn writes_made_while_a_trigger_was_briefly_off_are_found() {
    let site = Site::new(MUSIC, ALBUMS);
    let _running = site.start();
    let name = "_rea_default__album__update";
    let trigger: String = site
        .connect()
        .query_row("SELECT sql FROM sqlite_schema WHERE name = ?", [name], |row| row.get(0))
        .unwrap();
    let documents = site.after(&format!(
        "BEGIN; DROP TRIGGER {name}; UPDATE album SET title = 'Quiet'; {trigger}; COMMIT"
    ));
    assert_eq!(documents["2"]["title"], "Quiet");
}

#[test]
fn columns_may_be_added_and_dropped() {
    let site = Site::new(
        MUSIC,
        "[index.main]\ntable = 'artist'\n[index.named]\ntable = 'artist'\nfields = ['name']",
    );
    let _running = site.start();
    assert_eq!(
        site.after("ALTER TABLE artist ADD COLUMN born DEFAULT 1815")["1"],
        json!({ "id": 1, "name": "Ada", "born": 1815 })
    );
    site.sql("ALTER TABLE artist DROP COLUMN name");
    site.refuses(&["wait"], 2, &["`named`", "no column `name`"]);
    site.ok(&["wait", "main"]);
    assert_eq!(
        (&site.dump("main")["1"], &site.dump("named")["1"]),
        (&json!({ "id": 1, "born": 1815 }), &json!({ "name": "Ada" }))
    );
}

#[test]
fn a_database_restored_from_a_backup_takes_the_index_back_with_it() {
    let site = Site::new(MUSIC, ALBUMS);
    let before = site.synced();
    std::fs::copy(site.path("app.db"), site.path("backup.db")).unwrap();
    site.sql("INSERT INTO album VALUES (3, 'Lost', 1); UPDATE artist SET name = 'Lost'");
    assert_ne!(site.synced(), before);
    std::fs::rename(site.path("backup.db"), site.path("app.db")).unwrap();
    // These take the positions that the lost changes had.
    site.sql(&"UPDATE track SET name = name WHERE id = 1;".repeat(5));
    assert_eq!(site.synced(), before);
}

#[test]
fn a_database_without_a_wal_may_be_swapped_under_the_running_service() {
    let site = Site::bare(MUSIC, ALBUMS);
    site.ok(&["setup", "--yes", "--keep-journal-mode"]);
    let _running = site.start();
    std::fs::copy(site.path("app.db"), site.path("new.db")).unwrap();
    rusqlite::Connection::open(site.path("new.db"))
        .unwrap()
        .execute("DELETE FROM album WHERE id = 1", [])
        .unwrap();
    std::fs::rename(site.path("new.db"), site.path("app.db")).unwrap();
    assert_eq!(ids(&site.after("")), ["2"]);
}

#[test]
fn the_change_table_is_bounded_while_stopped_and_overflowing_it_loses_nothing() {
    let site = Site::new(&format!("{MUSIC} {}", more_albums(1_000)), ALBUMS);
    site.synced();
    site.sql(&format!(
        "BEGIN; DELETE FROM album WHERE id = 2; {} COMMIT",
        "UPDATE album SET title = 'x';".repeat(1_010)
    ));
    assert!(site.count("_rea_default_changes") < 1_002_000);
    let documents = site.synced();
    assert_eq!((ids(&documents).len(), &documents["1"]["title"]), (1_001, &json!("x")));
}

#[test]
fn deleting_most_of_an_index_needs_logged_deletes_or_force() {
    let site = Site::new(&format!("{MUSIC} {}", more_albums(1_000)), ALBUMS);
    site.synced();
    site.sql("DELETE FROM album WHERE id > 400; CREATE TABLE unrelated (x)");
    assert_eq!(ids(&site.synced()).len(), 400);

    site.ok(&["teardown", "--yes"]);
    site.sql("DELETE FROM album WHERE id > 2");
    site.ok(&["setup", "--yes"]);
    for _ in 0..2 {
        site.refuses(&["run", "--once"], 1, &["398 of its 400", "--force"]);
    }
    assert_eq!(ids(&site.dump("main")).len(), 400);
    site.ok(&["run", "--once", "--force"]);
    assert_eq!(ids(&site.synced()), ["1", "2"]);
}

#[test]
fn an_edited_definition_is_applied_at_the_next_start() {
    let site = Site::new(&format!("{MUSIC} {}", more_albums(500)), ALBUMS);
    site.synced();
    site.configure("[index.main]\ntable = 'album'\nwhere = 'id = 2'");
    site.refuses(&["run", "--once"], 3, &["it has 1 documents", "--force"]);
    site.ok(&["run", "--once", "--force"]);
    assert_eq!(site.dump("main"), json!({ "2": { "id": 2, "title": "Second", "artist_id": 2 } }));
    site.configure("[index.main]\ntable = 'artist'\nfields = []");
    assert_eq!(site.synced(), json!({ "1": {}, "2": {} }));
}

#[test]
fn an_index_that_was_left_out_for_a_while_catches_up() {
    let both = format!("{ALBUMS}\n[index.other]\ntable = 'artist'");
    let site = Site::new(MUSIC, &both);
    site.synced();
    site.configure("[index.other]\ntable = 'artist'");
    site.sql("DELETE FROM album WHERE id = 1");
    site.ok(&["run", "--once"]);
    site.configure(&both);
    assert_eq!(ids(&site.synced()), ["2"]);
}

#[test]
fn a_lost_index_or_a_lost_log_is_made_good() {
    let site = Site::new(MUSIC, ALBUMS);
    let before = site.synced();
    std::fs::remove_dir_all(site.path("rea-data/indexes/main")).unwrap();
    assert_eq!(site.synced(), before);

    site.write("rea-data/log.db", [7; 8_192]);
    let _ = std::fs::remove_file(site.path("rea-data/log.db-wal"));
    site.refuses(&["run", "--once"], 1, &["log.db", "damaged", "delete it"]);
    std::fs::remove_file(site.path("rea-data/log.db")).unwrap();
    site.sql("DELETE FROM album WHERE id = 1");
    assert_eq!(ids(&site.synced()), ["2"]);
}

#[test]
fn a_sink_that_fails_holds_up_only_its_index_and_loses_nothing() {
    let site = Site::new(MUSIC, &format!("{ALBUMS}\n[index.artists]\ntable = 'artist'"));
    let _running = site.start();
    // No file can be renamed over a folder.
    let (meta, aside) = (site.path("rea-data/indexes/main/1/meta.json"), site.path("aside"));
    std::fs::rename(&meta, &aside).unwrap();
    std::fs::create_dir(&meta).unwrap();
    site.sql("UPDATE artist SET name = 'New'");
    site.ok(&["wait", "artists"]);
    eventually(|| site.read("run.log").contains("WARN"));
    site.refuses(&["wait", "--timeout", "0.2"], 1, &["not caught up"]);
    assert_eq!(site.status()["state"], "retrying");

    std::fs::remove_dir(&meta).unwrap();
    std::fs::rename(&aside, &meta).unwrap();
    assert_eq!(site.after("")["2"]["artist"]["name"], "New");
    eventually(|| site.status()["state"] == "ready");
}

#[test]
fn deployments_share_a_database_only_under_different_names() {
    let site = Site::new(MUSIC, ALBUMS);
    let _first = site.start();
    site.write("twin.toml", format!("data_dir = 'twin'\n{PREAMBLE}{ALBUMS}"));
    site.refuses(
        &["run", "--once", "--config", "twin.toml"],
        1,
        &["another rea named `default`", "`name`"],
    );

    site.write("twin.toml", format!("name = 'default_2'\n{}", site.read("twin.toml")));
    site.ok(&["setup", "--yes", "--config", "twin.toml"]);
    site.ok(&["run", "--once", "--config", "twin.toml"]);
    site.after("UPDATE album SET title = 'Both'");
    site.ok(&["teardown", "--yes"]);
    site.ok(&["run", "--once", "--config", "twin.toml"]);
    assert_eq!(site.ok(&["dump", "main", "--config", "twin.toml"]).out.matches("Both").count(), 2);
}

#[test]
fn a_database_swapped_beside_its_old_wal_is_left_unopened() {
    let site = Site::new(MUSIC, ALBUMS);
    let backup = std::fs::read(site.path("app.db")).unwrap();
    let running = site.start();
    site.after("UPDATE album SET title = 'Later'");
    site.write("new.db", &backup);
    std::fs::rename(site.path("new.db"), site.path("app.db")).unwrap();
    site.refuses(&["wait"], 1, &["replaced while it was open", "delete app.db-wal"]);
    running.terminate();
    assert!(std::fs::read(site.path("app.db")).unwrap() == backup);

    ["app.db-wal", "app.db-shm"]
        .iter()
        .for_each(|file| drop(std::fs::remove_file(site.path(file))));
    assert_eq!(site.synced()["1"]["title"], "First");
}

#[test]
fn a_newer_trigger_that_could_skip_ours_calls_for_setup() {
    let site = Site::new(MUSIC, ALBUMS);
    site.sql("CREATE TRIGGER quiet AFTER UPDATE ON album BEGIN SELECT RAISE(IGNORE); END");
    site.refuses(&["check"], 1, &["`album`", "rea setup"]);
    site.ok(&["setup", "--yes"]);
    let _running = site.start();
    assert_eq!(site.after("UPDATE album SET title = 'Heard' WHERE id = 1")["1"]["title"], "Heard");
}

#[test]
fn an_emptied_change_table_is_mended_by_setup() {
    let site = Site::new(MUSIC, ALBUMS);
    site.synced();
    site.sql("DELETE FROM album WHERE id = 1; DELETE FROM _rea_default_changes");
    site.refuses(&["check"], 1, &["rea setup"]);
    site.ok(&["setup", "--yes"]);
    assert_eq!(ids(&site.synced()), ["2"]);
}

#[test]
fn a_load_finishes_though_the_schema_keeps_changing() {
    let site = Site::new(
        &format!("{MUSIC} {}", more_albums(40_000)),
        "[index.main]\ntable = 'album'\nfields = []",
    );
    let _running = site.spawn(&[]);
    let mut waiting = Running(
        site.command(&["wait", "--timeout", "100"])
            .stdout(std::process::Stdio::null())
            .spawn()
            .unwrap(),
    );
    while waiting.0.try_wait().unwrap().is_none() {
        std::thread::sleep(std::time::Duration::from_millis(500));
        site.sql("CREATE TABLE scratch (x); DROP TABLE scratch");
    }
    assert_eq!((waiting.0.wait().unwrap().code(), site.search("main", "*").0), (Some(0), 40_002));
}
