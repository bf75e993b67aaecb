//! Random transactions and SIGKILL, against documents that the test works out by itself.

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;
use rusqlite::Connection;
use rusqlite::types::Value as Cell;
use serde_json::{Value, json};

use crate::support::*;

const SCHEMA: &str = "
    CREATE TABLE artist (id INTEGER PRIMARY KEY, name TEXT);
    CREATE TABLE genre (code TEXT PRIMARY KEY, name TEXT);
    CREATE TABLE album (id INTEGER PRIMARY KEY, name TEXT, artist_id INT REFERENCES artist, hidden INT);
    CREATE TABLE track (id INTEGER PRIMARY KEY, name TEXT UNIQUE, album_id INT REFERENCES album, genre TEXT REFERENCES genre, seconds INT);
    CREATE TABLE list (id INTEGER PRIMARY KEY, name TEXT);
    CREATE TABLE listed (list_id INT REFERENCES list, track_id INT REFERENCES track, PRIMARY KEY (list_id, track_id)) WITHOUT ROWID;
    CREATE INDEX track_album ON track (album_id);
";

const INDEXES: &str = r#"
    [index.main]
    table = "album"
    fields = ["name"]
    where = "hidden > 0"
    one.artist = { table = "artist", fields = ["name"] }
    [index.main.many.tracks]
    table = "track"
    fields = ["id", "name"]
    computed = { minutes = "seconds / 60" }
    where = "seconds >= 60"
    order_by = "seconds DESC"
    one.genre = { table = "genre", fields = ["name"] }
    many.lists = { table = "list", through = "listed", fields = ["name"] }

    [index.listings]
    table = "listed"
    fields = []
    one.list = { table = "list", fields = ["name"] }
"#;

/// Each table with its columns; the first identifies a row, or a few.
const TABLES: [(&str, &[&str]); 6] = [
    ("artist", &["id", "name"]),
    ("genre", &["code", "name"]),
    ("album", &["id", "name", "artist_id", "hidden"]),
    ("track", &["id", "name", "album_id", "genre", "seconds"]),
    ("list", &["id", "name"]),
    ("listed", &["track_id", "list_id"]),
];

/// From small ranges, so that links meet and keys collide.
fn random_value(table: &str, column: &str, random: &mut Rng) -> String {
    match (table, column) {
        (_, "artist_id" | "album_id" | "genre") if random.u8(..10) == 0 => "NULL".into(),
        (_, "name") => format!("'name {}'", random.u16(..2_000)),
        (_, "code" | "genre") => format!("'g:{}'", random.u8(..6)),
        (_, "hidden") => random.u8(..5).to_string(),
        (_, "seconds") | ("track", "id") | (_, "track_id") => random.u16(..400).to_string(),
        ("album", "id") | (_, "album_id") => random.u8(..120).to_string(),
        _ => random.u8(..12).to_string(),
    }
}

fn random_statement(random: &mut Rng, only_inserts: bool) -> String {
    let (table, columns) = TABLES[[0, 1, 2, 2, 2, 3, 3, 3, 3, 4, 5, 5][random.usize(..12)]];
    let row = format!("{} = {}", columns[0], random_value(table, columns[0], random));
    match if only_inserts { 0 } else { random.u8(..10) } {
        0..4 => {
            let values: Vec<_> =
                columns.iter().map(|column| random_value(table, column, random)).collect();
            format!("REPLACE INTO {table} ({}) VALUES ({});", columns.join(", "), values.join(", "))
        }
        4..9 => {
            let column = columns[random.usize(..columns.len())];
            format!(
                "UPDATE OR REPLACE {table} SET {column} = {} WHERE {row};",
                random_value(table, column, random)
            )
        }
        _ => format!("DELETE FROM {table} WHERE {row};"),
    }
}

fn rows(database: &Connection, table: &str) -> Vec<Value> {
    let columns = TABLES.iter().find(|(name, _)| *name == table).unwrap().1;
    let cell = |cell| match cell {
        Cell::Integer(number) => json!(number),
        Cell::Text(text) => json!(text),
        _ => Value::Null,
    };
    let mut statement = database.prepare(&format!("SELECT * FROM {table} ORDER BY 1")).unwrap();
    let rows = statement.query_map([], |row| {
        Ok(columns.iter().map(|name| (*name, cell(row.get(*name).unwrap()))).collect())
    });
    rows.unwrap().map(Result::unwrap).collect()
}

