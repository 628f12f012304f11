//! Errands on single files of a guest. Each first writes a [`Verdict`] frame to its stdout.

use serde::{Deserialize, Serialize};

use crate::agent::Failure;

pub type Verdict<T> = Result<T, Failure>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Task {
    pub path: String,
    /// `USER[:GROUP]`, to whom new files and folders belong.
    pub owner: String,
    pub action: Action,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Action {
    /// Gives an [`Entry`], as do the next three.
    Stat,
    Chmod(u16),
    MakeFolder,
    /// The content comes in frames of bytes. Only an empty one puts the file in place.
    Write {
        mode: Option<u16>,
    },
    /// Gives nothing. The content follows.
    Read,
    /// Gives so many entries, in the order of their names.
    List {
        after: String,
        count: u32,
    },
    Move {
        to: String,
        replace: bool,
    },
    Remove {
        recursive: bool,
    },
    /// Gives nothing. [`Change`] frames follow, until stdin ends.
    Watch {
        recursive: bool,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub name: String,
    /// With the bits for its type, as in stat(2).
    pub mode: u32,
    pub size: u64,
    pub uid: u32,
    pub gid: u32,
    /// The names of those, or their numbers where they have none.
    pub user: String,
    pub group: String,
    /// Whether it is a folder, or a link that leads to one.
    pub leads_to_folder: bool,
    /// In seconds since the Unix epoch.
    pub modified: i64,
    pub target: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Change {
    Created(String),
    Written(String),
    Removed(String),
    MovedAway(String),
    Attributes(String),
    /// Some changes have gone unreported.
    Overflow,
}
