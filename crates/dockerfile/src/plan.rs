//! What a build comes to, once every variable has its value.

use std::collections::BTreeMap;

use firesteel_proto::ByteSize;
use serde_json::Value;

use crate::Mode;

#[derive(Debug, PartialEq)]
pub struct Plan {
    /// Only those that the target needs. Each comes after those that it uses, and so the target last.
    pub stages: Vec<Stage>,
    /// The target's image configuration, with its base's `rootfs` and `history`.
    pub config: Value,
    /// Build arguments that were given, and that no ARG of those stages declares.
    pub unused: Vec<String>,
}

#[derive(Debug, PartialEq)]
pub struct Stage {
    pub name: String,
    pub line: usize,
    pub base: Source,
    pub steps: Vec<Step>,
}

/// A tree of files.
#[derive(Clone, Debug, PartialEq)]
pub enum Source {
    Scratch,
    Context,
    /// An index into [`Plan::stages`].
    Stage(usize),
    /// One of `--build-context`, or else an image.
    Named(String),
}

#[derive(Debug, PartialEq)]
pub struct Step {
    pub line: usize,
    /// The instruction on one line.
    pub text: String,
    pub action: Action,
}

#[derive(Debug, PartialEq)]
pub enum Action {
    /// It changes no file.
    Setting,
    /// Makes what is missing of a path, for `USER[:GROUP]`.
    Folder {
        path: String,
        owner: Option<String>,
    },
    Copy(Copy),
    Run(Run),
}

impl Action {
    /// The trees that it reads, apart from its own stage's.
    pub fn sources(&self) -> impl Iterator<Item = &Source> {
        let (copied, mounts) = match self {
            Self::Copy(copy) => (Some(&copy.from), &[][..]),
            Self::Run(run) => (None, &run.mounts[..]),
            Self::Setting | Self::Folder { .. } => (None, &[][..]),
        };
        let mounted = mounts.iter().filter_map(|mount| {
            if let Content::Bind { from, .. } = &mount.content { Some(from) } else { None }
        });
        copied.into_iter().chain(mounted)
    }
}

#[derive(Debug, PartialEq)]
pub struct Copy {
    pub from: Source,
    pub items: Vec<Item>,
    /// Absolute. With a slash at its end, it is a folder.
    pub destination: String,
    pub owner: Option<String>,
    pub mode: Option<Mode>,
    /// Whether the layer is made without a look at the files below it.
    pub link: bool,
    pub parents: bool,
    pub exclude: Vec<String>,
}

#[derive(Debug, PartialEq)]
pub enum Item {
    /// It may have wildcards. With `unpack`, an archive stands for its content.
    Path {
        path: String,
        unpack: bool,
    },
    Text {
        name: String,
        content: String,
    },
    Url {
        url: String,
        checksum: Option<String>,
        unpack: bool,
    },
    Git {
        url: String,
        checksum: Option<String>,
        keep_git_folder: bool,
    },
}

#[derive(Debug, PartialEq)]
pub struct Run {
    pub argv: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub workdir: String,
    pub user: Option<String>,
    pub has_network: bool,
    /// Each comes after those that it lies within.
    pub mounts: Vec<Mount>,
}

#[derive(Debug, PartialEq)]
pub struct Mount {
    /// Absolute. A secret that is only a variable has none.
    pub target: Option<String>,
    pub writable: bool,
    pub content: Content,
}

#[derive(Debug, PartialEq)]
pub enum Content {
    Bind {
        from: Source,
        path: String,
    },
    /// A heredoc that names its own interpreter.
    Script(String),
    Cache {
        id: String,
        owner: Owner,
    },
    Tmpfs(Option<ByteSize>),
    Secret {
        id: String,
        variable: Option<String>,
        required: bool,
        owner: Owner,
    },
    Ssh {
        id: String,
        required: bool,
        owner: Owner,
    },
}

pub use firesteel_proto::copy::Owner;

/// Whether BuildKit takes `text` for a git repository, and not for a file to download or a path.
pub fn is_git(text: &str) -> bool {
    let address = text.split(['#', '?']).next().unwrap_or_default();
    match address.split_once("://") {
        Some((scheme, _)) => {
            matches!(scheme, "git" | "ssh") || is_http(text) && address.ends_with(".git")
        }
        // USER@HOST:PATH
        None => address.split_once(':').and_then(|(login, _)| login.split_once('@')).is_some_and(
            |(user, host)| {
                [user, host].iter().all(|it| {
                    !it.is_empty()
                        && it.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c))
                })
            },
        ),
    }
}

pub fn is_http(text: &str) -> bool {
    text.starts_with("http://") || text.starts_with("https://")
}
