//! `rea search` and `rea dump`. Both read the index itself, so the service need not be running.

use std::io::IsTerminal;

use rea_sync::sink::{Hit, Page};
use rea_sync::{Config, DataDir};
use serde_json::Value;

use crate::arguments::Search;
use crate::output::{Exit, Outcome, json_line, print, printable};
use crate::progress::Countdown;

const DUMP_PAGE: usize = 4_096;
const SHOWN_ITEMS: usize = 3;
const SHOWN_LETTERS: usize = 160;

pub async fn search(
    config: &Config,
    Search { index, query, more, limit, offset, format }: Search,
) -> Outcome {
    let query = [vec![query], more].concat().join(" ");
    let found = DataDir::read_index(config, &index)?.search(&query, Page { offset, limit }).await?;
    if format.json {
        return print(json_line(&found)).map(|()| Exit::Fine);
    }
    let words: Vec<_> = query
        .split(|letter: char| !letter.is_alphanumeric())
        .filter(|w| !w.is_empty())
        .map(str::to_lowercase)
        .collect();
    let for_a_person = std::io::stdout().is_terminal();
    let show = |hit: &Hit| match serde_json::from_str(hit.doc.get()) {
        Ok(Value::Object(fields)) if for_a_person => {
            let lines = fields.iter().map(|(name, value)| {
                format!("  {}: {}\n", printable(name), outline(value, &words))
            });
            format!("{}\n{}\n", printable(&hit.id), lines.collect::<String>())
        }
        _ => format!("{}\t{}\n", printable(&hit.id), hit.doc),
    };
    print(found.hits.iter().map(show).collect::<String>())?;
    let (shown, total) = (offset + found.hits.len(), found.total);
    let next = if (shown as u64) < total {
        format!("; for more, pass --offset {shown}")
    } else {
        String::new()
    };
    eprintln!("{} of {total} matching documents{next}", found.hits.len());
    Ok(Exit::Fine)
}

/// A field in a few lines. Of a long array, the items that hold most of the query's words.
fn outline(value: &Value, words: &[String]) -> String {
    let line = |value: &Value| {
        let text = printable(&value.as_str().map_or_else(|| value.to_string(), String::from));
        match text.char_indices().nth(SHOWN_LETTERS) {
            Some((end, _)) => format!("{}...", &text[..end]),
            None => text,
        }
    };
    let Some(items) = value.as_array().filter(|items| items.iter().any(Value::is_object)) else {
        return line(value);
    };
    let mut best: Vec<_> = items.iter().collect();
    best.sort_by_cached_key(|item| {
        let text = item.to_string().to_lowercase();
        words.iter().filter(|word| !text.contains(*word)).count()
    });
    let shown: String =
        best.iter().take(SHOWN_ITEMS).map(|item| format!("\n    {}", line(item))).collect();
    format!("{} of {}{shown}", items.len().min(SHOWN_ITEMS), items.len())
}

pub async fn dump(config: &Config, index: &str) -> Outcome {
    let reader = DataDir::read_index(config, index)?;
    let mut left = reader.count().await?;
    let (mut progress, mut after) = (Countdown::new(left), None);
    loop {
        let mut page = reader.documents(after.as_deref(), DUMP_PAGE).await?;
        print(page.iter().map(json_line).collect::<String>())?;
        left = left.saturating_sub(page.len() as u64);
        progress.update(index, left);
        let Some(last) = page.pop() else { return Ok(Exit::Fine) };
        after = Some(last.id);
    }
}
