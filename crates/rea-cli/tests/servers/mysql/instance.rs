//! A server of a test's own, for settings that would disturb the others.

use std::fs;
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Mutex, PoisonError};

use tempfile::TempDir;

use super::is_mariadb;
use crate::support::{Database, Running, Server, Site, eventually};

const ACCOUNT: &str = "SET sql_log_bin = 0;
    CREATE DATABASE IF NOT EXISTS shop;
    CREATE USER IF NOT EXISTS rea@'%' IDENTIFIED BY 'rea';
    GRANT ALL ON *.* TO rea@'%' WITH GRANT OPTION;
";
/// `--user` counts only for root, whom the servers otherwise refuse.
const SMALL: &str = "--user=root --innodb-buffer-pool-size=16M --innodb-doublewrite=0 --innodb-use-native-aio=0 \
    --innodb-flush-log-at-trx-commit=0 --sync-binlog=0 --performance-schema=OFF";
const FOLLOWABLE: &str = "--skip-name-resolve --bind-address=127.0.0.1 --log-bin=binlog --relay-log=relay \
    --log-slave-updates --binlog-row-metadata=FULL";

pub struct Instance {
    /// Dropped first, so that nothing writes to the folder as it goes.
    process: Option<Running>,
    folder: TempDir,
    pub port: u16,
    program: PathBuf,
    pub is_mariadb: bool,
    /// Those that it was made with, and must always have.
    lasting: String,
}

impl Instance {
    /// Of the same version as `like`, with an empty database `shop`.
    pub fn start(like: &Server, options: &str) -> Self {
        let mut this = Self::new(like, "");
        this.restart(options);
        this
    }

    /// Not yet started.
    pub fn new(like: &Server, lasting_options: &str) -> Self {
        let (shared, is_mariadb) = (Database::open(&like.url), is_mariadb(like));
        let base = PathBuf::from(shared.value("SELECT @@basedir"));
        let (program, own) = match is_mariadb {
            true => ("sbin/mariadbd", "--innodb-log-file-size=4M --binlog-format=ROW"),
            false => (
                "bin/mysqld",
                "--innodb-redo-log-capacity=8M --mysqlx=OFF --gtid-mode=ON --enforce-gtid-consistency=ON",
            ),
        };
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let (folder, lasting) =
            (TempDir::new().unwrap(), format!("{SMALL} {own} {lasting_options}"));
        let this =
            Self { process: None, folder, port, program: base.join(program), is_mariadb, lasting };
        let template =
            this.template(&format!("{}{lasting_options}", shared.value("SELECT @@version")));
        assert!(
            Command::new("cp")
                .arg("-R")
                .args([template, this.path("db")])
                .status()
                .unwrap()
                .success()
        );
        // It holds the server's UUID.
        let _ = fs::remove_file(this.path("db/auto.cnf"));
        fs::write(this.path("init.sql"), ACCOUNT).unwrap();
        this
    }

    /// A fresh data folder. Making one takes seconds, so it is kept with the build.
    fn template(&self, name: &str) -> PathBuf {
        static MAKING: Mutex<()> = Mutex::new(());
        let _turn = MAKING.lock().unwrap_or_else(PoisonError::into_inner);
        let kept = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("mysql-{name}"));
        if !kept.exists() {
            let fresh = TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
            let (program, option) = match self.is_mariadb {
                true => (Path::new("mariadb-install-db"), "--skip-test-db"),
                false => (&*self.program, "--initialize-insecure"),
            };
            let mut command = Command::new(program);
            command.args([
                "--no-defaults",
                option,
                &format!("--datadir={}/db", fresh.path().display()),
            ]);
            let own =
                self.lasting.split_whitespace().filter(|option| !option.starts_with("--user"));
            let ran = command.args(own).output().unwrap();
            assert!(ran.status.success(), "{}", String::from_utf8_lossy(&ran.stderr));
            fs::rename(fresh.path().join("db"), &kept).unwrap();
        }
        kept
    }

    pub fn restart(&mut self, options: &str) {
        self.process.take().map(Running::terminate);
        let (port, log) = (self.port, fs::File::create(self.path("log")).unwrap());
        let mut command = Command::new(&self.program);
        command.args(
            format!(
                "--no-defaults {} {FOLLOWABLE} --port={port} --server-id={port} {options}",
                self.lasting
            )
            .split_whitespace(),
        );
        for (option, name) in
            [("datadir", "db"), ("socket", "socket"), ("init-file", "init.sql"), ("tmpdir", "")]
        {
            command.arg(format!("--{option}={}", self.path(name).display()));
        }
        self.process = Some(Running(command.stdout(Stdio::null()).stderr(log).spawn().unwrap()));
        eventually(|| {
            let log = fs::read_to_string(self.path("log")).unwrap();
            assert!(!log.contains("Aborting"), "{log}");
            log.contains("ready for connections")
        });
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn database(&self) -> Database {
        Database::open(&format!("mysql://rea:rea@127.0.0.1:{}/shop", self.port))
    }

    pub fn prepare(&self, schema: &str, indexes: &str) -> (Database, Site) {
        let database = self.database();
        let site = database.bare_site(schema, indexes);
        (database, site)
    }

    /// MariaDB's statement, or MySQL's.
    pub fn either(&self, of_mariadb: &str, of_mysql: &str) {
        self.database().sql(if self.is_mariadb { of_mariadb } else { of_mysql });
    }

    pub fn replicate_from(&self, primary: &Self) {
        let source = format!(
            "MASTER_HOST = '127.0.0.1', MASTER_PORT = {}, MASTER_USER = 'rea', MASTER_PASSWORD = 'rea'",
            primary.port
        );
        self.either(
            &format!("CHANGE MASTER TO {source}, MASTER_USE_GTID = slave_pos; START REPLICA"),
            &format!(
                "CHANGE REPLICATION SOURCE TO {}, SOURCE_AUTO_POSITION = 1, GET_SOURCE_PUBLIC_KEY = 1; START REPLICA",
                source.replace("MASTER", "SOURCE")
            ),
        );
    }
}
