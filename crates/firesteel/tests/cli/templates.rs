//! `firesteel template`

use firesteel_testkit::Image;

use crate::workplace::Workplace;

#[test]
fn a_template_is_built_once_and_saved_when_it_is_ready() {
    let script = r#"make() {
            firesteel template create $N$1 --image busybox -e 'ODD=a "b" $c \d' -w /work -u app --setup "echo $N >/made; echo \$ODD >>/made" \
                --start 'sleep 2; cat /proc/sys/kernel/random/uuid >/dev/shm/ready; sleep 3600' --ready '[ -s /dev/shm/ready ]' "${@:2}"
        }
        make a >a 2>log & make b >b 2>>log; wait $!; cmp a b; grep -c RUN log
        make a 2>&1 | cmp - a
        for name in a b; do fs template run --name $N$name $N$name; within $name 'cat /dev/shm/ready' >$name; done; cmp a b
        within a 'tail -1 /made; echo "$ODD"; pwd; whoami'
        snapshot=$(firesteel template inspect ${N}a | grep -o 'template-[0-9a-f]*')
        fs template rm ${N}a; fs snapshot inspect $snapshot
        make b -m 300m 2>/dev/null >b; not fs snapshot inspect $snapshot 2>/dev/null; fs template rm ${N}b"#;
    assert_eq!(Workplace::new().ok(script), "1\na \"b\" $c \\d\na \"b\" $c \\d\n/work\napp\n");
}

#[test]
fn one_that_fails_says_why_and_leaves_nothing() {
    let place = Workplace::new();
    for (flags, reason) in [
        ("--setup 'exit 4'", "exit code 4"),
        ("--start 'echo because; exit 5' --ready false", "exit code 5: because"),
        ("--ready 'echo not yet; false' --ready-timeout 3s", "not ready within 3s"),
    ] {
        place.fails(&format!("firesteel template create ${{N}}a --image busybox {flags}"), reason);
    }
    place.fails("firesteel template inspect ${N}a", "no template");
    place.fails("firesteel template create ${N}a", "python");
    place.ok("not grep template- <(firesteel ps -a)");
}

/// Debian's packages stand in for the images that they name.
#[test]
fn ready_made_ones_start_their_languages() {
    let place = Workplace::new();
    for (image, name, kind, command) in [
        (Image::PYTHON, "python:3.13-slim", "python", "python3 -V"),
        (Image::LANGUAGES, "node:24-slim", "node", "node -v"),
        (Image::LANGUAGES, "golang:1", "go", "go version"),
    ] {
        let script = format!(
            "fs tag {} {name}; fs template create {kind}; fs template run --name ${{N}}{kind} {kind}
            within {kind} '{command} >&2; pwd'; fs template rm {kind}; fs rmi {name}",
            place.firesteel.load(image)
        );
        assert_eq!(place.ok(&script), "/workspace\n");
    }
}
