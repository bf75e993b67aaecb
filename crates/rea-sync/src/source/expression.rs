//! The SQL that users write: it must be one expression, and depend on its row alone. A value that can
//! change while no row does would leave documents stale, and nothing would say so.

use crate::config::{ConfigError, Text};
use crate::plan::Node;
use crate::source::tokens::{Dialect, Kind, Token, flatten, sort_terms, text_of};

pub(super) const CHANGES_BY_ITSELF: &str = "its value could change while the row does not, as with a \
    subquery, `random()` or the current time; use only this row's columns, and `one` or `many` for other tables";

/// A `where`, a `computed` field, or one term of an `order_by`.
pub(super) struct Expression<'a> {
    pub table: &'a str,
    pub sql: &'a str,
    pub is_condition: bool,
    pub tokens: Vec<Token<'a>>,
    setting: (&'static str, &'a Text),
}

impl Expression<'_> {
    pub fn error(&self, problem: impl std::fmt::Display) -> ConfigError {
        refuse(self.setting, problem)
    }

    /// Its own tokens, and those of each pair of parentheses in it.
    pub fn lists(&self) -> Vec<&[Token<'_>]> {
        let nested = flatten(&self.tokens).into_iter().filter_map(|token| match &token.kind {
            Kind::Parentheses(inner) => Some(&inner[..]),
            _ => None,
        });
        nested.chain([&self.tokens[..]]).collect()
    }

    /// The names, in lower case, that stand before parentheses: functions, and keywords such as `in`.
    pub fn functions(&self) -> Vec<String> {
        let pairs = self.lists().into_iter().flat_map(|tokens| tokens.windows(2));
        let calls = pairs.filter(|pair| matches!(pair[1].kind, Kind::Parentheses(_)));
        calls.filter_map(|pair| pair[0].as_name()).map(str::to_lowercase).collect()
    }

    /// Whether one of these keywords is in it.
    pub fn has_any(&self, words: &[&str]) -> bool {
        flatten(&self.tokens).iter().any(|token| words.iter().any(|word| token.is(word)))
    }
}

fn refuse((name, text): (&str, &Text), problem: impl std::fmt::Display) -> ConfigError {
    text.error(format!("this `{name}` cannot be used: {problem}"))
}

/// Those of a node and of all below it, once each is known to be one expression.
pub(super) fn expressions(
    node: &Node,
    dialect: Dialect,
) -> Result<Vec<Expression<'_>>, ConfigError> {
    let computed = node.computed.iter().map(|(_, sql)| ("computed", sql));
    let filter = node.filter.iter().map(|sql| ("where", sql));
    let order = node.order_by.iter().map(|sql| ("order_by", sql));
    let mut found = Vec::new();
    for setting @ (name, Text { text, .. }) in computed.chain(filter).chain(order) {
        let tokens = dialect.tokens(text);
        let tokens =
            tokens.ok_or_else(|| refuse(setting, "a quote or a parenthesis is unmatched"))?;
        let is_order = name == "order_by";
        for term in if is_order { sort_terms(&tokens).collect() } else { vec![&tokens[..]] } {
            if term.is_empty() || flatten(term).iter().any(|token| token.is(";")) {
                return Err(refuse(setting, "write one SQL expression over the table's columns"));
            }
            if is_order && matches!(term, [number] if number.text.parse::<u64>().is_ok()) {
                return Err(refuse(setting, "name the column, rather than its position"));
            }
            let (sql, is_condition, tokens) = (text_of(text, term), name == "where", term.to_vec());
            found.push(Expression { table: &node.table, sql, is_condition, tokens, setting });
        }
    }
    for relation in &node.relations {
        found.extend(expressions(&relation.node, dialect)?);
    }
    Ok(found)
}
