//! What travels over the bus for one id, and which of two wins.

use std::sync::Arc;

/// The event's key is the document's id. A body of `None` deletes.
#[derive(Clone)]
pub(super) enum Dirty {
    /// It is to be read afresh.
    Build,
    Given(Option<Arc<str>>),
    /// It is part of a client's full load.
    Dumped(Option<Arc<str>>),
}

impl Dirty {
    /// The later one wins, unless it knows less. Where documents are only pushed, reading one afresh
    /// gives no more than what was last written.
    pub fn merge(&self, later: &Self, is_pushed: bool) -> Self {
        let rank = |dirty: &Self| match dirty {
            Self::Build if is_pushed => 0,
            Self::Dumped(_) => 1,
            Self::Build | Self::Given(_) => 2,
        };
        if rank(later) < rank(self) { self } else { later }.clone()
    }
}
