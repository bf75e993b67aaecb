//! The embedded index: a tantivy index in a directory, for documents of any shape.
//!
//! One process writes it, through [`EmbeddedSink`]; any number read it, through [`EmbeddedReader`].
//! `docs/search.md` describes the queries.

mod backlog;
mod batch;
mod catalog;
mod directory;
mod document;
mod error;
mod fold;
mod format;
mod group;
mod merge;
mod pieces;
mod query;
mod reader;
mod serving;
mod shelf;
mod sink;
mod snapshot;
mod term;
mod tokenizer;
mod writer;

pub use reader::EmbeddedReader;
pub(super) use shelf::EmbeddedShelf;
pub use sink::EmbeddedSink;

/// What a benchmark needs to give tantivy alone the same work as the sink gives it.
#[doc(hidden)]
pub mod baseline {
    use std::path::Path;

    use tantivy::directory::MmapDirectory;
    use tantivy::{Index, TantivyDocument};

    /// Creates a bare index with the sink's schema and tokenizers in an existing, empty directory.
    pub fn create_index(dir: &Path) -> tantivy::Result<Index> {
        super::format::create_index(MmapDirectory::open(dir)?)
    }

    /// The values that the sink would hand to tantivy, in the same order, or why it would reject it.
    pub fn document(id: &str, json: &str) -> Result<TantivyDocument, String> {
        let mut batch = super::batch::Batch::default();
        let entry = super::document::Builder::default().build(id, json, &mut batch)?;
        let mut document = TantivyDocument::with_capacity(json.len() * 3);
        batch.values_of(&entry).for_each(|(field, value)| document.add_field_value(field, value));
        Ok(document)
    }
}
