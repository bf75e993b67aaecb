//! Two outages known from shared platforms, each beside a neighbour on the same database and engine.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Instant;

use super::*;
use crate::engines::{Engine, Gateway, Reply};

const BACKLOG_BYTES: u64 = 4_000_000;
const MEMORY_BYTES: u64 = 64_000_000;
const LOG_LINES_PER_MINUTE: u64 = 10;
const CONNECTIONS: u32 = 2;

/// The index `bad` reaches its engine through `gateway`.
struct Platform {
    site: Site,
    gateway: Gateway,
    engine: Engine,
    database: Database,
    moves: AtomicU32,
}

impl Platform {
    /// `Server::shared` has the engine.
    fn new(source: &Server, engine: &Server, rows: u32) -> Self {
        let (engine, gateway) = (Engine::on(engine), Gateway::to(&engine.url));
        let (database, name) = (Database::create(source), &engine.index);
        let schema = format!(
            "CREATE TABLE bad (id INTEGER PRIMARY KEY, n INTEGER); INSERT INTO bad SELECT i, 0 FROM {};
             CREATE TABLE good (id INTEGER PRIMARY KEY, n INTEGER); INSERT INTO good VALUES (1, 0)",
            numbers(rows)
        );
        let indexes = format!(
            "{}{}[tenant.good]
             [tenant.bad]\nbacklog = '{BACKLOG_BYTES}B'\nmemory = '{MEMORY_BYTES}B'
             log_lines_per_minute = {LOG_LINES_PER_MINUTE}\nconnections = {CONNECTIONS}
             [index.{name}good]\ntable = 'good'\nfields = ['n']\nsink = 'engine'\ntenant = 'good'
             [index.{name}bad]\ntable = 'bad'\nfields = ['n']\nsink = 'far'\ntenant = 'bad'",
            engine.sink(),
            engine.sink_at(&gateway.url).replace("sink.engine", "sink.far"),
        );
        Self { site: database.site(&schema, &indexes), gateway, engine, database, moves: 0.into() }
    }

    fn index(&self, which: &str) -> String {
        format!("{}{which}", self.engine.index)
    }

    #[track_caller]
    fn neighbour_moves(&self) {
        let n = self.moves.fetch_add(1, SeqCst) + 1;
        self.database.sql(&format!("UPDATE good SET n = {n}"));
        self.site.wait_for(&self.index("good"));
        assert_eq!(self.site.dump(&self.index("good")), json!({ "1": { "n": n } }));
        let bytes = self.site.status_of(&self.index("bad"))["backlog_bytes"].as_u64().unwrap();
        assert!(bytes <= BACKLOG_BYTES, "its backlog has {bytes} bytes");
    }

    /// How many of the bad index's documents have this `n`, once it has caught up.
    fn healed(&self, n: u32) -> u64 {
        self.site.wait();
        self.site.search(&self.index("bad"), &format!("n:{n}")).0
    }
}

/// The most that the process has had resident.
fn peak_bytes(running: &Running) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{}/status", running.0.id())).unwrap();
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"));
    peak.unwrap().trim().parse::<u64>().unwrap() * 1_024
}

