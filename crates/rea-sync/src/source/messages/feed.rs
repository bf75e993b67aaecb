//! Pages of changes from a source's topics. A message that cannot be read is parked, and passed over.

use std::collections::VecDeque;
use std::time::Duration;

use async_trait::async_trait;
use futures::FutureExt;
use rea_log::kafka::{Message, Place, Reader};
use rea_log::{Commit, LogError};
use tokio::time::{Instant, timeout_at};

use super::format::{self, Notice, What};
use super::topics::{Offsets, Topics};
use crate::error::{Error, Result};
use crate::journal::unread_messages;
use crate::source::{Change, Feed, Page};

const PAGE_CHANGES: usize = 4_096;
const PAGE_BYTES: usize = 8 << 20;
/// How often it looks whether the partitions and the schema are still as they were.
const LOOK_EVERY: Duration = Duration::from_secs(10);
/// For a wait that only the end of a Kafka transaction stands before.
const WHILE_WAITED_FOR: Duration = Duration::from_millis(100);
/// So many mean that something is wrong with all of them.
const MAX_UNREAD: u64 = 10_000;

/// What a page of messages comes to.
#[derive(Default)]
pub(super) struct Harvest {
    pub changes: Vec<Change>,
    /// Stored before the changes are.
    pub commit: Commit,
}

/// Makes a source's changes of its messages.
#[async_trait]
pub(super) trait Interpreter: Send + Sync {
    /// The inner error is the reason to park it.
    async fn take(
        &mut self,
        notice: Notice,
        place: &Place,
        harvest: &mut Harvest,
    ) -> Result<Result<(), String>>;

    /// For a message that nobody can read.
    fn miss(&mut self) {}

    /// After a page's last message, which `offsets` follow.
    async fn end_page(&mut self, offsets: &Offsets, harvest: &mut Harvest) -> Result<()>;

    /// Whether the schema is still the one that it was made for.
    async fn is_current(&self) -> Result<bool> {
        Ok(true)
    }
}

pub(super) struct MessageFeed {
    topics: Topics,
    interpreter: Box<dyn Interpreter>,
    reader: Box<dyn Reader>,
    /// Taken from the reader, and not yet in a page.
    arrived: Option<Result<Message, LogError>>,
    offsets: Offsets,
    /// The page's offset is the number of these that have been reached.
    targets: VecDeque<Offsets>,
    reached: u64,
    next_look: Instant,
    has_met_statement: bool,
}

pub(super) fn park(
    topics: &Topics,
    Place { topic, partition, offset }: &Place,
    reason: &str,
    commit: &mut Commit,
) {
    let id = format!("message:{topic}/{partition}/{offset}");
    commit.put(&unread_messages(&topics.source), &id, reason.into());
}

impl MessageFeed {
    pub fn start(
        topics: &Topics,
        offsets: Offsets,
        interpreter: impl Interpreter + 'static,
    ) -> Result<Box<dyn Feed>> {
        let places = offsets.iter().map(|((topic, partition), offset)| Place {
            topic: topic.clone(),
            partition: *partition,
            offset: *offset,
        });
        Ok(Box::new(Self {
            reader: topics.cluster.read(&topics.group, &Vec::from_iter(places))?,
            topics: topics.clone(),
            interpreter: Box::new(interpreter),
            arrived: None,
            offsets,
            targets: VecDeque::new(),
            reached: 0,
            next_look: Instant::now() + LOOK_EVERY,
            has_met_statement: false,
        }))
    }

