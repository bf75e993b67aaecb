//! Just enough reading of SQL to find its top-level parts.

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Dialect {
    Sqlite,
    Postgres,
    /// With neither `ANSI_QUOTES` nor `NO_BACKSLASH_ESCAPES`.
    Mysql,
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

/// A query whose parameters are written `:name`.
pub(crate) struct Parameterized {
    /// The SQL before, between and after them.
    pub pieces: Vec<String>,
    pub names: Vec<String>,
}

/// SQLite stops there too.
const MAX_NESTING: usize = 1_000;

impl Dialect {
    pub fn name(self, name: &str) -> String {
        let quote = if self == Self::Mysql { "`" } else { "\"" };
        format!("{quote}{}{quote}", name.replace(quote, &quote.repeat(2)))
    }

    pub fn parameterized(self, sql: &str) -> Result<Parameterized, String> {
        let sql = sql.trim_end_matches(|letter: char| letter == ';' || letter.is_whitespace());
        let tokens = self.tokens(sql).ok_or("a quote or a parenthesis is unmatched")?;
        let mut all = flatten(&tokens);
        if all.iter().any(|token| token.is(";")) {
            return Err("write one SELECT".into());
        }
        all.sort_by_key(|token| token.start);
        let (mut pieces, mut names, mut rest) = (Vec::new(), Vec::new(), 0);
        for pair in all.windows(2) {
            let (colon, next) = (pair[0], pair[1]);
            let is_parameter = colon.is(":")
                && next.start == colon.start + 1
                && !sql[..colon.start].ends_with(':');
            if let Some(name) = next.as_name().filter(|_| is_parameter) {
                pieces.push(sql[rest..colon.start].into());
                names.push(name.into());
                rest = next.start + next.text.len();
            }
        }
        if names.is_empty() {
            return Err(
                "it does not use the changed row; name its columns as in `WHERE estate_id = :id`"
                    .into(),
            );
        }
        pieces.push(sql[rest..].into());
        Ok(Parameterized { pieces, names })
    }

    /// Splits SQL into tokens, without its comments. `None` if a quote or a parenthesis is unmatched.
    pub(super) fn tokens(self, sql: &str) -> Option<Vec<Token<'_>>> {
        let mut open: Vec<(usize, Vec<Token<'_>>)> = Vec::new();
        let (mut tokens, mut at) = (Vec::new(), 0);
        while let Some(first) = sql[at..].chars().next() {
            let mut start = at;
            let (length, kind) = match first {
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
                _ => self.token(&sql[at..], first)?,
            };
            at += length;
            tokens.extend(kind.map(|kind| Token { kind, text: &sql[start..at], start }));
        }
        open.is_empty().then_some(tokens)
    }

    /// The length and the kind of what `rest` starts with. Space and comments have no kind.
    fn token(self, rest: &str, first: char) -> Option<(usize, Option<Kind<'static>>)> {
        let is_in_word =
            |letter: char| letter.is_alphanumeric() || "_$".contains(letter) || !letter.is_ascii();
        let word = || &rest[..rest.find(|letter| !is_in_word(letter)).unwrap_or(rest.len())];
        let comment = || (rest.find('\n').unwrap_or(rest.len()), None);
        let string = |(length, text)| (length, Some(Kind::String(text)));
        let name = |(length, text)| (length, Some(Kind::QuotedName(text)));
        Some(match (first, self) {
            ('#', Self::Mysql) => comment(),
            // There, `a--1` is a subtraction.
            ('-', Self::Mysql) if rest.get(2..).is_some_and(|r| r.starts_with(|l| l > ' ')) => {
                (1, Some(Kind::Symbol))
            }
            ('-', _) if rest.starts_with("--") => comment(),
            ('/', _) if rest.starts_with("/*") => (rest[2..].find("*/")? + 4, None),
            ('\'' | '"', Self::Mysql) => string(quoted(rest, first, true)?),
            ('\'', _) => string(quoted(rest, first, false)?),
            ('e' | 'E', Self::Postgres) if rest[1..].starts_with('\'') => {
                string(quoted(&rest[1..], '\'', true).map(|(length, text)| (length + 1, text))?)
            }
            ('$', Self::Postgres) if word()[1..].contains('$') => {
                let (mark, body) = rest.split_at(rest[1..].find('$')? + 2);
                string(body.find(mark).map(|end| (end + 2 * mark.len(), body[..end].into()))?)
            }
            ('"', _) | ('`', Self::Sqlite | Self::Mysql) => name(quoted(rest, first, false)?),
            ('[', Self::Sqlite) => name(rest.find(']').map(|end| (end + 1, rest[1..end].into()))?),
            _ if is_in_word(first) => (word().len(), Some(Kind::Word)),
            _ => (1, (!first.is_whitespace()).then_some(Kind::Symbol)),
        })
    }
}

/// The length and the content of the quoted text at the start of `sql`.
fn quoted(sql: &str, quote: char, has_escapes: bool) -> Option<(usize, String)> {
    let (mut letters, mut text) = (sql.char_indices().skip(1).peekable(), String::new());
    loop {
        match letters.next()? {
            (_, '\\') if has_escapes => text.push(letters.next()?.1),
            (at, letter) if letter == quote && letters.next_if(|(_, l)| *l == quote).is_none() => {
                return Some((at + 1, text));
            }
            (_, letter) => text.push(letter),
        }
    }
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
pub(super) fn sort_terms<'a, 't>(tokens: &'t [Token<'a>]) -> impl Iterator<Item = &'t [Token<'a>]> {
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
        let tokens = Dialect::Sqlite.tokens(sql).unwrap();
        let terms: Vec<_> = sort_terms(&tokens).map(|term| text_of(sql, term)).collect();
        assert_eq!(terms, ["f(a, ')')", "\"b,\"\"c\"", "[d,] || 'é''s'"]);
        assert_eq!(tokens[4].as_name(), Some("b,\"c"));
        assert_eq!(tokens.last().unwrap().kind, Kind::String("é's".into()));
    }

    #[test]
    fn unmatched_quotes_and_parentheses_are_noticed() {
        for sql in ["a) OR (b", "(a", "'a''", "[a", "a /* b", "/*/", &"(".repeat(100_000)] {
            assert_eq!(Dialect::Sqlite.tokens(sql), None);
        }
    }

    #[test]
    fn each_dialect_has_its_own_quotes_and_comments() {
        let texts = |dialect: Dialect, sql| -> Vec<_> {
            dialect.tokens(sql).unwrap().iter().map(|token| token.text).collect()
        };
        let postgres = texts(Dialect::Postgres, r"a[1] E'\')' $x$)$$$x$ '\' #");
        assert_eq!(postgres, ["a", "[", "1", "]", r"E'\')'", "$x$)$$$x$", r"'\'", "#"]);
        let mysql = texts(Dialect::Mysql, "`a``(` \"\\\")\" 1--1 -- (\n# (");
        assert_eq!(mysql, ["`a``(`", "\"\\\")\"", "1", "-", "-", "1"]);
    }
}
