//! Rebuilds and rollbacks under random writes and kills, while a reader looks on.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::process::Stdio;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use fastrand::Rng;
use rea_sync::sink::Page;
use rea_sync::{Config, DataDir};
use serde_json::{Value, json};

use super::Rig;
use crate::model::seeds;
use crate::support::*;

/// Items up to this id are never deleted, so an index without one of them is not full.
const LASTING: u32 = 200;
const FIRST_ITEMS: u32 = 300;
const TEAMS: u32 = 8;
const LIVES: u32 = 6;
const FULL_PACE_FOR: Duration = Duration::from_secs(4);
const SWITCH_WITHIN: Duration = Duration::from_secs(180);

pub const SCHEMA: &str = "
    CREATE TABLE team (id INTEGER PRIMARY KEY, version INT);
    CREATE TABLE item (id INTEGER PRIMARY KEY, version INT, team_id INT);
    CREATE INDEX item_team ON item (team_id);
";

pub const ITEMS: &str = "
    [index.main]
    table = 'item'
    fields = ['version']
    one.team = { table = 'team', on = { team_id = 'id' }, fields = ['version'] }
";

/// Versions only rise, and no id is used twice.
pub struct Rows {
    items: BTreeMap<u32, u32>,
    teams: [u32; TEAMS as usize],
    last_id: u32,
}

impl Rows {
    pub fn fill(rig: &Rig) -> Self {
        rig.sql(&format!(
            "INSERT INTO team SELECT i - 1, 0 FROM {}; INSERT INTO item SELECT i, 0, i % {TEAMS} FROM {}",
            numbers(TEAMS),
            numbers(FIRST_ITEMS)
        ));
        let items = (1..=FIRST_ITEMS).map(|id| (id, 0)).collect();
        Self { items, teams: Default::default(), last_id: FIRST_ITEMS }
    }

    pub fn change(&mut self, random: &mut Rng) -> String {
        match random.u8(..10) {
            0..3 => {
                let id = random.u32(..TEAMS);
                self.teams[id as usize] += 1;
                format!("UPDATE team SET version = version + 1 WHERE id = {id}")
            }
            3 => {
                self.last_id += 1;
                self.items.insert(self.last_id, 0);
                format!("INSERT INTO item VALUES ({0}, 0, {0} % {TEAMS})", self.last_id)
            }
            4 => {
                let id = random.u32(LASTING + 1..=self.last_id);
                self.items.remove(&id);
                format!("DELETE FROM item WHERE id = {id}")
            }
            _ => {
                let id = random.u32(1..=self.last_id);
                self.items.entry(id).and_modify(|version| *version += 1);
                format!("UPDATE item SET version = version + 1 WHERE id = {id}")
            }
        }
    }

    pub fn documents(&self) -> Value {
        let team = |id: u32| json!({ "version": self.teams[(id % TEAMS) as usize] });
        let document = |(id, version): (&u32, &u32)| {
            (id.to_string(), json!({ "version": version, "team": team(*id) }))
        };
        self.items.iter().map(document).collect()
    }
}

/// Reads the whole index by the readers' name, again and again. Returns how often.
pub fn read_until(is_done: &AtomicBool, config: &Path, index: &str) -> u32 {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let reader = DataDir::read_index(&Config::load(config).unwrap(), index).unwrap();
    let (mut before, mut gone, mut looks) = (BTreeMap::<u32, [u64; 2]>::new(), BTreeSet::new(), 0);
    while !is_done.load(SeqCst) {
        let began = Instant::now();
        let found = runtime.block_on(reader.search("*", Page { offset: 0, limit: 1_000 })).unwrap();
        let now = BTreeMap::from_iter(found.hits.iter().map(|hit| {
            let document: Value = serde_json::from_str(hit.doc.get()).unwrap();
            let versions = [&document["version"], &document["team"]["version"]];
            (hit.id.parse::<u32>().unwrap(), versions.map(|version| version.as_u64().unwrap()))
        }));
        assert_eq!(now.range(..=LASTING).count(), LASTING as usize, "the index is not full");
        assert_eq!(now.keys().find(|id| gone.contains(*id)), None, "it is back");
        for (id, was @ [item, team]) in before {
            match now.get(&id) {
                Some(is) => {
                    assert!(is[0] >= item && is[1] >= team, "{id} went from {was:?} to {is:?}")
                }
                None => drop(gone.insert(id)),
            }
        }
        (before, looks) = (now, looks + 1);
        // It must leave a slow machine some time for the rest.
        std::thread::sleep(began.elapsed().max(Duration::from_millis(15)));
    }
    looks
}

