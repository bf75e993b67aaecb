//! A change to any row of a document reaches it, and no other change costs work.

use serde_json::json;

use super::{MUSIC, tracks};
use crate::support::*;

fn children_come_go_and_move(server: &Server) {
    let database = Database::create(server);
    let site = database.site(MUSIC, ALBUMS);
    let running = site.start();
    let albums = database.after(&site, "UPDATE track SET album_id = 2 WHERE id = 1");
    assert_eq!([tracks(&albums["1"]), tracks(&albums["2"])], [vec!["two"], vec!["one", "three"]]);
    let albums = database.after(&site, "DELETE FROM track WHERE id = 2");
    assert_eq!(albums["1"], json!({"title": "First", "artist": {"name": "Ada"}, "tracks": []}));
    let albums = database.after(&site, "UPDATE album SET id = 7, artist_id = NULL WHERE id = 1");
    assert_eq!((albums.get("1"), &albums["7"]["artist"]), (None, &json!(null)));

    drop(running);
    database.sql(&format!(
        "INSERT INTO album SELECT i + 99, 'New', 0, 1 FROM {0}; INSERT INTO track SELECT i + 99, 'late', i + 99 FROM {0}",
        numbers(10)
    ));
    let albums = site.synced();
    assert!((100..110).all(|id| tracks(&albums[id.to_string()]) == ["late"]));
    assert_eq!(site.read("run.log").matches("loading every document").count(), 1);
}
on_each_database!(shared children_come_go_and_move);

fn a_row_that_many_documents_share_reaches_them_all(server: &Server) {
    let database = Database::create(server);
    let more = format!("INSERT INTO album SELECT i + 2, 'Album', 0, 1 FROM {}", numbers(10_000));
    let site = database.site(&format!("{MUSIC} {more}"), ALBUMS);
    let _running = site.start();
    database.sql("UPDATE artist SET name = CONCAT('renamed', id)");
    site.wait();
    assert_eq!([site.search("main", "renamed1").0, site.search("main", "renamed2").0], [10_001, 1]);
}
on_each_database!(shared a_row_that_many_documents_share_reaches_them_all);

fn a_table_with_no_key_can_link_others(server: &Server) {
    let database = Database::create(server);
    let site = database.site(
        &format!("{MUSIC} CREATE TABLE guest (album_id INT, artist_id BIGINT); INSERT INTO guest VALUES (1, 2)"),
        "[index.main]\ntable = 'album'\nfields = []\n[index.main.many.guests]\ntable = 'artist'\nfields = ['name']\n\
         through = 'guest'\non = { id = 'album_id' }\nthrough_on = { artist_id = 'id' }\norder_by = 'name DESC'",
    );
    let _running = site.start();
    let albums = database.after(
        &site,
        "UPDATE guest SET album_id = 2; INSERT INTO guest VALUES (2, 1), (NULL, 1), (1, NULL)",
    );
    assert_eq!(
        albums,
        json!({"1": {"guests": []}, "2": {"guests": [{"name": "Bo"}, {"name": "Ada"}]}})
    );
    assert_eq!(
        database.after(&site, "UPDATE artist SET name = 'Cy' WHERE id = 1")["2"]["guests"][0]["name"],
        "Cy"
    );
}
on_each_database!(shared a_table_with_no_key_can_link_others);

fn a_change_to_an_unused_column_causes_no_work(server: &Server) {
    let database = Database::create(server);
    let site = database.site(MUSIC, ALBUMS);
    let _running = site.start();
    // The embedded index writes this file at each commit.
    let commits = || site.read("rea-data/indexes/main/1/meta.json");
    let before = commits();
    database.after(&site, "UPDATE album SET plays = plays + 1; UPDATE track SET name = name");
    assert_eq!(commits(), before);
    database.after(&site, "UPDATE album SET title = 'x'");
    assert_ne!(commits(), before);
}
on_each_database!(shared a_change_to_an_unused_column_causes_no_work);

