//! Reads a query. Whatever is not clearly syntax is text, because people paste titles and addresses
//! into search boxes; tantivy's grammar takes their apostrophes, slashes and colons for syntax.

use std::ops::Bound;

const MAX_QUERY_BYTES: usize = 16_384;
/// Bounds the recursion here, and in everything that walks the result.
const MAX_NESTING: usize = 32;

const QUOTES: [char; 4] = ['"', '“', '”', '„'];
/// What Chinese and Japanese keyboards type for a colon.
const WIDE_COLON: char = '：';

#[derive(Debug)]
pub enum Node {
    /// `*`: every document; inside a field, every document with a value there.
    Anything,
    Text(Text),
    Range(Bound<String>, Bound<String>),
    /// `name:inner`. `as_text` is the whole of it, if it could be text after all, like `Re:Zero`.
    Field {
        name: String,
        inner: Box<Node>,
        as_text: Option<Text>,
    },
    Not(Box<Node>),
    All(Vec<Node>),
    Any(Vec<Node>),
}

#[derive(Debug)]
pub struct Text {
    pub text: String,
    pub is_quoted: bool,
    pub is_prefix: bool,
}

impl Text {
    fn bare(word: &str) -> Self {
        Self {
            text: word.trim_end_matches('*').to_owned(),
            is_quoted: false,
            is_prefix: word.ends_with('*'),
        }
    }
}

/// The query's tree, or a message for the one who typed it.
pub fn parse(query: &str, is_field: &dyn Fn(&str) -> bool) -> Result<Node, String> {
    if query.len() > MAX_QUERY_BYTES {
        return Err(format!(
            "the query has {} bytes and the limit is {MAX_QUERY_BYTES}; shorten it",
            query.len()
        ));
    }
    if query.trim().is_empty() {
        return Ok(Node::Anything);
    }
    let node = Parser { rest: query, depth: 0, is_field }.alternatives(false)?;
    // Operators with nothing to work on are words: `OR` is also a state.
    Ok(node.unwrap_or_else(|| Node::Text(Text::bare(query))))
}

/// Whether the `name` of an unknown `name:value` was likely meant as a field, unlike in `10:30`.
pub fn is_like_a_name(name: &str) -> bool {
    name.starts_with(|c: char| c.is_alphabetic() || c == '_')
        && name.chars().all(|c| c.is_alphanumeric() || "_.- ".contains(c))
}

struct Parser<'a> {
    rest: &'a str,
    depth: usize,
    is_field: &'a dyn Fn(&str) -> bool,
}

impl<'a> Parser<'a> {
    /// Reads up to the parenthesis that closes this level, or to the end.
    fn alternatives(&mut self, in_field: bool) -> Result<Option<Node>, String> {
        let mut alternatives = Vec::new();
        let mut required = Vec::new();
        let mut negated = false;
        loop {
            self.rest = self.rest.trim_start();
            if self.rest.is_empty() {
                break;
            } else if self.eat(")") {
                if self.depth > 0 {
                    break;
                }
            } else if self.eat_operator("OR") {
                alternatives.extend(joined(std::mem::take(&mut required), Node::All));
                negated = false;
            } else if self.eat_operator("NOT") || self.eat_sign('-') {
                negated = !negated;
            } else if !self.eat_operator("AND") && !self.eat_sign('+') {
                let clause = self.clause(in_field)?;
                required.extend(
                    clause.map(|node| if negated { Node::Not(Box::new(node)) } else { node }),
                );
                negated = false;
            }
        }
        alternatives.extend(joined(required, Node::All));
        Ok(joined(alternatives, Node::Any))
    }

    fn clause(&mut self, in_field: bool) -> Result<Option<Node>, String> {
        let start = self.rest;
        let Some(name) = (!in_field).then(|| self.field_name()).flatten() else {
            return self.value(in_field);
        };
        let Some(inner) = self.value(true)? else { return Ok(Some(Node::Text(Text::bare(name)))) };
        let whole = &start[..start.len() - self.rest.len()];
        let as_text = matches!(inner, Node::Text(_)).then(|| Text::bare(whole));
        Ok(Some(Node::Field { name: name.to_owned(), inner: Box::new(inner), as_text }))
    }