#[cfg(target_os = "linux")]
on_each!(shared a_tenant_rewrites_millions_of_rows_while_every_write_fails: postgres);
fn a_tenant_rewrites_millions_of_rows_while_every_write_fails(source: &Server) {
    const ROWS: u32 = 1_000_000;
    const KEPT: u32 = 20_000;
    let Some(engine) = Server::shared("opensearch") else { return };
    let platform = Platform::new(source, &engine, 2);
    let Platform { site, gateway, database, .. } = &platform;
    let (running, began) = (site.start(), Instant::now());
    let quiet = peak_bytes(&running);
    let disk = || site.path("rea-data/log.db").metadata().unwrap().len();
    let (disk_before, lines_before) = (disk(), site.read("run.log").lines().count() as u64);

    // First each document is rejected for a reason of its own, then each request is.
    gateway.on_writes(|request| {
        let item = |line: &str| {
            let action: Value = serde_json::from_str(line).ok()?;
            let (verb, target) = action.as_object()?.iter().find(|(_, it)| it["_id"].is_string())?;
            let error = json!({ "type": "mapper_parsing_exception", "reason": format!("not {}", target["_id"]) });
            Some(json!({ verb: { "_id": target["_id"], "status": 400, "error": error } }))
        };
        let items = Vec::from_iter(request.body.lines().filter_map(item));
        Reply::Answer(200, json!({ "errors": true, "items": items }).to_string())
    });
    let filling = format!("INSERT INTO bad SELECT i, 1 FROM {} WHERE i > 2", numbers(ROWS));
    for statement in [filling, "UPDATE bad SET n = 2".into()] {
        let url = database.url.clone();
        let rewriting = std::thread::spawn(move || Database::open(&url).sql(&statement));
        while !rewriting.is_finished() {
            platform.neighbour_moves();
        }
        rewriting.join().unwrap();
        platform.neighbour_moves();
        eventually(|| site.status_of(&platform.index("bad"))["parked"] != 0);
        gateway.on_writes(|_| Reply::Answer(500, format!("failure {}", fastrand::u32(..))));
    }
    let (memory, disk) = (peak_bytes(&running) - quiet, disk() - disk_before);
    assert!(memory < MEMORY_BYTES && disk < BACKLOG_BYTES, "{memory} in memory, {disk} on disk");
    let lines = site.read("run.log").lines().count() as u64 - lines_before;
    let allowed = LOG_LINES_PER_MINUTE * (60 + began.elapsed().as_secs()) / 60;
    assert!(lines <= allowed + 1, "{}", site.read("run.log"));

    // The changes that found no room are made up for by a reconcile.
    database.sql(&format!("TRUNCATE bad; INSERT INTO bad SELECT i, 2 FROM {}", numbers(KEPT)));
    gateway.heal();
    eventually(|| site.rea(&["wait"]).code == 0);
    assert_eq!(platform.healed(2), u64::from(KEPT));
    assert_eq!(site.status_of(&platform.index("bad"))["documents"], KEPT);
}

on_each!(shared a_destination_that_hangs_or_does_not_exist_fills_nothing_shared: postgres, mysql);
fn a_destination_that_hangs_or_does_not_exist_fills_nothing_shared(source: &Server) {
    const ROWS: u32 = 30_000;
    let Some(engine) = Server::shared("opensearch") else { return };
    let platform = Platform::new(source, &engine, ROWS);
    let Platform { site, gateway, database, .. } = &platform;
    let file = site.read("rea.toml");
    let nobody = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    site.write("rea.toml", file.replace(&gateway.url, &format!("http://{nobody}")));
    let _running = site.spawn(&[]);
    let floods = |n: u32| {
        for n in n..n + 2 {
            database.sql(&format!("UPDATE bad SET n = {n}"));
            platform.neighbour_moves();
        }
        assert_eq!(site.request("GET /healthz").send().unwrap().status(), 200);
    };
    floods(1);
    assert_eq!(site.status_of(&platform.index("bad"))["state"], "retrying");

    gateway.on_writes(|_| Reply::Silence);
    site.write("rea.toml", &file);
    floods(3);
    site.write("rea.toml", file.replace(&gateway.url, &engine.url));
    assert_eq!(platform.healed(4), u64::from(ROWS));
}

on_each!(shared a_tenant_whose_queries_are_stuck_takes_only_its_own_connections: postgres);
fn a_tenant_whose_queries_are_stuck_takes_only_its_own_connections(source: &Server) {
    let database = Database::create(source);
    let index =
        |name: String, table| format!("[index.{name}]\ntable = '{table}'\ntenant = '{table}'\n");
    let stuck = String::from_iter((0..12).map(|nth| index(format!("bad{nth}"), "bad")));
    let site = database.site(
        "CREATE TABLE bad (id INTEGER PRIMARY KEY); CREATE TABLE good (id INTEGER PRIMARY KEY)",
        &format!(
            "[tenant.good]\n[tenant.bad]\nconnections = {CONNECTIONS}\n{stuck}{}",
            index("good".into(), "good")
        ),
    );
    let _running = site.start();
    let locker = Database::open(&database.url);
    locker.sql("BEGIN; LOCK TABLE bad");
    for nth in 0..12 {
        assert_eq!(site.call(&format!("POST /indexes/bad{nth}/keys"), r#"{"ids": [1]}"#).0, 200);
    }
    let waiting = "SELECT count(*) FROM pg_locks WHERE relation = 'bad'::regclass AND NOT granted";
    eventually(|| database.value(waiting) == CONNECTIONS.to_string());
    database.sql("INSERT INTO good VALUES (1)");
    site.wait_for("good");
    assert_eq!(site.dump("good"), json!({ "1": { "id": 1 } }));
    assert!(database.value(waiting).parse::<u32>().unwrap() <= CONNECTIONS);
}
