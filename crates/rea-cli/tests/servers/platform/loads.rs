//! Full loads that a client drives, and rebuilds of an index that has only its own documents.

use super::*;

fn deletes(ids: impl IntoIterator<Item = u32>) -> String {
    ids.into_iter().map(|id| format!("{}\n", json!({ "id": id, "action": "DELETE" }))).collect()
}

fn with_n(parts: &[(std::ops::RangeInclusive<u32>, u32)]) -> Value {
    let each = parts.iter().flat_map(|(ids, n)| ids.clone().map(move |id| (id, n)));
    each.map(|(id, n)| (id.to_string(), json!({ "n": n }))).collect()
}

in_every_sink!(a_dump_never_overwrites_an_update_or_revives_a_delete);
fn a_dump_never_overwrites_an_update_or_revives_a_delete(sink: Option<&Server>) {
    let rig = Rig::new(sink, "", PUSHED);
    let running = rig.start();
    rig.push(&records(1..=9, 1));
    let dump = |ids| assert_eq!(rig.post("docs?action=DUMP&load=2", &records(ids, 2)).0, 200);
    assert_eq!(rig.post("load", ""), (200, json!({ "load": 2 })));
    dump(1..=2);
    // Two come after their dumps, two long before, and two just before.
    rig.push(&(records([1, 3], 3) + &deletes([2, 4])));
    assert_eq!(rig.settled(), with_n(&[(1..=1, 3), (3..=3, 3), (5..=9, 1)]));
    assert_eq!(rig.status()["rebuild"]["state"], "receiving");
    drop(running);
    let _running = rig.start();
    rig.push(&(records([5], 3) + &deletes([6])));
    dump(3..=8);
    let (code, answer) = rig.post("load/finish", r#"{"load": 2}"#);
    assert_eq!((code, &answer["outcome"]), (200, &json!("switched")), "{answer}");
    assert_eq!(rig.documents(), with_n(&[(1..=1, 3), (3..=3, 3), (5..=5, 3), (7..=8, 2)]));

    assert_eq!(
        rig.post("load/finish", r#"{"load": 2}"#).0,
        200,
        "a lost answer may be asked for again"
    );
    assert_eq!(rig.post("docs?action=DUMP", &records([1], 4)).0, 409);
    rig.says("rollback", 0, &["generation 1"]);
    assert_eq!(rig.documents(), with_n(&[(1..=1, 3), (3..=3, 3), (5..=5, 3), (7..=9, 1)]));
}

#[test]
fn a_load_that_is_short_abandoned_or_replaced_leaves_readers_alone() {
    let rig = Rig::new(None, "", PUSHED);
    let _running = rig.start();
    rig.push(&records(1..=100, 1));
    let before = rig.settled();
    rig.ok(&["load", "begin", "main"]);
    rig.write("few.json", records(1..=5, 2));
    assert_eq!(rig.load("cat few.json").code, 3);
    rig.says("rebuild", 3, &["5 documents", "100"]);
    assert_eq!(rig.post("docs?action=DUMP&load=2", &records([1], 3)).0, 409);
    assert_eq!(rig.post("load/finish", r#"{"load": 2}"#).0, 409);
    assert_eq!(rig.settled(), before);
    rig.ok(&["load", "finish", "main", "3", "--force"]);
    assert_eq!(rig.documents(), with_n(&[(1..=5, 2)]));

    for (export, cause) in [
        ("cat few.json; echo {", "line 6"),
        ("cat few.json; exit 7", "status: 7"),
        (r#"echo '{"id": 1, "data": {}, "action": "UPDATE"}'"#, "but DUMP"),
    ] {
        let broken = rig.load(export);
        assert!(
            broken.code != 0 && broken.err.contains(cause) && broken.err.contains("Readers stay"),
            "{broken:?}"
        );
        assert_eq!(rig.status()["generation"], 3);
    }
    rig.says("rebuild --cancel", 0, &[]);
    assert_eq!(rig.settled(), with_n(&[(1..=5, 2)]));
}

in_every_sink!(a_rebuild_copies_what_readers_see_while_records_come);
fn a_rebuild_copies_what_readers_see_while_records_come(sink: Option<&Server>) {
    let rig = Rig::new(sink, "", PUSHED);
    let running = rig.start();
    rig.push(&records(1..=900, 1));
    rig.says("rebuild --rate 100 --detach", 0, &[]);
    rig.push(&(records(1..=300, 2) + &deletes(301..=400)));
    eventually(|| rig.status()["rebuild"]["done"].as_u64() > Some(0));
    drop(running);
    let _running = rig.start();
    rig.push(&(records(201..=350, 3) + &deletes(1..=100)));
    rig.says("rebuild --rate 0", 0, &["generation 2"]);
    assert_eq!(rig.settled(), with_n(&[(101..=200, 2), (201..=350, 3), (401..=900, 1)]));
}

#[test]
fn an_export_begins_only_once_its_load_has() {
    let rig = Rig::new(None, "", PUSHED);
    let _running = rig.start();
    rig.write("read.json", records(1..=3, 1));
    rig.write("since.json", records([1], 2) + &deletes([2]));
    let ran = rig
        .load(&format!("{} push main since.json >&2 && cat read.json", env!("CARGO_BIN_EXE_rea")));
    assert_eq!(ran.code, 0, "{ran:?}");
    assert_eq!(rig.documents(), with_n(&[(1..=1, 2), (3..=3, 1)]));

    assert!(rig.ok(&["load", "begin", "main"]).out.contains("--load 3"));
    rig.says("push read.json --load 2", 1, &["another has begun"]);
    rig.says("push read.json --load 3", 0, &[]);
    rig.ok(&["load", "finish", "main", "3"]);
    assert_eq!(rig.documents(), with_n(&[(1..=3, 1)]));
}

#[test]
fn a_caller_who_hangs_up_leaves_no_half_of_a_rebuild() {
    let rig = Rig::new(None, "", PUSHED);
    let _running = rig.start();
    let (address, token) = (rig.read("rea-data/address"), rig.read("rea-data/token"));
    for n in 1..=12 {
        rig.says("pause", 0, &[]);
        rig.push(&records([1, 2], n));
        let mut socket = std::net::TcpStream::connect(address.trim()).unwrap();
        let head = format!("Host: localhost\r\nAuthorization: Bearer {}", token.trim());
        let request = format!("POST /indexes/main/rebuild HTTP/1.1\r\n{head}\r\n\r\n");
        socket.write_all(request.as_bytes()).unwrap();
        std::thread::sleep(std::time::Duration::from_micros(400) * n);
        drop(socket);
        rig.says("resume", 0, &[]);
        rig.push(&(records([1], 0) + &deletes([2])));
        rig.wait();
        rig.says("rebuild", 0, &[]);
        assert_eq!(rig.documents(), with_n(&[(1..=1, 0)]), "round {n}");
    }
}

/// The embedded index takes no such field.
fn unfit(id: u32) -> String {
    json!({ "id": id, "data": { "x".repeat(5_000): 1 } }).to_string()
}

#[test]
fn a_parked_document_keeps_its_last_version_through_a_rebuild() {
    let rig = Rig::new(None, "", PUSHED);
    let _running = rig.start();
    rig.push(&records(1..=200, 1));
    rig.wait();
    rig.push(&unfit(1));
    rig.says("rebuild --rate 10 --detach", 0, &[]);
    rig.push(&unfit(99));
    rig.says("rebuild --rate 0 --force", 3, &["generation 2"]);
    assert_eq!((rig.documents(), &rig.status()["parked"]), (with_n(&[(1..=200, 1)]), &json!(2)));
}

on_each!(shared a_parked_document_keeps_its_last_version_though_its_write_is_retried: opensearch);
fn a_parked_document_keeps_its_last_version_though_its_write_is_retried(sink: &Server) {
    let (rig, gateway) = Rig::behind_a_gateway(sink, "", PUSHED);
    rig.write("mapping.json", r#"{"mappings": {"properties": {"n": {"type": "integer"}}}}"#);
    rig.define(&format!("{PUSHED}mapping = 'mapping.json'"));
    let _running = rig.start();
    rig.push(&records(1..=2, 1));
    rig.wait();
    rig.ok(&["load", "begin", rig.index()]);
    let (sender, refused) = std::sync::mpsc::channel();
    gateway.on_writes(move |request| {
        let _ = sender.send(request.path.clone());
        crate::engines::Reply::Answer(503, String::new())
    });
    rig.push(r#"{"id": 1, "data": {"n": {"is": "no number"}}}"#);
    assert!(refused.iter().any(|path| path.contains("rea2")));
    gateway.heal();
    assert_eq!(rig.post("docs?action=DUMP", &records([2], 2)).0, 200);
    eventually(|| rig.post("load/finish", r#"{"force": true}"#).0 == 200);
    assert_eq!(rig.documents(), with_n(&[(1..=1, 1), (2..=2, 2)]));
}

#[test]
fn a_dump_that_was_parked_can_be_corrected() {
    let rig = Rig::new(None, "", PUSHED);
    let _running = rig.start();
    rig.ok(&["load", "begin", "main"]);
    assert_eq!(rig.post("docs?action=DUMP", &unfit(1)).0, 200);
    eventually(|| rig.post("dead/replay", r#"{"ids": ["1"]}"#).0 == 200);
    // Once this is parked too, the replay has had its turn.
    rig.push(&unfit(2));
    eventually(|| rig.status()["rebuild"]["parked"] == 2);
    rig.push(&records([2], 1));
    assert_eq!(rig.post("docs?action=DUMP", &records([1], 1)).0, 200);
    rig.ok(&["load", "finish", "main", "2"]);
    assert_eq!(rig.documents(), with_n(&[(1..=2, 1)]));
}

#[test]
fn updates_are_refused_while_readers_use_a_generation_from_tables() {
    let rig = Rig::new(None, MUSIC, ALBUMS);
    let _running = rig.start();
    rig.define(PUSHED);
    rig.wait();
    rig.push(&records([1], 1));
    rig.says("rollback", 0, &["generation 1"]);
    let (code, answer) = rig.post("docs", &records([1], 2));
    assert!(code == 409 && answer.to_string().contains("rea rebuild"), "{answer}");
}
