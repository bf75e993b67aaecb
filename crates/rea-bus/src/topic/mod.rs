//! Topics and patterns: their grammar, and finding the patterns that match a topic.

mod matcher;
mod trie;

use std::fmt;

pub use matcher::Matcher;

/// The longest topic or pattern, in bytes.
pub const MAX_TOPIC_BYTES: usize = 1_024;

/// A topic or pattern that breaks the grammar.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct TopicError {
    text: String,
    problem: Problem,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Problem {
    Empty,
    TooLong,
    EmptyToken,
    Blank,
    Wildcard,
    MixedWildcard,
    RestNotLast,
}

impl fmt::Display for TopicError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let explanation = match self.problem {
            Problem::Empty => "is empty; write tokens joined by dots, such as \"order.paid\"",
            Problem::TooLong => {
                &format!("is over {MAX_TOPIC_BYTES} bytes; move data to the payload")
            }
            Problem::EmptyToken => {
                "has an empty token; remove the leading, trailing or doubled dot"
            }
            Problem::Blank => "holds a space or a control character; use `_` or `-` instead",
            Problem::Wildcard => {
                "holds `*` or `>`, which only subscriptions may use; publish to one exact topic"
            }
            Problem::MixedWildcard => {
                "mixes `*` or `>` with other characters, and would match nothing; \
                 write \"order.*\" for one more token, or \"order.>\" for one or more"
            }
            Problem::RestNotLast => "has `>` before its end; use `*` for a token in the middle",
        };
        write!(f, "the topic {:?} {explanation}", self.text)
    }
}

impl std::error::Error for TopicError {}

const DOT: u8 = 1;
const FORBIDDEN: u8 = 2;
const CLASSES: [u8; 256] = {
    let mut classes = [0; 256];
    let mut byte = 0;
    while byte < 256 {
        classes[byte] = match byte as u8 {
            b'.' => DOT,
            b'*' | b'>' | 0..=b' ' | 0x7f => FORBIDDEN,
            _ => 0,
        };
        byte += 1;
    }
    classes
};

/// Checks a topic to publish on. This runs for every event, so the loop has no branches.
#[inline]
pub(crate) fn is_valid_topic(topic: &str) -> bool {
    let (mut previous, mut faults) = (DOT, 0);
    for &byte in topic.as_bytes() {
        let class = CLASSES[usize::from(byte)];
        faults |= class & (previous | FORBIDDEN);
        previous = class;
    }
    faults | previous == 0 && topic.len() <= MAX_TOPIC_BYTES
}

/// Says what is wrong with a topic that is not valid.
#[cold]
pub(crate) fn explain_topic(topic: &str) -> TopicError {
    match pattern_problem(topic) {
        None | Some(Problem::MixedWildcard | Problem::RestNotLast) => {
            error(topic, Problem::Wildcard)
        }
        Some(problem) => error(topic, problem),
    }
}

/// Checks a pattern to subscribe to.
pub(crate) fn check_pattern(pattern: &str) -> Result<(), TopicError> {
    pattern_problem(pattern).map_or(Ok(()), |problem| Err(error(pattern, problem)))
}

fn pattern_problem(pattern: &str) -> Option<Problem> {
    if pattern.is_empty() {
        return Some(Problem::Empty);
    }
    if pattern.len() > MAX_TOPIC_BYTES {
        return Some(Problem::TooLong);
    }
    let mut tokens = pattern.split('.').peekable();
    while let Some(token) = tokens.next() {
        match token {
            "" => return Some(Problem::EmptyToken),
            ">" if tokens.peek().is_some() => return Some(Problem::RestNotLast),
            "*" | ">" => {}
            _ if token.contains(['*', '>']) => return Some(Problem::MixedWildcard),
            _ if token.bytes().any(|byte| CLASSES[usize::from(byte)] == FORBIDDEN) => {
                return Some(Problem::Blank);
            }
            _ => {}
        }
    }
    None
}

fn error(text: &str, problem: Problem) -> TopicError {
    TopicError { text: text.chars().take(80).collect(), problem }
}
