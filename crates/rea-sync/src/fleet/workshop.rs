//! What a worker makes of its file: the means to read and write each index that can be shared.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use tokio::sync::{Mutex, Semaphore};

use super::protocol::{Answer, Job, Order};
use super::{News, is_read_from_a_server, own_name};
use crate::build::{BATCHES_AT_ONCE, Builder, Built};
use crate::config::{Config, Definition, IndexConfig, SourceConfig};
use crate::error::{Error, Result};
use crate::journal::encode;
use crate::plan::Plan;
use crate::sink::engine::short_digest;
use crate::sink::{Deputy, SinkError, shelf};
use crate::source::{self, Source};
use crate::tenant::{SHARED_CONNECTIONS, Tenant};

/// A job's documents are read and written together, up to this size.
const JOB_BYTES: usize = 4 << 20;
/// All the reasons of an answer must fit a record.
const REASONS_BYTES: usize = 256 << 10;

pub(super) struct Workshop {
    pub config: Arc<Config>,
    indexes: BTreeMap<String, Bench>,
    /// By name.
    sources: BTreeMap<String, Database>,
}

struct Bench {
    deputy: Arc<dyn Deputy>,
    tenant: Arc<Tenant>,
    news: News,
    /// Apart, so that live changes never wait for a load.
    live_turns: Semaphore,
    bulk_turns: Semaphore,
}

struct Database {
    config: SourceConfig,
    connections: Arc<Semaphore>,
    connected: Mutex<Option<Connected>>,
}

/// A database under one version of its schema.
struct Connected {
    source: Arc<dyn Source>,
    /// By encoded definition, each with the digest of its footing.
    builders: HashMap<Vec<u8>, (Arc<dyn Builder>, String)>,
}

impl Workshop {
    /// It makes no request.
    pub fn new(config: &Config) -> Result<Self> {
        let (mut indexes, mut tenants) = (BTreeMap::new(), BTreeMap::new());
        for index in &config.indexes {
            let IndexConfig { name, budget, .. } = index;
            let Some(deputy) =
                shelf(config, index)?.deputy().filter(|_| is_read_from_a_server(config, index))
            else {
                tracing::info!(
                    "index `{name}` cannot be shared, so the capturing process writes it alone"
                );
                continue;
            };
            let tenant = tenants
                .entry(budget.as_ref().map(|it| &it.tenant))
                .or_insert_with(|| Tenant::new(budget.as_ref()));
            let [live_turns, bulk_turns] = [BATCHES_AT_ONCE; 2].map(Semaphore::new);
            indexes.insert(
                name.clone(),
                Bench {
                    deputy,
                    tenant: tenant.clone(),
                    news: News::default(),
                    live_turns,
                    bulk_turns,
                },
            );
        }
        let database = |config: &SourceConfig| {
            let connections = Arc::new(Semaphore::new(SHARED_CONNECTIONS));
            (
                config.name.clone(),
                Database { config: config.clone(), connections, connected: Mutex::default() },
            )
        };
        Ok(Self {
            config: Arc::new(config.clone()),
            indexes,
            sources: config.sources.iter().map(database).collect(),
        })
    }

    pub fn require_work(&self) -> Result<()> {
        if !self.indexes.is_empty() {
            return Ok(());
        }
        Err(Error::Invalid(
            "workers share only indexes that are built from PostgreSQL or MySQL into OpenSearch or Elasticsearch, as \
             no other sink can keep out a late write, and this file has none; `rea run` without a role \
             writes the others"
                .into(),
        ))
    }

    pub fn indexes(&self) -> impl Iterator<Item = &str> {
        self.indexes.keys().map(String::as_str)
    }

    pub async fn carry_out(&self, job: Job) -> Answer {
        let attempt = async {
            let bench = self.indexes.get(&job.index).ok_or_else(|| another_file("index"))?;
            let _turn =
                if job.is_live { &bench.live_turns } else { &bench.bulk_turns }.acquire().await;
            let Built { writes, failed } = self.build(bench, &job.order).await?;
            let mut answer =
                Answer { reached: writes.len() + failed.len(), failed, ..Answer::default() };
            let (written, receipt) = bench.deputy.write(&job.order.permit, writes).await;
            match written {
                Ok(rejected) => answer.failed.extend(rejected),
                Err(SinkError::Partial { cause, unwritten, rejected }) => {
                    answer.failed.extend(rejected);
                    (answer.unwritten, answer.problem) = (unwritten, Some(Error::Transient(cause)));
                }
                Err(error) => answer = Answer { problem: Some(error.into()), ..Answer::default() },
            }
            let most = REASONS_BYTES / answer.failed.len().max(1);
            answer
                .failed
                .iter_mut()
                .for_each(|it| it.reason.truncate(it.reason.floor_char_boundary(most)));
            Ok(Answer { receipt: Some(receipt), ..answer })
        };
        let mut answer = attempt
            .await
            .unwrap_or_else(|problem| Answer { problem: Some(problem), ..Answer::default() });
        if let Some(Error::Invalid(cause) | Error::Blocked(cause) | Error::Transient(cause)) =
            &mut answer.problem
        {
            if let Some(bench) =
                self.indexes.get(&job.index).filter(|bench| bench.news.is_new(cause))
            {
                bench.tenant.warn(format_args!("index `{}`: {cause}", job.index));
            }
            *cause = format!("the worker in {}: {cause}", own_name());
        }
        answer
    }

    async fn build(&self, bench: &Bench, order: &Order) -> Result<Built> {
        let Definition::Tables { source, root } = &order.definition else {
            return Err(another_file("index"));
        };
        let database = self
            .sources
            .get(source)
            .filter(|it| super::database_digest(&it.config) == order.database);
        let database = database.ok_or_else(|| another_file("database"))?;
        let (definition, mut connected) = (encode(root), database.connected.lock().await);
        let mut is_fresh = false;
        let (source, builder) = loop {
            let own = match &mut *connected {
                Some(own) => own,
                none => {
                    is_fresh = true;
                    let source =
                        source::connect_to_database(&database.config, &self.config.name).await?;
                    none.insert(Connected { source, builders: HashMap::new() })
                }
            };
            let opened = async {
                if !own.builders.contains_key(&definition) {
                    let access = own
                        .source
                        .open_index(Plan::new(root, own.source.catalog())?.into())
                        .await?;
                    own.builders
                        .insert(definition.clone(), (access.builder, short_digest(access.footing)));
                }
                match &own.builders[&definition] {
                    (builder, footing) if *footing == order.footing => Ok(builder.clone()),
                    _ => Err(Error::Transient(
                        "it sees another schema than the capturing process does".into(),
                    )),
                }
            };
            match opened.await {
                Ok(builder) => break (own.source.clone(), builder),
                Err(error) if is_fresh => return Err(error),
                Err(_) => *connected = None,
            }
        };
        drop(connected);
        source.heed(&order.told);
        let builder: Arc<dyn Builder> = bench.tenant.ration(builder, &database.connections);
        let built = builder.build_up_to(&order.ids, JOB_BYTES).await;
        if built.is_err() {
            // The schema may have changed, or the server restarted.
            database.connected.lock().await.take_if(|own| Arc::ptr_eq(&own.source, &source));
        }
        built
    }
}

fn another_file(what: &str) -> Error {
    Error::Transient(format!("it has another {what} in its rea.toml; give all the same file"))
}
