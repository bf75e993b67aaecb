//! The log in Kafka, workers, and changes as messages.

mod access;
mod chaos;
mod messages;
mod publishing;
mod roles;

use std::net::{TcpListener, TcpStream};
use std::process::{Command, Stdio};

use rea_log::kafka::{Kafka, Outgoing, Place};
use serde_json::Value;
use tempfile::TempDir;

use crate::support::*;

/// The broker of `scripts/services`, as `host:port`.
fn shared_brokers() -> Option<String> {
    Server::shared("kafka").map(|server| format!("127.0.0.1:{}", server.port()))
}

/// A broker of a test's own, which keeps its records across restarts.
struct Broker {
    address: String,
    /// Where clients are sent.
    advertised: String,
    arguments: Vec<&'static str>,
    running: Option<Running>,
    folder: TempDir,
}

impl Broker {
    fn start() -> Option<Self> {
        shared_brokers()?;
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
        let (advertised, arguments) = (address.clone(), Vec::new());
        let mut broker =
            Self { address, advertised, arguments, running: None, folder: TempDir::new().unwrap() };
        broker.restart();
        Some(broker)
    }

    fn command(&self) -> Command {
        let mut command = Command::new(std::env::var("REA_TANSU").unwrap());
        command.current_dir(self.folder.path()).stdout(Stdio::null()).stderr(Stdio::null());
        command
    }

    fn restart(&mut self) {
        self.running = None;
        let (url, mut command) = (format!("tcp://{}", self.address), self.command());
        command
            .args(["broker", "--listener-url", &url, "--storage-engine", "sqlite://tansu.db"])
            .args(&self.arguments);
        self.running = Some(Running(
            command
                .args(["--advertised-listener-url", &format!("tcp://{}", self.advertised)])
                .spawn()
                .unwrap(),
        ));
        eventually(|| TcpStream::connect(&self.address).is_ok());
    }
}

fn block_on<T>(future: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(future)
}

/// A topic of a test's own, with one partition.
struct Topic {
    brokers: String,
    name: String,
    cluster: std::sync::Arc<dyn rea_log::kafka::Cluster>,
}

impl Topic {
    fn create(brokers: &str) -> Self {
        let (name, cluster) = (unique_name(), Kafka::new(brokers).connect().unwrap());
        block_on(cluster.ensure_topic(&name, 1, &[])).unwrap();
        Self { brokers: brokers.into(), name, cluster }
    }

    /// The settings that lead to it, for an inline table.
    fn settings(&self) -> String {
        format!("brokers = '{}', topic = '{}'", self.brokers, self.name)
    }

    fn send(&self, key: Option<&str>, value: impl ToString) {
        let value = value.to_string();
        let record = Outgoing { key: key.map(str::as_bytes), ..Outgoing::to(0, value.as_bytes()) };
        block_on(self.cluster.send(&self.name, &[record])).unwrap();
    }

    /// The key and the value of its first records.
    fn read(&self, count: usize) -> Vec<[Value; 2]> {
        block_on(async {
            let (reader, mut records) =
                (self.cluster.read("test", &[Place::first(&self.name, 0)]).unwrap(), Vec::new());
            while records.len() < count {
                let record = tokio::time::timeout(PATIENCE, reader.next()).await.unwrap().unwrap();
                records.push(
                    [record.key, record.value]
                        .map(|json| serde_json::from_slice(&json.unwrap()).unwrap()),
                );
            }
            records
        })
    }
}

/// Has a rig keep its log in Kafka.
fn move_to_kafka(rig: &Rig, brokers: &str) {
    let (file, log) =
        (rig.read("rea.toml"), format!("\n[log]\nkafka = '{brokers}'\npartitions = 6\n"));
    assert!(file.starts_with("name = "), "deployments would share their topics");
    rig.write("rea.toml", file + &log);
}

/// Another machine, with the same file and a disk of its own.
fn beside(rig: &Rig) -> Site {
    let site = Site::empty();
    site.write("rea.toml", rig.read("rea.toml"));
    site
}

fn workers(capture: &Site) -> usize {
    let status: Value =
        serde_json::from_str(&capture.rea(&["status", "--json"]).out).unwrap_or_default();
    status["workers"].as_array().map_or(0, Vec::len)
}

#[track_caller]
fn until_it_says(site: &Site, words: &str, times: usize) {
    let began = std::time::Instant::now();
    while site.read("run.log").matches(words).count() < times {
        assert!(began.elapsed() < PATIENCE, "no {words:?} in {}", site.read("run.log"));
        std::thread::sleep(std::time::Duration::from_millis(20));
    }
}

const CAPTURE: [&str; 2] = ["--role", "capture"];
const INDEX: [&str; 2] = ["--role", "index"];
