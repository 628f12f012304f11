//! The steps that only place files: COPY, ADD and WORKDIR.

use std::io::{self, Write};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use firesteel_dockerfile::{Copy, Item, Source};
use firesteel_image::{Digest, Hasher, Ignore};
use firesteel_tar::{Attributes, Content, Kind, components};

use crate::archive;
use crate::files::{Files, Node, split};
use crate::placement::{self, Destination, Selection, expand_wildcards, has_wildcards};
use crate::sources::Tree;
use crate::stages::{Build, State, Work, digest};

/// What one source of a COPY or an ADD has come to.
pub struct Pick {
    pub tree: Arc<Tree>,
    pub path: Vec<u8>,
    pub name: Vec<u8>,
    /// For `--parents`.
    pub pattern: Option<String>,
    /// Whether it stands for its content if it is an archive.
    pub unpack: bool,
}

impl Pick {
    /// All of a tree, or the one file in it that has this name.
    pub fn whole(tree: Tree, name: &str) -> Self {
        Self {
            tree: tree.into(),
            path: name.into(),
            name: name.into(),
            pattern: None,
            unpack: false,
        }
    }

    pub fn at(tree: &Arc<Tree>, path: &[u8], unpack: bool) -> Result<Option<Self>> {
        let found = tree.files()?.follow(path)?;
        Ok(found.map(|(real, _)| Self {
            tree: tree.clone(),
            path: real,
            name: split(path).1.into(),
            pattern: None,
            unpack,
        }))
    }

    pub fn select<'a>(&'a self, exclude: &'a Ignore) -> Result<Selection<'a>> {
        let include = self.pattern.as_deref().map(|pattern| Ignore::of([pattern])).transpose()?;
        Ok(Selection {
            files: self.tree.files()?,
            path: self.path.clone(),
            name: self.name.clone(),
            exclude,
            include,
        })
    }
}

