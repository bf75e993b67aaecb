//! Each type as a field.

use serde_json::json;

use super::{is_mariadb, prepare};
use crate::support::Server;

/// A type, a value of it, and its JSON.
type Field = (&'static str, &'static str, &'static str);

fn fields(server: &Server) -> Vec<Field> {
    let mut fields = vec![
        ("BOOLEAN", "TRUE", "true"),
        ("TINYINT", "-128", "-128"),
        ("MEDIUMINT", "-1", "-1"),
        ("INT(6) ZEROFILL", "42", "42"),
        ("BIGINT UNSIGNED", "18446744073709551615", "18446744073709551615"),
        ("BIT(10)", "b'1000000001'", "513"),
        ("DECIMAL(10, 2)", "500", "500.00"),
        ("DECIMAL(8, 2) ZEROFILL", "0.5", "0.50"),
        (
            "DECIMAL(40, 10)",
            "-123456789012345678901234567890.0000000001",
            "-123456789012345678901234567890.0000000001",
        ),
        ("FLOAT", "1.2345678", "1.2345678"),
        ("DOUBLE", "0.1e0 + 0.2e0", "0.30000000000000004"),
        ("DOUBLE", "3", "3.0"),
        ("DATE", "'2021-03-04'", r#""2021-03-04""#),
        ("DATE", "'0000-00-00'", "null"),
        ("DATE", "'2021-00-00'", "null"),
        ("DATETIME(6)", "'2021-03-04 05:06:07.12'", r#""2021-03-04T05:06:07.12""#),
        ("DATETIME", "'2021-03-04'", r#""2021-03-04T00:00:00""#),
        ("DATETIME", "0", "null"),
        ("TIMESTAMP(3) NULL", "'2021-03-04 13:06:07.12'", r#""2021-03-04T05:06:07.12Z""#),
        ("TIMESTAMP NULL", "0", "null"),
        ("TIME(2)", "'05:06:07.12'", r#""05:06:07.12""#),
        ("TIME", "'-838:59:59'", r#""-838:59:59""#),
        ("YEAR", "2021", "2021"),
        ("YEAR", "0", "null"),
        (
            "JSON",
            r#"'{"a": [1, 9007199254740993,\n "x \\" y"], "b": ""}'"#,
            r#"{"a":[1,9007199254740993,"x \" y"],"b":""}"#,
        ),
        ("JSON", "JSON_ARRAY(1.50)", "[1.50]"),
        ("ENUM('x', 'it''s')", "'it''s'", r#""it's""#),
        ("SET('a', 'b', 'c')", "'c,a'", r#"["a","c"]"#),
        ("SET('a')", "''", "[]"),
        ("BINARY(3)", "X'ff'", r#""/wAA""#),
        ("BLOB", "X'00ff'", r#""AP8=""#),
        ("POINT", "POINT(0, 0)", r#""AAAAAAEBAAAAAAAAAAAAAAAAAAAAAAAAAA==""#),
        ("CHAR(100)", "'😀 '", r#""😀""#),
        ("TEXT CHARACTER SET latin1", "'€é'", r#""€é""#),
        ("VARCHAR(9) CHARACTER SET gbk", "'中文'", r#""中文""#),
        ("INT", "NULL", "null"),
        ("INT INVISIBLE", "7", "7"),
        ("INT AS (id + 1) STORED", "DEFAULT", "2"),
        ("INT AS (id + 2) VIRTUAL", "DEFAULT", "3"),
    ];
    if is_mariadb(server) {
        fields.extend([
            (
                "UUID",
                "'123e4567-e89b-12d3-a456-426655440000'",
                r#""123e4567-e89b-12d3-a456-426655440000""#,
            ),
            ("INET6", "'2001:db8::1'", r#""2001:db8::1""#),
            ("TEXT COMPRESSED", "REPEAT('a', 3)", r#""aaa""#),
        ]);
    } else if server.name == "mysql9" {
        fields.push(("VECTOR(1)", "STRING_TO_VECTOR('[1]')", r#""AACAPw==""#));
    }
    fields
}

/// The statement that makes the table `t` of those, those that add its row, and that row's JSON.
pub fn table_of_fields(server: &Server) -> (String, String, String) {
    let list = |spell: &dyn Fn(usize, &Field) -> String| -> String {
        fields(server).iter().enumerate().map(|(nth, field)| spell(nth, field)).collect()
    };
    let (names, values) =
        (list(&|nth, _| format!(", c{nth}")), list(&|_, field| format!(", {}", field.1)));
    (
        format!(
            "CREATE TABLE t (id INT PRIMARY KEY{})",
            list(&|nth, field| format!(", c{nth} {}", field.0))
        ),
        format!(
            "SET sql_mode = '', time_zone = '+08:00'; INSERT INTO t (id{names}) VALUES (1{values})"
        ),
        format!("{{\"id\":1{}}}", list(&|nth, field| format!(",\"c{nth}\":{}", field.2))),
    )
}

on_all!(every_type_has_its_json_form);
fn every_type_has_its_json_form(server: &Server) {
    let (create, insert, json) = table_of_fields(server);
    let (database, site) = prepare(server, &create, "[index.main]\ntable = 't'");
    let _running = site.start();
    database.after(&site, &insert);
    assert_eq!(site.dump_text("main")["1"], json);
}

on_all!(computed_fields_take_the_forms_of_their_results);
fn computed_fields_take_the_forms_of_their_results(server: &Server) {
    let schema = "CREATE TABLE t (id INT PRIMARY KEY, price DECIMAL(6, 2), at DATETIME, ok BOOLEAN, doc JSON);
        INSERT INTO t VALUES (1, 5, '2021-03-04 05:06:07', 1, '{\"a\": [1, 2]}'), (2, 0, NULL, 0, 'null')";
    let index = r#"
        [index.main]
        table = "t"
        fields = []
        where = "t.price > 0 -- a comment"
        [index.main.computed]
        twice = "price * 2"
        day = "date(at)"
        later = "at + INTERVAL 1 DAY"
        same = "ok"
        text = "concat(id, ':x?')"
        bytes = "unhex('ff')"
        real = "id / 4e0"
        part = "json_extract(doc, '$.a')"
        whole = "doc"
        word = "json_unquote(json_extract(doc, '$.a'))"
        nothing = "NULL"
    "#;
    let (_database, site) = prepare(server, schema, index);
    assert_eq!(site.synced().as_object().unwrap().len(), 1);
    let expected = r#"{"twice":10.00,"day":"2021-03-04","later":"2021-03-05T05:06:07","same":true,"text":"1:x?","bytes":"/w==","real":0.25,"part":[1,2],"whole":{"a":[1,2]},"word":"[1, 2]","nothing":null}"#;
    assert_eq!(site.dump_text("main")["1"], expected);
}

on_all!(generated_columns_serve_as_fields_and_as_links);
fn generated_columns_serve_as_fields_and_as_links(server: &Server) {
    let schema = "CREATE TABLE p (id INT PRIMARY KEY); INSERT INTO p VALUES (1), (2);
        CREATE TABLE c (id INT PRIMARY KEY, raw INT, other INT, p_id INT AS (raw DIV 10) VIRTUAL, next INT AS (other + 1) VIRTUAL);
        INSERT INTO c (id, raw, other) VALUES (1, 10, 0)";
    let index = "[index.main]\ntable = 'p'\nfields = []\nmany.c = { table = 'c', fields = ['next'], on = { id = 'p_id' } }";
    let (database, site) = prepare(server, schema, index);
    let _running = site.start();
    assert_eq!(
        database.after(&site, "UPDATE c SET other = 1"),
        json!({"1": {"c": [{"next": 2}]}, "2": {"c": []}})
    );
    assert_eq!(
        database.after(&site, "UPDATE c SET raw = 20"),
        json!({"1": {"c": []}, "2": {"c": [{"next": 2}]}})
    );
    assert_eq!(database.after(&site, "DELETE FROM c"), json!({"1": {"c": []}, "2": {"c": []}}));
}

on_all!(large_values_and_hidden_columns_do_not_upset_the_feed_or_a_sort);
fn large_values_and_hidden_columns_do_not_upset_the_feed_or_a_sort(server: &Server) {
    let hidden = if is_mariadb(server) {
        "UNIQUE (body)"
    } else {
        "KEY ((CAST(doc->'$.tags' AS CHAR(9) ARRAY))), KEY ((id + 1))"
    };
    let schema = format!(
        "CREATE TABLE p (id INT PRIMARY KEY); INSERT INTO p VALUES (1), (2);
         CREATE TABLE c (doc JSON, body LONGTEXT CHARACTER SET dec8, id INT PRIMARY KEY, p_id INT, KEY (p_id), {hidden})"
    );
    let index = "[index.main]\ntable = 'p'\nfields = []\nmany.c = { table = 'c', fields = ['doc'], on = { id = 'p_id' }, order_by = 'id DESC' }";
    let (database, site) = prepare(server, &schema, index);
    let _running = site.start();
    let documents = database.after(
        &site,
        "INSERT INTO c VALUES (JSON_OBJECT('', '', 'tags', JSON_ARRAY('a'), 'big', REPEAT(' ', 600000)), REPEAT('y', 3000000), 1, 1),
             ('[]', NULL, 2, 1), ('[]', NULL, 3, 2)",
    );
    assert_eq!(documents["1"]["c"][1]["doc"]["big"].as_str().unwrap().len(), 600_000);
    assert_eq!(
        database.after(&site, "DELETE FROM c WHERE id = 1")["1"],
        json!({"c": [{"doc": []}]})
    );
}
