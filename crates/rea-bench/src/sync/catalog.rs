//! The catalog: albums, each with its artist and five tracks with their genre.

use anyhow::ensure;
use fastrand::Rng;
use rea_sync::{Config, DataDir, Script, Service};
use rusqlite::Connection;
use tempfile::TempDir;

pub const INDEX: &str = "albums";
pub const TRACKS_PER_ALBUM: u32 = 5;
/// So that renaming one touches a tenth of the albums.
pub const GENRES: u32 = 10;
const VOCABULARY: usize = 50_000;

/// Each after those that it refers to.
pub const TABLES: [&str; 4] = ["artist", "genre", "album", "track"];

/// In the SQL that all three databases share.
pub const SCHEMA: &str = "
    CREATE TABLE artist (artist_id INTEGER PRIMARY KEY, name TEXT);
    CREATE TABLE genre (genre_id INTEGER PRIMARY KEY, name TEXT);
    CREATE TABLE album (
        album_id INTEGER PRIMARY KEY, title TEXT, artist_id INTEGER,
        FOREIGN KEY (artist_id) REFERENCES artist (artist_id)
    );
    CREATE TABLE track (
        track_id INTEGER PRIMARY KEY, name TEXT, milliseconds INTEGER, unit_price NUMERIC(4, 2),
        album_id INTEGER, genre_id INTEGER,
        FOREIGN KEY (album_id) REFERENCES album (album_id),
        FOREIGN KEY (genre_id) REFERENCES genre (genre_id)
    );
    CREATE INDEX album_artist ON album (artist_id);
    CREATE INDEX track_album ON track (album_id);
    CREATE INDEX track_genre ON track (genre_id);
";

pub const RENAME_TRACK: &str = "UPDATE track SET name = ? WHERE track_id = ?";

/// The index's part of `rea.toml`, with any further `settings` of its own.
pub fn definition(index: &str, settings: &str) -> String {
    format!(
        r#"
        [index.{index}]
        table = "album"
        fields = ["album_id", "title"]
        {settings}
        [index.{index}.one.artist]
        table = "artist"
        fields = ["name"]
        [index.{index}.many.tracks]
        table = "track"
        fields = ["track_id", "name", "milliseconds", "unit_price"]
        [index.{index}.many.tracks.one.genre]
        table = "genre"
        fields = ["name"]
        "#
    )
}

/// The same documents by another way, to check rea's against.
const DOCUMENTS: &str = "
    SELECT CAST(album_id AS TEXT), json_object('album_id', album_id, 'title', title,
        'artist', json_object('name', (SELECT name FROM artist WHERE artist_id = album.artist_id)),
        'tracks', json((
            SELECT json_group_array(json_object('track_id', track_id, 'name', name,
                'milliseconds', milliseconds, 'unit_price', unit_price,
                'genre', json_object('name', (SELECT name FROM genre WHERE genre_id = track.genre_id))))
            FROM track WHERE album_id = album.album_id)))
    FROM album ORDER BY album_id
";

/// Ids with their JSON, as this connection sees them.
pub fn documents(connection: &Connection) -> anyhow::Result<Vec<(String, String)>> {
    Ok(connection
        .prepare(DOCUMENTS)?
        .query_map([], |row| row.try_into())?
        .collect::<Result<_, _>>()?)
}

pub struct Catalog {
    pub folder: TempDir,
    pub albums: u32,
}

impl Catalog {
    pub fn create(albums: u32) -> anyhow::Result<Self> {
        let catalog = Self { folder: TempDir::new()?, albums };
        let config =
            format!("[source.catalog]\nurl = 'sqlite:catalog.db'{}", definition(INDEX, ""));
        std::fs::write(catalog.folder.path().join("rea.toml"), config)?;
        let mut random = Rng::with_seed(1);
        let word = |_| (0..random.usize(3..10)).map(|_| random.lowercase()).collect();
        let vocabulary: Vec<String> = (0..VOCABULARY).map(word).collect();
        // As in real text, the nth word is about a nth as common as the first.
        let words = |count: usize, random: &mut Rng| {
            let word = |_| &*vocabulary[(VOCABULARY as f64).powf(random.f64()) as usize - 1];
            (0..count).map(word).collect::<Vec<_>>().join(" ")
        };

        let mut connection = catalog.connect()?;
        connection.execute_batch("PRAGMA journal_mode = WAL")?;
        connection.execute_batch(SCHEMA)?;
        let rows = connection.transaction()?;
        let artists = albums / 10;
        for id in 0..artists {
            rows.prepare_cached("INSERT INTO artist VALUES (?, ?)")?
                .execute((id, words(2, &mut random)))?;
        }
        for id in 0..GENRES {
            rows.execute("INSERT INTO genre VALUES (?, ?)", (id, words(1, &mut random)))?;
        }
        for id in 0..albums {
            let album = (id, words(3, &mut random), random.u32(..artists));
            rows.prepare_cached("INSERT INTO album VALUES (?, ?, ?)")?.execute(album)?;
            for nth in 0..TRACKS_PER_ALBUM {
                let (length, price) =
                    (random.u32(90_000..420_000), [0.99, 1.29, 1.99][random.usize(..3)]);
                let track = (
                    id * TRACKS_PER_ALBUM + nth,
                    words(3, &mut random),
                    length,
                    price,
                    id,
                    id % GENRES,
                );
                rows.prepare_cached("INSERT INTO track VALUES (?, ?, ?, ?, ?, ?)")?
                    .execute(track)?;
            }
        }
        rows.commit()?;
        Ok(catalog)
    }

    pub fn connect(&self) -> rusqlite::Result<Connection> {
        Connection::open(self.folder.path().join("catalog.db"))
    }

    pub fn documents(&self) -> anyhow::Result<Vec<(String, String)>> {
        documents(&self.connect()?)
    }

    /// A configuration whose database is set up and whose `data_dir` is empty.
    pub async fn fresh_config(&self) -> anyhow::Result<Config> {
        let config = Config::load(&self.folder.path().join("rea.toml"))?;
        if config.data_dir.exists() {
            std::fs::remove_dir_all(&config.data_dir)?;
        }
        for script in Script::setup(&config, false).await? {
            script.apply().await?;
        }
        Ok(config)
    }

    /// Starts the service, and returns when every album is searchable.
    pub async fn load(config: &Config) -> anyhow::Result<Service> {
        let service = Service::start(config, DataDir::lock(config)?, Default::default()).await?;
        ensure!(service.wait(&[]).await?, "the index did not catch up");
        Ok(service)
    }

    pub async fn verify(&self, service: &Service) -> anyhow::Result<()> {
        let mut expected = self.documents()?;
        expected.sort();
        let (reader, mut after) = (service.reader(INDEX)?, None);
        ensure!(
            reader.count().await? == expected.len() as u64,
            "the index has the wrong number of documents"
        );
        for page in expected.chunks(4_096) {
            let found = reader.documents(after, page.len()).await?;
            let found = found.iter().map(|found| (&*found.id, found.doc.get()));
            ensure!(
                found.eq(page.iter().map(|(id, json)| (&**id, &**json))),
                "the index differs from the database"
            );
            after = page.last().map(|(id, _)| &**id);
        }
        Ok(())
    }
}
