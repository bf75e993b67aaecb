//! A contestant's process, which ends with its handle.

use std::fs::File;
use std::net::{Ipv4Addr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, bail, ensure};

use super::until;

pub struct Process {
    name: String,
    child: Child,
    output: PathBuf,
}

impl Process {
    /// It works in `folder`, where its output is kept too.
    pub fn start(name: &str, command: &mut Command, folder: &Path) -> anyhow::Result<Self> {
        let output = folder.join(format!("{name}.out"));
        let file = File::create(&output)?;
        command.current_dir(folder).stdin(Stdio::null()).stdout(file.try_clone()?).stderr(file);
        let child = command.spawn().with_context(|| format!("{name} cannot be started"))?;
        Ok(Self { name: name.into(), child, output })
    }

    pub fn finish(mut self) -> anyhow::Result<()> {
        ensure!(self.child.wait()?.success(), "{} failed:\n{}", self.name, self.output()?);
        Ok(())
    }

    pub fn output(&self) -> anyhow::Result<String> {
        Ok(String::from_utf8_lossy(&std::fs::read(&self.output)?).into())
    }

    pub fn require_running(&mut self) -> anyhow::Result<()> {
        match self.child.try_wait()? {
            Some(status) => bail!("{} has ended ({status}):\n{}", self.name, self.output()?),
            None => Ok(()),
        }
    }

    pub async fn until_it_says(&mut self, words: &str) -> anyhow::Result<()> {
        until(&format!("{} says {words:?}", self.name), Duration::from_millis(20), async || {
            self.require_running()?;
            Ok(self.output()?.contains(words))
        })
        .await
    }

    /// How long all its threads have run, in the kernel too.
    pub fn cpu_time(&self) -> anyhow::Result<Duration> {
        const TICK: Duration = Duration::from_millis(10);
        let stat = std::fs::read_to_string(format!("/proc/{}/stat", self.child.id()))?;
        let times = stat.rsplit(") ").next().unwrap_or_default().split(' ').skip(11).take(2);
        times.map(|ticks| Ok(TICK * ticks.parse()?)).sum()
    }

    /// The most that it has had resident.
    pub fn peak_megabytes(&self) -> anyhow::Result<f64> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.child.id()))?;
        let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"));
        let peak = peak.with_context(|| format!("{} has ended", self.name))?;
        Ok(peak.trim().parse::<f64>()? * 1024.0 / 1e6)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // It may have ended by itself.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

pub fn free_port() -> anyhow::Result<u16> {
    Ok(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port())
}
