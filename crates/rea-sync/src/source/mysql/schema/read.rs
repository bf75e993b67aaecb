//! Reading the schema from `information_schema`.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use mysql_async::prelude::FromRow;

use super::{Action, Column, Function, Index, Naming, Reference, Schema, Table, definition};
use crate::error::Result;
use crate::plan::ForeignKey;
use crate::source::mysql::connection::{Failure, Flavor, QUERY_PATIENCE, Session, literal};
use crate::source::mysql::form::{Collation, Form};

const SYSTEM_DATABASES: &str = "'mysql', 'sys', 'information_schema', 'performance_schema'";
/// Their rows change by way of other tables, or on other servers.
const INDIRECT_ENGINES: [&str; 4] = ["FEDERATED", "MRG_MYISAM", "CONNECT", "SPIDER"];

/// Its queries share no snapshot, so rows of a table that the first did not list are ignored.
struct Reading<'a> {
    session: &'a mut Session,
    naming: &'a Naming,
    /// A condition on a database's name, without the name.
    databases: String,
    tables: BTreeMap<(String, String), Table>,
}

impl Schema {
    /// Of these databases, or of all that the account can see.
    pub async fn read(
        session: &mut Session,
        naming: &Naming,
        only: Option<&BTreeSet<String>>,
    ) -> Result<Self> {
        let databases = match only {
            Some(names) => format!(
                "IN ({})",
                Vec::from_iter(names.iter().map(|name| literal(name))).join(", ")
            ),
            None => format!("NOT IN ({SYSTEM_DATABASES})"),
        };
        let mut reading = Reading { session, naming, databases, tables: BTreeMap::new() };
        let others = reading.tables().await?;
        // The server compares the names without regard to case.
        let is_wanted = |database: &String| only.is_none_or(|only| only.contains(database));
        reading.tables.retain(|(database, _), _| is_wanted(database));
        reading.columns().await?;
        reading.indexes().await?;
        reading.references().await?;
        reading.actions().await?;
        if reading.session.flavor == Flavor::Mariadb {
            reading.definitions().await?;
        }
        let mut functions = reading.functions().await?;
        functions.retain(|function, _| is_wanted(&function.database));
        let named = |table: Table| (naming.name(&table.database, &table.name), Arc::new(table));
        Ok(Self {
            naming: naming.clone(),
            tables: reading.tables.into_values().map(named).collect(),
            others,
            functions,
        })
    }
}

