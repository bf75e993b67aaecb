//! Whose each index is. One that leaves the file keeps its documents, which must not fall to the next
//! tenant that picks its name.

use rea_log::Commit;
use serde::{Deserialize, Serialize};

use crate::config::{Config, IndexConfig};
use crate::data_dir::log_file;
use crate::error::{Error, Result};
use crate::journal::{Journal, OWNERS, encode};

#[derive(Serialize, Deserialize)]
struct Owner {
    tenant: Option<String>,
    is_in_force: bool,
}

fn tenant(index: &IndexConfig) -> Option<String> {
    index.budget.as_ref().map(|budget| budget.tenant.clone())
}

pub(super) async fn require_same(journal: &Journal, config: &Config) -> Result<()> {
    for index in &config.indexes {
        if let Some(new) = tenant(index)
            && let Some(Owner { tenant, is_in_force: false }) =
                journal.get(OWNERS, &index.name).await?
            && tenant.as_ref() != Some(&new)
        {
            let was = tenant.map_or("no tenant".into(), |old| format!("tenant `{old}`"));
            return Err(Error::Invalid(format!(
                "index `{}` belonged to {was} when it was removed, and still has those documents; give \
                 tenant `{new}` another name for its own, or to hand them over, first add it without a `tenant`",
                index.name
            )));
        }
    }
    Ok(())
}

pub(super) async fn note(journal: &Journal, config: &Config) -> Result<()> {
    let mut commit = Commit::default();
    for (index, owner) in journal.log.list(OWNERS, None, u32::MAX).await? {
        commit.put(
            OWNERS,
            &index,
            encode(&Owner { is_in_force: false, ..journal.decode(&owner)? }),
        );
    }
    for index in &config.indexes {
        commit.put(
            OWNERS,
            &index.name,
            encode(&Owner { tenant: tenant(index), is_in_force: true }),
        );
    }
    Ok(journal.log.commit(commit).await?)
}

/// A database is set up for a whole deployment, so leaving out some of its indexes would take theirs away.
pub(crate) async fn require_whole_deployment(config: &Config) -> Result<()> {
    for index in &config.left_out {
        let owner = Journal::peek::<Owner>(&log_file(&config.data_dir), OWNERS, index).await?;
        if owner.is_some_and(|owner| owner.is_in_force) {
            return Err(Error::Invalid(format!(
                "this deployment also runs index `{index}`, which --only leaves out; drop --only, or give \
                 each group a `name` and a `data_dir` of its own"
            )));
        }
    }
    Ok(())
}
