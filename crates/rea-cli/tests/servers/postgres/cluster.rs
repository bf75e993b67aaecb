//! A server of a test's own, for settings that would disturb the others.

use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;

use crate::support::*;

pub struct Cluster {
    programs: PathBuf,
    pub folder: TempDir,
    pub port: u16,
}

impl Cluster {
    /// Of the same version as `like`, and not yet started.
    fn empty(like: &Server) -> Self {
        let query = "SELECT setting FROM pg_config WHERE name = 'BINDIR'";
        let (programs, folder) =
            (Database::open(&like.url).value(query).into(), TempDir::new().unwrap());
        std::fs::set_permissions(&folder, PermissionsExt::from_mode(0o777)).unwrap();
        let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        Self { programs, folder, port }
    }

    pub fn new(like: &Server, settings: &str) -> Self {
        let this = Self::empty(like);
        this.run("initdb", &["-D", "db", "-U", "rea", "-A", "trust", "-E", "UTF8", "--no-sync"]);
        this.start(&format!("fsync = off\nwal_level = logical\n{settings}"));
        this
    }

    pub fn replica(&self, like: &Server) -> Self {
        let (this, port) = (Self::empty(like), self.port.to_string());
        this.run(
            "pg_basebackup",
            &["-D", "db", "-h", "127.0.0.1", "-p", &port, "-U", "rea", "-R", "-N", "-c", "fast"],
        );
        this.start("");
        this
    }

    /// Adds to its settings, and starts or restarts it.
    pub fn start(&self, settings: &str) {
        let (file, folder) =
            (self.folder.path().join("db/postgresql.conf"), self.folder.path().display());
        let own = format!(
            "listen_addresses = '127.0.0.1'\nport = {}\nunix_socket_directories = '{folder}'",
            self.port
        );
        std::fs::write(
            &file,
            format!("{}\n{own}\n{settings}\n", std::fs::read_to_string(&file).unwrap()),
        )
        .unwrap();
        let is_running = self.folder.path().join("db/postmaster.pid").exists();
        self.run(
            "pg_ctl",
            &["-D", "db", "-l", "log", if is_running { "restart" } else { "start" }],
        );
    }

    /// Writes a file in its data folder, as its own user.
    pub fn write(&self, name: &str, text: &str) {
        let (path, owner) = (
            self.folder.path().join("db").join(name),
            self.folder.path().join("db").metadata().unwrap(),
        );
        std::fs::write(&path, text).unwrap();
        std::os::unix::fs::chown(&path, Some(owner.uid()), None).unwrap();
        std::fs::set_permissions(&path, PermissionsExt::from_mode(0o600)).unwrap();
    }

    pub fn database(&self) -> Database {
        Database::open(&format!("postgres://rea@127.0.0.1:{}/postgres", self.port))
    }

    #[track_caller]
    pub fn run(&self, program: &str, arguments: &[&str]) {
        let ran = self.command(program).args(arguments).output().unwrap();
        let log = std::fs::read_to_string(self.folder.path().join("log")).unwrap_or_default();
        assert!(ran.status.success(), "{ran:?}\n{log}");
    }

    fn command(&self, program: &str) -> Command {
        let mut command = Command::new(self.programs.join(program));
        // PostgreSQL refuses to run as root.
        if self.folder.path().metadata().unwrap().uid() == 0 {
            const NOBODY: u32 = 65_534;
            std::os::unix::process::CommandExt::uid(&mut command, NOBODY);
        }
        command.current_dir(&self.folder);
        command
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        let _ = self.command("pg_ctl").args(["-D", "db", "-m", "immediate", "stop"]).output();
    }
}
