//! Networking. Every peer is a server in a `World`, which has no way out.

mod building;
mod outside;
mod policy;
mod ports;
mod private;
mod tap;
mod watching;

use firesteel_testkit::{Command, Firesteel, Image, PerLane, Running, User, World};
use serde_json::Value;

use crate::vm::Vm;

static WORLD: PerLane<World> = PerLane::new(World::create);
static FIRESTEEL: PerLane<Firesteel> = PerLane::new(|| Firesteel::in_world(User::Ordinary, &WORLD));

const IDLE: &str = "exec sleep 3600";
/// Serves the VM's hostname on port 80.
const SERVES: &str =
    "mkdir /www; ln -s /etc/hostname /www/index.html; httpd -h /www; echo ready; exec sleep 3600";

fn busybox(flags: &[&str]) -> Vm<'static> {
    Vm::start_in(&FIRESTEEL, flags, IDLE)
}

fn debian(flags: &[&str]) -> Vm<'static> {
    Vm::start_image(&FIRESTEEL, Image::NETWORK, flags, IDLE)
}

fn server<'a>(firesteel: &'a Firesteel, flags: &[&str]) -> Vm<'a> {
    let vm = Vm::start_in(firesteel, flags, SERVES);
    vm.wait_for_log("ready");
    vm
}

/// `run --rm` of a busybox script.
fn run(flags: &[&str], script: &str) -> Command {
    let image = FIRESTEEL.load(Image::BUSYBOX);
    FIRESTEEL.command(["run", "--rm"]).args(flags).args([image, "sh", "-c", script])
}

impl Vm<'_> {
    fn json(&self, command: &str) -> Value {
        serde_json::from_str(&self.ok(&[command, "--json"])).unwrap()
    }

    fn hostname(&self) -> String {
        format!("{}\n", self.inspect()["hostname"].as_str().unwrap())
    }

    /// Where a port of the guest is published.
    fn port(&self, port: &str) -> String {
        self.command(&["port"]).arg(port).run().succeeds().trim().into()
    }

    /// Starts a script, and returns when it has printed `text`.
    fn begin(&self, script: &str, text: &str) -> Running {
        let mut running = self.command(&["exec"]).args(["sh", "-c", script]).spawn();
        running.wait_for(text);
        running
    }

    /// Leaves a connection to an echo server open, and waits for its first echo.
    fn hold_connection(&self, host: &str) {
        self.sh(&format!(
            "mkfifo /echoed /ended
            talk='echo hi; head -n 1 >/echoed; cat 2>/why; echo $? >/ended'
            setsid nc {host} 7 -e sh -c \"$talk\" </dev/null >/dev/null 2>&1 &
            cat /echoed"
        ));
    }

    /// Waits for the end of that connection, which must be an error.
    #[track_caller]
    fn connection_fails(&self, error: &str) {
        let ending = self.sh("cat /ended /why");
        assert!(ending.starts_with("1\n") && ending.contains(error), "{ending}");
    }
}