/// Both indexes, by nested loops over whole tables.
fn expected(database: &Connection) -> [Value; 2] {
    let all: BTreeMap<_, _> =
        TABLES.iter().map(|(table, _)| (*table, rows(database, table))).collect();
    let matching = |table: &str, column: &'static str, value: Value| {
        all[table].iter().filter(move |row| row[column] == value)
    };
    let named = |table, column, value: &Value| {
        matching(table, column, value.clone()).map(|row| json!({ "name": row["name"] })).next()
    };
    let seconds = |track: &Value| track["seconds"].as_i64().unwrap();
    let track = |track: &Value| {
        let lists = matching("listed", "track_id", track["id"].clone())
            .filter_map(|link| named("list", "id", &link["list_id"]));
        json!({
            "id": track["id"], "name": track["name"], "minutes": seconds(track) / 60,
            "genre": named("genre", "code", &track["genre"]), "lists": lists.collect::<Vec<_>>(),
        })
    };
    let album = |album: &Value| {
        let mut tracks: Vec<_> = matching("track", "album_id", album["id"].clone())
            .filter(|t| seconds(t) >= 60)
            .collect();
        tracks.sort_by_key(|track| -seconds(track));
        let tracks: Vec<_> = tracks.into_iter().map(track).collect();
        (
            album["id"].to_string(),
            json!({ "name": album["name"], "artist": named("artist", "id", &album["artist_id"]), "tracks": tracks }),
        )
    };
    let listing = |link: &Value| {
        (
            format!("{}:{}", link["list_id"], link["track_id"]),
            json!({ "list": named("list", "id", &link["list_id"]) }),
        )
    };
    [
        all["album"].iter().filter(|album| album["hidden"] != 0).map(album).collect(),
        all["listed"].iter().map(listing).collect(),
    ]
}

fn run(seed: u64) {
    let mut random = Rng::with_seed(seed);
    let filling: String = (0..1_500).map(|_| random_statement(&mut random, true)).collect();
    let site = Site::new(
        &format!("PRAGMA foreign_keys = OFF; BEGIN; {SCHEMA} {filling} COMMIT;"),
        INDEXES,
    );
    let database = site.connect();
    database.execute_batch("PRAGMA foreign_keys = OFF; PRAGMA synchronous = OFF").unwrap();
    let transact = |count: u32, random: &mut Rng| {
        for _ in 0..count {
            let statements: String =
                (0..random.u8(1..5)).map(|_| random_statement(random, false)).collect();
            let end = if random.u8(..8) == 0 { "ROLLBACK" } else { "COMMIT" };
            database.execute_batch(&format!("BEGIN IMMEDIATE; {statements} {end}")).unwrap();
            std::thread::sleep(Duration::from_millis(random.u64(..12)));
        }
    };
    for life in 1..=24 {
        let running = site.spawn(&[]);
        transact(random.u32(..30), &mut random);
        // A later change to the same document would hide a lost one, so it is checked often.
        if life % 4 == 0 {
            site.wait();
            assert_eq!(
                [site.dump("main"), site.dump("listings")],
                expected(&database),
                "seed {seed}, life {life}"
            );
        }
        drop(running);
        transact(random.u32(..3), &mut random);
    }
    assert_eq!([site.synced(), site.dump("listings")], expected(&database), "seed {seed}");
    // A reload would hide lost changes too.
    assert!(!site.read("run.log").contains("may have been missed"), "seed {seed}");
}

#[test]
fn the_indexes_end_equal_to_the_database_whenever_the_process_is_killed() {
    let seeds = std::env::var("REA_SEEDS").map_or(4, |seeds| seeds.parse().unwrap());
    (0..seeds).for_each(run);
}

#[test]
fn a_full_load_goes_on_from_where_it_was_killed() {
    const ALBUMS_IN_ALL: u64 = 400_002;
    let site = Site::new(
        &format!("{MUSIC} {}", more_albums(400_000)),
        "[index.main]\ntable = 'album'\nfields = []",
    );
    let running = site.spawn(&[]);
    let backlog = || site.status()["backlog"].as_u64().unwrap();
    eventually(|| site.status()["documents"] != 0 && backlog() < ALBUMS_IN_ALL - 1_000);
    let left = backlog();
    drop(running);

    let _running = site.spawn(&[]);
    assert!(backlog() <= left);
    site.wait();
    assert_eq!(site.search("main", "*").0, ALBUMS_IN_ALL);
    assert_eq!(site.read("run.log").matches("loading every document").count(), 1);
}
