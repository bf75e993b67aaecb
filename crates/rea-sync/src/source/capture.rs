//! Publishes a feed's changes on the bus, as `change.<source>.<table>`.

use std::collections::VecDeque;
use std::sync::Mutex;

use rea_bus::Bus;
use tokio::sync::watch;

use super::pace::Pace;
use super::{Change, Feed, Page, Position};
use crate::error::{Error, Result};
use crate::lock;

const MAX_TABLE_TOKEN_BYTES: usize = 256;

#[derive(Debug, Clone)]
pub(crate) enum Captured {
    Change(Change),
    /// Where to resume once all before it is stored. Its topic is `change.<source>._`.
    EndOfPage(Option<Position>),
}

/// Lets callers wait until all that the database had committed is in the log. Requests are numbered.
#[derive(Default)]
pub(crate) struct Barriers {
    requested: watch::Sender<u64>,
    passed: watch::Sender<u64>,
}

impl Barriers {
    pub async fn wait(&self) {
        let mut own = 0;
        self.requested.send_modify(|latest| {
            *latest += 1;
            own = *latest;
        });
        // The sender is `self`'s, so the channel cannot close.
        let _ = self.passed.subscribe().wait_for(|passed| *passed >= own).await;
    }

    pub fn latest_request(&self) -> u64 {
        *self.requested.borrow()
    }

    fn latest_passed(&self) -> u64 {
        *self.passed.borrow()
    }

    pub async fn request_after(&self, known: u64) {
        let _ = self.requested.subscribe().wait_for(|latest| *latest > known).await;
    }

    pub fn pass(&self, request: u64) {
        self.passed
            .send_if_modified(|passed| std::mem::replace(passed, request.max(*passed)) < request);
    }
}

/// Returns when the feed must be started anew.
pub(crate) async fn capture(
    feed: &mut dyn Feed,
    source: &str,
    bus: &Bus,
    barriers: &Barriers,
    retained_bytes: &Mutex<Option<u64>>,
) -> Result<()> {
    // Each request with the offset that was newest when it was first seen. Later writes do not move it.
    let (mut open, mut known) = (VecDeque::<(u64, u64)>::new(), barriers.latest_passed());
    let mut pace = Pace::new();
    loop {
        let request = barriers.latest_request();
        if std::mem::replace(&mut known, request) < request {
            open.push_back((request, feed.newest_offset().await?));
        }
        let is_waiting = || !open.is_empty() || barriers.latest_request() > request;
        let Some(Page { changes, position, offset }) = pace.next(feed, is_waiting).await? else {
            return Ok(());
        };
        if !changes.is_empty() || position.is_some() {
            let (mut table, mut topic) = (String::new(), String::new());
            for change in changes {
                if topic.is_empty() || change.table() != table {
                    table = change.table().into();
                    topic = self::topic(source, &table);
                }
                bus.publish(&topic, Captured::Change(change)).await?;
            }
            let end = Captured::EndOfPage(position);
            if !bus
                .event(&format!("change.{source}._"), end)
                .publish_tracked()
                .await?
                .await
                .is_handled()
            {
                return Err(Error::Transient(
                    "changes could not be stored; they will be read again".into(),
                ));
            }
        }
        feed.confirm();
        *lock(retained_bytes) = feed.retained_bytes();
        while let Some((passed, _)) = open.front().copied().filter(|(_, needed)| *needed <= offset)
        {
            barriers.pass(passed);
            open.pop_front();
        }
        if pace.has_ended {
            return Ok(());
        }
        tokio::select! {
            () = feed.pause() => {}
            () = barriers.request_after(request) => {}
        }
    }
}

/// A table's name may hold anything; a topic's token may not.
pub(crate) fn topic(source: &str, table: &str) -> String {
    let letters = table.chars().map(|letter| if letter.is_alphanumeric() { letter } else { '_' });
    let token: String = letters.take(MAX_TABLE_TOKEN_BYTES / 4).collect();
    format!("change.{source}.{}", if token.is_empty() { "_" } else { &token })
}
