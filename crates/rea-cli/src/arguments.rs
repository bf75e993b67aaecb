//! The command line.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand};

use crate::http::DEFAULT_HITS;

/// Keeps search indexes equal to a database.
#[derive(Parser)]
#[command(
    name = "rea",
    version,
    after_help = "To try it: rea demo\n\
        On your own database: rea init sqlite:shop.db --table product; rea setup; rea run\n\n\
        Exit codes: 0 fine, 1 failed, 2 wrong usage or configuration, 3 some documents are parked."
)]
pub struct Arguments {
    /// The configuration file
    #[arg(long, short, global = true, default_value = "rea.toml", value_name = "FILE")]
    pub config: PathBuf,
    #[command(subcommand)]
    pub command: Command,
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
    /// Load what is missing, then follow changes and serve the HTTP API
    Run {
        /// Stop when caught up, and serve nothing
        #[arg(long)]
        once: bool,
        /// Delete documents whose rows are gone with no logged delete, however many they are; and
        /// go on with an engine's index though its database has another address
        #[arg(long)]
        force: bool,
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
