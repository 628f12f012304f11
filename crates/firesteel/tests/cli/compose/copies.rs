//! Forks and snapshots of a whole stack.

use firesteel_testkit::{Image, tool};

use crate::workplace::Workplace;

#[test]
#[ignore = "under emulation it takes minutes"]
fn the_flask_example_forks_under_load_with_its_database_connection() {
    let place = Workplace::new();
    place.firesteel.load(Image::FLASK);
    let example = format!("{}/../../examples/compose/.", env!("CARGO_MANIFEST_DIR"));
    tool("cp").args(["-r", &example]).arg(place.folder.path()).run().succeeds();
    let script = r#"cat >compose.override.yaml <<'END'
services:
  db: {image: debian-flask}
  web: {build: {additional_contexts: {runtime: "docker-image://debian-flask"}}}
END
        WEB_PORT=0 up --wait; ask() { curl -sSf $(of $1 c port web 8000) "${@:2}"; }; url=$(c port web 8000)
        for n in {1..100000}; do curl -sSf $url -d load-$n >/dev/null; echo load-$n; [[ ! -e enough ]] || break; done >told &
        eventually grep -q load-10 told; cp told before; c fork --count 2 ${N}copy >/dev/null
        touch enough; wait $!
        for stack in s copy-1 copy-2; do ask $stack -d only-$stack >/dev/null; done
        for stack in s copy-1 copy-2; do ask $stack >rows; head -n $(wc -l <before) rows | cmp - before; grep only rows; done
        ask s | grep load | cmp - told
        of copy-1 c down 2>log; fs volume export ${N}copy-1_data -o data.ext4; e2fsck -fn data.ext4 >&2"#;
    assert_eq!(
        place.ok(&format!("{}\n{script}", super::WORDS)),
        "only-s\nonly-copy-1\nonly-copy-2\n"
    );
}

/// Each writer counts into a file of its own, and into one that both append to.
const WRITERS: &str = r#"services:
          job: {<<: *idle, command: sh -c 'echo once >>/v/job', volumes: ['both:/v']}
          writer:
            <<: *idle
            scale: 2
            volumes: ['both:/v']
            depends_on: {job: {condition: service_completed_successfully}}
            command: sh -ec 'exec 3>>/v/$$HOSTNAME; until [ -e /v/enough ]; do i=$$((i + 1)); echo $$i | tee -a /v/both >&3; done; touch /v/done-$$HOSTNAME; exec sleep 3600'
        volumes: {both: null}"#;

#[test]
fn a_stack_with_two_writers_on_one_volume_forks() {
    let script = r#"up; reach() { inside writer "until [ \$(cat /v/both | wc -l) -ge $1 ]; do sleep 0.1; done"; }
        reach 20; c fork ${N}copy >/dev/null; of copy states
        finish() {
            reach $(($(inside writer 'wc -l </v/both') + 10))
            inside writer "touch /v/enough /v/only-$1"'; until [ $(ls /v/done-* | wc -l) = 2 ]; do sleep 0.1; done 2>/dev/null
                cd /v; for file in ????????????; do seq $(wc -l <$file) | cmp - $file; done
                [ $(cat ???????????? | wc -l) = $(wc -l <both) ]; cat job; ls only-*'
        }
        finish s; of copy finish copy; of copy c down -v 2>log; own volume; own network"#;
    let expected = "job=exited writer=running writer=running\nonce\nonly-s\nonce\nonly-copy\ns_both\ns_default\n";
    assert_eq!(Workplace::new().stack(WRITERS, script), expected);
}

#[test]
fn a_stream_between_two_services_loses_no_byte_in_any_copy() {
    let file = "services:
          sink:
            <<: *idle
            command: sh -c 'nc -lp 9 -e sh -c \"tee /got | md5sum >/sum\"; exec sleep 3600'
          source:
            <<: *idle
            command: sh -c 'until nc sink 9 -e sh /send; do sleep 0.1; done; exec sleep 3600'
            configs: [send]
        configs: {send: {content: 'until [ -e /enough ]; do seq 20000; done'}}";
    let script = r#"up; inside sink 'until [ -s /got ]; do sleep 0.1; done'; c fork ${N}a >/dev/null; of a c fork ${N}b >/dev/null
        finish() {
            inside source 'touch /enough'
            inside sink 'until [ -s /sum ]; do sleep 0.1; done; for _ in $(seq $(grep -c ^1$ /got)); do seq 20000; done | md5sum | cmp - /sum'
        }
        finish; of a finish; of b finish"#;
    Workplace::new().stack(file, script);
}

#[test]
fn a_snapshot_restores_elsewhere_and_a_rollback_can_be_undone() {
    let file = "services:
          a: {<<: *idle, volumes: ['data:/data'], ports: [80], tmpfs: /ram}
          b: *idle
        volumes: {data: null}";
    let script = r#"put() { inside a "echo $1 | tee /data/f /ram/f >/f"; }; get() { inside a 'cat /data/f /ram/f /f' | xargs; }
        up; put one; port=$(c port a 80); c snapshot ${N}snap >/dev/null; put two
        of other c restore ${N}snap >/dev/null; of other get; [[ $(of other c port a 80) != $port ]]
        undo=$(c rollback ${N}snap); get; [[ $(c port a 80) == $port ]]; up; grep -c running log
        c rollback $undo >/dev/null; get; inside b 'ping -c 1 -W 60 a >/dev/null'
        c down 2>log; not c restore ${N}snap 2>log; grep -c "volume named ${N}s_data exists" log; states; own network
        c down -v 2>log; c restore ${N}snap >/dev/null; c restart 2>log; inside a 'cat /data/f'
        c snapshot --rm ${N}snap >/dev/null; firesteel snapshot ls -q | grep -c ${N}snap || true"#;
    let expected = "one one one\none one one\n2\ntwo two two\n1\n\nother_default\none\n0\n";
    assert_eq!(Workplace::new().stack(file, script), expected);
}

#[test]
fn a_folder_that_the_stack_writes_is_not_forked_unasked() {
    let file = "services:
          a: {<<: *idle, volumes: ['./work:/work']}
          b: {<<: *idle, volumes: ['./work:/work:ro']}";
    let place = Workplace::new();
    place.fails(&place.project(file, "up; c fork ${N}copy"), "--host-paths");
    let script =
        "c fork --host-paths copy ${N}copy >/dev/null; of copy inside a 'echo copy >/work/file'
        of copy inside b 'cat /work/file'; ls work; cat work.${N}copy/file; states";
    assert_eq!(place.stack(file, script), "copy\ncopy\na=running b=running\n");
    place.fails(
        &place.project(file, "c fork --host-paths ro ${N}copy"),
        "there is a stack $Ncopy already",
    );
}
