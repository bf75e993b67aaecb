//! One member of a subscription's consumer group. A thread of its own polls, so that the group hears
//! from it however slow the handler is.
//!
//! An offset is handed to librdkafka only once all before it is handled. Partitions are given up only
//! once the handler has let go of what was read, so that two members never work on one key.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer, ConsumerContext, Rebalance};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::{ClientContext, Message, Offset, TopicPartitionList};
use tokio::sync::{mpsc, watch};

use super::record;
use crate::durable::backend::{Following, Handouts};
use crate::durable::frame::is_full;
use crate::kafka::client::{CONSUMER_DEFAULTS, Client, PATIENCE, Troubles, passes_by_itself};
use crate::relay::Cursor;
use crate::{Amount, Entry, LogError, Record, lock};

const QUEUED_PIECES: usize = 128;
const POLL: Duration = Duration::from_millis(100);
const LOOK_AGAIN: Duration = Duration::from_millis(1);
/// Pausing throws away what was fetched ahead, so a handler is first waited for this long.
const PAUSE_AFTER: Duration = Duration::from_secs(1);
/// For the calls that are running. The whole group waits meanwhile.
const HAND_OVER_WITHIN: Duration = Duration::from_secs(30);

/// By partition, the offset to go on from.
type Offsets = BTreeMap<i32, i64>;

pub(super) struct Member {
    state: Arc<State>,
    pieces: tokio::sync::Mutex<mpsc::Receiver<Entry>>,
    /// The thread says how its last commit went, and drops the sender when it has left the group.
    left: watch::Receiver<Result<(), LogError>>,
}

struct State {
    topic: String,
    troubles: Troubles,
    handouts: Handouts<Offsets>,
    /// Handled, and not yet handed to librdkafka.
    handled: Mutex<Offsets>,
    /// What the thread has read and not handed out is then another member's.
    was_revoked: AtomicBool,
    /// Set by the thread, and taken back once what it had handed out is no longer being handled.
    is_recalled: watch::Sender<bool>,
    is_ending: AtomicBool,
}

struct Context(Arc<State>);

impl ClientContext for Context {
    fn log(&self, level: RDKafkaLogLevel, facility: &str, line: &str) {
        self.0.troubles.log(level, facility, line);
    }

    fn error(&self, error: KafkaError, reason: &str) {
        self.0.troubles.error(error, reason);
    }
}

impl ConsumerContext for Context {
    fn pre_rebalance(&self, consumer: &BaseConsumer<Self>, rebalance: &Rebalance<'_>) {
        let (state, began) = (&self.0, Instant::now());
        if let Rebalance::Revoke(_) = rebalance {
            state.was_revoked.store(true, SeqCst);
            state.is_recalled.send_if_modified(|is_recalled| {
                *is_recalled |= !state.handouts.is_empty();
                *is_recalled
            });
            while *state.is_recalled.borrow()
                && !state.is_ending.load(SeqCst)
                && began.elapsed() < HAND_OVER_WITHIN
            {
                std::thread::sleep(10 * LOOK_AGAIN);
            }
            state.store_offsets(consumer);
        }
    }

    /// librdkafka keeps a partition paused across rebalances.
    fn post_rebalance(&self, consumer: &BaseConsumer<Self>, rebalance: &Rebalance<'_>) {
        if let Rebalance::Assign(partitions) = rebalance {
            drop(consumer.resume(partitions));
        }
    }
}

impl State {
    /// librdkafka commits them by itself: every so often, and before it gives up a partition.
    fn store_offsets(&self, consumer: &BaseConsumer<Context>) {
        let mut list = TopicPartitionList::new();
        for (partition, offset) in std::mem::take(&mut *lock(&self.handled)) {
            list.add_partition_offset(&self.topic, partition, Offset::Offset(offset))
                .expect("it was read there");
        }
        // It refuses those of a partition that is another's by now, who then repeats some events.
        drop((list.count() > 0).then(|| consumer.store_offsets(&list)));
    }
}

impl Member {
    pub fn join(client: &Client, topic: &str, group: &str) -> Result<Self, LogError> {
        let (handouts, handled, was_revoked, is_recalled, is_ending) = Default::default();
        let troubles = client.troubles.clone();
        let state = Arc::new(State {
            topic: topic.into(),
            troubles,
            handouts,
            handled,
            was_revoked,
            is_recalled,
            is_ending,
        });
        let timings = [
            ("session.timeout.ms", "10000"),
            ("heartbeat.interval.ms", "1000"),
            ("auto.commit.interval.ms", "500"),
        ];
        let fixed = [
            ("group.id", group),
            ("enable.auto.commit", "true"),
            ("enable.auto.offset.store", "false"),
            ("auto.offset.reset", "earliest"),
            // A rebalance takes all partitions away, which is what lets `was_revoked` be one flag.
            ("partition.assignment.strategy", "range"),
        ];
        let config = client.settings.config(&[&CONSUMER_DEFAULTS[..], &timings].concat(), &fixed);
        let consumer: BaseConsumer<_> = config
            .create_with_context(Context(state.clone()))
            .map_err(|error| client.troubles.of_settings(error))?;
        consumer.subscribe(&[topic]).map_err(|error| client.troubles.explain(error))?;
        let ((sender, pieces), (leaving, left)) =
            (mpsc::channel(QUEUED_PIECES), watch::channel(Ok(())));
        let poller = Poller {
            consumer,
            state: state.clone(),
            sender,
            piece: Default::default(),
            last_problem: None,
        };
        let thread = std::thread::Builder::new().name("rea-kafka".into());
        thread
            .spawn(move || poller.run(&leaving))
            .map_err(|error| client.troubles.explain(error))?;
        Ok(Self { state, pieces: pieces.into(), left })
    }
}

