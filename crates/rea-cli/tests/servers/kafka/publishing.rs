//! Row changes, published for other consumers.

use serde_json::json;

use super::*;

const SCHEMA: &str = "CREATE TABLE item (id INT PRIMARY KEY, name VARCHAR(20), body TEXT)";
const ITEMS: &str = "[index.main]\ntable = 'item'\nfields = ['name']\n";

on_each!(shared changes_arrive_in_order_and_another_rea_builds_on_them: postgres, mysql, mariadb);
fn changes_arrive_in_order_and_another_rea_builds_on_them(server: &Server) {
    let Some(brokers) = shared_brokers() else { return };
    let (topic, database) = (Topic::create(&brokers), Database::create(server));
    let site = database.site(SCHEMA, &format!("publish = {{ {} }}\n{ITEMS}", topic.settings()));
    let running = site.start();
    database.after(&site, "INSERT INTO item VALUES (1, 'one', 'a'), (2, 'two', 'b')");
    assert_eq!(running.terminate(), Some(0));
    // No document uses `body`.
    database.sql("UPDATE item SET body = 'c' WHERE id = 1; UPDATE item SET id = 3 WHERE id = 2; DELETE FROM item WHERE id = 1");
    assert_eq!(site.synced(), json!({ "3": { "name": "two" } }));

    let records = topic.read(6);
    let gist = |[key, value]: &[Value; 2]| json!([key["key"]["id"], value["type"]]);
    let expected = json!([
        [1, "INSERT"],
        [2, "INSERT"],
        [1, "UPDATE"],
        [2, "DELETE"],
        [3, "INSERT"],
        [1, "DELETE"]
    ]);
    assert_eq!(Value::from_iter(records.iter().map(gist)), expected);
    let update = &records[2][1];
    assert_eq!(
        (&update["content"], &update["database"]),
        (&json!({ "id": 1, "name": "one", "body": "c" }), &json!(database.name))
    );

    let other = Site::empty();
    other.write(
        "rea.toml",
        format!(
            "[source.db]\nchanges = {{ {}, format = 'rea' }}\n[index.main]\ntable = 'item'",
            topic.settings()
        ),
    );
    assert_eq!(other.synced(), json!({ "3": { "id": 3, "name": "two", "body": "b" } }));
}

#[test]
fn a_broker_that_is_away_delays_no_index_and_loses_no_change() {
    let Some(mut broker) = Broker::start() else { return };
    let topic = Topic::create(&broker.address);
    let site = Site::new(SCHEMA, &format!("publish = {{ {} }}\n{ITEMS}", topic.settings()));
    broker.running = None;
    let running = site.start();
    assert_eq!(
        site.after("INSERT INTO item VALUES (1, 'one', 'a')"),
        json!({ "1": { "name": "one" } })
    );
    assert!(site.ok(&["status"]).out.contains("wait to be published: 1"));
    drop(running);
    broker.restart();
    let _running = site.start();
    assert_eq!(topic.read(1)[0][0], json!({ "table": "item", "key": { "id": 1 } }));
}

on_each!(shared partitions_reorder_neither_a_truncate_nor_a_change_of_key: postgres);
fn partitions_reorder_neither_a_truncate_nor_a_change_of_key(server: &Server) {
    let Some(brokers) = shared_brokers() else { return };
    let (topic, database) =
        (format!("brokers = '{brokers}', topic = '{}'", unique_name()), Database::create(server));
    let site = database.site(SCHEMA, &format!("publish = {{ {topic} }}\n{ITEMS}"));
    site.synced();
    let fill = |first| {
        format!("INSERT INTO item SELECT i + {first}, 'name', 'short' FROM {};", numbers(30))
    };
    database.sql(&format!("{} TRUNCATE item; {}", fill(1_000), fill(0)));
    database.sql("UPDATE item SET id = id + 100 WHERE id <= 10; DELETE FROM item WHERE id > 105");
    // So long that an update's record leaves it out.
    database.sql("UPDATE item SET body = (SELECT string_agg(md5(i::text), '') FROM generate_series(1, 500) i) WHERE id = 11");
    database.sql("UPDATE item SET name = 'renamed' WHERE id = 11");
    site.synced();

    let other = Site::empty();
    other.write(
        "rea.toml",
        format!(
            "[source.db]\nchanges = {{ {topic}, format = 'rea' }}\n[index.main]\ntable = 'item'"
        ),
    );
    let documents = other.synced();
    assert!(other.dump_text("main").keys().eq(site.dump_text("main").keys()), "{documents}");
    assert_eq!(
        (&documents["11"]["name"], documents["11"]["body"].as_str().map(str::len)),
        (&json!("renamed"), Some(16_000))
    );
}

on_each!(shared a_truncate_deletes_nothing_of_another_partition_or_database: postgres);
fn a_truncate_deletes_nothing_of_another_partition_or_database(server: &Server) {
    let Some(brokers) = shared_brokers() else { return };
    let (topic, schema) = (Topic::create(&brokers), format!(
        "{SCHEMA} PARTITION BY RANGE (id); CREATE TABLE low PARTITION OF item FOR VALUES FROM (0) TO (10);
         CREATE TABLE high PARTITION OF item DEFAULT"
    ));
    let other = Site::empty();
    other.write(
        "rea.toml",
        format!("[source.db]\nchanges = {{ {}, format = 'rea' }}\n{ITEMS}", topic.settings()),
    );
    let shards = [(); 2].map(|()| Database::create(server));
    let sites = shards.each_ref().map(|shard| {
        shard.site(&schema, &format!("publish = {{ {} }}\n{ITEMS}", topic.settings()))
    });
    let ids_after = |nth: usize, statements| {
        sites[nth].synced();
        shards[nth].sql(statements);
        sites[nth].synced();
        other.rea(&["run", "--once"]);
        Vec::from_iter(other.dump_text("main").into_keys())
    };
    assert_eq!(ids_after(0, "INSERT INTO item VALUES (11, 'a', 'a'); TRUNCATE low"), ["11"]);
    assert_eq!(ids_after(1, "INSERT INTO item VALUES (12, 'b', 'b'); TRUNCATE item"), ["11"]);
}
