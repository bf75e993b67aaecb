//! The paths that the documents of one commit have. It stands in for a schema.

use std::collections::BTreeMap;

use tantivy::Searcher;

use super::format::PATHS;
use super::snapshot::first_alive;
use super::term::{Kind, PathKey, lower_case};

/// Bounds the work of a suggestion, which is quadratic in the length of the names.
const MAX_COMPARED_CHARS: usize = 64;

/// A path that leads to values, not only to further objects.
pub struct Leaf {
    /// As one of the documents spells it.
    pub name: String,
    pub key: PathKey,
    pub has_words: bool,
    pub has_numbers: bool,
    /// Its terms in [`PATHS`] that stand for a value: one for each spelling and kind.
    pub presence_terms: Vec<Vec<u8>>,
}

pub struct Catalog {
    by_lower_case: BTreeMap<String, Leaf>,
}

impl Catalog {
    pub fn read(searcher: &Searcher) -> tantivy::Result<Self> {
        let mut by_lower_case = BTreeMap::new();
        for segment in searcher.segment_readers() {
            let paths = segment.inverted_index(PATHS)?;
            let mut terms = paths.terms().stream()?;
            while let Some((term, info)) = terms.next() {
                let (Some((&kind, name)), Some(_)) =
                    (term.split_last(), first_alive(segment, &paths, info)?)
                else {
                    continue;
                };
                let name = String::from_utf8_lossy(name);
                let leaf = by_lower_case.entry(lower_case(&name)).or_insert_with(|| Leaf {
                    key: PathKey::of(&name),
                    name: name.into_owned(),
                    has_words: false,
                    has_numbers: false,
                    presence_terms: Vec::new(),
                });
                leaf.has_words |= kind == Kind::Words as u8;
                leaf.has_numbers |= kind == Kind::Number as u8;
                if kind != Kind::Nothing as u8
                    && !leaf.presence_terms.iter().any(|known| known == term)
                {
                    leaf.presence_terms.push(term.to_vec());
                }
            }
        }
        Ok(Self { by_lower_case })
    }

    pub fn leaves(&self) -> impl Iterator<Item = &Leaf> {
        self.by_lower_case.values()
    }

    /// The leaf at `path`, and those inside it.
    pub fn under(&self, path: &str) -> Vec<&Leaf> {
        let path = lower_case(path);
        // '/' is the character after '.'.
        let inside =
            self.by_lower_case.range(format!("{path}.")..format!("{path}/")).map(|(_, leaf)| leaf);
        self.by_lower_case.get(&path).into_iter().chain(inside).collect()
    }

    /// The path most like `path`. Leaving out the start of a path is as common as a typing error.
    pub fn nearest(&self, path: &str) -> Option<&str> {
        let shortened = |name: &str| name.chars().take(MAX_COMPARED_CHARS).collect::<String>();
        let path = shortened(&lower_case(path));
        let similarity =
            |name: &str| strsim::normalized_damerau_levenshtein(&path, &shortened(name));
        let scored = self.by_lower_case.iter().rev().map(|(name, leaf)| {
            let last_name = name.rsplit('.').next().unwrap_or(name);
            (similarity(name).max(0.9 * similarity(last_name)), leaf)
        });
        scored.max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, leaf)| leaf.name.as_str())
    }
}
