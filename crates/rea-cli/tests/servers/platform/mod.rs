//! Documents that are pulled or pushed, and tenants that share a service.

mod edits;
mod loads;
mod outages;
mod owner;
mod pull;
mod push;
mod tenants;

use std::io::Write;
use std::process::Stdio;

use serde_json::{Value, json};

use crate::support::*;
use owner::Owner;

const PUSHED: &str = "[index.main]\npush = true\n";

/// JSON Lines that give each of these ids the document `{"n": n}`.
fn records(ids: impl IntoIterator<Item = u32>, n: u32) -> String {
    ids.into_iter().map(|id| format!("{}\n", json!({ "id": id, "data": { "n": n } }))).collect()
}

impl Site {
    /// Runs a command with this on its standard input.
    fn fed(&self, arguments: &[&str], input: &str) -> Ran {
        let mut command = self.command(arguments);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let _ = child.stdin.take().unwrap().write_all(input.as_bytes());
        Ran::from(child.wait_with_output().unwrap())
    }

    /// One index's status.
    fn status_of(&self, index: &str) -> Value {
        let (_, status) = self.call("GET /status", "");
        status["indexes"].as_array().unwrap().iter().find(|it| it["name"] == index).unwrap().clone()
    }

    #[track_caller]
    fn wait_for(&self, index: &str) {
        let ran = self.rea(&["wait", index, "--timeout", &PATIENCE.as_secs().to_string()]);
        assert_eq!(ran.code, 0, "{ran:#?}\n{}", self.read("run.log"));
    }
}

impl Rig {
    /// Posts to one of the index's routes.
    fn post(&self, route: &str, body: &str) -> (u16, Value) {
        self.call(&format!("POST /indexes/{}/{route}", self.index()), body)
    }

    #[track_caller]
    fn push(&self, records: &str) {
        let (code, answer) = self.post("docs", records);
        assert_eq!(code, 200, "{answer}");
    }

    /// A full load of what this shell command prints.
    fn load(&self, export: &str) -> Ran {
        self.rea(&["load", "run", self.index(), "--", "sh", "-c", export])
    }

    /// The documents, once all that was sent is searchable.
    #[track_caller]
    fn settled(&self) -> Value {
        self.wait();
        self.documents()
    }
}
