//! PGSync in its trigger mode, with a Redis of its own.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Context;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::database::Database;
use super::engine::{Index, opensearch_layout};
use super::phases::{Syncer, Tuning};
use super::process::{Process, free_port};

/// A variable in the environment overrides its setting here, to try others.
const SETTINGS: [(&str, &str); 7] = [
    // As quick as the default chunks, in two fifths of the memory.
    ("QUERY_CHUNK_SIZE", "1000"),
    ("ELASTICSEARCH_CHUNK_SIZE", "1000"),
    // The rest leave out work and waiting that servers on the same machine do not need.
    ("ELASTICSEARCH_HTTP_COMPRESS", "false"),
    ("GENERAL_LOGGING_LEVEL", "WARNING"),
    ("PGOPTIONS", "-c jit=off"),
    ("POLL_TIMEOUT", "0.01"),
    ("SQLALCHEMY_POOL_PRE_PING", "false"),
];
/// It passes each change on at once, and starts no threads for a request.
const FOR_LATENCY: [(&str, &str); 2] =
    [("REDIS_WRITE_CHUNK_SIZE", "1"), ("ELASTICSEARCH_STREAMING_BULK", "true")];

pub struct PgSync {
    running: Option<(Process, Tuning)>,
    _redis: Process,
    programs: PathBuf,
    addresses: Vec<(&'static str, String)>,
    folder: TempDir,
}

fn schema(database: &str, index: &str) -> Value {
    let child = |table: &str, label: &str, kind: &str, columns: &[&str], children: Value| {
        json!({
            "table": table, "label": label, "columns": columns, "children": children,
            "relationship": { "variant": "object", "type": kind },
        })
    };
    let named = |table| child(table, table, "one_to_one", &["name"], json!([]));
    let columns = ["track_id", "name", "milliseconds", "unit_price"];
    let tracks = child("track", "tracks", "one_to_many", &columns, json!([named("genre")]));
    // Left to itself, the engine would index each text twice.
    let (setting, mapping) = opensearch_layout();
    json!([{
        "database": database, "index": index, "setting": setting, "mapping": mapping,
        "nodes": {
            "table": "album", "columns": ["album_id", "title"], "children": [named("artist"), tracks],
        },
    }])
}

impl PgSync {
    pub async fn set_up(
        installed: &Path,
        database: &Database,
        index: &Index<'_>,
    ) -> anyhow::Result<Self> {
        let (folder, port) = (TempDir::new()?, free_port()?.to_string());
        let mut redis = Command::new(installed.join("env/bin/redis-server"));
        redis.args(["--bind", "127.0.0.1", "--port", &port, "--save", ""]);
        let mut redis = Process::start("redis", &mut redis, folder.path())?;
        redis.until_it_says("Ready to accept connections").await?;

        let (url, schema) = (&database.url, schema(database.name(), &index.name));
        std::fs::write(folder.path().join("schema.json"), schema.to_string())?;
        let addresses = vec![
            ("PG_HOST", url.host_str().unwrap_or_default().into()),
            ("PG_PORT", url.port().unwrap_or(5432).to_string()),
            ("PG_USER", url.username().into()),
            ("PG_PASSWORD", url.password().unwrap_or_default().into()),
            ("OPENSEARCH", "true".into()),
            ("ELASTICSEARCH_URL", index.engine.url.clone()),
            ("REDIS_URL", format!("redis://127.0.0.1:{port}/0")),
        ];
        let programs = installed.join("env/bin");
        let this = Self { running: None, _redis: redis, programs, addresses, folder };
        let mut bootstrap = this.command("bootstrap", Tuning::Throughput);
        Process::start("bootstrap", &mut bootstrap, this.folder.path())?.finish()?;
        Ok(this)
    }

    fn command(&self, program: &str, tuning: Tuning) -> Command {
        let mut command = Command::new(self.programs.join(program));
        let settings =
            SETTINGS.iter().chain(FOR_LATENCY.iter().filter(|_| tuning == Tuning::Latency));
        let settings = settings.copied().filter(|(name, _)| std::env::var_os(name).is_none());
        command.args(["--config", "schema.json"]).envs(settings).envs(self.addresses.clone());
        command
    }

    fn restart(&mut self, tuning: Tuning) -> anyhow::Result<()> {
        self.running = None;
        let mut daemon = self.command("pgsync", tuning);
        let process = Process::start("pgsync", daemon.arg("--daemon"), self.folder.path())?;
        self.running = Some((process, tuning));
        Ok(())
    }
}

impl Syncer for PgSync {
    fn start(&mut self) -> anyhow::Result<()> {
        self.restart(Tuning::Throughput)
    }

    async fn follow(&mut self, tuning: Tuning) -> anyhow::Result<()> {
        if self.running.as_ref().is_none_or(|(_, current)| *current != tuning) {
            self.restart(tuning)?;
        }
        // Its status line, which begins once it has caught up and its workers run.
        self.process()?.until_it_says("Xlog: [").await
    }

    fn process(&mut self) -> anyhow::Result<&mut Process> {
        Ok(&mut self.running.as_mut().context("PGSync was not started")?.0)
    }
}
