//! Cuts text into words, the same way for documents and for queries.
//!
//! In scripts written without spaces each character is a word, and a query finds a run of them as a
//! phrase. That needs no dictionary, and never cuts a document differently from a query.
//!
//! A document also has aliases, at the position of their word so that phrases pass through them: the
//! word's [`pieces`], and an abbreviation without its punctuation. No term holds an apostrophe.

use std::borrow::Cow;

use icu_properties::props::{EmojiPresentation, LineBreak, Script};
use icu_properties::{CodePointMapData, CodePointSetData};
use tantivy::tokenizer::{Token, TokenStream, Tokenizer};

use super::fold::{fold, is_mark};
use super::pieces::{self, APOSTROPHE};
use super::term::PathKey;

/// A longer word becomes several in a row, which a query again finds as a phrase.
const MAX_WORD_BYTES: usize = 255;

const ABBREVIATION_JOINERS: [char; 3] = ['.', '/', '&'];
/// Longer words around a dot or a slash are a host, a path or a choice.
const MAX_ABBREVIATED_LETTERS: usize = 2;

/// The folded words of `text`.
pub fn words(text: &str) -> Vec<String> {
    cut(text, |word, words| words.push(without_apostrophes(word).into()))
}

/// The folded words of `text`, as if there were spaces between their pieces.
pub fn words_in_pieces(text: &str) -> Vec<String> {
    cut(text, |word, words| words.extend(pieces::pieces(word).map(|at| word[at].to_owned())))
}

fn cut(text: &str, push: impl Fn(&str, &mut Vec<String>)) -> Vec<String> {
    let (mut folded, mut words) = (String::new(), Vec::new());
    fold(text, &mut folded);
    let mut rest = folded.as_str();
    while let Some((word, after)) = first_word(rest) {
        push(word, &mut words);
        rest = after;
    }
    words
}

/// Whether `word` is a Chinese character.
pub fn is_han(word: &str) -> bool {
    word.starts_with(|c| CodePointMapData::<Script>::new().get(c) == Script::Han)
}

#[derive(Clone, Default)]
pub struct WordTokenizer {
    key_bytes: usize,
    folded: String,
    token: Token,
}

impl WordTokenizer {
    pub fn plain() -> Self {
        Self::default()
    }

    /// For text that starts with a [`PathKey`], which is put before each of its words.
    pub fn keyed() -> Self {
        Self { key_bytes: PathKey::BYTES, ..Self::default() }
    }
}

impl Tokenizer for WordTokenizer {
    type TokenStream<'a> = Words<'a>;

    fn token_stream<'a>(&'a mut self, text: &'a str) -> Words<'a> {
        let (key, text) = text.split_at(self.key_bytes);
        fold(text, &mut self.folded);
        self.token.reset();
        self.token.text.push_str(key);
        Words {
            rest: &self.folded,
            aliases: Vec::new(),
            abbreviated_words: 0,
            key_bytes: self.key_bytes,
            token: &mut self.token,
        }
    }
}

pub struct Words<'a> {
    rest: &'a str,
    /// Still to be given at the current position.
    aliases: Vec<Cow<'a, str>>,
    /// How many of the next words belong to an abbreviation that already has its alias.
    abbreviated_words: usize,
    key_bytes: usize,
    token: &'a mut Token,
}

impl<'a> Words<'a> {
    fn next_word(&mut self) -> Option<Cow<'a, str>> {
        self.token.position = self.token.position.wrapping_add(1);
        if let Some((word, rest)) = plain_word(self.rest) {
            self.rest = rest;
            return Some(word.into());
        }
        let (word, rest) = first_word(self.rest)?;
        self.rest = rest;
        if self.abbreviated_words > 0 {
            self.abbreviated_words -= 1;
        } else if let Some(words) = abbreviation(word, rest) {
            self.abbreviated_words = words.len() - 1;
            self.aliases.push(words.concat().into());
        }
        if !pieces::has_pieces(word) {
            return Some(word.into());
        }
        self.aliases.extend(pieces::runs(word).map(without_apostrophes));
        Some(without_apostrophes(word))
    }
}

