//! The firesteel binary, with a user and a home.

use std::collections::BTreeSet;
use std::env;
use std::ffi::OsStr;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use tempfile::TempDir;

use crate::{Command, Image, Output, PerLane, User, World, stage, tool};

/// The one setting that is passed on, so that the tests can be run on another kind of host.
const HOST_PARAMETERS: &str = "FIRESTEEL_EMULATED_KERNEL_PARAMETERS";

pub struct Firesteel {
    user: User,
    /// The user's `HOME`, and the working folder of commands.
    folder: TempDir,
    loaded: Mutex<BTreeSet<&'static str>>,
    /// What takes a command to another host, if it is to run on one.
    passage: Vec<String>,
}

impl Firesteel {
    /// For VM tests: a home that other tests use before and after this one, with its emulated host
    /// and its cached snapshots. Give VMs names of their own, and remove no image.
    pub fn shared(user: User) -> &'static Self {
        static CURRENT: PerLane<Firesteel> = PerLane::new(|| Firesteel::private(User::Current));
        static ORDINARY: PerLane<Firesteel> = PerLane::new(|| Firesteel::private(User::Ordinary));
        if user.switch().is_some() { &ORDINARY } else { &CURRENT }
    }

    /// For tests of the store: an empty home that goes when this is dropped.
    pub fn private(user: User) -> Self {
        let folder = TempDir::new_in(stage::folder()).unwrap();
        user.give(folder.path());
        Self { user, folder, loaded: Mutex::default(), passage: Vec::new() }
    }

    /// Like [`Self::private`], on the host of `world`.
    pub fn in_world(user: User, world: &World) -> Self {
        let mut firesteel = Self::private(user);
        let passage = &mut firesteel.passage;
        passage.extend(world.passage_to_host());
        passage.extend(
            user.switch().into_iter().flat_map(|(u, g)| [format!("-S{u}"), format!("-G{g}")]),
        );
        passage.extend(["env".into(), format!("-C{}", firesteel.folder.path().display())]);
        firesteel
    }

    /// `FIRESTEEL_HOME`, which the first command creates.
    pub fn home(&self) -> PathBuf {
        self.folder.path().join("home")
    }

    /// `HOME`, where commands start.
    pub fn user_folder(&self) -> &Path {
        self.folder.path()
    }

    /// A new folder that belongs to the user.
    pub fn scratch(&self) -> TempDir {
        let folder = TempDir::new_in(&self.folder).unwrap();
        self.user.give(folder.path());
        folder
    }

    /// Runs to the end, with nothing on stdin.
    #[track_caller]
    pub fn run(&self, args: impl IntoIterator<Item: AsRef<OsStr>>) -> Output {
        self.command(args).run()
    }

    pub fn command(&self, args: impl IntoIterator<Item: AsRef<OsStr>>) -> Command {
        self.program(stage::binary()).args(args)
    }

    /// Runs a pipeline or the like in bash, with `firesteel` on its `PATH`.
    pub fn shell(&self, script: &str) -> Command {
        self.program("bash").args(["-euo", "pipefail", "-c", script])
    }

    /// The environment is made anew, so no setting, proxy or credential of the developer is used.
    fn program(&self, program: impl AsRef<OsStr>) -> Command {
        let system = "/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin";
        let command = match self.passage.split_first() {
            Some((first, rest)) => tool(first).args(rest).arg(program),
            None => tool(program),
        };
        command.configure(|command| {
            command.env_clear().current_dir(&self.folder);
            command.env("PATH", format!("{}/bin:{system}", stage::folder().display()));
            command.env("HOME", self.user_folder()).env("FIRESTEEL_HOME", self.home());
            command.envs(env::vars_os().filter(|(name, _)| name == HOST_PARAMETERS));
            if let Some((user, group)) = self.user.switch().filter(|_| self.passage.is_empty()) {
                command.uid(user).gid(group);
            }
        })
    }

    /// Loads the image into this home, once, and gives its name.
    #[track_caller]
    pub fn load(&self, image: Image) -> &'static str {
        let layout = image.layout();
        let mut loaded = self.loaded.lock().unwrap_or_else(PoisonError::into_inner);
        if !loaded.contains(image.name) {
            self.command(["load", "-t", image.name, "-i"]).arg(layout).run().succeeds();
            loaded.insert(image.name);
        }
        image.name
    }
}
