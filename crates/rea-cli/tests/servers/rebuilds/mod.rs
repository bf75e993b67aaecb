//! Rebuilds, rollbacks and verifications, in the embedded index and in each engine.

mod edits;
mod live;
mod loads;
mod standby;
mod switches;
pub mod traffic;
mod verify;

use rea_sync::sink::embedded::EmbeddedSink;
use rea_sync::sink::{Sink, Write};
use serde_json::{Value, json};

use crate::support::*;

const TITLES: &str = "[index.main]\ntable = 'album'\nfields = ['title']\n";

impl Rig {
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
