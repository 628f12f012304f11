//! What a guest finds in its machine.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::{Instance, Yard, boot_source, eventually, in_a_yard};

/// Our own VMM answers at this address, in a network that the test has made.
const METADATA: &str = "169.254.7.7";

pub fn add_network(vm: &mut Instance, version: &str) {
    vm.ok("PUT /network-interfaces/n", json!({ "iface_id": "n", "host_dev_name": "tap0", "guest_mac": "06:00:00:00:00:07", "mtu": 1400 }));
    vm.ok(
        "PUT /mmds/config",
        json!({ "network_interfaces": ["n"], "ipv4_address": METADATA, "version": version }),
    );
    vm.ok("PUT /vsock", json!({ "guest_cid": 42, "uds_path": "vsock" }));
}

pub fn set_network_up(vm: &mut Instance) {
    vm.sh(&format!(
        r#"ip link set eth0 up; ip address add 10.0.0.2/24 dev eth0; ip route add {METADATA} dev eth0; /peer serve 5 >/dev/null &
        ask() {{ printf "$1 HTTP/1.0\r\n$2\r\n" | nc {METADATA} 80 | tr -d '\r' | sed '1s/.* \([0-9]*\) .*/\1/; 2,/^$/d'; }}"#
    ));
}

/// In both directions, with more than fits any buffer.
pub fn use_vsock(yard: &Yard, vm: &mut Instance) {
    let mut stream = eventually(|| {
        let (mut stream, mut line) =
            (BufReader::new(UnixStream::connect(yard.path("vsock")).unwrap()), String::new());
        stream.get_mut().set_read_timeout(Some(Duration::from_secs(120))).unwrap();
        stream.get_mut().write_all(b"CONNECT 5\n").unwrap();
        let _ = stream.read_line(&mut line);
        line.starts_with("OK ").then_some(stream)
    });
    stream.get_mut().write_all(b"down 1\n").unwrap();
    assert_eq!(std::io::copy(&mut stream, &mut std::io::sink()).unwrap(), (1 << 20) + 5);

    let _ = std::fs::remove_file(yard.path("vsock_77"));
    let listener = UnixListener::bind(yard.path("vsock_77")).unwrap();
    let served = std::thread::spawn(move || {
        let (mut caller, _) = listener.accept().unwrap();
        caller.read_exact(&mut vec![0; 5 + (1 << 20)]).and_then(|()| caller.write_all(b"done\n"))
    });
    vm.sh("/peer up 77 1 && ! /peer up 78 1 2>/dev/null");
    served.join().unwrap().unwrap();
}

