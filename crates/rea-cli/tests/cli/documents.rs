//! What a definition and some rows make.

use serde_json::json;

use crate::support::*;

const WHOLE_TABLE: &str = "[index.main]\ntable = 't'";

#[test]
fn each_declared_type_has_its_json_form() {
    let site = Site::new(
        r#"CREATE TABLE t (id INTEGER PRIMARY KEY, big INT, real REAL, yes BOOLEAN, day DATE, at DATETIME, data JSON, raw BLOB, text TEXT);
        INSERT INTO t VALUES
            (1, 9223372036854775807, 0.1, 1, '2021-03-01', '2021-03-01 10:00:00', '{ "n": 1.10,
                "big": 12345678901234567890123 }', x'00ff', 'a"\' || char(10, 0) || 'é'),
            (2, NULL, 9e999, 0, '0000-00-00', '2021-03-01T10:00:00.250+02:00', jsonb('[1]'), x'', ''),
            (3, 'word', 1e300, 'false', 'soon', 1614592800, 5, NULL, 12);"#,
        WHOLE_TABLE,
    );
    site.ok(&["run", "--once"]);
    let expected = [
        r#"{"id":1,"big":9223372036854775807,"real":0.1,"yes":true,"day":"2021-03-01","at":"2021-03-01T10:00:00","data":{"n":1.10,"big":12345678901234567890123},"raw":"AP8=","text":"a\"\\\n\u0000é"}"#,
        r#"{"id":2,"big":null,"real":null,"yes":false,"day":null,"at":"2021-03-01T08:00:00.25Z","data":[1],"raw":"","text":""}"#,
        r#"{"id":3,"big":"word","real":1e+300,"yes":false,"day":"soon","at":1614592800,"data":5,"raw":null,"text":"12"}"#,
    ];
    assert_eq!(Vec::from_iter(site.dump_text("main").into_values()), expected);
}

#[test]
fn keys_of_every_type_load_change_and_go() {
    let cases: [(&str, &str, &[&str]); 6] = [
        (
            "a TEXT PRIMARY KEY, b",
            "('', 0), ('007', 0), ('a:b/c', 0), ('é', 0), ('1e3', 0)",
            &["", "007", "1e3", "a:b/c", "é"],
        ),
        (
            "a UUID PRIMARY KEY, b",
            "(x'd76df8', 0), (-5, 0), (1.5, 0), ('text', 0)",
            &["-5", "1.5", "1234", "text"],
        ),
        ("a PRIMARY KEY, b", "(1, 0), ('2', 0), (3.0, 0), (9e999, 0)", &["1", "2", "3.0", "inf"]),
        ("a REAL PRIMARY KEY, b", "(2, 0), (0.1, 0)", &["0.1", "2.0"]),
        (
            "a TEXT, b INT, PRIMARY KEY (b, a)",
            r"('x:y', 1), ('z\', 1), ('', 2)",
            &[r"1:x\:y", r"1:z\\", "2:"],
        ),
        (
            "a TEXT COLLATE NOCASE, b, PRIMARY KEY (a DESC)) WITHOUT ROWID; SELECT (1",
            "('b', 0), ('A', 0)",
            &["A", "b"],
        ),
    ];
    for (columns, rows, ids) in cases {
        let site = Site::new(
            &format!("CREATE TABLE t (v DEFAULT 1, {columns}); INSERT INTO t (a, b) VALUES {rows}"),
            "[index.main]\ntable = 't'\nfields = ['v']",
        );
        let all =
            |v: u8| ids.iter().map(|id| (*id, json!({ "v": v }))).collect::<serde_json::Value>();
        let _running = site.start();
        assert_eq!(site.dump("main"), all(1), "{columns}");
        assert_eq!(site.after("UPDATE t SET v = 2"), all(2), "{columns}");
        assert_eq!(site.after("DELETE FROM t"), json!({}), "{columns}");
    }
}

#[test]
fn a_key_that_changes_only_its_case_leaves_no_old_document() {
    let site = Site::new(
        "CREATE TABLE t (id TEXT COLLATE NOCASE PRIMARY KEY); INSERT INTO t VALUES ('abc')",
        WHOLE_TABLE,
    );
    let _running = site.start();
    assert_eq!(site.after("UPDATE t SET id = 'ABC'"), json!({ "ABC": { "id": "ABC" } }));
}

