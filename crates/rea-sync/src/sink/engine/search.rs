//! What translating a query takes, for any engine.

use std::cell::OnceCell;

use super::Answer;
use crate::error::suggest;
use crate::sink::syntax::{self, Node, Text};
use crate::sink::{Hits, SinkError};

/// The paths that a query may name.
pub struct Paths {
    known: Vec<String>,
    /// Why a clause such as `Re:Zero` was taken as text.
    unknown: OnceCell<SinkError>,
}

impl Paths {
    pub fn new(known: impl IntoIterator<Item = String>) -> Self {
        Self { known: known.into_iter().collect(), unknown: OnceCell::new() }
    }

    pub fn parse(&self, query: &str) -> Result<Node, SinkError> {
        let is_field = |name: &str| self.known.iter().any(|path| is_under(path, name));
        syntax::parse(query, &is_field).map_err(SinkError::BadQuery)
    }

    /// The text to search for in place of a clause on a field that does not exist.
    pub fn instead<'a>(&self, name: &str, text: Option<&'a Text>) -> Result<&'a Text, SinkError> {
        let unknown = SinkError::BadQuery(format!(
            "the index has no searchable field `{name}`; {}. To search for text with a colon, put it \
             in quotes",
            suggest(name, self.known.iter().map(String::as_str)).trim_end_matches('?')
        ));
        let Some(text) = text else { return Err(unknown) };
        if syntax::is_like_a_name(name) {
            self.unknown.get_or_init(|| unknown);
        }
        Ok(text)
    }

    /// If such text is not found either, a field was meant.
    pub fn explain(self, hits: Hits) -> Result<Hits, SinkError> {
        self.unknown.into_inner().filter(|_| hits.total == 0).map_or(Ok(hits), Err)
    }
}

/// The error for a search that the engine finds wrong.
pub fn refused(answer: &Answer<'_>) -> SinkError {
    SinkError::BadQuery(format!("the engine refuses the search: {}", answer.fault().reason))
}

/// Whether `path` is the field `name`, or inside it, in any letter case.
pub fn is_under(path: &str, name: &str) -> bool {
    let rest = path.to_lowercase().strip_prefix(&name.to_lowercase()).map(String::from);
    rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
}

/// Whether an engine would find anything to search for in it, unlike in `&`.
pub fn has_words(text: &Text) -> bool {
    let is_emoji = |letter| matches!(letter, '\u{2600}'..='\u{27bf}' | '\u{1f000}'..);
    text.text.chars().any(|letter| letter.is_alphanumeric() || is_emoji(letter))
}

pub fn is_number(text: &str) -> bool {
    text.parse().is_ok_and(f64::is_finite)
}
