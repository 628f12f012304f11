//! What a user gives a build: a folder, a repository or a tar, and the Dockerfile.

use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, bail, ensure};
use firesteel_dockerfile::{Dockerfile, LONGEST, is_git, is_http};
use firesteel_image::{Ignore, Store};
use firesteel_tar::Kind;
use tempfile::TempDir;

use crate::files::{Files, join};
use crate::git::{self, Remote};
use crate::sources::Tree;
use crate::{Options, archive};

const USUAL_NAMES: [&str; 3] = ["Dockerfile", "dockerfile", "Containerfile"];

pub struct Context {
    place: Place,
    /// The Dockerfile, where the context was no more than that.
    text: Option<Vec<u8>>,
}

enum Place {
    Folder(PathBuf),
    /// It comes from a stranger, and so not even its Dockerfile is read but through `Files`.
    Fetched(Files, Option<TempDir>),
}

pub struct Recipe {
    /// For messages.
    pub name: String,
    pub text: Vec<u8>,
    pub(crate) file: Dockerfile,
    /// Where it is, if it is a file of the user's.
    pub(crate) path: Option<PathBuf>,
}

impl Recipe {
    fn new(name: &str, text: &[u8], path: Option<PathBuf>) -> Result<Self> {
        Ok(Self {
            name: name.into(),
            text: text.into(),
            file: Dockerfile::parse(text).context(name.to_owned())?,
            path,
        })
    }

    pub fn read(name: &str, input: impl Read) -> Result<Self> {
        Self::new(name, &text_of(input).with_context(|| format!("cannot read {name}"))?, None)
    }

    pub fn open(path: &Path) -> Result<Self> {
        Ok(Self {
            path: Some(path.into()),
            ..Self::read(&path.display().to_string(), fs_err::File::open(path)?)?
        })
    }
}

fn text_of(input: impl Read) -> Result<Vec<u8>> {
    let mut text = Vec::new();
    input.take(LONGEST as u64 + 1).read_to_end(&mut text)?;
    Ok(text)
}

impl Context {
    /// A folder, a git URL with `#REF:FOLDER`, or the URL of a tar or a Dockerfile. The user has
    /// named it, so it is fetched as they would fetch it.
    pub fn open(store: &Store, given: &str, options: &Options) -> Result<Self> {
        if is_git(given) {
            return Self::of_repository(given, options);
        }
        if is_http(given) {
            let (body, _) = firesteel_image::download(given, None)
                .with_context(|| format!("cannot download {given}"))?;
            return Self::of_stream(store, body);
        }
        Self::of_folder(given.as_ref())
    }

    pub fn of_folder(path: &Path) -> Result<Self> {
        ensure!(path.is_dir(), "{} is no folder, and no URL of a git repository", path.display());
        Ok(Self { place: Place::Folder(path.into()), text: None })
    }

    /// The URL is anything that git takes.
    pub fn of_repository(url: &str, options: &Options) -> Result<Self> {
        let (files, folder) = git::check_out(&Remote::parse(url)?, true, None, false, options)?;
        Ok(Self { place: Place::Fetched(files, Some(folder)), text: None })
    }

    /// It is fetched with none of the user's credentials, and as the policy allows.
    pub fn of_strangers_repository(url: &str, options: &Options) -> Result<Self> {
        let (files, folder) = git::check_out(&Remote::parse(url)?, false, None, false, options)?;
        Ok(Self { place: Place::Fetched(files, Some(folder)), text: None })
    }

    /// Writes what a build would see of it, as a tar.
    pub fn write_tar(self, recipe: &Recipe, output: &mut dyn std::io::Write) -> Result<()> {
        crate::copy::write_tar(
            &crate::copy::Pick::whole(self.into_tree(Some(recipe))?, ""),
            "",
            output,
        )
    }

    /// A tar, or else a Dockerfile with no other files.
    pub fn of_stream(store: &Store, mut input: impl Read + Send) -> Result<Self> {
        let head = text_of(&mut input)?;
        Ok(match archive::open(store, Box::new(head.as_slice().chain(input)))? {
            Some(files) => Self { place: Place::Fetched(files, None), text: None },
            None => Self {
                place: Place::Fetched(Files::of_layers(Vec::new())?, None),
                text: Some(head),
            },
        })
    }

    /// `name` is a path of this machine if the context is, and otherwise one in the context.
    pub fn recipe(&self, name: Option<&str>) -> Result<Recipe> {
        match (&self.place, &self.text, name) {
            (_, Some(text), None) => Recipe::new("Dockerfile", text, None),
            (_, Some(_), Some(_)) => {
                bail!("the context is no tar, and so cannot hold another Dockerfile")
            }
            (Place::Folder(_), _, Some(path)) => Recipe::open(path.as_ref()),
            (Place::Folder(folder), _, None) => {
                let path =
                    USUAL_NAMES.iter().map(|name| folder.join(name)).find(|path| path.exists());
                Recipe::open(&path.with_context(|| {
                    format!("{} has no Dockerfile; name one with -f", folder.display())
                })?)
            }
            (Place::Fetched(files, _), _, name) => {
                for name in name.map_or(USUAL_NAMES.to_vec(), |name| vec![name]) {
                    if let Some(text) = files.read(name, LONGEST + 1)? {
                        return Recipe::new(name, &text, None);
                    }
                }
                bail!("the context has no {}", name.unwrap_or("Dockerfile; name one with -f"))
            }
        }
    }

    /// The paths of all that look like Dockerfiles, in a context that was fetched.
    pub fn dockerfiles(&self) -> Result<Vec<String>> {
        let Place::Fetched(files, _) = &self.place else { return Ok(Vec::new()) };
        let (mut pending, mut found) = (vec![Vec::new()], Vec::new());
        while let Some(folder) = pending.pop() {
            for name in files.list(&folder)? {
                let (path, name) =
                    (join(&folder, &name), String::from_utf8_lossy(&name).to_lowercase());
                let is_named =
                    name.split('.').any(|part| part == "dockerfile" || part == "containerfile")
                        && !name.ends_with("ignore");
                match files.look(&path)?.map(|node| node.kind) {
                    Some(Kind::Folder) => pending.push(path),
                    _ => {
                        found.extend(is_named.then(|| String::from_utf8_lossy(&path).into_owned()))
                    }
                }
            }
        }
        found.sort();
        Ok(found)
    }

    /// Makes a folder of a context that was fetched the whole of it.
    pub fn narrow(self, folder: &str) -> Result<Self> {
        let Place::Fetched(files, keep) = self.place else {
            bail!("the context is a folder already")
        };
        Ok(Self { place: Place::Fetched(files.narrow(folder)?, keep), ..self })
    }

    /// As in BuildKit, only a folder of this machine has an ignore file.
    pub(crate) fn into_tree(self, recipe: Option<&Recipe>) -> Result<Tree> {
        Ok(match self.place {
            Place::Folder(folder) => {
                let own = recipe
                    .and_then(|recipe| recipe.path.as_ref())
                    .map(|path| path.with_added_extension("dockerignore"));
                let ignore = Ignore::read(own.into_iter().chain([folder.join(".dockerignore")]))?;
                Tree::of_files(Files::of_folder(&folder, ignore)?, &fs_err::canonicalize(folder)?)
            }
            Place::Fetched(files, keep) => Tree::fetched(files, keep),
        })
    }
}
