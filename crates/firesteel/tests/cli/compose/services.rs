//! What the keys of a service come to in its VM.

use crate::workplace::Workplace;

#[test]
fn a_process_gets_what_the_file_says() {
    let file = r#"services:
          a:
            image: busybox
            stop_grace_period: 0s
            entrypoint: [sleep]
            command: ["3600"]
            user: app
            working_dir: /tmp
            hostname: own
            container_name: ${N}named
            environment: {A: grüß dich}
            env_file: variables
            extra_hosts: ["far:11.0.0.1"]
            dns_search: own.test
            ulimits: {nofile: {soft: 100, hard: 200}}
            sysctls: {net.core.somaxconn: 77}
            read_only: true
            tmpfs: /run
            cpus: 1.5
            mem_limit: 128m
            secrets: [plain, {source: passed, target: /other, uid: "1000", mode: 0400}]
            configs: [inline]
          roomy: {<<: *idle}
        secrets: {plain: {file: secret}, passed: {environment: WORD}}
        configs: {inline: {content: "${WORD}s\n"}}"#;
    let script = r#"echo B=b >variables; echo WORD=word >.env; echo hush >secret; up
        within named 'echo $(id -un) $PWD $(hostname) $A $B $(ulimit -n) $(sysctl -n net.core.somaxconn) $(nproc)
            grep far /etc/hosts; grep search /etc/resolv.conf; cat /run/secrets/plain /inline /other; stat -c " %u %a" /other
            touch /run/x; grep -c " / .* ro," /proc/mounts'
        megabytes() { inside $1 "free -m | awk '/Mem:/ { print \$2 }'"; }
        (($(megabytes a) > 128 && $(megabytes a) < 200 && $(megabytes roomy) > 900))"#;
    let expected = "app /tmp own grüß dich b 100 77 2\n11.0.0.1\tfar\nsearch own.test\nhush\nwords\nword 1000 400\n1\n";
    assert_eq!(Workplace::new().stack(file, script), expected);
}

#[test]
fn services_find_each_other_only_on_their_own_networks() {
    let file = "x-web: &web
          <<: *idle
          command: sh -c 'mkdir /www; echo $$COMPOSE >/www/index.html; exec httpd -f -h /www'
          healthcheck: {test: wget -qO- localhost, start_period: 1h, start_interval: 100ms}
        services:
          front_end: {<<: *web, environment: {COMPOSE: front}, networks: [outer], ports: [80]}
          middle: {<<: *idle, networks: [outer, inner], links: ['back:linked']}
          back:
            <<: *web
            environment: {COMPOSE: $COMPOSE_PROJECT_NAME}
            networks: {inner: {aliases: [alias], ipv4_address: 10.77.0.2}}
        networks: {outer: null, inner: {internal: true, ipam: {config: [{subnet: 10.77.0.0/24}]}}}";
    let script = "up --wait; of other up --wait back; curl -sS $(c port front_end 80)
        inside middle 'for name in front_end back alias linked 10.77.0.2; do wget -qO- $name; done' | sed s/$N// | xargs
        not inside front_end 'wget -qO- 10.77.0.2' 2>/dev/null; firesteel inspect ${N}s-back-1 | grep -c nothing.invalid";
    assert_eq!(Workplace::new().stack(file, script), "front\nfront s s s s\n1\n");
}

#[test]
fn run_starts_what_it_needs_and_passes_streams_and_the_exit_code() {
    let file = "services:
          db: {<<: *idle, volumes: ['data:/data']}
          tool: {<<: *idle, profiles: [tools], depends_on: [db], volumes: ['data:/mnt'], environment: {A: a}}
        volumes: {data: null}";
    let script = r#"up; ids >first; inside db 'echo held >/data/file'
        echo piped | c run --rm -e B=b tool sh -c 'echo $A $B; cat - /mnt/file; echo lent >>/mnt/file; exit 3' 2>log || echo $?
        inside db 'tail -n 1 /data/file'; ids | cmp - first; c down 2>log
        c run --no-deps --entrypoint 'head -n 1' tool /mnt/file 2>log; states"#;
    assert_eq!(
        Workplace::new().stack(file, script),
        "a b\npiped\nheld\n3\nlent\nheld\ntool=exited\n"
    );
}
