//! Edits of `rea.toml` while the service runs.

use super::*;
use crate::engines::Reply;

const SCHEMA: &str = "
    CREATE TABLE album (id INTEGER PRIMARY KEY, title TEXT, year INTEGER);
    CREATE TABLE artist (id INTEGER PRIMARY KEY, name TEXT);
    INSERT INTO album VALUES (1, 'First', 1990); INSERT INTO artist VALUES (1, 'Ada')";
const TITLES: &str = "[index.main]\ntable = 'album'\nfields = ['title']\n";
const ARTISTS: &str = "[index.artists]\ntable = 'artist'\nfields = ['name']\n";

fn indexes_come_change_and_go(source: Option<&Server>) {
    let rig = Rig::from(source, None, SCHEMA, TITLES);
    let _running = rig.start();
    let mut round = 0;
    let mut neighbour_moves = || {
        round += 1;
        rig.sql(&format!("UPDATE album SET title = 't{round}'"));
        rig.wait_for("main");
        assert_eq!(rig.documents(), json!({ "1": { "title": format!("t{round}") } }));
    };
    // No command has to tell the service of it.
    rig.define(&format!("{TITLES}{ARTISTS}[index.notes]\npush = true"));
    eventually(|| rig.log().contains("in force"));
    neighbour_moves();
    rig.ok(&["setup", "--yes"]);
    eventually(|| rig.rea(&["wait"]).code == 0);
    assert_eq!(rig.dump("artists"), json!({ "1": { "name": "Ada" } }));
    assert_eq!(rig.fed(&["push", "notes"], &records([1], 1)).code, 0);
    rig.wait();

    rig.define(TITLES);
    assert_eq!(rig.call("GET /status", "").1["indexes"].as_array().unwrap().len(), 1);
    assert_eq!(rig.call("GET /indexes/notes/docs/1", "").0, 404);
    rig.sql("UPDATE artist SET name = 'Bo'");
    neighbour_moves();

    rig.define(&format!("{TITLES}{ARTISTS}[index.notes]\npush = true"));
    rig.wait();
    assert_eq!(rig.dump("notes"), json!({ "1": { "n": 1 } }), "removing it deleted its data");
    assert_eq!(rig.dump("artists"), json!({ "1": { "name": "Bo" } }));

    rig.define(&format!("{TITLES}{}", ARTISTS.replace("['name']", "['id']")));
    rig.wait();
    assert_eq!(rig.dump("artists"), json!({ "1": { "id": 1 } }));
    neighbour_moves();
    let about_it =
        Vec::from_iter(rig.log().lines().filter(|it| it.contains("`main`")).map(String::from));
    assert!(about_it.len() == 1 && about_it[0].contains("it is new"), "{about_it:#?}");
}

#[test]
fn indexes_come_change_and_go_on_sqlite_without_disturbing_another() {
    indexes_come_change_and_go(None);
}

on_each!(shared indexes_come_change_and_go_without_disturbing_another: postgres, mysql);
fn indexes_come_change_and_go_without_disturbing_another(source: &Server) {
    indexes_come_change_and_go(Some(source));
}

#[test]
fn a_broken_edit_is_reported_once_and_the_running_configuration_stays() {
    let rig = Rig::new(None, SCHEMA, TITLES);
    let _running = rig.start();
    let sound = rig.read("rea.toml");
    for (nth, (edit, cause)) in [
        (format!("{sound}[index.new"), "not valid TOML"),
        (format!("{sound}feilds = []"), "did you mean `fields`"),
        (format!("{sound}tenant = 'nobody'"), "no tenant `nobody`"),
        (format!("name = 'other'\n{sound}"), "restart"),
        (String::new(), "no index is defined"),
    ]
    .into_iter()
    .enumerate()
    {
        rig.write("rea.toml", edit);
        eventually(|| rig.log().contains(cause));
        rig.sql(&format!("UPDATE album SET title = 't{nth}'"));
        assert_eq!(rig.call("POST /wait", "").0, 200);
        assert_eq!(rig.call("GET /indexes/main/docs/1", "").1["doc"]["title"], format!("t{nth}"));
        assert!(rig.call("GET /status", "").1["config_error"].as_str().unwrap().contains(cause));
        assert_eq!(rig.log().matches(cause).count(), 1);
    }
    rig.write("rea.toml", &sound);
    rig.ok(&["status"]);

    // One that only the database can fault leaves readers on the old definition.
    rig.define(&TITLES.replace("title", "titel"));
    rig.refuses(&["wait"], 2, &["titel"]);
    rig.sql("UPDATE album SET title = 'Still'");
    eventually(|| rig.documents() == json!({ "1": { "title": "Still" } }));
}

#[test]
fn a_tenants_token_and_its_indexes_change_with_the_file() {
    let with =
        |token: &str, tenant: &str| format!("[tenant.red]\ntoken = '{token}'\n{PUSHED}{tenant}");
    let (old, new) = ("old-token-0123456789", "new-token-0123456789");
    let rig = Rig::new(None, "", &with(old, "tenant = 'red'"));
    let _running = rig.start();
    let codes = || [old, new].map(|token| rig.call_as(token, "GET /indexes/main/search", "").0);
    assert_eq!(codes(), [200, 401]);
    rig.define(&with(new, "tenant = 'red'"));
    eventually(|| codes() == [401, 200]);
    rig.define(&with(new, ""));
    eventually(|| codes() == [401, 404]);
}

on_each!(shared an_index_whose_engine_hangs_holds_up_no_edit: opensearch);
fn an_index_whose_engine_hangs_holds_up_no_edit(sink: &Server) {
    let (mut rig, gateway) = Rig::behind_a_gateway(sink, SCHEMA, TITLES);
    let (sender, asked) = std::sync::mpsc::channel();
    gateway.set(move |_| sender.send(()).map_or(Reply::Cut, |()| Reply::Silence));
    let _running = rig.spawn(&[]);
    asked.recv().unwrap();
    rig.sink = rig.engine().sink();
    rig.define(&format!("{TITLES}[index.notes]\npush = true"));
    let ran = rig.rea(&["wait", "--timeout", "20"]);
    assert_eq!(ran.code, 0, "{ran:?}\n{}", rig.log());
    assert_eq!(rig.documents(), json!({ "1": { "title": "First" } }));
}

on_each!(shared a_source_that_has_lost_its_last_index_retains_no_wal: postgres);
fn a_source_that_has_lost_its_last_index_retains_no_wal(source: &Server) {
    let rig = Rig::from(Some(source), None, SCHEMA, TITLES);
    let (mut running, database) = (rig.start(), rig.database.as_ref().unwrap());
    rig.define("[index.notes]\npush = true");
    for _ in 0..2 {
        rig.wait();
        rig.sql("UPDATE album SET title = title || '!'");
        let lsn = database.value("SELECT pg_current_wal_lsn()");
        let is_released = format!(
            "SELECT confirmed_flush_lsn >= '{lsn}' FROM pg_replication_slots WHERE database = current_database()"
        );
        eventually(|| database.value(&is_released) == "t");
        assert_eq!(running.terminate(), Some(0));
        running = rig.start();
    }
    rig.define(TITLES);
    assert_eq!(rig.settled(), json!({ "1": { "title": "First!!" } }));
}
