//! `rea verify`.

use std::fmt::Write;

use rea_sync::{Config, Findings, Verification, VerifyOptions};

use super::run::through_a_service;
use crate::arguments::Verify;
use crate::output::{Exit, Outcome, json_line, print};

pub async fn verify(
    config: &Config,
    Verify { index, repair, force, rate, format }: Verify,
) -> Outcome {
    let (options, if_stopped) =
        (VerifyOptions { repair, force, rate }, "stopped before it had compared all");
    let found: Verification = through_a_service(config, &index, if_stopped, async |client| {
        client.job(&index, "verify", &options).await
    })
    .await?;
    print(if format.json { json_line(&found) } else { describe(&index, &found, repair) })?;
    let is_right = (found.repaired || found.differences() == 0) && found.parked == 0;
    Ok(if is_right { Exit::Fine } else { Exit::Flawed })
}

fn describe(index: &str, found: &Verification, repairs: bool) -> String {
    let Verification { compared, missing, stale, orphaned, parked, seconds, .. } = found;
    let mut text =
        format!("Compared {compared} documents of `{index}` with their rows in {seconds:.1} s.\n");
    for (kind, Findings { count, ids }) in
        [("missing", missing), ("stale", stale), ("orphaned", orphaned)]
    {
        if *count > 0 {
            let shown = Vec::from_iter(ids.iter().map(|id| format!("{id:?}"))).join(", ");
            let more = if *count > ids.len() as u64 { ", …" } else { "" };
            let _ = writeln!(text, "{count} {kind}: {shown}{more}");
        }
    }
    let _ = match &found.held_back {
        Some(reason) => writeln!(text, "The others are repaired, but {reason}."),
        None if found.differences() == 0 => writeln!(text, "None is missing, stale or orphaned."),
        None if found.repaired => writeln!(text, "They are repaired."),
        None if repairs => writeln!(text, "They are repaired, but for those that were parked."),
        None => writeln!(text, "`rea verify {index} --repair` mends them."),
    };
    if *parked > 0 {
        let _ = writeln!(text, "{parked} documents are parked; see `rea dead list`.");
    }
    text
}