/// A digest of the picks' names and attributes, and of each node's `detail`, unless that is missing.
fn summary(
    picks: &[Pick],
    exclude: &Ignore,
    detail: impl Fn(&Selection<'_>, &[u8], &Node, &mut Hasher) -> Result<bool>,
) -> Result<(Digest, bool)> {
    let (mut hasher, mut is_whole) = (Hasher::default(), true);
    for pick in picks {
        let selection = pick.select(exclude)?;
        write!(hasher, "pick {:?} {}", pick.name, pick.unpack)?;
        let mut first_names = std::collections::BTreeMap::new();
        selection.walk(&mut |path, node| {
            let Attributes { mode, uid, gid, xattrs, .. } = &node.attributes;
            let count = first_names.len();
            let link = node.identity.and_then(|identity| {
                first_names
                    .insert(identity, count)
                    .inspect(|&first| _ = first_names.insert(identity, first))
            });
            hasher.update(
                &[
                    path,
                    b"\0",
                    format!("{:?}\0", (&node.kind, mode, uid, gid, xattrs, link)).as_bytes(),
                ]
                .concat(),
            );
            detail(&selection, path, &node, &mut hasher).map(|has_it| is_whole &= has_it)
        })?;
    }
    Ok((hasher.digest(), is_whole))
}

/// Differs whenever the picks' content may. Says too whether the reverse can be relied on.
fn version(picks: &[Pick], exclude: &Ignore) -> Result<(Digest, bool)> {
    let (versions, is_settled) = summary(picks, exclude, |_, _, node, hasher| {
        let numbers = node.version.unwrap_or_default().map(u64::to_le_bytes);
        // A folder's own times tell nothing that its entries do not.
        hasher.update(if node.kind == Kind::Folder { &[] } else { numbers.as_flattened() });
        Ok(node.version.is_some() || node.kind == Kind::Folder)
    })?;
    let places = Vec::from_iter(picks.iter().map(|pick| (pick.tree.id, &pick.path)));
    Ok((digest(&("version", versions, places)), is_settled))
}

/// What picks held at one moment.
pub struct Reading {
    /// Of their content, without its times.
    pub digest: Digest,
    version: (Digest, bool),
}

impl Build<'_> {
    /// Files are read only if they may have changed since the last time.
    pub fn read(&self, picks: &[Pick], exclude: &Ignore) -> Result<Reading> {
        let version = version(picks, exclude)?;
        if let Some(digest) = self
            .store
            .steps()
            .note(&version.0)
            .and_then(|note| note.parse().ok())
            .filter(|_| version.1)
        {
            return Ok(Reading { digest, version });
        }
        let reading = Reading { digest: content(picks, exclude)?, version };
        if version.1 && self.is_current(&reading, picks, exclude)? {
            self.store.steps().set_note(&version.0, &reading.digest.to_string())?;
        }
        Ok(reading)
    }

    /// Whether the picks still hold what they held. If not, what was made of them is not cached.
    pub fn is_current(&self, reading: &Reading, picks: &[Pick], exclude: &Ignore) -> Result<bool> {
        Ok(if reading.version.1 {
            version(picks, exclude)? == reading.version
        } else {
            content(picks, exclude)? == reading.digest
        })
    }

    fn picks(&self, copy: &Copy, work: &Work<'_>) -> Result<Vec<Pick>> {
        let mut picks = Vec::new();
        for item in &copy.items {
            let (path, unpack) = match item {
                Item::Path { path, unpack } => (path, *unpack),
                Item::Text { name, content } => {
                    picks.push(self.lone_file(
                        name,
                        0o644,
                        0,
                        content.len() as u64,
                        content.as_bytes(),
                    )?);
                    continue;
                }
                Item::Url { url, checksum, unpack } => {
                    picks
                        .push(Pick { unpack: *unpack, ..self.download(url, checksum.as_deref())? });
                    continue;
                }
                Item::Git { url, checksum, keep_git_folder } => {
                    picks.push(Pick::whole(
                        self.clone_repository(url, checksum.as_deref(), *keep_git_folder, work)?,
                        "",
                    ));
                    continue;
                }
            };
            let (tree, before) = (self.tree(&copy.from)?, picks.len());
            let (top, pattern) = if copy.parents {
                path.split_once("/./").unwrap_or(("", path))
            } else {
                (&**path, "")
            };
            let pattern = Some(String::from_utf8(components(pattern.as_bytes()).join(&b'/'))?)
                .filter(|it| !it.is_empty());
            for found in expand_wildcards(tree.files()?, top)? {
                picks.extend(
                    Pick::at(&tree, &found, unpack)?
                        .map(|pick| Pick { pattern: pattern.clone(), ..pick }),
                );
            }
            let exists = picks.len() > before
                && (!copy.parents || tree.files()?.follow(path.as_bytes())?.is_some());
            let place = if copy.from == Source::Context {
                "the context, or its ignore file leaves it out"
            } else {
                "what `--from` names"
            };
            ensure!(exists || has_wildcards(path.as_bytes()), "{path} is not in {place}");
        }
        Ok(picks)
    }

    pub fn lone_file(
        &self,
        name: &str,
        mode: u16,
        mtime: i64,
        size: u64,
        content: impl io::Read,
    ) -> Result<Pick> {
        let name = split(name.as_bytes()).1;
        let (kind, attributes) =
            (Kind::File(Content::whole(size)), Attributes { mode, mtime, ..Attributes::default() });
        let layer = archive::layer(self.store, |output| {
            archive::add(output, name, kind, attributes, Some(content))
                .and_then(|()| archive::write(output, |_| Ok(())))
        })?;
        Ok(Pick::whole(Tree::of_layers(vec![layer.into()]), &String::from_utf8_lossy(name)))
    }

    pub fn copy(&self, copy: &Copy, state: &mut State, work: &Work<'_>) -> Result<()> {
        let (picks, exclude) =
            (self.picks(copy, work)?, Ignore::of(copy.exclude.iter().map(|it| &**it))?);
        let (reading, below) = (
            self.read(&picks, &exclude)?,
            if copy.link { Tree::of_layers(Vec::new()).into() } else { state.tree.clone() },
        );
        let key =
            digest(&("copy", below.id, reading.digest, &copy.destination, &copy.owner, &copy.mode));
        self.step(key, state, work, || {
            let owner = copy
                .owner
                .as_ref()
                .map(|text| placement::owner(below.files()?, text))
                .transpose()?;
            let layer = archive::layer(self.store, |output| {
                archive::write(output, |emit| {
                    let mut destination =
                        Destination::new(below.files()?, owner, copy.mode.as_ref(), emit);
                    picks.iter().try_for_each(|pick| {
                        self.place(pick, &exclude, &mut destination, &copy.destination)
                    })
                })
            })?;
            Ok((layer, self.is_current(&reading, &picks, &exclude)?))
        })
    }

    fn place(
        &self,
        pick: &Pick,
        exclude: &Ignore,
        destination: &mut Destination<'_>,
        target: &str,
    ) -> Result<()> {
        let selection = pick.select(exclude)?;
        if pick.unpack
            && matches!(selection.files.look(&pick.path)?, Some(Node { kind: Kind::File(_), .. }))
        {
            let opened = archive::open(self.store, selection.files.parts(&pick.path)?);
            if let Some(files) = &opened
                .with_context(|| format!("cannot unpack {}", String::from_utf8_lossy(&pick.name)))?
            {
                return destination.copy(
                    &Selection { files, path: Vec::new(), ..selection },
                    &format!("{target}/"),
                );
            }
        }
        destination.copy(&selection, target)
    }

    pub fn make_folder(
        &self,
        path: &str,
        owner: Option<&str>,
        state: &mut State,
        work: &Work<'_>,
    ) -> Result<()> {
        let (below, key) = (state.tree.clone(), digest(&("folder", state.tree.id, path, owner)));
        // A note spares the next build the look at the files.
        let (exists, note) = (digest(&("exists", below.id, path)), self.store.steps());
        if note.note(&exists).is_some() {
            work.found_cached();
            return Ok(());
        }
        if note.note(&key).is_none()
            && below
                .files()?
                .follow(path.as_bytes())?
                .is_some_and(|(_, it)| it.kind == Kind::Folder)
        {
            return note.set_note(&exists, "yes");
        }
        self.step(key, state, work, || {
            let owner = owner.map(|text| placement::owner(below.files()?, text)).transpose()?;
            let make = |output: &mut dyn Write| {
                archive::write(output, |emit| {
                    Destination::new(below.files()?, owner, None, emit)
                        .make_folders(path.as_bytes())
                        .map(drop)
                })
            };
            Ok((archive::layer(self.store, make)?, true))
        })
    }
}

fn content(picks: &[Pick], exclude: &Ignore) -> Result<Digest> {
    let add = |selection: &Selection<'_>, path: &[u8], node: &Node, hasher: &mut Hasher| {
        if matches!(node.kind, Kind::File(_)) {
            io::copy(&mut selection.files.parts(&selection.source(path))?, hasher)?;
        }
        Ok(true)
    };
    Ok(summary(picks, exclude, add)?.0)
}

/// Writes a tar that has `pick` under `name`, or its content at the top if that is empty.
pub fn write_tar(pick: &Pick, name: &str, output: &mut dyn Write) -> Result<()> {
    let (nothing, all) = (Files::of_layers(Vec::new())?, Ignore::default());
    archive::write(output, |emit| {
        Destination::new(&nothing, None, None, emit).copy(&pick.select(&all)?, name)
    })
}
