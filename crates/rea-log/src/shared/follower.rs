//! Keeping a file equal to the journal, and claiming the lead when it is free.

use tokio::time::{Instant, timeout_at};

use super::line::{Leader, Line, Reign, Says, decode, encode};
use super::snapshot::{self, Mark};
use super::{SILENCE, Shared};
use crate::kafka::{Message, Outgoing, Place, Reader};
use crate::{Commit, Log, LogError};

/// About what a record takes at a broker, beyond its value.
const RECORD_BYTES: u64 = 128;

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
}

impl Follower {
    pub async fn begin(shared: &Shared) -> Result<Self, LogError> {
        let (restored, journal) = (snapshot::restore(shared).await?, shared.journal());
        let (has_snapshot, mark) = (restored.is_some(), restored.unwrap_or_default());
        let kept = shared.cluster.offsets(&journal, 0).await?;
        if !(kept.start..=kept.end).contains(&mark.offset) {
            // A leader may just have trimmed it, for a snapshot that came too late for the search.
            let newest = snapshot::restore(shared).await?.unwrap_or_default();
            if newest.offset > mark.offset {
                return Box::pin(Self::begin(shared)).await;
            }
            return Err(LogError::Conflict(format!(
                "topic `{journal}` has lost records that its snapshot needs; stop every process, delete it \
                 and `{}`, and start the one that led last, whose copy then becomes the log",
                shared.snapshots()
            )));
        }
        Ok(Self {
            reader: shared.cluster.read(&journal, &[Place::first(&journal, mark.offset)])?,
            own: Leader { id: fastrand::u64(..), name: shared.name.clone() },
            copy: Log::open(&shared.path)?,
            shared: shared.clone(),
            mark,
            has_snapshot,
            grown_bytes: 0,
        })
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
        let commit = Commit(postcard::from_bytes(&group).map_err(|_| unreadable("is damaged"))?);
        if commit.is_empty() || !self.has_snapshot {
            return Ok(commit.is_empty());
        }
        self.copy.commit(commit).await.map(|()| true)
    }

    /// `None` if it must begin again from a snapshot.
    pub async fn until_leading(
        mut self,
        stands_by: &impl Fn(&str) -> bool,
    ) -> Result<Option<Self>, LogError> {
        // Whoever wrote this has used the same file, and so has ended.
        let id_file = self.shared.beside("leader");
        let predecessor = std::fs::read_to_string(&id_file).ok().and_then(|id| id.parse().ok());
        let end = self.shared.cluster.offsets(&self.shared.journal(), 0).await?.end;
        let (mut heard, mut claimed) = (Instant::now(), None);
        while !self.leads() {
            let (place, is_current) = (self.reign().place(), self.mark.offset >= end);
            let is_free = self.reign().leader.as_ref().is_none_or(|it| Some(it.id) == predecessor);
            if is_current && (is_free && claimed != Some(place) || heard.elapsed() >= SILENCE) {
                let claim = encode(&Line { after: place, says: Says::Claim(self.own.clone()) });
                self.shared
                    .cluster
                    .send(&self.shared.journal(), &[Outgoing::to(0, &claim)])
                    .await?;
                (heard, claimed) = (Instant::now(), Some(place));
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
        let has_missed = !self.has_snapshot && snapshot::restore(&self.shared).await?.is_some();
        Ok((!has_missed).then_some(self))
    }
}
