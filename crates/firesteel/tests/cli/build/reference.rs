//! The same Dockerfiles through buildah must give the same files and settings.

use firesteel_testkit::{Firesteel, Image, User};
use serde_json::Value;

use crate::workplace::Workplace;

/// Each starts at a line `## NAME`. A line `# differs: TEXT` passes over the lines that have the text.
const CASES: &str = include_str!("../../samples/dockerfiles.txt");

const CONTEXT: &str = r#"mkdir -p c/{src/{lib,empty},docs,'odd dir'}; cd c
    echo main >src/main.c; echo util >src/lib/util.c; echo head >src/lib/util.h; echo read >docs/README.md
    echo skip >docs/skip.log; echo keep >docs/keep.log; echo a >'odd dir/a b'; echo ü >größe; echo dot >.hidden
    printf '#!/bin/sh\necho ran\n' >run.sh; chmod 755 run.sh; chmod 600 src/main.c; chmod 750 src/lib
    ln -s lib/util.c src/link; ln -s /nowhere src/dangling; ln -s docs manual
    tar -czf pack.tgz --owner=7 --group=8 src; tar -cjf pack.tbz --owner=0 --group=0 docs
    printf '**/*.log\n!docs/keep.log\n' >.dockerignore"#;

const BUILDAH: &str = r#"export BUILDAH_ISOLATION=chroot
    buildah() { command buildah --root $PWD/store --runroot $PWD/run --storage-driver vfs "$@"; }
    describe() {
        umoci unpack --rootless --image $1:it $1/out; skopeo inspect --config --raw oci:$1:it; echo
        cd $1/out/rootfs; find . -mindepth 1 -printf '%p %y %m %l' \( -type f -printf ' %n' -o -true \) -printf '\n'
        find . -type f -exec sha256sum {} +; getfattr -hRd -e hex . | paste -sd ' ' | sed 's/# file: /\n/g'
    }"#;

/// The settings, and a line for each fact of each file. Owners are among the extended attributes.
fn facts(description: &str, case: &str) -> Vec<String> {
    let (config, files) = description.split_once('\n').unwrap();
    let config: Value = serde_json::from_str(config).unwrap();
    let mut facts = Vec::from_iter(files.lines().map(|line| line.trim().to_owned()));
    facts.push(format!("author {}", config["author"]));
    for (name, value) in config["config"].as_object().unwrap() {
        match value {
            Value::Array(items) if name == "Env" => {
                facts.extend(items.iter().map(|it| format!("Env {it}")))
            }
            _ if value.is_null() || *value == serde_json::json!({}) => {}
            _ => facts.push(format!("{name} {value}")),
        }
    }
    let passed = Vec::from_iter(case.lines().filter_map(|line| line.strip_prefix("# differs: ")));
    facts.retain(|fact| !fact.is_empty() && !passed.iter().any(|text| fact.contains(text)));
    facts.sort();
    facts
}

#[test]
fn files_and_settings_equal_buildahs() {
    let place = Workplace::of(Firesteel::shared(User::Current));
    let base = Image::BUSYBOX.layout();
    place.ok(&format!(
        "{BUILDAH}\ncp -r {} base; buildah tag $(buildah pull -q oci:base) busybox\n{CONTEXT}",
        base.display()
    ));
    let (cases, mut differences) = (Vec::from_iter(CASES.split("\n## ").skip(1)), Vec::new());
    for (name, case) in cases.iter().map(|case| case.split_once('\n').unwrap()) {
        std::fs::write(place.folder.path().join("Dockerfile"), case).unwrap();
        let flags = "-q --build-arg GIVEN=outside -f Dockerfile";
        let both = place.ok(&format!(
            "{BUILDAH}\nchmod -Rf u+rwX ours theirs || true; rm -rf ours theirs
            fs build {flags} -o ours.tar c; skopeo copy -q --insecure-policy oci-archive:ours.tar oci:ours:it
            buildah bud {flags} --pull-never --identity-label=false --no-hosts --format docker -t it c >&2
            buildah push -q --disable-compression it oci:theirs:it
            (describe ours); echo =====; (describe theirs)"
        ));
        let [ours, theirs] =
            <[&str; 2]>::from(both.split_once("=====\n").unwrap()).map(|it| facts(it, case));
        // Buildah leaves its mount points behind.
        let litter = [
            "./dev ",
            "./proc ",
            "./sys ",
            "./run ",
            "/etc/hostname",
            "/etc/hosts",
            "/etc/resolv.conf",
        ];
        let only_ours =
            ours.iter().filter(|it| !theirs.contains(it)).map(|it| format!("{name}: ours {it}"));
        let only_theirs = theirs
            .iter()
            .filter(|it| !ours.contains(it) && !litter.iter().any(|end| it.contains(end)));
        differences.extend(only_ours.chain(only_theirs.map(|it| format!("{name}: theirs {it}"))));
    }
    place.ok(&format!("{BUILDAH}\nbuildah rmi --all --force >&2"));
    assert!(cases.len() >= 20 && differences.is_empty(), "{:.4000}", differences.join("\n"));
}
