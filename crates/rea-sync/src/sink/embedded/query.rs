//! Turns a parsed query into tantivy's, for the paths that one commit has.

use std::cell::Cell;
use std::ops::Bound;

use tantivy::Term;
use tantivy::query::{
    AllQuery, BooleanQuery, BoostQuery, EmptyQuery, InvertedIndexRangeQuery, Occur,
    PhrasePrefixQuery, PhraseQuery, Query, TermQuery, TermSetQuery,
};
use tantivy::schema::IndexRecordOption;

use super::catalog::Leaf;
use super::format::{PATHS, VALUES_BY_PATH, WORDS, WORDS_BY_PATH};
use super::snapshot::{ReadError, Snapshot};
use super::term::{self, PathKey, Scale};
use super::tokenizer::{is_han, words, words_in_pieces};
use crate::sink::syntax::{Node, Text, is_like_a_name};

/// A clause is repeated for each path that it could mean, and documents can have any number of paths.
const MAX_TERMS: usize = 100_000;
/// tantivy keeps a cursor open for each word that could end a phrase.
const MAX_PHRASE_ENDINGS: usize = 10_000;

/// Enough for a phrase in a long document to outrank its words scattered over a short one.
const ADJACENT_BOOST: f32 = 8.0;
/// Puts text that is found in pieces below text that is found as typed, and still orders it.
const PIECES_BOOST: f32 = 0.01;

/// Between bare words these do what a space does; other punctuation, as in `AC/DC`, makes a phrase.
const LIST_SEPARATORS: [char; 6] = [',', ';', '，', '；', '、', '。'];

type Boxed = Box<dyn Query>;
/// `None` stands for a clause with no words, such as `&`, which is left out of whatever holds it.
type Compiled = Result<Option<Boxed>, ReadError>;
/// The paths that the enclosing `field:` names; `None` outside any.
type Scope<'a> = Option<&'a [&'a Leaf]>;

pub fn compile(node: &Node, snapshot: &Snapshot) -> Result<Boxed, ReadError> {
    let query =
        Compiler { snapshot, terms: Cell::new(0), ranking_terms: Cell::new(0) }.node(node, None)?;
    Ok(query.unwrap_or_else(|| Box::new(EmptyQuery)))
}

struct Compiler<'a> {
    snapshot: &'a Snapshot,
    terms: Cell<usize>,
    /// Counted apart, so that clauses which only rank never get a query refused.
    ranking_terms: Cell<usize>,
}