    async fn take(
        &mut self,
        Message { place, key, value }: Message,
        harvest: &mut Harvest,
    ) -> Result<Result<(), String>> {
        let notice = match format::read(self.topics.format, key.as_deref(), value.as_deref()) {
            Ok(Some(notice)) => notice,
            Ok(None) => return Ok(Ok(())),
            Err(reason) => {
                self.interpreter.miss();
                return Ok(Err(reason));
            }
        };
        match notice.what {
            What::Definition | What::Drop => self.next_look = Instant::now(),
            What::Statement if !std::mem::replace(&mut self.has_met_statement, true) => {
                tracing::warn!(
                    "topic `{}` holds the text of a statement that changes rows; unless the database has \
                 binlog_format = ROW, their changes are missed",
                    place.topic
                )
            }
            _ => {}
        }
        self.interpreter.take(notice, &place, harvest).await
    }

    fn unread(&self) -> u64 {
        self.topics
            .journal
            .as_ref()
            .map_or(0, |journal| journal.log.total(&[&unread_messages(&self.topics.source)]).items)
    }
}

#[async_trait]
impl Feed for MessageFeed {
    async fn next(&mut self) -> Result<Option<Page>> {
        if Instant::now() >= self.next_look {
            if self.topics.partitions_now().await? != self.topics.partitions
                || !self.interpreter.is_current().await?
            {
                return Ok(None);
            }
            self.next_look = Instant::now() + LOOK_EVERY;
        }
        let (mut harvest, mut bytes, before) = (Harvest::default(), 0, self.offsets.clone());
        let (mut parked, mut first_reason) = (0, None);
        while harvest.changes.len() < PAGE_CHANGES && bytes < PAGE_BYTES && parked < PAGE_CHANGES {
            let Some(message) = self.arrived.take().or_else(|| self.reader.next().now_or_never())
            else {
                for Place { topic, partition, offset } in self.reader.positions() {
                    self.offsets
                        .entry((topic, partition))
                        .and_modify(|known| *known = offset.max(*known));
                }
                break;
            };
            let message = message?;
            let place = message.place.clone();
            bytes += 64 + message.value.as_ref().map_or(0, Vec::len);
            if let Err(reason) = self.take(message, &mut harvest).await? {
                park(&self.topics, &place, &reason, &mut harvest.commit);
                parked += 1;
                first_reason.get_or_insert(reason);
            }
            self.offsets.insert((place.topic, place.partition), place.offset + 1);
        }
        let has_moved = self.offsets != before;
        if let Some(reason) = first_reason {
            let source = &self.topics.source;
            if self.unread() >= MAX_UNREAD {
                return Err(Error::Transient(format!(
                    "source `{source}` has {MAX_UNREAD} parked messages, and another cannot be read: {reason}; \
                     it goes on once `rea dead drop` has made room"
                )));
            }
            tracing::warn!(
                "source `{source}` passes over {parked} of its messages: {reason}; see `rea dead list`"
            );
        }
        if has_moved {
            self.interpreter.end_page(&self.offsets, &mut harvest).await?;
        }
        if let Some(journal) = self.topics.journal.as_ref().filter(|_| !harvest.commit.is_empty()) {
            journal.log.commit(harvest.commit).await?;
        }
        let is_reached = |target: &mut Offsets| {
            target.iter().all(|(partition, end)| self.offsets[partition] >= *end)
        };
        while self.targets.pop_front_if(is_reached).is_some() {
            self.reached += 1;
        }
        let position = has_moved.then(|| self.topics.position(&self.offsets));
        Ok(Some(Page { changes: harvest.changes, position, offset: self.reached }))
    }

    /// That is all that the other program has written by now, which may lag behind its database.
    async fn newest_offset(&mut self) -> Result<u64> {
        let ends = self.topics.ends().await?;
        self.targets.push_back(ends);
        Ok(self.reached + self.targets.len() as u64)
    }

    /// Kafka keeps messages by age, whoever has read them.
    fn confirm(&mut self) {}

    async fn pause(&mut self) {
        if self.arrived.is_none() {
            let due = if self.targets.is_empty() {
                self.next_look
            } else {
                Instant::now() + WHILE_WAITED_FOR
            };
            self.arrived = timeout_at(due, self.reader.next()).await.ok();
        }
    }

    async fn finish(self: Box<Self>) {}
}
