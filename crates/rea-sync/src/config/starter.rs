//! A first `rea.toml`, written from a database's own tables and foreign keys.

use std::collections::HashSet;
use std::fmt::Write;
use std::path::Path;

use heck::ToSnakeCase;

use super::read::{DEFAULT_NAME, expand_text};
use super::{Location, SourceConfig};
use crate::error::{Error, Result};
use crate::plan::{Catalog, ColumnKind, ForeignKey, RESERVED_FIELD, Table};
use crate::source;

/// Parts of a column's name, without its underscores, that suggest a secret or personal data.
const SENSITIVE_PARTS: [&str; 24] = [
    "password",
    "passwd",
    "passphrase",
    "passport",
    "secret",
    "token",
    "apikey",
    "accesskey",
    "privatekey",
    "credential",
    "email",
    "phone",
    "address",
    "birth",
    "postal",
    "postcode",
    "zipcode",
    "salary",
    "creditcard",
    "cardnumber",
    "socialsecurity",
    "nationalid",
    "taxid",
    "accountnumber",
];
/// The same, where only a whole word counts.
const SENSITIVE_WORDS: [&str; 19] = [
    "pass", "pwd", "hash", "salt", "digest", "pin", "otp", "totp", "ssn", "dob", "iban", "cvv",
    "fax", "zip", "ip", "mail", "tel", "mobile", "street",
];

/// The text of a configuration that indexes `table` with its neighbours one foreign key away.
///
/// A relative path in `url` is taken from the current folder, and is made absolute if the file is
/// to be saved in another, `folder`.
pub async fn starter(url: &str, table: &str, folder: &Path) -> Result<String> {
    let location = expand_text(url).and_then(|url| Location::parse(&url, Path::new("")));
    let location = location.map_err(Error::Invalid)?;
    let is_here = folder.as_os_str().is_empty() || folder == Path::new(".");
    let (name, url) = match &location {
        Location::Sqlite(path) => {
            let name = plain(&location.database(), "db");
            let path = if is_here { Ok(path.clone()) } else { std::path::absolute(path) };
            let path = path.map_err(|error| Error::Invalid(error.to_string()))?;
            (name, format!("sqlite:{}", path.display()))
        }
        server => (plain(&server.database(), "db"), url.into()),
    };
    let hint = match location {
        Location::Sqlite(_) => "",
        _ => {
            "# To keep the password out of this file, write ${NAME} for an environment variable.\n"
        }
    };
    let source = source::connect(
        &SourceConfig { name: name.clone(), location, messages: None, publishing: None },
        DEFAULT_NAME,
    )
    .await?;
    let catalog = source.catalog();
    let root = catalog.keyed_table(table).map_err(Error::Invalid)?;

    let index = plain(&root.name, "main");
    let mut text = format!(
        "# After an edit, run `rea check` to see a sample document, then `rea setup` and `rea run`.\n\
         \n\
         # listen = \"127.0.0.1:7878\"\n\
         # data_dir = \"rea-data\"\n\
         \n\
         [source.{name}]\n\
         {hint}url = {}\n\
         \n\
         # One document for each row. Any table below may also have:\n\
         #   where = \"SQL\"                  only the rows that match\n\
         #   computed = {{ name = \"SQL\" }}    more fields\n\
         [index.{index}]\n\
         source = \"{name}\"\n",
        quoted(&url),
    );
    text += &table_and_fields(root, &[]);
    let mut taken: HashSet<_> = root.columns.iter().map(|column| column.name.clone()).collect();
    for neighbour in neighbours(catalog, root) {
        let mut name = neighbour.name.clone();
        while !taken.insert(name.clone()) {
            name += "_row";
        }
        text += &neighbour.section(&index, &name);
    }
    Ok(text)
}

struct Neighbour<'a> {
    name: String,
    is_many: bool,
    table: &'a Table,
    through: Option<&'a Table>,
    /// The root's columns, and their matches in the next table.
    on: (&'a [String], &'a [String]),
    /// Whether `on` must be spelled out, as the tables have more than one foreign key between them.
    is_ambiguous: bool,
}

