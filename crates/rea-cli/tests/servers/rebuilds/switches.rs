//! The switch: its checks, its crashes, and the way back.

use std::sync::mpsc;

use serde_json::{Value, json};

use super::{TITLES, title};
use crate::engines::Reply;
use crate::support::*;

in_every_sink!(the_old_generation_stays_current_for_a_rollback);
fn the_old_generation_stays_current_for_a_rollback(sink: Option<&Server>) {
    let rig = Rig::new(sink, MUSIC, TITLES);
    rig.ok(&["run", "--once"]);
    rig.tamper(&[("1", title("Damaged"))]);
    let running = rig.start();
    rig.says("rollback", 1, &["no earlier generation"]);
    rig.says("rebuild", 0, &["now use generation 2, with 2 documents", "kept for 60 min"]);
    assert_eq!(rig.documents()["1"]["title"], "First");

    rig.sql("UPDATE album SET title = 'Later' WHERE id = 2");
    drop(running);
    rig.sql("INSERT INTO album VALUES (3, 'Third', 1)");
    let _running = rig.spawn(&[]);
    rig.says("rollback", 0, &["now use generation 1"]);
    assert_eq!(
        rig.documents(),
        json!({ "1": title("Damaged"), "2": title("Later"), "3": title("Third") })
    );
    rig.says("rollback", 0, &["now use generation 2"]);
    assert_eq!((&rig.documents()["1"]["title"], rig.copies()), (&json!("First"), 2));
}

in_every_sink!(the_old_generation_is_deleted_after_its_grace_period);
fn the_old_generation_is_deleted_after_its_grace_period(sink: Option<&Server>) {
    let rig = Rig::new(sink, MUSIC, &format!("{TITLES}grace_period = '1s'"));
    let _running = rig.start();
    rig.says("rebuild", 0, &["generation 2"]);
    eventually(|| rig.copies() == 1);
    rig.says("rollback", 1, &["no earlier generation", "grace_period"]);
    assert_eq!(rig.after("DELETE FROM album WHERE id = 1"), json!({ "2": title("Second") }));
}

on_each!(shared a_search_that_began_before_the_switch_ends_well: opensearch, opensearch2);
fn a_search_that_began_before_the_switch_ends_well(server: &Server) {
    let rig = Rig::new(Some(server), MUSIC, &format!("{TITLES}grace_period = '1h'"));
    let _running = rig.start();
    let scroll = rig.engine().get(&format!("{}/_search?scroll=1m&size=1", rig.index()));
    // The second cuts the first's grace period short.
    (0..2).for_each(|_| rig.says("rebuild", 0, &[]));
    let rest =
        rig.engine().call("POST", "_search/scroll", json!({ "scroll_id": scroll["_scroll_id"] }));
    assert_eq!(rest["hits"]["hits"][0]["_index"], format!("{}_rea1", rig.index()), "{rest}");
}

in_every_sink!(a_much_smaller_generation_needs_force);
fn a_much_smaller_generation_needs_force(sink: Option<&Server>) {
    let rig = Rig::new(sink, &format!("{MUSIC} {}", more_albums(98)), TITLES);
    rig.ok(&["run", "--once"]);
    rig.define(&format!("{TITLES}where = 'id <= 50'"));
    let _running = rig.spawn(&[]);
    let reason = ["it has 50 documents, and the one that readers use has 100", "--force"];
    rig.says("wait", 3, &reason);
    rig.says("rebuild", 3, &reason);
    assert_eq!((&rig.status()["rebuild"]["state"], rig.size()), (&json!("held"), 100));
    rig.says("rebuild --force", 0, &["generation 2, with 50 documents"]);
}

in_every_sink!(rows_that_were_deleted_meanwhile_are_no_reason_for_suspicion);
fn rows_that_were_deleted_meanwhile_are_no_reason_for_suspicion(sink: Option<&Server>) {
    let rig = Rig::new(sink, &format!("{MUSIC} {}", more_albums(98)), TITLES);
    let _running = rig.start();
    rig.says("rebuild --rate 1 --detach", 0, &["`rea status`"]);
    rig.sql("DELETE FROM album WHERE id > 10");
    rig.says("rebuild --rate 0", 0, &["generation 2, with 10 documents"]);
}

