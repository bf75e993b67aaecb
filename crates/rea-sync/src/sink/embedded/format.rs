//! What is stored: the schema, and the label that says which format and which copy this is.
//!
//! An index exists once tantivy's `meta.json` does. The label is made durable before it, so no crash
//! leaves an index without a label, or a new index under an old identity.

use std::io::ErrorKind;
use std::path::Path;

use serde::{Deserialize, Serialize};
use tantivy::schema::{
    BytesOptions, FAST, Field, IndexRecordOption, STORED, Schema, TextFieldIndexing, TextOptions,
};
use tantivy::{Directory, Index, IndexSettings};

use super::error::{damaged, explain};
use super::tokenizer::WordTokenizer;
use crate::sink::SinkError;

/// Raise it with any change to the schema, the folding, the tokenizer or the encoding of terms.
const VERSION: u32 = 1;
const LABEL_FILE: &str = "rea.json";
pub const META_FILE: &str = "meta.json";

pub const ID_NAME: &str = "id";
/// The id, as [`super::term::id_text`] spells it. Also a column, to break ties by.
pub const ID: Field = Field::from_field_id(0);
/// The JSON as it was written.
pub const SOURCE: Field = Field::from_field_id(1);
/// The words of all strings.
pub const WORDS: Field = Field::from_field_id(2);
/// The words of all strings, and the booleans, each behind the key of its path.
pub const WORDS_BY_PATH: Field = Field::from_field_id(3);
/// Numbers and times, each behind the key of its path, so that a range is a run of terms.
pub const VALUES_BY_PATH: Field = Field::from_field_id(4);
/// The paths that a document has, each with the kind of value there.
pub const PATHS: Field = Field::from_field_id(5);
pub const FIELDS: usize = 6;

const WORDS_TOKENIZER: &str = "words";
const WORDS_BY_PATH_TOKENIZER: &str = "words_by_path";

fn schema() -> Schema {
    let words = |tokenizer| {
        let indexing = TextFieldIndexing::default().set_tokenizer(tokenizer);
        TextOptions::default().set_indexing_options(
            indexing.set_index_option(IndexRecordOption::WithFreqsAndPositions),
        )
    };
    let whole = TextFieldIndexing::default().set_tokenizer("raw").set_fieldnorms(false);
    let mut schema = Schema::builder();
    let fields: [Field; FIELDS] = [
        schema.add_text_field(
            ID_NAME,
            TextOptions::default().set_indexing_options(whole) | FAST | STORED,
        ),
        schema.add_text_field("source", STORED),
        schema.add_text_field("words", words(WORDS_TOKENIZER)),
        schema.add_text_field("words_by_path", words(WORDS_BY_PATH_TOKENIZER)),
        schema.add_bytes_field("values_by_path", BytesOptions::default().set_indexed()),
        schema.add_bytes_field("paths", BytesOptions::default().set_indexed()),
    ];
    debug_assert_eq!(fields, [ID, SOURCE, WORDS, WORDS_BY_PATH, VALUES_BY_PATH, PATHS]);
    schema.build()
}

fn with_tokenizers(index: Index) -> Index {
    index.tokenizers().register(WORDS_TOKENIZER, WordTokenizer::plain());
    index.tokenizers().register(WORDS_BY_PATH_TOKENIZER, WordTokenizer::keyed());
    index
}

pub fn create_index(directory: impl Directory) -> tantivy::Result<Index> {
    let settings =
        IndexSettings { docstore_compress_dedicated_thread: false, ..IndexSettings::default() };
    Index::create(directory, schema(), settings).map(with_tokenizers)
}

#[derive(Serialize, Deserialize)]
struct Label {
    format: u32,
    /// Defaulted so that a newer format is recognised whatever else its label holds.
    #[serde(default)]
    identity: String,
}

fn read_label(dir: &Path) -> Result<Option<Label>, SinkError> {
    let bytes = match std::fs::read(dir.join(LABEL_FILE)) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        read => read.map_err(|error| explain(dir, error))?,
    };
    let label: Label = serde_json::from_slice(&bytes)
        .map_err(|error| damaged(dir, format!("{LABEL_FILE}: {error}")))?;
    if label.format > VERSION {
        return Err(SinkError::Refused(format!(
            "the index in {} has format {}, from a newer rea, and this one reads format {VERSION}; upgrade \
             rea, or delete that directory and rea loads it again",
            dir.display(),
            label.format,
        )));
    }
    Ok(Some(label))
}

pub fn exists(dir: &Path) -> Result<bool, SinkError> {
    dir.join(META_FILE).try_exists().map_err(|error| explain(dir, error))
}

/// Makes an empty index with a new identity. The caller holds the directory's lock.
pub fn create(dir: &Path, directory: impl Directory) -> Result<(), SinkError> {
    // A newer format may keep no `meta.json`; its label must not be overwritten.
    read_label(dir)?;
    let label = Label { format: VERSION, identity: format!("{:032x}", fastrand::u128(..)) };
    let write = || {
        directory.atomic_write(Path::new(LABEL_FILE), &serde_json::to_vec(&label)?)?;
        create_index(directory)
    };
    write().map(drop).map_err(|error| explain(dir, error))
}

/// Opens the index, and gives its identity.
pub fn open(dir: &Path, directory: impl Directory) -> Result<(Index, String), SinkError> {
    let label = read_label(dir)?.ok_or_else(|| damaged(dir, format!("{LABEL_FILE} is missing")))?;
    let index = Index::open(directory).map_err(|error| explain(dir, error))?;
    if label.format != VERSION || index.schema() != schema() {
        return Err(damaged(dir, "its format is not rea's"));
    }
    Ok((with_tokenizers(index), label.identity))
}
