//! The ways in: published ports and vsock.

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;

use super::*;
use crate::vm::fresh_name;

fn fetch(place: &str) -> String {
    WORLD
        .host(&format!("curl -sSf --retry 100 --retry-delay 1 --retry-all-errors {place}"))
        .run()
        .succeeds()
}

#[test]
fn nginx_serves_a_page_on_loopback_alone() {
    let (image, name) = (FIRESTEEL.load(Image::NETWORK), fresh_name());
    FIRESTEEL.run(["run", "-d", "--name", &name, "-p", "8080:80", "-P", image]).succeeds();
    let vm = Vm { firesteel: &FIRESTEEL, name };
    assert!(fetch("localhost:8080").contains("Welcome to nginx"));
    WORLD.internet("curl -s 11.1.0.2:8080").run().exits(7);
    let ports = format!("80/tcp -> 127.0.0.1:8080\n53/udp -> {}\n", vm.port("53/udp"));
    assert_eq!(vm.ok(&["port"]), ports);

    let sum = vm.sh("seq 1000000 | tee /var/www/html/big | sha256sum");
    let together = "for _ in 1 2 3 4; do curl -sSf localhost:8080/big | sha256sum & done; wait";
    assert_eq!(WORLD.host(together).run().succeeds(), sum.repeat(4));
}

#[test]
fn two_vms_listen_on_one_port_and_a_port_in_use_stops_a_start() {
    let first = server(&FIRESTEEL, &["-p", "8100-8101:80-81"]);
    let second =
        server(&FIRESTEEL, &["-p", "8100-8105:80", "-p", "0.0.0.0:8110:80", "-p", "[::1]:8110:80"]);
    assert_eq!(fetch("127.0.0.1:8100"), first.hostname());
    assert_eq!(
        [fetch("127.0.0.1:8102"), fetch("[::1]:8110")].concat(),
        second.hostname().repeat(2)
    );
    assert_eq!(WORLD.internet("curl -sSf 11.1.0.2:8110").run().succeeds(), second.hostname());
    assert!(WORLD.host("curl -sS 127.0.0.1:8101").run().stderr.contains("reset"));

    let again = || run(&["-p", "8100:80"], "echo started").run();
    let refused = again();
    assert!(refused.exits(125).contains("port 8100 of 127.0.0.1: it is in use"), "{refused:?}");
    drop(first);
    assert_eq!([again().succeeds(), again().succeeds()], ["started\n"; 2]);
}

#[test]
fn a_guests_loopback_is_not_published() {
    let vm = Vm::start_in(
        &FIRESTEEL,
        &["-p", "80"],
        "httpd -p 127.0.0.1:80; echo ready; exec sleep 3600",
    );
    vm.wait_for_log("ready");
    assert!(WORLD.host(&format!("curl -sS {}", vm.port("80"))).run().stderr.contains("reset"));
}

#[test]
fn each_client_of_a_udp_port_gets_its_own_answer() {
    let script = "socat -d -d UDP-RECVFROM:53,fork PIPE 2>&1";
    let vm = Vm::start_image(&FIRESTEEL, Image::NETWORK, &["-p", "5353:53/udp"], script);
    vm.wait_for_log("receiving on");
    let ask = "exec 3<>/dev/udp/127.0.0.1/5353 4<>/dev/udp/127.0.0.1/5353
        echo one >&3; head -n 1 <&3; echo two >&4; head -n 1 <&4; echo three >&3; head -n 1 <&3";
    assert_eq!(WORLD.host(ask).run().succeeds(), "one\ntwo\nthree\n");
}

#[test]
fn a_copy_gets_ports_of_its_own_and_a_sleeper_gets_its_own_back() {
    let vm = server(&FIRESTEEL, &["-p", "0.0.0.0::80"]);
    let (place, copy) = (vm.port("80"), vm.fork());
    assert!(copy.port("80").starts_with("127.0.0.1:"));
    assert_eq!(fetch(&copy.port("80")), copy.hostname());
    let chosen = vm.copies(&["fork", "-p", "8200:80", &vm.name]).remove(0);
    assert_eq!(fetch("127.0.0.1:8200"), chosen.hostname());
    vm.ok(&["sleep"]);
    assert_eq!(vm.ok(&["port"]), "");
    vm.ok(&["wake"]);
    assert_eq!(fetch(&place), vm.hostname());
}

#[test]
#[ignore = "under emulation it takes minutes"]
fn thousands_of_closed_connections_leave_room_for_more() {
    let server =
        Vm::start_image(&FIRESTEEL, Image::PEER, &["-p", "8300:80"], "/peer serve 0.0.0.0:80");
    server.wait_for_log("ready");
    let client = Vm::start_image(&FIRESTEEL, Image::PEER, &["--allow-private", "host:8300"], IDLE);
    for _ in 0..4 {
        client.sh("/peer calls host.firesteel.internal:8300 500");
    }
}

#[test]
fn the_vsock_socket_reaches_the_workloads_ports_and_not_the_agent() {
    let folder = FIRESTEEL.scratch();
    let path = folder.path().join("v.sock");
    let flags = ["--net", "none", "--vsock", path.to_str().unwrap()];
    let vm = Vm::start_image(&FIRESTEEL, Image::PEER, &flags, "/peer serve 52");
    vm.wait_for_log("ready");
    assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    let call = |request: &str| {
        let mut socket = UnixStream::connect(&path).unwrap();
        socket.set_read_timeout(Some(std::time::Duration::from_secs(180))).unwrap();
        socket.write_all(request.as_bytes()).unwrap();
        BufReader::new(socket)
    };
    let (mut reader, mut greeting) = (call("CONNECT 52\ndown 1\n"), String::new());
    reader.read_line(&mut greeting).unwrap();
    greeting.strip_prefix("OK ").unwrap().trim_end().parse::<u32>().unwrap();
    assert_eq!(io::copy(&mut reader, &mut io::sink()).unwrap(), (1 << 20) + 5);
    for request in ["CONNECT 53\n", "CONNECT 1\n", "HELLO 52\n"] {
        assert_eq!(io::read_to_string(call(request)).unwrap(), "", "{request}");
    }
    assert!(run(&flags, "true").run().exits(125).contains("cannot listen"));
    drop(vm);
    assert!(!path.exists());
}
