//! Measures rea beside its peers, in one run, and checks every result.

mod bus;
#[cfg(feature = "sync")]
mod durable;
mod report;
#[cfg(feature = "sync")]
mod sync;

use clap::Parser;

/// Measures rea beside its peers.
#[derive(Parser)]
struct Arguments {
    /// What to run; everything if nothing is named. An unknown name lists them all
    names: Vec<String>,
    /// How many samples to take of each contestant [default: 7, or 3 where servers take part]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
    samples: Option<u32>,
    /// How many albums the catalog has
    #[cfg(feature = "sync")]
    #[arg(long, default_value_t = 100_000, value_parser = clap::value_parser!(u32).range(1_000..))]
    albums: u32,
    /// Leave the peers out, as when profiling
    #[arg(long)]
    only_rea: bool,
    /// The binary to measure against servers [default: the `rea` beside this program]
    #[cfg(feature = "sync")]
    #[arg(long, value_name = "FILE")]
    rea: Option<std::path::PathBuf>,
}

type Benchmark<'a> = (&'static str, Box<dyn Fn() -> anyhow::Result<()> + 'a>);

fn main() -> anyhow::Result<()> {
    let arguments = Arguments::parse();
    let Arguments { names, only_rea, .. } = &arguments;
    let samples = &arguments.samples.unwrap_or(7);
    let mut all: Vec<Benchmark<'_>> = Vec::new();
    for workload in bus::Workload::all() {
        all.push((workload.name, Box::new(move || bus::compare(&workload, *samples, *only_rea))));
    }
    all.push(("latency", Box::new(|| bus::compare_latency(*samples))));
    all.push(("neighbours", Box::new(bus::time_beside_blockers)));
    all.push(("matching", Box::new(|| bus::compare_matching(*samples))));
    #[cfg(feature = "sync")]
    {
        all.push(("durable", Box::new(|| durable::compare_with_sqlite(*samples))));
        #[cfg(feature = "kafka")]
        all.push((
            "durable-kafka",
            Box::new(|| durable::compare_with_rdkafka(arguments.samples.unwrap_or(3))),
        ));
        let prepare = || {
            anyhow::Ok((tokio::runtime::Runtime::new()?, sync::Catalog::create(arguments.albums)?))
        };
        let load = move || {
            prepare().and_then(|(runtime, catalog)| {
                runtime.block_on(sync::compare_loads(&catalog, *samples, *only_rea))
            })
        };
        let changes = move || {
            prepare().and_then(|(runtime, catalog)| runtime.block_on(sync::time_changes(&catalog)))
        };
        all.extend::<[Benchmark<'_>; 2]>([
            ("load", Box::new(load)),
            ("changes", Box::new(changes)),
        ]);
        for (name, contest) in sync::servers::CONTESTS {
            let options = sync::servers::Options {
                albums: arguments.albums,
                samples: arguments.samples.unwrap_or(3),
                only_rea: *only_rea,
                rea: arguments.rea.clone(),
            };
            all.push((name, Box::new(move || sync::servers::run(name, contest, &options))));
        }
    }

    let known: Vec<_> = all.iter().map(|(name, _)| *name).collect();
    if let Some(unknown) = names.iter().find(|name| !known.contains(&name.as_str())) {
        anyhow::bail!("there is no benchmark `{unknown}`; choose from {}", known.join(", "));
    }
    let mut wanted =
        all.iter().filter(|(name, _)| names.is_empty() || names.iter().any(|n| n == name));
    wanted.try_for_each(|(_, benchmark)| benchmark())
}
