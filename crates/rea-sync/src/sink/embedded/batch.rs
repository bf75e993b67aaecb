//! The values of many documents in a few shared buffers, in a form that tantivy indexes as it is.
//!
//! tantivy's own document takes half a dozen allocations, which one thread makes and another frees.
//! Here a document takes none, and gives its values by field, so that tantivy need not sort them.

use std::iter::Empty;
use std::ops::Range;
use std::slice;

use tantivy::schema::Field;
use tantivy::schema::document::{ReferenceValue, ReferenceValueLeaf};

use super::format::FIELDS;

#[derive(Debug, Default)]
pub struct Batch {
    text: String,
    bytes: Vec<u8>,
    /// The values of each field.
    values: [Vec<Span>; FIELDS],
}

/// Where a value is. 32 bits suffice: a batch is closed at a few megabytes, and the size of the
/// document that takes it past them is limited.
#[derive(Debug)]
struct Span {
    buffer: Buffer,
    start: u32,
    end: u32,
}

#[derive(Debug)]
enum Buffer {
    Text,
    Bytes,
}

/// One document of a batch: for each field, which of the values are its own.
pub struct Entry([Range<usize>; FIELDS]);

/// Where a batch once ended.
pub struct Mark {
    text: usize,
    bytes: usize,
    values: [usize; FIELDS],
}

impl Batch {
    /// With room for what so much JSON commonly becomes.
    pub fn for_json(json_bytes: usize) -> Self {
        // Strings are held twice: in the source, and as words.
        let text = String::with_capacity(2 * json_bytes);
        Self { text, bytes: Vec::with_capacity(json_bytes), ..Self::default() }
    }

    /// How much of its memory is in use.
    pub fn used_bytes(&self) -> usize {
        let values: usize = self.values.iter().map(Vec::len).sum();
        self.text.len() + self.bytes.len() + values * size_of::<Span>()
    }

    /// Adds what `append` appends as a value.
    pub fn add_text(&mut self, field: Field, append: impl FnOnce(&mut String)) {
        let start = self.text.len();
        append(&mut self.text);
        self.add_last_text(field, self.text.len() - start);
    }

    /// Adds the end of the last text as a value, without a copy.
    pub fn add_last_text(&mut self, field: Field, bytes: usize) {
        self.add(field, Buffer::Text, self.text.len() - bytes..self.text.len());
    }

    /// Adds what `append` appends as a value.
    pub fn add_bytes<T>(&mut self, field: Field, append: impl FnOnce(&mut Vec<u8>) -> T) -> T {
        let start = self.bytes.len();
        let outcome = append(&mut self.bytes);
        self.add(field, Buffer::Bytes, start..self.bytes.len());
        outcome
    }

    fn add(&mut self, field: Field, buffer: Buffer, at: Range<usize>) {
        debug_assert!(u32::try_from(at.end).is_ok());
        let span = Span { buffer, start: at.start as u32, end: at.end as u32 };
        self.values[field.field_id() as usize].push(span);
    }

    pub fn mark(&self) -> Mark {
        let values = self.values.each_ref().map(Vec::len);
        Mark { text: self.text.len(), bytes: self.bytes.len(), values }
    }

    /// The values that were added since `mark`, as a document.
    pub fn entry_since(&self, mark: &Mark) -> Entry {
        Entry(std::array::from_fn(|field| mark.values[field]..self.values[field].len()))
    }

    /// Also frees what a large document made the buffers grow by, which no limit would count.
    pub fn discard_since(&mut self, mark: &Mark) {
        self.text.truncate(mark.text);
        self.text.shrink_to(2 * mark.text);
        discard_from(mark.bytes, &mut self.bytes);
        for (values, kept) in self.values.iter_mut().zip(mark.values) {
            discard_from(kept, values);
        }
    }

    /// By field, and within a field in the order in which they were added.
    pub fn values_of(&self, entry: &Entry) -> Values<'_> {
        let rest = std::array::from_fn(|field| self.values[field][entry.0[field].clone()].iter());
        Values { batch: self, rest, field: 0 }
    }
}

