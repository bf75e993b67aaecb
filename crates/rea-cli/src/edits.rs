//! Noticing that `rea.toml` has been edited.

use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use rea_sync::Config;

use crate::arguments::ConfigFile;
use crate::output::{Failure, Outcome};

pub const LOOK_EVERY: Duration = Duration::from_millis(500);
/// A file that is being saved may be half of itself, which would leave out indexes.
const SETTLED: Duration = Duration::from_millis(200);

/// `None` for a file that is not there.
type Stamp = Option<(SystemTime, u64)>;

pub struct Followed {
    file: ConfigFile,
    /// Of the files as they were last read.
    stamps: Vec<Stamp>,
    problem: Option<String>,
}

impl Followed {
    pub fn new(file: ConfigFile) -> Self {
        Self { file, stamps: Vec::new(), problem: None }
    }

    /// Has `apply` put the file in force, unless that is what is `running`. Returns why it is not.
    pub async fn look<F: Future<Output = Outcome<()>>>(
        &mut self,
        running: &Config,
        apply: impl FnOnce(Config) -> F,
    ) -> Option<String> {
        let mut now = stamps(&running.files);
        // The cause of a problem may lie in a file that only the edit names, or may pass.
        if now == self.stamps && self.problem.is_none() {
            return None;
        }
        let is_fresh =
            |stamp: &Stamp| stamp.is_none_or(|(at, _)| at.elapsed().unwrap_or_default() < SETTLED);
        if now != self.stamps && now.iter().any(is_fresh) {
            tokio::time::sleep(SETTLED).await;
            if std::mem::replace(&mut now, stamps(&running.files)) != now {
                return self.problem.clone();
            }
        }
        let applied = async {
            let config = self.file.load()?;
            if config != *running || self.problem.is_some() {
                running.require_compatible(&config)?;
                apply(config).await?;
                tracing::info!("{} is in force, as edited", self.file.config.display());
            }
            Ok(())
        };
        let problem = match applied.await {
            Err(Failure::Said(_, problem)) => Some(problem),
            _ => None,
        };
        if let Some(problem) = problem.as_ref().filter(|_| problem != self.problem) {
            tracing::error!("{problem}. The running configuration stays");
        }
        (self.stamps, self.problem) = (now, problem.clone());
        problem
    }
}

fn stamps(files: &[PathBuf]) -> Vec<Stamp> {
    let stamp =
        |file: &PathBuf| file.metadata().ok().and_then(|it| Some((it.modified().ok()?, it.len())));
    files.iter().map(stamp).collect()
}
