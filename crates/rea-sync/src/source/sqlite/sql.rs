//! Writing names and strings into SQL, and just enough reading of it to find its top-level parts.

pub(super) fn name(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

pub(super) fn string(text: &str) -> String {
    format!("'{}'", text.replace('\'', "''"))
}

pub(super) fn column(table: &str, column: &str) -> String {
    format!("{}.{}", name(table), name(column))
}

pub(super) fn columns(table: &str, columns: &[String]) -> Vec<String> {
    columns.iter().map(|own| column(table, own)).collect()
}

/// A piece of the user's SQL as one operand. The line break ends a comment that it may end in.
pub(super) fn operand(sql: &str) -> String {
    format!("({sql}\n)")
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum Kind<'a> {
    /// A keyword, a number, or a name without quotes.
    Word,
    QuotedName(String),
    String(String),
    Parentheses(Vec<Token<'a>>),
    Symbol,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Token<'a> {
    pub kind: Kind<'a>,
    pub text: &'a str,
    start: usize,
}

impl Token<'_> {
    /// Whether it is this keyword or symbol.
    pub fn is(&self, text: &str) -> bool {
        self.text.eq_ignore_ascii_case(text)
    }

    pub fn as_name(&self) -> Option<&str> {
        match &self.kind {
            Kind::Word => Some(self.text),
            Kind::QuotedName(name) => Some(name),
            _ => None,
        }
    }
}

/// SQLite itself stops at 1,000.
const MAX_NESTING: usize = 1_000;

/// Splits SQL into tokens, without its comments. `None` if a quote or a parenthesis is unmatched.
pub(super) fn tokens(sql: &str) -> Option<Vec<Token<'_>>> {
    let is_in_word =
        |letter: char| letter.is_alphanumeric() || "_$".contains(letter) || !letter.is_ascii();
    let mut open: Vec<(usize, Vec<Token<'_>>)> = Vec::new();
    let (mut tokens, mut at) = (Vec::new(), 0);
    while let Some(first) = sql[at..].chars().next() {
        let (rest, mut start) = (&sql[at..], at);
        let (length, kind) = match first {
            '-' if rest.starts_with("--") => (rest.find('\n').unwrap_or(rest.len()), None),
            '/' if rest.starts_with("/*") => (rest[2..].find("*/")? + 4, None),
            '\'' => quoted(rest, first).map(|(length, text)| (length, Some(Kind::String(text))))?,
            '"' | '`' => {
                quoted(rest, first).map(|(length, text)| (length, Some(Kind::QuotedName(text))))?
            }
            '[' => {
                rest.find(']').map(|end| (end + 1, Some(Kind::QuotedName(rest[1..end].into()))))?
            }
            '(' if open.len() == MAX_NESTING => return None,
            '(' => {
                open.push((at, std::mem::take(&mut tokens)));
                (1, None)
            }
            ')' => {
                let outer;
                (start, outer) = open.pop()?;
                (1, Some(Kind::Parentheses(std::mem::replace(&mut tokens, outer))))
            }
            _ if is_in_word(first) => {
                (rest.find(|letter| !is_in_word(letter)).unwrap_or(rest.len()), Some(Kind::Word))
            }
            _ => (1, (!first.is_whitespace()).then_some(Kind::Symbol)),
        };
        at += length;
        tokens.extend(kind.map(|kind| Token { kind, text: &sql[start..at], start }));
    }
    open.is_empty().then_some(tokens)
}

/// The length and the content of the quoted text at the start of `sql`.
fn quoted(sql: &str, quote: char) -> Option<(usize, String)> {
    let mut end = 0;
    while sql[end..].starts_with(quote) {
        end += sql[end + 1..].find(quote)? + 2;
    }
    Some((end, sql[1..end - 1].replace(&format!("{quote}{quote}"), &quote.to_string())))
}

/// These tokens, and all that their parentheses hold.
pub(super) fn flatten<'a>(tokens: &'a [Token<'a>]) -> Vec<&'a Token<'a>> {
    let mut all: Vec<_> = tokens.iter().collect();
    let mut next = 0;
    while let Some(token) = all.get(next) {
        if let Kind::Parentheses(inner) = &token.kind {
            all.extend(inner);
        }
        next += 1;
    }
    all
}

/// The part of `sql` from the first of these tokens of it to the last.
pub(super) fn text_of<'a>(sql: &'a str, tokens: &[Token<'_>]) -> &'a str {
    match (tokens.first(), tokens.last()) {
        (Some(first), Some(last)) => &sql[first.start..last.start + last.text.len()],
        _ => "",
    }
}

/// The terms of an `ORDER BY` or of an index, without their directions.
pub(super) fn sort_terms<'a>(tokens: &'a [Token<'a>]) -> impl Iterator<Item = &'a [Token<'a>]> {
    tokens.split(|token| token.is(",")).map(|mut term| {
        if let [rest @ .., nulls, _] = term
            && nulls.is("nulls")
        {
            term = rest;
        }
        match term {
            [rest @ .., direction] if direction.is("asc") || direction.is("desc") => rest,
            _ => term,
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn commas_in_quotes_comments_and_parentheses_do_not_split_terms() {
        let sql = "f(a, ')') DESC, /* x, y */ \"b,\"\"c\" ASC NULLS LAST, [d,] || 'é''s' -- z, (";
        let tokens = tokens(sql).unwrap();
        let terms: Vec<_> = sort_terms(&tokens).map(|term| text_of(sql, term)).collect();
        assert_eq!(terms, ["f(a, ')')", "\"b,\"\"c\"", "[d,] || 'é''s'"]);
        assert_eq!(tokens[4].as_name(), Some("b,\"c"));
        assert_eq!(tokens.last().unwrap().kind, Kind::String("é's".into()));
    }

    #[test]
    fn unmatched_quotes_and_parentheses_are_noticed() {
        for sql in ["a) OR (b", "(a", "'a''", "[a", "a /* b", "/*/", &"(".repeat(100_000)] {
            assert_eq!(tokens(sql), None);
        }
    }
}
