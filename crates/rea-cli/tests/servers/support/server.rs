//! The servers of `scripts/services`, found through the variables that it prints.

use std::collections::BTreeMap;
use std::io::Write;
use std::process::Command;
use std::sync::{Mutex, PoisonError, RwLock};

/// Makes a module named after `$test`, with a test for each server that it names. `alone` gives the
/// test the server to itself, for restarts and server-wide settings.
macro_rules! on_each {
    ($access:ident $test:ident: $($server:ident),+) => {
        mod $test {
            $(#[test]
            fn $server() {
                if let Some(server) = crate::support::Server::$access(stringify!($server)) {
                    super::$test(&server);
                }
            })+
        }
    };
}
pub(crate) use on_each;

macro_rules! on_each_database {
    ($access:ident $test:ident) => {
        crate::support::on_each!($access $test: postgres, postgres18, mysql, mysql9, mariadb);
    };
}
pub(crate) use on_each_database;

pub struct Server {
    pub name: &'static str,
    pub url: String,
    _turn: Box<dyn std::any::Any>,
}

fn turns(name: &'static str) -> &'static RwLock<()> {
    static TURNS: Mutex<BTreeMap<&str, &RwLock<()>>> = Mutex::new(BTreeMap::new());
    TURNS.lock().unwrap().entry(name).or_insert_with(|| Box::leak(Box::default()))
}

impl Server {
    /// `None` if it is not running, which under CI is a failure. A test that needs two servers takes
    /// the database first.
    pub fn shared(name: &'static str) -> Option<Self> {
        let turn = turns(name).read().unwrap_or_else(PoisonError::into_inner);
        Some(Self { name, url: url(name)?, _turn: Box::new(turn) })
    }

    pub fn alone(name: &'static str) -> Option<Self> {
        let turn = turns(name).write().unwrap_or_else(PoisonError::into_inner);
        Some(Self { name, url: url(name)?, _turn: Box::new(turn) })
    }

    pub fn port(&self) -> u16 {
        reqwest::Url::parse(&self.url).unwrap().port().unwrap()
    }

    pub fn stop(&self) {
        self.services("stop");
    }

    pub fn start(&self) {
        self.services("start");
    }

    fn services(&self, verb: &str) {
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts/services");
        let ran = Command::new(script).args([verb, self.name]).output().unwrap();
        assert!(ran.status.success(), "{}", String::from_utf8_lossy(&ran.stderr));
    }
}

fn url(name: &str) -> Option<String> {
    let url = std::env::var(format!("REA_{}_URL", name.to_uppercase())).ok();
    if url.is_none() {
        let test = std::thread::current().name().unwrap_or_default().to_owned();
        assert!(std::env::var_os("CI").is_none(), "{name} is not running; use scripts/test");
        // Not `eprintln!`, which the test harness hides.
        let _ = writeln!(std::io::stderr(), "NOT RUN, as {name} is not running: {test}");
    }
    url
}

/// For a database, a user or an index that no other test or run has.
pub fn unique_name() -> String {
    format!("test_{:012x}", fastrand::u64(..1 << 48))
}
