//! Indexes whose clients send the documents.

use std::collections::BTreeMap;
use std::io::Read;
use std::net::TcpStream;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use super::*;

in_every_sink!(records_apply_in_the_order_of_acceptance);
fn records_apply_in_the_order_of_acceptance(sink: Option<&Server>) {
    let rig = Rig::new(sink, "", PUSHED);
    let _running = rig.start();
    let first = json!([
        { "id": "a/b é", "data": { "title": "Red tea", "price": 3, "day": "2020-01-01" }, "version": "v9.0" },
        { "id": 2, "data": { "title": "Old", "extra": true }, "timestamp": 99, "traceId": u64::MAX },
        { "id": 3, "data": { "title": "Gone" } },
    ]);
    assert_eq!(rig.post("docs", &format!("{first:#}")), (200, json!({ "accepted": 3 })));
    rig.push(
        r#"{"id": "2", "data": {"title": "Green tea", "price": 2.5, "day": "soon"}, "timestamp": 1, "version": "v1.0"}
           {"id": 3, "action": "DELETE"}
           {"id": 4, "action": "delete"}
           {"id": 4, "data": {"title": "Back"}, "action": "UPDATE"}"#,
    );
    let expected = json!({
        "a/b é": first[0]["data"],
        "2": { "title": "Green tea", "price": 2.5, "day": "soon" },
        "4": { "title": "Back" },
    });
    assert_eq!(rig.settled(), expected);
    assert_eq!(rig.search(rig.index(), "tea").0, 2);
}

#[test]
fn a_service_needs_no_database_and_takes_files_as_they_are_saved() {
    let site = Site::empty();
    site.write("rea.toml", format!("listen = '127.0.0.1:0'\n{PUSHED}[index.copy]\npush = true"));
    site.ok(&["check"]);
    let _running = site.start();
    let exact = r#"{"big":123456789012345678901234567890,"price":1.10}"#;
    site.write("saved.json", format!("\u{feff}\r\n{{\"id\": 1, \"data\": {exact}}}\r\n\r\n"));
    assert!(site.ok(&["push", "main", "saved.json"]).out.contains("accepted 1 record"));
    assert_eq!(
        site.fed(&["push", "main", "--json"], &records(2..=9_000, 1)).out,
        "{\"accepted\":8999}\n"
    );
    site.wait();
    assert_eq!(site.fed(&["push", "copy", "-"], &site.ok(&["dump", "main"]).out).code, 0);
    site.wait();
    let copied = site.dump_text("copy");
    assert_eq!((copied.len(), &*copied["1"]), (9_000, exact));
}

