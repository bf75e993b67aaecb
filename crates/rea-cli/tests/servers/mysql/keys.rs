//! Each type as a key and as a link.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{assert_no_warning, is_mariadb, numbers, prepare};
use crate::support::Server;

const LAX_AND_ZONED: &str = "SET sql_mode = 'ALLOW_INVALID_DATES', time_zone = '+08:00'";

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

/// An index has room for sixteen columns at most.
const TYPES_TO_A_KEY: usize = 10;

fn list(count: usize, spell: impl Fn(usize) -> String) -> String {
    Vec::from_iter((0..count).map(spell)).join(", ")
}

on_all!(keys_and_links_of_every_type_are_the_same_in_the_binlog_and_in_queries);
fn keys_and_links_of_every_type_are_the_same_in_the_binlog_and_in_queries(server: &Server) {
    const ROWS: usize = 8;
    let (keys, mut schema, mut indexes) = (keys(server), String::new(), String::new());
    let (mut inserts, mut ids) = (vec![String::new(); ROWS], Vec::new());
    for (nth, group) in keys.chunks(TYPES_TO_A_KEY).enumerate() {
        let columns = list(group.len(), |c| format!("k{c} {}", group[c].0));
        let names = list(group.len(), |c| format!("k{c}"));
        schema += &format!(
            "CREATE TABLE p{nth} (n INT, {columns}, PRIMARY KEY (n, {names}));
             CREATE TABLE c{nth} (id INT PRIMARY KEY, n INT, {columns}, KEY (n, {names}));"
        );
        indexes += &format!(
            "[index.i{nth}]\ntable = 'p{nth}'\nfields = []
             many.c = {{ table = 'c{nth}', fields = ['id'], on = {{ n = 'n', {} }} }}\n",
            list(group.len(), |c| format!("k{c} = 'k{c}'"))
        );
        ids.push(BTreeMap::new());
        for (row, insert) in inserts.iter_mut().enumerate() {
            let value = |c: usize| &group[c].1[row % group[c].1.len()];
            *insert += &format!(
                "INSERT INTO p{nth} VALUES ({row}, {});",
                list(group.len(), |c| value(c).0.clone())
            );
            let part = |c| format!(":{}", value(c).1.replace('\\', "\\\\").replace(':', "\\:"));
            ids[nth].insert(format!("{row}{}", String::from_iter((0..group.len()).map(part))), row);
        }
    }
    let (database, site) = prepare(server, &schema, &indexes);
    let _running = site.start();
    let on_each_table = |statement: &str| {
        (0..ids.len()).for_each(|nth| database.sql(&statement.replace('#', &nth.to_string())));
        site.wait();
    };
    let require = |document: &dyn Fn(usize) -> Option<Value>| {
        for (nth, ids) in ids.iter().enumerate() {
            let documents = ids.iter().filter_map(|(id, row)| Some((id.clone(), document(*row)?)));
            assert_eq!(site.dump(&format!("i{nth}")), Value::Object(documents.collect()));
        }
    };
    // One at a time and then all at once, as a list is looked up by another statement than one value is.
    for (row, insert) in inserts.iter().enumerate() {
        database.sql(&format!("{LAX_AND_ZONED}; {insert}"));
        on_each_table(&format!("INSERT INTO c# SELECT n, p#.* FROM p# WHERE n = {row}"));
    }
    require(&|row| Some(json!({"c": [{"id": row}]})));
    on_each_table("UPDATE c# SET id = id + 100");
    require(&|row| Some(json!({"c": [{"id": row + 100}]})));
    on_each_table("DELETE FROM p#");
    require(&|_| None);
    assert_no_warning(&site);
}

on_all!(a_page_of_a_load_can_end_on_a_key_of_any_type);
fn a_page_of_a_load_can_end_on_a_key_of_any_type(server: &Server) {
    let (keys, mut schema, mut indexes) =
        (keys(server), format!("{LAX_AND_ZONED};"), String::new());
    for (nth, group) in keys.chunks(TYPES_TO_A_KEY).enumerate() {
        let columns = list(group.len(), |c| format!("k{c} {}", group[c].0));
        let names = list(group.len(), |c| format!("k{c}"));
        schema += &format!("CREATE TABLE t{nth} ({columns}, n INT, PRIMARY KEY ({names}, n));");
        // Whichever value is the least, the first page ends within the rows that have it in every column.
        let row = |choice: usize| {
            let values = |c: usize| &group[c].1;
            let value =
                |c| if choice >> c & 1 == 0 { &values(c)[0] } else { values(c).last().unwrap() };
            format!("({}, 0)", list(group.len(), |c| value(c).0.clone()))
        };
        schema += &format!(
            "INSERT INTO t{nth} VALUES {};
             INSERT INTO t{nth} SELECT {names}, i FROM (SELECT * FROM t{nth} ORDER BY {names} LIMIT 1) AS least, {};",
            list(1 << group.len(), row),
            numbers(4_200)
        );
        indexes += &format!("[index.i{nth}]\ntable = 't{nth}'\nfields = []\nwhere = 'n = 0'\n");
    }
    let (_database, site) = prepare(server, &schema, &indexes);
    site.ok(&["run", "--once"]);
    for (nth, group) in keys.chunks(TYPES_TO_A_KEY).enumerate() {
        assert_eq!(site.dump_text(&format!("i{nth}")).len(), 1 << group.len(), "{group:?}");
    }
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
