//! A folder with a database and a configuration, and rea run in it.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Lines};
use std::path::PathBuf;
use std::process::{Child, ChildStdout, Command, Output, Stdio};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use reqwest::blocking::{Client, RequestBuilder};
use rusqlite::Connection;
use serde_json::Value;
use tempfile::TempDir;

/// Only a failing test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(60);
pub const PREAMBLE: &str = "listen = '127.0.0.1:0'\n[source.db]\nurl = 'sqlite:app.db'\n";

pub const MUSIC: &str = "
    CREATE TABLE artist (id INTEGER PRIMARY KEY, name TEXT);
    CREATE TABLE album (id INTEGER PRIMARY KEY, title TEXT, artist_id INTEGER REFERENCES artist);
    CREATE TABLE track (id INTEGER PRIMARY KEY, name TEXT, album_id INTEGER REFERENCES album ON DELETE CASCADE);
    CREATE INDEX album_artist ON album (artist_id);
    CREATE INDEX track_album ON track (album_id);
    INSERT INTO artist VALUES (1, 'Ada'), (2, 'Bo');
    INSERT INTO album VALUES (1, 'First', 1), (2, 'Second', 2);
    INSERT INTO track VALUES (1, 'one', 1), (2, 'two', 1), (3, 'three', 2);
";

pub const ALBUMS: &str = r#"
    [index.main]
    table = "album"
    fields = ["title"]
    [index.main.one.artist]
    table = "artist"
    fields = ["name"]
    [index.main.many.tracks]
    table = "track"
    fields = ["name"]
"#;

pub struct Site {
    pub folder: TempDir,
}

#[derive(Debug)]
pub struct Ran {
    pub code: i32,
    pub out: String,
    pub err: String,
}

impl From<Output> for Ran {
    fn from(output: Output) -> Self {
        let [out, err] =
            [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert!(!err.contains("panicked"), "{err}");
        Self { code: output.status.code().unwrap(), out, err }
    }
}

pub static HTTP: LazyLock<Client> =
    LazyLock::new(|| Client::builder().no_proxy().timeout(PATIENCE).build().unwrap());

/// Dropping it kills the process with SIGKILL.
pub struct Running(pub Child);

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

impl Running {
    pub fn signal(&self, name: &str) {
        let kill = format!("kill -{name} {}", self.0.id());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    }

    /// Stops it with SIGTERM, and returns its exit code.
    pub fn terminate(mut self) -> Option<i32> {
        self.signal("TERM");
        self.0.wait().unwrap().code()
    }
}

/// A running `rea changes`.
pub struct Changes {
    lines: Lines<BufReader<ChildStdout>>,
    _running: Running,
}

impl Changes {
    pub fn line(&mut self) -> String {
        self.lines.next().unwrap().unwrap()
    }
}

impl Site {
    pub fn empty() -> Self {
        Self { folder: TempDir::new().unwrap() }
    }

    /// Not yet set up.
    pub fn bare(schema: &str, indexes: &str) -> Self {
        let site = Self::empty();
        site.sql(schema);
        site.configure(indexes);
        site
    }

    pub fn new(schema: &str, indexes: &str) -> Self {
        let site = Self::bare(schema, indexes);
        site.ok(&["setup", "--yes"]);
        site
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, text: impl AsRef<[u8]>) {
        std::fs::write(self.path(name), text).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.path(name)).unwrap()
    }

    pub fn configure(&self, indexes: &str) {
        self.write("rea.toml", format!("{PREAMBLE}{indexes}"));
    }

    pub fn connect(&self) -> Connection {
        Connection::open(self.path("app.db")).unwrap()
    }

    #[track_caller]
    pub fn sql(&self, statements: &str) {
        self.connect().execute_batch(statements).unwrap();
    }

    pub fn count(&self, query: &str) -> u64 {
        self.connect()
            .query_row(&format!("SELECT count(*) FROM {query}"), [], |row| row.get(0))
            .unwrap()
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_rea"));
        command.args(arguments).current_dir(self.folder.path()).stdin(Stdio::null());
        command
    }

    pub fn rea(&self, arguments: &[&str]) -> Ran {
        self.command(arguments).output().unwrap().into()
    }

    /// For the running service, given as `METHOD /path`. It has no token.
    pub fn request(&self, line: &str) -> RequestBuilder {
        let (method, path) = line.split_once(' ').unwrap();
        let url = format!("http://{}{path}", self.read("rea-data/address").trim());
        HTTP.request(method.parse().unwrap(), url)
    }

    /// Sends it with the operator's token. An answer that is not JSON is null.
    pub fn call(&self, line: &str, body: &str) -> (u16, Value) {
        self.call_as(&self.read("rea-data/token"), line, body)
    }

