//! Which changes can touch a plan's documents, and what mends those that the log leaves out.

use super::{ForeignKey, Join, Node, Plan};

/// Why rows have changed with no word of which.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Unlogged {
    /// The table was emptied.
    Truncated,
    /// Some of its partitions were.
    PartlyTruncated,
    /// This foreign key of the table acted, as the row that it refers to was changed or deleted.
    Cascaded {
        key: ForeignKey,
        /// Whether no two rows can share the values that it refers to.
        has_one_parent: bool,
        only_deletes: bool,
    },
    /// Anything may have happened to the table.
    Unknown,
}

/// A watched table, and how it has changed.
pub(crate) type Effect = (String, Unlogged);

/// What follows from a change to one table's rows, however many keys away.
#[derive(Debug, Default)]
pub(crate) struct Cascades {
    pub of_delete: Vec<Effect>,
    /// Each follows from a change to any of its columns.
    pub of_update: Vec<(Vec<String>, Vec<Effect>)>,
}

/// What brings an index in line again.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Repair {
    /// Any document may be stale or missing.
    pub reloads: bool,
    /// Documents may have lost their rows.
    pub sweeps: bool,
}

impl Plan {
    pub fn repair(&self, table: &str, cause: &Unlogged) -> Repair {
        // A cascade down a join changes only children of a row whose own change is dealt with,
        // unless they are also the children of another row.
        let is_covered = |join: &Join| {
            matches!(cause, Unlogged::Cascaded { key, has_one_parent: true, .. }
                if join.far.columns == key.columns
                && join.near.table == key.table
                && join.near.columns == key.referenced)
        };
        let only_deletes = matches!(
            cause,
            Unlogged::Truncated
                | Unlogged::PartlyTruncated
                | Unlogged::Cascaded { only_deletes: true, .. }
        );
        let is_root = self.root.table == table;
        let is_joined = self.joins.iter().any(|join| join.far.table == table && !is_covered(join));
        Repair { reloads: is_joined || is_root && !only_deletes, sweeps: is_root }
    }

    /// Whether documents may depend on this column. Users' SQL is only searched for its name.
    pub(super) fn uses(&self, table: &str, column: &str) -> bool {
        let sides = self.joins.iter().flat_map(|join| [&join.near, &join.far]);
        let mut links = sides.filter(|side| side.table == table).flat_map(|side| &side.columns);
        links.any(|link| link == column) || self.root.uses(table, column)
    }
}

impl Node {
    fn uses(&self, table: &str, column: &str) -> bool {
        let computed = self.computed.iter().map(|(_, sql)| sql);
        let mut written = computed.chain(&self.filter).chain(&self.order_by);
        let is_own = self.table == table
            && (self
                .key
                .iter()
                .chain(self.fields.iter().map(|f| &f.name))
                .any(|own| own == column)
                || written.any(|sql| may_read(&sql.text, table, column)));
        is_own || self.relations.iter().any(|relation| relation.node.uses(table, column))
    }
}

fn may_read(sql: &str, table: &str, column: &str) -> bool {
    let is_in_word = |letter: char| letter.is_alphanumeric() || letter == '_';
    let [sql, table, column] = [sql, table, column].map(str::to_lowercase);
    let table = table.rsplit('.').next().unwrap_or_default();
    let after = |word: &str| {
        let places = sql.match_indices(word).filter(|(at, _)| !sql[..*at].ends_with(is_in_word));
        let rests = places.map(|(at, _)| &sql[at + word.len()..]);
        rests.filter(|rest| !rest.starts_with(is_in_word)).collect::<Vec<_>>()
    };
    // The table's name by itself, or before `.*`, stands for the whole row.
    let reads_the_row = after(table).iter().any(|rest| {
        let member = rest.trim_start_matches(['"', '`']).strip_prefix('.');
        member.is_none_or(|member| member.trim_start().starts_with('*'))
    });
    // A quote in a name is doubled in SQL.
    reads_the_row || column.contains(['"', '`']) || !after(&column).is_empty()
}

#[cfg(test)]
mod tests {
    use super::may_read;

    #[test]
    fn sql_reads_the_columns_that_it_names_or_else_the_whole_row() {
        assert!(may_read("upper(\"Title\")", "album", "title"));
        assert!(!may_read("subtitle || album.title_2", "album", "title"));
        assert!(may_read("to_json(album)", "shop.album", "title"));
        assert!(may_read("f(\"album\".*)", "album", "title"));
    }
}