fn use_metadata(vm: &mut Instance) {
    vm.ok("PUT /mmds", json!({ "a": { "b": "c", "d": {}, "e": 1 }, "long": "x".repeat(20000) }));
    let refused = [
        ("'GET /a'", 401),
        (r"'GET /a' 'X-metadata-token: AAAA\r\n'", 401),
        ("'PUT /latest/api/token'", 400),
        (r"'PUT /latest/api/token' 'X-metadata-token-ttl-seconds: 21601\r\n'", 400),
        (
            r"'PUT /latest/api/token' 'X-metadata-token-ttl-seconds: 9\r\nX-Forwarded-For: a\r\n'",
            400,
        ),
        ("'PUT /a'", 404),
        ("'POST /a'", 405),
    ];
    for (request, status) in refused {
        assert_eq!(vm.sh(&format!("ask {request} | head -n 1")), status.to_string(), "{request}");
    }
    vm.sh(r#"t="X-metadata-token: $(ask 'PUT /latest/api/token' 'X-aws-ec2-metadata-token-ttl-seconds: 900\r\n' | tail -n 1)\r\n""#);
    assert_eq!(vm.sh(r#"ask 'GET //a/' "$t""#), "200 b d/ e");
    assert_eq!(vm.sh(r#"ask 'GET /a/e' "${t}Accept: application/json\r\n""#), "200 1");
    assert_eq!(
        vm.sh(r#"for path in a/e none; do ask "GET /$path" "$t" | head -n 1; done"#),
        "501 404"
    );
    assert_eq!(vm.sh(r#"ask 'GET /long' "$t" | wc -c"#), "20004");
}

#[test]
fn each_device_works() {
    in_a_yard(|yard| {
        yard.sh("truncate -s 1m one pmem; seq 1000000 >two");
        let mut vm = yard.ours();
        let slow = json!({ "ops": { "size": 1, "refill_time": 1000 } });
        vm.ok("PUT /machine-config", json!({ "vcpu_count": 2, "mem_size_mib": 161, "smt": true }));
        vm.ok("PUT /drives/a", json!({ "drive_id": "a", "path_on_host": "one", "is_root_device": false, "is_read_only": true, "blk_size": 4096 }));
        vm.root();
        vm.ok("PUT /pmem/p", json!({ "id": "p", "path_on_host": "pmem" }));
        vm.ok("PUT /entropy", json!({}));
        vm.ok("PUT /balloon", json!({ "amount_mib": 4, "deflate_on_oom": true, "stats_polling_interval_s": 1, "free_page_reporting": true }));
        vm.ok("PUT /hotplug/memory", json!({ "total_size_mib": 256 }));
        vm.ok("PUT /metrics", json!({ "metrics_path": "metrics" }));
        add_network(&mut vm, "V2");
        vm.boot(boot_source(None));

        assert_eq!(vm.sh("cat /sys/devices/system/cpu/cpu0/topology/thread_siblings_list; head -c 9 /dev/hwrng | wc -c"), "0-1 9");
        assert_eq!(vm.sh("cd /sys/block/vdb; cat ro queue/logical_block_size queue/write_cache queue/discard_max_bytes"), "1 4096 write through 0");
        vm.sh("echo kept | dd of=/dev/pmem0 conv=fsync; echo written >/note; sync");
        assert_eq!(
            yard.sh("head -n 1 pmem; /sbin/debugfs -R 'cat note' root.ext4"),
            "kept\nwritten\n"
        );
        vm.ok(
            "PATCH /drives/a",
            json!({ "drive_id": "a", "path_on_host": "two", "rate_limiter": slow }),
        );
        let start = Instant::now();
        assert_eq!(vm.sh("until [ $(cat size) -gt 2048 ]; do :; done; dd if=/dev/vdb bs=4k count=5 iflag=direct 2>/dev/null | sed -n 3p"), "3");
        assert!(start.elapsed() > Duration::from_millis(2900));

        set_network_up(&mut vm);
        assert_eq!(
            vm.sh("cd /sys/class/net/eth0; ping -c 1 -W 60 10.0.0.1 >/dev/null && cat address mtu"),
            "06:00:00:00:00:07 1400"
        );
        use_metadata(&mut vm);
        use_vsock(yard, &mut vm);
        let long = "typed ".repeat(500);
        assert_eq!(vm.sh(&format!("echo {long}")), long.trim_end());

        eventually(|| {
            Some(vm.get("/balloon/statistics"))
                .filter(|it| it["actual_mib"] == 4 && it["total_memory"].as_u64() > Some(1))
        });
        vm.ok("PATCH /balloon", json!({ "amount_mib": 0 }));
        vm.ok("PATCH /hotplug/memory", json!({ "requested_size_mib": 32 }));
        eventually(|| {
            (vm.get("/hotplug/memory")["plugged_size_mib"] == 32
                && vm.get("/balloon/statistics")["actual_mib"] == 0)
                .then_some(())
        });

        writeln!(vm.console, "0 reboot -f").unwrap();
        vm.process.finish().succeeds();
        let lines = Vec::from_iter(
            yard.sh("cat metrics").lines().map(|line| serde_json::from_str::<Value>(line).unwrap()),
        );
        let sum = |group: &str, name: &str| {
            lines.iter().filter_map(|it| it[group][name].as_u64()).sum::<u64>()
        };
        assert!(
            sum("block_a", "read_count") >= 5
                && sum("block_a", "write_bytes") == 0
                && sum("net", "rx_bytes_count") > 20000
        );
    });
}

#[test]
fn debians_kernel_boots_with_a_disk_and_a_network_and_ends_at_ctrl_alt_del() {
    in_a_yard(|yard| {
        let mut vm = yard.ours();
        vm.ok(
            "PUT /machine-config",
            json!({ "vcpu_count": 1, "mem_size_mib": 256, "huge_pages": "Transparent" }),
        );
        vm.root();
        add_network(&mut vm, "V1");
        vm.ok("PUT /mmds", json!({ "a": "b" }));
        let parameters = "console=ttyS0 reboot=k panic=1 quiet cryptomgr.notests";
        vm.boot(json!({ "kernel_image_path": "vmlinuz", "initrd_path": "modules", "boot_args": parameters }));
        set_network_up(&mut vm);
        assert!(
            vm.sh("uname -r; grep '^/dev/vda / ext4' /proc/mounts; ping -c 1 -W 60 10.0.0.1")
                .contains("-cloud-amd64")
        );
        assert_eq!(vm.sh("ask 'GET /a'"), "200 b");
        vm.sh("devmem 0xc0000000 8 123");
        vm.ok("PUT /actions", json!({ "action_type": "SendCtrlAltDel" }));
        vm.process.finish().succeeds();
        yard.sh("grep 'Guest-boot-time = ' log");
    });
}