impl Compiler<'_> {
    fn node(&self, node: &Node, scope: Scope) -> Compiled {
        match node {
            Node::Anything => self.anything(scope).map(Some),
            Node::Text(text) => self.text(text, scope),
            Node::Range(low, high) => self.range(low, high, scope.unwrap_or_default()).map(Some),
            Node::Field { name, inner, as_text } => self.field(name, inner, as_text.as_ref()),
            Node::Not(_) => self.all(std::slice::from_ref(node), scope),
            Node::All(nodes) => self.all(nodes, scope),
            Node::Any(nodes) => {
                let queries = nodes.iter().filter_map(|node| self.node(node, scope).transpose());
                let queries = queries.collect::<Result<Vec<_>, _>>()?;
                Ok((!queries.is_empty()).then(|| any(queries)))
            }
        }
    }

    fn all(&self, nodes: &[Node], scope: Scope) -> Compiled {
        let mut clauses = Vec::new();
        for node in nodes {
            let (occur, node) = match node {
                Node::Not(excluded) => (Occur::MustNot, &**excluded),
                _ => (Occur::Must, node),
            };
            clauses.extend(self.node(node, scope)?.map(|query| (occur, query)));
        }
        if clauses.is_empty() {
            return Ok(None);
        }
        // To tantivy, exclusions alone match nothing.
        if clauses.iter().all(|(occur, _)| *occur == Occur::MustNot) {
            clauses.push((Occur::Must, Box::new(AllQuery)));
        }
        clauses
            .extend(self.adjacent(nodes, scope)?.into_iter().map(|query| (Occur::Should, query)));
        Ok(Some(Box::new(BooleanQuery::new(clauses))))
    }

    /// A phrase for each two bare words in a row, to rank by.
    fn adjacent(&self, nodes: &[Node], scope: Scope) -> Result<Vec<Boxed>, ReadError> {
        let bare = nodes.iter().map(|node| match node {
            Node::Text(text) if !text.is_quoted => Some((words(&text.text), text.is_prefix)),
            _ => None,
        });
        // The `&` of `rock & roll` takes no position in a document either.
        let bare: Vec<_> =
            bare.filter(|text| text.as_ref().is_none_or(|(words, _)| !words.is_empty())).collect();
        let mut queries = Vec::new();
        self.terms.swap(&self.ranking_terms);
        for pair in bare.windows(2) {
            let [Some((first, false)), Some((second, is_prefix))] = pair else { continue };
            match self.phrase_in(&[&first[..], second].concat(), *is_prefix, scope) {
                Ok(query) => queries.push(boosted(query, ADJACENT_BOOST)),
                Err(ReadError::BadQuery(_)) => break,
                Err(error) => return Err(error),
            }
        }
        self.terms.swap(&self.ranking_terms);
        Ok(queries)
    }

    fn anything(&self, scope: Scope) -> Result<Boxed, ReadError> {
        let Some(leaves) = scope else { return Ok(Box::new(AllQuery)) };
        self.spend(leaves.len())?;
        let terms = leaves.iter().flat_map(|leaf| &leaf.presence_terms);
        Ok(Box::new(TermSetQuery::new(terms.map(|bytes| Term::from_field_bytes(PATHS, bytes)))))
    }

    fn field(&self, name: &str, inner: &Node, as_text: Option<&Text>) -> Compiled {
        let catalog = self.snapshot.catalog()?;
        let leaves = catalog.under(name);
        if !leaves.is_empty() || self.snapshot.count() == 0 {
            // Leaving out `title:?` would answer as if it held for every document.
            return Ok(Some(
                self.node(inner, Some(&leaves))?.unwrap_or_else(|| Box::new(EmptyQuery)),
            ));
        }
        if let Some(text) = as_text {
            let query = self.text(text, None)?;
            let matches =
                query.as_ref().map_or(Ok(0), |query| query.count(&self.snapshot.searcher))?;
            if !is_like_a_name(name) || matches > 0 {
                return Ok(query);
            }
        }
        let suggestion = catalog
            .nearest(name)
            .map(|nearest| format!(" did you mean `{nearest}`?"))
            .unwrap_or_default();
        Err(ReadError::BadQuery(format!(
            "no document has a field `{name}`;{suggestion} To search for text with a colon, put it in quotes"
        )))
    }

    fn text(&self, text: &Text, scope: Scope) -> Compiled {
        if text.is_quoted {
            return self.value(text, scope);
        }
        let mut queries = Vec::new();
        let mut parts = text.text.split(LIST_SEPARATORS).peekable();
        while let Some(part) = parts.next() {
            let is_prefix = text.is_prefix && parts.peek().is_none();
            let part = Text { text: part.to_owned(), is_quoted: false, is_prefix };
            queries.extend(self.value(&part, scope)?);
        }
        Ok(if queries.len() > 1 {
            Some(Box::new(BooleanQuery::intersection(queries)))
        } else {
            queries.pop()
        })
    }

    /// Matches `text` as words, as a number and as a time: a path may hold any of them.
    fn value(&self, text: &Text, scope: Scope) -> Compiled {
        let Text { ref text, is_quoted, is_prefix } = *text;
        let words = words(text);
        if words.is_empty() {
            return Ok(None);
        }
        let mut queries = vec![self.phrase_in(&words, is_prefix, scope)?];
        let pieces = words_in_pieces(text);
        if pieces != words {
            queries.push(boosted(self.phrase_in(&pieces, is_prefix, scope)?, PIECES_BOOST));
        }
        if !is_quoted && let Some(cover) = self.cover(&words, is_prefix, scope)? {
            queries.push(boosted(cover, PIECES_BOOST));
        }
        // A year alone is found as a word of the time.
        if let Some(leaves) = scope
            && text.contains('-')
            && term::period(text).is_some()
        {
            let bound = Bound::Included(text.to_owned());
            queries.push(self.range(&bound, &bound, leaves)?);
        }
        if let Some(number) = number(text) {
            let leaves = match scope {
                Some(leaves) => leaves.to_vec(),
                None => self.snapshot.catalog()?.leaves().collect(),
            };
            for leaf in leaves.iter().filter(|leaf| leaf.has_numbers) {
                let term = value_term(leaf.key, Scale::Number, &number);
                if self.snapshot.searcher.doc_freq(&term)? > 0 {
                    self.spend(1)?;
                    queries.push(Box::new(TermQuery::new(term, IndexRecordOption::Basic)));
                }
            }
        }
        Ok(Some(any(queries)))
    }

    /// Chinese is typed without spaces, so a run may be several words that a document has apart. With no
    /// dictionary to tell where they end, each character must occur beside one of its two neighbours.
    fn cover(&self, words: &[String], is_prefix: bool, scope: Scope) -> Compiled {
        // Text in other scripts stays together: pairs of kana or of Thai letters occur everywhere.
        let units: Vec<_> = words.chunk_by(|a, b| !is_han(a) && !is_han(b)).collect();
        if units.len() < 3 {
            return Ok(None);
        }
        let last = units.len() - 1;
        let piece = |from: usize, to: usize| {
            self.phrase_in(&units[from..=to].concat(), is_prefix && to == last, scope)
        };
        let covered = (0..=last).map(|at| {
            if !is_han(&units[at][0]) {
                return piece(at, at);
            }
            let pairs = (at.saturating_sub(1)..last.min(at + 1)).map(|from| piece(from, from + 1));
            pairs.collect::<Result<_, _>>().map(any)
        });
        Ok(Some(Box::new(BooleanQuery::intersection(covered.collect::<Result<_, _>>()?))))
    }

    fn phrase_in(
        &self,
        words: &[String],
        is_prefix: bool,
        scope: Scope,
    ) -> Result<Boxed, ReadError> {
        let Some(leaves) = scope else { return self.phrase(words, is_prefix, None) };
        let leaves = leaves.iter().filter(|leaf| leaf.has_words);
        let queries = leaves.map(|leaf| self.phrase(words, is_prefix, Some(leaf.key)));
        queries.collect::<Result<_, _>>().map(any)
    }

    fn phrase(
        &self,
        words: &[String],
        is_prefix: bool,
        key: Option<PathKey>,
    ) -> Result<Boxed, ReadError> {
        self.spend(words.len())?;
        let terms: Vec<_> = words.iter().map(|word| word_term(key, word)).collect();
        let exact =
            |term: &Term| Box::new(TermQuery::new(term.clone(), IndexRecordOption::WithFreqs));
        Ok(match (&terms[..], is_prefix) {
            ([term], false) => exact(term),
            // All completions score alike; the word itself adds its own score, and so comes first.
            ([term], true) => {
                let completions =
                    InvertedIndexRangeQuery::new(Bound::Included(term.clone()), after_all(term));
                any(vec![exact(term), Box::new(completions)])
            }
            ([.., last], true) => {
                let endings = self.count_completions(last)?;
                let mut query = PhrasePrefixQuery::new(terms);
                query.set_max_expansions(endings as u32);
                Box::new(query)
            }
            _ => Box::new(PhraseQuery::new(terms)),
        })
    }

    /// The most words in any segment that start with `prefix`; tantivy would silently try only fifty.
    fn count_completions(&self, prefix: &Term) -> Result<usize, ReadError> {
        let start = prefix.serialized_value_bytes();
        let mut most = 0;
        for segment in self.snapshot.searcher.segment_readers() {
            let index = segment.inverted_index(prefix.field())?;
            let mut terms = index.terms().range().ge(start).into_stream()?;
            let completions =
                std::iter::from_fn(|| terms.next()?.0.starts_with(start).then_some(()));
            most = most.max(completions.take(MAX_PHRASE_ENDINGS + 1).count());
        }
        if most > MAX_PHRASE_ENDINGS {
            return Err(ReadError::BadQuery(format!(
                "more than {MAX_PHRASE_ENDINGS} words could end the phrase before `*`; type more of the last word"
            )));
        }
        self.spend(most)?;
        Ok(most)
    }

    /// `[2020 TO 2021]` is a range of numbers and of years alike, so each scale that fits is searched.
    fn range(
        &self,
        low: &Bound<String>,
        high: &Bound<String>,
        leaves: &[&Leaf],
    ) -> Result<Boxed, ReadError> {
        let numbers =
            number_bound(low).zip(number_bound(high)).map(|bounds| (Scale::Number, bounds));
        let times =
            time_bound(low, true).zip(time_bound(high, false)).map(|bounds| (Scale::Time, bounds));
        if numbers.is_none() && times.is_none() {
            let [low, high] = [low, high].map(|bound| match bound {
                Bound::Included(text) | Bound::Excluded(text) => text,
                Bound::Unbounded => "*",
            });
            return Err(ReadError::BadQuery(format!(
                "the range from `{low}` to `{high}` is neither of numbers nor of times; write its bounds like \
                 9.99, 2021-03-01 or 2021-03-01T10:00:00Z"
            )));
        }
        let mut queries = Vec::<Boxed>::new();
        for (scale, (low, high)) in numbers.into_iter().chain(times) {
            self.spend(leaves.len())?;
            for leaf in leaves {
                let term = |value: &Vec<u8>| value_term(leaf.key, scale, value);
                let start = term(&Vec::new());
                let high = if high == Bound::Unbounded {
                    after_all(&start)
                } else {
                    high.as_ref().map(term)
                };
                let low = if low == Bound::Unbounded {
                    Bound::Included(start)
                } else {
                    low.as_ref().map(term)
                };
                queries.push(Box::new(InvertedIndexRangeQuery::new(low, high)));
            }
        }
        Ok(any(queries))
    }

    fn spend(&self, terms: usize) -> Result<(), ReadError> {
        self.terms.set(self.terms.get() + terms);
        if self.terms.get() > MAX_TERMS {
            let message = format!(
                "the query stands for more than {MAX_TERMS} terms; name its fields in full"
            );
            return Err(ReadError::BadQuery(message));
        }
        Ok(())
    }
}

