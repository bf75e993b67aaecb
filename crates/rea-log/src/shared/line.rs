//! The journal's records, and the rule by which every reader agrees on which of them count.

use serde::{Deserialize, Serialize};

/// The first byte of each record in both topics. Raise it, and go on reading this one, on any change.
pub(super) const FORMAT: u8 = 1;

/// It counts only if its writer had read every line that counted before it. So repeats are passed
/// over, and so is all that a leader writes once it has been replaced.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Line<'a> {
    /// The `term` and the `count` of the [`Reign`] as its writer knew it.
    pub after: (u64, u64),
    #[serde(borrow)]
    pub says: Says<'a>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Says<'a> {
    Claim(Leader),
    /// Of a group of commits.
    Part {
        #[serde(with = "serde_bytes")]
        bytes: &'a [u8],
        is_last: bool,
    },
    Resign,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Leader {
    pub id: u64,
    pub name: String,
}

/// What the lines up to some offset come to.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(super) struct Reign {
    pub term: u64,
    /// Of the lines of this term.
    pub count: u64,
    pub leader: Option<Leader>,
    /// The parts of a group that is not whole yet.
    partial: Vec<u8>,
}

impl Reign {
    pub fn place(&self) -> (u64, u64) {
        (self.term, self.count)
    }

    /// Returns the group that this line completes, if any.
    pub fn read(&mut self, line: Line<'_>) -> Option<Vec<u8>> {
        if line.after != self.place() {
            return None;
        }
        self.count += 1;
        match line.says {
            Says::Claim(leader) => {
                *self = Self { term: self.term + 1, leader: Some(leader), ..Self::default() };
            }
            Says::Part { bytes, is_last } => {
                self.partial.extend_from_slice(bytes);
                return is_last.then(|| std::mem::take(&mut self.partial));
            }
            Says::Resign => self.leader = None,
        }
        None
    }
}

pub(super) fn encode(record: &impl Serialize) -> Vec<u8> {
    crate::encode(&(FORMAT, record))
}

/// The error is to follow the topic's name.
pub(super) fn decode<'a, T: Deserialize<'a>>(record: Option<&'a [u8]>) -> Result<T, &'static str> {
    const STRANGE: &str = "holds a record that rea did not write; let nothing else write to it";
    match record {
        Some([FORMAT, rest @ ..]) => postcard::from_bytes(rest).map_err(|_| STRANGE),
        Some([..b' ', ..]) => Err("has a format newer than this program's; upgrade it"),
        _ => Err(STRANGE),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn claim(after: (u64, u64), id: u64) -> Line<'static> {
        Line { after, says: Says::Claim(Leader { id, name: String::new() }) }
    }

    fn part(after: (u64, u64), bytes: &[u8], is_last: bool) -> Line<'_> {
        Line { after, says: Says::Part { bytes, is_last } }
    }

    #[test]
    fn repeats_gaps_and_a_replaced_leaders_lines_do_not_count() {
        let lines = [
            claim((0, 0), 1),
            claim((0, 0), 2),
            part((1, 1), b"early", true),
            part((1, 0), b"a", false),
            part((1, 0), b"a", false),
            part((1, 1), b"b", true),
            // Its writer had missed the leader's last line.
            claim((1, 1), 2),
            part((1, 2), b"cut", false),
            claim((1, 3), 3),
            part((1, 3), b"late", true),
            part((2, 0), b"c", true),
        ];
        let mut reign = Reign::default();
        let groups = Vec::from_iter(lines.into_iter().filter_map(|line| reign.read(line)));
        assert_eq!(groups, [&b"ab"[..], b"c"]);
        assert_eq!((reign.place(), reign.leader.unwrap().id), ((2, 1), 3));
    }
}