/// Ends the reader, also when the test fails.
pub struct Ending<'a>(pub &'a AtomicBool);

impl Drop for Ending<'_> {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}

fn live_and_die(rig: &Rig, rows: &mut Rows, seed: u64) {
    let mut random = Rng::with_seed(seed);
    let mut write = |count: u32, random: &mut Rng| {
        for _ in 0..count {
            rig.sql(&rows.change(random));
            std::thread::sleep(Duration::from_millis(random.u64(..12)));
        }
        rows.documents()
    };
    let ask = |line: &[&str]| {
        let mut command = rig.command(&[line, &[rig.index()]].concat());
        Running(command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap())
    };
    for life in 1..=LIVES {
        let running = rig.spawn(&[]);
        let status = rig.status();
        let rolls_back = status["other"]["can_roll_back"] == true && random.u8(..3) == 0;
        let rate = [400, 1_500, 0][random.usize(..3)].to_string();
        let mut asking = match rolls_back || status["rebuild"]["is_rollback"] == true {
            true => ask(&["rollback"]),
            false => ask(&["rebuild", "--rate", &rate]),
        };
        write(random.u32(..100), &mut random);
        // A later change to the same document would hide a lost one, so it is checked often.
        if life % 2 == 0 {
            // A machine that cannot keep up with the writes never gets to switch, so they thin out.
            let began = Instant::now();
            while asking.0.try_wait().unwrap().is_none() {
                assert!(
                    began.elapsed() < SWITCH_WITHIN,
                    "seed {seed}, life {life}:\n{}",
                    rig.log()
                );
                write(1, &mut random);
                std::thread::sleep(began.elapsed().saturating_sub(FULL_PACE_FOR) / 20);
            }
            let expected = write(5, &mut random);
            rig.wait();
            assert!(rig.documents() == expected, "seed {seed}, life {life}:\n{}", rig.log());
        }
        drop((asking, running));
        write(random.u32(..3), &mut random);
    }
    let _running = rig.start();
    rig.says("verify", 0, &["None is missing"]);
    assert!(rig.documents() == rows.documents(), "seed {seed}:\n{}", rig.log());
}

fn readers_never_notice(way: &str, source: Option<&'static str>, sink: Option<&'static str>) {
    let find =
        |name: Option<&'static str>| name.map_or(Some(None), |name| Server::shared(name).map(Some));
    let (Some(source), Some(sink)) = (find(source), find(sink)) else { return };
    for seed in seeds(1) {
        let definition = format!("{ITEMS}rebuild = '{way}'");
        let rig = Rig::from(source.as_ref(), sink.as_ref(), SCHEMA, &definition);
        let (mut rows, is_done) = (Rows::fill(&rig), AtomicBool::new(false));
        rig.ok(&["run", "--once"]);
        let (config, index) = (rig.path("rea.toml"), rig.index());
        let seed = seed + way.len() as u64 + sink.as_ref().map_or(0, |sink| u64::from(sink.port()));
        let looks = std::thread::scope(|scope| {
            let reader = scope.spawn(|| read_until(&is_done, &config, index));
            let ending = Ending(&is_done);
            live_and_die(&rig, &mut rows, seed);
            drop(ending);
            reader.join().unwrap_or_else(|_| panic!("seed {seed}:\n{}", rig.log()))
        });
        let log = rig.log();
        assert!(
            looks > 20 && log.matches("readers now use").count() >= LIVES as usize / 2,
            "{log}"
        );
        // A comparison would hide lost changes too.
        assert!(!log.contains("comparing every document"), "seed {seed}:\n{log}");
    }
}

/// Each sink has another kind of database before it.
macro_rules! rebuilt_the_way {
    ($way:ident) => {
        mod $way {
            use super::readers_never_notice as test;

            #[test]
            fn embedded() {
                test(stringify!($way), None, None);
            }

            #[test]
            fn opensearch() {
                test(stringify!($way), Some("postgres"), Some("opensearch"));
            }

            #[test]
            fn opensearch2() {
                test(stringify!($way), Some("mysql"), Some("opensearch2"));
            }

            #[test]
            fn meilisearch() {
                test(stringify!($way), Some("mariadb"), Some("meilisearch"));
            }
        }
    };
}
rebuilt_the_way!(fresh);
rebuilt_the_way!(standby);
