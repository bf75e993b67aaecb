//! Cuts writes into requests of a size that the engine takes, and finds the documents at fault.
//!
//! Nothing is retried here: what the engine cannot take now goes back to the bus.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::{Failure, Result, Sender, Sent};
use crate::sink::{Rejected, SinkError, Write};

const MAX_REQUEST_BYTES: usize = 4 << 20;
/// Smaller requests would add to an overloaded engine's work.
const MIN_BYTES_WHEN_OVERLOADED: usize = 32 << 10;

/// Halves when a request fails, and grows by a sixteenth when a full one succeeds.
pub(in crate::sink) struct Batches {
    request_bytes: AtomicUsize,
}

impl Batches {
    pub fn new() -> Self {
        Self { request_bytes: AtomicUsize::new(MAX_REQUEST_BYTES) }
    }

    pub async fn write(&self, sender: &dyn Sender, writes: &[Write]) -> Result<Vec<Rejected>> {
        let (mut rejected, mut unwritten, mut trouble) = (Vec::new(), Vec::new(), None);
        let mut waiting = vec![writes];
        while trouble.is_none()
            && let Some(next) = waiting.pop()
        {
            let (sending, bytes) = self.first_request(next);
            waiting.extend(Some(&next[sending.len()..]).filter(|rest| !rest.is_empty()));
            let mut reject = |write: &Write, reason| {
                rejected.push(Rejected { id: write.id.clone(), reason });
            };
            match (sender.send(sending).await, sending) {
                (Ok(Sent::Judged(failures)), _) => {
                    for (place, failure) in failures {
                        match failure {
                            Failure::Rejected(reason) => reject(&sending[place], reason),
                            Failure::Passing(error) => {
                                let id = &sending[place].id;
                                unwritten.push(id.clone());
                                trouble.get_or_insert_with(|| format!("document {id:?}: {error}"));
                            }
                        }
                    }
                }
                (Ok(Sent::Spoiled(reason)), [only]) => reject(only, reason),
                (Ok(Sent::TooLarge), [only]) => reject(only, too_large(bytes)),
                (Ok(Sent::Spoiled(_)), _) => {
                    let (first, second) = sending.split_at(sending.len() / 2);
                    waiting.extend([second, first]);
                }
                (Ok(Sent::TooLarge), _) => {
                    self.request_bytes.fetch_min(bytes / 2, Relaxed);
                    waiting.push(sending);
                    continue;
                }
                (Err(error), _) if error.ends_session() => return Err(error),
                (Err(error), _) => {
                    waiting.push(sending);
                    trouble = Some(error.to_string());
                }
            }
            self.adapt(bytes, trouble.is_none());
        }
        let Some(cause) = trouble else { return Ok(rejected) };
        unwritten.extend(waiting.into_iter().flatten().map(|write| write.id.clone()));
        Err(SinkError::Partial { cause, unwritten, rejected })
    }

    /// As many as fit, and at least one if there is one; with their size.
    fn first_request<'a>(&self, writes: &'a [Write]) -> (&'a [Write], usize) {
        let (limit, mut count, mut bytes) = (self.request_bytes.load(Relaxed), 0, 0);
        while let Some(next) = writes.get(count).map(Write::request_bytes)
            && (count == 0 || bytes + next <= limit)
        {
            (count, bytes) = (count + 1, bytes + next);
        }
        (&writes[..count], bytes)
    }

    fn adapt(&self, sent_bytes: usize, has_succeeded: bool) {
        let limit = self.request_bytes.load(Relaxed);
        if !has_succeeded {
            self.request_bytes.fetch_min((sent_bytes / 2).max(MIN_BYTES_WHEN_OVERLOADED), Relaxed);
        } else if sent_bytes >= limit / 2 {
            self.request_bytes.store((limit + limit / 16).min(MAX_REQUEST_BYTES), Relaxed);
        }
    }
}

fn too_large(bytes: usize) -> String {
    format!(
        "at about {bytes} bytes it is too large for one request (413); raise the limit of the engine \
         or its proxy, or leave fields out"
    )
}
