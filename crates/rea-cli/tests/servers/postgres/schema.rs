//! Partitions, schemas, and migrations that the log does not tell of.

use serde_json::json;

use super::on_both;
use crate::sources::{MUSIC, tracks};
use crate::support::*;

fn partitions_count_as_their_table_as_they_come_and_go(server: &Server) {
    let database = Database::create(server);
    let site = database.site(
        "CREATE TABLE album (id INT PRIMARY KEY); INSERT INTO album VALUES (1), (2);
         CREATE TABLE track (id INT PRIMARY KEY, name TEXT, album_id INT REFERENCES album) PARTITION BY RANGE (id);
         CREATE TABLE low PARTITION OF track FOR VALUES FROM (0) TO (10);
         CREATE TABLE high PARTITION OF track FOR VALUES FROM (10) TO (20) PARTITION BY RANGE (id);
         CREATE TABLE leaf (album_id INT, name TEXT, id INT NOT NULL); ALTER TABLE high ATTACH PARTITION leaf DEFAULT",
        "[index.main]\ntable = 'album'\nfields = []\nmany.tracks = { table = 'track', fields = ['name'] }",
    );
    let _running = site.start();
    let after = |sql| {
        let albums = database.after(&site, sql);
        [tracks(&albums["1"]).join(" "), tracks(&albums["2"]).join(" ")]
    };
    assert_eq!(
        after("INSERT INTO track VALUES (1, 'a', 1), (2, 'b', 1), (11, 'c', 2)"),
        ["a b", "c"]
    );
    assert_eq!(after("UPDATE track SET id = 12, album_id = 2 WHERE id = 1"), ["b", "c a"]);
    assert_eq!(site.read("run.log").matches("loading every document").count(), 1);
    // The log says nothing of a partition while it is detached, or unlogged.
    let detached = "BEGIN; ALTER TABLE track DETACH PARTITION low; UPDATE low SET name = 'x';
                    ALTER TABLE track ATTACH PARTITION low FOR VALUES FROM (0) TO (10); COMMIT";
    assert_eq!(after(detached), ["x", "c a"]);
    let unlogged =
        "ALTER TABLE low SET UNLOGGED; UPDATE low SET name = 'y'; ALTER TABLE low SET LOGGED";
    assert_eq!(after(unlogged), ["y", "c a"]);
    assert_eq!(after("TRUNCATE low"), ["", "c a"]);
    let attach = "CREATE TABLE late (LIKE track); INSERT INTO late VALUES (21, 'd', 1);
                  ALTER TABLE track ATTACH PARTITION late FOR VALUES FROM (20) TO (30)";
    assert_eq!(after(attach), ["d", "c a"]);
    // The new partition logs no old link.
    assert_eq!(after("UPDATE track SET album_id = 2 WHERE id = 21"), ["", "c a d"]);
    assert_eq!(after("ALTER TABLE track DETACH PARTITION high"), ["", "d"]);
    assert!(
        site.ok(&["setup", "--yes"]).out.contains("ALTER TABLE public.late REPLICA IDENTITY FULL")
    );
    assert_eq!(after("DROP TABLE late"), ["", ""]);
}
on_both!(partitions_count_as_their_table_as_they_come_and_go);

