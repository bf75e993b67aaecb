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

    let records = topic.read(5);
    let gist = |[key, value]: &[Value; 2]| {
        json!([key["key"]["id"], value["type"], value["content"]["body"]])
    };
    let expected =
        json!([[1, "INSERT", "a"], [2, "INSERT", "b"], [1, "UPDATE", "c"], [3, "UPDATE", "b"]]);
    assert_eq!(Value::from_iter(records[..4].iter().map(gist)), expected);
    assert_eq!(records[3][1]["changed"]["id"], json!({ "before": 2, "after": 3 }));
    assert_eq!(
        (&records[4][1]["type"], &records[4][1]["database"]),
        (&json!("DELETE"), &json!(database.name))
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
    drop(running);
    broker.restart();
    let _running = site.start();
    assert_eq!(topic.read(1)[0][0], json!({ "table": "item", "key": { "id": 1 } }));
}
