//! Reads many documents from one snapshot of a server.

use std::sync::Arc;

use async_trait::async_trait;

use super::resolver::ById;
use super::{Lookup, Problem, Select, Server};
use crate::build::{Assembly, ChunkReader, Layout};
use crate::error::Result;
use crate::plan::Plan;
use crate::sink::Write;

pub(super) struct ServerBuilder<S: Server> {
    by_id: Arc<ById<S>>,
    layout: Layout,
    /// By part.
    queries: Vec<S::Query>,
}

impl<S: Server> ServerBuilder<S> {
    pub async fn new(by_id: &Arc<ById<S>>, plan: &Plan) -> Result<Self> {
        let ((layout, parts), mut queries) = (Layout::new(plan), Vec::new());
        for part in parts {
            let lookup = part.join.map_or(by_id.lookup(), |join| Lookup::down(&plan.joins[join]));
            let (table, values, node) = (part.table, part.values, part.node);
            let select = Select { table, lookup: Some(lookup), values, node, cursor_columns: 0 };
            queries.push(by_id.server.compile(select).await?);
        }
        Ok(Self { by_id: by_id.clone(), layout, queries })
    }

    async fn assemble(
        &self,
        snapshot: &mut S::Snapshot,
        assembly: &mut Assembly<'_>,
        ids: &[String],
    ) -> Result<(), Problem> {
        for (nth, query) in self.queries.iter().enumerate() {
            let wanted = if nth == 0 { self.by_id.keys(ids) } else { assembly.next_part() };
            if !wanted.is_empty() {
                let server = &self.by_id.server;
                server.run(snapshot, query, &wanted, None, &mut |row| assembly.add(row)).await?;
            }
        }
        Ok(())
    }
}

#[async_trait]
impl<S: Server> ChunkReader for ServerBuilder<S> {
    async fn read(&self, ids: &[String]) -> Result<Result<Vec<Write>, String>> {
        let (server, mut assembly) = (&self.by_id.server, Assembly::new(&self.layout, ids));
        let mut snapshot = server.snapshot().await?;
        let fault = match self.assemble(&mut snapshot, &mut assembly, ids).await {
            Ok(()) => None,
            Err(Problem::Data(fault)) => Some(fault),
            Err(Problem::Failed(error)) => return Err(error),
        };
        server.release(snapshot).await;
        Ok(match (fault, ids) {
            (None, _) => assembly.finish(),
            // The fault may be the id's: one from before the key's type was changed.
            (Some(_), [id]) if self.by_id.exist(ids).await? == [false] => {
                Ok(vec![Write { id: id.clone(), json: None }])
            }
            (Some(fault), _) => Err(fault),
        })
    }
}
