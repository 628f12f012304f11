//! What COPY puts where, by BuildKit's rules. It gives entries, and leaves their use to others.

use std::collections::BTreeMap;
use std::ffi::CString;

use anyhow::{Context, Result, bail, ensure};
use firesteel_dockerfile::Mode;
use firesteel_image::{Ignore, Position, name_matches};
use firesteel_tar::{Attributes, Kind, shown};

use crate::files::{Files, Node, join, names, resolve, split};

/// Something to copy, as one source of a COPY names it.
pub struct Selection<'a> {
    pub files: &'a Files,
    /// It has no link in it.
    pub path: Vec<u8>,
    /// What it is called in a folder, unless it is one.
    pub name: Vec<u8>,
    /// What is left out, by its path from here.
    pub exclude: &'a Ignore,
    /// If given, only what this matches, and the folders that lead to that.
    pub include: Option<Ignore>,
}

/// Takes each path from the selection's top, which is empty for that itself, and what is there.
pub type Visit<'a> = &'a mut dyn FnMut(&[u8], Node) -> Result<()>;

impl Selection<'_> {
    pub fn source(&self, relative: &[u8]) -> Vec<u8> {
        join(&self.path, relative)
    }

    /// Each folder comes before what is in it.
    pub fn walk(&self, visit: Visit<'_>) -> Result<()> {
        let top = self
            .files
            .look(&self.path)?
            .with_context(|| format!("{} has just gone", shown(&self.path)))?;
        if top.kind != Kind::Folder {
            let position = self.exclude.enter(&self.exclude.root(), &CString::new(&*self.name)?);
            return if self.exclude.excludes(&position) { Ok(()) } else { visit(b"", top) };
        }
        visit(b"", top)?;
        self.descend(
            b"",
            (self.exclude.root(), self.include.as_ref().map(Ignore::root)),
            &mut Vec::new(),
            visit,
        )
    }

    /// The folders in `waiting` are visited only if something in them is.
    fn descend(
        &self,
        folder: &[u8],
        at: (Position, Option<Position>),
        waiting: &mut Vec<(Vec<u8>, Node)>,
        visit: Visit<'_>,
    ) -> Result<()> {
        for name in self.files.list(&self.source(folder))? {
            let (path, name) = (join(folder, &name), CString::new(name)?);
            let (excluding, including) =
                (self.exclude.enter(&at.0, &name), self.include.as_ref().zip(at.1.as_ref()));
            let including = including.map(|(include, at)| (include, include.enter(at, &name)));
            let is_excluded = self.exclude.excludes(&excluding);
            if is_excluded && !self.exclude.may_except_within(&excluding)
                || including.as_ref().is_some_and(|(include, at)| !include.may_match_within(at))
            {
                continue;
            }
            let Some(node) = self.files.look(&self.source(&path))? else { continue };
            let is_folder = node.kind == Kind::Folder;
            waiting.push((path.clone(), node));
            if !is_excluded && including.as_ref().is_none_or(|(include, at)| include.excludes(at)) {
                waiting.drain(..).try_for_each(|(path, node)| visit(&path, node))?;
            }
            if is_folder {
                self.descend(&path, (excluding, including.map(|(_, at)| at)), waiting, visit)?;
            }
            waiting.pop();
        }
        Ok(())
    }
}

/// The paths that `pattern` stands for. Without a wildcard that is itself, whether it exists or not.
pub fn expand_wildcards(files: &Files, pattern: &str) -> Result<Vec<Vec<u8>>> {
    let mut paths = vec![Vec::new()];
    for part in firesteel_tar::components(pattern.as_bytes()) {
        if !has_wildcards(part) {
            paths.iter_mut().for_each(|path| *path = join(path, part));
            continue;
        }
        let (pattern, mut matches) = (CString::new(part)?, Vec::new());
        for folder in paths {
            if let Some((real, Node { kind: Kind::Folder, .. })) = files.follow(&folder)? {
                for name in files.list(&real)? {
                    matches.extend(
                        name_matches(&pattern, &CString::new(&*name)?)
                            .then(|| join(&folder, &name)),
                    );
                }
            }
        }
        paths = matches;
    }
    Ok(paths)
}

pub fn has_wildcards(path: &[u8]) -> bool {
    path.iter().any(|byte| b"*?[".contains(byte))
}

/// Takes an entry of the new layer, and for a file the path of its content in the selection's files.
pub type Emit<'a> =
    &'a mut dyn FnMut(&[u8], Kind, Attributes, Option<(&Files, &[u8])>) -> Result<()>;

/// The tree that is copied into, as the new layer has left it so far.
pub struct Destination<'a> {
    below: &'a Files,
    /// The folders and links of the new layer.
    made: BTreeMap<Vec<u8>, Kind>,
    owner: Option<[u32; 2]>,
    mode: Option<&'a Mode>,
    now: i64,
    emit: Emit<'a>,
}

