//! Sets of transactions, by their global ids.

use std::collections::BTreeMap;
use std::fmt;

use mysql_async::{GnoInterval, Sid};
use mysql_common::packets::Tag;
use serde::{Deserialize, Serialize};

use super::connection::{Flavor, Session, hex};
use crate::error::{Error, Result};

/// A server's UUID and a tag, which is mostly empty.
type Origin = ([u8; 16], String);

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum Gtid {
    Mysql { origin: Origin, number: u64 },
    Mariadb { domain: u32, server: u32, number: u64 },
}

/// One of its halves is empty. Stored in the log. It displays as its server spells it.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Gtids {
    /// MySQL's: first and last numbers, in order, and neither touching the next.
    ranges: BTreeMap<Origin, Vec<(u64, u64)>>,
    /// MariaDB's: the server and the number of each domain's last transaction.
    domains: BTreeMap<u32, (u32, u64)>,
}

impl Gtids {
    pub fn query(flavor: Flavor) -> &'static str {
        match flavor {
            Flavor::Mysql => "SELECT @@global.gtid_executed",
            Flavor::Mariadb => "SELECT @@global.gtid_binlog_pos",
        }
    }

    /// All that the server has committed.
    pub async fn committed(session: &mut Session) -> Result<Self> {
        Self::parse(&session.value::<String>(Self::query(session.flavor)).await?)
    }

    /// As `committed`, with those that are in the binlog and wait for a replica. MariaDB counts them anyway.
    pub async fn logged(session: &mut Session) -> Result<Self> {
        let owned = match session.flavor {
            Flavor::Mysql => session.value::<String>("SELECT @@global.gtid_owned").await?,
            Flavor::Mariadb => String::new(),
        };
        // Each number is followed by `#` and its thread's.
        let pieces = owned.split_inclusive([':', ',']).map(|piece| match piece.split_once('#') {
            Some((number, thread)) => {
                format!("{number}{}", thread.trim_start_matches(|it: char| it.is_ascii_digit()))
            }
            None => piece.into(),
        });
        let mut logged = Self::committed(session).await?;
        logged.add_all(&Self::parse(&pieces.collect::<String>())?);
        Ok(logged)
    }

    pub fn parse(text: &str) -> Result<Self> {
        let mut set = Self::default();
        for part in text.split(',').map(str::trim).filter(|part| !part.is_empty()) {
            let unknown =
                || Error::Transient(format!("the server's GTID `{part}` has an unknown form"));
            set.add_text(part).ok_or_else(unknown)?;
        }
        Ok(set)
    }

    fn add_text(&mut self, part: &str) -> Option<()> {
        let Some((uuid, pieces)) = part.split_once(':') else {
            let (domain, rest) = part.split_once('-')?;
            let (server, number) = rest.split_once('-')?;
            self.domains.insert(domain.parse().ok()?, (server.parse().ok()?, number.parse().ok()?));
            return Some(());
        };
        let uuid = u128::from_str_radix(&uuid.replace('-', ""), 16).ok()?;
        let mut origin = (uuid.to_be_bytes(), String::new());
        for piece in pieces.split(':') {
            if piece.starts_with(|letter: char| letter.is_ascii_digit()) {
                let (first, last) = piece.split_once('-').unwrap_or((piece, piece));
                self.add_range(&origin, first.parse().ok()?, last.parse().ok()?);
            } else {
                origin.1 = Tag::new(piece).ok()?.as_str().into();
            }
        }
        Some(())
    }

    pub fn add(&mut self, gtid: &Gtid) {
        match gtid {
            Gtid::Mysql { origin, number } => self.add_range(origin, *number, *number),
            Gtid::Mariadb { domain, server, number } => {
                self.domains.insert(*domain, (*server, *number));
            }
        }
    }

    fn add_range(&mut self, origin: &Origin, first: u64, last: u64) {
        let ranges = self.ranges.entry(origin.clone()).or_default();
        let start = ranges.partition_point(|(_, end)| end.saturating_add(1) < first);
        let end = ranges.partition_point(|(start, _)| *start <= last.saturating_add(1));
        let joined = ranges[start..end]
            .iter()
            .fold((first, last), |all, one| (all.0.min(one.0), all.1.max(one.1)));
        ranges.splice(start..end, [joined]);
    }

    pub fn add_all(&mut self, other: &Self) {
        for (origin, ranges) in &other.ranges {
            ranges.iter().for_each(|(first, last)| self.add_range(origin, *first, *last));
        }
        for (domain, last) in &other.domains {
            let own = self.domains.entry(*domain).or_insert(*last);
            *own = if own.1 < last.1 { *last } else { *own };
        }
    }

    pub fn covers(&self, other: &Self) -> bool {
        let mut both = self.clone();
        both.add_all(other);
        both == *self
    }

    /// As MySQL's request for the binlog takes it.
    pub fn sids(&self) -> impl Iterator<Item = Sid<'static>> {
        self.ranges.iter().map(|((uuid, tag), ranges)| {
            let intervals = ranges.iter().map(|(first, last)| GnoInterval::new(*first, last + 1));
            let sid = Sid::new(*uuid).with_intervals(intervals.collect());
            Tag::new(tag.clone()).into_iter().fold(sid, Sid::with_tag)
        })
    }
}

pub(super) fn uuid(bytes: &[u8; 16]) -> String {
    [0..4, 4..6, 6..8, 8..10, 10..16].map(|group| hex(&bytes[group])).join("-")
}

impl fmt::Display for Gtids {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let of_mysql = self.ranges.iter().map(|((server, tag), ranges)| {
            let tag = if tag.is_empty() { String::new() } else { format!(":{tag}") };
            let ranges: String =
                ranges.iter().map(|(first, last)| format!(":{first}-{last}")).collect();
            format!("{}{tag}{ranges}", uuid(server))
        });
        let of_mariadb = self
            .domains
            .iter()
            .map(|(domain, (server, number))| format!("{domain}-{server}-{number}"));
        f.write_str(&of_mysql.chain(of_mariadb).collect::<Vec<_>>().join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SERVER: &str = "3e11fa47-71ca-11e1-9e33-c80aa9429562";

    fn set(ranges: &str) -> Gtids {
        Gtids::parse(&format!("{SERVER}:{ranges}")).unwrap()
    }

    #[test]
    fn ranges_join_when_their_gap_is_filled_and_tags_stay_apart() {
        let mut all = set("1-3:5:9:audit:1-2");
        all.add_all(&set("4:7"));
        assert_eq!(all.to_string(), format!("{SERVER}:1-5:7-7:9-9,{SERVER}:audit:1-2"));
        assert_eq!(Gtids::parse(&all.to_string()).unwrap(), all);
        assert!(all.covers(&set("2-5:audit:2")));
        assert!(!all.covers(&set("5-7")) && !all.covers(&set("audit:3")));
    }

    #[test]
    fn each_domain_of_mariadb_is_compared_by_itself() {
        let [early, late, wider] =
            ["0-1-5", "0-2-6", "0-1-5,\n7-1-1"].map(|text| Gtids::parse(text).unwrap());
        assert!(late.covers(&early) && !early.covers(&late) && !late.covers(&wider));
        assert_eq!(wider.to_string(), "0-1-5,7-1-1");
    }
}
