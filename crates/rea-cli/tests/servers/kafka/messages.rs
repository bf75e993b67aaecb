//! Sources that read other tools' messages. These are written here after each tool's documentation.

use serde_json::json;

use super::*;

const SCHEMA: &str = "
    CREATE TABLE artist (id INT PRIMARY KEY, name VARCHAR(20));
    CREATE TABLE album (id INT PRIMARY KEY, title VARCHAR(20), artist_id INT,
        FOREIGN KEY (artist_id) REFERENCES artist (id) ON DELETE CASCADE);
    CREATE TABLE track (id INT PRIMARY KEY, name VARCHAR(20), album_id INT);
    INSERT INTO artist VALUES (1, 'Ada'), (2, 'Bo');
    INSERT INTO album VALUES (1, 'First', 1), (2, 'Second', 2);
    INSERT INTO track VALUES (1, 'one', 1), (2, 'two', 1)";
const DEFINITION: &str = "
    [index.main]
    table = 'album'
    fields = ['title']
    one.artist = { table = 'artist', fields = ['name'] }
    many.tracks = { table = 'track', on = { id = 'album_id' }, fields = ['name'] }";

/// Writes to a topic as one of the tools does.
struct Tool<'a> {
    format: &'a str,
    topic: Topic,
    /// The database or, in PostgreSQL, the schema.
    qualifier: String,
}

impl<'a> Tool<'a> {
    fn new(format: &'a str, qualifier: &str) -> Option<Self> {
        Some(Self { format, topic: Topic::create(&shared_brokers()?), qualifier: qualifier.into() })
    }

    fn setting(&self) -> String {
        format!("changes = {{ {}, format = '{}' }}\n", self.topic.settings(), self.format)
    }

    /// A site with no database.
    fn site(&self, indexes: &str) -> Site {
        let site = Site::empty();
        site.write(
            "rea.toml",
            format!("listen = '127.0.0.1:0'\n[source.db]\n{}{indexes}", self.setting()),
        );
        site
    }

    /// Both rows are whole, or null.
    fn tell(&self, table: &str, before: Value, after: Value) {
        let (database, row) = (&self.qualifier, if after.is_null() { &before } else { &after });
        let kind = usize::from(!before.is_null()) + usize::from(after.is_null());
        let changed = before
            .as_object()
            .into_iter()
            .flatten()
            .filter(|(name, old)| kind == 1 && after[name] != **old);
        let old = Value::from_iter(changed.map(|(name, old)| (name.clone(), old.clone())));
        let each = |row: &Value, form: fn(&Value) -> Value| {
            Value::from_iter(
                row.as_object().unwrap().iter().map(|(name, value)| (name.clone(), form(value))),
            )
        };
        let as_text = |value: &Value| {
            if value.is_number() { value.to_string().into() } else { value.clone() }
        };
        let (key, message) = match self.format {
            "canal" => (
                Value::Null,
                json!({
                    "database": database, "table": table, "pkNames": ["id"], "isDdl": false, "es": 1_000,
                    "type": (["INSERT", "UPDATE", "DELETE"][kind]),
                    "sqlType": each(row, |value| if value.is_number() { 4 } else { 12 }.into()),
                    "data": [each(row, as_text)], "old": (kind == 1).then(|| [each(&old, as_text)]),
                }),
            ),
            "maxwell" => (
                json!({ "database": database, "table": table, "pk.id": row["id"] }),
                json!({
                    "database": database, "table": table, "type": (["insert", "update", "delete"][kind]), "ts": 1,
                    "data": row, "old": old,
                }),
            ),
            _ => (
                json!({ "id": row["id"] }),
                json!({
                    "before": before, "after": after, "op": (["c", "u", "d"][kind]),
                    "source": { "db": database, "table": table, "ts_ms": 1_000, "txId": 1 },
                }),
            ),
        };
        self.topic.send((!key.is_null()).then(|| key.to_string()).as_deref(), message);
    }
}

