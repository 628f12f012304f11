//! The object store, with a real S3 server and two hosts.

mod outages;
mod pushes;
mod sleepers;

use std::sync::LazyLock;

use firesteel_testkit::{Fate, Firesteel, Link, PerLane, Storage, User};

use crate::vm::fresh_name;
use crate::workplace::Workplace;

static STORAGE: LazyLock<Storage> = LazyLock::new(Storage::start);

/// Another home than the shared one.
pub fn second_host() -> &'static Firesteel {
    static SECOND: PerLane<Firesteel> = PerLane::new(|| Firesteel::private(User::Ordinary));
    &SECOND
}

/// Two hosts with a new prefix of the bucket as their store. Their names start alike.
struct Pair {
    here: Workplace<'static>,
    there: Workplace<'static>,
    /// Between `there` and the store.
    link: Link,
}

fn exports(host: &str) -> String {
    Storage::variables(host).map(|(name, value)| format!("export {name}={value};")).concat()
}

impl Pair {
    fn new() -> Self {
        let (here, link, firesteel) = (Workplace::new(), Link::start(), second_host());
        let there =
            Workplace { firesteel, folder: firesteel.scratch(), prefix: here.prefix.clone() };
        link.lead_to(&STORAGE.host);
        let set = format!("fs store set {}/{}", Storage::URL, fresh_name());
        here.ok(&(exports(&STORAGE.host) + &set));
        there.ok(&(exports(&link.host) + "rm -rf $FIRESTEEL_HOME/chunks;" + &set));
        Self { here, there, link }
    }
}

impl Drop for Pair {
    fn drop(&mut self) {
        self.link.judge(|_| Fate::Pass);
        let clear = r#"clear() { firesteel $1 --json | grep -o "\"name\": \"$N[^\"]*" | cut -d'"' -f4 | xargs -r firesteel $2 || true; }
            clear 'ps -a' 'rm -f'; clear 'template ls' 'template rm'; clear 'snapshot ls' 'snapshot rm'; clear 'volume ls' 'volume rm'
            fs store unset"#;
        [&self.here, &self.there].iter().for_each(|place| drop(place.run(clear)));
    }
}
