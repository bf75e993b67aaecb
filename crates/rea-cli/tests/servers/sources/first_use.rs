//! From an existing database to a first search, and the mistakes on the way.

use serde_json::{Value, json};

use super::MUSIC;
use crate::support::*;

fn chinook_is_searchable_by_artist_and_track(server: &Server) {
    let Some(shared) = std::env::var_os("REA_SHARED_DIR") else {
        return eprintln!("did not run: REA_SHARED_DIR is not set");
    };
    let (database, site) = (Database::create(server), Site::empty());
    let (file, start, artist) = match database.is_postgres() {
        true => ("Chinook_PostgreSql.sql", "\\c chinook;", "artist"),
        false => ("Chinook_MySql.sql", "USE `Chinook`;", "Artist"),
    };
    let script =
        std::fs::read_to_string(std::path::Path::new(&shared).join("data/chinook").join(file));
    database.sql(script.unwrap().split_once(start).unwrap().1.trim());
    site.ok(&["init", &database.url, "--table", "album"]);
    site.write("rea.toml", format!("listen = '127.0.0.1:0'\n{}", site.read("rea.toml")));
    site.ok(&["setup", "--yes"]);
    assert!(site.ok(&["check"]).out.contains("For Those About To Rock"));
    let _running = site.start();

    assert_eq!(site.search("album", "*").0, 347);
    assert_eq!(site.search("album", "artist.name:\"Led Zeppelin\"").0, 14);
    assert_eq!(site.search("album", "\"princess of the dawn\"").1, ["3"]);
    database.sql(&format!("UPDATE {artist} SET name = 'Zebra' WHERE name = 'AC/DC'"));
    site.wait();
    assert_eq!(site.search("album", "zebra").0, 2);
}
on_each_database!(shared chinook_is_searchable_by_artist_and_track);

fn changes_are_printed_as_they_come_and_take_nothing_from_the_service(server: &Server) {
    let database = Database::create(server);
    let site = database.site(MUSIC, ALBUMS);
    let _running = site.start();
    site.refuses(&["changes", "bd"], 2, &["no index has the source `bd`"]);
    let mut changes = site.changes("db");
    let albums = database.after(
        &site,
        "UPDATE track SET name = 'uno' WHERE id = 1; DELETE FROM track WHERE id = 2; TRUNCATE track;
         INSERT INTO track VALUES (4, NULL, 2)",
    );
    assert_eq!(albums["2"]["tracks"], json!([{"name": null}]));
    let now = std::time::SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis() as u64;
    let expected = [
        (
            "UPDATE",
            json!({"id": 1, "name": "uno", "album_id": 1}),
            json!({"name": {"before": "one", "after": "uno"}}),
        ),
        ("DELETE", json!({"id": 2, "name": "two", "album_id": 1}), json!({})),
        ("TRUNCATE", json!({}), json!({})),
        ("INSERT", json!({"id": 4, "name": null, "album_id": 2}), json!({})),
    ];
    for (kind, content, changed) in expected {
        let mut line: Value = serde_json::from_str(&changes.line()).unwrap();
        let mut take = |field| line.as_object_mut().unwrap().remove(field).unwrap();
        assert!(
            take("timestamp").as_u64().unwrap().abs_diff(now) < 600_000
                && take("traceId").is_string()
        );
        let rest = json!({"database": database.name, "table": "track", "type": kind, "content": content, "changed": changed});
        assert_eq!(line, rest);
    }
}
on_each_database!(shared changes_are_printed_as_they_come_and_take_nothing_from_the_service);

fn a_wrong_address_is_named_and_its_password_is_not(server: &Server) {
    let (database, proxy) = (Database::create(server), Proxy::to(server));
    let site = database.bare_site(MUSIC, ALBUMS);
    proxy.block();
    let cases = [
        (database.url.replace("rea:rea@", "rea:hunter2@"), "password"),
        (database.url.replace(&database.name, "no_such_database"), "no_such_database"),
        (proxy.url(&database.url).replace("rea:rea@", "rea:hunter2@"), "127.0.0.1"),
    ];
    for (url, said) in cases {
        site.write("rea.toml", database.config(&url, ALBUMS));
        site.refuses(&["check"], 1, &[said]);
        assert!(!format!("{:?}", site.rea(&["run"])).contains("hunter2"));
    }
}
on_each_database!(shared a_wrong_address_is_named_and_its_password_is_not);

fn two_deployments_never_consume_each_others_changes(server: &Server) {
    let database = Database::create(server);
    let (first, second) = (database.site(MUSIC, ALBUMS), Site::empty());
    let _running = first.start();
    second.write("rea.toml", first.read("rea.toml"));
    second.refuses(&["run"], 1, &["another rea", "`name`"]);

    second.write("rea.toml", first.read("rea.toml").replace("name = 'test", "name = 'other"));
    second.ok(&["setup", "--yes"]);
    second.synced();
    assert_eq!(database.after(&first, "UPDATE album SET title = 'Both'")["1"]["title"], "Both");
    assert_eq!(second.synced()["1"]["title"], "Both");
    second.ok(&["teardown", "--yes"]);
    assert_eq!(database.after(&first, "UPDATE track SET album_id = 2")["1"]["tracks"], json!([]));
}
on_each_database!(shared two_deployments_never_consume_each_others_changes);
