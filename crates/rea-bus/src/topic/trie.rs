//! Patterns as a tree of tokens. Each pattern that is present holds one number.

use foldhash::HashMap;
use smol_str::SmolStr;

#[derive(Default)]
pub(super) struct Node {
    literals: HashMap<SmolStr, Box<Node>>,
    any_token: Option<Box<Node>>,
    /// The pattern that ends at this node.
    here: Option<u32>,
    /// The pattern that goes on from this node with `>`.
    rest: Option<u32>,
}

impl Node {
    /// The place of `pattern`'s number, made if need be.
    pub(super) fn slot(&mut self, pattern: &str) -> &mut Option<u32> {
        let mut node = self;
        for token in pattern.split('.') {
            node = match token {
                ">" => return &mut node.rest,
                "*" => node.any_token.get_or_insert_default(),
                _ => node.literals.entry(token.into()).or_default(),
            };
        }
        &mut node.here
    }

    /// Removes a pattern, and the nodes that only it needed. `None` is the pattern's end.
    pub(super) fn remove(&mut self, pattern: Option<&str>) {
        let Some(pattern) = pattern else {
            self.here = None;
            return;
        };
        let (token, tail) = split_first(pattern);
        let prune = |child: &mut Node| {
            child.remove(tail);
            child.is_empty()
        };
        match token {
            ">" => self.rest = None,
            "*" => drop(self.any_token.take_if(|child| prune(child))),
            _ => {
                if self.literals.get_mut(token).is_some_and(|child| prune(child)) {
                    self.literals.remove(token);
                }
            }
        }
    }

    /// Adds the number of every pattern that matches. `None` is the topic's end.
    pub(super) fn collect(&self, topic: Option<&str>, found: &mut Vec<u32>) {
        let Some(topic) = topic else {
            found.extend(self.here);
            return;
        };
        found.extend(self.rest);
        let (token, tail) = split_first(topic);
        if let Some(child) = self.literals.get(token) {
            child.collect(tail, found);
        }
        if let Some(child) = &self.any_token {
            child.collect(tail, found);
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.here.is_none()
            && self.rest.is_none()
            && self.any_token.is_none()
            && self.literals.is_empty()
    }
}

/// Tokens are a few bytes long, where a plain loop beats `split_once`.
fn split_first(text: &str) -> (&str, Option<&str>) {
    match text.bytes().position(|byte| byte == b'.') {
        Some(dot) => (&text[..dot], Some(&text[dot + 1..])),
        None => (text, None),
    }
}
