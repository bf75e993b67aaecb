//! All that rea knows of a database, read from its catalog at one moment.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use tokio_postgres::Row;

use super::connection::Connection;
use super::form::{Form, Type};
use super::inspect::ServerFacts;
use super::setup::Publication;
use super::slot::Slot;
use crate::error::Result;
use crate::journal::encode;
use crate::plan::{Catalog, Column, ForeignKey, Table, Watched};

/// Differs whenever anything that rea reads of the relation `c` may.
const STAMP: &str = "concat_ws(' ', c.oid, relname, relnamespace, relreplident, relacl, relrowsecurity,
    CASE WHEN relispartition THEN relfilenode END,
    (SELECT string_agg(concat(attnum, ':', xmin), ',' ORDER BY attnum) FROM pg_attribute WHERE attrelid = c.oid),
    (SELECT string_agg(oid::text, ',' ORDER BY oid) FROM pg_constraint WHERE conrelid = c.oid),
    (SELECT string_agg(concat(inhrelid, ':', xmin), ',' ORDER BY inhrelid) FROM pg_inherits WHERE inhparent = c.oid),
    (SELECT string_agg(concat(indexrelid, indisreplident), ',' ORDER BY indexrelid) FROM pg_index
     WHERE indrelid = c.oid AND indisvalid),
    (SELECT xmin FROM pg_namespace WHERE oid = c.relnamespace))";

/// Differs whenever a publication, an enum's label or an immutable function of the user's does.
const GENERAL_STAMP: &str = "concat_ws(' ',
    (SELECT string_agg(concat(oid, ':', xmin), ',' ORDER BY oid) FROM pg_publication),
    (SELECT concat(count(*), ':', sum(oid::int8)) FROM pg_publication_rel),
    (SELECT concat(count(*), ':', sum(xmin::text::int8)) FROM pg_enum),
    (SELECT sum(xmin::text::int8) FROM pg_proc WHERE oid >= 16384 AND provolatile = 'i'))";

const RELATIONS: &str = "
    SELECT c.oid, nspname::text, relname::text, format('%I.%I', nspname, relname) AS sql_name,
        quote_ident(nspname) AS sql_schema, relkind::text, relpersistence = 'p' AS is_logged,
        relreplident::text, has_schema_privilege(n.oid, 'USAGE') AS may_enter,
        has_table_privilege(c.oid, 'SELECT') AS may_select, row_security_active(c.oid) AS hides_rows,
        ARRAY(SELECT inhrelid FROM pg_inherits WHERE inhparent = c.oid ORDER BY 1) AS children,
        concat(CASE WHEN relispartition THEN relfilenode END,
            ARRAY(SELECT xmin::text FROM pg_inherits WHERE inhrelid = c.oid ORDER BY 1)) AS membership, {STAMP} AS stamp
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE relkind IN ('r', 'p', 'v', 'm', 'f') AND nspname !~ '^pg_' AND nspname <> 'information_schema'
    ORDER BY nspname, relname";

const COLUMNS: &str = "
    SELECT attrelid, attnum, attname::text, atttypid, atttypmod, attgenerated::text, a.xmin::text,
        attcollation::regcollation::text AS collation, collisdeterministic IS FALSE AS is_loose
    FROM pg_attribute a LEFT JOIN pg_collation ON pg_collation.oid = attcollation
    WHERE attrelid = ANY($1) AND attnum > 0 AND NOT attisdropped ORDER BY attrelid, attnum";

const TYPES: &str = "
    SELECT t.oid, typname::text, format('%I.%I', nspname, typname) AS sql_name, typbasetype, typtypmod,
        CASE WHEN typoutput = 'array_out'::regproc THEN typelem END AS element, typdelim,
        typcategory = 'S' AS is_string,
        (SELECT string_agg(quote_literal(enumlabel), ',' ORDER BY enumsortorder)
         FROM pg_enum WHERE enumtypid = t.oid) AS labels
    FROM pg_type t JOIN pg_namespace n ON n.oid = typnamespace";

const INDEXES: &str = "
    SELECT indrelid, indkey[0:indnkeyatts - 1] AS columns, indisprimary, relname::text,
        indisprimary AND indimmediate AS is_plain_key, indisreplident
    FROM pg_index JOIN pg_class c ON c.oid = indexrelid
    WHERE indrelid = ANY($1) AND indisvalid AND indpred IS NULL";

/// Without the copies that partitions get.
const FOREIGN_KEYS: &str = "
    SELECT conrelid, conkey, confrelid, confkey FROM pg_constraint
    WHERE contype = 'f' AND conparentid = 0 ORDER BY conname";

pub(super) struct Schema {
    pub catalog: Catalog,
    pub server: ServerFacts,
    pub publication: Publication,
    pub slot_name: String,
    pub slot: Option<Slot>,
    pub relations: BTreeMap<u32, Relation>,
    oids: HashMap<String, u32>,
    types: HashMap<u32, Row>,
    general_stamp: String,
}

