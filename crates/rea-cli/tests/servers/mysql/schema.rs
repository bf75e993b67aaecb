//! DDL, and other changes of which the binlog has no rows.

use serde_json::json;

use super::instance::Instance;
use super::{MUSIC, NOTE_INDEX, NOTES, assert_follows, notes, numbers, plant_marker, prepare};
use crate::support::{ALBUMS, Database, Server, eventually, on_each};

on_all!(rows_are_read_by_the_columns_that_they_had_when_they_were_written);
fn rows_are_read_by_the_columns_that_they_had_when_they_were_written(server: &Server) {
    let (database, site) = prepare(server, NOTES, NOTE_INDEX);
    let migrate = |id: u32, column: &str| {
        format!(
            "INSERT INTO note (id, body) VALUES ({id}, 'before'); ALTER TABLE note ADD {column} FIRST;
             INSERT INTO note (id, body) VALUES ({id} + 1, 'after'); DELETE FROM note WHERE id = {id} - 1;"
        )
    };
    let running = site.start();
    assert_follows(&database, &site, &migrate(3, "a TEXT"));
    assert_follows(&database, &site, "UPDATE note SET body = 'live' WHERE id = 1");
    drop(running);
    database.sql(&(migrate(5, "b DATE") + "ALTER TABLE note DROP a, MODIFY id VARCHAR(9); UPDATE note SET id = 'x' WHERE id = '1'"));
    let _running = site.start();
    assert_eq!(site.dump("main"), notes(&database));
    // Even DDL that the binlog does not have is noticed, by the next row.
    let unlogged = "SET sql_log_bin = 0; ALTER TABLE note MODIFY id VARCHAR(9) CHARACTER SET utf16; SET sql_log_bin = 1";
    assert_follows(
        &database,
        &site,
        &format!("{unlogged}; UPDATE note SET id = 'é' WHERE id = 'x'"),
    );
}

on_all!(a_table_that_is_swapped_in_by_a_rename_is_followed);
fn a_table_that_is_swapped_in_by_a_rename_is_followed(server: &Server) {
    let (database, site) = prepare(server, NOTES, "[index.main]\ntable = 'note'");
    let _running = site.start();
    let swap = "RENAME TABLE note TO _note_del, _note_gho TO note; DROP TABLE _note_del";
    let copy =
        "CREATE TABLE _note_gho LIKE note; INSERT INTO _note_gho SELECT * FROM note WHERE id = 2";
    assert_eq!(
        database.after(&site, &format!("{copy}; {swap}")),
        json!({"2": {"id": 2, "body": "b", "views": 0}})
    );
    database.after(
        &site,
        &format!("{copy}; ALTER TABLE _note_gho DROP views, ADD tag INT DEFAULT 7; {swap}"),
    );
    assert_eq!(
        database.after(&site, "UPDATE note SET tag = tag + 1"),
        json!({"2": {"id": 2, "body": "b", "tag": 8}})
    );

    database.sql("RENAME TABLE note TO away");
    eventually(|| site.status()["state"] == "misconfigured");
    assert_eq!(site.dump_text("main").len(), 1);
    assert_eq!(
        database.after(&site, "UPDATE away SET tag = 9; RENAME TABLE away TO note")["2"]["tag"],
        9
    );
}

on_all!(truncate_empties_documents_and_their_lists);
fn truncate_empties_documents_and_their_lists(server: &Server) {
    let schema = format!("{MUSIC} INSERT INTO album SELECT i + 2, '', 1, 0 FROM {}", numbers(200));
    let (database, site) = prepare(server, &schema, ALBUMS);
    let _running = site.start();
    assert_eq!(database.after(&site, "/* tidy */ TRUNCATE `track`")["1"]["tracks"], json!([]));
    let elsewhere = format!(
        "USE information_schema; SET foreign_key_checks = 0; TRUNCATE TABLE {}.album",
        database.name
    );
    assert_eq!(database.after(&site, &elsewhere), json!({}));
}

