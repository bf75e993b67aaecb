//! MySQL and MariaDB as sources.

/// A test for each of the three servers, which it shares with other tests.
macro_rules! on_all {
    ($test:ident) => {
        crate::support::on_each!(shared $test: mysql, mysql9, mariadb);
    };
}

mod binlog_files;
mod changes;
mod check;
mod instance;
mod keys;
mod login;
mod replication;
mod schema;
mod tampering;
mod transactions;
mod values;
mod wire;

use serde_json::{Value, json};

use crate::support::{Database, Server, Site, numbers};

const MUSIC: &str = "
    CREATE TABLE artist (id INT PRIMARY KEY, name VARCHAR(40), plays INT);
    CREATE TABLE album (id INT PRIMARY KEY, title VARCHAR(40), artist_id INT, plays INT,
        FOREIGN KEY (artist_id) REFERENCES artist (id) ON DELETE CASCADE ON UPDATE CASCADE);
    CREATE TABLE track (id INT PRIMARY KEY, name VARCHAR(40), album_id INT,
        FOREIGN KEY (album_id) REFERENCES album (id) ON DELETE CASCADE ON UPDATE CASCADE);
    INSERT INTO artist VALUES (1, 'Ada', 0), (2, 'Bo', 0);
    INSERT INTO album VALUES (1, 'First', 1, 0), (2, 'Second', 2, 0);
    INSERT INTO track VALUES (1, 'one', 1), (2, 'two', 1), (3, 'three', 2);
";

const NOTES: &str = "
    CREATE TABLE note (id INT PRIMARY KEY, body VARCHAR(2000), views INT);
    INSERT INTO note VALUES (1, 'a', 0), (2, 'b', 0);
";
const NOTE_INDEX: &str = "[index.main]\ntable = 'note'\nfields = ['body']\n";

/// A new database with this schema, and a folder for these indexes of it. They need no setup.
#[track_caller]
fn prepare(server: &Server, schema: &str, indexes: &str) -> (Database, Site) {
    let database = Database::create(server);
    let site = database.bare_site(schema, indexes);
    (database, site)
}

fn is_mariadb(server: &Server) -> bool {
    server.name == "mariadb"
}

/// What the index of notes must hold by now.
fn notes(database: &Database) -> Value {
    let rows = database.rows("SELECT id, body FROM note").into_iter();
    Value::Object(rows.map(|row| (row[0].clone().unwrap(), json!({ "body": row[1] }))).collect())
}

/// Runs these statements, and requires the running service to have the index of notes right.
#[track_caller]
fn assert_follows(database: &Database, site: &Site, statements: &str) {
    assert_eq!(database.after(site, statements), notes(database), "after {statements:.200}");
}

#[track_caller]
fn assert_no_warning(site: &Site) {
    let log = site.read("run.log");
    assert!(!log.contains("WARN"), "{log}");
}

/// Changes a note behind the binlog's back. The index has this only if the note is read again.
fn plant_marker(database: &Database, id: u32) {
    database.sql(&format!(
        "SET sql_log_bin = 0; UPDATE note SET body = 'marker' WHERE id = {id}; SET sql_log_bin = 1"
    ));
}
