//! Cutting JSON Lines or a JSON array into records, whole or a piece at a time.

use std::io::BufRead;

use serde_json::Deserializer;
use serde_json::error::Category;

use super::record::{Action, Record, Sent};
use crate::error::{Error, Result};

/// Well above the limit for a document, whose refusal says more.
const MAX_RECORD_BYTES: usize = 64 << 20;
const MAX_CAUSE_CHARS: usize = 300;

/// What may come next.
#[derive(Clone, Copy)]
enum Expecting {
    Start,
    Line,
    FirstItem,
    Item,
    Comma,
    End,
}

struct Cutter {
    action: Action,
    expecting: Expecting,
    /// That on which the next piece begins.
    line: usize,
}

impl<'a> Record<'a> {
    /// Reads JSON Lines or a JSON array. `action` is for the records that name none. The error names
    /// the first bad record's line, and the cause.
    pub fn parse_all(body: &'a [u8], action: Action) -> Result<Vec<Self>> {
        let mut records = Vec::new();
        Cutter::new(action).cut(body, true, |record, _| records.push(record))?;
        Ok(records)
    }
}

/// As [`Record::parse_all`], for input of any size. `each` gets the texts of the records, as they come.
pub fn read_records(
    mut input: impl BufRead,
    action: Action,
    mut each: impl FnMut(&[&str]) -> Result<()>,
) -> Result<()> {
    let (mut cutter, mut pending) = (Cutter::new(action), Vec::new());
    loop {
        let unreadable = |error| Error::Invalid(format!("the records cannot be read: {error}"));
        let more = input.fill_buf().map_err(unreadable)?;
        let count = more.len();
        pending.extend_from_slice(more);
        input.consume(count);
        let mut texts = Vec::new();
        let used = cutter.cut(&pending, count == 0, |_, text| texts.push(text))?;
        each(&texts)?;
        if count == 0 {
            return Ok(());
        }
        pending.drain(..used);
        if pending.len() > MAX_RECORD_BYTES {
            let problem = format!("the record has over {} MiB", MAX_RECORD_BYTES >> 20);
            return Err(cutter.at(b"", &problem));
        }
    }
}

impl Cutter {
    fn new(action: Action) -> Self {
        Self { action, expecting: Expecting::Start, line: 1 }
    }

