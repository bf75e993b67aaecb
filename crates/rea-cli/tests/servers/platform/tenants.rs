//! Tenants' tokens, their request and backlog budgets, pausing, and deploying them apart.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;

use super::*;

const RED: &str = "red-token-0123456789";
const RED_READER: &str = "red-reader-0123456789";
const READER: &str = "any-reader-0123456789";

/// Red has `notes`, and blue has `secrets` and `albums`.
fn shared(red_settings: &str) -> Site {
    let rest = format!(
        "[tenant.red]\ntoken = '{RED}'\nread_token = '{RED_READER}'\n{red_settings}\n[tenant.blue]\n[tenant.idle]
         [index.notes]\npush = true\ntenant = 'red'
         [index.secrets]\npush = true\ntenant = 'blue'
         [index.albums]\ntable = 'album'\nfields = ['title']\ntenant = 'blue'"
    );
    let site = Site::new(MUSIC, &rest);
    site.write("rea.toml", format!("read_token = '{READER}'\n{}", site.read("rea.toml")));
    site
}

/// Each of the description's operations, as `METHOD /path`.
fn operations(site: &Site) -> Vec<String> {
    let (_, description) = site.call("GET /openapi.json", "");
    let paths = description["paths"].as_object().unwrap().iter();
    let of_path = |(path, methods): (&String, &Value)| {
        Vec::from_iter(
            methods.as_object().unwrap().keys().map(|it| format!("{} {path}", it.to_uppercase())),
        )
    };
    paths.flat_map(of_path).collect()
}

#[test]
fn the_description_has_every_route_and_every_field_of_a_status() {
    let site = shared("");
    let _running = site.start();
    let routes = include_str!("../../../src/http/routes.rs").lines().filter_map(|line| {
        let (path, rest) = line.trim().strip_prefix(".route(\"")?.split_once("\", ")?;
        let method = if rest.starts_with("post") { "POST" } else { "GET" };
        (path != "/").then(|| format!("{method} {}", path.replace('*', "")))
    });
    assert_eq!(BTreeSet::from_iter(operations(&site)), routes.collect());

    let schemas = site.call("GET /openapi.json", "").1["components"]["schemas"].take();
    let fields = |object: &Value| BTreeSet::from_iter(object.as_object().unwrap().keys().cloned());
    site.ok(&["verify", "albums"]);
    site.ok(&["rebuild", "albums"]);
    site.ok(&["load", "begin", "notes"]);
    let (albums, notes) = (site.status_of("albums"), site.status_of("notes"));
    for (schema, found) in [
        ("IndexStatus", &albums),
        ("Verification", &albums["verification"]),
        ("OtherGeneration", &albums["other"]),
        ("Rebuild", &notes["rebuild"]),
    ] {
        assert_eq!(fields(&schemas[schema]["properties"]), fields(found));
    }
}

