//! An application that embeds rea. It builds its documents with a function, and hears of row changes
//! on its own bus.
//!
//! Run it with `cargo run -p rea-sync --example own_builder`.

use std::collections::HashMap;
use std::error::Error;
use std::path::Path;

use rea_bus::Bus;
use rea_sync::sink::{Ids, Page};
use rea_sync::{
    Changes, Config, DataDir, FunctionError, Functions, Lead, RowChange, Script, Service,
};
use rusqlite::{Connection, OptionalExtension};
use serde::Serialize;
use tokio::task::spawn_blocking;

const CONFIG: &str = r#"
    [source.shop]
    url = "sqlite:shop.db"

    [index.listings]
    pull = { function = true }
    [[index.listings.watch]]
    table = "listing"
"#;

#[derive(Serialize)]
struct Listing {
    title: String,
    /// What only the application knows.
    badge: &'static str,
}

/// `None` deletes a document.
fn build(
    database: &Path,
    ids: Vec<String>,
) -> Result<HashMap<String, Option<Listing>>, FunctionError> {
    let connection = Connection::open(database)?;
    let mut query = connection.prepare("SELECT title, price FROM listing WHERE id = ?")?;
    let listing = |row: &rusqlite::Row<'_>| {
        let badge = if row.get::<_, u32>(1)? < 100 { "bargain" } else { "regular" };
        Ok(Listing { title: row.get(0)?, badge })
    };
    ids.into_iter().map(|id| Ok((id.clone(), query.query_row([id], listing).optional()?))).collect()
}

/// A page of ids, for full loads and verification.
fn list(database: &Path, after: Option<String>) -> Result<Ids, FunctionError> {
    let connection = Connection::open(database)?;
    let mut query =
        connection.prepare("SELECT id FROM listing WHERE id > ? ORDER BY id LIMIT 1000")?;
    let ids = query.query_map([after.unwrap_or_default()], |row| row.get(0))?;
    let ids: Vec<String> = ids.collect::<Result<_, _>>()?;
    Ok(Ids { next: ids.last().cloned(), ids })
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let folder = tempfile::tempdir()?;
    let database = folder.path().join("shop.db");
    let shop = Connection::open(&database)?;
    shop.execute_batch(
        "CREATE TABLE listing (id TEXT PRIMARY KEY NOT NULL, title TEXT, price INTEGER);
         INSERT INTO listing VALUES ('lamp', 'Brass lamp', 40), ('desk', 'Oak desk', 300)",
    )?;
    let config = Config::parse(CONFIG, &folder.path().join("rea.toml"))?;
    for script in Script::setup(&config, false).await? {
        script.apply().await?;
    }

    let (to_build, to_list) = (database.clone(), database);
    let functions = Functions::default()
        .documents("listings", move |wanted| {
            let database = to_build.clone();
            async move { spawn_blocking(move || build(&database, wanted.ids)).await? }
        })
        .ids("listings", move |after| {
            let database = to_list.clone();
            async move { spawn_blocking(move || list(&database, after)).await? }
        });
    let lead = Lead::take(&config, DataDir::lock(&config)?).await?;
    let service = Service::start_with(&config, lead, Default::default(), functions).await?;

    let bus = Bus::new();
    let mut changes = bus.subscribe::<RowChange>("change.shop.listing").stream()?;
    tokio::spawn(Changes::open(&config, "shop").await?.publish_on(bus.clone()));

    shop.execute("UPDATE listing SET price = 90 WHERE id = 'desk'", [])?;
    let change = changes.recv().await?.into_payload();
    println!("heard: {} of {} in {}", change.kind, change.content["id"], change.table);

    service.wait(&[]).await?;
    let found =
        service.reader("listings")?.search("bargain", Page { offset: 0, limit: 10 }).await?;
    found.hits.iter().for_each(|hit| println!("found: {}", hit.doc));
    assert_eq!(found.total, 2);
    service.stop().await;
    Ok(())
}

#[test]
fn it_hears_the_change_and_finds_both_bargains() {
    main().unwrap();
}
