//! What a statement in the binlog may have done.

use super::bytes::{Bytes, Parsed};
use super::stream::kind;
use crate::source::tokens::{Dialect, Kind, Token, flatten};

/// A database and a table.
pub(super) type Name = (String, String);

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Statement {
    Begin,
    /// A commit; or a rollback, which is logged only if some of the transaction could not be undone.
    End,
    XaStart,
    /// These three hold the transaction's id, as the server spells it.
    XaEnd(String),
    XaCommit(String),
    XaRollback(String),
    /// These two hold the savepoint's name, in lower case.
    Savepoint(String),
    RollbackTo(String),
    /// It changes no row and no table.
    Harmless,
    /// Of a table, or of some of its partitions.
    Truncate(Name),
    /// DDL. It may have changed the rows of `tables`, and the schemas of `databases`.
    Define {
        tables: Vec<Name>,
        databases: Vec<String>,
        /// Whether rows that were logged before it may have cascaded in a way that the catalog no longer
        /// shows: by a key that is gone, or under another name.
        hides_cascades: bool,
    },
    /// DDL about a stored function in one of these databases.
    DefineFunction {
        databases: Vec<String>,
    },
    DropDatabase(String),
    /// A write that was logged as SQL, in or about these databases.
    Write {
        databases: Vec<String>,
    },
    Unreadable,
}

/// What DDL can be about, other than tables and functions.
const OTHER_OBJECTS: [&str; 13] = [
    "user",
    "role",
    "view",
    "trigger",
    "procedure",
    "event",
    "package",
    "sequence",
    "server",
    "tablespace",
    "instance",
    "temporary",
    "library",
];

/// What `ALTER TABLE` can rename, other than the table.
const TABLE_PARTS: [&str; 3] = ["column", "index", "key"];

impl Statement {
    pub fn parse(kind: u8, data: &[u8]) -> Parsed<Self> {
        let mut bytes = Bytes(data);
        let (_thread_and_time, name_length, _error) =
            (bytes.take(8)?, bytes.number(1)?, bytes.take(2)?);
        let variables_length = bytes.number(2)? as usize;
        let _variables =
            bytes.take(variables_length + if kind == kind::LOAD_QUERY { 13 } else { 0 })?;
        let (database, _end) =
            (String::from_utf8_lossy(bytes.take(name_length as usize)?), bytes.take(1)?);
        let inflated = (kind == kind::COMPRESSED_QUERY).then(|| bytes.inflate()).transpose()?;
        Ok(match inflated.as_deref().unwrap_or(bytes.0) {
            b"BEGIN" => Self::Begin,
            sql => Self::of(&database, &String::from_utf8_lossy(sql)),
        })
    }

    fn of(database: &str, sql: &str) -> Self {
        let sql = without_version_comments(sql);
        // The session may have had `NO_BACKSLASH_ESCAPES`.
        let plain = sql.replace('\\', "_");
        let Some(tokens) = Dialect::Mysql.tokens(&sql).or_else(|| Dialect::Mysql.tokens(&plain))
        else {
            return Self::Unreadable;
        };
        let mut tokens = &tokens[..];
        if let [set, statement, ..] = tokens
            && set.is("set")
            && statement.is("statement")
        {
            tokens =
                &tokens[tokens.iter().position(|token| token.is("for")).map_or(0, |at| at + 1)..];
        }
        let word =
            |nth: usize| tokens.get(nth).map(|token| token.text.to_lowercase()).unwrap_or_default();
        let xid = || tokens.iter().skip(2).map(|token| token.text).collect();
        let last_name = || tokens.last().and_then(name).unwrap_or_default().to_lowercase();
        match (&*word(0), &*word(1)) {
            ("begin", _) => Self::Begin,
            ("commit" | "rollback", "") => Self::End,
            ("xa", "start") => Self::XaStart,
            ("xa", "end") => Self::XaEnd(xid()),
            ("xa", "commit") => Self::XaCommit(xid()),
            ("xa", "rollback") => Self::XaRollback(xid()),
            ("savepoint", _) => Self::Savepoint(last_name()),
            ("rollback", _) => Self::RollbackTo(last_name()),
            // Rights decide which tables the catalog shows.
            ("grant" | "revoke", _) => Self::Define {
                tables: Vec::new(),
                databases: databases(database, tokens),
                hides_cascades: false,
            },
            ("" | "release" | "set" | "flush" | "optimize", _) => Self::Harmless,
            // Before anything else, MariaDB's `ANALYZE` runs that statement.
            ("analyze", "table" | "tables" | "local" | "no_write_to_binlog") => Self::Harmless,
            ("truncate", second) => {
                let name = table_name(database, &tokens[if second == "table" { 2 } else { 1 }..]);
                name.filter(is_legible).map_or(Self::Unreadable, Self::Truncate)
            }
            ("create" | "alter" | "drop" | "rename" | "repair", _) => {
                Self::of_definition(database, tokens)
            }
            _ => Self::Write { databases: databases(database, tokens) },
        }
    }

