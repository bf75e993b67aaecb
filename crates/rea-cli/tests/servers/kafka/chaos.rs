//! Workers, capturing processes and the broker fail, under random writes and a rebuild.

use std::process::Stdio;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use fastrand::Rng;

use super::*;
use crate::model::seeds;
use crate::rebuilds::traffic::{Ending, ITEMS, Rows, SCHEMA, read_until};

#[test]
fn the_index_ends_equal_to_its_source_and_readers_never_notice() {
    let (Some(source), Some(sink)) = (Server::shared("postgres"), Server::shared("opensearch"))
    else {
        return;
    };
    for seed in seeds(1) {
        let Some(mut broker) = Broker::start() else { return };
        let rig = Rig::from(Some(&source), Some(&sink), SCHEMA, ITEMS);
        let (mut rows, mut random, is_done) =
            (Rows::fill(&rig), Rng::with_seed(seed), AtomicBool::new(false));
        move_to_kafka(&rig, &broker.address);
        let (standby, hands) = (beside(&rig), beside(&rig));
        let capture = rig.spawn(&CAPTURE);
        let mut crew = Vec::from_iter((0..3).map(|_| hands.spawn(&INDEX)));
        rig.wait();
        let _standby = standby.spawn(&CAPTURE);
        let logs = || [&rig.site, &standby, &hands].map(|site| site.read("run.log")).join("\n");
        let (config, index) = (rig.path("rea.toml"), rig.index());

        std::thread::scope(|scope| {
            let reader = scope.spawn(|| read_until(&is_done, &config, index));
            let ending = Ending(&is_done);
            let mut write = |count| {
                for _ in 0..count {
                    rig.sql(&rows.change(&mut random));
                    std::thread::sleep(Duration::from_millis(random.u64(..30)));
                }
                rows.documents()
            };
            // A later change to the same document would hide a lost one, so it is checked often.
            let check = |through: &Site, expected| {
                through.wait();
                assert!(rig.documents() == expected, "seed {seed}:\n{}", logs());
            };
            let mut rebuild = rig.command(&["rebuild", index, "--rate", "2"]);
            let _rebuild =
                Running(rebuild.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap());
            write(40);
            drop(crew.remove(0));
            write(20);
            crew[0].signal("STOP");
            check(&rig, write(20));

            crew.push(hands.spawn(&INDEX));
            write(30);
            crew[0].signal("CONT");
            write(30);
            assert_eq!(crew.remove(1).terminate(), Some(0));
            crew.push(hands.spawn(&INDEX));
            write(30);
            drop(capture);
            let expected = write(30);
            until_it_says(&standby, "listening on", 1);
            check(&standby, expected);
            assert!(!standby.status()["rebuild"].is_null(), "the rebuild has ended too soon");

            write(20);
            broker.running = None;
            write(60);
            broker.restart();
            write(30);
            standby.ok(&["rebuild", index, "--rate", "0"]);
            check(&standby, write(20));
            drop(ending);
            assert!(reader.join().unwrap_or_else(|_| panic!("seed {seed}:\n{}", logs())) > 20);
        });
        assert!(standby.ok(&["verify", index]).out.contains("None is missing"));
        eventually(|| workers(&standby) == 3);
        // A comparison would hide lost changes too.
        assert!(
            logs().contains("readers now use") && !logs().contains("comparing every document"),
            "{}",
            logs()
        );
    }
}
