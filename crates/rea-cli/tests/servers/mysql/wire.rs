//! A stream that is cut, stalls, or carries what it should not.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use super::tampering::{END_OFFSET, TYPE, Tamperer, Verdict};
use super::{NOTE_INDEX, NOTES, assert_follows, assert_no_warning, numbers, plant_marker, prepare};
use crate::support::{Database, Running, Server, Site, eventually, on_each};

const XID: u8 = 16;
const HEARTBEAT: u8 = 27;
const GTIDS: [u8; 2] = [33, 162];
const PAYLOAD: u8 = 40;

fn start(server: &Server, index: &str) -> (Running, Tamperer, Site, Database) {
    let ((database, site), tamperer) = (prepare(server, NOTES, index), Tamperer::to(server));
    site.write("rea.toml", database.config(&tamperer.url(&database.url), index));
    (site.start(), tamperer, site, database)
}

/// Whether it holds rows, with this text in them. Other tests' events pass by too.
fn has_rows_with(event: &[u8], text: &str) -> bool {
    matches!(event[TYPE], 23..=25 | 30..=32)
        && event.windows(text.len()).any(|part| part == text.as_bytes())
}

on_all!(a_large_transaction_is_read_whole_after_a_cut_and_a_kill_within_it);
fn a_large_transaction_is_read_whole_after_a_cut_and_a_kill_within_it(server: &Server) {
    // Few of its rows make documents, so that the time goes into the feed.
    let (running, tamperer, site, database) =
        start(server, &format!("{NOTE_INDEX}where = 'id % 1000 = 0'"));
    let (name, mut attempts) = (database.name.clone(), 0);
    tamperer.judge(move |event| {
        let is_halfway = has_rows_with(event, &format!("{name} 20900"));
        attempts += usize::from(is_halfway);
        match attempts {
            1 if is_halfway => Verdict::Cut,
            2 if is_halfway => Verdict::Stall,
            _ => Verdict::Pass,
        }
    });
    let name = &database.name;
    database.sql(&format!(
        "INSERT INTO note SELECT i + 2, CONCAT('{name} ', i), 0 FROM {} ORDER BY i",
        numbers(40_000)
    ));
    // The first rows are worked on before the commit has been read.
    eventually(|| site.read("run.log").contains("failed") && site.status()["documents"] == 20);
    drop(running);
    tamperer.judge(|_| Verdict::Pass);
    assert_eq!(site.synced().as_object().unwrap().len(), 40);
}

/// The event that `spoil` alters is never sound. The feed says why it cannot read it, and goes on.
fn assert_gets_past(
    server: &Server,
    settings: &str,
    why: &str,
    mut spoil: impl FnMut(&mut [u8], &str) -> Verdict + Send + 'static,
) -> String {
    let (running, tamperer, site, database) = start(server, NOTE_INDEX);
    let name = database.name.clone();
    tamperer.judge(move |event| spoil(event, &name));
    let spoilt = format!(
        "{settings} BEGIN; INSERT INTO note VALUES (3, REPEAT('{}', 50), 0); DELETE FROM note WHERE id = 1; COMMIT",
        database.name
    );
    assert_follows(&database, &site, &spoilt);
    assert_follows(&database, &site, "UPDATE note SET body = 'later' WHERE id = 2");
    let log = site.read("run.log");
    assert_eq!(log.matches(why).count(), 1, "{log}");
    // Its position is past the event for good.
    assert_eq!(running.terminate(), Some(0));
    assert!(!site.ok(&["run", "--once"]).err.contains(why));
    log
}

on_all!(a_wrong_checksum_leads_to_a_comparison_with_the_tables);
fn a_wrong_checksum_leads_to_a_comparison_with_the_tables(server: &Server) {
    assert_gets_past(server, "", "its checksum is wrong", |event, name| {
        event[event.len() - 1] ^= u8::from(has_rows_with(event, name));
        Verdict::PassDamaged
    });
}

on_each!(shared an_unknown_event_counts_as_a_change_to_every_table: mysql, mariadb);
fn an_unknown_event_counts_as_a_change_to_every_table(server: &Server) {
    let log = assert_gets_past(server, "", "does not know that type", |event, name| {
        if has_rows_with(event, name) {
            event[TYPE] = 99;
        }
        Verdict::Pass
    });
    assert!(!log.contains("any further"), "{log}");
}