on_all!(partitions_that_go_or_are_exchanged_take_their_documents_along);
fn partitions_that_go_or_are_exchanged_take_their_documents_along(server: &Server) {
    let schema = format!(
        "{NOTES} CREATE TABLE spare LIKE note; INSERT INTO spare VALUES (500, 'spare', 0);
         INSERT INTO note SELECT i + 2, '', 0 FROM {};
         ALTER TABLE note PARTITION BY RANGE (id)
             (PARTITION a VALUES LESS THAN (2), PARTITION b VALUES LESS THAN (200), PARTITION c VALUES LESS THAN MAXVALUE)",
        numbers(200)
    );
    let (database, site) = prepare(server, &schema, NOTE_INDEX);
    let _running = site.start();
    assert_follows(&database, &site, "UPDATE note SET id = 300 WHERE id = 2");
    for change in
        ["TRUNCATE PARTITION b", "DROP PARTITION a", "EXCHANGE PARTITION c WITH TABLE spare"]
    {
        assert_follows(&database, &site, &format!("ALTER TABLE note {change}"));
    }
    assert_eq!(site.dump("main"), json!({"500": {"body": "spare"}}));
}

on_all!(cascades_reach_documents_however_many_keys_away);
fn cascades_reach_documents_however_many_keys_away(server: &Server) {
    // Neither `artist` nor `album` is in any document.
    let schema = format!(
        "{MUSIC} CREATE TABLE review (id INT PRIMARY KEY, track_id INT,
             FOREIGN KEY (track_id) REFERENCES track (id) ON DELETE SET NULL);
         INSERT INTO review VALUES (1, 1), (2, 3)"
    );
    let (database, site) = prepare(
        server,
        &schema,
        "[index.main]\ntable = 'track'\n[index.reviews]\ntable = 'review'",
    );
    let running = site.start();
    assert_eq!(database.after(&site, "UPDATE album SET id = 7 WHERE id = 2")["3"]["album_id"], 7);
    let left = database.after(&site, "DELETE FROM artist WHERE id = 1");
    assert_eq!(left, json!({"3": {"id": 3, "name": "three", "album_id": 7}}));
    assert_eq!(
        site.dump("reviews"),
        json!({"1": {"id": 1, "track_id": null}, "2": {"id": 2, "track_id": 3}})
    );

    // The key has gone by the time that its cascade is read.
    drop(running);
    database.sql("DELETE FROM artist; ALTER TABLE album DROP FOREIGN KEY album_ibfk_1");
    assert_eq!(site.synced(), json!({}));
}

on_all!(a_cascade_is_found_though_its_parent_has_another_name_by_now);
fn a_cascade_is_found_though_its_parent_has_another_name_by_now(server: &Server) {
    let (database, site) = prepare(server, MUSIC, "[index.main]\ntable = 'track'\nfields = []");
    site.synced();
    database.sql("DELETE FROM artist WHERE id = 1; RENAME TABLE artist TO performer");
    assert_eq!(site.synced(), json!({"3": {}}));
    database.sql("DELETE FROM performer; ALTER TABLE performer RENAME TO act");
    assert_eq!(site.synced(), json!({}));
}

on_all!(a_cascade_reaches_every_parent_that_shares_the_key);
fn a_cascade_reaches_every_parent_that_shares_the_key(server: &Server) {
    let schema = "SET foreign_key_checks = 1 /*!80400 , restrict_fk_on_non_standard_key = 0 */;
        CREATE TABLE page (code INT, lang CHAR(2), PRIMARY KEY (code, lang));
        CREATE TABLE image (id INT PRIMARY KEY, code INT, FOREIGN KEY (code) REFERENCES page (code) ON DELETE CASCADE);
        INSERT INTO page VALUES (1, 'en'), (1, 'fr'); INSERT INTO image VALUES (10, 1)";
    let index = "[index.main]\ntable = 'page'\nfields = []\nmany.images = { table = 'image' }";
    let (database, site) = prepare(server, schema, index);
    let _running = site.start();
    assert_eq!(
        database.after(&site, "DELETE FROM page WHERE lang = 'en'"),
        json!({"1:fr": {"images": []}})
    );
}

on_all!(a_cascade_down_a_join_from_a_unique_key_causes_no_load);
fn a_cascade_down_a_join_from_a_unique_key_causes_no_load(server: &Server) {
    let schema = format!(
        "{NOTES} UPDATE note SET views = id; ALTER TABLE note ADD UNIQUE (views);
         CREATE TABLE tag (id INT PRIMARY KEY, views INT, FOREIGN KEY (views) REFERENCES note (views) ON DELETE CASCADE)"
    );
    let (database, site) =
        prepare(server, &schema, &format!("{NOTE_INDEX}many.tags = {{ table = 'tag' }}"));
    let _running = site.start();
    plant_marker(&database, 1);
    assert_eq!(
        database.after(&site, "DELETE FROM note WHERE id = 2"),
        json!({"1": {"body": "a", "tags": []}})
    );
}

