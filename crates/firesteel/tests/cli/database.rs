//! PostgreSQL on a volume, on a host where VMMs are killed and the power fails.

use std::time::Duration;

use firesteel_testkit::{Command, Firesteel, Image, Signal, User, on_kvm_host, tool};
use rustix::process::{Pid, kill_process};
use serde_json::Value;

use crate::emulated::Home;
use crate::vm::Dice;

const SET_UP: &str = "initdb --no-sync >/dev/null
    echo 'create table rows (n int primary key, text text)' | postgres --single postgres; sync";
/// Counts the right rows up to $1, then adds more, and prints each once its commit is acknowledged.
const LOAD: &str = r#"rm -f /data/postmaster.pid; pg_ctl -s -w -t 170 -l /tmp/log -o -k/tmp start || cat /tmp/log >&2
    export PGHOST=127.0.0.1
    psql -qAtc "select 'kept ' || count(*) from rows where n <= $1 and text = repeat(md5(n::text), 40)"
    psql -qc "delete from rows where n > $1"
    seq $(($1 + 1)) 1000000 | sed "s/.*/insert into rows values (&, repeat(md5('&'), 40)) returning 'acked ' || n;/" | psql -qAt"#;

/// `victim` gives the process to kill.
fn keeps_every_commit(
    kills: usize,
    firesteel: &Firesteel,
    set: impl Fn(Command) -> Command,
    victim: impl Fn() -> Pid,
) {
    let command = |args: &[&str]| set(firesteel.command(args)).timeout(Duration::from_secs(900));
    let ok = |args: &[&str]| command(args).run().succeeds();
    command(&["load", "-t", "db", "-i"]).arg(Image::WORKSHOP.layout()).run().succeeds();
    ok(&[
        "run",
        "-d",
        "--name",
        "db",
        "--tmpfs",
        "/tmp",
        "-u",
        "postgres",
        "-v",
        "data:/data",
        "db",
        "sleep",
        "3600",
    ]);
    ok(&["exec", "db", "sh", "-ec", SET_UP]);

    let (mut acked, mut dice) = (0, Dice(6));
    for round in 0..=kills {
        let mut load = command(&["exec", "db", "sh", "-c", LOAD, "-", &acked.to_string()]).spawn();
        let printed = load.wait_for(&format!("acked {}\n", acked + 10 + dice.below(60)));
        assert!(printed.starts_with(&format!("kept {acked}\n")), "round {round}: {printed}");
        if round == kills {
            break;
        }
        if round % 3 == 1 {
            ok(&["volume", "clone", "data", &format!("clone-{round}")]);
        }
        kill_process(victim(), Signal::KILL).unwrap();
        let printed = load.finish().text();
        let whole_lines = printed.rsplit_once('\n').unwrap().0;
        acked = whole_lines.rsplit_once("acked ").unwrap().1.parse().unwrap();
        ok(&["wait", "db"]);
        ok(&["start", "db"]);
    }
    ok(&["rm", "-f", "db"]);
    for volume in ["data", &format!("clone-{}", (kills - 2) / 3 * 3 + 1)] {
        ok(&["volume", "export", "-o", "image", volume]);
        tool("/sbin/e2fsck").arg("-fn").arg(firesteel.user_folder().join("image")).run().succeeds();
    }
}

/// Killing the emulated host loses its page cache, as a power cut would.
fn through_power_cuts(count: usize) {
    let home = Home::new();
    keeps_every_commit(count, &home.firesteel, |command| home.set(command), || home.processes()[1]);
}

fn through_kills(count: usize) {
    let firesteel = Firesteel::private(User::Ordinary);
    let vmm = || {
        let details: Value = firesteel.run(["inspect", "db"]).succeeds().parse().unwrap();
        Pid::from_raw(details[0]["vmm_pid"].as_i64().unwrap() as i32).unwrap()
    };
    keeps_every_commit(count, &firesteel, |command| command, vmm);
}

#[test]
fn postgresql_keeps_every_commit_through_two_power_cuts() {
    through_power_cuts(2);
}

#[test]
#[ignore = "under emulation it takes ten minutes"]
fn postgresql_keeps_every_commit_through_ten_power_cuts() {
    through_power_cuts(10);
}

#[test]
#[ignore = "under emulation it takes ten minutes"]
fn postgresql_keeps_every_commit_through_ten_kills_of_its_vmm() {
    Image::WORKSHOP.cached().unwrap();
    on_kvm_host(|| through_kills(10));
}
