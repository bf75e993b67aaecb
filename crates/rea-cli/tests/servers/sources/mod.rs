//! What must hold alike on PostgreSQL, MySQL and MariaDB.

mod first_use;
mod keys;
mod relations;
mod values;

pub const MUSIC: &str = "
    CREATE TABLE artist (id INT PRIMARY KEY, name TEXT);
    CREATE TABLE album (id INT PRIMARY KEY, title TEXT, plays INT, artist_id INT, FOREIGN KEY (artist_id) REFERENCES artist (id));
    CREATE TABLE track (id INT PRIMARY KEY, name TEXT, album_id INT, FOREIGN KEY (album_id) REFERENCES album (id) ON DELETE CASCADE);
    CREATE INDEX album_artist ON album (artist_id);
    CREATE INDEX track_album ON track (album_id);
    INSERT INTO artist VALUES (1, 'Ada'), (2, 'Bo');
    INSERT INTO album VALUES (1, 'First', 0, 1), (2, 'Second', 0, 2);
    INSERT INTO track VALUES (1, 'one', 1), (2, 'two', 1), (3, 'three', 2);
";

/// The names of the tracks of a document of `ALBUMS`.
pub fn tracks(album: &serde_json::Value) -> Vec<&str> {
    album["tracks"]
        .as_array()
        .unwrap()
        .iter()
        .map(|track| track["name"].as_str().unwrap())
        .collect()
}