    /// Returns how many bytes it has used. The rest is the beginning of a record, and must come again.
    fn cut<'a>(
        &mut self,
        piece: &'a [u8],
        is_last: bool,
        mut each: impl FnMut(Record<'a>, &'a str),
    ) -> Result<usize> {
        use Expecting::*;
        let text = match str::from_utf8(piece) {
            Ok(text) => text,
            Err(error) if is_last || error.error_len().is_some() => {
                return Err(self.at(&piece[..error.valid_up_to()], "this is not UTF-8"));
            }
            Err(error) => {
                str::from_utf8(&piece[..error.valid_up_to()]).expect("it is valid so far")
            }
        };
        let mut rest = text;
        loop {
            // Files that were joined have a byte order mark each.
            rest = rest.trim_start_matches([' ', '\t', '\r', '\n', '\u{feff}']);
            let before = &piece[..text.len() - rest.len()];
            let (length, next) = match (self.expecting, rest.as_bytes().first()) {
                (FirstItem | Item | Comma, None) if is_last => {
                    return Err(self.at(before, "this is not JSON: the array has no end"));
                }
                (_, None) => break,
                (Start, Some(b'[')) => (1, FirstItem),
                (FirstItem | Comma, Some(b']')) => (1, End),
                (Comma, Some(b',')) => (1, Item),
                (Comma, _) => return Err(self.at(before, "this is not JSON: expected `,` or `]`")),
                (End, _) => return Err(self.at(before, "this is not JSON: more follows the array")),
                (expecting, Some(b'{')) => {
                    let Some((record, length)) = self.first_record(before, rest, is_last)? else {
                        break;
                    };
                    each(record, &rest[..length]);
                    (length, if matches!(expecting, Start | Line) { Line } else { Comma })
                }
                _ => {
                    return Err(
                        self.at(before, r#"a record must be like {"id": "1", "data": {…}}"#)
                    );
                }
            };
            (rest, self.expecting) = (&rest[length..], next);
        }
        let used = text.len() - rest.len();
        self.line = self.line_after(&piece[..used]);
        Ok(used)
    }

    /// With its length; `None` if its end is still to come.
    fn first_record<'a>(
        &self,
        before: &[u8],
        text: &'a str,
        is_last: bool,
    ) -> Result<Option<(Record<'a>, usize)>> {
        let mut parser = Deserializer::from_str(text).into_iter::<Sent<'_>>();
        let error = match parser.next().expect("it begins with a brace") {
            Ok(sent) => {
                let record = Record::new(sent, self.action).map_err(|it| self.at(before, &it))?;
                return Ok(Some((record, parser.byte_offset())));
            }
            Err(error) => error,
        };
        let said = error.to_string();
        let cause = said.rsplit_once(" at line ").map_or(&*said, |(cause, _)| cause);
        let cause = String::from_iter(cause.chars().take(MAX_CAUSE_CHARS));
        // A number that is cut short counts as a wrong one.
        let last_line = text.rsplit('\n').next().unwrap_or_default();
        let is_at_end =
            || error.line() == text.split('\n').count() && error.column() >= last_line.len();
        match error.classify() {
            _ if !is_last && is_at_end() => Ok(None),
            Category::Data => Err(self.at(before, &cause)),
            Category::Eof => Err(self.at(before, "this is not JSON: the record has no end")),
            _ => {
                let line = self.line_after(before) + error.line() - 1;
                Err(Error::Invalid(format!("line {line}: this is not JSON: {cause}")))
            }
        }
    }

    fn line_after(&self, before: &[u8]) -> usize {
        self.line + memchr::memchr_iter(b'\n', before).count()
    }

    fn at(&self, before: &[u8], problem: &str) -> Error {
        Error::Invalid(format!("line {}: {problem}", self.line_after(before)))
    }
}

#[cfg(test)]
mod tests {
    use std::io::BufReader;

    use super::*;

    #[test]
    fn where_the_input_is_cut_changes_nothing() {
        let record = r#"{"id": -12, "data": {"é": ["}\u00e9", -1.5e+3, null]}, "action": "dump"}"#;
        for (input, expected) in [
            (format!("\u{feff}\r\n{record}\r\n\r\n{record}"), Ok(2)),
            (format!("[\n{record} ,{record}\n]\n"), Ok(2)),
            (" [ ] ".into(), Ok(0)),
            (String::new(), Ok(0)),
            (format!("[{record},\n]"), Err("line 2: a record must be like")),
            (format!("[{record}\n{record}]"), Err("line 2: this is not JSON: expected `,`")),
            (format!("[{record}]\n{record}"), Err("line 2: this is not JSON: more follows")),
            (format!("[{record},\n{record}"), Err("line 2: this is not JSON: the array has no")),
            (format!("{record}\n{{\"id\":\n1"), Err("line 2: this is not JSON: the record has no")),
            (format!("{record}\n{{\"id\":\n1,,}}"), Err("line 3: this is not JSON: key must be")),
            (format!("{record}\n{{\n\"di\": 1}}"), Err("line 2: unknown field `di`")),
        ] {
            let whole = Record::parse_all(input.as_bytes(), Action::Update).map(|all| all.len());
            let in_pieces = (1..input.len()).map(|size| {
                let (pieces, mut count) = (BufReader::with_capacity(size, input.as_bytes()), 0);
                let read = read_records(pieces, Action::Update, |texts| {
                    count += texts.iter().filter(|text| **text == record).count();
                    Ok(())
                });
                read.map(|()| count)
            });
            for found in in_pieces.chain([whole]) {
                match (found, expected) {
                    (Err(error), Err(start)) if error.to_string().starts_with(start) => {}
                    (found, _) => assert_eq!(
                        found.map_err(|it| it.to_string()),
                        expected.map_err(String::from)
                    ),
                }
            }
        }
    }
}
