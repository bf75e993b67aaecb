//! The trace context that an event may carry.

use std::fmt;

/// An event's place in a distributed trace, as W3C Trace Context defines it. It prints as a
/// `traceparent` header.
///
/// ```
/// use rea_bus::TraceContext;
///
/// let header = "00-000000000000000000000000000000ab-00000000000000cd-01";
/// let trace = TraceContext::from_traceparent(header).unwrap();
/// assert_eq!(trace, TraceContext { trace_id: 0xab, span_id: 0xcd, sampled: true });
/// assert_eq!(trace.to_string(), header);
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct TraceContext {
    /// The whole trace.
    pub trace_id: u128,
    /// The span that published the event.
    pub span_id: u64,
    /// Whether the trace is being recorded.
    pub sampled: bool,
}

impl TraceContext {
    /// That of the event which the calling handler is handling.
    #[inline]
    pub fn current() -> Option<Self> {
        crate::context::trace()
    }

    /// Reads a `traceparent` header. The standard has a malformed one ignored, hence `None`.
    pub fn from_traceparent(header: &str) -> Option<Self> {
        let mut fields = header.trim().split('-');
        let mut hex = |digits: usize| {
            let field = fields.next().filter(|field| field.len() == digits)?;
            let is_hex = field.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
            u128::from_str_radix(field, 16).ok().filter(|_| is_hex)
        };
        let (version, trace_id, span_id, flags) = (hex(2)?, hex(32)?, hex(16)? as u64, hex(2)?);
        // Later versions may add fields; version 0 has none, and 255 is reserved.
        let known_shape = version != 0xff && (version > 0 || fields.next().is_none());
        let trace = Self { trace_id, span_id, sampled: flags & 1 == 1 };
        (known_shape && trace_id != 0 && span_id != 0).then_some(trace)
    }
}

impl fmt::Display for TraceContext {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { trace_id, span_id, sampled } = self;
        write!(f, "00-{trace_id:032x}-{span_id:016x}-{:02x}", u8::from(*sampled))
    }
}