fn with_a_database(server: &Server, format: &str) {
    let database = Database::create(server);
    let Some(tool) =
        Tool::new(format, if database.is_postgres() { "public" } else { &database.name })
    else {
        return;
    };
    let site = database.bare_site(SCHEMA, &(tool.setting() + DEFINITION));
    if database.is_postgres() {
        assert!(site.rea(&["check"]).err.contains("REPLICA IDENTITY FULL"));
        database.sql("ALTER TABLE track REPLICA IDENTITY FULL");
    }
    site.ok(&["check"]);
    let album = |title, artist, tracks: &[&str]| json!({ "title": title, "artist": { "name": artist }, "tracks": Value::from_iter(tracks.iter().map(|name| json!({ "name": name }))) });
    assert_eq!(
        site.synced(),
        json!({ "1": album("First", "Ada", &["one", "two"]), "2": album("Second", "Bo", &[]) })
    );

    // The old link is how the album that it has left is found.
    database.sql("UPDATE track SET album_id = 2 WHERE id = 2");
    let track = |album| json!({ "id": 2, "name": "two", "album_id": album });
    tool.tell("track", track(1), track(2));
    tool.tell("other", Value::Null, json!({ "id": 1 }));
    let _running = site.start();
    assert_eq!(
        site.dump("main"),
        json!({ "1": album("First", "Ada", &["one"]), "2": album("Second", "Bo", &["two"]) })
    );
    // Nothing but a message makes it look.
    assert_eq!(
        database.after(&site, "UPDATE album SET title = 'Last' WHERE id = 1")["1"]["title"],
        "First"
    );

    // Only PostgreSQL's log shows what a foreign key does.
    database.sql("DELETE FROM artist WHERE id = 2");
    tool.tell("artist", json!({ "id": 2, "name": "Bo" }), Value::Null);
    if database.is_postgres() {
        tool.tell("album", json!({ "id": 2 }), Value::Null);
    }
    site.wait();
    assert_eq!(site.dump_text("main").len(), 1);

    tool.topic.send(None, "\u{8}\u{1}no JSON");
    assert_ne!(site.rea(&["wait"]).code, 0);
    assert_eq!(site.dump("main"), json!({ "1": album("Last", "Ada", &["one"]) }));
    let (listed, id) = (site.rea(&["dead", "list"]).out, format!("message:{}/0/", tool.topic.name));
    assert!(listed.contains(&id) && listed.contains("no JSON object"), "{listed}");
    site.ok(&["dead", "drop", "main"]);
    site.ok(&["rebuild", "main"]);
    site.ok(&["verify", "main"]);
}

on_each!(shared canal_with_a_database: mysql);
fn canal_with_a_database(server: &Server) {
    with_a_database(server, "canal");
}

on_each!(shared maxwell_with_a_database: mariadb);
fn maxwell_with_a_database(server: &Server) {
    with_a_database(server, "maxwell");
}

on_each!(shared debezium_with_a_database: postgres);
fn debezium_with_a_database(server: &Server) {
    with_a_database(server, "debezium");
}

on_each!(shared a_key_in_doubt_and_a_new_schema_are_mended_from_the_database: mysql);
fn a_key_in_doubt_and_a_new_schema_are_mended_from_the_database(server: &Server) {
    let database = Database::create(server);
    let Some(tool) = Tool::new("maxwell", &database.name) else { return };
    let schema = "CREATE TABLE item (id DECIMAL(4, 2) PRIMARY KEY, name TEXT); INSERT INTO item VALUES (1.5, 'a')";
    let site = database.bare_site(schema, &(tool.setting() + "[index.main]\ntable = 'item'"));
    let _running = site.start();
    database.sql("UPDATE item SET name = 'b'");
    tool.tell("item", json!({ "id": 1.5, "name": "a" }), json!({ "id": 1.5, "name": "b" }));
    site.wait();
    assert_eq!(site.dump("main")["1.50"]["name"], "b");

    database.sql("ALTER TABLE item ADD more INT DEFAULT 7");
    eventually(|| site.dump("main")["1.50"]["more"] == 7);
}

