//! The payload that a subscription to every type sees.

use std::any::{Any, type_name};
use std::fmt;
use std::sync::Arc;

use super::Payload;

/// A payload of whatever type. See [`Bus::subscribe_any`](crate::Bus::subscribe_any).
#[derive(Clone)]
pub struct AnyPayload {
    type_name: &'static str,
    /// Missing if the payload's `Clone` panicked.
    value: Option<Arc<dyn Any + Send + Sync>>,
}

impl AnyPayload {
    pub(crate) fn new<T: Payload>(value: Option<T>) -> Self {
        Self { type_name: type_name::<T>(), value: value.map(|value| Arc::new(value) as _) }
    }

    /// The name of its Rust type.
    pub fn type_name(&self) -> &'static str {
        self.type_name
    }

    /// The payload, if it is a `T`.
    pub fn downcast_ref<T: Payload>(&self) -> Option<&T> {
        self.value.as_ref()?.downcast_ref()
    }
}

impl fmt::Debug for AnyPayload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("AnyPayload").field(&self.type_name).finish()
    }
}
