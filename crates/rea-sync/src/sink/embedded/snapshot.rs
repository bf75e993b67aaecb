//! Reads from one commit.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::io;
use std::sync::OnceLock;

use serde_json::value::RawValue;
use tantivy::collector::sort_key::{SortBySimilarityScore, SortByString};
use tantivy::collector::{Count, TopDocs};
use tantivy::postings::TermInfo;
use tantivy::schema::{IndexRecordOption, Value};
use tantivy::{
    DocAddress, DocId, DocSet, Index, InvertedIndexReader, Order, ReloadPolicy, Searcher,
    SegmentReader, TERMINATED, TantivyDocument, TantivyError,
};

use super::catalog::Catalog;
use super::format::{ID, ID_NAME, SOURCE};
use super::query;
use super::term::{id_from_text, id_term, id_text};
use crate::sink::syntax;
use crate::sink::{Document, Hit, Hits, Page};

/// A page of a listing ends with the document that takes it past this.
const LISTING_BYTES: usize = 16 << 20;
/// A page of hits may not be cut short, so a larger one is refused.
const MAX_HITS_BYTES: usize = 256 << 20;

pub enum ReadError {
    BadQuery(String),
    Index(TantivyError),
}

impl<E: Into<TantivyError>> From<E> for ReadError {
    fn from(error: E) -> Self {
        Self::Index(error.into())
    }
}

pub struct Snapshot {
    pub searcher: Searcher,
    catalog: OnceLock<tantivy::Result<Catalog>>,
}

impl Snapshot {
    /// tantivy maps all the files under a lock that the writer needs to delete any, and a mapped file
    /// outlives its name, so commits and merges cannot disturb a snapshot.
    pub fn open(index: &Index) -> tantivy::Result<Self> {
        // The cache is per segment, and a block is at least as large as its largest document.
        let reader = index
            .reader_builder()
            .reload_policy(ReloadPolicy::Manual)
            .doc_store_cache_num_blocks(4);
        Ok(Self { searcher: reader.try_into()?.searcher(), catalog: OnceLock::new() })
    }

    pub fn catalog(&self) -> tantivy::Result<&Catalog> {
        self.catalog.get_or_init(|| Catalog::read(&self.searcher)).as_ref().map_err(Clone::clone)
    }

    pub fn count(&self) -> u64 {
        self.searcher.num_docs()
    }

    pub fn search(&self, query: &str, page: Page) -> Result<Hits, ReadError> {
        let is_field =
            |name: &str| self.catalog().is_ok_and(|catalog| !catalog.under(name).is_empty());
        let query = syntax::parse(query, &is_field).map_err(ReadError::BadQuery)?;
        let query = query::compile(&query, self)?;
        if page.limit == 0 {
            return Ok(Hits { total: query.count(&self.searcher)? as u64, hits: Vec::new() });
        }
        // Ties go by id, since a document's address changes with every merge.
        let order =
            ((SortBySimilarityScore, Order::Desc), (SortByString::for_field(ID_NAME), Order::Asc));
        let best = TopDocs::with_limit(page.limit).and_offset(page.offset).order_by(order);
        let (total, best) = self.searcher.search(&query, &(Count, best))?;
        let mut hits = Vec::with_capacity(best.len());
        let mut bytes = 0;
        for ((score, _), address) in best {
            let Document { id, doc } = self.load(address)?;
            bytes += doc.get().len();
            if bytes > MAX_HITS_BYTES {
                return Err(ReadError::BadQuery(format!(
                    "this page holds more than {} MiB of documents; lower the limit to {}",
                    MAX_HITS_BYTES >> 20,
                    hits.len(),
                )));
            }
            hits.push(Hit { id, score, doc });
        }
        Ok(Hits { total: total as u64, hits })
    }

    pub fn get(&self, id: &str) -> Result<Option<Document>, ReadError> {
        Ok(self.find(id)?.map(|address| self.load(address)).transpose()?)
    }

    /// They are loaded in the order in which they are stored, so that a block is unpacked once.
    pub fn get_many(&self, ids: &[String]) -> Result<Vec<Option<Box<RawValue>>>, ReadError> {
        let (mut addresses, mut documents) = (Vec::new(), vec![None; ids.len()]);
        for (place, id) in ids.iter().enumerate() {
            addresses.extend(self.find(id)?.map(|address| (address, place)));
        }
        addresses.sort_unstable();
        for (address, place) in addresses {
            documents[place] = Some(self.load(address)?.doc);
        }
        Ok(documents)
    }

