//! Rows that a `ROLLBACK TO` may yet undo. The server logs such rows if their transaction has also
//! written to a table without transactions. They do an index no harm, but should not be shown.

use super::xa::MAX_HELD_CHANGES;
use crate::source::Change;

#[derive(Default)]
pub(super) struct Savepoints {
    /// Each with the number of changes that were held before it.
    marks: Vec<(String, usize)>,
    held: Vec<Change>,
}

impl Savepoints {
    pub fn set(&mut self, name: String) {
        self.marks.push((name, self.held.len()));
    }

    pub fn roll_back_to(&mut self, name: &str) {
        if let Some(at) = self.marks.iter().rposition(|(known, _)| known == name) {
            self.marks.truncate(at + 1);
            self.held.truncate(self.marks[at].1);
        }
    }

    /// Takes the changes from `first` on, if a savepoint is before them. Too many are all let go.
    pub fn hold(&mut self, changes: &mut Vec<Change>, first: usize) {
        if !self.marks.is_empty() {
            self.held.extend(changes.drain(first..));
        }
        if self.held.len().max(self.marks.len()) > MAX_HELD_CHANGES {
            std::mem::take(self).release(changes);
        }
    }

    pub fn release(mut self, changes: &mut Vec<Change>) {
        changes.append(&mut self.held);
    }
}
