//! The shape of an index's documents, as far as its columns' types tell.

use serde::{Deserialize, Serialize};

use crate::plan::{ColumnKind, Node};

/// Engines treat a list of values as they treat one, so lists are not told apart.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Field {
    /// The names of the relations that lead to it, and its own.
    pub path: Vec<String>,
    pub kind: ColumnKind,
}

impl Field {
    pub fn all_of(node: &Node) -> Vec<Self> {
        let columns = node.fields.iter().map(|column| (&column.name, column.kind));
        let computed = node.computed.iter().map(|(name, _)| (name, ColumnKind::Plain));
        let own =
            columns.chain(computed).map(|(name, kind)| Self { path: vec![name.clone()], kind });
        let nested = node.relations.iter().flat_map(|relation| {
            Self::all_of(&relation.node).into_iter().map(|mut field| {
                field.path.insert(0, relation.name.clone());
                field
            })
        });
        own.chain(nested).collect()
    }

    /// As engines name it.
    pub fn dotted(&self) -> String {
        self.path.join(".")
    }

    /// Whether it may hold any JSON.
    pub fn is_untyped(&self) -> bool {
        matches!(self.kind, ColumnKind::Plain | ColumnKind::Json)
    }
}
