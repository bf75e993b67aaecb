//! What an index is given: by the service, and by its part of the file.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::{Semaphore, watch};

use crate::config::{Config, IndexConfig, Location, SourceConfig};
use crate::error::Result;
use crate::fleet::{Dispatcher, Route, is_read_from_a_server};
use crate::journal::Journal;
use crate::lock;
use crate::sink::{IndexReader, Shelf, shelf};
use crate::source::Barriers;
use crate::supply::{Functions, Puller};
use crate::tenant::{SHARED_CONNECTIONS, Tenant};

/// How soon an index that is deleted while nothing is written is noticed.
const PROBE_EVERY: Duration = Duration::from_secs(2);
/// Many indexes take turns, so that idle ones cost next to nothing.
const BETWEEN_PROBES: Duration = Duration::from_millis(150);

/// What all indexes of a service share.
pub(crate) struct Context {
    pub journal: Journal,
    /// By name.
    pub sources: Mutex<BTreeMap<String, Arc<Upstream>>>,
    pub index_count: AtomicU32,
    /// If workers read and write what they can.
    pub dispatcher: Option<Dispatcher>,
    functions: Functions,
    /// By name.
    tenants: Mutex<BTreeMap<String, Arc<Tenant>>>,
}

/// A source, as the generations that follow it see it.
pub(crate) struct Upstream {
    /// `None` for indexes that follow no database.
    pub config: Option<SourceConfig>,
    pub barriers: Barriers,
    /// What its feed last said.
    pub retained_bytes: Mutex<Option<u64>>,
    /// Changes when it gains or loses a generation.
    pub joined: watch::Sender<()>,
    /// For the indexes that have no tenant.
    pub connections: Arc<Semaphore>,
}

/// What is made of an index's part of the file. An edit replaces all of it.
pub(crate) struct Equipment {
    pub config: Arc<IndexConfig>,
    pub shelf: Arc<dyn Shelf>,
    /// What readers see.
    pub reader: Arc<dyn IndexReader>,
    pub tenant: Arc<Tenant>,
    pub puller: Option<Arc<Puller>>,
    /// To its workers, if it has any.
    pub route: Option<Arc<Route>>,
    /// A permit for each byte of the requests that bring it records.
    pub request_bytes: Arc<Semaphore>,
    pub unsized_request: Arc<tokio::sync::Mutex<()>>,
}

impl Context {
    pub fn new(
        journal: Journal,
        functions: Functions,
        dispatcher: Option<Dispatcher>,
    ) -> Arc<Self> {
        let (sources, index_count, tenants) = Default::default();
        Arc::new(Self { journal, sources, index_count, dispatcher, functions, tenants })
    }

    pub fn source(&self, name: &str) -> Option<Arc<Upstream>> {
        lock(&self.sources).get(name).cloned()
    }

    pub fn probe_every(&self) -> Duration {
        PROBE_EVERY.max(BETWEEN_PROBES * self.index_count.load(Relaxed))
    }

    /// It makes no request, and changes nothing that runs.
    pub fn equip(&self, config: &Config, index: &IndexConfig) -> Result<Arc<Equipment>> {
        let tenant = index.budget.as_ref().map_or_else(
            || Tenant::new(None),
            |budget| {
                let mut tenants = lock(&self.tenants);
                let known =
                    tenants.get(&budget.tenant).filter(|it| it.budget == index.budget).cloned();
                let tenant = known.unwrap_or_else(|| Tenant::new(Some(budget)));
                tenants.insert(budget.tenant.clone(), tenant.clone());
                tenant
            },
        );
        let equipment = Equipment::new(config, index, tenant, &self.functions)?;
        let can_be_shared =
            equipment.shelf.deputy().is_some() && is_read_from_a_server(config, index);
        let route =
            self.dispatcher.as_ref().filter(|_| can_be_shared).map(|it| it.route(&index.name));
        Ok(Arc::new(Equipment { route, ..equipment }))
    }
}

impl Equipment {
    pub fn new(
        config: &Config,
        index: &IndexConfig,
        tenant: Arc<Tenant>,
        functions: &Functions,
    ) -> Result<Self> {
        let shelf = shelf(config, index)?;
        Ok(Self {
            config: Arc::new(index.clone()),
            reader: shelf.reader(),
            shelf,
            tenant,
            puller: Puller::new(index, functions)?.map(Arc::new),
            route: None,
            request_bytes: Arc::new(Semaphore::new(index.share.max_request_bytes() / 4 * 5)),
            unsized_request: Arc::default(),
        })
    }
}

impl Upstream {
    pub fn has_a_slot(&self) -> bool {
        self.config.as_ref().is_some_and(|config| {
            matches!(config.location, Location::Postgres(_)) && config.messages.is_none()
        })
    }

    pub fn new(config: Option<SourceConfig>) -> Arc<Self> {
        let (barriers, retained_bytes, joined) = Default::default();
        let connections = Arc::new(Semaphore::new(SHARED_CONNECTIONS));
        Arc::new(Self { config, barriers, retained_bytes, joined, connections })
    }
}