in_every_sink!(parked_documents_hold_the_switch_until_they_are_mended);
fn parked_documents_hold_the_switch_until_they_are_mended(sink: Option<&Server>) {
    let rig =
        Rig::new(sink, &format!("{MUSIC} UPDATE album SET title = '[1]' WHERE id = 1"), TITLES);
    rig.ok(&["run", "--once"]);
    rig.define(&format!("{TITLES}computed = {{ length = 'json_array_length(title)' }}"));
    let _running = rig.spawn(&[]);
    rig.says("rebuild", 3, &["1 parked documents, such as \"2\"", "malformed JSON", "--force"]);
    assert!(rig.rea(&["dead", "list"]).out.contains("in generation 2"));
    assert_eq!(rig.documents()["1"], json!({ "title": "[1]" }));

    rig.sql("UPDATE album SET title = '[]' WHERE id = 2");
    eventually(|| rig.status()["generation"] == 2);
    assert_eq!(rig.documents()["2"], json!({ "title": "[]", "length": 0 }));

    rig.sql("UPDATE album SET title = 'Second' WHERE id = 2");
    rig.says("rebuild", 3, &["parked"]);
    rig.says("rebuild --force", 3, &["now use generation 3", "1 documents are parked"]);
}

in_every_sink!(a_rebuild_can_be_throttled_watched_and_cancelled);
fn a_rebuild_can_be_throttled_watched_and_cancelled(sink: Option<&Server>) {
    let rig = Rig::new(sink, &format!("{MUSIC} {}", more_albums(4_998)), TITLES);
    let running = rig.start();
    rig.says("rebuild --cancel", 1, &["is not being rebuilt"]);
    let began = std::time::Instant::now();
    rig.says("rebuild --rate 20 --detach", 0, &[]);
    eventually(|| rig.status()["rebuild"]["done"].as_u64() >= Some(10));
    let rebuild = rig.status()["rebuild"].take();
    let [done, left, seconds] =
        ["done", "left", "seconds_left"].map(|key| rebuild[key].as_f64().unwrap());
    assert!(done <= 2.0 + 20.0 * began.elapsed().as_secs_f64(), "{rebuild}");
    assert!(done + left == 5_000.0 && seconds > 100.0, "{rebuild}");
    let status = rig.ok(&["status"]).out;
    assert!(
        status.contains("generation 2 (at most 20 a second)") && status.contains(" left"),
        "{status}"
    );

    drop(running);
    let _running = rig.start();
    assert_eq!(rig.status()["rebuild"]["rate_limit"], 20);
    rig.says("rebuild --cancel", 0, &["stay on generation 1"]);
    assert_eq!((rig.copies(), &rig.status()["rebuild"]), (1, &Value::Null));
    assert_eq!(rig.after("UPDATE album SET title = 'New' WHERE id = 1")["1"]["title"], "New");
}

on_each!(shared a_crash_on_either_side_of_the_switch_is_resumed: opensearch, meilisearch);
fn a_crash_on_either_side_of_the_switch_is_resumed(server: &Server) {
    let (rig, gateway) = Rig::behind_a_gateway(server, MUSIC, TITLES);
    for (generation, reaches_the_engine) in [(2, false), (3, true)] {
        let (running, (reached, is_reached)) = (rig.start(), mpsc::channel());
        let readers = format!("\"alias\":\"{}\"", rig.index());
        gateway.set(move |request| {
            if request.path != "/swap-indexes" && !request.body.contains(&readers) {
                return request.forward();
            }
            reaches_the_engine.then(|| request.forward());
            reached.send(()).unwrap();
            Reply::Silence
        });
        rig.says("rebuild --detach", 0, &[]);
        is_reached.recv_timeout(PATIENCE).unwrap();
        drop(running);
        gateway.heal();
        rig.sql(&format!("UPDATE album SET title = '{generation}'"));

        let _running = rig.start();
        let status = rig.status();
        assert_eq!(
            [&status["generation"], &status["other"]["generation"]],
            [generation, generation - 1]
        );
        assert_eq!(rig.documents()["1"]["title"], generation.to_string());
        rig.says("verify", 0, &[]);
    }
    assert!(!rig.log().contains("comparing"), "{}", rig.log());
}