    fn find(&self, id: &str) -> Result<Option<DocAddress>, ReadError> {
        let term = id_term(id);
        for (ordinal, segment) in (0..).zip(self.searcher.segment_readers()) {
            let ids = segment.inverted_index(ID)?;
            if let Some(info) = ids.get_term_info(&term)?
                && let Some(doc) = first_alive(segment, &ids, &info)?
            {
                return Ok(Some(DocAddress::new(ordinal, doc)));
            }
        }
        Ok(None)
    }

    pub fn ids(&self, after: Option<&str>, limit: usize) -> Result<Vec<String>, ReadError> {
        let mut ids = Vec::new();
        self.walk(after, limit, |text, _| {
            let id = str::from_utf8(text)
                .ok()
                .and_then(id_from_text)
                .ok_or_else(|| malformed("an id"))?;
            ids.push(id.to_owned());
            Ok(true)
        })?;
        Ok(ids)
    }

    pub fn documents(&self, after: Option<&str>, limit: usize) -> Result<Vec<Document>, ReadError> {
        let mut documents = Vec::new();
        let mut bytes = 0;
        self.walk(after, limit, |_, address| {
            let document = self.load(address)?;
            bytes += document.id.len() + document.doc.get().len();
            documents.push(document);
            Ok(bytes < LISTING_BYTES)
        })?;
        Ok(documents)
    }

    /// Visits up to `limit` documents in order of id, by merging the segments' dictionaries, for as
    /// long as `visit` gives true.
    fn walk(
        &self,
        after: Option<&str>,
        limit: usize,
        mut visit: impl FnMut(&[u8], DocAddress) -> tantivy::Result<bool>,
    ) -> tantivy::Result<()> {
        let segments = self.searcher.segment_readers();
        let indexes: Vec<_> =
            segments.iter().map(|segment| segment.inverted_index(ID)).collect::<Result<_, _>>()?;
        let after = after.map(id_text).unwrap_or_default();
        let streams = indexes.iter().map(|ids| ids.terms().range().gt(&after).into_stream());
        let mut streams = streams.collect::<io::Result<Vec<_>>>()?;
        let mut next_of = |ordinal: u32| {
            let at = ordinal as usize;
            while let Some((text, info)) = streams[at].next() {
                if let Some(doc) = first_alive(&segments[at], &indexes[at], info)? {
                    return Ok(Some(Reverse((text.to_vec(), DocAddress::new(ordinal, doc)))));
                }
            }
            io::Result::Ok(None)
        };
        let mut heads = BinaryHeap::new();
        for ordinal in 0..segments.len() as u32 {
            heads.extend(next_of(ordinal)?);
        }
        for _ in 0..limit {
            let Some(Reverse((text, address))) = heads.pop() else { break };
            if !visit(&text, address)? {
                break;
            }
            heads.extend(next_of(address.segment_ord)?);
        }
        Ok(())
    }

    fn load(&self, address: DocAddress) -> tantivy::Result<Document> {
        let stored: TantivyDocument = self.searcher.doc(address)?;
        let text = |field| stored.get_first(field).and_then(|value| value.as_str());
        let id = text(ID).and_then(id_from_text).ok_or_else(|| malformed("an id"))?;
        let doc = text(SOURCE).and_then(|json| RawValue::from_string(json.to_owned()).ok());
        Ok(Document { id: id.to_owned(), doc: doc.ok_or_else(|| malformed("a document"))? })
    }
}

fn malformed(what: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("{what} is malformed"))
}

/// The first document with this term that is not deleted. Terms outlive their documents until a merge.
pub fn first_alive(
    segment: &SegmentReader,
    index: &InvertedIndexReader,
    term: &TermInfo,
) -> io::Result<Option<DocId>> {
    let mut postings = index.read_postings_from_terminfo(term, IndexRecordOption::Basic)?;
    while postings.doc() != TERMINATED && segment.is_deleted(postings.doc()) {
        postings.advance();
    }
    Ok(Some(postings.doc()).filter(|&doc| doc != TERMINATED))
}
