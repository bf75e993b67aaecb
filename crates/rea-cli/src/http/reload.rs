//! Putting an edited `rea.toml` in force.

use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use super::Api;
use super::tokens::Tokens;
use crate::arguments::ConfigFile;
use crate::output::{Failure, Outcome};

const LOOK_EVERY: Duration = Duration::from_millis(500);
/// A file that is being saved may be half of itself, which would leave out indexes.
const SETTLED: Duration = Duration::from_millis(200);

/// `None` for a file that is not there.
type Stamp = Option<(SystemTime, u64)>;

pub(super) struct Followed {
    file: ConfigFile,
    /// Of the files as they were last read.
    stamps: Vec<Stamp>,
    problem: Option<String>,
}

impl Followed {
    pub fn new(file: ConfigFile) -> Self {
        Self { file, stamps: Vec::new(), problem: None }
    }
}

fn stamps(files: &[PathBuf]) -> Vec<Stamp> {
    let stamp =
        |file: &PathBuf| file.metadata().ok().and_then(|it| Some((it.modified().ok()?, it.len())));
    files.iter().map(stamp).collect()
}

impl Api {
    pub(super) async fn keep_following_file(self: &Arc<Self>) -> Infallible {
        loop {
            tokio::time::sleep(LOOK_EVERY).await;
            self.follow_file().await;
        }
    }

    /// Returns once the file as it is now is in force, or with the reason why it is not.
    pub(super) async fn follow_file(self: &Arc<Self>) -> Option<String> {
        let this = self.clone();
        // A caller who hangs up must not stop it half-way.
        tokio::spawn(async move { this.look().await }).await.ok()?
    }

    async fn look(&self) -> Option<String> {
        let mut followed = self.followed.as_ref()?.lock().await;
        let files = &self.service.config().files;
        let mut now = stamps(files);
        // The cause of a problem may lie in a file that only the edit names, or may pass.
        if now == followed.stamps && followed.problem.is_none() {
            return None;
        }
        let is_fresh =
            |stamp: &Stamp| stamp.is_none_or(|(at, _)| at.elapsed().unwrap_or_default() < SETTLED);
        if now != followed.stamps && now.iter().any(is_fresh) {
            tokio::time::sleep(SETTLED).await;
            if std::mem::replace(&mut now, stamps(files)) != now {
                return followed.problem.clone();
            }
        }
        let problem = match self.apply(&followed).await {
            Err(Failure::Said(_, problem)) => Some(problem),
            _ => None,
        };
        if let Some(problem) = problem.as_ref().filter(|_| problem != followed.problem) {
            tracing::error!("{problem}. The running configuration stays");
        }
        (followed.stamps, followed.problem) = (now, problem.clone());
        problem
    }

    async fn apply(&self, Followed { file, problem, .. }: &Followed) -> Outcome<()> {
        let config = file.load()?;
        if config == *self.service.config() && problem.is_none() {
            return Ok(());
        }
        self.service.require_compatible(&config)?;
        let tokens = Tokens::of(&config, &self.tokens.borrow())?;
        self.service.reconfigure(&config).await?;
        self.tokens.send_replace(tokens);
        tracing::info!("{} is in force, as edited", file.config.display());
        Ok(())
    }
}
