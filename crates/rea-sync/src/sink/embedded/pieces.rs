//! The pieces of a word that people search for alone: `queen` in `queen's`, `mate60` in `mate60pro`.

use std::ops::Range;

/// Folding turns the other apostrophes into this one.
pub const APOSTROPHE: char = '\'';

/// Letters and digits that alternate more often than this are a code, not a name.
const MAX_NAME_PIECES: usize = 5;
/// Keeps the terms of a word linear in its length.
const MAX_RUN_PIECES: usize = 4;

/// Where the pieces of a folded word are; the word itself if it has only one.
pub fn pieces(word: &str) -> impl Iterator<Item = Range<usize>> {
    let mut at = 0;
    word.split(APOSTROPHE).flat_map(move |part| {
        let mut start = at;
        at += part.len() + APOSTROPHE.len_utf8();
        let is_name = is_name(part);
        part.as_bytes().chunk_by(move |a, b| !is_name || are_alike(a, b)).map(move |piece| {
            start += piece.len();
            start - piece.len()..start
        })
    })
}

/// Every run of neighbouring pieces, except the whole word.
pub fn runs(word: &str) -> impl Iterator<Item = &str> {
    pieces(word)
        .enumerate()
        .flat_map(move |(skipped, first)| {
            let lasts = pieces(word).skip(skipped).take(MAX_RUN_PIECES);
            lasts.map(move |last| &word[first.start..last.end])
        })
        .filter(|run| run.len() < word.len())
}

/// Whether [`pieces`] gives more than one. Cheaper than counting them.
pub fn has_pieces(word: &str) -> bool {
    word.bytes().any(|byte| byte == APOSTROPHE as u8) || is_name(word)
}

fn are_alike(a: &u8, b: &u8) -> bool {
    a.is_ascii_digit() == b.is_ascii_digit()
}

/// Whether letters and digits make a name like `iphone15`. The pieces of hashes, UUIDs and the `01t10`
/// of a time would slow indexing, and match every search for a small number.
fn is_name(word: &str) -> bool {
    let pieces = || word.as_bytes().chunk_by(are_alike);
    word.bytes().any(|byte| byte.is_ascii_digit())
        && !word.bytes().all(|byte| byte.is_ascii_hexdigit())
        && pieces().any(|piece| piece.len() > 1 && !piece[0].is_ascii_digit())
        && pieces().count() <= MAX_NAME_PIECES
}
