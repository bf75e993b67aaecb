//! Each type has one JSON form, whichever database holds it.

use super::MUSIC;
use crate::support::*;

/// Its type in PostgreSQL and in MySQL, a value, and its JSON.
const FORMS: [(&str, &str, &str, &str); 16] = [
    ("BIGINT", "BIGINT", "9007199254740993", "9007199254740993"),
    ("DECIMAL(10, 2)", "DECIMAL(10, 2)", "500", "500.00"),
    (
        "DECIMAL(40, 5)",
        "DECIMAL(40, 5)",
        "-12345678901234567890123.00001",
        "-12345678901234567890123.00001",
    ),
    ("BOOLEAN", "BOOLEAN", "true", "true"),
    ("REAL", "FLOAT", "0.1", "0.1"),
    ("FLOAT8", "DOUBLE", "0.30000000000000004", "0.30000000000000004"),
    ("TEXT", "TEXT", "'é \"周\" 🎵'", r#""é \"周\" 🎵""#),
    ("CHAR(5)", "CHAR(5)", "'ab'", r#""ab""#),
    ("DATE", "DATE", "'2021-03-04'", r#""2021-03-04""#),
    ("TIME(3)", "TIME(3)", "'05:06:07.120'", r#""05:06:07.12""#),
    ("TIMESTAMP(3)", "DATETIME(3)", "'2021-03-04 05:06:07.120'", r#""2021-03-04T05:06:07.12""#),
    ("TIMESTAMPTZ", "TIMESTAMP NULL", "'2021-03-04 05:06:07'", r#""2021-03-03T21:06:07Z""#),
    (
        "JSONB",
        "JSON",
        r#"'{"a": [1, "", null],  "b": {"c d": true}}'"#,
        r#"{"a":[1,"",null],"b":{"c d":true}}"#,
    ),
    ("BYTEA", "BLOB", "'abc'", r#""YWJj""#),
    ("BIT(4)", "BIT(4)", "b'0101'", "5"),
    ("mood", "ENUM('sad', 'glad')", "'glad'", r#""glad""#),
];

fn every_type_has_its_json_form_in_documents_and_in_changes(server: &Server) {
    let database = Database::create(server);
    let is_postgres = database.is_postgres();
    let list =
        |item: &dyn Fn(usize) -> String| Vec::from_iter((0..FORMS.len()).map(item)).join(",");
    let columns = list(&|n| format!("c{n} {}", if is_postgres { FORMS[n].0 } else { FORMS[n].1 }));
    database.sql(match is_postgres {
        true => "CREATE TYPE mood AS ENUM ('sad', 'glad'); SET TIME ZONE 'Asia/Shanghai'",
        false => "SET time_zone = '+08:00'",
    });
    let site = database.site(
        &format!("CREATE TABLE item (id INT PRIMARY KEY, {columns})"),
        "[index.main]\ntable = 'item'",
    );
    let mut changes = site.changes("db");
    let values = list(&|n| FORMS[n].2.into());
    database
        .sql(&format!("INSERT INTO item VALUES (1, {values}); INSERT INTO item (id) VALUES (2)"));

    let full = format!(r#"{{"id":1,{}}}"#, list(&|n| format!(r#""c{n}":{}"#, FORMS[n].3)));
    let empty = format!(r#"{{"id":2,{}}}"#, list(&|n| format!(r#""c{n}":null"#)));
    site.ok(&["run", "--once"]);
    assert_eq!(Vec::from_iter(site.dump_text("main").into_values()), [&*full, &*empty]);
    for row in [full, empty] {
        let line = changes.line();
        assert!(line.contains(&format!(r#""content":{row}"#)), "{line}");
    }
}
on_each_database!(shared every_type_has_its_json_form_in_documents_and_in_changes);

fn sql_that_can_change_by_itself_is_refused_with_its_line(server: &Server) {
    let database = Database::create(server);
    let site = database.site(MUSIC, ALBUMS);
    let random = if database.is_postgres() { "random()" } else { "rand()" };
    let refused =
        ["now() > '2020-01-01'", "CURRENT_DATE IS NULL", "id IN (SELECT id FROM track)", random];
    let wrong = [("nope > 1", "nope"), ("1); DROP TABLE track; SELECT (1", "unmatched")];
    for (sql, said) in refused.map(|sql| (sql, "could change")).into_iter().chain(wrong) {
        let index = format!("[index.main]\ntable = 'album'\ncomputed = {{ x = \"{sql}\" }}");
        site.write("rea.toml", database.config(&database.url, &index));
        site.refuses(&["check"], 2, &["rea.toml:7:", said]);
    }
    let index = "[index.main]\ntable = 'album'\nfields = []\ncomputed = { x = \"concat(upper(title), ';', id) -- (\" }";
    site.write("rea.toml", database.config(&database.url, index));
    assert_eq!(site.synced()["1"]["x"], "FIRST;1");
}
on_each_database!(shared sql_that_can_change_by_itself_is_refused_with_its_line);
