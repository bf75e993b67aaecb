//! Settings, credentials and TLS.

use serde_json::{Value, json};

use super::Setup;
use super::gateway::{Gateway, Reply};
use crate::support::*;

const SECRET: &str = "s3cr3t/p@ss#word";

#[test]
fn a_wrong_setting_is_named_with_its_line_and_without_its_secret() {
    let site = Site::new(MUSIC, ALBUMS);
    site.write("ca.pem", "");
    site.write("list.json", "[]");
    site.write("bare.json", r#"{"properties": {}}"#);
    for (file, mappings) in [
        ("routed.json", json!({ "_routing": { "required": true } })),
        ("off.json", json!({ "_source": { "enabled": "false" } })),
        ("some.json", json!({ "_source": { "includes": ["title"] } })),
        ("most.json", json!({ "_source": { "excludes": ["title"] } })),
    ] {
        site.write(file, json!({ "mappings": mappings }).to_string());
    }
    let (kind, url, used) = ("kind = 'opensearch'", "url = 'http://127.0.0.1:1'", "sink = 's'");
    let mapped = |file| format!("{used}\nmapping = '{file}'");
    for (sink, index, words) in [
        (["kind = 'opensaerch'", url, ""], used, ["rea.toml:5:", "`opensearch`"]),
        ([kind, "", ""], used, ["rea.toml:4:", "url ="]),
        ([kind, "url = 'localhost:9200'", ""], used, ["rea.toml:6:", "http://HOST:PORT"]),
        (
            [kind, "url = 'http://me:1/s3cr3t@127.0.0.1'", ""],
            used,
            ["rea.toml:6:", "percent-encoded"],
        ),
        (
            [kind, "url = 'http://me:s3cr3t@127.0.0.1:1'", "api_key = 's3cr3t'"],
            used,
            ["rea.toml:7:", "either"],
        ),
        ([kind, url, "apikey = 's3cr3t'"], used, ["rea.toml:7:", "`api_key`"]),
        ([kind, url, "api_key = '${REA_UNSET}'"], used, ["rea.toml:7:", "REA_UNSET"]),
        ([kind, url, "ca_file = 'ca.pem'"], used, ["rea.toml:7:", "https://"]),
        ([kind, "url = 'https://127.0.0.1:1'", "ca_file = 'ca.pem'"], used, ["ca.pem", "PEM"]),
        ([kind, url, ""], "sink = 't'", ["rea.toml:10:", "no sink `t`"]),
        ([kind, url, ""], "mapping = 'list.json'", ["rea.toml:10:", "embedded"]),
        ([kind, url, ""], &mapped("none.json"), ["rea.toml:11:", "cannot be read"]),
        ([kind, url, ""], &mapped("list.json"), ["rea.toml:11:", "not a JSON object"]),
        ([kind, url, ""], &mapped("bare.json"), ["rea.toml:11:", "\"mappings\""]),
        ([kind, url, ""], &mapped("routed.json"), ["rea.toml:11:", "`_routing.required`"]),
        ([kind, url, ""], &mapped("off.json"), ["rea.toml:11:", "turns `_source` off"]),
        ([kind, url, ""], &mapped("some.json"), ["rea.toml:11:", "`_source.includes`"]),
        ([kind, url, ""], &mapped("most.json"), ["rea.toml:11:", "`_source.excludes`"]),
    ] {
        site.configure(&format!(
            "[sink.s]\n{}\n[index.main]\ntable = 'album'\n{index}",
            sink.join("\n")
        ));
        site.refuses(&["check"], 2, &words);
        assert!(!site.rea(&["run", "--once"]).err.contains("s3cr3t"));
    }
}

on_each!(shared a_password_and_a_private_authority_are_used: opensearch);
fn a_password_and_a_private_authority_are_used(server: &Server) {
    let (setup, certificates) = (Setup::new(server, MUSIC, ALBUMS), Certificates::new("127.0.0.1"));
    let gateway = Gateway::with_tls(&server.url, &certificates);
    gateway.set(|request| match request.headers.get("authorization").map(String::as_str) {
        Some("Basic cmVhOnMzY3IzdC9wQHNzI3dvcmQ=" | "ApiKey aWQ6a2V5") => request.forward(),
        _ => Reply::Answer(401, json!({ "error": format!("{SECRET}x is wrong") }).to_string()),
    });
    let run = |url: &str, more: &str, password: &str| {
        setup.configure(&format!(
            "{}{more}\n{}",
            setup.engine.sink_at(url),
            setup.engine.place(ALBUMS)
        ));
        let command = if more.is_empty() { &["check"][..] } else { &["run", "--once"] };
        let ran = setup.command(command).env("PASSWORD", password).output().unwrap();
        let said = String::from_utf8([ran.stdout, ran.stderr].concat()).unwrap();
        assert!(!said.contains("s3cr3t"), "{said}");
        (ran.status.success(), said)
    };
    let (url, trusting) = (gateway.url.replace("://", "://rea:${PASSWORD}@"), "ca_file = 'ca.pem'");
    setup.write("ca.pem", &certificates.authority);
    let (is_fine, said) = run(&url, "", SECRET);
    assert!(!is_fine && said.contains("certificate") && said.contains("`ca_file`"), "{said}");
    let (is_fine, said) = run(&url, trusting, &format!("{SECRET}x"));
    assert!(!is_fine && said.contains("401") && said.contains("password"), "{said}");
    assert!(run(&url, trusting, SECRET).0);

    setup.sql("UPDATE album SET title = 'Keyed'");
    assert!(run(&gateway.url, &format!("{trusting}\napi_key = 'aWQ6a2V5'"), "").0);
    assert_eq!(setup.documents()["1"]["title"], "Keyed");
}

on_each!(shared a_redirect_is_not_followed: opensearch, meilisearch);
fn a_redirect_is_not_followed(server: &Server) {
    let (setup, gateway) = Setup::behind_a_gateway(server, MUSIC, ALBUMS);
    let target = server.url.clone();
    gateway.set(move |request| Reply::Redirect(format!("{target}{}", request.path)));
    setup.refuses(&["run", "--once"], 1, &["307", "correct `url`"]);
    assert!(setup.engine.paths().is_empty());
}

on_each!(shared check_names_a_missing_right: opensearch);
fn check_names_a_missing_right(server: &Server) {
    let (setup, gateway) = Setup::behind_a_gateway(server, MUSIC, ALBUMS);
    for (call, right) in
        [("PUT /", "create"), ("_aliases", "manage aliases"), ("_bulk", "write documents")]
    {
        gateway.set(move |request| {
            match format!("{} {}", request.method, request.path).contains(call) {
                true => Reply::Answer(
                    403,
                    json!({ "error": { "reason": "no permissions" } }).to_string(),
                ),
                false => request.forward(),
            }
        });
        setup.refuses(&["check"], 1, &[&format!("may not {right}"), "no permissions"]);
    }
}

on_each!(shared a_key_with_the_documented_actions_is_enough: meilisearch);
fn a_key_with_the_documented_actions_is_enough(server: &Server) {
    let setup = Setup::new(server, MUSIC, ALBUMS);
    let with_key = |actions: &[&str], test: &dyn Fn()| {
        let wanted = json!({ "actions": actions, "indexes": [format!("{}*", setup.index())], "expiresAt": null });
        let key = setup.engine.call("POST", "keys", wanted)["key"].as_str().unwrap().to_owned();
        let sink = setup.engine.sink().replace(&setup.engine.key().unwrap(), &key);
        setup.configure(&(sink + &setup.engine.place(ALBUMS)));
        test();
        setup.engine.call("DELETE", &format!("keys/{key}"), Value::Null);
    };
    let actions = ["documents.*", "indexes.*", "settings.*", "tasks.get", "search"];
    with_key(&actions[1..], &|| setup.refuses(&["check"], 1, &["`documents.add`"]));
    setup.refuses(&["run", "--once"], 1, &["403", "`api_key`"]);
    with_key(&actions, &|| {
        setup.ok(&["check"]);
        assert_eq!(
            (&setup.synced()["1"]["title"], setup.found("bo")),
            (&json!("First"), "2".into())
        );
        let _running = setup.start();
        (0..2).for_each(|_| drop(setup.ok(&["rebuild", setup.index()])));
        setup.ok(&["verify", setup.index()]);
    });
}

on_each!(shared a_wrong_scheme_or_kind_is_named: opensearch, opensearch2, meilisearch);
fn a_wrong_scheme_or_kind_is_named(server: &Server) {
    let setup = Setup::new(server, MUSIC, ALBUMS);
    let (sink, index) = (setup.engine.sink(), setup.engine.place(ALBUMS));
    setup.configure(&(sink.replace("http://", "https://") + &index));
    setup.refuses(&["check"], 1, &["begin `url` with http://"]);

    let other = if setup.engine.is_meilisearch { "opensearch" } else { "meilisearch" };
    setup.configure(&format!("[sink.engine]\nkind = '{other}'\nurl = '{}'\n{index}", server.url));
    for command in [&["check"][..], &["run", "--once"]] {
        setup.refuses(command, 1, &["`kind`"]);
    }
}
