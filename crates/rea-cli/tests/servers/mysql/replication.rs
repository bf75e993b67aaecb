//! Replicas, commits that are logged before they show, and binlogs that do not go on.

use serde_json::json;

use super::instance::Instance;
use super::{NOTE_INDEX, NOTES, assert_follows, assert_no_warning, notes, numbers, plant_marker};
use crate::support::{Database, Server, Site, eventually, on_each};

/// The service has read a change and cannot yet build its document, so the index is as it was.
fn assert_holds_back(site: &Site, before: &serde_json::Value) {
    eventually(|| site.status()["backlog"] != 0);
    assert_eq!(site.rea(&["wait", "--timeout", "1"]).code, 1);
    assert_eq!(&site.dump("main"), before);
}

on_each!(shared a_commit_that_awaits_a_semi_synchronous_replica_is_not_read_early: mysql, mariadb);
fn a_commit_that_awaits_a_semi_synchronous_replica_is_not_read_early(like: &Server) {
    let server = Instance::start(like, "");
    let (database, site) = server.prepare(NOTES, NOTE_INDEX);
    let _running = site.start();
    // A table's first row makes the feed look at the schema, which would itself wait for the commit.
    let before = database.after(&site, "UPDATE note SET views = 1");
    server.either(
        "SET GLOBAL rpl_semi_sync_master_wait_point = AFTER_SYNC, GLOBAL rpl_semi_sync_master_timeout = 600000,
             GLOBAL rpl_semi_sync_master_enabled = ON",
        "INSTALL PLUGIN rpl_semi_sync_source SONAME 'semisync_source.so';
         SET GLOBAL rpl_semi_sync_source_timeout = 600000, GLOBAL rpl_semi_sync_source_enabled = ON",
    );
    let url = database.url.clone();
    let writer =
        std::thread::spawn(move || Database::open(&url).sql("UPDATE note SET body = 'new'"));
    assert_holds_back(&site, &before);
    assert_eq!(notes(&database), before);
    server.either(
        "SET GLOBAL rpl_semi_sync_master_enabled = OFF",
        "SET GLOBAL rpl_semi_sync_source_enabled = OFF",
    );
    writer.join().unwrap();
    site.wait();
    assert_eq!(site.dump("main"), json!({"1": {"body": "new"}, "2": {"body": "new"}}));
}

on_each!(shared a_replica_is_read_once_it_has_the_commit_and_can_take_over: mysql, mariadb);
fn a_replica_is_read_once_it_has_the_commit_and_can_take_over(like: &Server) {
    let [primary, replica] = [(); 2].map(|()| Instance::start(like, ""));
    replica.replicate_from(&primary);
    let ((database, site), copy) = (primary.prepare(NOTES, NOTE_INDEX), replica.database());
    let reading_from = |url: &str| {
        site.write(
            "rea.toml",
            database.config(&database.url, &format!("read_url = '{url}'\n{NOTE_INDEX}")),
        )
    };
    reading_from(&copy.url);
    let (running, before) = (site.start(), notes(&database));
    assert_eq!(site.dump("main"), before);

    copy.sql("STOP REPLICA SQL_THREAD");
    plant_marker(&copy, 2);
    // A full image would overwrite the marker.
    database.sql(
        "SET binlog_row_image = 'MINIMAL'; DELETE FROM note WHERE id = 1; UPDATE note SET id = 3",
    );
    assert_holds_back(&site, &before);
    assert_eq!(copy.after(&site, "START REPLICA"), json!({"3": {"body": "marker"}}));
    drop(running);

    // A balancer in front of the replicas may lead to the primary too.
    reading_from(&database.url);
    database.sql("INSERT INTO note VALUES (4, 'd', 0)");
    assert_eq!(site.synced()["4"]["body"], "d");

    eventually(|| notes(&copy)["4"].is_object());
    drop(primary);
    plant_marker(&copy, 4);
    site.write("rea.toml", copy.config(&copy.url, NOTE_INDEX));
    assert!(site.ok(&["run", "--once"]).err.contains("another server"));
    assert_eq!(site.dump("main"), notes(&copy));
}

