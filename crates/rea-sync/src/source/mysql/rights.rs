//! Rights on single columns hide a table's foreign keys, and so its cascades, and on MariaDB which of its
//! columns are JSON. The catalog does not say that it is hiding anything, so the server is asked.

use mysql_async::Row;
use mysql_async::prelude::Queryable;

use super::Database;
use super::connection::{PATIENCE, within};
use crate::error::{Error, Result};
use crate::plan::Watched;

impl Database {
    /// Of the watched tables, and of those whose changes cascade to them.
    pub(super) async fn require_whole_tables(&self, watched: &Watched) -> Result<()> {
        let mut lease = self.primary.live().await?;
        for (name, table) in self.schema.tables_around(watched) {
            let (session, table) = (&mut lease.session, table.sql());
            // The one needs some right on the table itself, the other SELECT on each column. Neither waits
            // for `LOCK TABLES`.
            let asked = async {
                session.try_rows::<Row>(PATIENCE, &format!("SHOW CREATE TABLE {table}")).await?;
                within(PATIENCE, session.connection.prep(format!("SELECT * FROM {table}"))).await
            };
            match asked.await {
                Ok(_) => {}
                Err(failure) if failure.is_denial() => {
                    return Err(Error::Blocked(format!(
                        "the account may not read `{name}` as a whole, and rights on single columns hide \
                         foreign keys and types; {}",
                        self.settings.grant("SELECT", &table)
                    )));
                }
                Err(failure) => return Err(failure.at(&self.primary.address)),
            }
        }
        self.primary.give_back(lease);
        Ok(())
    }
}
