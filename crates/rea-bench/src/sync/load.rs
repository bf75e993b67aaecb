//! A full load, beside tantivy alone with the same schema and its documents ready-made.

use std::time::Instant;

use anyhow::{Context, anyhow, ensure};
use rea_sync::sink::embedded::baseline;
use tantivy::IndexWriter;

use super::Catalog;
use crate::report::{median, verdict};

const TARGET: f64 = 0.7;
pub(super) const MEGABYTES_PER_THREAD: [usize; 2] = [50, 300];

/// Returns documents a second, with one commit at the end.
pub(super) fn tantivy_alone(
    catalog: &Catalog,
    documents: &[(String, String)],
    megabytes: usize,
) -> anyhow::Result<f64> {
    let ready = documents
        .iter()
        .map(|(id, json)| baseline::document(id, json).map_err(|reason| anyhow!(reason)));
    let ready = ready.collect::<anyhow::Result<Vec<_>>>()?;
    let folder = tempfile::tempdir_in(catalog.folder.path())?;
    let threads = std::thread::available_parallelism()?.get().min(8);

    let began = Instant::now();
    let index = baseline::create_index(folder.path())?;
    let mut writer: IndexWriter =
        index.writer_with_num_threads(threads, (threads * megabytes) << 20)?;
    for document in ready {
        writer.add_document(document)?;
    }
    writer.commit()?;
    let took = began.elapsed();

    ensure!(
        index.reader()?.searcher().num_docs() == documents.len() as u64,
        "tantivy lost documents"
    );
    writer.wait_merging_threads()?;
    Ok(documents.len() as f64 / took.as_secs_f64())
}

pub async fn compare_loads(catalog: &Catalog, samples: u32, only_rea: bool) -> anyhow::Result<()> {
    let documents = catalog.documents()?;
    let bytes = documents.iter().map(|(_, json)| json.len()).sum::<usize>() / documents.len();
    let (mut rea, mut alone) = (Vec::new(), MEGABYTES_PER_THREAD.map(|_| Vec::new()));
    for _ in 0..samples {
        let config = catalog.fresh_config().await?;
        let began = Instant::now();
        let service = Catalog::load(&config).await?;
        rea.push(f64::from(catalog.albums) / began.elapsed().as_secs_f64());
        catalog.verify(&service).await?;
        service.stop().await;
        drop(service);
        for (megabytes, rates) in
            MEGABYTES_PER_THREAD.into_iter().zip(&mut alone).filter(|_| !only_rea)
        {
            rates.push(tantivy_alone(catalog, &documents, megabytes)?);
        }
    }

    println!(
        "\nload: {} documents of {bytes} bytes, from SQLite into the embedded index",
        catalog.albums
    );
    let rea = median(&rea).context("no samples")?;
    println!("  {:<34}{rea:>14.0} documents a second", "rea");
    let medians = alone
        .iter()
        .zip(MEGABYTES_PER_THREAD)
        .filter_map(|(rates, megabytes)| Some((median(rates)?, megabytes)));
    if let Some((alone, megabytes)) = medians.max_by(|a, b| a.0.total_cmp(&b.0)) {
        println!(
            "  {:<34}{alone:>14.0} documents a second, at its best with {megabytes} MB a thread",
            "tantivy alone"
        );
        let share = rea / alone;
        println!(
            "  {:.0}% of tantivy alone; target {:.0}%: {}",
            share * 100.0,
            TARGET * 100.0,
            verdict(share >= TARGET)
        );
    }
    Ok(())
}