impl Reading<'_> {
    /// Each row starts with a database's name and a table's.
    async fn select<T: FromRow + Send + 'static>(
        &mut self,
        view: &str,
        columns: &str,
        rest: &str,
    ) -> Result<Vec<T>> {
        let database =
            if view.ends_with("constraints") { "constraint_schema" } else { "table_schema" };
        let query = format!(
            "SELECT {database}, table_name, {columns} FROM information_schema.{view} WHERE {database} {} {rest}",
            self.databases
        );
        self.rows(&query).await
    }

    async fn rows<T: FromRow + Send + 'static>(&mut self, query: &str) -> Result<Vec<T>> {
        self.session.try_rows(QUERY_PATIENCE, query).await.map_err(|f| f.at(&self.session.address))
    }

    async fn functions(&mut self) -> Result<BTreeMap<Function, String>> {
        let query = format!(
            "SELECT routine_schema, routine_name, CONCAT_WS(' ', created, routine_definition) \
             FROM information_schema.routines WHERE routine_type = 'FUNCTION' AND routine_schema {}",
            self.databases
        );
        let entry = |(database, name, version): (String, String, Vec<u8>)| {
            let function = Function { database, name: name.to_lowercase() };
            (function, String::from_utf8_lossy(&version).into_owned())
        };
        Ok(self.rows(&query).await?.into_iter().map(entry).collect())
    }

    /// Returns those that cannot be followed.
    async fn tables(&mut self) -> Result<Vec<(String, String)>> {
        let mut others = Vec::new();
        let rows: Vec<(String, String, String, String)> =
            self.select("tables", "table_type, IFNULL(engine, '')", "").await?;
        for (database, name, kind, engine) in rows {
            let kind = match &*kind {
                "BASE TABLE" if INDIRECT_ENGINES.contains(&&*engine.to_uppercase()) => {
                    format!("{engine} table")
                }
                "BASE TABLE" => {
                    let key = (database.clone(), name.clone());
                    self.tables.insert(key, Table { database, name, ..Table::default() });
                    continue;
                }
                "SYSTEM VERSIONED" => "system-versioned table".into(),
                other => other.to_lowercase(),
            };
            others.push((self.naming.name(&database, &name), kind));
        }
        Ok(others)
    }

    async fn columns(&mut self) -> Result<()> {
        type Row =
            (String, String, String, Vec<u8>, Option<String>, Option<String>, String, Vec<u8>);
        let wanted = "column_name, column_type, character_set_name, collation_name, IFNULL(extra, ''), \
                      IFNULL(generation_expression, '')";
        let rows: Vec<Row> = self.select("columns", wanted, "ORDER BY ordinal_position").await?;
        for (database, table, name, declared, charset, collation, extra, generation) in rows {
            let Some(table) = self.tables.get_mut(&(database, table)) else { continue };
            let [declared, generation] =
                [declared, generation].map(|text| String::from_utf8_lossy(&text).into_owned());
            let collation = charset.zip(collation).filter(|(charset, _)| charset != "binary");
            let form = Form::declared(
                &declared,
                collation.map(|(charset, name)| Collation::new(&charset, &name)),
            );
            table.columns.push(Column {
                name,
                form,
                declared,
                generation,
                is_virtual: extra.contains("VIRTUAL"),
            });
        }
        Ok(())
    }

    async fn indexes(&mut self) -> Result<()> {
        let is_on = if self.session.flavor == Flavor::Mysql {
            "is_visible = 'YES'"
        } else {
            "ignored = 'NO'"
        };
        let rest = format!(
            "AND (index_name = 'PRIMARY' OR index_type = 'BTREE' AND {is_on}) ORDER BY seq_in_index, index_name"
        );
        let wanted = "index_name, seq_in_index, column_name, non_unique = 0";
        let rows: Vec<(String, String, String, usize, Option<String>, bool)> =
            self.select("statistics", wanted, &rest).await?;
        for (database, table, name, place, column, is_unique) in rows {
            let Some(table) = self.tables.get_mut(&(database, table)) else { continue };
            let Some(column) = column.and_then(|column| spelling(table, &column)) else {
                // The part of a key that the account may see is no key.
                table.indexes.retain(|index| name != "PRIMARY" || index.name != name);
                let partial = table.indexes.iter_mut().filter(|index| index.name == name);
                partial.for_each(|index| index.is_unique = false);
                continue;
            };
            match table.indexes.iter_mut().find(|index| index.name == name) {
                Some(index) if index.columns.len() + 1 == place => index.columns.push(column),
                None if place == 1 => {
                    table.indexes.push(Index { name, columns: vec![column], is_unique })
                }
                _ => {}
            }
        }
        Ok(())
    }

    async fn references(&mut self) -> Result<()> {
        let wanted = "constraint_name, column_name, referenced_table_schema, referenced_table_name, referenced_column_name";
        let rest =
            "AND referenced_table_name IS NOT NULL ORDER BY ordinal_position, constraint_name";
        let rows: Vec<(String, String, String, String, String, String, String)> =
            self.select("key_column_usage", wanted, rest).await?;
        for (database, table, name, column, target_database, target_table, referenced) in rows {
            let target = (target_database, target_table);
            let referenced = self
                .tables
                .get(&target)
                .and_then(|target| spelling(target, &referenced))
                .unwrap_or(referenced);
            let Some(table) = self.tables.get_mut(&(database, table)) else { continue };
            let column = spelling(table, &column).unwrap_or(column);
            let place =
                table.references.iter().position(|known| known.name == name).unwrap_or_else(|| {
                    let key = ForeignKey {
                        columns: vec![],
                        table: self.naming.name(&target.0, &target.1),
                        referenced: vec![],
                    };
                    table.references.push(Reference {
                        name,
                        key,
                        target,
                        on_delete: Action::Hidden,
                        on_update: Action::Hidden,
                    });
                    table.references.len() - 1
                });
            table.references[place].key.columns.push(column);
            table.references[place].key.referenced.push(referenced);
        }
        Ok(())
    }

    async fn actions(&mut self) -> Result<()> {
        let rows: Vec<(String, String, String, String, String)> = self
            .select("referential_constraints", "constraint_name, delete_rule, update_rule", "")
            .await?;
        for (database, table, name, on_delete, on_update) in rows {
            let references = self
                .tables
                .get_mut(&(database, table))
                .into_iter()
                .flat_map(|table| &mut table.references);
            for reference in references.filter(|reference| reference.name == name) {
                (reference.on_delete, reference.on_update) =
                    (Action::named(&on_delete), Action::named(&on_update));
            }
        }
        Ok(())
    }

    /// MariaDB hides actions and checks from an account that may only select, except in this statement.
    async fn definitions(&mut self) -> Result<()> {
        for table in self.tables.values_mut() {
            let hides_actions = table.references.iter().any(|one| one.on_delete == Action::Hidden);
            if hides_actions || table.columns.iter().any(definition::may_be_json) {
                let query = format!("SHOW CREATE TABLE {}", table.sql());
                match self.session.try_rows::<(String, Vec<u8>)>(QUERY_PATIENCE, &query).await {
                    Ok(rows) => rows.iter().for_each(|(_, sql)| {
                        definition::read(table, &String::from_utf8_lossy(sql))
                    }),
                    // The table has gone, or `rights` keeps indexes from using it.
                    Err(Failure::Refused(error)) if error.state.starts_with("42") => {}
                    Err(failure) => return Err(failure.at(&self.session.address)),
                }
            }
        }
        Ok(())
    }
}

/// A key may spell a column in another case than its table does.
fn spelling(table: &Table, column: &str) -> Option<String> {
    let mut names = table.columns.iter().map(|column| &column.name);
    names.find(|name| name.to_lowercase() == column.to_lowercase()).cloned()
}
