//! Rebuilds, rollbacks and verifications, in the embedded index and in each engine.

mod edits;
mod live;
mod loads;
mod standby;
mod switches;
mod traffic;
mod verify;

use std::ops::Deref;

use rea_sync::sink::embedded::EmbeddedSink;
use rea_sync::sink::{Sink, Write};
use serde_json::{Value, json};

use crate::engines::{Engine, Gateway};
use crate::support::*;

const TITLES: &str = "[index.main]\ntable = 'album'\nfields = ['title']\n";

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
use in_every_sink;

/// One index, from SQLite unless there is a `database`, and embedded unless there is an `engine`.
struct Rig {
    site: Site,
    engine: Option<Engine>,
    database: Option<Database>,
    /// The sink's table in the configuration.
    sink: String,
}

impl Deref for Rig {
    type Target = Site;

    fn deref(&self) -> &Site {
        &self.site
    }
}

impl Rig {
    fn new(sink: Option<&Server>, schema: &str, definition: &str) -> Self {
        Self::from(None, sink, schema, definition)
    }

    fn from(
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

    fn behind_a_gateway(sink: &Server, schema: &str, definition: &str) -> (Self, Gateway) {
        let (mut rig, gateway) =
            (Self::new(Some(sink), schema, definition), Gateway::to(&sink.url));
        rig.sink = rig.engine().sink_at(&gateway.url);
        rig.define(definition);
        (rig, gateway)
    }

    fn engine(&self) -> &Engine {
        self.engine.as_ref().unwrap()
    }

    fn index(&self) -> &str {
        self.engine.as_ref().map_or("main", |engine| &engine.index)
    }

    fn define(&self, definition: &str) {
        let placed = self.engine.as_ref().map(|engine| engine.place(definition));
        let rest = format!("{}{}", self.sink, placed.as_deref().unwrap_or(definition));
        match &self.database {
            Some(database) => self.write("rea.toml", database.config(&database.url, &rest)),
            None => self.configure(&rest),
        }
    }

    #[track_caller]
    fn sql(&self, statements: &str) {
        match &self.database {
            Some(database) => database.sql(statements),
            None => self.site.sql(statements),
        }
    }

    /// Runs `rea COMMAND INDEX FLAGS`, given as `COMMAND FLAGS`.
    fn run(&self, line: &str) -> Ran {
        let mut arguments = Vec::from_iter(line.split(' '));
        arguments.insert(1, self.index());
        self.rea(&arguments)
    }

    /// As `run`; it must end with `code`, and print all of `words`.
    #[track_caller]
    fn says(&self, line: &str, code: i32, words: &[&str]) {
        let ran = self.run(line);
        let is_said = |word: &&str| ran.out.contains(word) || ran.err.contains(word);
        assert!(ran.code == code && words.iter().all(is_said), "{line}: {ran:#?}\n{}", self.log());
    }

    fn log(&self) -> String {
        std::fs::read_to_string(self.path("run.log")).unwrap_or_default()
    }

    fn documents(&self) -> Value {
        self.dump(self.index())
    }

    fn size(&self) -> usize {
        self.dump_text(self.index()).len()
    }

    /// The documents, once the running service has had these statements.
    #[track_caller]
    fn after(&self, statements: &str) -> Value {
        self.sql(statements);
        self.wait();
        self.documents()
    }

    /// How many generations the sink holds.
    fn copies(&self) -> usize {
        let Some(engine) = &self.engine else {
            let entries = std::fs::read_dir(self.path("rea-data/indexes/main")).unwrap();
            return entries.filter(|entry| entry.as_ref().unwrap().path().is_dir()).count();
        };
        engine.paths().len()
    }

    /// Changes SQLite's rows with its triggers off.
    fn unlogged(&self, statements: &str) {
        let database = self.connect();
        database
            .set_db_config(rusqlite::config::DbConfig::SQLITE_DBCONFIG_ENABLE_TRIGGER, false)
            .unwrap();
        database.execute_batch(statements).unwrap();
    }

    /// Changes what readers see, in ways that leave rea no trace. `None` deletes. The service must
    /// be stopped, as only one process may write an embedded index.
    fn tamper(&self, changes: &[(&str, Option<Value>)]) {
        match &self.engine {
            None => self.tamper_with_embedded(changes),
            Some(engine) if engine.is_meilisearch => self.tamper_with_meilisearch(changes),
            Some(engine) => {
                for (id, document) in changes {
                    let method = if document.is_some() { "PUT" } else { "DELETE" };
                    let path = format!("{}/_doc/{id}", engine.index);
                    let answer = engine.call(method, &path, document.clone().unwrap_or_default());
                    assert!(answer["result"].is_string(), "{answer}");
                }
            }
        }
    }

    fn tamper_with_embedded(&self, changes: &[(&str, Option<Value>)]) {
        let shelf = self.path("rea-data/indexes/main");
        let served = std::fs::read_to_string(shelf.join("serving")).unwrap();
        let sink = EmbeddedSink::open(&shelf.join(served.trim())).unwrap();
        let writes = changes.iter().map(|(id, document)| Write {
            id: (*id).into(),
            json: document.as_ref().map(Value::to_string),
        });
        tokio::runtime::Runtime::new().unwrap().block_on(async {
            let session = sink.session().await.unwrap();
            assert_eq!(session.clone().write(writes.collect()).await.unwrap(), []);
            session.commit().await.unwrap();
        });
    }

    /// rea would take a task that is not its own for a reason to compare, so they are deleted.
    fn tamper_with_meilisearch(&self, changes: &[(&str, Option<Value>)]) {
        let (engine, path) = (self.engine(), format!("indexes/{}", self.index()));
        let primary_key = engine.get(&path)["primaryKey"].as_str().unwrap().to_owned();
        for (id, document) in changes {
            let task = match document.clone() {
                Some(mut document) => {
                    document["_rea"] = json!({ primary_key.strip_prefix("_rea.").unwrap(): id });
                    engine.call("POST", &format!("{path}/documents"), json!([document]))
                }
                None => engine.call("DELETE", &format!("{path}/documents/{id}"), Value::Null),
            };
            assert_eq!(engine.get(&format!("tasks/{}", task["taskUid"]))["status"], "succeeded");
            engine.call("DELETE", &format!("tasks?uids={}", task["taskUid"]), Value::Null);
        }
    }
}

fn title(text: &str) -> Option<Value> {
    Some(json!({ "title": text }))
}
