//! The HTTP API.

use std::os::unix::fs::PermissionsExt;

use reqwest::blocking::RequestBuilder;
use serde_json::json;

use crate::support::*;

struct Api {
    site: Site,
    _running: Running,
}

impl Api {
    fn new() -> Self {
        let rows = "('a/b c', 'Red tea'), ('2', 'Green tea'), ('3', '<b>Black</b> tea')";
        let site = Site::new(
            &format!("CREATE TABLE t (id TEXT PRIMARY KEY, name); INSERT INTO t VALUES {rows}"),
            "[index.main]\ntable = 't'",
        );
        Self { _running: site.start(), site }
    }
}

#[test]
fn only_the_token_opens_the_data() {
    let api = Api::new();
    let code = |request: RequestBuilder| request.send().unwrap().status().as_u16();
    for request in [
        "GET /status",
        "POST /wait",
        "GET /indexes/main/search",
        "GET /indexes/main/docs/2",
        "GET /other",
    ] {
        assert_eq!(
            (code(api.site.request(request)), code(api.site.request(request).bearer_auth("guess"))),
            (401, 401)
        );
    }
    for request in ["GET /", "GET /search.js", "GET /search.css", "GET /healthz"] {
        assert_eq!(
            (
                code(api.site.request(request)),
                code(api.site.request(request).header("host", "localhost:1"))
            ),
            (200, 200)
        );
    }
    let token = api.site.read("rea-data/token");
    assert_eq!(
        code(
            api.site
                .request("GET /status")
                .bearer_auth(token.trim())
                .header("host", "localhost.example")
        ),
        403
    );
    assert_eq!(
        api.site.path("rea-data/token").metadata().unwrap().permissions().mode() & 0o777,
        0o600
    );
    assert!(!api.site.read("run.log").contains(token.trim()));
}

#[test]
fn documents_can_be_searched_paged_and_fetched() {
    let api = Api::new();
    let (code, found) = api.site.call("GET /indexes/main/search?q=tea+-black&limit=1&offset=1", "");
    assert_eq!((code, &found["total"], &found["hits"][0]["id"]), (200, &json!(2), &json!("a/b c")));
    let red = json!({ "id": "a/b c", "doc": { "id": "a/b c", "name": "Red tea" } });
    assert_eq!(api.site.call("GET /indexes/main/docs/a%2Fb%20c", ""), (200, red));

    api.site.sql("DELETE FROM t WHERE id = '2'");
    let (code, waited) = api.site.call("POST /wait", r#"{"indexes": ["main"], "timeout": 100}"#);
    assert_eq!(
        (code, &waited["caught_up"], &waited["indexes"][0]["documents"]),
        (200, &json!(true), &json!(2))
    );
    assert_eq!(api.site.call("GET /indexes/main/docs/2", "").0, 404);
    assert_eq!(api.site.call("GET /status", "").1["indexes"][0]["state"], "ready");
}

#[test]
fn a_wrong_request_gets_its_cause() {
    let api = Api::new();
    for (request, body, code, cause) in [
        ("GET /indexes/mian/search", "", 404, "did you mean `main`"),
        ("GET /indexes/main/search?q=nmae:tea", "", 400, "name"),
        ("GET /indexes/main/search?limit=many", "", 400, "limit"),
        ("GET /indexes/main/search?limit=99999999", "", 400, "several pages"),
        ("GET /indexes/main/search?query=tea", "", 400, "`q`"),
        ("POST /wait", "{", 400, "must be empty, or like"),
        ("POST /wait", r#"{"timeout": -1}"#, 400, "seconds"),
    ] {
        let answer = api.site.call(request, body);
        assert!(
            answer.0 == code && answer.1["error"].as_str().unwrap().contains(cause),
            "{request}: {answer:?}"
        );
    }
}

#[test]
fn health_and_wait_tell_when_an_index_needs_a_person() {
    let api = Api::new();
    api.site.sql("DROP TRIGGER _rea_default__t__update");
    let (code, waited) = api.site.call("POST /wait", "");
    assert_eq!((code, &waited["indexes"][0]["state"]), (503, &json!("blocked")));
    assert_eq!(api.site.request("GET /healthz").send().unwrap().status(), 503);
    assert_eq!(api.site.call("GET /indexes/main/search?q=tea", "").1["total"], 3);
}
