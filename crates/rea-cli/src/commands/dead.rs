//! `rea dead list`, `replay` and `drop`.

use rea_sync::{Config, Lead, Parked};
use serde_json::json;

use super::status::require_caught_up;
use crate::arguments::{Dead, DeadSelection, Format};
use crate::client::Client;
use crate::http::{MAX_PARKED_PAGE, ParkedPage, Selection, parked_page};
use crate::output::{Exit, Outcome, json_line, print, printable};

/// Where parked documents are reached: only one process may have the log open.
enum Holder<'a> {
    Service(Client<'a>),
    Log(&'a Config, Lead),
}

impl<'a> Holder<'a> {
    async fn find(config: &'a Config) -> Outcome<Self> {
        let client = Client::new(config)?;
        // Listing leaves no `data_dir` behind where there was none.
        if !config.data_dir.exists() {
            client.status().await?;
        }
        Ok(match client.stand_in().await? {
            Some(data_dir) => Self::Log(config, Lead::take(config, data_dir).await?),
            None => Self::Service(client),
        })
    }

    async fn page(&self, index: &str, after: Option<&str>, limit: u32) -> Outcome<ParkedPage> {
        match self {
            Self::Service(client) => client.parked(index, after, limit).await,
            Self::Log(config, lead) => {
                let parked = lead.parked(config, index).await?;
                Ok(parked_page(&parked, after, limit).await?)
            }
        }
    }

    async fn forget(&self, index: &str, selection: &Selection) -> Outcome<u64> {
        match self {
            Self::Service(client) => client.change_parked(index, "drop", selection).await,
            Self::Log(config, lead) => {
                let parked = lead.parked(config, index).await?;
                Ok(parked.forget(selection.ids.as_deref()).await?)
            }
        }
    }
}

pub async fn dead(config: &Config, command: Dead) -> Outcome {
    let (Dead::List { selection, .. } | Dead::Replay(selection) | Dead::Drop(selection)) = &command;
    let DeadSelection { index, ids, format } = selection;
    index.iter().try_for_each(|index| config.require_index(index))?;
    let is_named = |name: &&str| index.as_ref().is_none_or(|index| index == name);
    let indexes: Vec<_> = config.index_names().filter(is_named).collect();
    let selection = Selection { ids: Some(ids.clone()).filter(|ids| !ids.is_empty()) };
    match &command {
        Dead::List { after, limit, .. } => {
            let listing = Listing { ids, after: after.as_deref(), limit: *limit, format: *format };
            list(&Holder::find(config).await?, &indexes, listing).await
        }
        Dead::Replay(_) => replay(&Client::new(config)?, &indexes, &selection, *format).await,
        Dead::Drop(_) => {
            let (holder, mut dropped) = (Holder::find(config).await?, 0);
            for index in indexes {
                dropped += holder.forget(index, &selection).await?;
            }
            let text =
                format!("Dropped {dropped}; each stays as it is until one of its rows changes.\n");
            print(if format.json { json_line(&json!({ "dropped": dropped })) } else { text })?;
            Ok(Exit::Fine)
        }
    }
}

struct Listing<'a> {
    /// Empty for all.
    ids: &'a [String],
    after: Option<&'a str>,
    limit: Option<usize>,
    format: Format,
}

/// Calls `each` with an index's documents that are asked for, a page at a time, until it says no more.
async fn visit(
    holder: &Holder<'_>,
    index: &str,
    Listing { ids, after, .. }: &Listing<'_>,
    mut each: impl FnMut(Parked) -> Outcome<bool>,
) -> Outcome<()> {
    let mut after = after.map(String::from);
    loop {
        let page = holder.page(index, after.as_deref(), MAX_PARKED_PAGE).await?;
        for parked in page.documents {
            if (ids.is_empty() || ids.contains(&parked.id)) && !each(parked)? {
                return Ok(());
            }
        }
        let Some(next) = page.next else { return Ok(()) };
        after = Some(next);
    }
}

/// It prints as it goes, so that any number of them fits in memory.
async fn list(holder: &Holder<'_>, indexes: &[&str], listing: Listing<'_>) -> Outcome {
    let (mut shown, mut has_more, is_json) = (0, false, listing.format.json);
    let mut opening = r#"{"documents":["#;
    for index in indexes {
        let show = |Parked { id, reason }| {
            has_more = listing.limit == Some(shown);
            if has_more {
                return Ok(false);
            }
            shown += 1;
            print(if is_json {
                let document = json!({ "index": index, "id": id, "reason": reason });
                format!("{}{document}", std::mem::replace(&mut opening, ","))
            } else {
                format!("{index}\t{}\t{}\n", printable(&id), printable(&reason))
            })?;
            Ok(true)
        };
        visit(holder, index, &listing, show).await?;
    }
    if is_json {
        print(format!("{}],\"more\":{has_more}}}\n", if shown == 0 { opening } else { "" }))?;
    } else if has_more {
        eprintln!("There are more; name the index, and pass the last id as --after.");
    } else if shown == 0 {
        eprintln!("No parked documents.");
    }
    Ok(if shown > 0 || has_more { Exit::Flawed } else { Exit::Fine })
}

async fn replay(
    client: &Client<'_>,
    indexes: &[&str],
    selection: &Selection,
    format: Format,
) -> Outcome {
    let (mut replayed, mut affected) = (0, Vec::new());
    for &index in indexes {
        if let count @ 1.. = client.change_parked(index, "replay", selection).await? {
            replayed += count;
            affected.push(index.to_owned());
        }
    }
    let mut still_parked = 0;
    if !affected.is_empty() {
        require_caught_up(&client.wait(affected.clone(), None).await?)?;
    }
    let ids = selection.ids.as_deref().unwrap_or_default();
    let (holder, listing) =
        (Holder::Service(client.clone()), Listing { ids, after: None, limit: None, format });
    for index in &affected {
        let count = |_| {
            still_parked += 1;
            Ok(true)
        };
        visit(&holder, index, &listing, count).await?;
    }
    print(match (format.json, still_parked) {
        (true, _) => json_line(&json!({ "replayed": replayed, "still_parked": still_parked })),
        (false, 0) => format!("Replayed {replayed}.\n"),
        (false, _) => {
            format!("Replayed {replayed}; {still_parked} still parked, see `rea dead list`.\n")
        }
    })?;
    Ok(if still_parked > 0 { Exit::Flawed } else { Exit::Fine })
}