fn any(mut queries: Vec<Boxed>) -> Boxed {
    if queries.len() == 1 { queries.remove(0) } else { Box::new(BooleanQuery::union(queries)) }
}

fn boosted(query: Boxed, boost: f32) -> Boxed {
    Box::new(BoostQuery::new(query, boost))
}

fn word_term(key: Option<PathKey>, word: &str) -> Term {
    let Some(key) = key else { return Term::from_field_text(WORDS, word) };
    let mut text = String::new();
    key.push_text(&mut text);
    Term::from_field_text(WORDS_BY_PATH, &(text + word))
}

fn value_term(key: PathKey, scale: Scale, value: &[u8]) -> Term {
    let mut bytes = Vec::new();
    key.start_value(scale, &mut bytes);
    bytes.extend(value);
    Term::from_field_bytes(VALUES_BY_PATH, &bytes)
}

/// The end of the terms that start with `prefix`. Neither UTF-8 nor a value starts with the byte 255.
fn after_all(prefix: &Term) -> Bound<Term> {
    let bytes = [prefix.serialized_value_bytes(), &[u8::MAX]].concat();
    Bound::Excluded(Term::from_field_bytes(prefix.field(), &bytes))
}

fn number(text: &str) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    term::push_number(text.as_bytes(), &mut bytes).map(|()| bytes)
}

fn number_bound(bound: &Bound<String>) -> Option<Bound<Vec<u8>>> {
    match bound {
        Bound::Included(text) => number(text).map(Bound::Included),
        Bound::Excluded(text) => number(text).map(Bound::Excluded),
        Bound::Unbounded => Some(Bound::Unbounded),
    }
}

/// A date is a whole day, which a bound takes in or leaves out entirely.
fn time_bound(bound: &Bound<String>, is_low: bool) -> Option<Bound<Vec<u8>>> {
    let instant = match (bound, is_low) {
        (Bound::Unbounded, _) => return Some(Bound::Unbounded),
        (Bound::Included(text), true) | (Bound::Excluded(text), false) => term::period(text)?.start,
        (Bound::Excluded(text), true) | (Bound::Included(text), false) => term::period(text)?.end,
    };
    let mut bytes = Vec::new();
    term::push_instant(instant, &mut bytes);
    Some(if is_low { Bound::Included(bytes) } else { Bound::Excluded(bytes) })
}