    /// Takes `name:` or `"a name":` if a value follows at once, unlike in `Live: 1975`, `http://` and `std::fs`.
    fn field_name(&mut self) -> Option<&'a str> {
        let before = |colon: char| match quoted(self.rest) {
            Some((name, after)) => Some((name, after.strip_prefix(colon)?)),
            None => {
                let (name, _) =
                    self.word().split_once(colon).filter(|(name, _)| !name.is_empty())?;
                Some((name, &self.rest[name.len() + colon.len_utf8()..]))
            }
        };
        // Prose has no space after a wide colon, so only a known name tells a field from a sentence.
        let (name, value) =
            before(WIDE_COLON).filter(|(name, _)| (self.is_field)(name)).or_else(|| before(':'))?;
        let is_value = value.starts_with(|c: char| !c.is_whitespace() && c != ':' && c != ')');
        (is_value && !value.starts_with("//")).then(|| {
            self.rest = value;
            name
        })
    }

    fn value(&mut self, in_field: bool) -> Result<Option<Node>, String> {
        if self.eat("(") {
            if self.depth == MAX_NESTING {
                return Err(format!(
                    "the query nests parentheses more than {MAX_NESTING} deep; flatten it"
                ));
            }
            self.depth += 1;
            let group = self.alternatives(in_field)?;
            self.depth -= 1;
            return Ok(group);
        }
        if let Some((text, after)) = quoted(self.rest) {
            self.rest = after;
            return Ok(Some(Node::Text(Text {
                text: text.to_owned(),
                is_quoted: true,
                is_prefix: self.eat("*"),
            })));
        }
        if in_field {
            if let Some(comparison) = self.comparison() {
                return Ok(Some(comparison));
            }
            if let Some(range) = self.range()? {
                return Ok(Some(range));
            }
        }
        let word = self.take_word();
        Ok(Some(if word == "*" { Node::Anything } else { Node::Text(Text::bare(word)) }))
    }

    fn comparison(&mut self) -> Option<Node> {
        let operator = [">=", "<=", ">", "<"].into_iter().find(|operator| self.eat(operator))?;
        self.rest = self.rest.trim_start();
        let text = match quoted(self.rest) {
            Some((text, after)) => {
                self.rest = after;
                text
            }
            None => self.take_word(),
        };
        let limit = bound(text, operator.ends_with('='));
        let open = Bound::Unbounded;
        Some(if operator.starts_with('>') {
            Node::Range(limit, open)
        } else {
            Node::Range(open, limit)
        })
    }

    /// Takes `[a TO b]`. Brackets with no `TO`, as in `title:[Live]`, are text.
    fn range(&mut self) -> Result<Option<Node>, String> {
        let Some(body) = self.rest.strip_prefix(['[', '{']) else { return Ok(None) };
        let end = body.find([']', '}']);
        let inside = &body[..end.unwrap_or(body.len())];
        let Some((low, high)) = inside.split_once(" TO ").or_else(|| inside.split_once(" to "))
        else {
            return Ok(None);
        };
        let end = end.ok_or_else(|| {
            format!("the range `{}` is not closed; end it with ] or }}", self.rest)
        })?;
        let range = Node::Range(
            bound(low, self.rest.starts_with('[')),
            bound(high, body[end..].starts_with(']')),
        );
        self.rest = &body[end + 1..];
        Ok(Some(range))
    }

    fn word(&self) -> &'a str {
        self.rest
            .split(|c: char| c.is_whitespace() || c == '(' || c == ')')
            .next()
            .unwrap_or_default()
    }

    fn take_word(&mut self) -> &'a str {
        let word = self.word();
        self.eat(word);
        word
    }

    fn eat(&mut self, text: &str) -> bool {
        self.rest.strip_prefix(text).map(|rest| self.rest = rest).is_some()
    }

    fn eat_operator(&mut self, operator: &str) -> bool {
        self.word() == operator && self.eat(operator)
    }

    /// A sign counts only directly before a clause, unlike in `Rock - Live` and `--force`.
    fn eat_sign(&mut self, sign: char) -> bool {
        let starts_clause =
            |c: char| c.is_alphanumeric() || "(_*".contains(c) || QUOTES.contains(&c);
        let rest = self.rest.strip_prefix(sign).filter(|rest| rest.starts_with(starts_clause));
        rest.map(|rest| self.rest = rest).is_some()
    }
}

/// What is between a pair of quotes at the start of `text`, and what follows it.
fn quoted(text: &str) -> Option<(&str, &str)> {
    text.strip_prefix(QUOTES)?.split_once(QUOTES)
}

fn bound(text: &str, is_included: bool) -> Bound<String> {
    match text.trim().trim_matches(QUOTES) {
        "*" => Bound::Unbounded,
        text if is_included => Bound::Included(text.to_owned()),
        text => Bound::Excluded(text.to_owned()),
    }
}

fn joined(mut nodes: Vec<Node>, join: fn(Vec<Node>) -> Node) -> Option<Node> {
    if nodes.len() > 1 { Some(join(nodes)) } else { nodes.pop() }
}
