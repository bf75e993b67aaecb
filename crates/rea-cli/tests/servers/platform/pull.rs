//! Indexes whose owner is asked for the documents.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::owner::ids_in;
use super::*;
use crate::engines::Reply;

const ESTATES: &str = "
    CREATE TABLE estate (id INTEGER PRIMARY KEY, name VARCHAR(20));
    CREATE TABLE listing (id INTEGER PRIMARY KEY, estate_id INTEGER, price INTEGER, views INTEGER);
    CREATE TABLE photo (id INTEGER PRIMARY KEY, listing_id INTEGER);
    INSERT INTO estate VALUES (1, 'North'), (2, 'South');
    INSERT INTO listing VALUES (1, 1, 10, 0), (2, 1, 20, 0), (3, 2, 30, 0);
    INSERT INTO photo VALUES (1, 1)";

const WATCH: &str = "
    [[index.main.watch]]
    table = 'listing'
    columns = ['price']
    [[index.main.watch]]
    table = 'photo'
    key = 'listing_id'
    [[index.main.watch]]
    table = 'estate'
    keys_query = 'SELECT id FROM listing WHERE estate_id = :id'
";

/// An index that watches nothing.
fn unwatched(owner: &Owner, settings: &str) -> Rig {
    Rig::new(None, "", &format!("[index.main]\n{}", owner.pull(settings)))
}

fn touch(rig: &Rig, ids: impl IntoIterator<Item = u32>) {
    let (code, answer) = rig.post("keys", &json!({ "ids": Vec::from_iter(ids) }).to_string());
    assert_eq!(code, 200, "{answer}");
}

