//! `rea init`.

use std::fs::File;
use std::io::Write;
use std::path::Path;

use rea_sync::Config;

use crate::output::{Exit, Failure, Outcome, failed, print};

pub async fn init(path: &Path, url: &str, table: &str, force: bool) -> Outcome {
    let file = path.display();
    if path.exists() && !force {
        return Err(Failure::Said(
            Exit::Usage,
            format!("{file} exists; edit it, or pass --force to replace it"),
        ));
    }
    let text = rea_sync::starter(url, table, path.parent().unwrap_or(path)).await?;
    let mut options = File::options();
    // The URL may hold a password.
    #[cfg(unix)]
    if url.contains('@') {
        std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    }
    let created = options.write(true).create(true).truncate(true).open(path);
    created
        .and_then(|mut file| file.write_all(text.as_bytes()))
        .map_err(|error| failed(format!("{file} cannot be written: {error}")))?;
    let index = Config::load(path)?.index_names().collect::<String>();
    print(format!(
        "Wrote {file}, with the index `{index}`. Look it over, then:\n  \
         rea setup    # shows what the database needs, and asks\n  \
         rea run      # loads the index and keeps it current\n  \
         rea search {index} WORDS\n"
    ))?;
    Ok(Exit::Fine)
}