fn tables_of_several_schemas_and_with_odd_names_are_told_apart(server: &Server) {
    let database = Database::create(server);
    let site = database.site(
        r#"CREATE SCHEMA "Other Side"; CREATE TABLE item (id INT PRIMARY KEY); INSERT INTO item VALUES (1);
           CREATE TABLE "Other Side".item (id INT PRIMARY KEY, "it's ""odd""" TEXT, "order" INT REFERENCES item)"#,
        "[index.main]\ntable = 'public.item'\nmany.parts = { table = 'Other Side.item', where = 'item.id > 0' }",
    );
    let _running = site.start();
    let found = database.after(&site, r#"INSERT INTO "Other Side".item VALUES (5, 'x', 1)"#);
    assert_eq!(
        found,
        json!({"1": {"id": 1, "parts": [{"id": 5, "it's \"odd\"": "x", "order": 1}]}})
    );
}
on_both!(tables_of_several_schemas_and_with_odd_names_are_told_apart);

fn a_rewrite_of_values_is_noticed_and_an_unrelated_migration_costs_no_load(server: &Server) {
    let database = Database::create(server);
    let site = database.site(
        "CREATE TYPE mood AS ENUM ('sad'); CREATE TABLE item (id TEXT PRIMARY KEY, n INT, mood mood);
         INSERT INTO item VALUES ('a', 1, 'sad')",
        "[index.main]\ntable = 'item'\nfields = ['n', 'mood']",
    );
    let running = site.start();
    database.after(
        &site,
        "ALTER TABLE item ADD other INT; CREATE INDEX ON item (n); CREATE TABLE more ()",
    );
    database.after(&site, "VACUUM FULL");
    assert_eq!(site.read("run.log").matches("loading every document").count(), 1);
    assert_eq!(database.after(&site, "ALTER TABLE item ALTER n TYPE INT USING n + 1")["a"]["n"], 2);
    assert_eq!(
        database.after(&site, "ALTER TYPE mood RENAME VALUE 'sad' TO 'blue'")["a"]["mood"],
        "blue"
    );
    drop(running);
    database.sql("UPDATE item SET n = 3; ALTER TABLE item ALTER id TYPE DATE USING '2021-03-04'");
    assert_eq!(site.synced(), json!({"2021-03-04": {"n": 3, "mood": "blue"}}));
}
on_both!(a_rewrite_of_values_is_noticed_and_an_unrelated_migration_costs_no_load);

fn a_table_swapped_in_by_rename_waits_for_setup_and_then_is_right(server: &Server) {
    let database = Database::create(server);
    let site = database.site(MUSIC, "[index.main]\ntable = 'artist'\nfields = ['name']");
    let _running = site.start();
    database.sql(
        "CREATE TABLE shadow (LIKE artist INCLUDING ALL); INSERT INTO shadow VALUES (2, 'Swapped');
         ALTER TABLE artist RENAME TO old; ALTER TABLE shadow RENAME TO artist",
    );
    site.refuses(&["wait"], 1, &["`artist`", "rea setup"]);
    let is_active = "SELECT active FROM pg_replication_slots WHERE database = current_database()";
    eventually(|| database.value(is_active) == "f");
    let script = site.ok(&["setup", "--yes"]).out;
    assert!(script.contains("ALTER TABLE public.old REPLICA IDENTITY DEFAULT"), "{script}");
    let found = database
        .after(&site, "INSERT INTO artist VALUES (3, 'New'); INSERT INTO old VALUES (4, 'Old')");
    assert_eq!(found, json!({"2": {"name": "Swapped"}, "3": {"name": "New"}}));
}
on_both!(a_table_swapped_in_by_rename_waits_for_setup_and_then_is_right);

fn a_read_that_waited_for_a_rewrite_does_not_take_the_table_for_empty(server: &Server) {
    let database = Database::create(server);
    let site = database.site(&format!("{MUSIC} ALTER TABLE track ADD unused INT"), ALBUMS);
    let (_running, migration) = (site.start(), Database::open(&database.url));
    migration.sql("BEGIN; ALTER TABLE track ALTER unused TYPE BIGINT");
    database.sql("UPDATE album SET title = 'New'");
    eventually(|| {
        database.value(
            "SELECT count(*) FROM pg_locks WHERE relation = 'track'::regclass AND NOT granted",
        ) != "0"
    });
    assert_eq!(tracks(&migration.after(&site, "COMMIT")["1"]), ["one", "two"]);
}
on_both!(a_read_that_waited_for_a_rewrite_does_not_take_the_table_for_empty);

fn links_in_the_log_that_no_longer_fit_their_column_hold_nothing_up(server: &Server) {
    let database = Database::create(server);
    let site = database.site(
        "CREATE TABLE tag (id TEXT PRIMARY KEY); CREATE TABLE post (id INT PRIMARY KEY, tag TEXT)",
        "[index.main]\ntable = 'tag'\nfields = []\nmany.posts = { table = 'post', on = { id = 'tag' } }",
    );
    site.synced();
    database.sql("INSERT INTO tag VALUES ('a'), ('bc'); INSERT INTO post VALUES (1, 'a'), (2, 'x'), (3, 'xyz')");
    database.sql("ALTER TABLE tag ALTER id TYPE INT USING length(id); ALTER TABLE post ALTER tag TYPE INT USING length(tag)");
    let posts = json!([{"id": 1, "tag": 1}, {"id": 2, "tag": 1}]);
    assert_eq!(site.synced(), json!({"1": {"posts": posts}, "2": {"posts": []}}));
}
on_both!(links_in_the_log_that_no_longer_fit_their_column_hold_nothing_up);

fn an_index_that_waits_alone_goes_on_once_its_table_is_mended(server: &Server) {
    let database = Database::create(server);
    let indexes = "[index.tracks]\ntable = 'track'\nfields = ['name']\n[index.main]\ntable = 'artist'\nfields = ['name']";
    let site = database.site(MUSIC, indexes);
    let _running = site.start();
    database.sql("ALTER TABLE track RENAME name TO title; UPDATE artist SET name = 'On'; UPDATE track SET title = 'On'");
    site.refuses(&["wait"], 2, &["no column `name`"]);
    site.ok(&["wait", "main"]);
    assert_eq!(site.dump("main")["1"]["name"], "On");
    database.sql("ALTER TABLE track RENAME title TO name");
    eventually(|| site.status()["state"] == "ready");
    assert_eq!(site.dump("tracks")["1"]["name"], "On");
}
on_both!(an_index_that_waits_alone_goes_on_once_its_table_is_mended);

fn a_locked_table_holds_up_only_its_own_index(server: &Server) {
    let database = Database::create(server);
    let site = database.site(
        &format!("{MUSIC} CREATE PUBLICATION everything FOR ALL TABLES"),
        "[index.tracks]\ntable = 'track'\n[index.main]\ntable = 'artist'",
    );
    let (_running, migration) = (site.start(), Database::open(&database.url));
    migration.sql("BEGIN; LOCK track; UPDATE track SET name = 'Later'");
    database.sql("ALTER TABLE artist ADD born INT DEFAULT 1815");
    site.ok(&["wait", "main", "--timeout", "60"]);
    assert_eq!(site.dump("main")["1"]["born"], 1815);
    migration.after(&site, "COMMIT");
    assert_eq!(site.dump("tracks")["1"]["name"], "Later");
}
on_both!(a_locked_table_holds_up_only_its_own_index);
