//! What each statement means for its transaction, and for the watched tables.

use super::{Decoder, Doubt};
use crate::plan::Unlogged;
use crate::source::Detail;
use crate::source::mysql::binlog::statement::Statement;
use crate::source::mysql::binlog::xa::Branch;

impl Decoder {
    pub(super) fn run(&mut self, statement: Statement) {
        let Self { interests, transaction, .. } = self;
        let matters = |databases: &[String]| {
            databases.iter().any(|named| {
                interests.databases.iter().any(|own| interests.naming.is_same(own, named))
            })
        };
        let unknown = |name: &str| (name.to_owned(), Unlogged::Unknown);
        let (mut effects, mut doubts) = (Vec::new(), false);
        match statement {
            Statement::Begin => transaction.has_begun = true,
            Statement::End => transaction.has_begun = false,
            Statement::XaStart => {
                (transaction.has_begun, transaction.branch) = (true, Some(Branch::new()))
            }
            Statement::XaEnd(xid) => {
                transaction.branch.iter_mut().for_each(|branch| branch.xid.clone_from(&xid))
            }
            Statement::XaRollback(xid) => {
                drop((self.held.remove(&xid), self.place.prepared.remove(&xid)))
            }
            Statement::XaCommit(xid) => {
                // It is unknown if it was prepared before the feed first began.
                let all = || interests.watched().map(String::from).collect();
                let tables: Vec<_> =
                    self.place.prepared.remove(&xid).map_or_else(all, Vec::from_iter);
                let (changes, committed_ms) = (self.held.remove(&xid), transaction.committed_ms);
                self.output.committed_xids.extend((!tables.is_empty()).then_some(xid));
                self.commit_branch(changes, tables, committed_ms);
            }
            Statement::Savepoint(name) if interests.detail != Detail::Links => {
                transaction.savepoints.set(name)
            }
            Statement::RollbackTo(name) => transaction.savepoints.roll_back_to(&name),
            Statement::Savepoint(_) | Statement::Harmless => {}
            Statement::Truncate((database, table)) => {
                let name =
                    interests.find(&database, &table).filter(|name| interests.is_watched(name));
                effects.extend(name.map(|name| (name.into(), Unlogged::Truncated)));
            }
            Statement::Define { tables, databases, hides_cascades } => {
                for name in
                    tables.iter().filter_map(|(database, table)| interests.find(database, table))
                {
                    effects.extend(
                        interests
                            .at_worst(name)
                            .into_iter()
                            .filter(|(table, _)| hides_cascades || table == name),
                    );
                }
                doubts = matters(&databases);
            }
            // Whichever it is, as the catalog may hide the bodies by which one function calls another, and
            // has their times only to the second.
            Statement::DefineFunction { databases } => {
                for (table, function) in &interests.calls {
                    let is_its =
                        |named: &String| interests.naming.is_same(&function.database, named);
                    if interests.is_watched(table) && databases.iter().any(is_its) {
                        effects.push(unknown(table));
                        doubts = true;
                    }
                }
            }
            Statement::DropDatabase(database) => {
                let is_in_it = |name: &&str| {
                    interests.naming.is_same(&interests.tables[*name].table.database, &database)
                };
                effects.extend(interests.watched().filter(is_in_it).map(unknown));
                doubts = matters(&[database]);
            }
            Statement::Write { databases } if !matters(&databases) => {}
            // By way of triggers, views and functions, it may have written to any table.
            Statement::Write { .. } => {
                self.warnings.give(
                    "the binlog has a write as a statement, so the indexes are loaded again; have every session \
                     write with binlog_format = ROW".into());
                effects.extend(interests.watched().map(unknown));
            }
            Statement::Unreadable => {
                (effects, doubts) = (interests.watched().map(unknown).collect(), true)
            }
        }
        self.output.doubt =
            self.output.doubt.max(if doubts { Doubt::Statement } else { Doubt::None });
        self.say(effects);
        if !self.transaction.has_begun {
            self.end();
        }
    }
}