    fn of_definition(database: &str, tokens: &[Token<'_>]) -> Self {
        let is_any = |token: &Token<'_>, words: &[&str]| words.iter().any(|word| token.is(word));
        let is_object = |token: &Token<'_>| {
            is_any(token, &["table", "tables", "index", "database", "schema", "function"])
                || is_any(token, &OTHER_OBJECTS)
        };
        let Some(at) =
            tokens.iter().position(is_object).filter(|at| !is_any(&tokens[*at], &OTHER_OBJECTS))
        else {
            return Self::Harmless;
        };
        let (verb, object, rest) = (&tokens[0], &tokens[at], &tokens[at + 1..]);
        if object.is("function") {
            return Self::DefineFunction { databases: databases(database, tokens) };
        }
        if is_any(object, &["database", "schema"]) {
            let is_dropped =
                verb.is("drop") || tokens[..at].iter().any(|token| token.is("replace"));
            return table_name("", rest)
                .filter(|_| is_dropped)
                .map_or(Self::Harmless, |(_, name)| Self::DropDatabase(name));
        }
        // Neither `LIKE other`, `REFERENCES other` nor a column called so touches the other table.
        let leads: &[&str] = match &*verb.text.to_lowercase() {
            "create" => &[],
            "alter" => &["table", "rename", "to", "as"],
            _ => &[",", "to"],
        };
        let renames_part = |at: usize| at >= 2 && is_any(&rest[at - 2], &TABLE_PARTS);
        let later = (0..rest.len())
            .filter(|at| is_any(&rest[*at], leads) && !renames_part(*at))
            .map(|at| at + 1);
        // Many an application runs `CREATE TABLE IF NOT EXISTS` at each start.
        let only_ensures = verb.is("create")
            && rest.first().is_some_and(|token| token.is("if"))
            && !flatten(rest).iter().any(|token| token.is("select"));
        let starts = later.chain([0]).filter(|_| !object.is("index") && !only_ensures);
        let tables: Vec<_> =
            starts.filter_map(|start| table_name(database, &rest[start..])).collect();
        if !tables.iter().all(is_legible) {
            return Self::Unreadable;
        }
        let empties =
            |pair: &[Token<'_>]| is_any(&pair[0], &["drop", "truncate"]) && pair[1].is("partition");
        if let [table] = &tables[..]
            && rest.windows(2).any(empties)
        {
            return Self::Truncate(table.clone());
        }
        let alters_keys_or_name = |pair: &[Token<'_>]| {
            is_any(&pair[0], &["foreign", "constraint"])
                || pair[0].is("rename") && !is_any(&pair[1], &TABLE_PARTS)
        };
        let hides_cascades =
            is_any(verb, &["create", "drop", "rename"]) || rest.windows(2).any(alters_keys_or_name);
        Self::Define { tables, databases: databases(database, tokens), hides_cascades }
    }
}

/// What such a comment holds is SQL to the server.
fn without_version_comments(sql: &str) -> String {
    let sql = sql.replace("/*M!", "/*!");
    let mut parts = sql.split("/*!");
    let first = parts.next().unwrap_or_default().to_owned();
    parts.fold(first, |all, part| {
        all + " " + &part.trim_start_matches(|l: char| l.is_ascii_digit()).replacen("*/", " ", 1)
    })
}

/// Under `ANSI_QUOTES`, double quotes hold a name.
fn name<'a>(token: &'a Token<'_>) -> Option<&'a str> {
    match &token.kind {
        Kind::String(text) if token.text.starts_with('"') => Some(text),
        _ => token.as_name(),
    }
}

/// A client whose character set is not UTF-8 may have written it.
fn is_legible((database, table): &Name) -> bool {
    !database.contains(char::REPLACEMENT_CHARACTER) && !table.contains(char::REPLACEMENT_CHARACTER)
}

fn table_name(database: &str, tokens: &[Token<'_>]) -> Option<Name> {
    let skipped =
        tokens.iter().take_while(|token| ["if", "not", "exists"].iter().any(|word| token.is(word)));
    match &tokens[skipped.count()..] {
        [database, dot, table, ..] if dot.is(".") => {
            Some((name(database)?.into(), name(table)?.into()))
        }
        [table, ..] => Some((database.into(), name(table)?.into())),
        [] => None,
    }
}

/// The session's database, and every name before a dot.
fn databases(database: &str, tokens: &[Token<'_>]) -> Vec<String> {
    let tokens = flatten(tokens);
    let named = tokens.windows(2).filter(|pair| pair[1].is(".")).filter_map(|pair| name(pair[0]));
    named.chain([database]).map(String::from).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tables(sql: &str) -> Vec<String> {
        let Statement::Define { tables, .. } = Statement::of("d", sql) else { panic!("{sql}") };
        let mut names: Vec<_> =
            tables.iter().map(|(database, table)| format!("{database}.{table}")).collect();
        names.sort();
        names
    }

    #[test]
    fn ddl_touches_the_tables_that_it_is_about_and_no_others() {
        assert_eq!(
            tables("rename /* gh-ost */ table a TO `_a_del`, e.\"b\" to a"),
            ["d._a_del", "d.a", "d.a", "e.b"]
        );
        assert_eq!(
            tables("DROP TABLE IF EXISTS `a`,`b` /* generated by server */"),
            ["d.a", "d.b"]
        );
        assert_eq!(tables("CREATE OR REPLACE TABLE a LIKE b"), ["d.a"]);
        assert_eq!(tables("ALTER TABLE a ADD b INT REFERENCES c (id), RENAME e.f"), ["d.a", "e.f"]);
        assert_eq!(tables("ALTER TABLE a EXCHANGE PARTITION p WITH TABLE b"), ["d.a", "d.b"]);
        assert_eq!(tables("/*!40000 ALTER TABLE a*/ /*M!100100 DISCARD TABLESPACE */"), ["d.a"]);
        assert_eq!(tables("SET STATEMENT x=1 FOR ALTER TABLE a COMMENT 'c:\\'"), ["d.a"]);
        assert!(tables("CREATE UNIQUE INDEX i ON a (b)").is_empty());
    }

    #[test]
    fn only_what_is_known_to_be_harmless_is_ignored() {
        for sql in [
            "ALTER USER a",
            "DROP /*!40005 TEMPORARY */ TABLE a",
            "CREATE DEFINER=`a`@`b` TRIGGER t",
            "ANALYZE NO_WRITE_TO_BINLOG TABLE a",
            "# note",
        ] {
            assert_eq!(Statement::of("d", sql), Statement::Harmless, "{sql}");
        }
        assert_eq!(
            Statement::of("d", "SELECT `e`.`f`()"),
            Statement::Write { databases: vec!["e".into(), "d".into()] }
        );
        assert_eq!(
            Statement::of("d", "truncate e . t"),
            Statement::Truncate(("e".into(), "t".into()))
        );
        assert_eq!(Statement::of("d", "TRUNCATE caf\u{fffd}"), Statement::Unreadable);
    }
}
