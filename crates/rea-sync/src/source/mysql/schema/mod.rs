//! The server's tables, in more detail than the shared catalog keeps.

mod cascade;
mod definition;
mod read;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::sync::Arc;

use super::connection::quote;
use super::form::Form;
use crate::plan::{self, Catalog, ForeignKey, Watched};

#[derive(Debug, Default)]
pub(super) struct Schema {
    pub naming: Naming,
    /// By their names in the catalog.
    pub tables: BTreeMap<String, Arc<Table>>,
    others: Vec<(String, String)>,
    /// The stored functions, each with when it was created, and its body if the account may see that.
    functions: BTreeMap<Function, String>,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Function {
    pub database: String,
    /// In lower case.
    pub name: String,
}

/// Each table whose rows an index passes to a stored function, with that function.
pub(super) type Calls = BTreeSet<(String, Function)>;

/// How the catalog names a table.
#[derive(Debug, Clone, Default)]
pub(super) struct Naming {
    /// The URL's.
    pub database: String,
    /// As `lower_case_table_names` has it.
    pub ignores_case: bool,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Table {
    pub database: String,
    pub name: String,
    pub columns: Vec<Column>,
    pub indexes: Vec<Index>,
    pub references: Vec<Reference>,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Column {
    pub name: String,
    pub form: Form,
    pub declared: String,
    /// What a generated column is made of.
    pub generation: String,
    pub is_virtual: bool,
}

/// One that lookups can use.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Index {
    pub name: String,
    /// As far as its parts are columns.
    pub columns: Vec<String>,
    /// Whether those alone tell rows apart.
    is_unique: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Reference {
    name: String,
    pub key: ForeignKey,
    /// Of the table that it refers to.
    pub target: (String, String),
    on_delete: Action,
    on_update: Action,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Action {
    Refuse,
    Cascade,
    /// To NULL, or to the default.
    Set,
    /// The account may not see which.
    Hidden,
}

impl Action {
    fn named(rule: &str) -> Self {
        match rule.split(' ').next() {
            Some("CASCADE") => Self::Cascade,
            Some("SET") => Self::Set,
            _ => Self::Refuse,
        }
    }
}

impl Naming {
    pub fn is_same(&self, one: &str, other: &str) -> bool {
        one == other || self.ignores_case && one.to_lowercase() == other.to_lowercase()
    }

    pub fn name(&self, database: &str, table: &str) -> String {
        if self.is_same(database, &self.database) {
            table.into()
        } else {
            format!("{database}.{table}")
        }
    }
}

impl Schema {
    pub fn catalog(&self) -> Catalog {
        let column = |column: &Column| plan::Column {
            name: column.name.clone(),
            kind: column.form.kind(),
            is_array: matches!(column.form, Form::Set(..)),
        };
        // Rights on single columns can hide those of a foreign key.
        let shows = |table: &str, columns: &[String]| {
            self.tables
                .get(table)
                .is_some_and(|table| columns.iter().all(|c| table.column(c).is_some()))
        };
        let table = |(name, table): (&String, &Arc<Table>)| {
            let keys = table.references.iter().map(|reference| reference.key.clone());
            Arc::new(plan::Table {
                name: name.clone(),
                columns: table.columns.iter().map(column).collect(),
                key: table.key().into(),
                foreign_keys: keys
                    .filter(|key| shows(name, &key.columns) && shows(&key.table, &key.referenced))
                    .collect(),
            })
        };
        Catalog {
            tables: self.tables.iter().map(table).collect(),
            others: self.others.clone(),
            default_schema: Some(self.naming.database.clone()),
            is_untyped: false,
        }
    }

    /// The databases whose schemas bear on these tables, and the URL's.
    pub fn databases_around(&self, watched: &Watched) -> BTreeSet<String> {
        let tables = self.tables_around(watched).into_iter();
        tables
            .map(|(_, table)| table.database.clone())
            .chain([self.naming.database.clone()])
            .collect()
    }

    /// Whether `part`, which was read from these databases only, says the same of them.
    pub fn agrees_with(&self, part: &Self, databases: &BTreeSet<String>) -> bool {
        let tables = self.tables.iter().filter(|(_, table)| databases.contains(&table.database));
        let functions = self.functions.iter().filter(|(one, _)| databases.contains(&one.database));
        tables.eq(&part.tables) && functions.eq(&part.functions)
    }

    /// The stored function that a call may mean.
    pub fn function(&self, called: &Function) -> Option<&Function> {
        let is_it = |own: &&Function| {
            own.name == called.name && self.naming.is_same(&own.database, &called.database)
        };
        self.functions.keys().find(is_it)
    }

    /// The types of the columns that a plan uses, and the functions that it calls. Whatever else DDL does to
    /// rows, the binlog shows the DDL.
    pub fn footing(&self, used: &BTreeMap<String, BTreeSet<String>>, calls: &Calls) -> Vec<u8> {
        let mut footing = String::new();
        for (name, used) in used {
            let table = &self.tables[name];
            for column in table.columns.iter().filter(|column| used.contains(&column.name)) {
                let Column { name, declared, generation, form, .. } = column;
                let collation = form.collation().map_or("", |collation| &collation.name);
                // Writing to a string cannot fail.
                let _ =
                    writeln!(footing, "{}.{name} {declared} {collation} {generation}", table.sql());
            }
        }
        for (_, function) in calls {
            let _ = writeln!(footing, "{} {}", function.sql(), self.functions[function]);
        }
        footing.into()
    }
}

impl Function {
    pub fn sql(&self) -> String {
        format!("{}.{}", quote(&self.database), quote(&self.name))
    }
}

impl Table {
    pub fn sql(&self) -> String {
        format!("{}.{}", quote(&self.database), quote(&self.name))
    }

    pub fn key(&self) -> &[String] {
        self.indexes
            .iter()
            .find(|index| index.name == "PRIMARY")
            .map_or(&[], |index| &index.columns)
    }

    fn is_unique(&self, columns: &[String]) -> bool {
        let mut unique = self.indexes.iter().filter(|index| index.is_unique);
        unique.any(|index| index.columns.iter().all(|column| columns.contains(column)))
    }

    pub fn column(&self, name: &str) -> Option<&Column> {
        self.columns.iter().find(|column| column.name == name)
    }

    /// The form of a column that a plan names.
    pub fn form(&self, name: &str) -> &Form {
        &self.column(name).expect("the plan was made from this schema").form
    }

    /// The index that starts with the most of these columns: the primary key or the shortest among equals.
    pub fn index_for(&self, columns: &[String]) -> Option<&Index> {
        let served =
            |index: &Index| index.columns.iter().take_while(|c| columns.contains(c)).count();
        let useful = self.indexes.iter().filter(|index| served(index) > 0);
        useful.min_by_key(|index| {
            (usize::MAX - served(index), index.name != "PRIMARY", index.columns.len())
        })
    }
}
