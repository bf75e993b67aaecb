//! What a newcomer does first.

use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::support::*;

fn sqlite_shell(site: &Site, database: &str, input: &[u8]) {
    let shell = Command::new("sqlite3")
        .args(["-bail", database])
        .current_dir(site.folder.path())
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .spawn();
    let mut shell = shell.expect("the sqlite3 shell is installed");
    shell.stdin.take().unwrap().write_all(input).unwrap();
    assert!(shell.wait().unwrap().success());
}

#[test]
fn chinook_albums_are_searchable_by_artist_and_track_and_follow_the_shell() {
    let Some(shared) = std::env::var_os("REA_SHARED_DIR") else {
        eprintln!("did not run: REA_SHARED_DIR is not set");
        return;
    };
    let site = Site::empty();
    let chinook = std::path::Path::new(&shared).join("data/chinook/Chinook_Sqlite.sql");
    sqlite_shell(&site, "chinook.db", &std::fs::read(chinook).unwrap());
    site.ok(&["init", "sqlite:chinook.db", "--table", "Album"]);
    site.write(
        "rea.toml",
        site.read("rea.toml").replace("# listen = \"127.0.0.1:7878\"", "listen = \"127.0.0.1:0\""),
    );
    site.ok(&["setup", "--yes"]);
    let _running = site.start();

    assert_eq!(site.search("album", "*").0, 347);
    assert_eq!(site.search("album", "artist.Name:\"Led Zeppelin\"").0, 14);
    assert_eq!(site.search("album", "Balls to the Wall").1[0], "2");
    assert_eq!(site.search("album", "\"princess of the dawn\"").1, ["3"]);
    assert_eq!(site.search("album", "artist.name:motorhead").0, 1);
    assert_eq!(site.search("album", "track.Milliseconds:>5000000").0, 2);

    sqlite_shell(
        &site,
        "chinook.db",
        "UPDATE Artist SET Name = 'Zebra 周杰伦' WHERE Name = 'AC/DC';".as_bytes(),
    );
    eventually(|| site.search("album", "zebra 杰伦").0 == 2);
    assert_eq!(site.search("album", "artist.Name:AC/DC").0, 0);
}

#[test]
fn init_takes_in_every_kind_of_neighbour_and_leaves_out_secrets() {
    let site = Site::empty();
    site.sql(
        r#"CREATE TABLE team (id INTEGER PRIMARY KEY, name TEXT, apiKey TEXT);
        CREATE TABLE "Staff ""Member""" (id INTEGER PRIMARY KEY, name TEXT, EMail TEXT, password_hash TEXT,
            team INTEGER REFERENCES team, boss_id INTEGER REFERENCES "Staff ""Member""");
        CREATE TABLE skill (id INTEGER PRIMARY KEY, name TEXT);
        CREATE TABLE has_skill (who REFERENCES "Staff ""Member""", what REFERENCES skill);
        CREATE TABLE message (id INTEGER PRIMARY KEY, sender_id REFERENCES "Staff ""Member""", reader_id REFERENCES "Staff ""Member""");
        CREATE TABLE visit (who REFERENCES "Staff ""Member""", at TEXT);
        INSERT INTO team VALUES (1, 'Red', 'k');
        INSERT INTO "Staff ""Member""" VALUES (1, 'Ann', 'e', 'p', 1, NULL), (2, 'Ben', 'e', 'p', NULL, 1);
        INSERT INTO skill VALUES (7, 'Rust');
        INSERT INTO has_skill VALUES (1, 7);
        INSERT INTO message VALUES (5, 1, 2);"#,
    );
    site.ok(&["init", "sqlite:app.db", "--table", "staff \"member\""]);
    site.refuses(&["init", "sqlite:app.db", "--table", "team"], 2, &["exists", "--force"]);
    site.ok(&["setup", "--yes"]);
    site.ok(&["run", "--once"]);
    let ann = json!({
        "id": 1, "name": "Ann", "team": 1, "boss_id": null,
        "team_row": { "id": 1, "name": "Red" },
        "boss": null,
        "staff_member": [{ "id": 2, "name": "Ben", "team": null }],
        "skill": [{ "id": 7, "name": "Rust" }],
        "message_by_sender": [{ "id": 5, "reader_id": 2 }],
        "message_by_reader": [],
    });
    assert_eq!(site.dump("staff_member")["1"], ann);
}

#[test]
fn check_shows_a_sample_and_says_what_is_missing() {
    let site = Site::bare(&format!("{MUSIC} DROP INDEX track_album;"), ALBUMS);
    site.refuses(&["check"], 1, &["not set up", "rea setup"]);
    site.ok(&["setup", "--yes"]);
    let report: Value = serde_json::from_str(&site.ok(&["check", "--json"]).out).unwrap();
    assert_eq!(report["indexes"][0]["sample"]["doc"]["artist"], json!({ "name": "Ada" }));
    let advice = report["advice"][0].as_str().unwrap();
    site.sql(advice.split_once("run: ").unwrap().1);
    assert!(!site.ok(&["check"]).out.contains("advice"));
}

#[test]
fn setup_changes_only_what_it_showed_and_teardown_takes_it_all_back() {
    let site = Site::bare(MUSIC, ALBUMS);
    let objects = site.count("sqlite_schema");
    let script = site.ok(&["setup", "--print"]).out;
    site.refuses(&["setup"], 2, &["nothing was changed", "--yes"]);
    assert_eq!(site.count("sqlite_schema"), objects);

    sqlite_shell(&site, "app.db", script.as_bytes());
    assert_eq!(site.ok(&["setup"]).out, "");
    assert_eq!(site.count("pragma_journal_mode WHERE journal_mode = 'wal'"), 1);
    drop(site.start());

    site.ok(&["teardown", "--yes"]);
    assert_eq!(site.count("sqlite_schema"), objects);
    assert!(!site.path("app.db-rea-default.lock").exists());
    assert_eq!(site.ok(&["teardown"]).out, "");
}

#[test]
fn a_database_can_keep_its_journal_mode() {
    let site = Site::bare(MUSIC, ALBUMS);
    site.ok(&["setup", "--yes", "--keep-journal-mode"]);
    let _running = site.start();
    assert_eq!(site.after("UPDATE album SET title = 'New'")["1"]["title"], "New");
    assert_eq!(site.count("pragma_journal_mode WHERE journal_mode = 'delete'"), 1);
}

#[test]
fn the_demo_prints_an_address_that_works_and_keeps_changing() {
    let site = Site::empty();
    let mut demo = Running(
        site.command(&["demo"])
            .env("TMPDIR", site.folder.path())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .unwrap(),
    );
    let mut lines = BufReader::new(demo.0.stdout.take().unwrap()).lines().map(Result::unwrap);
    let address = lines.find(|line| line.contains("http://")).unwrap();
    let (base, token) = address.trim().split_once("#token=").unwrap();
    let search = |query: &str| -> Value {
        let request = HTTP.get(format!("{base}indexes/products/search")).bearer_auth(token);
        request.query(&[("q", query), ("limit", "100")]).send().unwrap().json().unwrap()
    };
    assert_eq!(
        (&search("creme brulee")["total"], &search("绿茶")["total"]),
        (&json!(6), &json!(6))
    );
    let first = search("");
    eventually(|| search("") != first);
    assert_eq!(demo.terminate(), Some(0));
    assert_eq!(site.folder.path().read_dir().unwrap().count(), 0);
}
