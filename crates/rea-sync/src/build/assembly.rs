//! Putting documents together from one query for each table in them. It does no I/O: a source asks
//! what to look for, runs the query, and hands over the rows.

use std::ops::Range;

use foldhash::fast::RandomState;
use indexmap::IndexSet;

use crate::plan::{JoinId, Node, Plan};
use crate::sink::Write;
use crate::value::{Value, Values, id_of, write_json};

const MAX_DOCUMENT_BYTES: usize = 64 << 20;

/// What one query selects: the rows of `table` that match some tagged values, grouped by tag.
pub(crate) struct Part<'a> {
    pub table: &'a str,
    /// The join that leads here. The root's rows are found by their keys.
    pub join: Option<JoinId>,
    /// `None` for a `through` table, which has no fields, and whose rows may come in any order.
    pub node: Option<&'a Node>,
    /// The key and link columns to select.
    pub values: Vec<String>,
    /// Whether one tag may be on several of the values looked for.
    pub follows_through: bool,
}

/// One row of a part's query. An error says what is wrong with the value.
pub(crate) trait Row {
    fn tag(&self) -> usize;

    /// Some of `Part::values`.
    fn values(&self, range: Range<usize>) -> Result<Values, String>;

    /// Writes one of the node's fields, which its computed ones follow.
    fn write_field(&self, nth: usize, json: &mut Vec<u8>) -> Result<(), String>;
}

/// A plan's parts, each parent before its children.
pub(crate) struct Layout {
    parts: Vec<Frame>,
    key_columns: usize,
}

struct Frame {
    table: String,
    role: Role,
    /// Its parent's part, and which of that one's links leads here.
    parent: (usize, usize),
    /// Each with its label: `"name":`, after a comma unless it is the first.
    fields: Vec<(String, Vec<u8>)>,
    links: Vec<Link>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    Root,
    Through,
    One,
    Many,
}

struct Link {
    label: Vec<u8>,
    values: Range<usize>,
    /// The part whose rows are written here.
    child: usize,
}

impl Layout {
    pub fn new(plan: &Plan) -> (Self, Vec<Part<'_>>) {
        let (mut layout, mut parts) =
            (Self { parts: Vec::new(), key_columns: plan.key.len() }, Vec::new());
        layout.add(plan, &plan.root, Role::Root, (0, 0), None, &mut parts);
        (layout, parts)
    }

    fn add<'a>(
        &mut self,
        plan: &'a Plan,
        node: &'a Node,
        role: Role,
        parent: (usize, usize),
        join: Option<JoinId>,
        parts: &mut Vec<Part<'a>>,
    ) {
        let mut labelled = 0;
        let mut label = |name: &str| {
            let mut label = if labelled > 0 { vec![b','] } else { vec![] };
            labelled += 1;
            write_json(&mut label, name);
            [label, vec![b':']].concat()
        };
        let names = node.fields.iter().map(|field| &field.name);
        let names = names.chain(node.computed.iter().map(|(name, _)| name));
        let fields = names.map(|name| (name.clone(), label(name))).collect();
        let (own, table) = (parts.len(), &node.table);
        let values = if role == Role::Root { plan.key.clone() } else { Vec::new() };
        let follows_through = self.parts.get(parent.0).is_some_and(|p| p.role == Role::Through);
        parts.push(Part { table, join, node: Some(node), values, follows_through });
        self.parts.push(Frame { table: table.clone(), role, parent, fields, links: Vec::new() });

        for (nth, relation) in node.relations.iter().enumerate() {
            let start = parts[own].values.len();
            parts[own].values.extend_from_slice(&plan.joins[relation.join].near.columns);
            let mut parent = (own, nth);
            if let Some(onward) = relation.onward {
                let (near, join) = (&plan.joins[onward].near, Some(relation.join));
                let (table, values) = (&near.table, near.columns.clone());
                let links = vec![Link { label: vec![], values: 0..values.len(), child: 0 }];
                let (role, fields) = (Role::Through, Vec::new());
                self.parts.push(Frame { table: table.clone(), role, parent, fields, links });
                parent = (parts.len(), 0);
                parts.push(Part { table, join, node: None, values, follows_through: false });
            }
            let (values, child) = (start..parts[own].values.len(), parts.len());
            self.parts[own].links.push(Link { label: label(&relation.name), values, child });
            let role = if relation.is_many { Role::Many } else { Role::One };
            let join = relation.onward.or(Some(relation.join));
            self.add(plan, &relation.node, role, parent, join, parts);
        }
    }
}

/// The documents of some ids, under way. An error is some document's fault, and says what it is.
pub(crate) struct Assembly<'a> {
    layout: &'a Layout,
    ids: &'a [String],
    /// The parts so far. The last is being read.
    read: Vec<Rows>,
}

#[derive(Default)]
struct Rows {
    tags: usize,
    /// The rows' own fields, end to end.
    own: Vec<u8>,
    /// For each row, its tag and the end of its own fields.
    rows: Vec<(usize, usize)>,
    /// For each link of the part, its distinct values. Their numbers are the child's tags.
    links: Vec<IndexSet<Values, RandomState>>,
    /// For each row and link, that number.
    link_numbers: Vec<usize>,
}

/// For each tag, its rows as JSON objects with commas between them.
#[derive(Default)]
struct Rendered {
    json: Vec<u8>,
    by_tag: Vec<Range<usize>>,
}

