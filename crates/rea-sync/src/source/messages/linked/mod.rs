//! Messages, with the database that they tell of. It needs no replication and no setup.

mod links;

use std::sync::{Arc, Mutex};

use async_trait::async_trait;

use super::feed::MessageFeed;
use super::topics::Topics;
use crate::config::{Format, SourceConfig};
use crate::error::{Error, Result};
use crate::lock;
use crate::plan::{Catalog, Outline, Plan, Watch, Watched};
use crate::source::{
    Dialect, Feed, Following, IndexAccess, Position, Source, WatchAccess, connect_to_database,
};
use links::Links;

pub(super) struct Linked {
    topics: Topics,
    database: Arc<Database>,
}

struct Database {
    config: SourceConfig,
    deployment: String,
    source: Arc<dyn Source>,
    /// What has been opened on it, each with its footing.
    opened: Mutex<Vec<(Outline, Vec<u8>)>>,
}

impl Database {
    /// Not every tool tells of a change of schema, so this looks.
    async fn is_current(&self, tables: &Watched) -> Result<bool> {
        let now = connect_to_database(&self.config, &self.deployment).await?;
        let shape = |catalog: &Catalog, name: &str| format!("{:?}", catalog.table(name));
        if tables
            .keys()
            .any(|name| shape(now.catalog(), name) != shape(self.source.catalog(), name))
        {
            return Ok(false);
        }
        let opened = lock(&self.opened).clone();
        for (outline, before) in opened {
            let footing = match outline {
                Outline::Tables(plan) => now.open_index(plan).await?.footing,
                Outline::Watch(watch) => now.open_watch(watch).await?.footing,
            };
            if footing != before {
                return Ok(false);
            }
        }
        // A server that has restarted, or a file with a new schema, refuses those who knew the old one.
        Ok(self.source.incarnation() == now.incarnation())
    }
}

impl Linked {
    pub async fn connect(topics: Topics, config: &SourceConfig, deployment: &str) -> Result<Self> {
        let (source, opened) = (connect_to_database(config, deployment).await?, Mutex::default());
        let database =
            Database { config: config.clone(), deployment: deployment.into(), source, opened };
        Ok(Self { topics, database: database.into() })
    }
}

#[async_trait]
impl Source for Linked {
    fn catalog(&self) -> &Catalog {
        self.database.source.catalog()
    }

    fn dialect(&self) -> Dialect {
        self.database.source.dialect()
    }

    async fn open_watch(&self, watch: Arc<Watch>) -> Result<WatchAccess> {
        let access = self.database.source.open_watch(watch.clone()).await?;
        lock(&self.database.opened).push((Outline::Watch(watch), access.footing.clone()));
        Ok(access)
    }

    async fn open_index(&self, plan: Arc<Plan>) -> Result<IndexAccess> {
        let mut access = self.database.source.open_index(plan.clone()).await?;
        access.advice.extend(links::advice(self.catalog(), &plan.watched()));
        lock(&self.database.opened).push((Outline::Tables(plan), access.footing.clone()));
        Ok(access)
    }

    fn obstacles(&self, watched: &Watched) -> Vec<Error> {
        self.database.source.obstacles_to_messages(watched)
    }

    fn advice(&self) -> Vec<String> {
        let silence = match self.topics.format {
            Format::Maxwell => "Maxwell never tells of a TRUNCATE",
            Format::Debezium => "Debezium tells of a TRUNCATE only if `skipped.operations` lets it",
            Format::Canal | Format::Rea => return Vec::new(),
        };
        vec![format!("{silence}; after one, run `rea verify --repair`")]
    }

    async fn follow(
        &self,
        watched: &Watched,
        saved: Option<Position>,
        _: bool,
    ) -> Result<Following> {
        let (offsets, is_continuous) = match saved.and_then(|saved| self.topics.offsets(&saved)) {
            Some(saved) => {
                let (offsets, gaps) = self.topics.resume(&saved).await?;
                for gap in &gaps {
                    tracing::warn!(
                        "topic `{}` has lost messages that rea had not read, so the indexes are compared with their tables",
                        gap.topic
                    );
                }
                // A topic that is new to it may have lost some too.
                let is_known = |(topic, _): &(String, u32)| saved.contains_key(&(topic.clone(), 0));
                let is_continuous = gaps.is_empty() && offsets.keys().all(is_known);
                (offsets, is_continuous)
            }
            None => (self.topics.ends().await?, false),
        };
        // The last run's work, and a load, must see what those before these offsets tell of.
        self.database.source.heed_all(&[]).await?;
        let (position, links) = (
            self.topics.position(&offsets),
            Links::new(&self.database, watched, self.topics.format),
        );
        Ok(Following {
            feed: MessageFeed::start(&self.topics, offsets, links)?,
            position,
            is_continuous,
        })
    }

    fn told(&self) -> Position {
        self.database.source.told()
    }

    async fn tail(&self, _: &Watched) -> Result<Box<dyn Feed>> {
        Err(self.topics.has_no_tail())
    }
}