    pub fn call_as(&self, token: &str, line: &str, body: &str) -> (u16, Value) {
        let answer =
            self.request(line).bearer_auth(token.trim()).body(body.to_owned()).send().unwrap();
        (answer.status().as_u16(), answer.json().unwrap_or_default())
    }

    #[track_caller]
    pub fn ok(&self, arguments: &[&str]) -> Ran {
        let ran = self.rea(arguments);
        assert_eq!(ran.code, 0, "rea {arguments:?}: {ran:#?}");
        ran
    }

    /// The command fails with `code` and one error, which holds all of `words`.
    #[track_caller]
    pub fn refuses(&self, arguments: &[&str], code: i32, words: &[&str]) {
        let ran = self.rea(arguments);
        let errors: Vec<_> = ran.err.split("error: ").skip(1).collect();
        assert!(ran.code == code && errors.len() == 1, "rea {arguments:?}: {ran:#?}");
        assert!(words.iter().all(|word| errors[0].contains(word)), "{words:?} in {}", errors[0]);
    }

    /// Starts `rea run`, with its log in `run.log`.
    pub fn spawn(&self, arguments: &[&str]) -> Running {
        let log =
            std::fs::File::options().create(true).append(true).open(self.path("run.log")).unwrap();
        Running(self.command(&[&["run"], arguments].concat()).stderr(log).spawn().unwrap())
    }

    /// Returns once it follows the source.
    pub fn changes(&self, source: &str) -> Changes {
        let mut command = self.command(&["changes", source]);
        let log = std::fs::File::create(self.path("changes.log")).unwrap();
        let mut running = Running(command.stdout(Stdio::piped()).stderr(log).spawn().unwrap());
        eventually(|| self.read("changes.log").ends_with('\n'));
        assert!(self.read("changes.log").starts_with("Following"), "{}", self.read("changes.log"));
        Changes {
            lines: BufReader::new(running.0.stdout.take().unwrap()).lines(),
            _running: running,
        }
    }

    /// Starts the service, and returns once it has caught up.
    #[track_caller]
    pub fn start(&self) -> Running {
        let running = self.spawn(&[]);
        self.wait();
        running
    }

    #[track_caller]
    pub fn wait(&self) {
        let ran = self.rea(&["wait", "--timeout", &PATIENCE.as_secs().to_string()]);
        assert_eq!(ran.code, 0, "{ran:#?}\n{}", self.read("run.log"));
    }

    /// Each document's exact text, by id.
    pub fn dump_text(&self, index: &str) -> BTreeMap<String, String> {
        #[derive(serde::Deserialize)]
        #[serde(deny_unknown_fields)]
        struct Line {
            id: String,
            doc: Box<serde_json::value::RawValue>,
        }
        let dump = self.ok(&["dump", index]).out;
        let lines = dump.lines().map(|line| serde_json::from_str::<Line>(line).unwrap());
        let by_id: BTreeMap<_, _> = lines.map(|line| (line.id, line.doc.get().into())).collect();
        assert_eq!(by_id.len(), dump.lines().count(), "an id came twice");
        by_id
    }

    /// An object of the documents, by id.
    pub fn dump(&self, index: &str) -> Value {
        self.dump_text(index)
            .into_iter()
            .map(|(id, doc)| (id, serde_json::from_str::<Value>(&doc).unwrap()))
            .collect()
    }

    /// The documents of `main`, after `rea run --once`.
    #[track_caller]
    pub fn synced(&self) -> Value {
        self.ok(&["run", "--once"]);
        self.dump("main")
    }

    /// The documents of `main`, once the running service has had these statements.
    #[track_caller]
    pub fn after(&self, statements: &str) -> Value {
        self.sql(statements);
        self.wait();
        self.dump("main")
    }

    pub fn search(&self, index: &str, query: &str) -> (u64, Vec<String>) {
        let found: Value =
            serde_json::from_str(&self.ok(&["search", index, query, "--json"]).out).unwrap();
        let ids =
            found["hits"].as_array().unwrap().iter().map(|hit| hit["id"].as_str().unwrap().into());
        (found["total"].as_u64().unwrap(), ids.collect())
    }

    /// The first index's status.
    pub fn status(&self) -> Value {
        serde_json::from_str::<Value>(&self.rea(&["status", "--json"]).out).unwrap()["indexes"][0]
            .take()
    }
}

/// A statement that adds albums numbered from 3, all by artist 1.
pub fn more_albums(count: u32) -> String {
    format!(
        "WITH RECURSIVE n(i) AS (SELECT 3 UNION ALL SELECT i + 1 FROM n LIMIT {count})
         INSERT INTO album SELECT i, 'Album', 1 FROM n;"
    )
}

#[track_caller]
pub fn eventually(holds: impl Fn() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed() < PATIENCE, "it never came true");
        std::thread::sleep(Duration::from_millis(10));
    }
}
