//! `rea pause` and `rea resume`.

use rea_sync::{Config, IndexStatus};
use serde_json::json;

use super::status::describe;
use crate::arguments::Indexes;
use crate::client::Client;
use crate::output::{Exit, Outcome, json_line, print};

pub async fn set(
    config: &Config,
    verb: &str,
    Indexes { mut indexes, tenant, format }: Indexes,
) -> Outcome {
    indexes.iter().try_for_each(|index| config.require_index(index))?;
    if let Some(tenant) = tenant {
        indexes.extend(config.indexes_of_tenant(&config.tenant(&tenant)?.name).map(String::from));
    }
    let (client, mut now) = (Client::new(config)?, Vec::<IndexStatus>::new());
    for index in &indexes {
        now.push(client.job(index, verb, &()).await?);
    }
    print(if format.json { json_line(&json!({ "indexes": now })) } else { describe(&now) })?;
    Ok(Exit::Fine)
}
