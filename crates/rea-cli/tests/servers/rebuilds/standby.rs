//! Two generations that are always written, and what a refill does with documents that have no row.

use serde_json::json;

use super::{TITLES, title};
use crate::support::*;

in_every_sink!(cleanup_chooses_among_the_documents_that_a_refill_did_not_touch);
fn cleanup_chooses_among_the_documents_that_a_refill_did_not_touch(sink: Option<&Server>) {
    let with = |cleanup: &str| format!("{TITLES}rebuild = 'standby'\n{cleanup}");
    let rig = Rig::new(sink, MUSIC, &with(""));
    rig.ok(&["run", "--once"]);
    assert_eq!(rig.copies(), 2);
    rig.tamper(&[("1", title("Damaged")), ("8", title("Keep")), ("9", title("Second"))]);
    for (cleanup, kept) in [
        ("cleanup = 'none'", "1 2 8 9"),
        // The condition holds for a document that has its row, too.
        ("cleanup = \"title LIKE 'S%'\"", "1 2 8"),
        ("", "1 2"),
    ] {
        rig.define(&with(cleanup));
        let _running = rig.start();
        rig.says("rebuild", 0, &["now use generation 2", "generation 1 stands by"]);
        assert_eq!(rig.documents(), json!({ "1": title("First"), "2": title("Second") }));
        rig.says("rebuild", 0, &["now use generation 1"]);
        let found = rig.dump_text(rig.index());
        assert_eq!(Vec::from_iter(found.keys().cloned()).join(" "), kept, "{cleanup}");
        assert_eq!((found["1"].as_str(), rig.copies()), (r#"{"title":"First"}"#, 2));
    }
}

in_every_sink!(a_standby_follows_an_edit_and_goes_with_its_setting);
fn a_standby_follows_an_edit_and_goes_with_its_setting(sink: Option<&Server>) {
    let rig = Rig::new(sink, MUSIC, &format!("{TITLES}rebuild = 'standby'\ngrace_period = '0s'"));
    rig.ok(&["run", "--once"]);
    let ids = "[index.main]\ntable = 'album'\nfields = ['id']\ngrace_period = '0s'\n";
    rig.define(&format!("{ids}rebuild = 'standby'"));
    let running = rig.start();
    eventually(|| rig.status()["other"]["generation"] == 4);
    rig.says("rebuild", 0, &["now use generation 4"]);
    assert_eq!(rig.documents(), json!({ "1": { "id": 1 }, "2": { "id": 2 } }));
    drop(running);

    rig.define(ids);
    let _running = rig.start();
    eventually(|| rig.copies() == 1);
    assert_eq!(rig.size(), 2);
}

#[test]
fn a_condition_that_cannot_work_is_refused_before_any_refill() {
    let rig = Rig::new(None, MUSIC, TITLES);
    rig.define(&format!("{TITLES}rebuild = 'standby'\ncleanup = 'titel > 1'"));
    for command in [&["check"][..], &["run", "--once"]] {
        rig.refuses(command, 2, &["rea.toml:", "titel"]);
    }
    rig.define(&format!("{TITLES}cleanup = 'none'"));
    rig.refuses(&["check"], 2, &["rebuild = \"standby\""]);
}
