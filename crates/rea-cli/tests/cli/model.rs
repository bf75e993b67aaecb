//! Random transactions on a small shop, and the documents that should come of them.

use std::collections::BTreeMap;

use fastrand::Rng;
use serde_json::{Value, json};

/// Any of the databases takes it. It has no foreign keys, so that links may dangle.
pub const SCHEMA: &str = "
    CREATE TABLE artist (id INTEGER PRIMARY KEY, name TEXT);
    CREATE TABLE genre (code VARCHAR(8) PRIMARY KEY, name TEXT);
    CREATE TABLE album (id INTEGER PRIMARY KEY, name TEXT, artist_id INT, hidden INT);
    CREATE TABLE track (id INTEGER PRIMARY KEY, name TEXT, album_id INT, genre VARCHAR(8), seconds INT);
    CREATE TABLE list (id INTEGER PRIMARY KEY, name TEXT);
    CREATE INDEX track_album ON track (album_id);
    CREATE TABLE listed (list_id INT, track_id INT, PRIMARY KEY (list_id, track_id))
";

pub const INDEXES: &str = r#"
    [index.main]
    table = "album"
    fields = ["name"]
    where = "hidden > 0"
    one.artist = { table = "artist", on = { artist_id = "id" }, fields = ["name"] }
    [index.main.many.tracks]
    table = "track"
    on = { id = "album_id" }
    fields = ["id", "name"]
    computed = { rest = "seconds % 60" }
    where = "seconds >= 60"
    order_by = "seconds DESC"
    one.genre = { table = "genre", on = { genre = "code" }, fields = ["name"] }
    [index.main.many.tracks.many.lists]
    table = "list"
    through = "listed"
    on = { id = "track_id" }
    through_on = { list_id = "id" }
    fields = ["name"]

    [index.listings]
    table = "listed"
    fields = []
    one.list = { table = "list", on = { list_id = "id" }, fields = ["name"] }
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

/// With `replaces`, SQLite's way of overwriting the rows that a statement collides with. Without,
/// an update that collides fails.
pub fn random_statement(random: &mut Rng, only_inserts: bool, replaces: bool) -> String {
    let (table, columns) = TABLES[[0, 1, 2, 2, 2, 3, 3, 3, 3, 4, 5, 5][random.usize(..12)]];
    let values = Vec::from_iter(columns.iter().map(|column| random_value(table, column, random)));
    let equal = |nth: usize| format!("{} = {}", columns[nth], values[nth]);
    let row = format!("INTO {table} ({}) VALUES ({});", columns.join(", "), values.join(", "));
    match if only_inserts { 0 } else { random.u8(..10) } {
        0..4 if replaces => format!("REPLACE {row}"),
        0..4 => {
            let key =
                if table == "listed" { format!("{} AND {}", equal(0), equal(1)) } else { equal(0) };
            format!("DELETE FROM {table} WHERE {key}; INSERT {row}")
        }
        4..9 => {
            let column = columns[random.usize(..columns.len())];
            let (value, or) =
                (random_value(table, column, random), if replaces { "OR REPLACE" } else { "" });
            format!("UPDATE {or} {table} SET {column} = {value} WHERE {};", equal(0))
        }
        _ => format!("DELETE FROM {table} WHERE {};", equal(0)),
    }
}

/// A few statements between `BEGIN` and, most often, `COMMIT`.
pub fn random_transaction(random: &mut Rng, replaces: bool) -> String {
    let statements: String =
        (0..random.u8(1..5)).map(|_| random_statement(random, false, replaces)).collect();
    let end = if random.u8(..8) == 0 { "ROLLBACK" } else { "COMMIT" };
    format!("BEGIN{}; {statements} {end}", if replaces { " IMMEDIATE" } else { "" })
}

pub fn seeds(by_default: u64) -> std::ops::Range<u64> {
    0..std::env::var("REA_SEEDS").map_or(by_default, |seeds| seeds.parse().unwrap())
}

/// Both indexes, by nested loops over whole tables. `query` gives rows of texts.
pub fn expected(query: impl Fn(&str) -> Vec<Vec<Option<String>>>) -> [Value; 2] {
    let cell = |text: Option<String>| {
        text.map_or(Value::Null, |text| {
            text.parse::<i64>().map_or_else(|_| json!(text), Value::from)
        })
    };
    let rows = |table: &str, columns: &[&str]| -> Vec<Value> {
        let found = query(&format!("SELECT {} FROM {table} ORDER BY 1, 2", columns.join(", ")));
        let row = |row: Vec<_>| columns.iter().copied().zip(row.into_iter().map(cell)).collect();
        found.into_iter().map(row).collect()
    };
    let all: BTreeMap<_, _> =
        TABLES.iter().map(|(table, columns)| (*table, rows(table, columns))).collect();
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
            "id": track["id"], "name": track["name"], "rest": seconds(track) % 60,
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
