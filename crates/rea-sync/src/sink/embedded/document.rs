//! Turns a JSON object into a tantivy document, in one pass and with no tree in between.

use foldhash::HashSet;
use jiter::{Jiter, JiterError, Peek};
use tantivy::TantivyDocument;
use tantivy::schema::Field;

use super::format::{ID, PATHS, SOURCE, VALUES_BY_PATH, WORDS, WORDS_BY_PATH};
use super::term::{self, Kind, PathKey, Scale};

/// tantivy silently drops a term of more than 65,530 bytes.
pub const MAX_ID_BYTES: usize = 65_000;
const MAX_PATH_BYTES: usize = 4_096;
/// Leaves room for an envelope within the 128 levels that JSON parsers commonly read.
const MAX_DEPTH: usize = 100;
/// A document takes several times its size while it is indexed, and tantivy addresses it with 32 bits.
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

/// A tantivy document, and about how much memory it takes, which tantivy does not tell.
pub struct Built {
    pub document: TantivyDocument,
    pub bytes: usize,
}

impl Built {
    const BYTES_PER_VALUE: usize = 8;

    fn add_text(&mut self, field: Field, text: &str) {
        self.bytes += text.len() + Self::BYTES_PER_VALUE;
        self.document.add_text(field, text);
    }

    fn add_bytes(&mut self, field: Field, bytes: &[u8]) {
        self.bytes += bytes.len() + Self::BYTES_PER_VALUE;
        self.document.add_bytes(field, bytes);
    }
}

impl Default for Built {
    fn default() -> Self {
        Self { document: TantivyDocument::with_capacity(0), bytes: 0 }
    }
}

/// Keeps its buffers from one document to the next.
#[derive(Default)]
pub struct Builder {
    built: Built,
    path: String,
    seen_paths: HashSet<(PathKey, Kind)>,
    text: String,
    bytes: Vec<u8>,
}

impl Builder {
    /// The document, or why it can never be indexed.
    pub fn build(&mut self, id: &str, json: &str) -> Result<Built, String> {
        let filled = self.fill(id, json);
        let built = std::mem::take(&mut self.built);
        filled.map(|()| built).map_err(|refusal| refusal.to_string())
    }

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
        self.path.clear();
        self.seen_paths.clear();
        // Strings are held three times: in the source, as words, and as words by path.
        self.built.document = TantivyDocument::with_capacity(json.len() * 3);
        self.built.add_text(ID, &term::id_text(id));
        self.built.add_text(SOURCE, json);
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
        while let Some(name) = next {
            if key.is_some() {
                self.path.push('.');
            }
            self.path.push_str(name);
            if self.path.len() > MAX_PATH_BYTES {
                return Err(Refusal::LongPath);
            }
            let member =
                key.map_or_else(|| PathKey::of(name), |key| key.extended(&self.path[own_bytes..]));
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
        if self.built.bytes > MAX_BUILT_BYTES {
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
        self.built.add_text(WORDS, text);
        self.words_by_path(key, text);
        if let Some(instant) = term::instant(text) {
            key.start_value(Scale::Time, &mut self.bytes);
            term::push_instant(instant, &mut self.bytes);
            self.built.add_bytes(VALUES_BY_PATH, &self.bytes);
        }
    }

    fn words_by_path(&mut self, key: PathKey, text: &str) {
        self.text.clear();
        key.push_text(&mut self.text);
        self.text.push_str(text);
        self.built.add_text(WORDS_BY_PATH, &self.text);
        self.note_path(key, Kind::Words);
    }

    fn number(&mut self, key: PathKey, text: &[u8]) -> Result<(), Refusal> {
        key.start_value(Scale::Number, &mut self.bytes);
        term::push_number(text, &mut self.bytes)
            .ok_or_else(|| Refusal::HugeExponent(self.path.clone()))?;
        self.built.add_bytes(VALUES_BY_PATH, &self.bytes);
        self.note_path(key, Kind::Number);
        Ok(())
    }

    fn note_path(&mut self, key: PathKey, kind: Kind) {
        if self.seen_paths.insert((key, kind)) {
            self.bytes.clear();
            self.bytes.extend(self.path.as_bytes());
            self.bytes.push(kind as u8);
            self.built.add_bytes(PATHS, &self.bytes);
        }
    }
}
