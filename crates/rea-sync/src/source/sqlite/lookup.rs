//! Finding the rows that match many values at once, exactly as a join would.
//!
//! The values go into a temporary table whose affinity and collation are the join's, so that only
//! SQLite ever decides what is equal, and decides it alike in both directions of a relation.

use rusqlite::{Connection, Result};

use super::schema::{Affinity, Schema, Term};
use super::sql;
use crate::plan::{Join, Side};
use crate::value::Value;

/// The number of each value, in the order given. Sorting by it first costs nothing.
pub(super) const NUMBER: &str = "_rea_number";
/// What the caller attached to each value.
pub(super) const TAG: &str = "_rea_tag";

pub(super) struct Lookup {
    /// Set if no index serves it: what to do about that.
    advice: Option<String>,
    create: String,
    clear: String,
    insert: String,
    from: String,
    matches: String,
}

/// How one pair of columns is compared.
struct Comparison<'a> {
    is_numeric: bool,
    collation: &'a str,
}

impl Lookup {
    /// From the near side's values to the far side's rows.
    pub fn down(schema: &Schema, join: &Join) -> Self {
        Self::new(schema, &join.far, &Self::comparisons(schema, join), "=")
    }

    /// From the far side's values to the near side's rows.
    pub fn up(schema: &Schema, join: &Join) -> Self {
        Self::new(schema, &join.near, &Self::comparisons(schema, join), "=")
    }

    /// From primary keys to their rows. SQLite lets a key hold NULL, so that is found too.
    pub fn by_key(schema: &Schema, key: Side) -> Self {
        let join = Join { near: key.clone(), far: key, refers_to_far: true, up: None };
        Self::new(schema, &join.far, &Self::comparisons(schema, &join), "IS")
    }

    fn comparisons<'a>(schema: &'a Schema, join: &Join) -> Vec<Comparison<'a>> {
        let compare = |(near, far): (&String, &String)| {
            let (near, far) =
                (schema.column(&join.near.table, near), schema.column(&join.far.table, far));
            let is_numeric =
                near.affinity == Affinity::Numeric || far.affinity == Affinity::Numeric;
            Comparison {
                is_numeric,
                collation: if join.refers_to_far { &far.collation } else { &near.collation },
            }
        };
        join.near.columns.iter().zip(&join.far.columns).map(compare).collect()
    }

    fn new(schema: &Schema, target: &Side, comparisons: &[Comparison<'_>], operator: &str) -> Self {
        let details = &schema.tables[&target.table];
        let pairs = || target.columns.iter().zip(comparisons);
        // An index on a column is of no use if its values must be converted to be compared.
        let converts = |(column, comparison): (&String, &Comparison<'_>)| {
            comparison.is_numeric && details.columns[column].affinity != Affinity::Numeric
        };
        let is_indexed = pairs().filter(|pair| !converts(*pair)).any(|(column, comparison)| {
            let wanted = (Term::Column(column.clone()), comparison.collation.to_owned());
            details
                .indexes
                .iter()
                .any(|index| index.condition.is_none() && index.terms[0] == wanted)
        });
        let signature: String = comparisons
            .iter()
            .map(|comparison| if comparison.is_numeric { 'n' } else { 'x' })
            .collect();
        let (keys, table) = (format!("temp._rea_keys_{signature}"), sql::name(&target.table));
        let declare = |(nth, comparison): (usize, &Comparison<'_>)| {
            format!(", _rea_{nth} {}", if comparison.is_numeric { "NUMERIC" } else { "" })
        };
        let declared: String = comparisons.iter().enumerate().map(declare).collect();
        let equal = |(nth, (column, comparison)): (usize, (&String, &Comparison<'_>))| {
            format!(
                "{} {operator} _rea_{nth} COLLATE {}",
                sql::column(&target.table, column),
                sql::name(comparison.collation)
            )
        };
        Self {
            advice: (!is_indexed).then(|| advise(target, comparisons, pairs().any(converts))),
            create: format!(
                "CREATE TABLE IF NOT EXISTS {keys} ({NUMBER} INTEGER PRIMARY KEY, {TAG}{declared})"
            ),
            clear: format!("DELETE FROM {keys}"),
            insert: format!(
                "INSERT INTO {keys} VALUES (NULL, ?{})",
                ", ?".repeat(comparisons.len())
            ),
            // CROSS fixes the order. Without an index, the table is read once for all the values.
            from: if is_indexed {
                format!("{keys} CROSS JOIN main.{table}")
            } else {
                format!("main.{table} CROSS JOIN {keys}")
            },
            matches: pairs().enumerate().map(equal).collect::<Vec<_>>().join(" AND "),
        }
    }

    /// A query for the tag and then `columns` of each match. `rest` follows the condition.
    pub fn select(&self, columns: &[String], filter: Option<&str>, rest: &str) -> String {
        let Self { from, matches, .. } = self;
        // The CASE keeps the filter from being tried, and perhaps failing, on rows that do not match.
        let filter = filter.map_or(String::new(), |filter| {
            format!("AND CASE WHEN {matches} THEN {} END", sql::operand(filter))
        });
        let columns: String = columns.iter().map(|column| format!(", {column}")).collect();
        format!("SELECT {TAG}{columns} FROM {from} WHERE {matches} {filter} {rest}")
    }

    /// Sets the values to look for, each with its tag.
    pub fn load<'a>(
        &self,
        connection: &Connection,
        values: impl IntoIterator<Item = (usize, &'a [Value])>,
    ) -> Result<()> {
        connection.prepare_cached(&self.create)?.execute([])?;
        connection.prepare_cached(&self.clear)?.execute([])?;
        let mut insert = connection.prepare_cached(&self.insert)?;
        for (tag, values) in values {
            insert.raw_bind_parameter(1, tag)?;
            for (nth, value) in values.iter().enumerate() {
                insert.raw_bind_parameter(nth + 2, value)?;
            }
            insert.raw_execute()?;
        }
        Ok(())
    }

    pub fn advice(&self) -> Option<String> {
        self.advice.clone()
    }
}

fn advise(
    Side { table, columns }: &Side,
    comparisons: &[Comparison<'_>],
    types_differ: bool,
) -> String {
    let term = |(column, comparison): (&String, &Comparison<'_>)| match comparison.collation {
        "BINARY" => sql::name(column),
        collation => format!("{} COLLATE {collation}", sql::name(column)),
    };
    let terms = columns.iter().zip(comparisons).map(term).collect::<Vec<_>>().join(", ");
    let index = sql::name(&format!("{table}_{}", columns.join("_")));
    let fix = match types_differ {
        true => "give both sides of the join a numeric type, and index them".into(),
        false => format!("run: CREATE INDEX {index} ON {} ({terms});", sql::name(table)),
    };
    format!(
        "no index serves the join on `{table}` ({}), so each use reads the whole table; {fix}",
        columns.join(", ")
    )
}
