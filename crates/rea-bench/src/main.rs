//! Measures rea beside its peers, in one run, and checks every result.

mod bus;
mod report;

use clap::Parser;

/// Measures rea beside its peers. With no names, it runs everything.
#[derive(Parser)]
struct Arguments {
    /// What to run: routed, pipe, fan-out, keyed
    names: Vec<String>,
    /// How many samples to take of each contestant
    #[arg(long, default_value_t = 7, value_parser = clap::value_parser!(u32).range(1..))]
    samples: u32,
    /// Leave the peers out, as when profiling
    #[arg(long)]
    only_rea: bool,
}

fn main() -> anyhow::Result<()> {
    let arguments = Arguments::parse();
    let wanted =
        |name: &str| arguments.names.is_empty() || arguments.names.iter().any(|n| n == name);
    for workload in bus::Workload::all().iter().filter(|workload| wanted(workload.name)) {
        bus::compare(workload, arguments.samples, arguments.only_rea)?;
    }
    Ok(())
}