struct Poller {
    consumer: BaseConsumer<Context>,
    state: Arc<State>,
    sender: mpsc::Sender<Entry>,
    piece: (Record, Offsets),
    last_problem: Option<KafkaError>,
}

impl Poller {
    fn run(mut self, leaving: &watch::Sender<Result<(), LogError>>) {
        let mut blocked_since = None;
        while !self.state.is_ending.load(SeqCst) {
            self.state.store_offsets(&self.consumer);
            if self.piece.0.items == 0 {
                self.poll(POLL);
            }
            while self.piece.0.items > 0 && !is_full(&self.piece.0) && self.poll(Duration::ZERO) {}
            if self.hand_out() {
                blocked_since = None;
            } else if blocked_since.get_or_insert_with(Instant::now).elapsed() < PAUSE_AFTER {
                std::thread::sleep(LOOK_AGAIN);
            } else {
                self.wait_paused();
            }
        }
        self.state.store_offsets(&self.consumer);
        leaving.send_modify(|outcome| {
            *outcome = match self.consumer.commit_consumer_state(CommitMode::Sync) {
                Err(error) if error.rdkafka_error_code() != Some(RDKafkaErrorCode::NoOffset) => {
                    Err(self
                        .state
                        .troubles
                        .explain(format_args!("the last offsets are not stored: {error}")))
                }
                _ => Ok(()),
            }
        });
    }

    /// Returns whether it has added an event to the piece.
    fn poll(&mut self, timeout: Duration) -> bool {
        let polled = self.consumer.poll(timeout);
        if self.state.was_revoked.swap(false, SeqCst) {
            self.piece = Default::default();
        }
        match polled {
            Some(Ok(message)) => {
                record::read(&message, &mut self.piece.0);
                self.piece.1.insert(message.partition(), message.offset() + 1);
                return true;
            }
            Some(Err(error))
                if self.last_problem.replace(error.clone()).as_ref() != Some(&error) =>
            {
                let problem = self
                    .state
                    .troubles
                    .explain(format_args!("topic `{}` cannot be read: {error}", self.state.topic));
                if passes_by_itself(&error) {
                    tracing::warn!("{problem}")
                } else {
                    tracing::error!("{problem}")
                }
            }
            _ => {}
        }
        false
    }

    /// Returns whether the piece is gone.
    fn hand_out(&mut self) -> bool {
        if self.piece.0.items > 0 {
            match self.sender.try_reserve() {
                // The release would drop it with the old ones.
                Ok(_) if *self.state.is_recalled.borrow() => return false,
                Ok(room) => {
                    let (piece, offsets) = std::mem::take(&mut self.piece);
                    room.send(self.state.handouts.add(piece, offsets));
                }
                Err(_) => return false,
            }
        }
        true
    }

    /// A member that does not poll is thrown out of its group.
    fn wait_paused(&mut self) {
        let all = |consumer: &BaseConsumer<Context>| consumer.assignment().unwrap_or_default();
        let is_held_up = |this: &Self| {
            this.sender.capacity() < QUEUED_PIECES / 2 || *this.state.is_recalled.borrow()
        };
        while is_held_up(self) && !self.state.is_ending.load(SeqCst) {
            // Each time, as a rebalance may have brought others.
            drop(self.consumer.pause(&all(&self.consumer)));
            self.poll(POLL);
            self.state.store_offsets(&self.consumer);
        }
        drop(self.consumer.resume(&all(&self.consumer)));
    }
}

#[async_trait]
impl Cursor for Member {
    async fn next(&self, _: u64, _: Amount) -> Result<Vec<Entry>, LogError> {
        let mut entries = Vec::new();
        match self.pieces.lock().await.recv_many(&mut entries, QUEUED_PIECES / 4).await {
            0 => Err(self.state.troubles.explain("the consumer's thread has ended")),
            _ => Ok(entries),
        }
    }

    async fn acknowledge(&self, through: u64) -> Result<(), LogError> {
        // Under the lock, so that a rebalance which finds nothing outstanding finds these.
        let mut handled = lock(&self.state.handled);
        handled.extend(self.state.handouts.acknowledge(through).into_iter().flatten());
        Ok(())
    }
}

#[async_trait]
impl Following for Member {
    async fn recalled(&self) {
        drop(self.state.is_recalled.subscribe().wait_for(|is_recalled| *is_recalled).await);
    }

    async fn release(&self) {
        let mut pieces = self.pieces.lock().await;
        while pieces.try_recv().is_ok() {}
        drop(self.state.handouts.acknowledge(u64::MAX));
        self.state.is_recalled.send_replace(false);
    }

    async fn finish(&self) -> Result<(), LogError> {
        self.state.is_ending.store(true, SeqCst);
        let mut left = self.left.clone();
        drop(left.changed().await);
        let committed = left.borrow().clone();
        drop(tokio::time::timeout(PATIENCE, left.changed()).await);
        committed
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        self.state.is_ending.store(true, SeqCst);
    }
}
