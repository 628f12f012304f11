//! The file tree that a stack of layers adds up to (OCI image-spec, layer.md).

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};

use crate::layer::{Layer, Stored};
use crate::limits::Budget;
use firesteel_tar::{Allowance, Attributes, Device, Entry, Kind, WHITEOUT, components, shown};

const OPAQUE: &[u8] = firesteel_tar::OPAQUE.split_at(WHITEOUT.len()).1;
/// Linux's NAME_MAX, PATH_MAX and MAXSYMLINKS.
const LONGEST_NAME: usize = 255;
const LONGEST_PATH: usize = 4095;
const MOST_SYMLINKS: usize = 40;

pub type NodeId = u32;
pub const ROOT: NodeId = 0;

/// Nodes that were removed stay in the list, but cannot be reached from the root.
pub struct Tree {
    pub nodes: Vec<Node>,
    /// The layer being applied, counted from 0.
    layer: u16,
    budget: Budget,
}

pub struct Node {
    pub attributes: Attributes,
    pub body: Body,
}

pub enum Body {
    File { layer: u16, stored: Stored },
    Folder(Folder),
    Symlink(Box<[u8]>),
    Character(Device),
    Block(Device),
    Fifo,
}

#[derive(Default)]
pub struct Folder {
    pub children: BTreeMap<Box<[u8]>, Child>,
    /// The last layer that cleared this folder, so that repeated whiteouts cost nothing.
    cleared: u16,
}

pub struct Child {
    pub node: NodeId,
    /// The last layer with an entry at or below this name. Its own whiteouts leave the name alone.
    layer: u16,
}

impl Node {
    fn implied_folder() -> Self {
        let attributes = Attributes { mode: 0o755, ..Attributes::default() };
        Self { attributes, body: Body::Folder(Folder::default()) }
    }
}

impl Tree {
    pub fn empty() -> Self {
        Self { nodes: vec![Node::implied_folder()], layer: 0, budget: Budget::default() }
    }

    pub fn merge(layers: &[&Layer]) -> Result<Self> {
        let mut tree = Self::empty();
        let budget = Budget::default();
        for layer in layers {
            let applied = layer.walk(&budget, |_, entry| match entry {
                Some((Entry { path, kind, attributes }, stored)) => {
                    tree.apply(&path, kind, attributes, stored).with_context(|| shown(&path))
                }
                None => Ok(()),
            });
            applied.with_context(|| format!("layer {}", layer.diff_id.short()))?;
            tree.layer += 1;
        }
        // AUFS kept the targets of hard links in folders of its own.
        tree.folder(ROOT).children.retain(|name, _| !name.starts_with(b".wh..wh."));
        Ok(tree)
    }

    pub fn node(&self, id: NodeId) -> &Node {
        &self.nodes[id as usize]
    }

    fn apply(
        &mut self,
        path: &[u8],
        kind: Kind,
        attributes: Attributes,
        stored: Stored,
    ) -> Result<()> {
        ensure!(path.len() <= LONGEST_PATH, "the path is longer than {LONGEST_PATH} bytes");
        ensure!(!path.contains(&0), "the path holds a NUL byte");
        let names = components(path);
        let Some((&name, parents)) = names.split_last() else {
            ensure!(kind == Kind::Folder, "the root must be a folder");
            self.nodes[ROOT as usize].attributes = attributes;
            return Ok(());
        };
        if let Some(hidden) = name.strip_prefix(WHITEOUT) {
            if let Some(parent) = self.find_folder(parents)? {
                self.white_out(parent, hidden);
            }
            return Ok(());
        }
        let linked = match &kind {
            Kind::HardLink(target) => Some(self.link_target(target)?),
            _ => None,
        };
        let parent = self.make_folders(parents)?;
        let existing = self.child(parent, name).filter(|&id| self.is_folder(id));
        let body = match kind {
            Kind::HardLink(_) => return linked.map_or(Ok(()), |id| self.link(parent, name, id)),
            Kind::Folder if let Some(id) = existing => {
                self.nodes[id as usize].attributes = attributes;
                return self.link(parent, name, id);
            }
            // Overlayfs has no way to show this device: it is its own whiteout, as under Docker.
            Kind::Character(Device { major: 0, minor: 0 }) => {
                self.folder(parent).children.remove(name);
                return Ok(());
            }
            Kind::Symlink(target) => {
                ensure!(
                    (1..=LONGEST_PATH).contains(&target.len()) && !target.contains(&0),
                    "a link's target must be 1 to {LONGEST_PATH} bytes, none of them NUL"
                );
                Body::Symlink(target.into())
            }
            Kind::Folder => Body::Folder(Folder::default()),
            Kind::File(_) => Body::File { layer: self.layer, stored },
            Kind::Character(device) => Body::Character(device),
            Kind::Block(device) => Body::Block(device),
            Kind::Fifo => Body::Fifo,
        };
        self.create(parent, name, Node { attributes, body }).map(drop)
    }