#[test]
fn a_tenants_token_opens_nothing_of_anothers() {
    let site = shared("");
    let _running = site.start();
    let [blue, idle] = ["blue", "idle"].map(|name| site.read(&format!("rea-data/tokens/{name}")));
    let mode = site.path("rea-data/tokens/blue").metadata().unwrap().permissions().mode();
    assert_eq!(mode & 0o777, 0o600);
    assert_eq!(site.call_as(&blue, "POST /indexes/secrets/docs", &records([1], 1)).0, 200);
    assert_eq!(site.call_as(RED, "POST /indexes/notes/docs", &records([1], 1)).0, 200);

    for operation in operations(&site).iter().filter(|it| it.contains("{index}")) {
        let ask = |token, index| {
            let request = operation.replace("{index}", index).replace("{id}", "1");
            let (code, answer) = site.call_as(token, &request, &records([1], 2));
            (code, answer.to_string().replace(index, ""))
        };
        assert_eq!(ask(RED, "secrets").0, 404, "{operation}");
        assert_eq!(ask(RED, "secrets"), ask(RED, "secretz"), "{operation}");
        assert_eq!(ask(&idle, "notes").0, 404, "{operation}");
        let reads = operation.starts_with("GET");
        assert_eq!(ask(RED_READER, "secrets").0, if reads { 404 } else { 403 }, "{operation}");
        for token in [RED_READER, READER] {
            assert_eq!(ask(token, "notes").0 == 403, !reads, "{operation}");
        }
    }
    assert_eq!(site.call_as(RED, "POST /wait", r#"{"indexes": ["secrets"]}"#).0, 400);
    for request in ["GET /status", "POST /wait", "GET /metrics"] {
        let named = |token: &str| {
            let text =
                site.request(request).bearer_auth(token.trim()).send().unwrap().text().unwrap();
            Vec::from_iter(
                ["notes", "secrets", "albums"].into_iter().filter(|it| text.contains(it)),
            )
            .join(" ")
        };
        let seen = [RED, RED_READER, &blue, &idle, READER].map(named);
        assert_eq!(
            seen,
            ["notes", "notes", "secrets albums", "", "notes secrets albums"],
            "{request}"
        );
    }
    assert_eq!(site.call_as(RED, "POST /indexes/notes/resume", "").0, 403);
    assert_eq!(site.call_as(RED, "POST /indexes/notes/rebuild", r#"{"adopt": true}"#).0, 403);
    assert_eq!(site.dump("secrets"), json!({ "1": { "n": 1 } }));
    assert!([RED, READER, blue.trim()].iter().all(|it| !site.read("run.log").contains(it)));
}

#[test]
fn a_tenant_over_its_request_rate_is_told_when_to_come_back() {
    let site = shared("requests_per_second = 2");
    let _running = site.start();
    let ask = |token: &str| site.request("GET /status").bearer_auth(token.trim()).send().unwrap();
    let refused = (0..100).map(|_| ask(RED)).find(|answer| answer.status() == 429).unwrap();
    assert_eq!(refused.headers()["retry-after"], "1");
    let blue = site.read("rea-data/tokens/blue");
    assert!((0..20).all(|_| ask(&blue).status() == 200));
    eventually(|| ask(RED).status() == 200);
}

#[test]
fn a_full_backlog_refuses_records_until_there_is_room() {
    let site = shared("backlog = '1MB'");
    let _running = site.start();
    site.ok(&["pause", "notes"]);
    let batch = |nth: u32| records(nth * 2_000..(nth + 1) * 2_000, 1);
    let accepted = (0..100)
        .take_while(|nth| site.call_as(RED, "POST /indexes/notes/docs", &batch(*nth)).0 == 200);
    let accepted = accepted.count() as u32;
    let refused =
        site.request("POST /indexes/notes/docs").bearer_auth(RED).body(batch(99)).send().unwrap();
    assert!(refused.status() == 429 && refused.headers().contains_key("retry-after"));
    assert!(site.status_of("notes")["backlog_bytes"].as_u64() < Some(1_000_000));
    assert_eq!(site.call("POST /indexes/secrets/docs", &batch(0)).0, 200);

    // The command waits for room, and sends in parts what could never fit whole.
    site.write("more.json", records(1_000_000..1_060_000, 1));
    let mut pushing = Running(
        site.command(&["push", "notes", "more.json"]).stdout(Stdio::null()).spawn().unwrap(),
    );
    site.ok(&["resume", "notes"]);
    assert!(pushing.0.wait().unwrap().success());
    site.wait();
    assert_eq!(site.status_of("notes")["documents"], accepted * 2_000 + 60_000);
}

#[test]
fn changes_that_outgrow_the_backlog_are_made_up_for_by_a_reconcile() {
    let indexes = "[tenant.red]\nbacklog = '1MB'\n[index.main]\ntable = 'note'\nfields = ['n']\ntenant = 'red'";
    let site = Site::new("CREATE TABLE note (id TEXT PRIMARY KEY, n INTEGER)", indexes);
    let _running = site.start();
    site.ok(&["pause", "main"]);
    site.sql(&format!("INSERT INTO note SELECT printf('%0300d', i), 1 FROM {}", numbers(2_000)));
    eventually(|| site.status()["backlog_bytes"].as_u64() > Some(500_000));
    site.sql("INSERT INTO note VALUES ('late', 2); DELETE FROM note WHERE rowid <= 10");
    eventually(|| site.read("run.log").contains("its backlog is full"));
    site.ok(&["resume", "main"]);
    site.wait();
    assert_eq!((site.search("main", "n:1").0, site.search("main", "n:2").0), (1_990, 1));
}

#[test]
fn updates_beside_a_load_that_never_ends_keep_to_the_backlog() {
    let site = shared("backlog = '1MB'");
    let _running = site.start();
    site.ok(&["load", "begin", "notes"]);
    let is_accepted = |nth: &u32| {
        let delete =
            |id| format!("{}\n", json!({ "id": format!("{nth:0999}{id}"), "action": "DELETE" }));
        site.wait_for("notes");
        site.call_as(RED, "POST /indexes/notes/docs", &String::from_iter((0..5).map(delete))).0
            == 200
    };
    assert!((1..50).contains(&(0..50).take_while(is_accepted).count()));
    site.ok(&["rebuild", "notes", "--cancel"]);
    assert!(is_accepted(&50));
}

#[test]
fn a_tenant_keeps_only_so_many_connections_open() {
    let site = shared("");
    let _running = site.start();
    let address = site.read("rea-data/address");
    let open = |token: &str| {
        let mut socket = std::net::TcpStream::connect(address.trim()).unwrap();
        let head = format!("Host: localhost\r\nAuthorization: Bearer {}", token.trim());
        write!(socket, "HEAD /openapi.json HTTP/1.1\r\n{head}\r\n\r\n").unwrap();
        let lines = BufReader::new(&socket).lines().map(Result::unwrap);
        let is_closed =
            lines.take_while(|line| !line.is_empty()).any(|line| line == "connection: close");
        (!is_closed).then_some(socket)
    };
    let kept = Vec::from_iter((0..140).filter_map(|_| open(RED)));
    assert_eq!(kept.len(), 128);
    assert!(open(&site.read("rea-data/tokens/blue")).is_some());
    drop(kept);
    eventually(|| open(RED).is_some());
}

#[test]
fn a_removed_index_does_not_fall_to_another_tenant() {
    let site = shared("");
    let _running = site.start();
    let file = site.read("rea.toml");
    site.write("rea.toml", file.replace("index.secrets", "index.others"));
    site.ok(&["status"]);
    site.write(
        "rea.toml",
        file.replace("index.secrets", "index.others").replace("index.notes", "index.secrets"),
    );
    let ran = site.rea(&["status"]);
    assert!(ran.code == 2 && ran.err.contains("belonged to tenant `blue`"), "{ran:?}");
    assert_eq!(site.call_as(RED, "GET /indexes/secrets/search", "").0, 404);
}

#[test]
fn only_some_tenants_of_a_deployment_cannot_be_set_up() {
    let site = shared("");
    let _running = site.start();
    site.refuses(&["setup", "--yes", "--only", "red"], 2, &["also runs index `secrets`"]);
    site.refuses(&["teardown", "--yes", "--only", "red"], 2, &["also runs index `secrets`"]);
    assert!(!site.ok(&["status", "--only", "red"]).out.contains("albums"));
}

#[test]
fn a_paused_index_keeps_its_changes_and_its_readers_across_a_restart() {
    let site = shared("");
    let running = site.start();
    assert_eq!(site.ok(&["pause", "--tenant", "blue"]).out.matches("paused").count(), 2);
    site.sql("UPDATE album SET title = 'Later'");
    for index in ["notes", "secrets"] {
        assert_eq!(site.fed(&["push", index], &records([1], 1)).code, 0);
    }
    drop(running);
    let _running = site.spawn(&[]);
    site.refuses(&["wait"], 1, &["`secrets`", "paused"]);
    site.wait_for("notes");
    assert_eq!((site.search("albums", "first").0, site.dump("secrets")), (1, json!({})));
    assert_eq!(site.request("GET /healthz").send().unwrap().status(), 200);

    site.ok(&["resume", "albums", "secrets"]);
    site.wait();
    assert_eq!((site.search("albums", "later").0, site.dump("secrets")), (2, site.dump("notes")));
    assert_eq!(site.status_of("albums")["last_error"], Value::Null);
}

fn deployed_apart(source: Option<&Server>) {
    let indexes = "[tenant.red]\n[tenant.blue]
        [index.albums]\ntable = 'album'\nfields = ['title']\ntenant = 'red'
        [index.artists]\ntable = 'artist'\nfields = ['name']\ntenant = 'blue'";
    let schema = "CREATE TABLE album (id INTEGER PRIMARY KEY, title TEXT); INSERT INTO album VALUES (1, 'a');
        CREATE TABLE artist (id INTEGER PRIMARY KEY, name TEXT); INSERT INTO artist VALUES (1, 'a')";
    let rig = Rig::from(source, None, schema, indexes);
    let file = rig.read("rea.toml");
    let _red = rig.spawn(&["--only", "red"]);
    rig.ok(&["wait", "--only", "red"]);
    assert_eq!(rig.call("GET /indexes/artists/search", "").0, 404);

    // Under the same name, it would take the other's changes.
    let blue = |command: &[&str]| {
        rig.rea(&[command, &["--only", "blue", "--config", "blue.toml"]].concat())
    };
    rig.write("blue.toml", format!("data_dir = 'blue'\n{file}"));
    let clash = blue(&["run", "--once"]);
    assert!(clash.code == 1 && clash.err.contains("`name`"), "{clash:?}");

    let unnamed = file.lines().filter(|line| !line.starts_with("name ="));
    let rest = Vec::from_iter(unnamed).join("\n");
    rig.write("blue.toml", format!("name = '{}'\ndata_dir = 'blue'\n{rest}", unique_name()));
    assert_eq!([blue(&["setup", "--yes"]).code, blue(&["run", "--once"]).code], [0, 0]);
    rig.sql("UPDATE album SET title = 'b'; UPDATE artist SET name = 'b'");
    rig.ok(&["wait", "--only", "red"]);
    let ran = blue(&["run", "--once"]);
    assert!(ran.code == 0 && !ran.out.contains("albums"), "{ran:?}");
    assert_eq!(rig.dump("albums"), json!({ "1": { "title": "b" } }));
    assert!(blue(&["dump", "artists"]).out.contains(r#""b""#));
    rig.refuses(&["run", "--only", "rde"], 2, &["no tenant `rde`"]);
}

#[test]
fn groups_of_tenants_run_apart_on_sqlite() {
    deployed_apart(None);
}

on_each!(shared groups_of_tenants_run_apart: postgres, mysql);
fn groups_of_tenants_run_apart(source: &Server) {
    deployed_apart(Some(source));
}
