//! A test's own database, on PostgreSQL, MySQL or MariaDB.

use std::cell::RefCell;

use mysql_async::prelude::Queryable;
use tokio::runtime::Runtime;
use tokio_postgres::SimpleQueryMessage;

use super::{Server, Site, unique_name};

pub type Rows = Vec<Vec<Option<String>>>;

/// One session. Dropping the one that created the database drops that too.
pub struct Database {
    pub name: String,
    pub url: String,
    /// Set in the creator.
    server_url: Option<String>,
    connection: RefCell<Option<Connection>>,
    runtime: Runtime,
}

enum Connection {
    Postgres(tokio_postgres::Client),
    Mysql(mysql_async::Conn),
}

impl Database {
    pub fn create(server: &Server) -> Self {
        let name = unique_name();
        Self::open(&server.url).sql(&format!("CREATE DATABASE {name}"));
        let mut database =
            Self::open(&format!("{}/{name}", server.url.rsplit_once('/').unwrap().0));
        database.server_url = Some(server.url.clone());
        database
    }

    /// It connects when it is first used.
    pub fn open(url: &str) -> Self {
        Self {
            name: url.rsplit_once('/').unwrap().1.into(),
            url: url.into(),
            server_url: None,
            connection: RefCell::default(),
            runtime: tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap(),
        }
    }

    pub fn is_postgres(&self) -> bool {
        self.url.starts_with("postgres")
    }

    /// The next statement connects anew, as it must after a restart.
    pub fn disconnect(&self) {
        // The task of a PostgreSQL connection closes it, and runs only inside `block_on`.
        self.runtime.block_on(async {
            if let Some(Connection::Mysql(connection)) = self.connection.take() {
                let _ = connection.disconnect().await;
            }
            tokio::task::yield_now().await;
        });
    }

    /// Runs one or more statements.
    #[track_caller]
    pub fn sql(&self, statements: &str) {
        self.rows(statements);
    }

    #[track_caller]
    pub fn rows(&self, query: &str) -> Rows {
        match self.try_rows(query) {
            Ok(rows) => rows,
            Err(error) => panic!("{error}\nin: {query:.2000}"),
        }
    }

    /// The first value of the first row.
    #[track_caller]
    pub fn value(&self, query: &str) -> String {
        self.rows(query).remove(0).remove(0).unwrap_or_default()
    }

    pub fn try_rows(&self, query: &str) -> Result<Rows, String> {
        let mut slot = self.connection.borrow_mut();
        let rows = self.runtime.block_on(async {
            match &mut *slot {
                Some(connection) => connection.rows(query).await,
                None => slot.insert(self.connect().await?).rows(query).await,
            }
        });
        rows.map_err(|error| format!("{error:?}"))
    }

    async fn connect(&self) -> Result<Connection, Box<dyn std::error::Error>> {
        if !self.is_postgres() {
            let options =
                mysql_async::Opts::from_url(&format!("{}?prefer_socket=false", self.url))?;
            return Ok(Connection::Mysql(mysql_async::Conn::new(options).await?));
        }
        let (client, connection) =
            tokio_postgres::connect(&self.url, tokio_postgres::NoTls).await?;
        tokio::spawn(connection);
        Ok(Connection::Postgres(client))
    }

    /// A configuration with this database as its one source. The deployment has the database's name.
    pub fn config(&self, url: &str, rest: &str) -> String {
        format!(
            "name = '{}'\nlisten = '127.0.0.1:0'\n[source.db]\nurl = '{url}'\n{rest}",
            self.name
        )
    }

    /// Runs `schema`, and makes a folder for these indexes of it. It is not yet set up.
    #[track_caller]
    pub fn bare_site(&self, schema: &str, indexes: &str) -> Site {
        self.sql(schema);
        let site = Site::empty();
        site.write("rea.toml", self.config(&self.url, indexes));
        site
    }

    #[track_caller]
    pub fn site(&self, schema: &str, indexes: &str) -> Site {
        let site = self.bare_site(schema, indexes);
        site.ok(&["setup", "--yes"]);
        site
    }

    /// The documents of `main`, once the running service has had these statements.
    #[track_caller]
    pub fn after(&self, site: &Site, statements: &str) -> serde_json::Value {
        self.sql(statements);
        site.wait();
        site.dump("main")
    }
}

impl Connection {
    async fn rows(&mut self, query: &str) -> Result<Rows, Box<dyn std::error::Error>> {
        match self {
            Self::Postgres(client) => {
                let row = |message| match message {
                    SimpleQueryMessage::Row(row) => {
                        Some((0..row.len()).map(|nth| row.get(nth).map(String::from)).collect())
                    }
                    _ => None,
                };
                Ok(client.simple_query(query).await?.into_iter().filter_map(row).collect())
            }
            Self::Mysql(connection) => {
                let (mut results, mut rows) = (connection.query_iter(query).await?, Vec::new());
                // The error of a later statement shows only when its result is read.
                while !results.is_empty() {
                    let found: Vec<mysql_async::Row> = results.collect().await?;
                    let texts = |row: mysql_async::Row| {
                        row.unwrap().into_iter().map(mysql_async::from_value).collect()
                    };
                    rows.extend(found.into_iter().map(texts));
                }
                results.drop_result().await?;
                Ok(rows)
            }
        }
    }
}

impl Drop for Database {
    fn drop(&mut self) {
        self.disconnect();
        let Some(url) = &self.server_url else { return };
        let (server, name) = (Self::open(url), &self.name);
        let force = if self.is_postgres() { "WITH (FORCE)" } else { "" };
        // A slot stays active, and keeps its database, for a moment after its reader is killed.
        for _ in 0..50 {
            if server.try_rows(&format!("DROP DATABASE {name} {force}")).is_ok() {
                return;
            }
            std::thread::sleep(std::time::Duration::from_millis(20));
        }
    }
}

/// A table `n` of the numbers `i` from 1 to `count`, for a `FROM`.
pub fn numbers(count: u32) -> String {
    let digits = format!(
        "({})",
        Vec::from_iter((0..10).map(|digit| format!("SELECT {digit} AS d"))).join(" UNION ALL ")
    );
    let places = 0..(count - 1).ilog10() + 1;
    let sum =
        Vec::from_iter(places.clone().map(|place| format!("t{place}.d * {}", 10_u32.pow(place))))
            .join(" + ");
    let tables = Vec::from_iter(places.map(|place| format!("{digits} AS t{place}"))).join(", ");
    format!("(SELECT 1 + {sum} AS i FROM {tables} WHERE {sum} < {count}) AS n")
}