    fn link_target(&self, target: &[u8]) -> Result<NodeId> {
        let found = match components(target).split_last() {
            Some((name, parents)) => self.find_folder(parents)?.and_then(|id| self.child(id, name)),
            None => None,
        };
        let found = found.filter(|&id| !self.is_folder(id));
        found.with_context(|| format!("it is a hard link to {}, which is no file", shown(target)))
    }

    /// Hides what lower layers put at a name, or at every name if the whiteout is opaque.
    fn white_out(&mut self, parent: NodeId, name: &[u8]) {
        let layer = self.layer;
        let children = &mut self.folder(parent).children;
        let mut pending = match children.get(name) {
            _ if name == OPAQUE => vec![parent],
            Some(child) if child.layer == layer => vec![child.node],
            _ => {
                children.remove(name);
                return;
            }
        };
        while let Some(id) = pending.pop() {
            if let Body::Folder(folder) = &mut self.nodes[id as usize].body
                && folder.cleared != layer
            {
                folder.cleared = layer;
                folder.children.retain(|_, child| child.layer == layer);
                pending.extend(folder.children.values().map(|child| child.node));
            }
        }
    }

    /// Follows symbolic links along a path, as if the tree were the root. Gives each name on the
    /// way, with its folder if there is one.
    fn resolve<'a>(&'a self, path: &[&'a [u8]]) -> Result<Vec<(&'a [u8], Option<NodeId>)>> {
        let mut pending: Vec<&[u8]> = path.iter().rev().copied().collect();
        let (mut steps, mut followed) = (Vec::with_capacity(path.len()), 0);
        while let Some(name) = pending.pop() {
            match name {
                b"" | b"." => continue,
                b".." => {
                    steps.pop();
                    continue;
                }
                _ => {}
            }
            let id = end(&steps).and_then(|parent| self.child(parent, name));
            match id.map(|id| &self.node(id).body) {
                Some(Body::Symlink(_)) if followed == MOST_SYMLINKS => {
                    bail!("the path runs through a loop of symbolic links")
                }
                Some(Body::Symlink(target)) => {
                    followed += 1;
                    // A short path may stand for a very long one.
                    self.budget.metadata(target.len() as u64)?;
                    if target.starts_with(b"/") {
                        steps.clear();
                    }
                    pending.extend(target.rsplit(|&byte| byte == b'/'));
                }
                Some(Body::Folder(_)) => steps.push((name, id)),
                _ => steps.push((name, None)),
            }
        }
        Ok(steps)
    }

    fn find_folder(&self, path: &[&[u8]]) -> Result<Option<NodeId>> {
        Ok(end(&self.resolve(path)?))
    }

    /// Makes the folders that a path implies, and claims all along it for this layer.
    fn make_folders(&mut self, path: &[&[u8]]) -> Result<NodeId> {
        let steps = self.resolve(path)?;
        // Every folder above one that this layer has claimed is claimed too.
        if let [.., (name, Some(id))] = steps[..]
            && let Some(Body::Folder(parent)) =
                end(&steps[..steps.len() - 1]).map(|id| &self.node(id).body)
            && parent.children[name].layer == self.layer
        {
            return Ok(id);
        }
        let steps: Vec<_> = steps.into_iter().map(|(name, id)| (name.to_vec(), id)).collect();
        steps.into_iter().try_fold(ROOT, |parent, (name, id)| match id {
            Some(id) => self.link(parent, &name, id).map(|()| id),
            None => self.create(parent, &name, Node::implied_folder()),
        })
    }

    fn create(&mut self, parent: NodeId, name: &[u8], node: Node) -> Result<NodeId> {
        let id = self.add(node)?;
        self.link(parent, name, id).map(|()| id)
    }

    /// Adds a node that has no name yet.
    pub fn add(&mut self, node: Node) -> Result<NodeId> {
        self.budget.file(0)?;
        self.nodes.push(node);
        Ok(self.nodes.len() as NodeId - 1)
    }

    pub fn link(&mut self, parent: NodeId, name: &[u8], node: NodeId) -> Result<()> {
        ensure!(name.len() <= LONGEST_NAME, "a name is longer than {LONGEST_NAME} bytes");
        let layer = self.layer;
        self.folder(parent).children.insert(name.into(), Child { node, layer });
        Ok(())
    }

    pub fn child(&self, parent: NodeId, name: &[u8]) -> Option<NodeId> {
        let Body::Folder(folder) = &self.node(parent).body else { return None };
        Some(folder.children.get(name)?.node)
    }

    fn is_folder(&self, id: NodeId) -> bool {
        matches!(self.node(id).body, Body::Folder(_))
    }

    fn folder(&mut self, id: NodeId) -> &mut Folder {
        match &mut self.nodes[id as usize].body {
            Body::Folder(folder) => folder,
            _ => unreachable!("paths resolve only to folders"),
        }
    }
}

/// The folder that resolved steps lead to.
fn end(steps: &[(&[u8], Option<NodeId>)]) -> Option<NodeId> {
    steps.last().map_or(Some(ROOT), |step| step.1)
}
