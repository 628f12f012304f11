//! The files of a stack of layers, read where they lie.

use std::io::{self, Read};
use std::sync::Arc;

use anyhow::Result;
use firesteel_tar::{Attributes, Content, Kind};

use crate::layer::{BLOCK, CHUNK, Layer};
use crate::stream::Section;
use crate::tree::{Body, NodeId, ROOT, Tree};

/// Files are known by their numbers. One with several names has one number.
pub struct View {
    tree: Tree,
    layers: Vec<Arc<Layer>>,
}

impl View {
    pub fn new(layers: Vec<Arc<Layer>>) -> Result<Self> {
        Ok(Self {
            tree: Tree::merge(&Vec::from_iter(layers.iter().map(|layer| &**layer)))?,
            layers,
        })
    }

    /// It follows no link.
    pub fn find<'a>(&self, names: impl IntoIterator<Item = &'a [u8]>) -> Option<NodeId> {
        names.into_iter().try_fold(ROOT, |folder, name| self.tree.child(folder, name))
    }

    /// In order.
    pub fn names(&self, folder: NodeId) -> Vec<Vec<u8>> {
        match &self.tree.node(folder).body {
            Body::Folder(folder) => folder.children.keys().map(|name| name.to_vec()).collect(),
            _ => Vec::new(),
        }
    }

    pub fn describe(&self, number: NodeId) -> (Kind, Attributes) {
        let node = self.tree.node(number);
        let kind = match &node.body {
            Body::File { stored, .. } => {
                let (mut parts, mut start) = (Vec::new(), 0);
                for hole in stored.holes.iter().chain([&(u32::MAX..u32::MAX)]) {
                    let [from, to] = [hole.start, hole.end]
                        .map(|chunk| stored.size.min(u64::from(chunk) * CHUNK));
                    parts.extend(Some(start..from).filter(|part| !part.is_empty()));
                    start = to;
                }
                Kind::File(Content { size: stored.size, parts })
            }
            Body::Folder(_) => Kind::Folder,
            Body::Symlink(target) => Kind::Symlink(target.to_vec()),
            Body::Character(device) => Kind::Character(*device),
            Body::Block(device) => Kind::Block(*device),
            Body::Fifo => Kind::Fifo,
        };
        (kind, node.attributes.clone())
    }

    /// The parts of a file that [`Self::describe`] gives, one after another.
    pub fn parts(&self, number: NodeId) -> Box<dyn Read + Send + '_> {
        match (&self.tree.node(number).body, self.describe(number).0) {
            (Body::File { layer, stored }, Kind::File(content)) => {
                let start = u64::from(stored.first_block) * BLOCK;
                Box::new(Section(
                    &self.layers[usize::from(*layer)].file,
                    start..start + content.packed(),
                ))
            }
            _ => Box::new(io::empty()),
        }
    }
}
