//! Turns a JSON object into the values that tantivy indexes, in one pass and with no tree in between.

use foldhash::HashSet;
use jiter::{Jiter, JiterError, Peek};

use super::batch::{Batch, Entry};
use super::format::{ID, PATHS, SOURCE, VALUES_BY_PATH, WORDS, WORDS_BY_PATH};
use super::term::{self, Kind, PathKey, Scale};

/// tantivy silently drops a term of more than 65,530 bytes.
pub const MAX_ID_BYTES: usize = 65_000;
const MAX_PATH_BYTES: usize = 4_096;
/// Leaves room for an envelope within the 128 levels that JSON parsers commonly read.
const MAX_DEPTH: usize = 100;
/// A document takes several times its size while it is indexed, and a batch addresses it with 32 bits.
const MAX_JSON_BYTES: usize = 64 << 20;
const MAX_BUILT_BYTES: usize = 1 << 30;

#[derive(Debug, thiserror::Error)]
enum Refusal {
    #[error("its id has {0} bytes and the limit is {MAX_ID_BYTES}; give it a shorter key")]
    LongId(usize),
    #[error("it is too large to index (the limit is {} MiB of JSON); leave out its largest fields", MAX_JSON_BYTES >> 20)]
    Large,
    #[error("it is not a JSON object; wrap the value in one")]
    NotAnObject,
    #[error("it is not valid JSON ({0}); correct it where it comes from")]
    Invalid(#[from] JiterError),
    #[error("it is nested more than {MAX_DEPTH} levels deep; flatten it or leave that field out")]
    Deep,
    #[error("the path of a field has more than {MAX_PATH_BYTES} bytes; shorten its names")]
    LongPath,
    #[error("the number in `{0}` has an exponent beyond 32 bits; write it as a string")]
    HugeExponent(String),
}

/// Keeps its buffers from one document to the next.
#[derive(Default)]
pub struct Builder {
    path: String,
    seen_paths: HashSet<(PathKey, Kind)>,
}

impl Builder {
    /// Adds the document to `batch`, or adds nothing and tells why it can never be indexed.
    pub fn build(&mut self, id: &str, json: &str, batch: &mut Batch) -> Result<Entry, String> {
        let Self { path, seen_paths } = self;
        path.clear();
        seen_paths.clear();
        let (start, max_batch_bytes) = (batch.mark(), batch.used_bytes() + MAX_BUILT_BYTES);
        if let Err(refusal) = (Walk { batch, max_batch_bytes, path, seen_paths }).fill(id, json) {
            batch.discard_since(&start);
            return Err(refusal.to_string());
        }
        Ok(batch.entry_since(&start))
    }
}

/// The pass over one document.
struct Walk<'a> {
    batch: &'a mut Batch,
    max_batch_bytes: usize,
    path: &'a mut String,
    seen_paths: &'a mut HashSet<(PathKey, Kind)>,
}

impl Walk<'_> {
    fn fill(&mut self, id: &str, json: &str) -> Result<(), Refusal> {
        if id.len() > MAX_ID_BYTES {
            return Err(Refusal::LongId(id.len()));
        }
        if json.len() > MAX_JSON_BYTES {
            return Err(Refusal::Large);
        }
        let mut parser = Jiter::new(json.as_bytes());
        if parser.peek()? != Peek::Object {
            return Err(Refusal::NotAnObject);
        }
        self.batch.add_text(ID, |text| term::push_id(id, text));
        self.batch.add_text(SOURCE, |text| text.push_str(json));
        self.object(&mut parser, None, 1)?;
        Ok(parser.finish()?)
    }

    fn object(
        &mut self,
        parser: &mut Jiter,
        key: Option<PathKey>,
        depth: usize,
    ) -> Result<(), Refusal> {
        let mut next = parser.known_object()?;
        if let (None, Some(key)) = (next, key) {
            self.note_path(key, Kind::Nothing);
        }
        let own_bytes = self.path.len();
        let before_name = key.map_or_else(|| PathKey::of(""), |key| key.extended("."));
        while let Some(name) = next {
            if key.is_some() {
                self.path.push('.');
            }
            self.path.push_str(name);
            if self.path.len() > MAX_PATH_BYTES {
                return Err(Refusal::LongPath);
            }
            let member = before_name.extended(name);
            let peek = parser.peek()?;
            self.value(parser, peek, member, depth)?;
            self.path.truncate(own_bytes);
            next = parser.next_key()?;
        }
        Ok(())
    }

    fn array(&mut self, parser: &mut Jiter, key: PathKey, depth: usize) -> Result<(), Refusal> {
        let mut next = parser.known_array()?;
        if next.is_none() {
            self.note_path(key, Kind::Nothing);
        }
        while let Some(peek) = next {
            self.value(parser, peek, key, depth)?;
            next = parser.array_step()?;
        }
        Ok(())
    }

    fn value(
        &mut self,
        parser: &mut Jiter,
        peek: Peek,
        key: PathKey,
        depth: usize,
    ) -> Result<(), Refusal> {
        if self.batch.used_bytes() > self.max_batch_bytes {
            return Err(Refusal::Large);
        }
        match peek {
            Peek::Object | Peek::Array if depth == MAX_DEPTH => return Err(Refusal::Deep),
            Peek::Object => self.object(parser, Some(key), depth + 1)?,
            Peek::Array => self.array(parser, key, depth + 1)?,
            Peek::Null => {
                parser.known_null()?;
                self.note_path(key, Kind::Nothing);
            }
            Peek::True | Peek::False => {
                self.words_by_path(key, if parser.known_bool(peek)? { "true" } else { "false" })
            }
            Peek::String => self.string(key, parser.known_str()?),
            _ => self.number(key, parser.next_number_bytes()?)?,
        }
        Ok(())
    }

    /// Each string is a value of its own: tantivy leaves a gap between values, which no phrase crosses.
    fn string(&mut self, key: PathKey, text: &str) {
        self.words_by_path(key, text);
        self.batch.add_last_text(WORDS, text.len());
        if let Some(instant) = term::instant(text) {
            self.batch.add_bytes(VALUES_BY_PATH, |bytes| {
                key.start_value(Scale::Time, bytes);
                term::push_instant(instant, bytes);
            });
        }
    }

    fn words_by_path(&mut self, key: PathKey, words: &str) {
        self.note_path(key, Kind::Words);
        self.batch.add_text(WORDS_BY_PATH, |text| {
            key.push_text(text);
            text.push_str(words);
        });
    }

    fn number(&mut self, key: PathKey, text: &[u8]) -> Result<(), Refusal> {
        self.note_path(key, Kind::Number);
        let pushed = self.batch.add_bytes(VALUES_BY_PATH, |bytes| {
            key.start_value(Scale::Number, bytes);
            term::push_number(text, bytes)
        });
        pushed.ok_or_else(|| Refusal::HugeExponent(self.path.clone()))
    }

    fn note_path(&mut self, key: PathKey, kind: Kind) {
        if self.seen_paths.insert((key, kind)) {
            self.batch.add_bytes(PATHS, |bytes| {
                bytes.extend(self.path.as_bytes());
                bytes.push(kind as u8);
            });
        }
    }
}