fn columns_in_sql_and_behind_generated_ones_count_as_used(server: &Server) {
    let database = Database::create(server);
    let site = database.site(
        "CREATE TABLE item (id INT PRIMARY KEY, a INT, b INT, c INT, twice INT GENERATED ALWAYS AS (c * 2) STORED);
         INSERT INTO item (id, a, b, c) VALUES (1, 1, 1, 1)",
        "[index.main]\ntable = 'item'\nfields = ['twice']\ncomputed = { next = 'item.a + 1' }\nwhere = 'b > 0'",
    );
    let _running = site.start();
    assert_eq!(
        database.after(&site, "UPDATE item SET a = 5"),
        json!({"1": {"twice": 2, "next": 6}})
    );
    assert_eq!(
        database.after(&site, "UPDATE item SET c = 4"),
        json!({"1": {"twice": 8, "next": 6}})
    );
    assert_eq!(database.after(&site, "UPDATE item SET b = 0"), json!({}));
}
on_each_database!(shared columns_in_sql_and_behind_generated_ones_count_as_used);

fn truncate_and_cascades_end_in_a_right_index(server: &Server) {
    let database = Database::create(server);
    let site = database
        .site(MUSIC, &format!("{ALBUMS}\n[index.tracks]\ntable = 'track'\nfields = ['name']"));
    let _running = site.start();
    assert_eq!(database.after(&site, "DELETE FROM album WHERE id = 1").get("1"), None);
    assert_eq!(site.dump("tracks"), json!({"3": {"name": "three"}}));
    // Some of these are still on their way to the index when their rows go.
    let albums = database.after(
        &site,
        &format!(
            "INSERT INTO track SELECT i + 9, 'brief', 2 FROM {}; TRUNCATE track; INSERT INTO track VALUES (5, 'five', 2)",
            numbers(1_000)
        ),
    );
    assert_eq!(
        (tracks(&albums["2"]), site.dump("tracks")),
        (vec!["five"], json!({"5": {"name": "five"}}))
    );
}
on_each_database!(shared truncate_and_cascades_end_in_a_right_index);

fn a_migration_in_mid_stream_ends_in_a_right_index(server: &Server) {
    let database = Database::create(server);
    let site = database.site(MUSIC, "[index.main]\ntable = 'track'");
    let _running = site.start();
    let found = database.after(
        &site,
        "UPDATE track SET name = 'before' WHERE id = 1; ALTER TABLE track ADD COLUMN stars INT DEFAULT 3;
         UPDATE track SET stars = 5 WHERE id = 2; ALTER TABLE track RENAME COLUMN name TO title;
         DELETE FROM track WHERE id = 3",
    );
    let track = |id, title, stars| json!({"id": id, "title": title, "album_id": 1, "stars": stars});
    assert_eq!(found, json!({"1": track(1, "before", 3), "2": track(2, "two", 5)}));
}
on_each_database!(shared a_migration_in_mid_stream_ends_in_a_right_index);

#[cfg(target_os = "linux")]
fn a_transaction_is_never_held_in_memory(server: &Server) {
    const LINK_BYTES: u64 = 2_000;
    let database = Database::create(server);
    let site = database.site(
        "CREATE TABLE tag (id INT PRIMARY KEY, name TEXT); CREATE TABLE post (id INT PRIMARY KEY, tag TEXT);
             INSERT INTO tag VALUES (1, 'last')",
        "[index.main]\ntable = 'tag'\nfields = []\nmany.posts = { table = 'post', on = { name = 'tag' }, fields = ['id'] }",
    );
    let running = site.start();
    let peak_bytes = || {
        let status = std::fs::read_to_string(format!("/proc/{}/status", running.0.id())).unwrap();
        let kibibytes = status.split_once("VmHWM:").unwrap().1.split_whitespace().next().unwrap();
        kibibytes.parse::<u64>().unwrap() << 10
    };
    let (before, rows) = (peak_bytes(), numbers(100_000));
    let insert = format!(
        "INSERT INTO post SELECT i - 1, CASE i - 1 WHEN 99999 THEN 'last' ELSE REPEAT('x', {LINK_BYTES}) END FROM {rows}"
    );
    assert_eq!(database.after(&site, &insert), json!({"1": {"posts": [{"id": 99_999}]}}));
    let grown = peak_bytes() - before;
    assert!(grown < 100_000 * LINK_BYTES / 2, "{grown} bytes");
}
#[cfg(target_os = "linux")]
on_each!(shared a_transaction_is_never_held_in_memory: postgres, mysql, mariadb);
