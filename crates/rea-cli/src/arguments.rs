//! The command line.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand};
use rea_sync::{Config, Error};

use crate::http::DEFAULT_HITS;

/// Keeps search indexes equal to a database.
#[derive(Parser)]
#[command(
    name = "rea",
    version,
    after_help = "To try it: rea demo\n\
        On your own database: rea init sqlite:shop.db --table product; rea setup; rea run\n\n\
        Exit codes: 0 fine, 1 failed, 2 wrong usage or configuration,\n\
        3 some documents are parked or differ, or a check holds a switch back."
)]
pub struct Arguments {
    #[command(flatten)]
    pub file: ConfigFile,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Args, Clone)]
pub struct ConfigFile {
    /// The configuration file
    #[arg(long, short, global = true, default_value = "rea.toml", value_name = "FILE")]
    pub config: PathBuf,
    /// Take only these tenants' indexes from it, with commas between their names
    #[arg(long, global = true, value_name = "TENANT", value_delimiter = ',')]
    pub only: Vec<String>,
}

impl ConfigFile {
    pub fn load(&self) -> Result<Config, Error> {
        let config = Config::load(&self.config)?;
        if self.only.is_empty() { Ok(config) } else { config.only(&self.only) }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Role {
    /// Follow the sources and serve the HTTP API, or stand by while another process does
    Capture,
    /// Read and write a share of the documents
    Index,
}

#[derive(Subcommand)]
pub enum Command {
    /// Make a small shop database, keep changing it, and keep it searchable in a web page
    Demo,
    /// Write a configuration for a table and its neighbours
    Init {
        /// The database, such as postgres://user:password@host/shop, mysql://… or sqlite:shop.db
        url: String,
        /// The table whose rows become documents
        #[arg(long)]
        table: String,
        /// Replace the configuration file if there is one
        #[arg(long)]
        force: bool,
    },
    /// Test the configuration against its databases and engines, and show a sample document of each index
    Check(Format),
    /// Show and add what the database needs: a publication and a slot, or triggers
    Setup {
        #[command(flatten)]
        consent: Consent,
        /// Do not switch a SQLite database to WAL mode
        #[arg(long)]
        keep_journal_mode: bool,
    },
    /// Show and remove what setup added
    Teardown(Consent),
    /// Load what is missing, then follow changes and edits of the file, and serve the HTTP API
    Run {
        /// Stop when caught up, and serve nothing
        #[arg(long)]
        once: bool,
        /// Delete documents whose rows are gone with no logged delete, however many they are; go on
        /// with an engine's index though its database has another address; switch to the rebuild
        /// for an edit whatever its checks say; and take back every alert
        #[arg(long)]
        force: bool,
        /// With a log in Kafka, do one part of the work, and leave the rest to other processes
        #[arg(long)]
        role: Option<Role>,
        /// With --once, print the report as JSON
        #[arg(long, requires = "once")]
        json: bool,
    },
    /// Return when all that is committed now is searchable
    Wait {
        /// The indexes to wait for; all if none is named
        #[arg(value_name = "INDEX")]
        indexes: Vec<String>,
        /// Give up after this long
        #[arg(long, value_name = "SECONDS", value_parser = seconds)]
        timeout: Option<Duration>,
        #[command(flatten)]
        format: Format,
    },
    /// Show each index's state, documents, backlog, lag and last error
    Status(Format),
    /// Send documents to an index that has `push` or `pull`, and return once they are durable
    Push(Push),
    /// Begin or finish a full load, whose records have the action DUMP
    #[command(subcommand)]
    Load(Load),
    /// Stop all work on some indexes; their changes are kept, and they can still be searched
    Pause(Indexes),
    /// Go on with indexes that were paused
    Resume(Indexes),
    /// Fill a new generation of an index while readers use the old one, then switch in one step
    Rebuild(Rebuild),
    /// Take readers back to the generation that they left
    Rollback {
        /// The index
        index: String,
        /// Go back though that generation has parked documents
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Compare every document with its rows, and report the missing, stale and orphaned ones
    Verify(Verify),
    /// Print the row changes of a source's indexed tables as they come, one JSON object a line
    Changes {
        /// The source
        source: String,
    },
    /// Find documents
    Search(Search),
    /// Print every document of an index, one JSON object a line
    Dump {
        /// The index
        index: String,
    },
    /// List, replay or drop the documents that could not be built or written
    #[command(subcommand)]
    Dead(Dead),
}

#[derive(Args)]
pub struct Push {
    /// The index
    pub index: String,
    /// Records such as {"id": "1", "data": {"title": "One"}}, as JSON Lines or a JSON array;
    /// without a file, or with -, standard input
    pub file: Option<PathBuf>,
    /// Send them as DUMP records of this load; they must have been read after it began
    #[arg(long, value_name = "NUMBER")]
    pub load: Option<u32>,
    #[command(flatten)]
    pub format: Format,
}

#[derive(Subcommand)]
pub enum Load {
    /// Begin a load, send what a command then prints, and finish if that ends well
    Run {
        /// The index
        index: String,
        /// Switch though the load has parked documents, or is much smaller than the index
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        format: Format,
        /// The command, with its arguments
        #[arg(last = true, required = true)]
        command: Vec<OsString>,
    },
    /// Begin a generation for DUMP records; it gets the live updates too
    Begin {
        /// The index
        index: String,
        #[command(flatten)]
        format: Format,
    },
    /// Switch readers to that generation, once it has all that was sent
    Finish {
        /// The index
        index: String,
        /// The number that `begin` gave
        load: u32,
        /// Switch though it has parked documents, or is much smaller than the old one
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        format: Format,
    },
}

#[derive(Args)]
pub struct Indexes {
    /// The indexes
    #[arg(value_name = "INDEX", required_unless_present = "tenant")]
    pub indexes: Vec<String>,
    /// All of this tenant's
    #[arg(long)]
    pub tenant: Option<String>,
    #[command(flatten)]
    pub format: Format,
}

#[derive(Args)]
pub struct Rebuild {
    /// The index
    pub index: String,
    /// Load at most this many documents a second, or 0 for no limit; it can be changed meanwhile
    #[arg(long, value_name = "DOCUMENTS")]
    pub rate: Option<u32>,
    /// Switch though the new generation has parked documents, or is much smaller than the old
    #[arg(long)]
    pub force: bool,
    /// Take the name from an index that this deployment did not create; its documents are kept
    #[arg(long)]
    pub adopt: bool,
    /// Return once it has begun; `rea status` shows how it goes
    #[arg(long)]
    pub detach: bool,
    /// End the rebuild that runs; readers stay where they are
    #[arg(long, conflicts_with_all = ["rate", "force", "adopt", "detach"])]
    pub cancel: bool,
    #[command(flatten)]
    pub format: Format,
}

#[derive(Args)]
pub struct Verify {
    /// The index
    pub index: String,
    /// Write or delete each document that differs
    #[arg(long)]
    pub repair: bool,
    /// Let the repair delete most of the index
    #[arg(long, requires = "repair")]
    pub force: bool,
    /// Compare at most this many documents a second
    #[arg(long, value_name = "DOCUMENTS")]
    pub rate: Option<u32>,
    #[command(flatten)]
    pub format: Format,
}

#[derive(Subcommand)]
pub enum Dead {
    /// Show each parked document's index, id and reason
    List {
        #[command(flatten)]
        selection: DeadSelection,
        /// Show at most this many
        #[arg(long)]
        limit: Option<usize>,
        /// Begin after this id
        #[arg(long, value_name = "ID", requires = "index")]
        after: Option<String>,
    },
    /// Read and write parked documents again, and return when that is done
    Replay(DeadSelection),
    /// Forget parked documents; the index keeps what it holds under their ids
    Drop(DeadSelection),
}

#[derive(Args)]
pub struct DeadSelection {
    /// The index; all if none is named
    pub index: Option<String>,
    /// The documents; all if none is named
    #[arg(value_name = "ID", allow_negative_numbers = true)]
    pub ids: Vec<String>,
    #[command(flatten)]
    pub format: Format,
}

#[derive(Args, Clone, Copy)]
pub struct Format {
    /// Print the report as JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Args, Clone, Copy)]
pub struct Consent {
    /// Apply the statements without asking
    #[arg(long, short)]
    pub yes: bool,
    /// Only print the statements
    #[arg(long, conflicts_with = "yes")]
    pub print: bool,
    #[command(flatten)]
    pub format: Format,
}

#[derive(Args)]
pub struct Search {
    /// The index
    pub index: String,
    /// Words, "a phrase", field:value, price:[1 TO 5], -unwanted, or * for everything
    #[arg(allow_hyphen_values = true)]
    pub query: String,
    /// The rest of a query that was not quoted
    #[arg(hide = true)]
    pub more: Vec<String>,
    /// How many hits to show
    #[arg(long, default_value_t = DEFAULT_HITS)]
    pub limit: usize,
    /// How many of the best hits to skip
    #[arg(long, default_value_t = 0)]
    pub offset: usize,
    #[command(flatten)]
    pub format: Format,
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    seconds.ok_or("write a number of seconds, such as 30 or 0.5")
}
