//! Patterns as a tree of tokens. Each pattern that is present holds one number.

use foldhash::HashMap;
use smol_str::SmolStr;

/// Among many patterns a lookup costs its cache misses, so a node is small, lies inside its
/// parent's table, and has its `*` child one step away.
#[derive(Default)]
pub(super) struct Node {
    literals: Option<Box<HashMap<SmolStr, Node>>>,
    any_token: Option<Box<Node>>,
    /// The pattern that ends at this node.
    here: Option<u32>,
    /// The pattern that goes on from this node with a last `*`.
    one_more: Option<u32>,
    /// The pattern that goes on from this node with `>`.
    rest: Option<u32>,
}

impl Node {
    /// The place of `pattern`'s number, made if need be. `None` is the pattern's end.
    pub(super) fn slot(&mut self, pattern: Option<&str>) -> &mut Option<u32> {
        match pattern.map(split_first) {
            None => &mut self.here,
            Some((">", _)) => &mut self.rest,
            Some(("*", None)) => &mut self.one_more,
            Some(("*", tail)) => self.any_token.get_or_insert_default().slot(tail),
            Some((token, tail)) => {
                self.literals.get_or_insert_default().entry(token.into()).or_default().slot(tail)
            }
        }
    }

    /// Takes out a pattern's number, and the nodes that only it needed.
    pub(super) fn remove(&mut self, pattern: Option<&str>) -> Option<u32> {
        match pattern.map(split_first) {
            None | Some((">", _) | ("*", None)) => self.slot(pattern).take(),
            Some(("*", tail)) => {
                let number = self.any_token.as_mut()?.remove(tail);
                self.any_token.take_if(|child| child.is_empty());
                number
            }
            Some((token, tail)) => {
                let literals = self.literals.as_mut()?;
                let number = literals.get_mut(token)?.remove(tail);
                if literals[token].is_empty() {
                    literals.remove(token);
                }
                self.literals.take_if(|literals| literals.is_empty());
                number
            }
        }
    }

    /// Adds the number of every pattern that matches. `None` is the topic's end.
    pub(super) fn collect(&self, topic: Option<&str>, found: &mut Vec<u32>) {
        let Some((token, tail)) = topic.map(split_first) else {
            found.extend(self.here);
            return;
        };
        found.extend(self.rest);
        found.extend(self.one_more.filter(|_| tail.is_none()));
        if let Some(child) = self.literals.as_ref().and_then(|literals| literals.get(token)) {
            child.collect(tail, found);
        }
        if let Some(child) = &self.any_token {
            child.collect(tail, found);
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        [self.here, self.one_more, self.rest] == [None; 3]
            && self.any_token.is_none()
            && self.literals.is_none()
    }
}

/// Tokens are a few bytes long, where a plain loop beats `split_once`.
fn split_first(text: &str) -> (&str, Option<&str>) {
    match text.bytes().position(|byte| byte == b'.') {
        Some(dot) => (&text[..dot], Some(&text[dot + 1..])),
        None => (text, None),
    }
}
