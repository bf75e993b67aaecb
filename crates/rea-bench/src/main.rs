//! Measures rea beside its peers, in one run, and checks every result.

mod bus;
mod report;
mod sync;

use clap::Parser;

/// Measures rea beside its peers. With no names, it runs everything.
#[derive(Parser)]
struct Arguments {
    /// What to run
    #[arg(value_parser = ["routed", "pipe", "fan-out", "keyed", "load", "changes"])]
    names: Vec<String>,
    /// How many samples to take of each contestant
    #[arg(long, default_value_t = 7, value_parser = clap::value_parser!(u32).range(1..))]
    samples: u32,
    /// How many albums the catalog has
    #[arg(long, default_value_t = 100_000, value_parser = clap::value_parser!(u32).range(1_000..))]
    albums: u32,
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
    if wanted("load") || wanted("changes") {
        let (runtime, catalog) =
            (tokio::runtime::Runtime::new()?, sync::Catalog::create(arguments.albums)?);
        if wanted("load") {
            runtime.block_on(sync::compare_loads(
                &catalog,
                arguments.samples,
                arguments.only_rea,
            ))?;
        }
        if wanted("changes") {
            runtime.block_on(sync::time_changes(&catalog))?;
        }
    }
    Ok(())
}
