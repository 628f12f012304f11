//! The life of a stack.

use firesteel_testkit::Registry;

use crate::workplace::Workplace;

#[test]
fn each_condition_holds_its_dependants_back() {
    let file = "services:
          db:
            <<: *idle
            command: sh -c 'sleep 2; mkdir /www; echo ready >/www/index.html; exec httpd -f -h /www'
            healthcheck: {test: wget -qO- localhost, start_period: 1h, start_interval: 100ms}
          job:
            <<: *idle
            command: wget -qO- db
            depends_on: {db: {condition: service_healthy}}
          web:
            <<: *idle
            depends_on: {job: {condition: service_completed_successfully}, db: {condition: service_started}}
          extra: {<<: *idle, profiles: [more]}";
    let script = "up --wait; cut -d- -f4- log; states; c logs; c ls | grep $N | tr -s ' ' | cut -d' ' -f2,3
        c stop 2>&1 | cut -d- -f4-; c start web 2>/dev/null; states; c down 2>/dev/null; states; own network";
    let expected = "db-1: started\njob-1: started\nweb-1: started\ndb=running job=exited web=running\njob-1 | ready
exited(1), running(2)\nweb-1: stopped\ndb-1: stopped\ndb=running job=exited web=running\n\n\n";
    assert_eq!(Workplace::new().stack(file, script), expected);
}

#[test]
fn a_second_up_makes_anew_only_what_has_changed() {
    let file = r#"services:
          a: {<<: *idle, environment: [V], volumes: [/anonymous]}
          b: *idle
          c: {<<: *idle, depends_on: {a: {condition: service_started, restart: true}}}"#;
    let script = r#"V=1 up; inside a 'echo kept >/anonymous/file; echo lost >/file'; ids >first
        fs fork --name ${N}alone ${N}s-b-1; V=1 up; ids | cmp - first; grep -c running log
        V=2 up; sort log | cut -d- -f4- | xargs; inside a 'echo $V; cat /anonymous/file; [ ! -e /file ]'
        V=2 up --scale b=3; c ps -q b | wc -l; inside c 'nslookup -type=a b' | grep -c ^Name:
        V=2 up; c ps -q b | wc -l; sed -i '/^  b:/d' compose.yaml; V=2 up; grep -c remove-orphans log
        V=2 up --remove-orphans; states; c down -v 2>/dev/null; own volume"#;
    let expected =
        "3\na-1: removed a-1: started a-1: stopped b-1: running c-1: started c-1: stopped
2\nkept\n3\n3\n1\n1\na=running c=running\n\n";
    assert_eq!(Workplace::new().stack(file, script), expected);
}

#[test]
fn a_dependency_that_never_gets_healthy_is_named_and_nothing_is_left_running() {
    let file = "services:
          db:
            <<: *idle
            volumes: ['data:/data']
            healthcheck: {test: echo not yet; false, interval: 50ms, retries: 2}
          web: {<<: *idle, depends_on: {db: {condition: service_healthy}}}
        volumes: {data: null}";
    let place = Workplace::new();
    let reason =
        "line 7: services.web: it depends on db: $Ns-db-1 is unhealthy: exit code 1: not yet";
    place.fails(&place.project(file, "up"), reason);
    assert_eq!(place.stack(file, "states; own volume"), "db=exited\ns_data\n");
    let failing = "services:
          job: {<<: *idle, command: 'false'}
          web: {<<: *idle, depends_on: {job: {condition: service_completed_successfully}}}";
    place.fails(&place.project(failing, "up"), "$Ns-job-1 has ended with exit code 1");
}

