//! Keeping a file equal to the journal, and claiming the lead when it is free.
//!
//! The file that the process had may be the last whole copy of the log. So a snapshot is brought up
//! to date beside it, and replaces it only then.

use std::path::PathBuf;

use tokio::time::{Instant, timeout_at};

use super::line::{Leader, Line, Reign, Says, decode, encode};
use super::snapshot::{self, Mark};
use super::{SILENCE, Shared};
use crate::kafka::{Message, Outgoing, Place, Reader};
use crate::{Commit, Log, LogError};

/// About what a record takes at a broker, beyond its value.
const RECORD_BYTES: u64 = 128;
/// While it catches up, this much of the journal shares a flush.
const GATHERED_BYTES: usize = 1 << 20;

pub(super) struct Follower {
    pub shared: Shared,
    pub own: Leader,
    pub reader: Box<dyn Reader>,
    pub mark: Mark,
    pub copy: Log,
    /// Without a snapshot, the journal says only who leads: the first leader's file is yet to come.
    pub has_snapshot: bool,
    /// Of the journal, since the last snapshot that it knows of.
    pub grown_bytes: u64,
    /// Whether the last leader may still be there, as it neither resigned nor had this file.
    pub has_displaced: bool,
    /// The journal's end from before the snapshot was looked for.
    first_end: i64,
    /// Where `copy` is, until it has come that far.
    aside: Option<PathBuf>,
    gathered: (Commit, usize),
}

impl Follower {
    /// `None` if it must begin again.
    pub async fn begin(shared: &Shared) -> Result<Option<Self>, LogError> {
        let journal = shared.journal();
        let before = shared.cluster.offsets(&journal, 0).await?;
        let (mark, aside) = snapshot::fetch(shared).await?.unzip();
        let (mark, kept) = (mark.unwrap_or_default(), shared.cluster.offsets(&journal, 0).await?);
        if !(kept.start..=kept.end).contains(&mark.offset) {
            // A leader may just have trimmed it, for a snapshot that came too late for the search.
            return if kept.start > before.start {
                Ok(None)
            } else {
                Err(shared.has_lost_records())
            };
        }
        let own = Log::open(&shared.path)?;
        if aside.is_some() && own.bytes() > 0 && own.copied_log().await? != Some(mark.log) {
            return Err(LogError::Conflict(format!(
                "{} holds a log of its own, and Kafka has another; to go on with Kafka's, delete that file, \
                 and to go on with the file, delete the topics `{journal}` and `{}`",
                shared.path.display(),
                shared.snapshots()
            )));
        }
        Ok(Some(Self {
            reader: shared.cluster.read(&journal, &[Place::first(&journal, mark.offset)])?,
            own: Leader { id: fastrand::u64(..), name: shared.name.clone() },
            copy: aside.as_deref().map_or(Ok(own), Log::open)?,
            shared: shared.clone(),
            mark,
            has_snapshot: aside.is_some(),
            grown_bytes: 0,
            has_displaced: false,
            first_end: before.end,
            aside,
            gathered: Default::default(),
        }))
    }

    pub fn reign(&self) -> &Reign {
        &self.mark.reign
    }

    pub fn leads(&self) -> bool {
        self.reign().leader.as_ref() == Some(&self.own)
    }

    /// Takes in the journal's next record. Returns whether the copy could follow it.
    pub async fn apply(&mut self, Message { place, value, .. }: Message) -> Result<bool, LogError> {
        let unreadable =
            |problem: &str| LogError::Conflict(format!("topic `{}` {problem}", place.topic));
        let line: Line<'_> = decode(value.as_deref()).map_err(unreadable)?;
        self.grown_bytes += RECORD_BYTES + value.as_ref().map_or(0, Vec::len) as u64;
        self.mark.offset = place.offset + 1;
        let Some(group) = self.mark.reign.read(line) else { return Ok(true) };
        let mut commit =
            Commit(postcard::from_bytes(&group).map_err(|_| unreadable("is damaged"))?);
        if commit.is_empty() {
            return Ok(true);
        } else if !self.has_snapshot {
            // No commit comes before the first snapshot.
            return if place.offset < self.first_end {
                Err(self.shared.has_lost_records())
            } else {
                Ok(false)
            };
        }
        self.gathered.0.0.append(&mut commit.0);
        self.gathered.1 += group.len();
        if self.aside.is_none() || self.gathered.1 >= GATHERED_BYTES {
            self.copy.commit(std::mem::take(&mut self.gathered).0).await?;
        }
        Ok(true)
    }

    async fn replace_own_file(&mut self) -> Result<(), LogError> {
        let Some(aside) = self.aside.take() else { return Ok(()) };
        let (mut commit, _) = std::mem::take(&mut self.gathered);
        commit.mark_as_a_copy(self.mark.log);
        self.copy.commit(commit).await?;
        snapshot::put_in_place(&self.shared, aside).await?;
        self.copy = Log::open(&self.shared.path)?;
        Ok(())
    }

    /// `None` if it must begin again.
    pub async fn until_leading(
        mut self,
        stands_by: &impl Fn(&str) -> bool,
    ) -> Result<Option<Self>, LogError> {
        // Whoever wrote this has used the same file, and so has ended.
        let id_file = self.shared.beside("leader");
        let predecessor = std::fs::read_to_string(&id_file).ok().and_then(|id| id.parse().ok());
        let (mut heard, mut claimed) = (Instant::now(), None);
        while !self.leads() {
            let (place, is_current) = (self.reign().place(), self.mark.offset >= self.first_end);
            if is_current && self.aside.is_some() {
                self.replace_own_file().await?;
                heard = Instant::now();
            }
            let is_free = self.reign().leader.as_ref().is_none_or(|it| Some(it.id) == predecessor);
            if is_current && (is_free && claimed != Some(place) || heard.elapsed() >= SILENCE) {
                let claim = encode(&Line { after: place, says: Says::Claim(self.own.clone()) });
                self.shared
                    .cluster
                    .send(&self.shared.journal(), &[Outgoing::to(0, &claim)])
                    .await?;
                (heard, claimed, self.has_displaced) = (Instant::now(), Some(place), !is_free);
            }
            let message = match timeout_at(heard + SILENCE, self.reader.next()).await {
                Ok(message) => message?,
                Err(_) if is_current => continue,
                Err(_) => return Err(self.shared.cluster.error("it does not send the journal")),
            };
            if !self.apply(message).await? {
                return Ok(None);
            }
            if self.reign().place() != place {
                heard = Instant::now();
                let other = self.reign().leader.as_ref().filter(|_| is_current && !self.leads());
                if let Some(Leader { name, .. }) = other.filter(|other| !stands_by(&other.name)) {
                    return Err(LogError::Taken(format!("the log in Kafka is in use by {name}")));
                }
            }
        }
        std::fs::write(&id_file, self.own.id.to_string())
            .map_err(|error| LogError::unavailable(&id_file, error))?;
        // The first leader may have stored its file, and ended before its first commit.
        let has_missed = !self.has_snapshot && snapshot::fetch(&self.shared).await?.is_some();
        Ok((!has_missed).then_some(self))
    }
}
