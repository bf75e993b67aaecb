//! One index, from any source into any sink.

use std::ops::Deref;

use serde_json::Value;

use super::{Database, Ran, Server, Site};
use crate::engines::{Engine, Gateway};

/// Makes a module named after `$test`, with a test for the embedded index and one for each engine.
macro_rules! in_every_sink {
    ($test:ident) => {
        mod $test {
            fn on(engine: &'static str) {
                if let Some(server) = crate::support::Server::shared(engine) {
                    super::$test(Some(&server));
                }
            }

            #[test]
            fn embedded() {
                super::$test(None);
            }

            #[test]
            fn opensearch() {
                on("opensearch");
            }

            #[test]
            fn meilisearch() {
                on("meilisearch");
            }
        }
    };
}
pub(crate) use in_every_sink;

/// One index, from SQLite unless there is a `database`, and embedded unless there is an `engine`.
pub struct Rig {
    pub site: Site,
    pub engine: Option<Engine>,
    pub database: Option<Database>,
    /// The sink's table in the configuration.
    pub sink: String,
}

impl Deref for Rig {
    type Target = Site;

    fn deref(&self) -> &Site {
        &self.site
    }
}

impl Rig {
    pub fn new(sink: Option<&Server>, schema: &str, definition: &str) -> Self {
        Self::from(None, sink, schema, definition)
    }

    pub fn from(
        source: Option<&Server>,
        sink: Option<&Server>,
        schema: &str,
        definition: &str,
    ) -> Self {
        let (engine, database) = (sink.map(Engine::on), source.map(Database::create));
        let sink = engine.as_ref().map(Engine::sink).unwrap_or_default();
        let rig = Self { site: Site::empty(), engine, database, sink };
        rig.sql(schema);
        rig.define(definition);
        rig.ok(&["setup", "--yes"]);
        rig
    }

    pub fn behind_a_gateway(sink: &Server, schema: &str, definition: &str) -> (Self, Gateway) {
        let (mut rig, gateway) =
            (Self::new(Some(sink), schema, definition), Gateway::to(&sink.url));
        rig.sink = rig.engine().sink_at(&gateway.url);
        rig.define(definition);
        (rig, gateway)
    }

    pub fn engine(&self) -> &Engine {
        self.engine.as_ref().unwrap()
    }

    pub fn index(&self) -> &str {
        self.engine.as_ref().map_or("main", |engine| &engine.index)
    }

    pub fn define(&self, definition: &str) {
        let placed = self.engine.as_ref().map(|engine| engine.place(definition));
        let rest = format!("{}{}", self.sink, placed.as_deref().unwrap_or(definition));
        match &self.database {
            Some(database) => self.write("rea.toml", database.config(&database.url, &rest)),
            None => self.configure(&rest),
        }
    }

    #[track_caller]
    pub fn sql(&self, statements: &str) {
        match &self.database {
            Some(database) => database.sql(statements),
            None => self.site.sql(statements),
        }
    }

    /// Runs `rea COMMAND INDEX FLAGS`, given as `COMMAND FLAGS`.
    pub fn run(&self, line: &str) -> Ran {
        let mut arguments = Vec::from_iter(line.split(' '));
        arguments.insert(1, self.index());
        self.rea(&arguments)
    }

    /// As `run`; it must end with `code`, and print all of `words`.
    #[track_caller]
    pub fn says(&self, line: &str, code: i32, words: &[&str]) {
        let ran = self.run(line);
        let is_said = |word: &&str| ran.out.contains(word) || ran.err.contains(word);
        assert!(ran.code == code && words.iter().all(is_said), "{line}: {ran:#?}\n{}", self.log());
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(self.path("run.log")).unwrap_or_default()
    }

    pub fn documents(&self) -> Value {
        self.dump(self.index())
    }

    pub fn size(&self) -> usize {
        self.dump_text(self.index()).len()
    }

    /// The documents, once the running service has had these statements.
    #[track_caller]
    pub fn after(&self, statements: &str) -> Value {
        self.sql(statements);
        self.wait();
        self.documents()
    }
}
