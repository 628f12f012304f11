//! Compose projects. The `compose` crate tests how their files are read.

mod copies;
mod services;
mod storage;
mod up;

use crate::workplace::Workplace;

/// `c` is `firesteel compose` for the stack `${N}s`, and `of NAME` for another. `up` starts it, with its
/// news in `log`. `inside SERVICE SCRIPT` runs a script, and `ids` gives those of its VMs.
const WORDS: &str = r#"export COMPOSE_PROJECT_NAME=${N}s
    c() { firesteel compose "$@"; }
    of() { COMPOSE_PROJECT_NAME=$N$1 "${@:2}"; }
    up() { c up -d "$@" 2>log || { cat log >&2; false; }; }
    inside() { c exec $1 sh -ec "$2" </dev/null; }
    ids() { c ps -a --format json "$@" | grep -o '"ID":"[^"]*' | cut -c 7-; }
    states() { c ps -a --format json | sed 's/.*"Service":"\([^"]*\)","State":"\([a-z]*\).*/\1=\2/' | xargs; }
    own() { firesteel $1 ls -q | { grep "^$N" || true; } | cut -c $((${#N} + 1))- | xargs; }
"#;

/// `*idle` is a service that does nothing, and stops at once.
const IDLE: &str =
    "x-idle: &idle {image: busybox, command: sleep 3600, stop_grace_period: 0s, cpus: 1}";

impl Workplace<'_> {
    /// Writes compose.yaml, without the 8 spaces that its lines have here, and gives the script with [`WORDS`].
    fn project(&self, file: &str, script: &str) -> String {
        let file = file.replace("\n        ", "\n");
        format!("{WORDS}\ncat >compose.yaml <<'END OF IT'\n{IDLE}\n{file}\nEND OF IT\n{script}")
    }

    #[track_caller]
    fn stack(&self, file: &str, script: &str) -> String {
        self.ok(&self.project(file, script))
    }
}
