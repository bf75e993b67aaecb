//! Whether the SQL that users write depends on its row alone, with the catalog as the judge.

use super::Database;
use super::connection::{PATIENCE, explain, within};
use super::query::aliased;
use crate::error::Result;
use crate::plan::Node;
use crate::source::expression::{CHANGES_BY_ITSELF, Expression, expressions};
use crate::source::tokens::{Dialect, Kind, Token, flatten, operand};

const KEYWORDS: [&str; 19] = [
    "xmin",
    "xmax",
    "cmin",
    "cmax",
    "ctid",
    "select",
    "table",
    "over",
    "current_date",
    "current_time",
    "current_timestamp",
    "localtime",
    "localtimestamp",
    "current_user",
    "current_role",
    "session_user",
    "user",
    "current_schema",
    "current_catalog",
];
const MOVING_TIMES: [&str; 4] = ["now", "today", "tomorrow", "yesterday"];

/// These are only `STABLE`, but for the sake of session settings that rea fixes, or of a dictionary.
const STEADY: &str = "^(age|concat(_ws)?|format|to_(char|date|timestamp|number|jsonb?|tsvector)|\
    date(_(part|trunc|add|subtract))?|extract|time(stamp)?(tz)?|timezone|make_timestamptz|overlaps|\
    array_to_(string|json)|row_to_json|jsonb?_(build_(array|object)|to_tsvector)|length|numeric|money|\
    convert(_from|_to)?|quote_(literal|nullable)|enum_.*|unaccent|xml.*)$";

const UNSTEADY: &str = "
    SELECT proname::text, prokind IN ('a', 'w') OR proretset AS takes_many_rows FROM pg_proc
    WHERE lower(proname) = ANY($1) AND (provolatile = 'v' OR provolatile = 's' AND proname !~ $2
        OR prokind IN ('a', 'w') OR proretset) LIMIT 1";

const DEFINITIONS: &str = "
    SELECT concat(oid, ':', xmin) FROM pg_proc WHERE lower(proname) = ANY($1) AND oid >= 16384 ORDER BY oid";

/// Returns what differs once one of the user's own functions in it has been replaced.
pub(super) async fn check(
    node: &Node,
    Database { admin, schema, .. }: &Database,
) -> Result<Vec<u8>> {
    let mut definitions = Vec::new();
    for expression in expressions(node, Dialect::Postgres)? {
        let lists = expression.lists();
        // With one argument, `age` counts from today.
        let is_age_now = |pair: &[Token<'_>]| matches!(&pair[1].kind, Kind::Parentheses(inner) if pair[0].is("age") && !inner.iter().any(|t| t.is(",")));
        let mut pairs = lists.iter().flat_map(|tokens| tokens.windows(2));
        if expression.has_any(&KEYWORDS)
            || names_a_moving_time(&expression)
            || pairs.clone().any(is_age_now)
        {
            return Err(expression.error(CHANGES_BY_ITSELF).into());
        }
        // `row.f` calls `f(row)`, unless `f` is a column.
        let columns = &schema.table(expression.table).columns;
        let members =
            pairs.by_ref().filter(|pair| pair[0].is(".")).filter_map(|pair| pair[1].as_name());
        let calls =
            members.filter(|name| !columns.iter().any(|c| c.name.eq_ignore_ascii_case(name)));
        let functions = [expression.functions(), calls.map(str::to_lowercase).collect()].concat();
        for definition in admin.rows(DEFINITIONS, &[&functions]).await? {
            definitions.extend(definition.get::<_, &str>(0).bytes());
        }
        if let Some(function) = admin.rows(UNSTEADY, &[&functions, &STEADY]).await?.pop() {
            let name: &str = function.get(0);
            return Err(expression
                .error(match function.get("takes_many_rows") {
                    true => format!("`{name}` takes or gives many rows; use `many` for those"),
                    false => format!("`{name}` is not IMMUTABLE, so {CHANGES_BY_ITSELF}"),
                })
                .into());
        }
        let (table, sql) = (aliased(schema.table(expression.table)), operand(expression.sql));
        let query = match expression.is_condition {
            true => format!("SELECT FROM {table} WHERE {sql}"),
            false => format!("SELECT {sql} FROM {table}"),
        };
        let problem = match within(PATIENCE, &admin.address, admin.client.prepare(&query)).await? {
            Ok(prepared) if prepared.params().is_empty() => continue,
            Ok(_) => "it cannot have parameters".into(),
            Err(error) => match error.as_db_error().map(|said| (said.code().code(), said)) {
                Some((code, said))
                    if code != "42501" && ["0A", "22", "42"].contains(&&code[..2]) =>
                {
                    said.hint()
                        .into_iter()
                        .fold(said.message().to_owned(), |all, hint| all + ". " + hint)
                }
                _ => return Err(explain(&admin.address, &error)),
            },
        };
        return Err(expression.error(problem).into());
    }
    Ok(definitions)
}

/// Only the server knows whether such a text is read as a time, so it is always taken for one
/// unless it is cast to text.
fn names_a_moving_time(expression: &Expression<'_>) -> bool {
    let is_moving = |text: &str| {
        let text = text.to_lowercase();
        let words = text.split(|letter: char| !letter.is_alphabetic());
        let mut words = words.filter(|word| !["", "am", "pm", "utc", "gmt", "z"].contains(word));
        words.next().is_some_and(|word| MOVING_TIMES.contains(&word)) && words.next().is_none()
    };
    flatten(&expression.tokens).iter().any(|token| {
        matches!(&token.kind, Kind::String(text) if is_moving(text))
            && !expression.sql.contains(&format!("{}::text", token.text))
    })
}