#[test]
fn where_computed_and_order_by_work_at_every_depth() {
    let site = Site::new(
        &format!(
            "{MUSIC}
            CREATE TABLE list (id INTEGER PRIMARY KEY, name TEXT);
            CREATE TABLE listed (track_id REFERENCES track, list_id REFERENCES list);
            INSERT INTO list VALUES (1, 'calm'), (2, 'loud'), (3, 'hidden');
            INSERT INTO listed VALUES (1, 1), (1, 2), (1, 3), (2, 1);"
        ),
        r#"
        [index.main]
        table = "ARTIST"
        fields = ["NAME"]
        where = "artist.name <> 'Bo' -- not yet"
        computed = { shout = "upper(name)", parts = "json_array(id, name)" }
        [index.main.many.albums]
        table = "album"
        fields = []
        [index.main.many.albums.one.last]
        table = "track"
        fields = ["name"]
        order_by = "id DESC"
        [index.main.many.albums.many.tracks]
        table = "track"
        fields = ["id"]
        order_by = "length(name), name desc"
        [index.main.many.albums.many.tracks.many.lists]
        table = "list"
        through = "listed"
        fields = []
        computed = { initial = "substr(name, 1, 1)" }
        where = "name != 'hidden'"
        order_by = "name DESC"
        "#,
    );
    let _running = site.start();
    let tracks = json!([{ "id": 2, "lists": [{ "initial": "c" }] }, { "id": 1, "lists": [{ "initial": "l" }, { "initial": "c" }] }]);
    let ada = json!({ "name": "Ada", "shout": "ADA", "parts": [1, "Ada"], "albums": [{ "last": { "name": "two" }, "tracks": tracks }] });
    assert_eq!(site.dump("main"), json!({ "1": ada }));

    let lists =
        |documents: serde_json::Value| documents["1"]["albums"][0]["tracks"][1]["lists"].clone();
    assert_eq!(
        lists(site.after("UPDATE list SET name = 'zany' WHERE id = 3"))[0],
        json!({ "initial": "z" })
    );
    assert_eq!(
        lists(site.after("DELETE FROM listed WHERE list_id > 1")),
        json!([{ "initial": "c" }])
    );
    let swapped = site.after("UPDATE artist SET name = iif(id = 1, 'Bo', 'Cy')");
    assert_eq!(swapped.as_object().unwrap().keys().collect::<Vec<_>>(), ["2"]);
}

#[test]
fn joins_compare_as_the_database_does_in_both_directions() {
    let site = Site::new(
        "CREATE TABLE country (code TEXT COLLATE NOCASE PRIMARY KEY, name TEXT);
        CREATE TABLE t (id INTEGER PRIMARY KEY, country TEXT REFERENCES country, x INT, y TEXT);
        CREATE TABLE note (id INTEGER PRIMARY KEY, owner TEXT, text TEXT);
        CREATE TABLE cell (x INT, y TEXT, value, PRIMARY KEY (x, y));
        INSERT INTO country VALUES ('NO', 'Norway');
        INSERT INTO t VALUES (1, 'no', 4, 'a');
        INSERT INTO note VALUES (1, '01', 'old');
        INSERT INTO cell VALUES (4, 'a', 1), (4, 'b', 2);",
        r#"
        [index.main]
        table = "t"
        fields = []
        one.country = { table = "country", fields = ["name"] }
        one.cell = { table = "cell", fields = ["value"], on = { x = "x", y = "y" } }
        many.notes = { table = "note", fields = ["text"], on = { id = "owner" } }
        "#,
    );
    let _running = site.start();
    let expected = |name, value, text| json!({ "1": { "country": { "name": name }, "cell": { "value": value }, "notes": [{ "text": text }] } });
    assert_eq!(site.dump("main"), expected("Norway", 1, "old"));
    assert_eq!(site.after("UPDATE country SET name = 'Norge'"), expected("Norge", 1, "old"));
    assert_eq!(site.after("UPDATE cell SET value = value + 8"), expected("Norge", 9, "old"));
    assert_eq!(site.after("UPDATE note SET text = 'new'"), expected("Norge", 9, "new"));
}

