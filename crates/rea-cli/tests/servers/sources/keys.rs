//! Only the database compares keys, and an id reads the same from the log as from a query.

use serde_json::json;

use crate::support::*;

/// By database: a key's type, two of its values, and their ids.
fn cases(database: &Database) -> Vec<(&'static str, [&'static str; 2], [&'static str; 2])> {
    let mut cases = vec![
        (
            "BIGINT",
            ["-9223372036854775807", "9223372036854775807"],
            ["-9223372036854775807", "9223372036854775807"],
        ),
        (
            "DECIMAL(30, 2)",
            ["500", "-1234567890123456789012.05"],
            ["500.00", "-1234567890123456789012.05"],
        ),
        ("VARCHAR(20)", ["'it''s \"{a,b}\"'", "'周杰伦 NULL'"], ["it's \"{a,b}\"", "周杰伦 NULL"]),
        ("CHAR(5)", ["'ab'", "''"], ["ab", ""]),
        ("DATE", ["'2021-03-04'", "'1999-12-31'"], ["2021-03-04", "1999-12-31"]),
    ];
    let times = ["'2021-03-04 05:06:07.120'", "'2021-03-04 05:06:07'"];
    let time_ids = ["2021-03-04T05:06:07.12", "2021-03-04T05:06:07"];
    cases.extend(match database.is_postgres() {
        true => vec![
            ("TIMESTAMP(3)", times, time_ids),
            ("BYTEA", [r"'\x00ff'", r"'\x5c27'"], ["AP8=", "XCc="]),
            ("mood", ["'sad'", "'glad'"], ["sad", "glad"]),
            ("TEXT", [r"'back\slash'", r"E'line\nbreak'"], ["back\\slash", "line\nbreak"]),
            (
                "TIMESTAMPTZ",
                ["'2021-03-04 05:06:07+08'", "'infinity'"],
                ["2021-03-03T21:06:07Z", "infinity"],
            ),
            (
                "UUID",
                ["'A0EEBC99-9C0B-4EF8-BB6D-6BB9BD380A11'", "'00000000000000000000000000000000'"],
                ["a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11", "00000000-0000-0000-0000-000000000000"],
            ),
            ("INET", ["'10.0.0.1'", "'10.0.0.0/8'"], ["10.0.0.1", "10.0.0.0/8"]),
            ("BOOLEAN", ["true", "false"], ["true", "false"]),
            ("INT[]", ["'{1,2}'", "'{}'"], ["{1,2}", "{}"]),
        ],
        false => vec![
            ("DATETIME(3)", times, time_ids),
            ("VARBINARY(4)", ["x'00ff'", "x'5c27'"], ["AP8=", "XCc="]),
            ("ENUM('sad', 'glad')", ["'sad'", "'glad'"], ["sad", "glad"]),
        ],
    });
    cases
}

fn keys_and_links_of_every_type_are_followed(server: &Server) {
    let database = Database::create(server);
    if database.is_postgres() {
        database.sql("CREATE TYPE mood AS ENUM ('sad', 'glad')");
    }
    let cases = Vec::from_iter(cases(&database).into_iter().enumerate());
    let (mut schema, mut indexes, mut changes) = (String::new(), String::new(), String::new());
    for (nth, (of_type, [first, second], _)) in &cases {
        schema += &format!(
            "CREATE TABLE p{nth} (k {of_type} PRIMARY KEY); CREATE TABLE c{nth} (id INT PRIMARY KEY, k {of_type});
             INSERT INTO p{nth} VALUES ({first}), ({second}); INSERT INTO c{nth} VALUES (1, {first});"
        );
        indexes += &format!(
            "[index.i{nth}]\ntable = 'p{nth}'\nfields = []\nmany.c = {{ table = 'c{nth}', on = {{ k = 'k' }}, fields = ['id'] }}\n"
        );
        changes +=
            &format!("UPDATE c{nth} SET k = {second}; DELETE FROM p{nth} WHERE k = {first};");
    }
    let site = database.site(&schema, &indexes);
    let _running = site.start();
    for (nth, (of_type, _, [first, second])) in &cases {
        let expected = json!({*first: {"c": [{"id": 1}]}, *second: {"c": []}});
        assert_eq!(site.dump(&format!("i{nth}")), expected, "{of_type}");
    }
    database.sql(&changes);
    site.wait();
    for (nth, (of_type, _, [_, second])) in &cases {
        assert_eq!(
            site.dump(&format!("i{nth}")),
            json!({*second: {"c": [{"id": 1}]}}),
            "{of_type}"
        );
    }
    assert_eq!(site.read("run.log").matches("loading every document").count(), cases.len());
}
on_each_database!(shared keys_and_links_of_every_type_are_followed);

/// Returns the type of a text that ignores case.
fn caseless(database: &Database) -> &'static str {
    if !database.is_postgres() {
        return "VARCHAR(20) COLLATE utf8mb4_general_ci";
    }
    database.sql("CREATE COLLATION caseless (provider = icu, locale = 'und-u-ks-level2', deterministic = false)");
    "TEXT COLLATE caseless"
}

fn a_load_pages_through_composite_keys_in_the_databases_own_order(server: &Server) {
    let database = Database::create(server);
    let (text, mut mood, mut cast) = (caseless(&database), "ENUM('sad', 'glad')", "");
    if database.is_postgres() {
        database.sql("CREATE TYPE mood AS ENUM ('sad', 'glad')");
        (mood, cast) = ("mood", "::mood");
    }
    let site = database.site(
        &format!(
            "CREATE TABLE item (mood {mood}, name {text}, PRIMARY KEY (mood, name));
             INSERT INTO item SELECT (CASE WHEN (i - 1) % 3 = 0 THEN 'sad' ELSE 'glad' END){cast},
                 CONCAT(CASE WHEN (i - 1) % 2 = 0 THEN 'a:' ELSE 'B:' END, i - 1) FROM {}",
            numbers(10_000)
        ),
        "[index.main]\ntable = 'item'\nfields = []",
    );
    assert_eq!(site.synced().as_object().unwrap().len(), 10_000);
    database.sql("DELETE FROM item WHERE name <> 'a:6'");
    assert_eq!(site.synced(), json!({r"sad:a\:6": {}}));
}
on_each_database!(shared a_load_pages_through_composite_keys_in_the_databases_own_order);

fn a_key_that_changes_only_its_case_is_another_id_with_the_same_children(server: &Server) {
    let database = Database::create(server);
    let text = caseless(&database);
    let site = database.site(
        &format!(
            "CREATE TABLE tag (name {text} PRIMARY KEY); CREATE TABLE post (id INT PRIMARY KEY, tag {text});
             INSERT INTO tag VALUES ('rust')"
        ),
        "[index.main]\ntable = 'tag'\nfields = []\nmany.posts = { table = 'post', on = { name = 'tag' }, fields = ['id'] }",
    );
    let _running = site.start();
    let posts = json!({"posts": [{"id": 1}]});
    assert_eq!(
        database.after(&site, "INSERT INTO post VALUES (1, 'RUST')"),
        json!({"rust": posts})
    );
    assert_eq!(database.after(&site, "UPDATE tag SET name = 'Rust'"), json!({"Rust": posts}));
}
on_each_database!(shared a_key_that_changes_only_its_case_is_another_id_with_the_same_children);