pub(super) struct Relation {
    pub oid: u32,
    /// As the catalog names it.
    pub name: String,
    pub bare_name: String,
    /// Qualified, and quoted where need be.
    pub sql_name: String,
    pub sql_schema: String,
    /// `relkind`.
    pub kind: String,
    pub is_logged: bool,
    pub may_enter: bool,
    pub may_select: bool,
    pub hides_rows: bool,
    /// `relreplident`.
    pub identity: String,
    /// The name and columns of the index that identifies its rows in the log, if one does.
    pub identity_index: Option<(String, Vec<String>)>,
    pub columns: Vec<Attribute>,
    /// The first column of each index.
    pub indexed: Vec<String>,
    /// Empty if it has none, or only a deferrable one.
    pub key: Vec<String>,
    pub index_names: Vec<String>,
    children: Vec<u32>,
    /// Differs once a partition has been detached or unlogged for a while, and so out of the log.
    membership: String,
    stamp: String,
}

pub(super) struct Attribute {
    number: i16,
    pub name: String,
    pub of_type: Type,
    /// `attgenerated`: `s` for stored, `v` for virtual, or empty.
    pub generated: String,
    pub collation: String,
    /// Whether its collation takes different texts for equal.
    pub is_loose: bool,
    /// Differs once the column was altered, which can rewrite its values with no word in the log.
    version: (String, Option<String>),
}

impl Relation {
    fn from(row: &Row, default_schema: Option<&str>) -> Self {
        let (schema, bare_name): (&str, String) = (row.get("nspname"), row.get("relname"));
        let is_default = default_schema == Some(schema);
        Self {
            oid: row.get("oid"),
            name: if is_default { bare_name.clone() } else { format!("{schema}.{bare_name}") },
            bare_name,
            sql_name: row.get("sql_name"),
            sql_schema: row.get("sql_schema"),
            kind: row.get("relkind"),
            is_logged: row.get("is_logged"),
            may_enter: row.get::<_, Option<bool>>("may_enter") == Some(true),
            may_select: row.get::<_, Option<bool>>("may_select") == Some(true),
            hides_rows: row.get("hides_rows"),
            identity: row.get("relreplident"),
            identity_index: None,
            columns: Vec::new(),
            indexed: Vec::new(),
            key: Vec::new(),
            index_names: Vec::new(),
            membership: row.get("membership"),
            children: row.get("children"),
            stamp: row.get("stamp"),
        }
    }

    pub fn column(&self, name: &str) -> &Attribute {
        let found = self.columns.iter().find(|column| column.name == name);
        found.expect("the plan was made from this catalog")
    }

    /// It ends before the first term that is an expression.
    fn names(&self, numbers: &[i16]) -> Vec<String> {
        let find = |number: &i16| self.columns.iter().find(|column| column.number == *number);
        numbers.iter().map_while(find).map(|column| column.name.clone()).collect()
    }
}

impl Schema {
    pub async fn read(admin: &Connection, deployment: &str) -> Result<Self> {
        admin.texts("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY").await?;
        let server = ServerFacts::read(admin).await?;
        let default_schema = server.default_schema.clone();
        let listed = admin.rows(&RELATIONS.replace("{STAMP}", STAMP), &[]).await?;
        let listed = listed.iter().map(|row| Relation::from(row, default_schema.as_deref()));
        let relations: BTreeMap<_, _> = listed.map(|relation| (relation.oid, relation)).collect();
        let slot_name = Slot::name(deployment, &admin.address.database);
        let mut schema = Self {
            catalog: Catalog { default_schema, ..Catalog::default() },
            server,
            publication: Publication::read(admin, deployment).await?,
            slot: Slot::read(admin, &slot_name).await?,
            slot_name,
            oids: relations
                .values()
                .map(|relation| (relation.name.clone(), relation.oid))
                .collect(),
            relations,
            types: admin.rows(TYPES, &[]).await?.into_iter().map(|row| (row.get(0), row)).collect(),
            general_stamp: admin.rows(&format!("SELECT {GENERAL_STAMP}"), &[]).await?[0].get(0),
        };
        let oids = Vec::from_iter(schema.relations.keys().copied());
        admin.rows(COLUMNS, &[&oids]).await?.iter().for_each(|row| schema.add_column(row));
        let keys = admin.rows(INDEXES, &[&oids]).await?;
        let keys = keys.iter().filter_map(|row| schema.add_index(row)).collect();
        schema.fill_catalog(keys, &admin.rows(FOREIGN_KEYS, &[]).await?);
        admin.texts("COMMIT").await?;
        Ok(schema)
    }

    fn add_column(&mut self, row: &Row) {
        let (of_type, labels) = self.resolve(row.get("atttypid"), row.get("atttypmod"));
        self.relations.entry(row.get("attrelid")).and_modify(|relation| {
            relation.columns.push(Attribute {
                number: row.get("attnum"),
                name: row.get("attname"),
                of_type,
                generated: row.get("attgenerated"),
                collation: row.get("collation"),
                is_loose: row.get("is_loose"),
                version: (row.get("xmin"), labels),
            })
        });
    }

