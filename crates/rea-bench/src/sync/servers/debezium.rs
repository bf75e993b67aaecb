//! Debezium's embedded engine, with a consumer that only counts.

use std::path::Path;
use std::process::Command;

use tempfile::TempDir;

use super::database::{Database, Dialect};
use super::log::{LogReader, TABLE};
use super::process::Process;

/// Large batches that are handed over at once. Offsets and the schema's history stay in memory.
const SETTINGS: &str = "
    name=bench
    topic.prefix=bench
    snapshot.mode=no_data
    offset.storage=org.apache.kafka.connect.storage.MemoryOffsetBackingStore
    max.batch.size=8192
    max.queue.size=32768
    poll.interval.ms=5
    extended.headers.enabled=false
";

pub struct Debezium {
    process: Process,
    _folder: TempDir,
}

impl Debezium {
    pub fn start(installed: &Path, database: &Database) -> anyhow::Result<Self> {
        let (name, url) = (database.name(), &database.url);
        let (default_port, connector) = match database.dialect {
            Dialect::Postgres => (
                5432,
                format!(
                    "connector.class=io.debezium.connector.postgresql.PostgresConnector
                     plugin.name=pgoutput
                     slot.name={name}
                     publication.autocreate.mode=filtered
                     database.dbname={name}
                     database.sslmode=disable
                     table.include.list=public.{TABLE}"
                ),
            ),
            Dialect::Mysql => (
                3306,
                format!(
                    "connector.class=io.debezium.connector.mysql.MySqlConnector
                     schema.history.internal=io.debezium.relational.history.MemorySchemaHistory
                     schema.history.internal.store.only.captured.tables.ddl=true
                     include.schema.changes=false
                     snapshot.locking.mode=none
                     database.server.id={}
                     database.ssl.mode=disabled
                     driver.allowPublicKeyRetrieval=true
                     database.include.list={name}
                     table.include.list={name}.{TABLE}",
                    fastrand::u32(1 << 20..1 << 30)
                ),
            ),
        };
        let properties = format!(
            "{SETTINGS}{connector}
             database.hostname={}
             database.port={}
             database.user={}
             database.password={}",
            url.host_str().unwrap_or_default(),
            url.port().unwrap_or(default_port),
            url.username(),
            url.password().unwrap_or_default(),
        );
        let folder = TempDir::new()?;
        std::fs::write(folder.path().join("debezium.properties"), properties)?;
        std::fs::write(folder.path().join("CountRows.java"), include_str!("CountRows.java"))?;
        let mut java = Command::new("java");
        // The collector with the best throughput, and room enough that it seldom runs.
        java.args(["-XX:+UseParallelGC", "-Xms2g", "-Xmx2g", "-cp"]).arg(installed.join("jars/*"));
        java.args(["CountRows.java", "debezium.properties"]);
        Ok(Self { process: Process::start("java", &mut java, folder.path())?, _folder: folder })
    }
}

impl LogReader for Debezium {
    async fn rows(&mut self) -> anyhow::Result<u64> {
        self.process.require_running()?;
        let output = self.process.output()?;
        let count = |line: &str| line.strip_prefix("rows ")?.strip_suffix('\n')?.parse().ok();
        Ok(output.split_inclusive('\n').rev().find_map(count).unwrap_or(0))
    }

    fn peak_megabytes(&mut self) -> anyhow::Result<f64> {
        self.process.peak_megabytes()
    }
}