#[test]
fn a_table_can_be_linked_to_itself() {
    let site = Site::new(
        "CREATE TABLE t (id INTEGER PRIMARY KEY, name TEXT);
        CREATE TABLE follows (fan REFERENCES t, star REFERENCES t, PRIMARY KEY (fan, star));
        INSERT INTO t VALUES (1, 'a'), (2, 'b'); INSERT INTO follows VALUES (1, 2);",
        r#"
        [index.main]
        table = "t"
        fields = []
        many.stars = { table = "t", through = "follows", on = { id = "fan" }, fields = ["name"] }
        many.fans = { table = "t", through = "follows", through_on = { fan = "id" }, fields = ["name"] }
        "#,
    );
    let _running = site.start();
    let expected = json!({ "1": { "stars": [{ "name": "B" }], "fans": [] }, "2": { "stars": [], "fans": [{ "name": "A" }] } });
    assert_eq!(site.after("UPDATE t SET name = upper(name)"), expected);
}

#[test]
fn a_document_that_cannot_be_built_is_parked_alone_until_it_is_mended() {
    let site = Site::new(
        &format!(
            "{MUSIC} ALTER TABLE track ADD COLUMN extra JSON; DROP INDEX track_album; {}",
            more_albums(300)
        ),
        &format!(
            "{}\ncomputed = {{ n = 'abs(id)' }}\nwhere = \"json_type(extra) IS NOT 'false'\"",
            ALBUMS.trim_end()
        ),
    );
    let running = site.start();
    let before = site.dump("main");
    site.sql(
        "UPDATE album SET title = 'New';
        UPDATE track SET extra = '{broken' WHERE id = 1;
        INSERT INTO track VALUES (-9223372036854775808, 'overflows', 7, NULL), (9, CAST(x'ff' AS TEXT), 8, NULL);",
    );
    let waited = site.rea(&["wait"]);
    assert_eq!(waited.code, 3);
    for reason in [
        "\"1\" is parked: malformed JSON",
        "\"7\" is parked: integer overflow",
        "\"8\" is parked: `name` of a row of `track` is not valid UTF-8",
    ] {
        assert!(waited.out.contains(reason), "{waited:#?}");
    }
    assert_eq!((&site.dump("main")["1"], site.search("main", "title:new").0), (&before["1"], 299));

    drop(running);
    assert_eq!(site.rea(&["run", "--once"]).code, 3);
    let _running = site.spawn(&[]);
    site.after("UPDATE track SET extra = NULL; DELETE FROM track WHERE album_id = 7; DELETE FROM album WHERE id = 8");
    assert_eq!(
        (site.status()["parked"].as_u64(), site.search("main", "title:new").0),
        (Some(0), 301)
    );
}

#[test]
fn rows_that_cannot_have_an_id_or_valid_json_are_parked_not_skipped() {
    let site = Site::new(
        "CREATE TABLE t (id PRIMARY KEY, data JSON);
        INSERT INTO t VALUES (NULL, 1), (5, 1), ('5', 1), ('fine', 1), ('bad', '{'), (CAST(x'ff' AS TEXT), 1);",
        WHOLE_TABLE,
    );
    let ran = site.rea(&["run", "--once", "--json"]);
    let report: serde_json::Value = serde_json::from_str(&ran.out).unwrap();
    assert_eq!((ran.code, &report["indexes"][0]["parked"]), (3, &json!(4)), "{ran:#?}");
    assert_eq!(site.dump("main"), json!({ "fine": { "id": "fine", "data": 1 } }));
}

#[test]
fn a_load_pages_by_the_keys_own_collation() {
    let site = Site::new(
        "CREATE TABLE t (k TEXT COLLATE NOCASE, PRIMARY KEY (k COLLATE BINARY)) WITHOUT ROWID;
        WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n LIMIT 4095) INSERT INTO t SELECT i FROM n;
        INSERT INTO t VALUES ('Z'), ('z'), ('a');",
        WHOLE_TABLE,
    );
    assert_eq!(site.synced().as_object().unwrap().len(), 4_098);
}
