//! The `rea` binary as a process of its own, with its default settings.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, ensure};
use reqwest::Client;
use serde_json::Value;
use tempfile::TempDir;

use super::database::Database;
use super::engine::{Index, ask};
use super::phases::{Syncer, Tuning};
use super::process::{Process, free_port};
use super::{Missing, Options};
use crate::sync::catalog::definition;

pub struct Rea {
    running: Option<Process>,
    binary: PathBuf,
    port: u16,
    client: Client,
    folder: TempDir,
}

/// The HTTP API of a running rea.
pub struct Api {
    client: Client,
    url: String,
    token: String,
}

impl Api {
    /// Has an index rebuilt or verified, and returns when that has ended well.
    pub async fn run(&self, index: &str, job: &str) -> anyhow::Result<()> {
        let request = self.client.post(format!("{}/indexes/{index}/{job}", self.url));
        let report: Value = ask(request.bearer_auth(&self.token)).await?.unwrap_or_default();
        let finds_nothing = ["missing", "stale", "orphaned"].map(|kind| report[kind]["count"] == 0);
        ensure!(report["outcome"] == "switched" || finds_nothing == [true; 3], "{job}: {report}");
        Ok(())
    }
}

pub fn find_binary(options: &Options) -> anyhow::Result<PathBuf> {
    let beside = std::env::current_exe()?.with_file_name("rea");
    let binary = options.rea.as_ref().unwrap_or(&beside);
    let advice = "run: cargo build --release --workspace";
    Ok(binary
        .canonicalize()
        .map_err(|_| Missing(format!("there is no {}; {advice}", binary.display())))?)
}

impl Rea {
    /// `rest` is the configuration's sinks and indexes.
    pub fn set_up(binary: &Path, database: &Database, rest: &str) -> anyhow::Result<Self> {
        let (folder, port, name, url) =
            (TempDir::new()?, free_port()?, database.name(), &database.url);
        let config = format!(
            "name = '{name}'\nlisten = '127.0.0.1:{port}'\ndata_dir = 'state'\n\
             [source.catalog]\nurl = '{url}'\n{rest}"
        );
        std::fs::write(folder.path().join("rea.toml"), config)?;
        Process::start("rea", Command::new(binary).args(["setup", "--yes"]), folder.path())?
            .finish()?;
        let client = Client::builder().no_proxy().build()?;
        Ok(Self { running: None, binary: binary.into(), port, client, folder })
    }

    pub fn for_catalog(
        binary: &Path,
        database: &Database,
        index: &Index<'_>,
    ) -> anyhow::Result<Self> {
        let (kind, url) = (index.engine.kind.name(), &index.engine.url);
        let key =
            index.engine.key.as_ref().map_or(String::new(), |key| format!("api_key = '{key}'"));
        let definition = definition(&index.name, "sink = 'engine'");
        let rest = format!("[sink.engine]\nkind = '{kind}'\nurl = '{url}'\n{key}{definition}");
        Self::set_up(binary, database, &rest)
    }

    fn own_api(&self) -> anyhow::Result<Api> {
        let token = std::fs::read_to_string(self.folder.path().join("state/token"))?.trim().into();
        Ok(Api {
            client: self.client.clone(),
            url: format!("http://127.0.0.1:{}", self.port),
            token,
        })
    }

    /// How many ids wait in the durable log for the first index, as `GET /status` says.
    pub async fn backlog(&self) -> anyhow::Result<u64> {
        let Api { client, url, token } = self.own_api()?;
        let request = client.get(format!("{url}/status")).bearer_auth(token);
        let status: Value = ask(request).await?.unwrap_or_default();
        status["indexes"][0]["backlog"].as_u64().context("rea's status has no backlog")
    }
}

impl Syncer for Rea {
    fn start(&mut self) -> anyhow::Result<()> {
        let mut run = Command::new(&self.binary);
        self.running = Some(Process::start("rea", run.arg("run"), self.folder.path())?);
        Ok(())
    }

    async fn follow(&mut self, _: Tuning) -> anyhow::Result<()> {
        self.process()?.until_it_says("listening on").await
    }

    fn process(&mut self) -> anyhow::Result<&mut Process> {
        self.running.as_mut().context("rea was not started")
    }

    fn api(&self) -> anyhow::Result<Option<Api>> {
        self.own_api().map(Some)
    }
}
