//! A folder in which a test types commands as a user would.

use firesteel_testkit::{Firesteel, Image, Output, User};
use tempfile::TempDir;

use crate::vm::fresh_name;

/// Names that start with `$N` are its own, and their VMs go when it is dropped.
pub struct Workplace<'a> {
    pub firesteel: &'a Firesteel,
    pub folder: TempDir,
    pub prefix: String,
}

impl Workplace<'static> {
    pub fn new() -> Self {
        Self::of(Firesteel::shared(User::Ordinary))
    }
}

impl<'a> Workplace<'a> {
    pub fn of(firesteel: &'a Firesteel) -> Self {
        firesteel.load(Image::BUSYBOX);
        Self { firesteel, folder: firesteel.scratch(), prefix: fresh_name() + "-" }
    }

    /// Bash, with `fs` for firesteel without its stdout, `once FLAGS SCRIPT` for a passing VM,
    /// `idle NAME FLAGS` for one that stays, `within NAME SCRIPT`, `eventually COMMAND`, and `not COMMAND`,
    /// as `set -e` ignores `!`.
    #[track_caller]
    pub fn run(&self, script: &str) -> Output {
        let words = r#"fs() { firesteel "$@" >/dev/null; }
            not() { if "$@"; then false; fi; }
            eventually() { for _ in {1..1800}; do "$@" && return; sleep 0.1; done; false; }
            once() { firesteel run --rm "${@:1:$#-1}" busybox sh -ec "${@: -1}"; }
            idle() { fs run -d --name "$N$1" "${@:2}" busybox sleep 3600; }
            within() { firesteel exec "$N$1" sh -ec "$2"; }"#;
        let script = format!("{words}; cd {}; {script}", self.folder.path().display());
        let command =
            self.firesteel.shell(&script).env("N", &self.prefix).env("TMPDIR", self.folder.path());
        command.timeout(std::time::Duration::from_secs(900)).run()
    }

    #[track_caller]
    pub fn ok(&self, script: &str) -> String {
        self.run(script).succeeds()
    }

    #[track_caller]
    pub fn fails(&self, script: &str, reason: &str) {
        let (output, reason) = (self.run(script), reason.replace("$N", &self.prefix));
        assert!(
            !output.status.success() && output.stderr.contains(&reason),
            "no {reason:?}: {output:?}"
        );
    }
}

impl Drop for Workplace<'_> {
    fn drop(&mut self) {
        let own = format!("grep -o '\"name\": \"{}[^\"]*' | cut -d'\"' -f4", self.prefix);
        let _ = self.run(&format!("firesteel ps -a --json | {own} | xargs -r firesteel rm -f"));
    }
}
