//! What a handler may return, and what the bus makes of it.

use std::any::Any;
use std::fmt::{self, Display};
use std::sync::Arc;

/// Why an event was not handled.
///
/// Any error that a handler returns counts as a failure worth retrying. Return this type to say
/// that another attempt cannot help.
///
/// ```
/// use rea_bus::{Bus, Failure};
///
/// let bus = Bus::new();
/// let _parser = bus.subscribe::<String>("line").handle(|e| {
///     let number: u32 = e.payload().parse().map_err(Failure::permanent)?;
///     std::fs::metadata(format!("{number}.txt"))?; // any other error is retried
///     Ok::<(), Failure>(())
/// })?;
/// # Ok::<(), rea_bus::SubscribeError>(())
/// ```
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Failure {
    cause: Arc<str>,
    permanent: bool,
}

impl Failure {
    /// A failure that may pass, so the event is retried.
    pub fn transient(cause: impl Display) -> Self {
        Self { cause: format!("{cause:#}").into(), permanent: false }
    }

    /// A failure that will not pass, so the event becomes a dead letter at once.
    pub fn permanent(cause: impl Display) -> Self {
        Self { permanent: true, ..Self::transient(cause) }
    }

    /// Whether retrying is pointless.
    pub fn is_permanent(&self) -> bool {
        self.permanent
    }

    pub(super) fn panic(message: String) -> Self {
        Self::permanent(format_args!("panicked: {message}"))
    }

    #[cold]
    fn of<E: Display + 'static>(error: E) -> Self {
        (&error as &dyn Any).downcast_ref().cloned().unwrap_or_else(|| Self::transient(error))
    }

    pub(super) fn cause(&self) -> &str {
        &self.cause
    }
}

impl<E: std::error::Error> From<E> for Failure {
    fn from(error: E) -> Self {
        Self::transient(error)
    }
}

impl Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.cause)
    }
}

/// What a handler returns: `()`, or a `Result` whose error can be displayed.
pub trait Verdict {
    /// Success, or the reason for failure.
    fn into_result(self) -> Result<(), Failure>;
}

impl Verdict for () {
    #[inline]
    fn into_result(self) -> Result<(), Failure> {
        Ok(())
    }
}

impl<V, E: Display + 'static> Verdict for Result<V, E> {
    #[inline]
    fn into_result(self) -> Result<(), Failure> {
        self.map(drop).map_err(Failure::of)
    }
}

/// What a batch handler returns: one verdict for all (`()` or a `Result<(), E>`), or one for each
/// event, in order (a `Vec<Result<(), E>>`, itself perhaps in a `Result`).
///
/// An event that is left without a verdict has failed.
pub trait BatchVerdict {
    #[doc(hidden)]
    fn into_verdicts(self) -> Verdicts;
}

#[doc(hidden)]
pub enum Verdicts {
    All(Result<(), Failure>),
    Each(Vec<Result<(), Failure>>),
}

impl Verdicts {
    pub(super) fn panic(message: String) -> Self {
        Self::All(Err(Failure::panic(message)))
    }

    pub(super) fn of(&self, index: usize, events: usize) -> Result<(), Failure> {
        match self {
            Self::All(verdict) => verdict.clone(),
            // Too many cannot be lined up with the events, so none of them is believed.
            Self::Each(each) if each.len() <= events && index < each.len() => each[index].clone(),
            Self::Each(each) => Err(Failure::transient(format_args!(
                "the handler gave {} verdicts for {events} events; return one for each",
                each.len()
            ))),
        }
    }
}

impl BatchVerdict for () {
    fn into_verdicts(self) -> Verdicts {
        Verdicts::All(Ok(()))
    }
}

impl<V: BatchVerdict, E: Display + 'static> BatchVerdict for Result<V, E> {
    fn into_verdicts(self) -> Verdicts {
        self.map_or_else(|error| Verdicts::All(Err(Failure::of(error))), V::into_verdicts)
    }
}

impl<V: Verdict> BatchVerdict for Vec<V> {
    fn into_verdicts(self) -> Verdicts {
        Verdicts::Each(self.into_iter().map(V::into_result).collect())
    }
}

/// A closure that only panics or loops returns `!`, which stable Rust can name in no other way.
mod never {
    use super::{BatchVerdict, Failure, Verdict, Verdicts};

    pub trait Returns {
        type Output;
    }

    impl<R> Returns for fn() -> R {
        type Output = R;
    }

    impl Verdict for <fn() -> ! as Returns>::Output {
        fn into_result(self) -> Result<(), Failure> {
            self
        }
    }

    impl BatchVerdict for <fn() -> ! as Returns>::Output {
        fn into_verdicts(self) -> Verdicts {
            self
        }
    }
}