/// Leaves room to grow, or a run of discards would move what is kept each time.
fn discard_from<T>(kept: usize, buffer: &mut Vec<T>) {
    buffer.truncate(kept);
    buffer.shrink_to(2 * kept);
}

pub struct Values<'a> {
    batch: &'a Batch,
    rest: [slice::Iter<'a, Span>; FIELDS],
    field: u32,
}

impl<'a> Iterator for Values<'a> {
    type Item = (Field, Value<'a>);

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        loop {
            if let Some(span) = self.rest.get_mut(self.field as usize)?.next() {
                return Some((Field::from_field_id(self.field), Value { batch: self.batch, span }));
            }
            self.field += 1;
        }
    }

    /// tantivy collects the values of each document; this lets it allocate once.
    fn size_hint(&self) -> (usize, Option<usize>) {
        let left = self.rest.iter().map(slice::Iter::len).sum();
        (left, Some(left))
    }
}

/// Looked up only on demand: tantivy passes over a document four times, and three skip most values.
#[derive(Debug, Clone, Copy)]
pub struct Value<'a> {
    batch: &'a Batch,
    span: &'a Span,
}

impl<'a> tantivy::schema::Value<'a> for Value<'a> {
    type ArrayIter = Empty<Self>;
    type ObjectIter = Empty<(&'a str, Self)>;

    #[inline]
    fn as_value(&self) -> ReferenceValue<'a, Self> {
        let at = self.span.start as usize..self.span.end as usize;
        ReferenceValue::Leaf(match self.span.buffer {
            Buffer::Text => ReferenceValueLeaf::Str(&self.batch.text[at]),
            Buffer::Bytes => ReferenceValueLeaf::Bytes(&self.batch.bytes[at]),
        })
    }
}

#[cfg(test)]
mod tests {
    use tantivy::schema::Value as _;

    use super::super::format::{ID, PATHS, WORDS, WORDS_BY_PATH};
    use super::*;

    fn add_document(batch: &mut Batch, word: &str) -> Entry {
        let start = batch.mark();
        batch.add_bytes(PATHS, |bytes| bytes.extend(word.as_bytes()));
        for word in [word, ""] {
            batch.add_text(WORDS_BY_PATH, |text| text.extend(["key:", word]));
            batch.add_last_text(WORDS, word.len());
        }
        batch.entry_since(&start)
    }

    fn assert_holds(batch: &Batch, entry: &Entry, word: &str) {
        let keyed = format!("key:{word}");
        let expected = [
            (WORDS, Some(ReferenceValueLeaf::Str(word))),
            (WORDS, Some(ReferenceValueLeaf::Str(""))),
            (WORDS_BY_PATH, Some(ReferenceValueLeaf::Str(&keyed))),
            (WORDS_BY_PATH, Some(ReferenceValueLeaf::Str("key:"))),
            (PATHS, Some(ReferenceValueLeaf::Bytes(word.as_bytes()))),
        ];
        let values = batch.values_of(entry);
        assert_eq!(values.size_hint(), (expected.len(), Some(expected.len())));
        assert_eq!(Vec::from_iter(values.map(|(field, value)| (field, value.as_leaf()))), expected);
    }

    #[test]
    fn each_document_gives_its_own_values_by_field() {
        let mut batch = Batch::default();
        for (word, entry) in ["one", "北京"].map(|word| (word, add_document(&mut batch, word))) {
            assert_holds(&batch, &entry, word);
        }
    }

    #[test]
    fn discarding_frees_the_memory_and_spares_the_neighbours() {
        let mut batch = Batch::default();
        let before = add_document(&mut batch, "before");
        let (mark, used_bytes) = (batch.mark(), batch.used_bytes());
        add_document(&mut batch, &"long".repeat(1_000));
        (0..1_000).for_each(|_| batch.add_last_text(ID, 0));
        batch.discard_since(&mark);

        assert_eq!(batch.used_bytes(), used_bytes);
        let spans: usize = batch.values.iter().map(Vec::capacity).sum();
        let held = batch.text.capacity() + batch.bytes.capacity() + spans * size_of::<Span>();
        assert!(held <= 2 * used_bytes);
        let after = add_document(&mut batch, "after");
        assert_holds(&batch, &before, "before");
        assert_holds(&batch, &after, "after");
    }
}