on_each!(shared an_unknown_event_that_ends_a_transaction_holds_up_no_wait: mysql, mariadb);
fn an_unknown_event_that_ends_a_transaction_holds_up_no_wait(server: &Server) {
    let mut is_open = false;
    assert_gets_past(server, "", "does not know that type", move |event, name| {
        is_open |= has_rows_with(event, name);
        if event[TYPE] == XID && std::mem::take(&mut is_open) {
            event[TYPE] = 99;
        }
        Verdict::Pass
    });
}

// Alone, as a GTID does not say whose it is.
on_each!(alone an_unknown_way_to_begin_a_transaction_leads_to_a_comparison: mysql, mariadb);
fn an_unknown_way_to_begin_a_transaction_leads_to_a_comparison(server: &Server) {
    let mut is_first = true;
    let log = assert_gets_past(server, "", "does not know that type", move |event, _| {
        if GTIDS.contains(&event[TYPE]) && std::mem::take(&mut is_first) {
            event[TYPE] = 99;
        }
        Verdict::Pass
    });
    assert!(log.contains("compared with their tables"), "{log}");
}

on_each!(shared a_transaction_that_cannot_be_decompressed_counts_as_a_change_to_every_table: mysql);
fn a_transaction_that_cannot_be_decompressed_counts_as_a_change_to_every_table(server: &Server) {
    const ZSTD_MARK: [u8; 4] = [0x28, 0xb5, 0x2f, 0xfd];
    let compress = "SET binlog_transaction_compression = ON;";
    assert_gets_past(server, compress, "cannot be decompressed", |event, _| {
        if let (PAYLOAD, Some(at)) =
            (event[TYPE], event.windows(4).position(|part| part == ZSTD_MARK))
        {
            event[at] = 0;
        }
        Verdict::Pass
    });
}

// MariaDB writes them so from 11.4 on.
on_each!(shared rows_need_no_offsets: mariadb);
fn rows_need_no_offsets(server: &Server) {
    let (running, tamperer, site, database) = start(server, NOTE_INDEX);
    tamperer.judge(|event| {
        if matches!(event[TYPE], 16 | 19 | 23..=25) {
            event[END_OFFSET].fill(0);
        }
        Verdict::Pass
    });
    assert_follows(&database, &site, "UPDATE note SET body = 'new'");
    drop(running);
    plant_marker(&database, 1);
    database.sql("DELETE FROM note WHERE id = 2");
    assert_eq!(site.synced(), serde_json::json!({"1": {"body": "new"}}));
}

on_each!(alone an_idle_server_sends_heartbeats: mysql, mysql9, mariadb);
fn an_idle_server_sends_heartbeats(server: &Server) {
    let (_running, tamperer, site, database) = start(server, NOTE_INDEX);
    let beats = Arc::new(AtomicUsize::new(0));
    let counted = beats.clone();
    tamperer.judge(move |event| {
        counted.fetch_add(usize::from(event[TYPE] == HEARTBEAT), SeqCst);
        Verdict::Pass
    });
    eventually(|| beats.load(SeqCst) > 0);
    assert_follows(&database, &site, "DELETE FROM note WHERE id = 2");
    assert_no_warning(&site);
}

on_each!(shared a_stream_that_stalls_is_given_up: mariadb);
fn a_stream_that_stalls_is_given_up(server: &Server) {
    let (_running, tamperer, site, database) = start(server, NOTE_INDEX);
    let (name, mut has_stalled) = (database.name.clone(), false);
    tamperer.judge(move |event| {
        match has_rows_with(event, &name) && !std::mem::replace(&mut has_stalled, true) {
            true => Verdict::Stall,
            false => Verdict::Pass,
        }
    });
    assert_follows(&database, &site, &format!("UPDATE note SET body = '{}'", database.name));
    assert!(site.read("run.log").contains("no answer in"));
}

on_all!(reading_sessions_that_the_server_has_ended_are_replaced_unnoticed);
fn reading_sessions_that_the_server_has_ended_are_replaced_unnoticed(server: &Server) {
    let ((database, site), proxy) =
        (prepare(server, NOTES, NOTE_INDEX), crate::support::Proxy::to(server));
    let reading = format!("read_url = '{}'\n{NOTE_INDEX}", proxy.url(&database.url));
    site.write("rea.toml", database.config(&database.url, &reading));
    let _running = site.start();
    proxy.cut();
    assert_follows(&database, &site, "UPDATE note SET body = 'new'");
    assert_no_warning(&site);
}