on_all!(a_binlog_that_was_purged_or_reset_leads_to_a_comparison_with_the_tables);
fn a_binlog_that_was_purged_or_reset_leads_to_a_comparison_with_the_tables(like: &Server) {
    let mut server = Instance::start(like, "");
    let (database, site) = server.prepare(NOTES, NOTE_INDEX);
    let purge = || {
        database.sql("FLUSH BINARY LOGS");
        eventually(|| {
            let last = database.rows("SHOW BINARY LOGS").pop().unwrap().remove(0).unwrap();
            database.rows(&format!("PURGE BINARY LOGS TO '{last}'; SHOW BINARY LOGS")).len() == 1
        });
    };
    let assert_compares = |expected: bool| {
        let said = site.ok(&["run", "--once"]).err;
        assert_eq!(said.contains("does not go on"), expected, "{said}");
        assert_eq!(site.dump("main"), notes(&database));
    };
    assert_compares(false);
    // What was read may go, and so may what only other tables had a part in.
    database.sql("CREATE TABLE other (id INT)");
    assert_compares(false);
    purge();
    assert_compares(false);
    database.sql("DELETE FROM note WHERE id = 1");
    purge();
    assert_compares(true);

    let reset = if server.is_mariadb { "RESET MASTER" } else { "RESET BINARY LOGS AND GTIDS" };
    let later_writes = "INSERT INTO other VALUES (1);".repeat(20);
    database.sql(&format!("{reset}; INSERT INTO note VALUES (3, 'c', 0); {later_writes}"));
    assert_compares(true);
    // Now the files' names and the GTIDs are as before, and only the time tells.
    let second = || database.value("SELECT UNIX_TIMESTAMP()");
    let before = second();
    eventually(|| second() != before);
    database.sql(&format!("{reset}; INSERT INTO note VALUES (4, 'd', 0); {later_writes}"));
    assert_compares(true);

    let _running = site.start();
    if !server.is_mariadb {
        assert_follows(&database, &site, &format!("{reset}; DELETE FROM note WHERE id = 3"));
        plant_marker(&database, 4);
        assert_follows(
            &database,
            &site,
            "SET GLOBAL gtid_purged = '+3e11fa47-71ca-11e1-9e33-c80aa9429562:1'",
        );
    }
    database.disconnect();
    server.restart("--binlog-checksum=NONE");
    assert_follows(&database, &site, "UPDATE note SET body = 'after a restart'");
}

on_each!(shared compressed_events_and_several_domains_are_read: mariadb);
fn compressed_events_and_several_domains_are_read(like: &Server) {
    let server = Instance::start(like, "--log-bin-compress --log-bin-compress-min-len=10");
    let (database, site) = server.prepare(NOTES, NOTE_INDEX);
    let running = site.start();
    assert_follows(
        &database,
        &site,
        &format!("INSERT INTO note SELECT i + 2, REPEAT('x', 99), 0 FROM {}", numbers(300)),
    );
    assert_follows(
        &database,
        &site,
        "SET gtid_domain_id = 7; UPDATE note SET body = 'y' WHERE id > 99",
    );
    drop(running);
    database.sql("SET gtid_domain_id = 8; DELETE FROM note WHERE id > 200");
    let _running = site.start();
    assert_eq!(site.dump("main"), notes(&database));
    assert_follows(&database, &site, "TRUNCATE TABLE note");
    let kinds = format!("{:?}", database.rows("SHOW BINLOG EVENTS"));
    for kind in [
        "Write_rows_compressed",
        "Update_rows_compressed",
        "Delete_rows_compressed",
        "Query_compressed",
    ] {
        assert!(kinds.contains(kind), "{kind}");
    }
    assert_no_warning(&site);
}
