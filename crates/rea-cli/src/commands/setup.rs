//! `rea setup` and `rea teardown`. The statements go to standard output, all else to standard error.

use rea_sync::Script;
use serde_json::json;

use crate::arguments::Consent;
use crate::output::{Exit, Failure, Outcome, json_line, print};

/// `state` says what is true of each source afterwards.
pub async fn apply(scripts: &[Script], consent: Consent, state: &str) -> Outcome {
    let needed: Vec<_> = scripts.iter().filter(|script| !script.statements().is_empty()).collect();
    let shown = if consent.format.json {
        let sources = scripts
            .iter()
            .map(|script| json!({ "name": script.source(), "statements": script.statements() }));
        print(json_line(&json!({ "sources": sources.collect::<Vec<_>>() })))
    } else {
        print(needed.iter().map(ToString::to_string).collect::<String>())
    };
    // A reader that leaves early must not make this end well with nothing applied.
    if !matches!(shown, Err(Failure::ReaderLeft)) {
        shown?;
    }
    if consent.print {
        return Ok(Exit::Fine);
    }
    if !needed.is_empty() && !consent.yes && !agrees() {
        return Err(Failure::Said(
            Exit::Usage,
            "nothing was changed; answer `y`, or pass --yes".into(),
        ));
    }
    for script in scripts {
        script.apply().await?;
        eprintln!("Source `{}` {state}.", script.source());
    }
    Ok(Exit::Fine)
}

fn agrees() -> bool {
    eprint!("Apply these statements? [y/N] ");
    let mut answer = String::new();
    std::io::stdin().read_line(&mut answer).is_ok()
        && matches!(answer.trim().to_lowercase().as_str(), "y" | "yes")
}