impl TokenStream for Words<'_> {
    fn advance(&mut self) -> bool {
        let Some(term) = self.aliases.pop().or_else(|| self.next_word()) else { return false };
        self.token.text.truncate(self.key_bytes);
        self.token.text.push_str(&term);
        true
    }

    fn token(&self) -> &Token {
        self.token
    }

    fn token_mut(&mut self) -> &mut Token {
        self.token
    }
}

/// A shortcut past [`first_word`] and the search for aliases, for the commonest word: ASCII letters
/// between spaces.
fn plain_word(text: &str) -> Option<(&str, &str)> {
    let text = text.trim_ascii_start();
    let (mut rest, mut end) = (text.as_bytes(), 0);
    while let ([b'a'..=b'z', after @ ..], ..MAX_WORD_BYTES) = (rest, end) {
        (rest, end) = (after, end + 1);
    }
    (end > 0 && matches!(rest, [] | [b' ', ..])).then(|| text.split_at(end))
}

fn without_apostrophes(word: &str) -> Cow<'_, str> {
    if word.contains(APOSTROPHE) { word.replace(APOSTROPHE, "").into() } else { word.into() }
}

/// The words of an abbreviation like `r.e.m` or `ac/dc`, if `first` starts one that `rest` continues.
fn abbreviation<'a>(first: &'a str, mut rest: &'a str) -> Option<Vec<&'a str>> {
    let is_short = |word: &str| {
        word.chars().nth(MAX_ABBREVIATED_LETTERS).is_none() && word.chars().all(char::is_lowercase)
    };
    if !rest.starts_with(ABBREVIATION_JOINERS) || !is_short(first) {
        return None;
    }
    let mut words = vec![first];
    while let Some(joined) = rest.strip_prefix(ABBREVIATION_JOINERS)
        && let Some((word, after)) = first_word(joined)
        && joined.starts_with(word)
        && is_short(word)
        && words.len() < MAX_WORD_BYTES
    {
        words.push(word);
        rest = after;
    }
    (words.len() > 1).then_some(words)
}

#[derive(Clone, Copy, PartialEq)]
enum Class {
    Separator,
    Letter,
    /// A word by itself.
    Single,
    /// Belongs to the character before it.
    Mark,
}

#[inline]
fn classify(c: char) -> Class {
    match c {
        'a'..='z' | '0'..='9' => Class::Letter,
        _ if c.is_ascii() => Class::Separator,
        _ => classify_beyond_ascii(c),
    }
}

fn classify_beyond_ascii(c: char) -> Class {
    if is_mark(c) {
        return Class::Mark;
    }
    if !c.is_alphanumeric() {
        let is_emoji = CodePointSetData::new::<EmojiPresentation>().contains(c);
        return if is_emoji { Class::Single } else { Class::Separator };
    }
    // Hangul is spaced, but joins particles to its words, so it is cut into syllables too.
    match CodePointMapData::<LineBreak>::new().get(c) {
        LineBreak::Ideographic
        | LineBreak::ConditionalJapaneseStarter
        | LineBreak::Nonstarter
        | LineBreak::H2
        | LineBreak::H3
        | LineBreak::ComplexContext => Class::Single,
        _ => Class::Letter,
    }
}

/// The first word of folded text, and what follows it.
fn first_word(text: &str) -> Option<(&str, &str)> {
    let mut classes = text.char_indices().map(|(at, c)| (at, classify(c)));
    let (start, first) =
        classes.find(|(_, class)| matches!(class, Class::Letter | Class::Single))?;
    let continues =
        |class| class == Class::Mark || (class == Class::Letter && first == Class::Letter);
    let is_inner_apostrophe = |at: usize| {
        let next = text[at..].strip_prefix(APOSTROPHE).and_then(|after| after.chars().next());
        first == Class::Letter && next.is_some_and(|c| classify(c) == Class::Letter)
    };
    let end = classes.find(|&(at, class)| {
        !(continues(class) || is_inner_apostrophe(at)) || at - start >= MAX_WORD_BYTES
    });
    let end = end.map_or(text.len(), |(at, _)| at);
    Some((&text[start..end], &text[end..]))
}