impl<'a> Destination<'a> {
    pub fn new(
        below: &'a Files,
        owner: Option<[u32; 2]>,
        mode: Option<&'a Mode>,
        emit: Emit<'a>,
    ) -> Self {
        let now = std::time::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs() as i64);
        Self { below, made: BTreeMap::new(), owner, mode, now, emit }
    }

    fn kind(&self, path: &[u8]) -> Result<Option<Kind>> {
        self.made.get(path).map_or_else(
            || Ok(self.below.look(path)?.map(|node| node.kind)),
            |kind| Ok(Some(kind.clone())),
        )
    }

    fn resolve(&self, path: &[u8]) -> Result<Vec<u8>> {
        resolve(path, |path| {
            Ok(self
                .kind(path)?
                .and_then(|kind| if let Kind::Symlink(to) = kind { Some(to) } else { None }))
        })
    }

    fn put(
        &mut self,
        path: &[u8],
        kind: Kind,
        attributes: Attributes,
        content: Option<(&Files, &[u8])>,
    ) -> Result<()> {
        if matches!(kind, Kind::Folder | Kind::Symlink(_))
            || matches!(self.kind(path)?, Some(Kind::Symlink(_)))
        {
            self.made.insert(path.into(), kind.clone());
        }
        (self.emit)(path, kind, attributes, content)
    }

    /// Makes the missing folders of a path, and repeats the others, as a layer must to keep their modes.
    pub fn make_folders(&mut self, path: &[u8]) -> Result<Vec<u8>> {
        let mut done = Vec::new();
        for name in names(&self.resolve(path)?) {
            done = join(&done, name);
            let attributes = match (self.made.get(&done), self.below.look(&done)?) {
                (Some(Kind::Folder), _) => continue,
                (None, Some(Node { kind: Kind::Folder, attributes, .. })) => attributes,
                (None, None) => {
                    let mode = if let Some(Mode::Octal(mode)) = self.mode { *mode } else { 0o755 };
                    let [uid, gid] = self.owner.unwrap_or_default();
                    Attributes { mode, uid, gid, mtime: self.now, ..Attributes::default() }
                }
                _ => bail!("/{} is no folder", String::from_utf8_lossy(&done)),
            };
            self.put(&done, Kind::Folder, attributes, None)?;
        }
        Ok(done)
    }

    /// A folder's content goes to `target`. So does a file, unless that is a folder or ends in a slash.
    pub fn copy(&mut self, selection: &Selection<'_>, target: &str) -> Result<()> {
        let (mut top, mut first_names) = (Vec::new(), BTreeMap::new());
        selection.walk(&mut |relative, Node { mut kind, mut attributes, identity, .. }| {
            let is_folder = kind == Kind::Folder;
            if relative.is_empty() {
                top = self.resolve(target.as_bytes())?;
                if target.ends_with('/') || self.kind(&top)? == Some(Kind::Folder) {
                    top = self.make_folders(&top)?;
                    if is_folder {
                        return Ok(());
                    }
                    top = join(&top, &selection.name);
                } else {
                    self.make_folders(split(&top).0)?;
                }
            }
            let path = join(&top, relative);
            if let Some(old) = self.kind(&path)? {
                let [new, old] = [is_folder, old == Kind::Folder]
                    .map(|is_folder| if is_folder { "a folder" } else { "a file or link" });
                ensure!(
                    new == old,
                    "cannot put {new} in the place of {old} at /{}",
                    String::from_utf8_lossy(&path)
                );
            }
            [attributes.uid, attributes.gid] =
                self.owner.unwrap_or([attributes.uid, attributes.gid]);
            if let Some(mode) = self.mode.filter(|_| !matches!(kind, Kind::Symlink(_))) {
                attributes.mode = mode.applied_to(attributes.mode, is_folder);
            }
            if let Some(identity) = identity.filter(|_| matches!(kind, Kind::File(_))) {
                let first: &Vec<u8> = first_names.entry(identity).or_insert_with(|| path.clone());
                kind = if *first == path { kind } else { Kind::HardLink(first.clone()) };
            }
            self.put(&path, kind, attributes, Some((selection.files, &selection.source(relative))))
        })
    }
}

/// The numbers for `USER[:GROUP]`. As in BuildKit, a user's number alone is the group's too.
pub fn owner(files: &Files, text: &str) -> Result<[u32; 2]> {
    let find = |name: &str, table: &str| -> Result<[u32; 2]> {
        if let Some(number) = name.parse().ok().or((name == "root" || name.is_empty()).then_some(0))
        {
            return Ok([number; 2]);
        }
        let rows =
            String::from_utf8_lossy(&files.read(table, 10 << 20)?.unwrap_or_default()).into_owned();
        let row = rows.lines().map(|row| Vec::from_iter(row.split(':'))).find(|row| row[0] == name);
        let number = |column: usize| row.as_ref()?.get(column)?.parse().ok();
        let id = number(2).with_context(|| format!("the image's {table} has no {name}"))?;
        Ok([id, number(3).unwrap_or(id)])
    };
    let (user, group) = text.split_once(':').unwrap_or((text, ""));
    let [uid, gid] = find(user, "/etc/passwd")?;
    Ok([uid, if group.is_empty() { gid } else { find(group, "/etc/group")?[0] }])
}
