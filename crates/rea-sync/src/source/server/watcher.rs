//! Runs the queries of `watch` rules on a server.

use std::sync::Arc;

use async_trait::async_trait;

use super::Server;
use crate::error::Result;
use crate::plan::{JoinId, Watch};
use crate::resolve::Found;
use crate::source::{WatchAccess, Watcher};
use crate::value::Values;

struct ServerWatcher<S: Server> {
    server: Arc<S>,
    watch: Arc<Watch>,
    /// By rule.
    id_types: Vec<Option<S::IdType>>,
}

/// `footing` is as in [`WatchAccess`].
pub(in crate::source) async fn open_watch<S: Server>(
    server: Arc<S>,
    watch: Arc<Watch>,
    footing: Vec<u8>,
) -> Result<WatchAccess> {
    let mut id_types = Vec::new();
    for rule in &watch.rules {
        id_types.push(server.check_rule(rule).await?);
    }
    Ok(WatchAccess { watcher: Arc::new(ServerWatcher { server, watch, id_types }), footing })
}

#[async_trait]
impl<S: Server> Watcher for ServerWatcher<S> {
    async fn keys(
        &self,
        rule: JoinId,
        links: Vec<Values>,
        after: Option<Values>,
        limit: usize,
    ) -> Result<Vec<Found>> {
        let (server, mut found) = (&self.server, Vec::new());
        let (rule, id_type) = (&self.watch.rules[rule], &self.id_types[rule]);
        let query = rule.query.as_ref().zip(id_type.as_ref()).expect("other rules need no query");
        let (mut snapshot, after) =
            (server.snapshot().await?, after.as_ref().map(|after| &after[0]));
        for (matched, link) in links.iter().enumerate() {
            let ids = server
                .find_keys(&mut snapshot, rule, query, link, after, limit - found.len())
                .await?;
            found.extend(ids.into_iter().map(|id| Found::id(matched, id)));
            if found.len() == limit {
                break;
            }
        }
        server.release(snapshot).await;
        Ok(found)
    }

    async fn visible_position(&self) -> Result<Option<String>> {
        let position = self.server.position();
        self.server.release(self.server.snapshot().await?).await;
        Ok(Some(position))
    }
}
