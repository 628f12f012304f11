//! Dockerfiles. Those that use the network are in `network/building.rs`.

mod cache;
mod examples;
mod files;
mod language;
mod mounts;
mod outputs;
mod reference;

use crate::workplace::Workplace;

/// `build FLAGS` builds the folder as `${N}it`, with its progress in `log`, and `it SCRIPT` runs that.
/// `ran` has the steps that were not cached, and `top` the names in the top layer.
pub const WORDS: &str = r#"
    build() { firesteel build -t ${N}it "$@" . >id 2>log || { cat log >&2; false; }; }
    it() { firesteel run --rm --entrypoint= ${N}it sh -ec "$1"; }
    ran() { for n in $(sed -n 's/ DONE.*//p' log); do sed -n "s/^$n \[[^]]*\] //p" log; done; }
    saved() { rm -rf saved; mkdir saved; firesteel save ${N}it | tar -xC saved; }
    top() { saved; tar -tf saved/$(grep -o 'blobs/sha256/[0-9a-f]*' saved/manifest.json | tail -1) | xargs; }
    config() { saved; cat saved/$(grep -o 'blobs/sha256/[0-9a-f]*' saved/manifest.json | sed -n 1p); }
    printf '%s\n' id log saved Dockerfile .dockerignore >>.dockerignore
"#;

impl Workplace<'_> {
    /// Runs a script beside a Dockerfile, in which `$N` is this test's own word.
    #[track_caller]
    pub fn with(&self, dockerfile: &str, script: &str) -> String {
        self.ok(&self.beside(dockerfile, script))
    }

    pub fn beside(&self, dockerfile: &str, script: &str) -> String {
        let lines = dockerfile.lines().map(|line| line.trim_start_matches(' '));
        let text = Vec::from_iter(lines).join("\n").replace("$N", &self.prefix);
        format!("{WORDS}\ncat >Dockerfile <<'END OF IT'\n{text}\nEND OF IT\n{script}")
    }
}
