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
    rig.says("push few.json --dump", 3, &["5 documents", "100"]);
    assert_eq!(rig.post("docs?action=DUMP&load=2", &records([1], 3)).0, 409);
    assert_eq!(rig.post("load/finish", r#"{"load": 2}"#).0, 409);
    assert_eq!(rig.settled(), before);
    rig.ok(&["load", "finish", "main", "--force"]);
    assert_eq!(rig.documents(), with_n(&[(1..=5, 2)]));

    let broken = rig.fed(&["push", "main", "--dump"], &(records([1], 3) + "{"));
    assert!(broken.code == 2 && broken.err.contains("Readers stay"), "{broken:?}");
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
