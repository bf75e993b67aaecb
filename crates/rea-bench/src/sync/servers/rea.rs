//! The `rea` binary as a process of its own, with its default settings.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, ensure};
use reqwest::{Client, RequestBuilder};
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
    pub fn post(&self, path: &str) -> RequestBuilder {
        self.client.post(format!("{}/{path}", self.url)).bearer_auth(&self.token)
    }

    /// Returns how many documents the first index has, once it has caught up.
    pub async fn wait(&self) -> anyhow::Result<u64> {
        let answer: Value = ask(self.post("wait")).await?.context("rea cannot catch up")?;
        answer["indexes"][0]["documents"].as_u64().context("rea's answer has no count")
    }

    pub async fn status(&self) -> anyhow::Result<Value> {
        let request = self.client.get(format!("{}/status", self.url)).bearer_auth(&self.token);
        Ok(ask::<Value>(request).await?.unwrap_or_default()["indexes"].take())
    }

    /// Has an index rebuilt or verified, and returns when that has ended well.
    pub async fn run(&self, index: &str, job: &str) -> anyhow::Result<()> {
        let report: Value =
            ask(self.post(&format!("indexes/{index}/{job}"))).await?.unwrap_or_default();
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
    /// `rest` is the configuration's sources, sinks and indexes.
    pub fn new(binary: &Path, name: &str, rest: &str) -> anyhow::Result<Self> {
        let (folder, port) = (TempDir::new()?, free_port()?);
        let config =
            format!("name = '{name}'\nlisten = '127.0.0.1:{port}'\ndata_dir = 'state'\n{rest}");
        std::fs::write(folder.path().join("rea.toml"), config)?;
        let client = Client::builder().no_proxy().build()?;
        Ok(Self { running: None, binary: binary.into(), port, client, folder })
    }

    /// `rest` is the configuration's sinks and indexes.
    pub fn set_up(binary: &Path, database: &Database, rest: &str) -> anyhow::Result<Self> {
        let rest = format!("[source.catalog]\nurl = '{}'\n{rest}", database.url);
        let rea = Self::new(binary, database.name(), &rest)?;
        rea.command(&["setup", "--yes"]).map(|()| rea)
    }

    pub fn for_catalog(
        binary: &Path,
        database: &Database,
        index: &Index<'_>,
    ) -> anyhow::Result<Self> {
        let definition = definition(&index.name, "sink = 'engine'");
        Self::set_up(binary, database, &(index.engine.as_sink() + &definition))
    }

    pub fn command(&self, arguments: &[&str]) -> anyhow::Result<()> {
        Process::start("command", Command::new(&self.binary).args(arguments), self.folder.path())?
            .finish()
    }

    /// Starts a process of its own beside it.
    pub fn worker(&self, nth: usize) -> anyhow::Result<Process> {
        self.run(&format!("worker{nth}"), &["--role", "index"])
    }

    fn run(&self, name: &str, arguments: &[&str]) -> anyhow::Result<Process> {
        Process::start(
            name,
            Command::new(&self.binary).arg("run").args(arguments),
            self.folder.path(),
        )
    }

    /// As `serve`, for workers.
    pub async fn capture(&mut self) -> anyhow::Result<Api> {
        self.running = Some(self.run("rea", &["--role", "capture"])?);
        self.follow(Tuning::Throughput).await?;
        self.own_api()
    }

    /// Starts it, and returns once it listens.
    pub async fn serve(&mut self) -> anyhow::Result<Api> {
        self.start()?;
        self.follow(Tuning::Throughput).await?;
        self.own_api()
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
        self.own_api()?.status().await?[0]["backlog"]
            .as_u64()
            .context("rea's status has no backlog")
    }
}

impl Syncer for Rea {
    fn start(&mut self) -> anyhow::Result<()> {
        self.running = Some(self.run("rea", &[])?);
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
