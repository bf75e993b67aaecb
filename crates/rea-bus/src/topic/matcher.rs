//! One value per pattern, found by topic through a bounded cache in front of the trie.

use std::hash::{BuildHasher, Hasher};
use std::ops::Range;

use foldhash::fast::RandomState;
use hashbrown::HashTable;

use super::trie::Node;

/// The cache is emptied when it reaches any of these, and whenever the patterns change, so it is
/// never stale. Emptying frees nothing and walks nothing: entries only point into shared buffers.
const CACHED_TOPICS: usize = 14_000;
const CACHED_TEXT_BYTES: usize = 1 << 20;
const CACHED_MATCHES: usize = 1 << 18;

/// Public only for the benchmarks.
#[doc(hidden)]
pub struct Matcher<V> {
    trie: Node,
    /// Indexed by the numbers in the trie. Vacant places hold the default value.
    values: Vec<V>,
    vacant: Vec<u32>,
    cache: Cache,
}

#[derive(Default)]
struct Cache {
    hasher: RandomState,
    entries: HashTable<Cached>,
    text: Vec<u8>,
    matches: Vec<u32>,
}

struct Cached {
    topic: Range<u32>,
    matches: Range<u32>,
}

impl<V> Default for Matcher<V> {
    fn default() -> Self {
        Self { trie: Node::default(), values: vec![], vacant: vec![], cache: Cache::default() }
    }
}

impl<V: Default> Matcher<V> {
    /// The value of `pattern`, added if need be.
    pub fn entry(&mut self, pattern: &str) -> &mut V {
        let number = *self.trie.slot(Some(pattern)).get_or_insert_with(|| {
            self.cache.clear();
            self.vacant.pop().unwrap_or_else(|| {
                self.values.push(V::default());
                self.values.len() as u32 - 1
            })
        });
        &mut self.values[number as usize]
    }

    /// Takes `pattern` out, and returns its value.
    pub(crate) fn remove(&mut self, pattern: &str) -> Option<V> {
        let number = self.trie.remove(Some(pattern))?;
        self.cache.clear();
        self.vacant.push(number);
        Some(std::mem::take(&mut self.values[number as usize]))
    }

    /// The numbers of the patterns that match `topic`, and the values that they index.
    #[inline]
    pub fn find(&mut self, topic: &str) -> (&[u32], &mut [V]) {
        (self.cache.find(topic, &self.trie), &mut self.values)
    }

    pub(crate) fn values(&mut self) -> &mut [V] {
        &mut self.values
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.values.len() == self.vacant.len()
    }
}

impl Cache {
    #[inline]
    fn find(&mut self, topic: &str, trie: &Node) -> &[u32] {
        let hash = hash(&self.hasher, topic.as_bytes());
        let is_topic = |cached: &Cached| span(&self.text, &cached.topic) == topic.as_bytes();
        let matches = match self.entries.find(hash, is_topic) {
            Some(cached) => cached.matches.clone(),
            None => self.fill(topic, hash, trie),
        };
        span(&self.matches, &matches)
    }

    fn fill(&mut self, topic: &str, topic_hash: u64, trie: &Node) -> Range<u32> {
        if self.entries.len() >= CACHED_TOPICS
            || self.text.len() >= CACHED_TEXT_BYTES
            || self.matches.len() >= CACHED_MATCHES
        {
            self.clear();
        }
        let (text_start, matches_start) = (self.text.len() as u32, self.matches.len() as u32);
        self.text.extend_from_slice(topic.as_bytes());
        trie.collect(Some(topic), &mut self.matches);
        let matches = matches_start..self.matches.len() as u32;
        let cached = Cached { topic: text_start..self.text.len() as u32, matches: matches.clone() };
        let rehash = |cached: &Cached| hash(&self.hasher, span(&self.text, &cached.topic));
        self.entries.insert_unique(topic_hash, cached, rehash);
        matches
    }

    fn clear(&mut self) {
        self.entries.clear();
        self.text.clear();
        self.matches.clear();
    }
}

#[inline]
fn hash(state: &RandomState, bytes: &[u8]) -> u64 {
    let mut hasher = state.build_hasher();
    hasher.write(bytes);
    hasher.finish()
}

#[inline]
fn span<'a, T>(buffer: &'a [T], range: &Range<u32>) -> &'a [T] {
    &buffer[range.start as usize..range.end as usize]
}

#[cfg(test)]
mod tests {
    use super::*;

    fn naive_match(pattern: &str, topic: &str) -> bool {
        let mut topic = topic.split('.');
        for wanted in pattern.split('.') {
            match topic.next() {
                Some(_) if wanted == ">" => return true,
                Some(token) if wanted == "*" || wanted == token => {}
                _ => return false,
            }
        }
        topic.next().is_none()
    }

    fn random_text(random: &mut fastrand::Rng, tokens: &[&str]) -> String {
        let tokens = (0..random.usize(1..5)).map(|_| *random.choice(tokens).unwrap());
        tokens.collect::<Vec<_>>().join(".")
    }

    #[test]
    fn cached_and_fresh_answers_equal_a_naive_match_while_patterns_come_and_go() {
        let mut random = fastrand::Rng::with_seed(7);
        let mut matcher = Matcher::<String>::default();
        let mut present = std::collections::BTreeSet::new();
        for _ in 0..3_000 {
            let pattern =
                random_text(&mut random, &["a", "b", "*"]) + ["", ".>"][random.usize(..2)];
            if present.remove(&pattern) {
                assert_eq!(matcher.remove(&pattern), Some(pattern));
            } else {
                matcher.entry(&pattern).clone_from(&pattern);
                present.insert(pattern);
            }
            let topic = random_text(&mut random, &["a", "b", "c"]);
            let expected: Vec<_> = present.iter().filter(|p| naive_match(p, &topic)).collect();
            for _fresh_then_cached in 0..2 {
                let (numbers, values) = matcher.find(&topic);
                let mut found: Vec<_> = numbers.iter().map(|&n| &values[n as usize]).collect();
                found.sort();
                assert_eq!(found, expected, "{topic}");
            }
        }
        for pattern in &present {
            matcher.remove(pattern);
        }
        assert!(matcher.is_empty() && matcher.trie.is_empty());
    }

    #[test]
    fn the_cache_stays_within_its_bound() {
        let mut matcher = Matcher::<()>::default();
        matcher.entry("user.*");
        for user in 0..3 * CACHED_TOPICS {
            assert_eq!(matcher.find(&format!("user.{user}")).0, [0]);
            assert!(matcher.cache.entries.len() <= CACHED_TOPICS);
        }
    }
}