#[test]
fn without_a_database_documents_are_made_of_the_messages() {
    for format in ["canal", "debezium", "maxwell"] {
        let Some(tool) = Tool::new(format, "shop") else { return };
        let item = |id, name| json!({ "id": id, "name": name, "price": 5 });
        for id in 1..=3 {
            tool.tell("item", Value::Null, item(id, "new"));
        }
        tool.tell("user", Value::Null, json!({ "id": 1, "name": "Ada", "password": "x" }));
        tool.tell("item", item(1, "new"), item(1, "renamed"));
        let site = tool.site("[index.main]\ntable = 'item'\n");
        site.ok(&["check"]);
        assert_eq!(
            site.synced(),
            json!({ "1": item(1, "renamed"), "2": item(2, "new"), "3": item(3, "new") }),
            "{format}"
        );

        tool.tell("item", item(2, "new"), item(9, "new"));
        tool.tell("item", item(3, "new"), Value::Null);
        let _running = site.start();
        let expected = json!({ "1": item(1, "renamed"), "9": item(9, "new") });
        assert_eq!(site.dump("main"), expected, "{format}");
        // A table that is added later has its earlier messages too.
        site.write(
            "rea.toml",
            site.read("rea.toml") + "[index.users]\ntable = 'shop.user'\nfields = ['name']",
        );
        site.wait();
        site.ok(&["rebuild", "main"]);
        site.ok(&["verify", "main"]);
        assert_eq!(
            (site.dump("main"), site.dump("users")),
            (expected, json!({ "1": { "name": "Ada" } })),
            "{format}"
        );
    }
}

#[test]
fn debeziums_schema_gives_values_their_forms() {
    let Some(tool) = Tool::new("debezium", "shop") else { return };
    let columns = json!([
        { "field": "price", "name": "org.apache.kafka.connect.data.Decimal", "parameters": { "scale": "2" } },
        { "field": "day", "name": "io.debezium.time.Date" },
        { "field": "at", "name": "io.debezium.time.MicroTimestamp" },
        { "field": "tags", "name": "io.debezium.data.Json" },
    ]);
    let send = |op, key: Value, after: Value| {
        let payload = json!({ "op": op, "before": null, "after": after, "source": { "db": "shop", "schema": "public", "table": "item" } });
        let key = json!({ "schema": {}, "payload": key }).to_string();
        tool.topic.send(Some(&key), json!({ "schema": { "fields": [{ "field": "after", "fields": columns }] }, "payload": payload }));
    };
    let row = |body| json!({ "a": 1, "b": "x:y", "price": "MDk=", "day": 1, "at": 1_500_000, "tags": "[\n1]", "body": body });
    let mut first = row("long");
    first["dropped_later"] = 1.into();
    send(
        "r",
        json!({ "a": 1, "b": "x:y", "__dbz__physicalTableIdentifier": "shop.public.item" }),
        first,
    );
    send("u", json!({ "a": 1, "b": "x:y" }), row("__debezium_unavailable_value"));
    send("c", json!({ "a": 2, "b": "z" }), json!({ "a": 2, "b": "z" }));
    send("d", json!({ "a": 2, "b": "z" }), Value::Null);
    block_on(
        tool.topic
            .cluster
            .send(&tool.topic.name, &[Outgoing { key: Some(b"{}"), ..Outgoing::default() }]),
    )
    .unwrap();
    tool.topic.send(None, json!({ "ts_ms": 1 }));
    tool.topic.send(None, json!({ "schema": null, "payload": null }));
    let site = tool.site("[index.main]\ntable = 'item'\n");
    site.synced();
    let document = r#"{"a":1,"b":"x:y","price":123.45,"day":"1970-01-02","at":"1970-01-01T00:00:01.5","tags":[1],"body":"long"}"#;
    assert_eq!(site.dump_text("main"), [(r"1:x\:y".into(), document.into())].into());

    send("t", Value::Null, Value::Null);
    assert_eq!(site.synced(), json!({}));

    // As after a change of key.
    send("c", json!({ "a": 1, "b": "x:y" }), row("__debezium_unavailable_value"));
    assert!(site.rea(&["run", "--once"]).out.contains("without the large column `body`"));
    assert_eq!(site.dump_text("main").len(), 1);
}

