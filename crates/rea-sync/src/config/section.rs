//! One TOML table, read setting by setting, so that every complaint has a line and a fix.

use std::num::NonZeroU32;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::{ConfigError, Place, Text};
use crate::error::suggest;

type Result<T> = std::result::Result<T, ConfigError>;

const LONGEST_DURATION: Duration = Duration::from_secs(366 * 86_400);

pub(super) struct File {
    path: Arc<Path>,
    line_ends: Vec<usize>,
}

impl File {
    pub(super) fn new(text: &str, path: &Path) -> Self {
        Self { path: path.into(), line_ends: text.match_indices('\n').map(|(at, _)| at).collect() }
    }

    pub(super) fn place(&self, offset: Option<usize>) -> Place {
        let line = offset.map(|offset| self.line_ends.partition_point(|end| *end < offset) + 1);
        Place { file: self.path.clone(), line }
    }

    fn text<T>(&self, text: &str, at: &Spanned<T>) -> Text {
        Text { text: text.into(), place: self.place(Some(at.span().start)) }
    }
}

pub(super) struct Section<'a> {
    file: &'a File,
    table: &'a DeTable<'a>,
    /// The last part of its header, such as `albums`.
    pub(super) name: Text,
    /// Its whole header, such as `index.albums`; empty for the top of the file.
    header: String,
}

impl<'a> Section<'a> {
    pub(super) fn top(file: &'a File, table: &'a DeTable<'a>) -> Self {
        Self {
            file,
            table,
            name: Text { text: String::new(), place: file.place(None) },
            header: String::new(),
        }
    }

    pub(super) fn allow_only(&self, known: &[&str]) -> Result<()> {
        let Some((unknown, _)) =
            self.entries().find(|(key, _)| !known.contains(&key.text.as_str()))
        else {
            return Ok(());
        };
        let within =
            if self.header.is_empty() { String::new() } else { format!(" in [{}]", self.header) };
        let fix = suggest(&unknown.text, known.iter().copied());
        Err(unknown.error(format!("unknown setting `{}`{within}; {fix}", unknown.text)))
    }

    /// In the order of the file.
    fn entries(&self) -> impl Iterator<Item = (Text, &'a Spanned<DeValue<'a>>)> {
        let mut entries: Vec<_> = self.table.iter().collect();
        entries.sort_by_key(|(key, _)| key.span().start);
        entries.into_iter().map(|(key, value)| (self.file.text(key.get_ref(), key), value))
    }

    fn expect<T>(
        &self,
        key: &str,
        value: &Spanned<DeValue<'_>>,
        found: Option<T>,
        form: &str,
    ) -> Result<T> {
        found.ok_or_else(|| self.file.text("", value).error(format!("`{key}` must be {form}")))
    }

    fn as_text(&self, key: &str, value: &Spanned<DeValue<'_>>, form: &str) -> Result<Text> {
        let text = value.get_ref().as_str().map(|text| self.file.text(text, value));
        self.expect(key, value, text, form)
    }

    fn as_section(&self, name: Text, value: &'a Spanned<DeValue<'a>>) -> Result<Self> {
        let header =
            [self.header.as_str(), &name.text].join(".").trim_start_matches('.').to_owned();
        let form =
            format!("a table, as under a header that begins `[{header}`, in single brackets");
        let table = self.expect(&name.text, value, value.get_ref().as_table(), &form)?;
        Ok(Self { file: self.file, table, name, header })
    }

    pub(super) fn section(&self, key: &str) -> Result<Option<Self>> {
        let entry = self.entries().find(|(name, _)| name.text == key);
        entry.map(|(name, value)| self.as_section(name, value)).transpose()
    }

    /// The tables under `[key.NAME]`.
    pub(super) fn sections(&self, key: &str) -> Result<Vec<Self>> {
        let Some(parent) = self.section(key)? else { return Ok(Vec::new()) };
        let named = |(name, value): (Text, &'a Spanned<DeValue<'a>>)| {
            if value.get_ref().as_str().is_some() {
                return Err(name.error(format!(
                    "[{0}] needs a name of your choice: write [{0}.NAME]",
                    parent.header
                )));
            }
            parent.as_section(name, value)
        };
        parent.entries().map(named).collect()
    }

    /// The tables under each `[[key]]`.
    pub(super) fn repeated(&self, key: &str) -> Result<Vec<Self>> {
        let Some(value) = self.table.get(key) else { return Ok(Vec::new()) };
        let form =
            format!("tables, each under a header [[{}.{key}]], in double brackets", self.header);
        let items = self.expect(key, value, value.get_ref().as_array(), &form)?;
        items.iter().map(|item| self.as_section(self.file.text(key, item), item)).collect()
    }

    pub(super) fn number(&self, key: &str, most: u32) -> Result<Option<NonZeroU32>> {
        let Some(value) = self.table.get(key) else { return Ok(None) };
        let number = value
            .get_ref()
            .as_integer()
            .and_then(|it| u32::from_str_radix(it.as_str(), it.radix()).ok());
        let number = number.filter(|number| *number <= most).and_then(NonZeroU32::new);
        self.expect(key, value, number, &format!("a whole number from 1 to {most}")).map(Some)
    }

    pub(super) fn duration(&self, key: &str, shortest: Duration) -> Result<Option<Duration>> {
        let Some(value) = self.table.get(key) else { return Ok(None) };
        // `M` would be months, which nobody who writes 30M means.
        let text = value.get_ref().as_str().unwrap_or_default().to_lowercase();
        let duration = humantime::parse_duration(text.trim()).ok();
        let form = format!(
            "a time with its unit, such as \"90s\", \"30m\", \"24h\" or \"7d\", from {} to a year",
            humantime::format_duration(shortest)
        );
        self.expect(
            key,
            value,
            duration.filter(|it| (shortest..=LONGEST_DURATION).contains(it)),
            &form,
        )
        .map(Some)
    }

    pub(super) fn text(&self, key: &str) -> Result<Option<Text>> {
        self.table.get(key).map(|value| self.as_text(key, value, "text in quotes")).transpose()
    }

    pub(super) fn required_text(&self, key: &str, example: &str) -> Result<Text> {
        let missing = || {
            self.name.error(format!("[{}] needs a line such as {key} = {example:?}", self.header))
        };
        self.text(key)?.ok_or_else(missing)
    }

    pub(super) fn flag(&self, key: &str) -> Result<bool> {
        let Some(value) = self.table.get(key) else { return Ok(false) };
        self.expect(key, value, value.get_ref().as_bool(), "true or false")
    }

    pub(super) fn list(&self, key: &str) -> Result<Option<Vec<Text>>> {
        let Some(value) = self.table.get(key) else { return Ok(None) };
        let form = r#"a list of names, such as ["id", "title"]"#;
        let items = self.expect(key, value, value.get_ref().as_array(), form)?;
        items.iter().map(|item| self.as_text(key, item, form)).collect::<Result<_>>().map(Some)
    }

    /// A table of texts, which looks like `example`.
    pub(super) fn pairs(&self, key: &str, example: &str) -> Result<Option<Vec<(Text, Text)>>> {
        let Some(value) = self.table.get(key) else { return Ok(None) };
        let form = format!("of the form {example}");
        self.expect(key, value, value.get_ref().as_table(), &form)?;
        let pairs = |section: Self| {
            section
                .entries()
                .map(|(name, value)| Ok((name, self.as_text(key, value, &form)?)))
                .collect()
        };
        self.section(key)?.map(pairs).transpose()
    }

    pub(super) fn line(&self) -> Option<usize> {
        self.name.place.line
    }
}