    /// Returns the primary key, if that is what it is.
    fn add_index(&mut self, row: &Row) -> Option<(u32, Vec<String>)> {
        let relation = self.relations.get_mut(&row.get("indrelid"))?;
        let columns = relation.names(&row.get::<_, Vec<i16>>("columns"));
        relation.indexed.extend(columns.first().cloned());
        relation.index_names.push(row.get("relname"));
        if row.get("is_plain_key") {
            relation.key = columns.clone();
        }
        if row.get("indisreplident") || row.get("is_plain_key") && relation.identity == "d" {
            relation.identity_index = Some((row.get("relname"), columns.clone()));
        }
        row.get::<_, bool>("indisprimary").then_some((relation.oid, columns))
    }

    fn fill_catalog(&mut self, mut keys: HashMap<u32, Vec<String>>, foreign_keys: &[Row]) {
        let mut references = HashMap::<u32, Vec<ForeignKey>>::new();
        for row in foreign_keys {
            let side = |table, columns| {
                let relation = self.relations.get(&row.get(table))?;
                Some((relation, relation.names(&row.get::<_, Vec<i16>>(columns))))
            };
            if let (Some((own, columns)), Some((other, referenced))) = (side(0, 1), side(2, 3)) {
                let key = ForeignKey { columns, table: other.name.clone(), referenced };
                references.entry(own.oid).or_default().push(key);
            }
        }
        for Relation { oid, name, kind, columns, .. } in self.relations.values() {
            let other = match &**kind {
                "v" => "view",
                "m" => "materialized view",
                "f" => "foreign table",
                _ => {
                    let column = |Attribute { name, of_type, .. }: &Attribute| Column {
                        name: name.clone(),
                        kind: of_type.form.kind(),
                        is_array: of_type.delimiter.is_some(),
                    };
                    self.catalog.tables.push(Arc::new(Table {
                        name: name.clone(),
                        columns: columns.iter().map(column).collect(),
                        key: keys.remove(oid).unwrap_or_default(),
                        foreign_keys: references.remove(oid).unwrap_or_default(),
                    }));
                    continue;
                }
            };
            self.catalog.others.push((name.clone(), other.into()));
        }
    }

    /// A type, and its labels if it is made of an enum.
    pub fn resolve(&self, oid: u32, modifier: i32) -> (Type, Option<String>) {
        let Some(row) = self.types.get(&oid) else {
            return (Type { form: Form::Label, delimiter: None, cast: "text".into() }, None);
        };
        let (cast, labels) = (row.get("sql_name"), row.get::<_, Option<String>>("labels"));
        if let base @ 1.. = row.get::<_, u32>("typbasetype") {
            return self.resolve(base, row.get("typtypmod"));
        }
        if let Some(element) = row.get("element") {
            let (element, labels) = self.resolve(element, modifier);
            // An array of a domain over an array holds each inner one as text.
            let form = if element.delimiter.is_some() { Form::Label } else { element.form };
            let delimiter = Some(row.get::<_, i8>("typdelim") as u8);
            return (Type { form, delimiter, cast }, labels);
        }
        let is_built_in =
            cast.starts_with("pg_catalog.") || row.get::<_, &str>("typname") == "hstore";
        let name = if is_built_in { row.get("typname") } else { "" };
        (
            Type { form: Form::of(name, row.get("is_string"), modifier), delimiter: None, cast },
            labels,
        )
    }

    pub fn table(&self, name: &str) -> &Relation {
        &self.relations[&self.oids[name]]
    }

    /// The table, and all its partitions and heirs. The log names the one that holds the row.
    pub fn family(&self, table: &str) -> Vec<&Relation> {
        let (mut family, mut next) = (vec![self.table(table)], 0);
        while let Some(parent) = family.get(next) {
            family.extend(parent.children.iter().filter_map(|oid| self.relations.get(oid)));
            next += 1;
        }
        family
    }

    pub fn footing(&self, used: &Watched) -> Vec<u8> {
        let of_table = |(table, used): (&String, &std::collections::BTreeSet<String>)| {
            let members = self.family(table).into_iter();
            let members = members
                .map(|member| (member.oid, &member.membership, self.publication.entry(member.oid)));
            let versions = used.iter().map(|column| &self.table(table).column(column).version);
            (members.collect::<Vec<_>>(), versions.collect::<Vec<_>>())
        };
        encode(&(&self.publication.version, used.iter().map(of_table).collect::<Vec<_>>()))
    }

    /// Whether these tables are still as they were read.
    pub async fn is_current(&self, admin: &Connection, watched: &Watched) -> Result<bool> {
        let members: BTreeMap<_, _> = watched
            .keys()
            .flat_map(|table| self.family(table))
            .map(|r| (r.oid, &*r.stamp))
            .collect();
        let oids: Vec<_> = members.keys().map(u32::to_string).collect();
        let query = format!(
            "SELECT {GENERAL_STAMP}; SELECT {STAMP} FROM pg_class c WHERE oid = ANY('{{{}}}') ORDER BY oid",
            oids.join(",")
        );
        let (now, then) = (admin.texts(&query).await?, [&*self.general_stamp].into_iter());
        Ok(now.iter().filter_map(|row| row.get(0)).eq(then.chain(members.into_values())))
    }
}