fn follows_its_rules(source: Option<&Server>) {
    let owner = Owner::of(1..=3);
    let rig = Rig::from(source, None, ESTATES, &format!("[index.main]\n{}{WATCH}", owner.pull("")));
    assert!(rig.ok(&["check"]).out.contains(r#"{"n":0}"#));
    let _running = rig.start();
    assert_eq!((rig.documents(), owner.asked()), (owner.documents(), "1 2 3".into()));
    let asks = |statements: &str| {
        assert_eq!(rig.after(statements), owner.documents(), "{statements}");
        owner.asked()
    };
    owner.set([2], 1);
    rig.after("UPDATE listing SET price = 21 WHERE id = 2");
    let call = owner.state().calls[0].clone();
    assert_eq!((&call["index"], call["position"].is_string()), (&json!("main"), source.is_some()));
    assert_eq!(owner.asked(), "2");
    assert_eq!(asks("UPDATE listing SET views = 1"), "");
    assert_eq!(asks("UPDATE photo SET listing_id = 3"), "1 3");
    owner.set([1, 2], 2);
    assert_eq!(asks("UPDATE estate SET name = 'Far' WHERE id = 1"), "1 2");
    owner.state().documents.remove("3");
    assert_eq!(asks("DELETE FROM listing WHERE id = 3"), "3");

    // More than one page of a `keys_query`.
    owner.set(4..=5_000, 3);
    asks(&format!("INSERT INTO listing SELECT i, 2, 0, 0 FROM {} WHERE i > 3", numbers(5_000)));
    owner.set(4..=5_000, 4);
    asks("UPDATE estate SET name = 'Deep' WHERE id = 2");
}

#[test]
fn watch_rules_turn_sqlite_changes_into_ids() {
    follows_its_rules(None);
}

on_each_database!(shared watch_rules_turn_changes_into_ids);
fn watch_rules_turn_changes_into_ids(source: &Server) {
    follows_its_rules(Some(source));
}

on_each!(shared a_bad_rule_is_refused_with_its_line: postgres, mysql);
fn a_bad_rule_is_refused_with_its_line(source: &Server) {
    let owner = Owner::of([]);
    for source in [None, Some(source)] {
        let rig = Rig::from(source, None, ESTATES, PUSHED);
        for (rule, cause) in [
            ("columns = ['prise']", "did you mean `price`"),
            ("keys_query = 'SELECT id FROM listing WHERE id = :nope'", "nope"),
            ("keys_query = 'SELECT id FROM nowhere WHERE id = :id'", "nowhere"),
            ("keys_query = 'SELECT id, price FROM listing WHERE id = :id'", "2 columns"),
            ("keys_query = 'DELETE FROM listing WHERE id = :id'", "keys_query"),
        ] {
            let watch = format!("[[index.main.watch]]\ntable = 'listing'\n{rule}");
            rig.define(&format!("[index.main]\n{}{watch}", owner.pull("")));
            let line = format!("rea.toml:{}:", rig.read("rea.toml").lines().count());
            rig.refuses(&["setup", "--yes"], 2, &[&line, cause]);
        }
    }
}

in_every_sink!(the_listing_gives_loads_rebuilds_and_verification);
fn the_listing_gives_loads_rebuilds_and_verification(sink: Option<&Server>) {
    let owner = Owner::of(1..=400);
    let rig = Rig::new(sink, "", &format!("[index.main]\n{}", owner.pull("")));
    let _running = rig.start();
    assert_eq!(rig.documents(), owner.documents());
    owner.set([7, 401], 1);
    owner.state().documents.remove("9");
    rig.says("verify", 3, &[r#"1 missing: "401""#, r#"1 stale: "7""#, r#"1 orphaned: "9""#]);
    rig.says("verify --repair", 0, &["repaired"]);
    assert_eq!(rig.documents(), owner.documents());
    owner.set(1..=400, 2);
    rig.says("rebuild", 0, &["generation 2"]);
    assert_eq!(rig.documents(), owner.documents());
}

#[test]
fn no_failure_deletes_and_each_is_retried_until_it_passes() {
    let owner = Owner::of(1..=20);
    let rig = unwatched(&owner, ", timeout = '200ms'");
    let _running = rig.start();
    let faults: [fn() -> Reply; 8] = [
        || Reply::Answer(500, String::new()),
        || Reply::Answer(404, String::new()),
        || Reply::Answer(401, String::new()),
        || Reply::Answer(200, "<html>".into()),
        || Reply::Answer(200, r#"{"docs": {}}"#.into()),
        || Reply::Answer(200, r#"{"docs": null}"#.into()),
        || Reply::Cut,
        || Reply::Silence,
    ];
    for (n, fault) in (1..).zip(faults) {
        let before = owner.documents();
        owner.misbehave(move |_, _| Some(fault()));
        owner.set(1..=20, n);
        touch(&rig, 1..=20);
        eventually(|| rig.status()["state"] == "retrying" || rig.status()["parked"] != 0);
        assert_eq!(rig.documents(), before, "fault {n}");
        owner.heal();
        eventually(|| rig.documents() == owner.documents() && rig.status()["parked"] == 0);
        rig.wait();
    }
}

#[test]
fn an_id_that_always_fails_or_hangs_holds_up_no_other() {
    let owner = Owner::of(1..=300);
    owner.misbehave(|_, ids| match () {
        () if ids.iter().any(|id| id == "13") => Some(Reply::Answer(500, String::new())),
        () if ids.iter().any(|id| id == "14") => Some(Reply::Answer(403, String::new())),
        () if ids.iter().any(|id| id == "250") => Some(Reply::Silence),
        () => None,
    });
    let rig = unwatched(&owner, ", timeout = '2s'");
    let _running = rig.spawn(&[]);
    rig.says("wait", 3, &[r#""13" is parked"#, "answered 500", r#""250" is parked"#, "in time"]);
    assert_eq!(rig.size(), 297);

    owner.set(1..=300, 1);
    touch(&rig, 1..=300);
    rig.says("wait", 3, &[]);
    assert_eq!(rig.search("main", "n:1").0, 297);
    owner.heal();
    eventually(|| rig.documents() == owner.documents());
    rig.wait();
}

#[test]
fn whole_batches_that_fail_hold_up_no_other() {
    let owner = Owner::of(1..=1_000);
    let is_bad = |id: &String| id.starts_with(['1', '2', '3', '4']);
    owner
        .misbehave(move |_, ids| ids.iter().any(is_bad).then(|| Reply::Answer(500, String::new())));
    let rig = unwatched(&owner, "");
    let _running = rig.spawn(&[]);
    let good = owner.state().documents.keys().filter(|id| !is_bad(id)).count();
    eventually(|| rig.status()["documents"] == good && rig.status()["parked"] == 1_000 - good);
}

#[test]
fn an_owner_that_fails_for_every_id_has_an_outage() {
    let owner = Owner::of(1..=300);
    let rig = unwatched(&owner, "");
    let _running = rig.start();
    owner.misbehave(|_, _| Some(Reply::Answer(503, String::new())));
    touch(&rig, [7]);
    eventually(|| rig.status()["state"] == "retrying");
    assert_eq!(rig.status()["parked"], 0);
    assert_eq!(rig.request("GET /healthz").send().unwrap().status(), 503);
}

#[test]
fn an_index_is_filled_once_it_is_given_a_listing() {
    let owner = Owner::of(1..=100);
    let rig = Rig::new(None, "", &format!("[index.main]\npull = {{ url = '{}' }}", owner.url()));
    let _running = rig.start();
    touch(&rig, [1]);
    assert_eq!(rig.settled(), json!({ "1": { "n": 0 } }));
    rig.define(&format!("[index.main]\n{}", owner.pull("")));
    assert_eq!(rig.settled(), owner.documents());
}

fn goes_on_past_a_row(source: Option<&Server>, number_in_name: &str) {
    let owner = Owner::of(1..=3);
    let query = format!("SELECT id FROM listing WHERE estate_id = {number_in_name}");
    let watch = format!("[[index.main.watch]]\ntable = 'estate'\nkeys_query = \"{query}\"");
    let schema = format!("{ESTATES}; UPDATE estate SET name = id");
    let rig = Rig::from(source, None, &schema, &format!("[index.main]\n{}{watch}", owner.pull("")));
    let _running = rig.start();
    owner.set(1..=3, 1);
    assert_eq!(rig.after("UPDATE estate SET name = 'oops' WHERE id = 1"), owner.documents());
    let line =
        format!("rea.toml:{}: this `keys_query` fails", rig.read("rea.toml").lines().count());
    assert!(rig.log().contains(&line), "{}", rig.log());
    owner.set([3], 2);
    assert_eq!(rig.after("INSERT INTO estate VALUES (3, '2')"), owner.documents());
}

on_each!(shared a_keys_query_that_fails_on_a_row_holds_up_no_other: postgres, mysql);
fn a_keys_query_that_fails_on_a_row_holds_up_no_other(source: &Server) {
    goes_on_past_a_row(None, "json_extract(:name, '$')");
    let is_mysql = source.name == "mysql";
    goes_on_past_a_row(
        Some(source),
        if is_mysql { "json_extract(:name, '$')" } else { "CAST(:name AS INTEGER)" },
    );
}

#[test]
fn calls_keep_to_their_batch_concurrency_and_rate() {
    const RATE: usize = 40;
    let owner = Owner::of(1..=600);
    let (open, most) = (AtomicUsize::new(0), Arc::new(AtomicUsize::new(0)));
    let seen = most.clone();
    owner.misbehave(move |_, _| {
        seen.fetch_max(open.fetch_add(1, SeqCst) + 1, SeqCst);
        std::thread::sleep(Duration::from_millis(30));
        open.fetch_sub(1, SeqCst);
        None
    });
    unwatched(&owner, ", batch = 25, concurrency = 3").ok(&["run", "--once"]);
    let sizes = owner.state().calls.iter().map(|call| ids_in(call).len()).max();
    assert_eq!((sizes, most.load(SeqCst)), (Some(25), 3));

    owner.heal();
    let (rig, began) = (unwatched(&owner, &format!(", batch = 10, rate = {RATE}")), Instant::now());
    assert_eq!(rig.synced(), owner.documents());
    assert!(began.elapsed().as_secs_f64() > (600 / 10) as f64 / RATE as f64);
}

#[test]
fn an_owner_is_left_alone_for_as_long_as_it_asks() {
    let owner = Owner::of([1]);
    let rig = unwatched(&owner, "");
    let _running = rig.start();
    let times = Arc::new(Mutex::new(Vec::new()));
    let noted = times.clone();
    owner.misbehave(move |_, _| {
        let mut times = noted.lock().unwrap();
        times.push(Instant::now());
        (times.len() == 1).then_some(Reply::Later(2))
    });
    owner.set([1], 1);
    touch(&rig, [1]);
    assert_eq!(rig.settled(), owner.documents());
    let times = times.lock().unwrap();
    assert!(times[1] - times[0] >= Duration::from_secs(2), "{times:?}");
}

#[test]
fn headers_reach_the_owner_alone_and_are_never_shown() {
    const SECRET: &str = "Bearer open-sesame";
    let (owner, elsewhere) = (Owner::of([1]), Owner::of([1]));
    owner.misbehave(|request, _| {
        let is_known = request.headers.get("authorization").is_some_and(|it| it == SECRET);
        (!is_known).then(|| Reply::Answer(401, format!("{:?}", request.headers)))
    });
    let wrong = unwatched(&owner, ", headers = { Authorization = 'Bearer sesame-seed' }");
    let ran = wrong.rea(&["check"]);
    assert!(
        ran.code == 1 && ran.err.contains("check `headers`") && !ran.err.contains("sesame"),
        "{ran:?}"
    );

    let rig = unwatched(&owner, &format!(", headers = {{ Authorization = '{SECRET}' }}"));
    let _running = rig.start();
    assert_eq!(rig.documents(), owner.documents());
    let url = format!("{}/docs", elsewhere.url());
    owner.misbehave(move |_, _| Some(Reply::Redirect(url.clone())));
    touch(&rig, [1]);
    eventually(|| rig.log().contains("follows no redirect"));
    assert_eq!(elsewhere.asked(), "");
    assert!(!(rig.log() + &rig.rea(&["status"]).out).contains("sesame"));
}

#[test]
fn pulled_and_pushed_writes_of_an_id_share_one_order() {
    let owner = Owner::of([1]);
    let rig = unwatched(&owner, "");
    let _running = rig.start();
    owner.asked();
    let gate = Arc::new(Mutex::new(()));
    let closed = gate.lock().unwrap();
    let passed = gate.clone();
    owner.misbehave(move |_, _| passed.lock().ok().and(None));
    touch(&rig, [1]);
    eventually(|| owner.asked() == "1");
    rig.push(&records([1], 5));
    drop(closed);
    assert_eq!(rig.settled(), json!({ "1": { "n": 5 } }), "a slow answer overwrote a later push");

    owner.set([1], 7);
    rig.says("pause", 0, &[]);
    rig.push(&records([1], 6));
    touch(&rig, [1]);
    rig.says("resume", 0, &[]);
    assert_eq!(rig.settled(), json!({ "1": { "n": 7 } }));
}