impl<'a> Assembly<'a> {
    /// The root's rows come first, each tagged with its id's place in `ids`.
    pub fn new(layout: &'a Layout, ids: &'a [String]) -> Self {
        let mut assembly = Self { layout, ids, read: Vec::new() };
        assembly.begin_part(ids.len());
        assembly
    }

    fn begin_part(&mut self, tags: usize) {
        let links = vec![IndexSet::default(); self.layout.parts[self.read.len()].links.len()];
        self.read.push(Rows { tags, links, ..Rows::default() });
    }

    /// Goes on to the next part, and returns the values to look for, in the order of their tags.
    pub fn next_part(&mut self) -> Vec<(usize, Values)> {
        let (parent, link) = self.layout.parts[self.read.len()].parent;
        let (above, values) = (&self.read[parent], &self.read[parent].links[link]);
        let (tags, mut wanted) = if self.layout.parts[parent].role == Role::Through {
            let rows = above.rows.iter().zip(&above.link_numbers);
            (above.tags, rows.map(|((tag, _), number)| (*tag, values[*number].clone())).collect())
        } else {
            (values.len(), values.iter().cloned().enumerate().collect::<Vec<_>>())
        };
        wanted.retain(|(_, values)| !values.contains(&Value::Null));
        wanted.sort_by_key(|(tag, _)| *tag);
        self.begin_part(tags);
        wanted
    }

    pub fn add(&mut self, row: &(impl Row + ?Sized)) -> Result<(), String> {
        let (frame, tag) = (&self.layout.parts[self.read.len() - 1], row.tag());
        let rows = self.read.last_mut().expect("there is always a part");
        let has_one = rows.rows.last().is_some_and(|(last, _)| *last == tag);
        let blame = |name: &str, problem| format!("{name} of a row of `{}` {problem}", frame.table);
        if frame.role == Role::Root {
            let key = row.values(0..self.layout.key_columns).map_err(|p| blame("the key", p))?;
            // The collation may think a key equal that spells another id.
            if id_of(&key) != self.ids[tag] {
                return Ok(());
            }
            check_key(&key, has_one)?;
        } else if frame.role == Role::One && has_one {
            return Ok(());
        }
        for (nth, (name, label)) in frame.fields.iter().enumerate() {
            rows.own.extend_from_slice(label);
            row.write_field(nth, &mut rows.own).map_err(|p| blame(&format!("`{name}`"), p))?;
        }
        rows.rows.push((tag, rows.own.len()));
        for (link, known) in frame.links.iter().zip(&mut rows.links) {
            let values = row.values(link.values.clone()).map_err(|p| blame("a link", p))?;
            rows.link_numbers.push(known.insert_full(values).0);
        }
        check_size(&rows.own)
    }

    /// A write for each id, once every part has been read.
    pub fn finish(self) -> Result<Vec<Write>, String> {
        let mut rendered: Vec<_> = self.read.iter().map(|_| Rendered::default()).collect();
        for (nth, rows) in self.read.into_iter().enumerate().rev() {
            if self.layout.parts[nth].role != Role::Through {
                rendered[nth] = self.layout.render(nth, rows, &rendered)?;
            }
        }
        let Rendered { json, by_tag } = rendered.swap_remove(0);
        let write = |(id, span): (&String, Range<usize>)| {
            let json = (!span.is_empty()).then(|| String::from_utf8(json[span].to_vec()));
            let json = json.transpose().map_err(|_| "it holds text that is not UTF-8")?;
            Ok(Write { id: id.clone(), json })
        };
        self.ids.iter().zip(by_tag).map(write).collect()
    }
}

impl Layout {
    fn render(&self, part: usize, rows: Rows, below: &[Rendered]) -> Result<Rendered, String> {
        let (mut json, mut by_tag) = (Vec::with_capacity(rows.own.len()), vec![0..0; rows.tags]);
        let (mut start, mut link_numbers) = (0, rows.link_numbers.into_iter());
        for (tag, end) in rows.rows {
            if by_tag[tag].is_empty() {
                by_tag[tag].start = json.len();
            } else {
                json.push(b',');
            }
            json.push(b'{');
            json.extend_from_slice(&rows.own[std::mem::replace(&mut start, end)..end]);
            for (link, number) in self.parts[part].links.iter().zip(&mut link_numbers) {
                let child = &below[link.child];
                let children = &child.json[child.by_tag[number].clone()];
                json.extend_from_slice(&link.label);
                if self.parts[link.child].role == Role::Many {
                    json.push(b'[');
                    json.extend_from_slice(children);
                    json.push(b']');
                } else {
                    json.extend_from_slice(if children.is_empty() { b"null" } else { children });
                }
            }
            json.push(b'}');
            by_tag[tag].end = json.len();
            check_size(&json)?;
        }
        Ok(Rendered { json, by_tag })
    }
}

fn check_key(key: &[Value], is_second: bool) -> Result<(), &'static str> {
    if is_second {
        Err("two rows have this id, as keys of different types; change one of them")
    } else if key.iter().any(|value| matches!(value, Value::Null | Value::BrokenText(_))) {
        Err("its primary key holds NULL, or text that is not UTF-8; give the row another key")
    } else {
        Ok(())
    }
}

fn check_size(json: &[u8]) -> Result<(), String> {
    if json.len() <= MAX_DOCUMENT_BYTES {
        return Ok(());
    }
    Err(format!("it is over {} MiB; leave out some fields or rows", MAX_DOCUMENT_BYTES >> 20))
}
