//! Binds a generation's outline to whatever finds and builds its documents.

use std::sync::Arc;

use crate::error::{Error, Result};
use crate::index::Equipment;
use crate::plan::Outline;
use crate::source::{IndexAccess, Source, WatchAccess, Watcher};
use crate::supply::Supply;
use tokio::sync::Semaphore;

/// Also returns the source's part in supplied documents. Each call to the source takes one of the
/// tenant's connections, or else one of those `shared`.
pub(crate) async fn open(
    outline: &Outline,
    source: &dyn Source,
    Equipment { config, reader, tenant, puller, .. }: &Equipment,
    shared: &Arc<Semaphore>,
) -> Result<(IndexAccess, Option<Arc<dyn Watcher>>)> {
    match outline {
        Outline::Tables(plan) => {
            let access = source.open_index(plan.clone()).await?;
            let (resolver, builder) =
                (tenant.ration(access.resolver, shared), tenant.ration(access.builder, shared));
            Ok((IndexAccess { resolver, builder, ..access }, None))
        }
        Outline::Watch(_) if config.pull.is_some() && puller.is_none() => {
            Err(Error::Invalid(format!(
                "index `{}` is built by a function, which only an application that embeds rea can supply; \
             give `pull` a `url` instead",
                config.name
            )))
        }
        Outline::Watch(watch) => {
            let WatchAccess { watcher, footing } = source.open_watch(watch.clone()).await?;
            let watcher: Arc<dyn Watcher> = tenant.ration(watcher, shared);
            let supply = Arc::new(Supply {
                puller: puller.clone(),
                watcher: watcher.clone(),
                readers: reader.clone(),
            });
            Ok((
                IndexAccess {
                    resolver: supply.clone(),
                    builder: supply,
                    advice: Vec::new(),
                    footing,
                },
                Some(watcher),
            ))
        }
    }
}