#[test]
fn a_bad_record_is_refused_with_its_line_and_takes_the_others_with_it() {
    let rig = Rig::new(None, "", PUSHED);
    let _running = rig.start();
    let nested = |depth| {
        format!(r#"{{"id": 1, "data": {{"a": {}{}}}}}"#, "[".repeat(depth), "]".repeat(depth))
    };
    for (record, cause) in [
        (r#"{"data": {}}"#.into(), "`id`"),
        (r#"{"id": 1.5, "data": {}}"#.into(), "text or a whole number"),
        (r#"{"id": "", "data": {}}"#.into(), "1 to 1024"),
        (r#"{"id": 1}"#.into(), "no `data`"),
        (r#"{"id": 1, "data": [1]}"#.into(), "not a JSON object"),
        (r#"{"id": 1, "date": {}}"#.into(), "unknown field `date`"),
        (r#"{"id": 1, "data": {}, "action": "UPSERT"}"#.into(), "UPDATE, DELETE or DUMP"),
        (r#"{"id": 1, "data": {"_rea": 1}}"#.into(), "reserved"),
        (r#"{"id": 1, "data": {,}}"#.into(), "not JSON"),
        (
            r#"{"id": 1, "data": {"a": "\\ud800 \ud83d\ude00\ud83d"}}"#.into(),
            "ud83d, which is half",
        ),
        (nested(64), "more than 64 deep"),
        (nested(1_000_000), "more than 64 deep"),
        (json!({ "id": 1, "data": { "text": "x".repeat(8 << 20) } }).to_string(), "8 MiB"),
    ] {
        let good = r#"{"id": 0, "data": {}}"#;
        for body in [format!("{good}\n\n{record}\n{good}"), format!("[\n{good},\n{record}]")] {
            let (code, answer) = rig.post("docs", &body);
            let error = answer["error"].as_str().unwrap();
            assert!(
                code == 400 && error.starts_with("line 3: ") && error.contains(cause),
                "{error}"
            );
            rig.write("bad.json", &body);
            rig.refuses(&["push", "main", "bad.json"], 2, &["bad.json: line 3: ", cause]);
        }
    }
    let piped = rig.fed(&["push", "main"], "{\"id\": 0, \"data\": {}}\nnonsense");
    assert!(
        piped.code == 2 && piped.err.contains("line 2") && piped.err.contains("No record"),
        "{piped:?}"
    );
    rig.refuses(&["push", "main", "none.json"], 2, &["none.json", "cannot be read"]);
    assert_eq!(rig.settled(), json!({}));
    rig.push(&nested(63));
    assert_eq!(rig.settled().as_object().unwrap().len(), 1);
}

#[test]
fn a_request_that_is_too_large_is_refused_unread() {
    let rig = Rig::new(None, "", PUSHED);
    let _running = rig.start();
    let mut socket = TcpStream::connect(rig.read("rea-data/address").trim()).unwrap();
    let token = rig.read("rea-data/token");
    let head = format!("Host: localhost\r\nAuthorization: Bearer {}", token.trim());
    write!(
        socket,
        "POST /indexes/main/docs HTTP/1.1\r\n{head}\r\nContent-Length: 67108865\r\n\r\n"
    )
    .unwrap();
    let mut status = [0; 12];
    socket.read_exact(&mut status).unwrap();
    assert_eq!(&status, b"HTTP/1.1 413");

    let ids = format!("{{\"ids\": [{}1]}}", "1,".repeat(1 << 20));
    let answer = rig.request("POST /indexes/main/keys").bearer_auth(token.trim()).body(ids).send();
    assert!(answer.as_ref().map_or_else(|error| !error.is_timeout(), |it| it.status() == 413));

    // One of unknown size that stalls leaves room for others.
    let mut stalled = TcpStream::connect(rig.read("rea-data/address").trim()).unwrap();
    write!(stalled, "POST /indexes/main/docs HTTP/1.1\r\n{head}\r\nTransfer-Encoding: chunked\r\nExpect: 100-continue\r\n\r\n").unwrap();
    stalled.read_exact(&mut status).unwrap();
    rig.push(&records([1], 1));
    drop(stalled);

    let endless = reqwest::blocking::Body::new(std::io::repeat(b' '));
    let answer =
        rig.request("POST /indexes/main/docs").bearer_auth(token.trim()).body(endless).send();
    // The connection may end before the client has read why.
    assert!(answer.as_ref().map_or_else(|error| !error.is_timeout(), |it| it.status() == 413));
    rig.push(&records([1], 1));
}

#[test]
fn each_kind_of_index_says_what_it_takes() {
    let site = Site::new(MUSIC, &format!("{ALBUMS}[index.notes]\npush = true"));
    let _running = site.start();
    site.refuses(&["push", "main", "rea.toml"], 2, &["line 1"]);
    assert_eq!(site.call("POST /indexes/main/docs", &records([1], 1)).0, 409);
    assert_eq!(site.call("POST /indexes/notes/keys", r#"{"ids": [1]}"#).0, 409);
    assert_eq!(site.call("POST /indexes/notes/docs?action=DUMP", &records([1], 1)).0, 409);
    assert_eq!(site.call("POST /indexes/main/keys", r#"{"ids": [null]}"#).0, 400);
    site.refuses(&["verify", "notes"], 1, &["notes"]);

    let database = site.connect();
    database
        .set_db_config(rusqlite::config::DbConfig::SQLITE_DBCONFIG_ENABLE_TRIGGER, false)
        .unwrap();
    database.execute_batch("UPDATE album SET title = 'Unseen'").unwrap();
    assert_eq!(site.call("POST /indexes/main/keys", r#"{"ids": [1, "x"]}"#).0, 200);
    site.wait();
    assert_eq!(site.search("main", "unseen").1, ["1"]);
}

in_every_sink!(no_acknowledged_record_is_lost_or_undone_by_a_kill);
fn no_acknowledged_record_is_lost_or_undone_by_a_kill(sink: Option<&Server>) {
    const CLIENTS: u32 = 3;
    let rig = Rig::new(sink, "", PUSHED);
    let (site, route) = (&rig.site, format!("POST /indexes/{}/docs", rig.index()));
    let (mut running, is_over) = (rig.start(), AtomicBool::new(false));
    // Each has ids of its own. What was not answered may have been stored, so no id is sent again
    // but with a later state.
    let client = |own: u32| {
        let (mut random, mut allowed) = (fastrand::Rng::with_seed(own.into()), BTreeMap::new());
        for n in (0..).take_while(|_| !is_over.load(SeqCst)) {
            let draw = |_| {
                (random.u32(..60) * CLIENTS + own, (random.u8(..5) > 0).then(|| json!({ "n": n })))
            };
            let changes = BTreeMap::from_iter((0..5).map(draw));
            let record = |(id, data): (_, &Option<Value>)| json!({ "id": id, "data": data, "action": if data.is_some() { "UPDATE" } else { "DELETE" } });
            let request = site.request(&route).bearer_auth(site.read("rea-data/token").trim());
            let answer = request.json(&Vec::from_iter(changes.iter().map(record))).send();
            let is_acknowledged = answer.is_ok_and(|answer| answer.status().is_success());
            for (id, data) in changes {
                let states = allowed.entry(id).or_insert(vec![Value::Null]);
                states.retain(|_| !is_acknowledged);
                states.push(json!(data));
            }
            std::thread::sleep(Duration::from_millis(2));
        }
        allowed
    };
    let allowed = std::thread::scope(|scope| {
        let clients = Vec::from_iter((0..CLIENTS).map(|own| scope.spawn(move || client(own))));
        let mut random = fastrand::Rng::with_seed(6);
        for round in 1..=6 {
            std::thread::sleep(Duration::from_millis(random.u64(100..700)));
            if round == 2 {
                rig.says("rebuild --detach --rate 100", 0, &[]);
            }
            is_over.store(round == 6, SeqCst);
            running.0.kill().unwrap();
            running.0.wait().unwrap();
            running = rig.spawn(&[]);
        }
        Vec::from_iter(clients.into_iter().flat_map(|client| client.join().unwrap()))
    });
    rig.says("rebuild --rate 0", 0, &[]);
    let found = rig.settled();
    let certain = allowed.iter().filter(|(_, states)| !states.contains(&Value::Null));
    assert!(certain.count() > 30, "too little was acknowledged to tell anything");
    for (id, states) in allowed {
        assert!(
            states.contains(&found[id.to_string()]),
            "{id}: {} for {states:?}",
            found[id.to_string()]
        );
    }
}

on_each!(shared a_new_mapping_is_filled_from_its_own_documents: opensearch);
fn a_new_mapping_is_filled_from_its_own_documents(sink: &Server) {
    let rig = Rig::new(Some(sink), "", PUSHED);
    let map = |kind: &str| {
        rig.write(
            "mapping.json",
            json!({ "mappings": { "properties": { "n": { "type": kind } } } }).to_string(),
        );
        rig.define(&format!("{PUSHED}mapping = 'mapping.json'"));
    };
    map("integer");
    let _running = rig.start();
    rig.push(&records(1..=2_000, 1));
    rig.wait();
    rig.push(r#"{"id": "word", "data": {"n": "one"}}"#);
    rig.says("wait", 3, &[r#""word" is parked"#]);

    map("keyword");
    let found = rig.settled();
    assert_eq!((found.as_object().unwrap().len(), &found["word"]), (2_001, &json!({ "n": "one" })));
    let mappings = rig.engine().get(&format!("{}/_mapping", rig.index()));
    let mapping = mappings.as_object().unwrap().values().next().unwrap();
    assert_eq!(mapping["mappings"]["properties"]["n"]["type"], "keyword");
}

on_each!(shared a_lost_index_raises_an_alert_until_it_is_loaded: opensearch, meilisearch);
fn a_lost_index_raises_an_alert_until_it_is_loaded(sink: &Server) {
    let rig = Rig::new(Some(sink), "", PUSHED);
    let running = rig.start();
    rig.push(&records(1..=3, 1));
    rig.wait();
    assert_eq!(rig.status()["alert"], Value::Null);
    for path in rig.engine().paths() {
        rig.engine().call("DELETE", &path, Value::Null);
    }
    eventually(|| rig.status()["alert"].is_string());
    drop(running);
    let _running = rig.spawn(&[]);
    rig.says("wait", 3, &["alert: ", "no source to be restored from"]);
    rig.push(&records([4], 1));
    rig.write("all.json", records(1..=4, 2));
    assert!(rig.load("cat all.json").out.contains("with 4 documents"));
    assert_eq!(rig.status()["alert"], Value::Null);
}