fn neighbours<'a>(catalog: &'a Catalog, root: &'a Table) -> Vec<Neighbour<'a>> {
    let referenced = |key: &ForeignKey| catalog.table(&key.table).ok().map(|table| &**table);
    let name_by_role = |key: &ForeignKey| {
        plain(&key.columns.join("_"), "related").trim_end_matches("_id").to_owned()
    };
    let mut found = Vec::new();
    for key in &root.foreign_keys {
        let Some(table) = referenced(key) else { continue };
        let is_ambiguous = root.keys_to(table).count() > 1;
        let by_role = is_ambiguous || table.name == root.name;
        let name = if by_role { name_by_role(key) } else { plain(&table.name, "related") };
        let on = (&key.columns[..], &key.referenced[..]);
        found.push(Neighbour { name, is_many: false, table, through: None, on, is_ambiguous });
    }
    for child in catalog.tables.iter().map(|table| &**table) {
        for key in child.keys_to(root) {
            let far_end = onward_key(child, key).and_then(referenced);
            let (table, is_ambiguous) = (far_end.unwrap_or(child), child.keys_to(root).count() > 1);
            let mut name = plain(&table.name, "related");
            if is_ambiguous {
                name = format!("{name}_by_{}", name_by_role(key));
            }
            let (through, on) = (far_end.map(|_| child), (&key.referenced[..], &key.columns[..]));
            let is_many = through.is_some() || key.columns != child.key;
            let is_ambiguous = is_ambiguous || !is_many && root.keys_to(child).count() > 0;
            found.push(Neighbour { name, is_many, table, through, on, is_ambiguous });
        }
    }
    found
}

/// If `table` is nothing but two foreign keys, the one that is not `back`.
fn onward_key<'a>(table: &'a Table, back: &ForeignKey) -> Option<&'a ForeignKey> {
    let [first, second] = &table.foreign_keys[..] else { return None };
    let only_links = table.columns.len() == first.columns.len() + second.columns.len();
    only_links.then_some(if first == back { second } else { first })
}

impl Neighbour<'_> {
    fn section(&self, index: &str, name: &str) -> String {
        if self.table.key.is_empty() {
            return format!(
                "\n# {} is left out: it has no primary key.\n",
                quoted(&self.table.name)
            );
        }
        let kind = if self.is_many { "many" } else { "one" };
        let mut text = format!("\n[index.{index}.{kind}.{name}]\n");
        if let Some(through) = self.through {
            let _ = writeln!(text, "through = {}", quoted(&through.name));
        }
        if self.is_ambiguous {
            let pairs = self
                .on
                .0
                .iter()
                .zip(self.on.1)
                .map(|(own, next)| format!("{} = {}", quoted(own), quoted(next)));
            let _ = writeln!(text, "on = {{ {} }}", pairs.collect::<Vec<_>>().join(", "));
        }
        // The columns that point back at the root would only repeat its key.
        let repeated = if self.is_many && self.through.is_none() { self.on.1 } else { &[] };
        text + &table_and_fields(self.table, repeated)
    }
}

fn table_and_fields(table: &Table, left_out: &[String]) -> String {
    let mut text = format!("table = {}\nfields = [\n", quoted(&table.name));
    for column in table.columns.iter().filter(|column| !left_out.contains(&column.name)) {
        let name = quoted(&column.name);
        let _ = match column.kind {
            _ if looks_sensitive(&column.name) => {
                writeln!(text, "    # {name},  # looks secret or personal")
            }
            _ if column.name == RESERVED_FIELD => {
                writeln!(text, "    # {name},  # a reserved name")
            }
            ColumnKind::Binary => writeln!(text, "    # {name},  # binary"),
            _ => writeln!(text, "    {name},"),
        };
    }
    text + "]\n"
}

fn looks_sensitive(column: &str) -> bool {
    let snake = column.to_snake_case();
    let joined = snake.replace('_', "");
    SENSITIVE_PARTS.iter().any(|part| joined.contains(part))
        || snake.split('_').any(|word| SENSITIVE_WORDS.contains(&word))
}

/// A name that needs no quotes, in TOML or in a URL.
fn plain(name: &str, fallback: &str) -> String {
    let kept = name.to_snake_case().replace(|letter: char| !letter.is_ascii(), "");
    match kept[..kept.len().min(48)].trim_matches('_') {
        "" => fallback.into(),
        plain => plain.into(),
    }
}

/// A JSON string is a TOML string too, and always fits on one line.
fn quoted(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}
