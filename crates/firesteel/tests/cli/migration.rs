//! VMs that move between two servers.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use firesteel_testkit::{Fate, Link, Passage, Signal};
use rustix::process::{Pid, kill_process};
use serde_json::{Value, json};

use crate::server::{Server, eventually};
use crate::store::second_host;
use crate::workplace::Workplace;

/// Each server is the other's peer, through the link that leads to that one.
fn two_servers() -> ([Server<'static>; 2], [Link; 2]) {
    let links = [Link::start(), Link::start()];
    let places = [(Workplace::new(), &links[1]), (Workplace::of(second_host()), &links[0])];
    let servers = places
        .map(|(place, link)| Server::in_place(place, &format!("--peer http://{}", link.host)));
    links.iter().zip(&servers).for_each(|(link, it)| link.lead_to(&it.api.url["http://".len()..]));
    (servers, links)
}

fn migrate(to: &Server<'_>, link: &Link, vm: &str) -> String {
    let token = to.api.token.as_ref().unwrap();
    format!("FIRESTEEL_TO_TOKEN={token} fs migrate {vm} --to http://{}", link.host)
}

/// Without the server, which may be dead.
fn look(server: &Server<'_>, vm: &str) -> Value {
    let output = server.place.firesteel.run(["--tenant", "acme", "inspect", vm]);
    serde_json::from_slice::<Value>(&output.stdout).map_or(Value::Null, |mut all| all[0].take())
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Step {
    Offer,
    Image,
    FirstRound,
    LastRound,
    Take,
    Taken,
    Forget,
}

/// Tells from what passes which step a migration is at.
#[derive(Default)]
struct Observer {
    connections: Vec<usize>,
    sent: usize,
    mentions: usize,
    was_to_server: bool,
}

impl Observer {
    fn step(&mut self, it: &Passage<'_>, id: &str, is_at_rest: impl Fn() -> bool) -> Option<Step> {
        if !self.connections.contains(&it.connection) {
            self.connections.push(it.connection);
            return [None, Some(Step::Image), Some(Step::Forget)]
                .get(self.connections.len() - 1)
                .copied()?;
        } else if it.connection != self.connections[0] {
            return None;
        }
        let begins_turn = std::mem::replace(&mut self.was_to_server, it.to_server) != it.to_server;
        if !it.to_server {
            return (self.mentions == 2).then_some(Step::Taken);
        }
        // The guest's memory has its hostname too, but a record has it at its very start.
        if begins_turn && it.bytes.windows(id.len()).take(24).any(|text| text == id.as_bytes()) {
            self.mentions += 1;
            return Some(if self.mentions == 1 { Step::Offer } else { Step::Take });
        }
        self.sent += it.bytes.len();
        match begins_turn && is_at_rest() {
            true => Some(Step::LastRound),
            false => (self.sent > 1 << 20).then_some(Step::FirstRound),
        }
    }
}

#[test]
fn a_checksumming_guest_survives_a_fault_in_its_pause() {
    go_through(vec![(Step::Take, Some(0)), (Step::Taken, Some(1))]);
}

#[test]
#[ignore = "it takes minutes; `make test-cluster` runs it"]
fn a_checksumming_guest_survives_a_fault_at_each_step() {
    use Step::*;
    let steps = [Offer, Image, FirstRound, LastRound, Take, Taken, Forget].into_iter();
    go_through(
        steps.flat_map(|step| [None, Some(0), Some(1)].map(|victim| (step, victim))).collect(),
    );
}

/// Each cuts the link at its step, may kill the source (0) or the target (1), and ends in one more move.
fn go_through(trials: Vec<(Step, Option<usize>)>) {
    let ((mut servers, links), layout) =
        (two_servers(), firesteel_testkit::Image::CHECKSUMMER.layout());
    let start =
        format!("fs load -t sums -i {}; firesteel run -d --name sums sums", layout.display());
    let id = servers[0].place.ok(&servers[0].afar(&start)).trim().to_owned();
    let check = |server: &Server<'_>| {
        let wait = "up() { firesteel logs sums | grep -q up; }; eventually up; firesteel exec sums /checksummer wait";
        assert_eq!(server.place.ok(&server.afar(wait)), "ok\n");
    };
    check(&servers[0]);
    use Step::*;
    for (number, (step, victim)) in trials.into_iter().enumerate() {
        let (from, to) = (number % 2, (number + 1) % 2);
        let victim = victim.map(|side| [from, to][side]);
        let (has_struck, observer) =
            (Arc::new(AtomicBool::new(false)), Mutex::new(Observer::default()));
        let (own, id, pid) = (has_struck.clone(), id.clone(), victim.map(|it| servers[it].id()));
        let source = servers[from].place.firesteel;
        let is_at_rest = move || {
            step == LastRound && source.run(["--tenant", "acme", "ps"]).text().contains("Moving to")
        };
        links[to].judge(move |it| {
            if !own.load(SeqCst)
                && observer.lock().unwrap().step(&it, &id, is_at_rest) == Some(step)
            {
                own.store(true, SeqCst);
                pid.into_iter().for_each(|pid| {
                    kill_process(Pid::from_raw(pid as i32).unwrap(), Signal::KILL).unwrap()
                });
            }
            if own.load(SeqCst) { Fate::Cut } else { Fate::Pass }
        });
        let go = servers[from].afar(&migrate(&servers[to], &links[to], "sums"));
        let (said, trial) = (servers[from].place.run(&go), format!("{step:?}, {victim:?}"));
        assert!(has_struck.load(SeqCst), "{trial}: {said:?}");

        let is_running = |side: usize| look(&servers[side], "sums")["status"] == "running";
        match step {
            Take | Taken => {
                assert_eq!(look(&servers[from], "sums")["status"], "asleep", "{trial}: {said:?}");
                servers[from].place.fails("fs --tenant acme wake sums", "and may be running there");
                assert_eq!(is_running(to), step == Taken, "{trial}");
            }
            Forget => assert_eq!([is_running(from), is_running(to)], [false, true], "{trial}"),
            _ => eventually(|| is_running(from)),
        }
        links[to].judge(|_| Fate::Pass);
        if let Some(victim) = victim {
            servers[victim].end(Signal::KILL);
            servers[victim].run();
        }
        if matches!(step, Taken | Forget) {
            eventually(|| look(&servers[from], "sums").is_null());
        } else {
            eventually(|| look(&servers[from], "sums")["status"] == "running");
            assert!(look(&servers[to], "sums").is_null(), "{trial}");
            servers[from].place.ok(&go);
        }
        assert!(look(&servers[from], "sums").is_null(), "{trial}");
        check(&servers[to]);
    }
}

#[test]
fn a_sandbox_takes_all_that_is_its_own_along() {
    let ([here, there], [back, forth]) = &two_servers();
    let sandbox = here.api.create(json!({
        "image": "busybox", "name": "a", "secrets": { "KEY": "hidden" }, "lifetime": { "ttl_seconds": 5000 },
        "volumes": [{ "name": "data", "path": "/v" }],
    }));
    here.api.sh(&sandbox, "echo ram >/dev/shm/f; echo disk >/f; echo volume >/v/f");
    let wish = |to: &Server<'_>, link: &Link| json!({ "to": format!("http://{}", link.host), "token": to.api.token });
    let (go, read) = (format!("POST {sandbox}/migrate"), "cat /f /v/f; echo $KEY | tr a-z A-Z");

    here.api.refuses(&go, wish(there, back), "forbidden: is no `--peer` of this server");
    here.api.refuses(
        &go,
        json!({ "to": format!("http://{}", forth.host), "token": "fst_wrong" }),
        "failed: token",
    );
    there.place.ok(&there.afar("fs volume create data"));
    here.api.refuses(&go, wish(there, forth), "name_taken: a volume named data exists");
    there.place.ok(&there.afar("fs volume rm data"));

    here.api.ok(&format!("POST {sandbox}/snapshots"), json!({ "name": "kept" }));
    let first = here.api.ok(&go, wish(there, forth))["sent"].as_u64().unwrap();
    assert_eq!(
        there.api.sh(&sandbox, &format!("cat /dev/shm/f; {read}")),
        "ram\ndisk\nvolume\nHIDDEN\n"
    );
    assert_eq!(there.api.get(&sandbox)["lifetime"]["ttl_seconds"], 5000);
    assert_eq!(here.place.ok(&here.afar("firesteel ps -aq; firesteel volume ls -q")), "");

    there.api.ok(&format!("POST {sandbox}/sleep"), json!({}));
    let second = there.api.ok(&go, wish(here, back))["sent"].as_u64().unwrap();
    assert!(second < first / 2, "the snapshot has most of its layers: {second} of {first}");
    assert_eq!(here.api.get(&sandbox)["status"], "asleep");
    assert_eq!(here.api.sh(&sandbox, "cat /dev/shm/f"), "ram\n");

    here.api.ok(&format!("POST {sandbox}/stop"), json!({}));
    here.place.ok(&format!("export FIRESTEEL_TENANT=acme; {}", migrate(there, forth, "a")));
    there.api.ok(&format!("POST {sandbox}/start"), json!({}));
    assert_eq!(there.api.sh(&sandbox, read), "disk\nvolume\nHIDDEN\n");
}

#[test]
fn a_vm_that_has_booted_moves_with_its_log_unless_it_is_tied_to_its_host() {
    let ([here, there], [_, forth]) = &two_servers();
    let go = migrate(there, forth, "${N}a");
    here.place
        .fails(&format!("idle a -v $PWD:/share; {go}"), "has a shared folder, and so cannot leave");
    let start = "fs rm -f ${N}a; fs run -d --cold --net none --name ${N}a busybox sh -c 'echo first; while sleep 1; do echo again; done'";
    here.place.ok(&format!("{start}; {go}; not fs inspect ${{N}}a"));
    let logs = format!("firesteel logs {}a", here.place.prefix);
    let before = there.place.ok(&there.afar(&logs));
    assert!(before.starts_with("first\n"), "{before}");
    eventually(|| there.place.ok(&there.afar(&logs)).len() > before.len());
}
