//! OpenSearch and Meilisearch as sinks.

mod access;
mod documents;
mod engine;
mod faults;
mod gateway;
mod mappings;
mod ownership;
mod parked;
mod restores;
mod search;

use std::ops::Deref;

use serde_json::Value;

use crate::support::{Server, Site};
pub use engine::Engine;
pub use gateway::{Gateway, Reply, Request};

const TITLES: &str = "[index.main]\ntable = 'album'\nfields = ['title']";

/// A SQLite database whose index `main` is in an engine, under the test's own name.
struct Setup {
    site: Site,
    engine: Engine,
}

impl Deref for Setup {
    type Target = Site;

    fn deref(&self) -> &Site {
        &self.site
    }
}

impl Setup {
    fn new(server: &Server, schema: &str, definition: &str) -> Self {
        let engine = Engine::on(server);
        Self { site: Site::new(schema, &(engine.sink() + &engine.place(definition))), engine }
    }

    fn behind_a_gateway(server: &Server, schema: &str, definition: &str) -> (Self, Gateway) {
        let (engine, gateway) = (Engine::on(server), Gateway::to(&server.url));
        let site = Site::new(schema, &(engine.sink_at(&gateway.url) + &engine.place(definition)));
        (Self { site, engine }, gateway)
    }

    fn define(&self, definition: &str) {
        self.configure(&(self.engine.sink() + &self.engine.place(definition)));
    }

    /// Gives the index a `mapping` file, as an editor on Windows would save it.
    fn map(&self, definition: &str, mapping: &Value) {
        self.write("mapping.json", format!("\u{feff}{mapping:#}\n").replace('\n', "\r\n"));
        self.define(&definition.replace("[index.main]", "[index.main]\nmapping = 'mapping.json'"));
    }

    /// Asks the running service.
    fn api(&self, path: &str) -> (u16, Value) {
        self.call(&format!("GET /{path}"), "")
    }

    fn index(&self) -> &str {
        &self.engine.index
    }

    fn documents(&self) -> Value {
        self.dump(self.index())
    }

    /// The documents after `rea run --once`.
    #[track_caller]
    fn synced(&self) -> Value {
        self.ok(&["run", "--once"]);
        self.documents()
    }

    /// The documents, once the running service has had these statements.
    #[track_caller]
    fn after(&self, statements: &str) -> Value {
        self.sql(statements);
        self.wait();
        self.documents()
    }

    /// The ids that a query finds, sorted, with a space between them.
    #[track_caller]
    fn found(&self, query: &str) -> String {
        let (total, mut ids) = self.search(self.index(), query);
        assert_eq!(total, ids.len() as u64, "{query}");
        ids.sort();
        ids.join(" ")
    }
}
