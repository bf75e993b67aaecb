//! Each type as a field, as a key and as a link.

use std::collections::BTreeMap;

use serde_json::json;

use super::{is_mariadb, numbers, prepare};
use crate::support::Server;

/// A type, a value of it, and its JSON.
pub fn fields(server: &Server) -> Vec<(&'static str, &'static str, &'static str)> {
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
    let list = |spell: &dyn Fn(usize, &(&str, &str, &str)) -> String| -> String {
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

crate::support::on_each!(shared computed_fields_take_the_forms_of_their_results: mysql, mysql9);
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

/// A type, and values of it with their ids.
fn keys(server: &Server) -> Vec<(String, Vec<(String, String)>)> {
    let mut keys = Vec::new();
    let mut add = |kind: &str, ids: &[&str], spell: &dyn Fn(&str) -> String| {
        keys.push((kind.into(), ids.iter().map(|id| (spell(id), id.to_string())).collect()));
    };
    let (bare, text) = (&|id: &str| id.to_owned(), &|id: &str| {
        format!("'{}'", id.replace('\\', "\\\\").replace('\'', "''"))
    });
    for (kind, bits) in
        [("TINYINT", 8), ("SMALLINT", 16), ("MEDIUMINT", 24), ("INT", 32), ("BIGINT", 64)]
    {
        let [least, most, unsigned] =
            [-(1_i128 << (bits - 1)), (1 << (bits - 1)) - 1, (1 << bits) - 1]
                .map(|n| n.to_string());
        add(kind, &[&least, "-1", &most], bare);
        add(&format!("{kind} UNSIGNED"), &["0", &unsigned], bare);
    }
    add("BIT(64)", &["0", "513", "18446744073709551615"], bare);
    add("YEAR", &["0", "1901", "2155"], bare);
    add(
        "DECIMAL(30, 11)",
        &["-1000000000000000001.00000000001", "0.00000000000", "0.50000000000"],
        bare,
    );
    add("DECIMAL(20, 0)", &["-5", "10000000000000000000"], bare);
    add("FLOAT", &["0.1", "-3.0"], bare);
    add("DOUBLE", &["0.30000000000000004", "-3.0"], text);
    add("DATE", &["0000-00-00", "2021-02-31", "9999-12-31"], text);
    add("DATETIME(6)", &["1000-01-01T00:00:00", "2021-03-04T05:06:07.000012"], text);
    add("TIMESTAMP(3)", &["1970-01-01T00:00:01Z", "2038-01-19T03:14:07.12Z"], &|id| {
        format!("CONVERT_TZ('{}', '+00:00', '+00:00') + INTERVAL 8 HOUR", id.trim_end_matches('Z'))
    });
    for kind in ["TIME(1)", "TIME(4)", "TIME(6)"] {
        add(kind, &["-838:59:58.5", "-00:00:00.1", "00:00:00", "25:06:07.1"], text);
    }
    add("ENUM('z', '1', 'it''s', 'a\\\\é')", &["z", "1", "it's", "a\\é"], text);
    add("SET('z', 'a')", &["z", "z,a"], text);
    add("BINARY(3)", &["/wAA", "AAAA"], &|id| format!("FROM_BASE64('{id}')"));
    add("VARBINARY(300)", &["/wA=", "/w=="], &|id| format!("FROM_BASE64('{id}')"));
    add("CHAR(100)", &["😀", "'\"\\ --"], text);
    for (charset, word) in [
        ("latin1", "€\u{81}é"),
        ("gbk", "中文"),
        ("utf8mb3", "中é"),
        ("utf16", "😀é"),
        ("utf16le", "😀"),
        ("utf32", "😀"),
        ("ucs2", "中"),
        ("sjis", "日本"),
        ("big5", "漢字"),
        ("euckr", "한글"),
        ("cp1251", "Жук"),
    ] {
        add(&format!("CHAR(9) CHARACTER SET {charset}"), &["a", word], text);
    }
    if is_mariadb(server) {
        add(
            "UUID",
            &["123e4567-e89b-12d3-a456-426655440000", "023e4567-e89b-72d3-a456-426655440011"],
            text,
        );
        add("INET4", &["1.2.3.0", "0.0.0.0"], text);
        add(
            "INET6",
            &[
                "::",
                "::1",
                "::1.2.3.4",
                "::ffff:1.2.3.4",
                "1::2:3:4:5:6:7",
                "1::2:0:0:3:4",
                "1:2:3:4:5:6:7:8",
                "1::",
            ],
            text,
        );
    }
    keys
}

on_all!(keys_and_links_of_every_type_are_the_same_in_the_binlog_and_in_queries);
fn keys_and_links_of_every_type_are_the_same_in_the_binlog_and_in_queries(server: &Server) {
    // One table has a key of every type, ten to an index at most, and one has a link of every type.
    let (keys, mut schema, mut indexes) = (keys(server), String::new(), String::new());
    let groups: Vec<_> = keys.chunks(10).collect();
    let (mut inserts, mut expected) =
        ("SET sql_mode = 'ALLOW_INVALID_DATES', time_zone = '+08:00';".to_owned(), Vec::new());
    for (nth, group) in groups.iter().enumerate() {
        let each = |spell: &dyn Fn(usize) -> String| {
            Vec::from_iter((0..group.len()).map(spell)).join(", ")
        };
        let (columns, names) =
            (each(&|c| format!("k{c} {}", group[c].0)), each(&|c| format!("k{c}")));
        schema += &format!(
            "CREATE TABLE p{nth} (n INT, {columns}, PRIMARY KEY (n, {names}));
             CREATE TABLE c{nth} (id INT PRIMARY KEY, n INT, {columns}, KEY (n, {names}));"
        );
        indexes += &format!(
            "[index.i{nth}]\ntable = 'p{nth}'\nfields = []\n[index.i{nth}.many.c]\ntable = 'c{nth}'\nfields = ['id']\non = {{ n = 'n', {} }}\n",
            each(&|c| format!("k{c} = 'k{c}'"))
        );
        let mut documents = BTreeMap::new();
        for row in 0..8 {
            let value = |c: usize| &group[c].1[row % group[c].1.len()];
            inserts +=
                &format!("INSERT INTO p{nth} VALUES ({row}, {});", each(&|c| value(c).0.clone()));
            let parts: String = (0..group.len())
                .map(|c| format!(":{}", value(c).1.replace('\\', "\\\\").replace(':', "\\:")))
                .collect();
            documents.insert(format!("{row}{parts}"), row);
        }
        expected.push(documents);
    }
    let (database, site) = prepare(server, &schema, &indexes);
    let _running = site.start();
    let require = |statements: &dyn Fn(usize) -> String,
                   document: &dyn Fn(usize) -> Option<serde_json::Value>| {
        (0..groups.len()).for_each(|nth| database.sql(&statements(nth)));
        site.wait();
        for (nth, ids) in expected.iter().enumerate() {
            let documents = ids.iter().filter_map(|(id, row)| Some((id.clone(), document(*row)?)));
            assert_eq!(
                site.dump(&format!("i{nth}")),
                serde_json::Value::Object(documents.collect())
            );
        }
    };
    database.sql(&inserts);
    require(&|_| "DO 0".into(), &|_| Some(json!({"c": []})));
    require(&|nth| format!("INSERT INTO c{nth} SELECT n, p{nth}.* FROM p{nth}"), &|row| {
        Some(json!({"c": [{"id": row}]}))
    });
    // A single value is looked up by another statement than a list is.
    require(&|nth| format!("DELETE FROM c{nth} WHERE id = 1"), &|row| {
        Some(if row == 1 { json!({"c": []}) } else { json!({"c": [{"id": row}]}) })
    });
    require(&|nth| format!("DELETE FROM p{nth}"), &|_| None);
    assert!(!site.read("run.log").contains("WARN"), "{}", site.read("run.log"));
}

on_all!(a_load_and_a_fan_out_page_through_keys_in_the_order_of_the_database);
fn a_load_and_a_fan_out_page_through_keys_in_the_order_of_the_database(server: &Server) {
    let schema = format!(
        "CREATE TABLE shelf (id INT PRIMARY KEY, name TEXT); INSERT INTO shelf VALUES (1, 'old');
         CREATE TABLE t (kind ENUM('z', 'm', 'a'), word VARCHAR(9) CHARACTER SET latin1, raw VARBINARY(4), shelf_id INT,
             PRIMARY KEY (kind, word, raw), FOREIGN KEY (shelf_id) REFERENCES shelf (id));
         INSERT INTO t SELECT 1 + i % 3, CONCAT(ELT(1 + i % 4, 'a', 'B', 'é', 'Z'), i % 5), UNHEX(HEX(i)), 1 FROM {}",
        numbers(9_000)
    );
    let index = "[index.main]\ntable = 't'\nfields = []\n[index.main.one.shelf]\ntable = 'shelf'\nfields = ['name']";
    let (database, site) = prepare(server, &schema, index);
    let _running = site.start();
    assert_eq!(site.dump_text("main").len(), 9_000);
    let documents = database.after(&site, "UPDATE shelf SET name = 'new'");
    assert_eq!(
        documents.as_object().unwrap().values().filter(|doc| doc["shelf"]["name"] == "new").count(),
        9_000
    );
}

on_all!(links_are_compared_by_the_collation_of_the_side_that_is_referred_to);
fn links_are_compared_by_the_collation_of_the_side_that_is_referred_to(server: &Server) {
    let schema = "CREATE TABLE tag (name VARCHAR(9) CHARACTER SET latin1 PRIMARY KEY, n INT);
        CREATE TABLE post (id INT PRIMARY KEY, tag VARCHAR(9) COLLATE utf8mb4_bin, kind ENUM('x', 'rust'), KEY (tag), KEY (kind));
        INSERT INTO tag VALUES ('Rust', 1), ('?', 1);
        INSERT INTO post VALUES (1, 'RUST', 'x'), (2, '中', 'rust')";
    let index = "[index.main]\ntable = 'post'\nfields = []
        one.tag = { table = 'tag', fields = ['n'], on = { tag = 'name' } }
        one.kind = { table = 'tag', fields = ['n'], on = { kind = 'name' } }
        [index.tags]\ntable = 'tag'\nfields = []";
    let (database, site) = prepare(server, schema, index);
    assert!(site.ok(&["check"]).out.contains("has another collation"));
    let _running = site.start();
    let expected =
        json!({"1": {"tag": {"n": 2}, "kind": null}, "2": {"tag": null, "kind": {"n": 2}}});
    assert_eq!(database.after(&site, "UPDATE tag SET n = 2"), expected);
    database.after(&site, "UPDATE tag SET name = 'rust' WHERE name = 'Rust'");
    assert_eq!(site.dump("tags"), json!({"rust": {}, "?": {}}));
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