#[test]
fn messages_that_cannot_be_read_are_parked_until_the_format_is_right() {
    let Some(tool) = Tool::new("maxwell", "shop") else { return };
    tool.tell("item", Value::Null, json!({ "id": 1, "secret": "not for the log" }));
    let site = tool.site("[index.main]\ntable = 'item'\nfields = ['id']");
    let right = site.read("rea.toml");
    site.write("rea.toml", right.replace("maxwell", "canal"));
    let (ran, listed) = (site.rea(&["run", "--once"]), site.rea(&["dead", "list"]).out);
    assert!(ran.code != 0 && listed.contains("check `format`"), "{ran:#?} {listed}");
    assert!(![ran.out, ran.err, listed].concat().contains("not for the log"));

    site.write("rea.toml", right);
    assert_eq!(site.synced(), json!({ "1": { "id": 1 } }));
    tool.topic.send(
        None,
        json!({ "database": "shop", "table": "item", "type": "insert", "data": { "code": 2 } }),
    );
    tool.tell("item", Value::Null, json!({ "id": 3 }));
    let _running = site.spawn(&[]);
    assert!(site.rea(&["wait"]).out.contains("no value of the key `id`"));
    assert_eq!(site.dump_text("main").len(), 2);
    site.refuses(
        &["dead", "replay", "main", &format!("message:{}/0/1", tool.topic.name)],
        2,
        &["cannot be replayed"],
    );

    site.write("rea.toml", site.read("rea.toml").replace(&tool.topic.name, "absent"));
    assert!(site.rea(&["check"]).err.contains("no topic `absent`"));
}

#[test]
fn emptying_one_databases_table_keeps_the_rows_of_the_others() {
    let Some(mut tool) = Tool::new("canal", "") else { return };
    for id in 1..=3 {
        tool.qualifier = format!("shard{id}");
        tool.tell("item", Value::Null, json!({ "id": id }));
    }
    let site = tool.site("[index.main]\ntable = 'item'\n");
    site.synced();
    for (database, kind) in [("shard1", "TRUNCATE"), ("shard3", "ERASE")] {
        tool.topic.send(None, json!({ "database": database, "table": "item", "type": kind, "isDdl": true, "data": null }));
    }
    assert_eq!(site.synced(), json!({ "2": { "id": 2 } }));
}

on_each!(shared bytes_in_hexadecimal_and_partitions_without_old_links_mislead_nobody: postgres);
fn bytes_in_hexadecimal_and_partitions_without_old_links_mislead_nobody(server: &Server) {
    let Some(tool) = Tool::new("debezium", "public") else { return };
    let (database, definition) =
        (Database::create(server), "[index.main]\ntable = 'item'\nmany.parts = { table = 'part' }");
    let schema = r"CREATE TABLE item (id BYTEA PRIMARY KEY, name TEXT); INSERT INTO item VALUES ('\x0a0b', 'old');
        CREATE TABLE part (id INT PRIMARY KEY, item_id BYTEA REFERENCES item) PARTITION BY RANGE (id);
        CREATE TABLE all_parts PARTITION OF part DEFAULT";
    let site = database.bare_site(schema, &(tool.setting() + definition));
    assert!(site.rea(&["check"]).err.contains("all_parts"));
    database.sql("ALTER TABLE all_parts REPLICA IDENTITY FULL");
    site.synced();
    database.sql("UPDATE item SET name = 'new'");
    tool.tell("item", json!({ "id": "0a0b" }), json!({ "id": "0a0b" }));
    assert_eq!(site.synced()["Cgs="]["name"], "new");
}