on_each!(shared an_index_of_another_tool_is_adopted_and_kept: opensearch, opensearch2, meilisearch);
fn an_index_of_another_tool_is_adopted_and_kept(server: &Server) {
    let rig = Rig::new(Some(server), MUSIC, TITLES);
    let (engine, index, theirs) = (rig.engine(), rig.index(), json!({ "id": 1, "by": "another" }));
    let listing = if engine.is_meilisearch { "documents" } else { "_search" };
    match engine.is_meilisearch {
        true => engine.call("POST", &format!("indexes/{index}/documents"), json!([theirs])),
        false => engine.call("PUT", &format!("{index}/_doc/1?refresh=true"), theirs),
    };
    let running = rig.spawn(&[]);
    rig.says("rebuild", 1, &["was not created by rea", "--adopt"]);
    rig.says("rebuild --adopt", 0, &["with 2 documents"]);
    assert_eq!(rig.after("DELETE FROM album WHERE id = 1"), json!({ "2": title("Second") }));
    drop(running);

    rig.ok(&["run", "--once"]);
    let is_theirs =
        |path: &&String| engine.get(&format!("{path}/{listing}")).to_string().contains("another");
    assert_eq!((engine.paths().iter().filter(is_theirs).count(), rig.copies()), (1, 2));
}

#[test]
fn the_commands_run_the_service_themselves_if_need_be() {
    let rig = Rig::new(None, MUSIC, TITLES);
    rig.says("rebuild", 0, &["this command runs it", "generation 2, with 2 documents"]);
    assert_eq!(rig.size(), 2);
    rig.refuses(&["rebuild", "mian"], 2, &["`main`"]);
}

on_each!(shared users_own_aliases_move_with_the_name: opensearch, opensearch2);
fn users_own_aliases_move_with_the_name(server: &Server) {
    let rig = Rig::new(Some(server), MUSIC, TITLES);
    let (engine, index, alias) = (rig.engine(), rig.index(), format!("{}_firsts", rig.index()));
    let firsts = json!({ "filter": { "match": { "title": "first" } } });
    engine.call("PUT", index, json!({ "aliases": { &alias: firsts } }));
    let _running = rig.spawn(&[]);
    for (line, generation) in [("rebuild --adopt", 2), ("rebuild", 3), ("rollback", 2)] {
        rig.says(line, 0, &[]);
        let found = engine.get(&format!("{alias}/_search"))["hits"].take();
        assert_eq!(found["total"]["value"], 1);
        assert_eq!(found["hits"][0]["_index"], format!("{index}_rea{generation}"));
    }
}

on_each!(shared an_adoption_that_fails_leaves_the_index_as_it_was: opensearch);
fn an_adoption_that_fails_leaves_the_index_as_it_was(server: &Server) {
    let (rig, gateway) = Rig::behind_a_gateway(server, MUSIC, TITLES);
    rig.tamper(&[("1", title("Theirs"))]);
    gateway.set(|request| match request.path.contains("/_clone/") {
        true => Reply::Answer(400, json!({ "error": { "reason": "too many shards" } }).to_string()),
        false => request.forward(),
    });
    let _running = rig.spawn(&[]);
    rig.says("rebuild --adopt", 1, &["too many shards"]);
    rig.says("rebuild --cancel", 0, &[]);
    rig.tamper(&[("2", title("Theirs"))]);
}

#[test]
fn a_row_that_keeps_fanning_out_does_not_keep_the_switch_off() {
    let rig = Rig::new(None, &format!("{MUSIC} {}", more_albums(6_000)), ALBUMS);
    let _running = rig.start();
    rig.says("rebuild --detach", 0, &[]);
    eventually(|| {
        rig.sql("UPDATE artist SET name = random() WHERE id = 1");
        let status = rig.status();
        assert!(status["backlog"].as_u64() < Some(15_000), "{status}");
        status["generation"] == 2
    });
}