on_all!(a_function_that_is_replaced_behind_the_binlog_is_noticed_at_a_start);
fn a_function_that_is_replaced_behind_the_binlog_is_noticed_at_a_start(server: &Server) {
    let library = Database::create(server);
    let create = "CREATE FUNCTION scaled(n INT) RETURNS INT DETERMINISTIC NO SQL RETURN n *";
    library.sql(&format!("{create} 2"));
    let index = format!("{NOTE_INDEX}computed.x = '{}.scaled(id)'", library.name);
    let (_database, site) = prepare(server, NOTES, &index);
    assert_eq!(site.synced()["1"]["x"], 2);
    library.sql(&format!("SET sql_log_bin = 0; DROP FUNCTION scaled; {create} 3"));
    assert_eq!(site.synced()["1"]["x"], 3);
}

on_all!(only_a_cascade_that_the_binlog_hides_causes_a_load);
fn only_a_cascade_that_the_binlog_hides_causes_a_load(server: &Server) {
    let schema = format!(
        "{NOTES} CREATE TABLE author (id INT PRIMARY KEY, logins INT); INSERT INTO author VALUES (1, 0), (2, 0);
         ALTER TABLE note ADD author_id INT, ADD FOREIGN KEY (author_id) REFERENCES author (id) ON UPDATE CASCADE ON DELETE SET NULL"
    );
    let (database, site) = prepare(server, &schema, NOTE_INDEX);
    let (_running, before) = (site.start(), notes(&database));
    plant_marker(&database, 1);
    let quiet = "UPDATE author SET logins = 1; INSERT INTO author VALUES (3, 0);
        SET foreign_key_checks = 0; DELETE FROM author WHERE id = 2; SET foreign_key_checks = 1";
    assert_eq!(database.after(&site, quiet), before);
    let expected = if server.name == "mysql9" { before } else { notes(&database) };
    assert_eq!(database.after(&site, "UPDATE author SET id = 9 WHERE id = 1"), expected);
}

on_each!(shared cascades_are_found_where_mysql_9_leaves_them_to_innodb: mysql9);
fn cascades_are_found_where_mysql_9_leaves_them_to_innodb(like: &Server) {
    let server = Instance::start(like, "--innodb-native-foreign-keys=ON");
    let (database, site) = server.prepare(MUSIC, "[index.main]\ntable = 'track'\nfields = []");
    let _running = site.start();
    assert_eq!(database.after(&site, "DELETE FROM artist WHERE id = 1"), json!({"3": {}}));
}

on_all!(tables_of_other_databases_and_with_odd_names_are_followed);
fn tables_of_other_databases_and_with_odd_names_are_followed(server: &Server) {
    let other = Database::create(server);
    other.sql(NOTES);
    let schema = format!(
        "{NOTES} CREATE TABLE `a``b ?:c` (`é :k` INT PRIMARY KEY, `order` INT, FOREIGN KEY (`ORDER`) REFERENCES {}.note (ID));
         INSERT INTO `a``b ?:c` VALUES (1, 2)",
        other.name
    );
    let index = format!(
        "[index.main]\ntable = 'a`b ?:c'\none.note = {{ table = '{}.note', fields = ['body'] }}",
        other.name
    );
    let (database, site) = prepare(server, &schema, &index);
    let _running = site.start();
    assert_eq!(
        other.after(&site, "UPDATE note SET body = 'far'"),
        json!({"1": {"é :k": 1, "order": 2, "note": {"body": "far"}}})
    );
    assert_eq!(database.after(&site, "TRUNCATE `a``b ?:c`"), json!({}));
}

on_each!(shared names_may_differ_in_case_where_the_server_ignores_it: mysql, mariadb);
fn names_may_differ_in_case_where_the_server_ignores_it(like: &Server) {
    let mut server = Instance::new(like, "--lower-case-table-names=1");
    server.restart("");
    let (database, site) = server.prepare(&NOTES.replace("note", "Note"), "");
    site.write(
        "rea.toml",
        database.config(&database.url.replace("shop", "Shop"), &NOTE_INDEX.replace("note", "Note")),
    );
    let _running = site.start();
    assert_follows(&database, &site, "UPDATE NOTE SET body = 'new'");
    assert_follows(&database, &site, "TRUNCATE SHOP.NOTE");
}
