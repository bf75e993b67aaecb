//! `rea demo`: a shop in a temporary folder, which an ordinary SQLite connection keeps changing.

use std::path::Path;
use std::time::Duration;

use rea_sync::{Config, Script, StartOptions};
use rusqlite::Connection;

use super::run::{serve, start, stop_signal};
use crate::arguments::ConfigFile;
use crate::output::{Failure, Outcome, failed, print};

const TRADE_EVERY: Duration = Duration::from_millis(500);

pub async fn demo() -> Outcome {
    let stop = stop_signal()?;
    let folder = tempfile::Builder::new().prefix("rea-demo-").tempdir().map_err(cannot)?;
    let (file, database) = (folder.path().join("rea.toml"), folder.path().join("shop.db"));
    std::fs::write(&file, include_str!("demo.toml")).map_err(cannot)?;
    let shop = Connection::open(&database).map_err(cannot)?;
    shop.execute_batch(include_str!("shop.sql")).map_err(cannot)?;

    let config = Config::load(&file)?;
    for script in Script::setup(&config, false).await? {
        script.apply().await?;
    }
    let (service, server) = start(&config, StartOptions::default()).await?;
    service.wait(&[]).await?;
    print(invitation(&server.page_with_token(), &file, &database))?;

    // It ends with the process.
    std::thread::spawn(move || {
        loop {
            std::thread::sleep(TRADE_EVERY);
            // A turn is skipped while the user's own shell holds the database.
            if shop.execute_batch(include_str!("trade.sql")).is_err() && !shop.is_autocommit() {
                let _ = shop.execute_batch("ROLLBACK");
            }
        }
    });
    serve(&service, server, ConfigFile { config: file, only: Vec::new() }, stop).await
}

fn cannot(error: impl std::fmt::Display) -> Failure {
    failed(format!("the demo's shop cannot be made in the temporary folder: {error}"))
}

fn invitation(page: &str, config: &Path, database: &Path) -> String {
    let rea = std::env::args().next().unwrap_or("rea".into());
    let (config, database) = (config.display(), database.display());
    format!(
        "\nA small shop is trading in SQLite, and rea keeps it searchable. Open:\n\n  {page}\n\n\
         Or, from another terminal:\n\n  \
         sqlite3 -cmd '.timeout 5000' {database} \"UPDATE brand SET name = 'Zebra' WHERE id = 1\"\n  \
         {rea} --config {config} search products zebra\n\n\
         Ctrl-C stops the demo and removes its files.\n"
    )
}
