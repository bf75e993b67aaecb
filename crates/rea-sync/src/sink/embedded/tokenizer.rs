//! Cuts text into words, the same way for documents and for queries.
//!
//! In scripts written without spaces each character is a word, and a query finds a run of them as a
//! phrase. That needs no dictionary, and never cuts a document differently from a query.

use icu_properties::props::{EmojiPresentation, LineBreak};
use icu_properties::{CodePointMapData, CodePointSetData};
use tantivy::tokenizer::{Token, TokenStream, Tokenizer};

use super::fold::{fold, is_mark};
use super::term::PathKey;

/// A longer word becomes several in a row, which a query again finds as a phrase.
const MAX_WORD_BYTES: usize = 255;

/// The folded words of `text`.
pub fn words(text: &str) -> Vec<String> {
    let mut words = Vec::new();
    WordTokenizer::plain().token_stream(text).process(&mut |token| words.push(token.text.clone()));
    words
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
        Words { rest: &self.folded, key_bytes: self.key_bytes, token: &mut self.token }
    }
}

pub struct Words<'a> {
    rest: &'a str,
    key_bytes: usize,
    token: &'a mut Token,
}

impl TokenStream for Words<'_> {
    fn advance(&mut self) -> bool {
        let Some((word, rest)) = first_word(self.rest) else { return false };
        self.rest = rest;
        self.token.text.truncate(self.key_bytes);
        self.token.text.push_str(word);
        self.token.position = self.token.position.wrapping_add(1);
        true
    }

    fn token(&self) -> &Token {
        self.token
    }

    fn token_mut(&mut self) -> &mut Token {
        self.token
    }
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
    let end = classes.find(|&(at, class)| !continues(class) || at - start >= MAX_WORD_BYTES);
    let end = end.map_or(text.len(), |(at, _)| at);
    Some((&text[start..end], &text[end..]))
}
