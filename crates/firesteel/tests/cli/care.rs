//! Health checks, restarts, ulimits and sysctls.

use crate::workplace::Workplace;

/// `has NAME TEXT` looks at what `inspect` says.
const HAS: &str = r#"has() { [[ $(firesteel inspect $N$1) == *"$2"* ]]; }"#;

#[test]
fn the_verdict_follows_the_check_and_a_copy_keeps_it() {
    let script = r#"idle a --health-cmd 'cat /well' --health-interval 100ms --health-retries 2
        eventually has a '"unhealthy"'; has a "exit code 1: cat: can't open '/well'"
        within a 'touch /well'; eventually has a '"healthy"'; firesteel ps | grep ${N}a | grep -c '(healthy)'
        fs fork --name ${N}b ${N}a; has b '"healthy"'; within b 'rm /well'; eventually has b '"unhealthy"'
        fs stop -t 0 ${N}a; has a '"health": null'
        idle c --health-cmd 'sleep 3600' --health-interval 50ms --health-timeout 100ms --health-retries 1
        eventually has c 'it timed out'
        idle d --health-cmd 'echo >>/tries; false' --health-start-period 1h --health-start-interval 50ms
        within d 'until [ "$(cat /tries | wc -l)" -gt 4 ]; do sleep 0.1; done'; has d '"starting"'"#;
    assert_eq!(Workplace::new().ok(&format!("{HAS}\n{script}")), "1\n");
}

#[test]
fn an_images_own_check_runs_unless_it_is_left_out() {
    let script = r#"build; fs run -d --name ${N}a ${N}it; eventually has a '"healthy"'
        fs run -d --name ${N}b --no-healthcheck ${N}it; has b '"health": null'"#;
    let (place, file) = (
        Workplace::new(),
        "FROM busybox\nHEALTHCHECK --interval=50ms CMD [\"true\"]\nCMD sleep 3600",
    );
    place.with(file, &format!("{HAS}\n{script}"));
    place.fails("once --health-interval 1s true", "--health-cmd");
}

#[test]
fn a_vm_restarts_as_its_policy_says_and_not_after_a_stop() {
    let script = r#"start() { fs run -d --name $N$1 --restart $2 busybox sh -c "echo >>/runs; wc -l </runs; $3"; }
        start a on-failure:2 'exit 3'; firesteel logs -f ${N}a | xargs; has a '"restarts": 2'
        start b on-failure '[ $(wc -l </runs) = 2 ]'; firesteel logs -f ${N}b | xargs
        start c always true; eventually has c '"restarts": 2'; fs stop -t 0 ${N}c
        firesteel logs -f ${N}c >/dev/null; has c '"stopped"'; has c '"restarting": false'"#;
    assert_eq!(Workplace::new().ok(&format!("{HAS}\n{script}")), "1 2 3\n1 2\n");
}

#[test]
fn a_copy_restarts_after_a_sleep_and_a_crash_of_its_kernel() {
    let script = r#"idle a --restart unless-stopped; fs fork --name ${N}b ${N}a; fs sleep ${N}b
        within b 'echo kept >/file; sync'; within b 'reboot -f' 2>/dev/null || true
        eventually has b '"restarts": 1'; eventually within b 'cat /file'"#;
    assert_eq!(Workplace::new().ok(&format!("{HAS}\n{script}")), "kept\n");
}

#[test]
fn ulimits_and_sysctls_hold_for_every_process() {
    let place = Workplace::new();
    let script =
        "idle a --ulimit nofile=100:200 --ulimit memlock=-1 --sysctl net.core.somaxconn=77 -u app
        within a 'ulimit -n; ulimit -Hn; ulimit -l; sysctl -n net.core.somaxconn'";
    assert_eq!(place.ok(script), "100\n200\nunlimited\n77\n");
    place.fails("once --sysctl net.nothing=1 true", "/proc/sys/net/nothing");
    place.fails("once --ulimit nofile=2:1 true", "above its hard one");
}