#[test]
fn what_cannot_work_is_refused_by_its_line_and_key() {
    let (place, taken) = (Workplace::new(), std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    let ports = format!("ports: ['{}:80']", taken.local_addr().unwrap().port());
    for (line, reason) in [
        (&*ports, "line 6: services.a.ports: cannot publish 80/tcp"),
        ("devices: [/dev/dri]", "line 6: services.a.devices is not supported"),
        ("network_mode: host", "line 6: services.a.network_mode is not supported"),
        ("restart: sometimes", "line 6: services.a.restart: "),
        ("depends_on: {b: {condition: service_healthy}}", "b has no health check"),
        ("volumes: [{type: bind, source: ./none, target: /n}]", "services.a.volumes: cannot share"),
        ("networks: [theirs]", "firesteel network create theirs"),
    ] {
        let file = format!(
            "services:\n  b: *idle\n  a:\n    <<: *idle\n    {line}\nnetworks: {{theirs: {{external: true}}}}"
        );
        place.fails(&place.project(&file, "up"), reason);
        assert_eq!(place.stack(&file, "c ps -q"), "", "{line}");
    }
    let idle = "services:\n  a: {<<: *idle, cap_add: [ALL]}";
    assert_eq!(
        place.stack(idle, "up; grep -c 'line 3: services.a.cap_add has no effect' log"),
        "1\n"
    );
}

#[test]
fn ctrl_c_stops_in_reverse_order_with_each_services_signal() {
    let file = r#"x-polite: &polite
          image: busybox
          stop_signal: SIGUSR1
          stop_grace_period: 10m
          command: sh -c 'trap "echo bye; exit" USR1; echo hello; sleep 3600 & wait'
        services:
          first: *polite
          second: {<<: *polite, depends_on: [first]}"#;
    let script = r#"set -m; firesteel compose up >out 2>log & both() { [[ $(grep -c hello out) == 2 ]]; }; eventually both
        kill -INT $!; wait $! || echo $?; grep bye out; grep stopped log | cut -d- -f4-; states"#;
    let expected = "130\nsecond-1 | bye\nfirst-1  | bye\nsecond-1: stopped\nfirst-1: stopped\nfirst=exited second=exited\n";
    assert_eq!(Workplace::new().stack(file, script), expected);
}

#[test]
fn an_attached_up_can_end_with_one_service() {
    let file = "services:\n  db: *idle\n  test: {<<: *idle, command: sh -c 'echo tested; exit 4'}";
    let script = "for _ in 1 2; do c up --exit-code-from test 2>log || echo $?; done; states";
    assert_eq!(
        Workplace::new().stack(file, script),
        "test-1 | tested\n4\ntest-1 | tested\n4\ndb=exited test=exited\n"
    );
}

#[test]
fn images_are_built_when_missing_or_asked_for_and_pulled() {
    let registry = Registry::start();
    let pulled = registry.push(&firesteel_testkit::Image::BUSYBOX.layout(), "pulled:1");
    let file = format!(
        "services:
          base: {{build: {{dockerfile_inline: \"FROM busybox\\nCOPY word /\"}}, scale: 0}}
          app:
            stop_grace_period: 0s
            command: sleep 3600
            build: {{context: app, args: {{A: given}}, secrets: [key], additional_contexts: {{base: 'service:base'}}}}
          other: {{<<: *idle, image: '{pulled}'}}
        secrets: {{key: {{environment: N}}}}"
    );
    let script = format!(
        r#"mkdir app; echo one >word
        printf 'FROM base\nARG A\nRUN --mount=type=secret,id=key,required echo $A >>/word' >app/Dockerfile
        c pull 2>log; firesteel images | grep -c {}
        up; echo two >word; up; inside app 'cat /word'; c build 2>log; up; inside app 'cat /word'
        echo six >word; up --build; inside app 'cat /word'; c config --services | xargs"#,
        registry.host
    );
    assert_eq!(
        Workplace::new().stack(&file, &script),
        "1\none\ngiven\ntwo\ngiven\nsix\ngiven\napp base other\n"
    );
}

#[test]
fn checks_and_restarts_go_on_after_up_has_returned() {
    let file = "services:
          a:
            <<: *idle
            restart: always
            healthcheck: {test: [CMD, test, -e, /well], interval: 100ms}";
    let script = r#"up; ids >first; shows() { c ps | grep -qF "$1"; }
        eventually shows '(unhealthy)'; inside a 'touch /well; killall sleep' 2>/dev/null || true
        restarted() { c ps --json | grep -q '"restarts": 1'; }; eventually restarted
        eventually shows '(healthy)'; c restart 2>log; ids | cmp - first; states"#;
    assert_eq!(Workplace::new().stack(file, script), "a=running\n");
}
