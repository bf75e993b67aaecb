//! Binlogs that are damaged on the server's disk, about to be purged, or hold very large events.

use std::os::unix::fs::FileExt;

use super::instance::Instance;
use super::{NOTE_INDEX, NOTES, assert_follows, assert_no_warning, notes, numbers};
use crate::support::{Running, Server, eventually, on_each};

on_each!(shared a_file_that_the_server_cannot_read_blocks_until_another_is_started: mysql, mariadb);
fn a_file_that_the_server_cannot_read_blocks_until_another_is_started(like: &Server) {
    let server = Instance::start(like, "--master-verify-checksum=ON");
    let (database, site) = server.prepare(NOTES, NOTE_INDEX);
    let running = site.start();
    assert_follows(&database, &site, "UPDATE note SET body = 'to be damaged'");
    let name = database.rows("SHOW BINARY LOGS").pop().unwrap().remove(0).unwrap();
    let file = server.path("db").join(name);
    let at = std::fs::read(&file).unwrap().windows(7).rposition(|part| part == b"damaged").unwrap();
    std::fs::File::options().write(true).open(file).unwrap().write_all_at(b"!", at as u64).unwrap();

    // For each new reader the server goes through the file from its beginning.
    let reader = database
        .value("SELECT id FROM information_schema.processlist WHERE command LIKE 'Binlog Dump%'");
    database.sql(&format!("KILL {reader}; DELETE FROM note WHERE id = 1"));
    eventually(|| site.status()["state"] == "blocked");
    for _ in 0..2 {
        site.refuses(&["wait", "--timeout", "30"], 1, &["cannot be read", "FLUSH BINARY LOGS"]);
        assert_eq!(site.status()["state"], "blocked");
    }
    assert_eq!(site.read("run.log").matches("any further").count(), 1);

    assert_follows(&database, &site, "FLUSH BINARY LOGS");
    assert_follows(&database, &site, "UPDATE note SET body = 'later'");
    drop(running);
    assert!(!site.ok(&["run", "--once"]).err.contains("compared"));
}

on_each!(shared a_position_that_is_near_to_being_purged_is_warned_of_once: mysql, mariadb);
fn a_position_that_is_near_to_being_purged_is_warned_of_once(like: &Server) {
    let server = Instance::start(like, "");
    let (database, site) = server.prepare(NOTES, NOTE_INDEX);
    site.synced();
    let warnings_after = |statements: &str| {
        // The server purges only when it starts a file.
        database.sql(&format!(
            "SET GLOBAL binlog_expire_logs_seconds = 0; {statements};
             SET GLOBAL binlog_expire_logs_seconds = 2; DO SLEEP(2)"
        ));
        let said = site.ok(&["run", "--once"]).err;
        assert_eq!(site.dump("main"), notes(&database));
        assert!(!said.contains("does not go on"), "{said}");
        said.matches("behind in the binlog").count()
    };
    // The newest file is never purged.
    assert_eq!(warnings_after("UPDATE note SET body = 'c'"), 0);
    let two_pages = format!("INSERT INTO note SELECT i + 2, 'd', 0 FROM {}", numbers(5_000));
    let in_two_files = format!(
        "{two_pages}; FLUSH BINARY LOGS; DELETE FROM note WHERE id > 2; UPDATE note SET body = 'e'; FLUSH BINARY LOGS"
    );
    assert_eq!(warnings_after(&in_two_files), 1);
    assert_eq!(warnings_after("DO 0"), 0);
}

#[cfg(target_os = "linux")]
fn peak_megabytes(running: &Running) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{}/status", running.0.id())).unwrap();
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    peak.trim_end_matches("kB").trim().parse::<u64>().unwrap() >> 10
}

#[cfg(target_os = "linux")]
on_each!(shared a_compressed_transaction_is_not_held_whole: mysql);
#[cfg(target_os = "linux")]
fn a_compressed_transaction_is_not_held_whole(like: &Server) {
    let server = Instance::start(like, "");
    // A virtual column is logged, and takes no room in the table.
    let bulk = "CREATE TABLE bulk (id INT PRIMARY KEY, body LONGTEXT AS (REPEAT('x', 100000)))";
    let (database, site) = server.prepare(&format!("{NOTES} {bulk}"), NOTE_INDEX);
    let running = site.start();
    assert_follows(&database, &site, "UPDATE note SET body = 'small'");
    let before = peak_megabytes(&running);
    let of_200_megabytes = format!(
        "SET binlog_transaction_compression = ON; BEGIN; DELETE FROM note WHERE id = 1;
         INSERT INTO bulk (id) SELECT i FROM {}; UPDATE note SET body = 'last'; COMMIT",
        numbers(2_000)
    );
    assert_follows(&database, &site, &of_200_megabytes);
    let file = database.rows("SHOW BINARY LOGS").pop().unwrap().remove(0).unwrap();
    let events = database.rows(&format!("SHOW BINLOG EVENTS IN '{file}'"));
    let mut sizes =
        events.iter().filter_map(|event| event[5].as_ref()?.split_once("decompressed_size="));
    let size = sizes.next().unwrap().1.trim_end_matches(" bytes").parse::<u64>().unwrap();
    assert!(size > 200_000_000, "{size}");
    let growth = peak_megabytes(&running) - before;
    assert!(growth < 50, "{growth} MB");
    assert_no_warning(&site);
}

on_each!(shared an_event_of_several_packets_is_read: mysql, mariadb);
fn an_event_of_several_packets_is_read(like: &Server) {
    let server = Instance::start(like, "--max-allowed-packet=64M");
    let schema = format!("{NOTES} ALTER TABLE note ADD attachment LONGBLOB");
    let (database, site) = server.prepare(&schema, NOTE_INDEX);
    let _running = site.start();
    assert_follows(&database, &site, "INSERT INTO note VALUES (3, 'c', 0, REPEAT('x', 34000000))");
    assert_follows(&database, &site, "DELETE FROM note WHERE id = 1");
    assert_no_warning(&site);
}
