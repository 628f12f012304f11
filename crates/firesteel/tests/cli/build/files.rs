//! What ends up in a layer.

use crate::workplace::Workplace;

#[test]
fn a_runs_layer_holds_exactly_what_it_changed() {
    let place = Workplace::new();
    let base = "FROM busybox\nRUN mkdir -p /w/old /w/gone; cd /w; touch old/a gone/b owned kept";
    let change =
        "RUN cd /w; mv old new; rm -r gone; chown 12:34 owned; echo h >h1; ln h1 h2; cat kept";
    let seen = place
        .with(&format!("{base}\n{change}"), "build; top; it 'stat -c %u:%g:%h /w/owned /w/h2'");
    assert_eq!(seen, "w/ w/.wh.gone w/h1 w/h2 w/new/ w/new/a w/.wh.old w/owned\n12:34:1\n0:0:2\n");
    let idle = "FROM busybox
        RUN --mount=type=cache,target=/a/b --mount=type=tmpfs,target=/etc/c --mount=target=/d \\
            --mount=type=secret,id=s touch /a/b/1 /etc/c/2 /dev/shm/3; cat /etc/hosts /etc/resolv.conf";
    assert_eq!(place.with(idle, "s=1 build --secret id=s; top"), "\n");
}

#[test]
fn extended_attributes_survive_copy_and_run() {
    let file = "FROM busybox AS first
        COPY marked /
        RUN echo more >>/marked
        FROM scratch
        COPY --from=first /marked /";
    let script = "echo $N >marked; setfattr -n user.mark -v here marked; build; saved
        cat saved/blobs/sha256/* | grep -ao 'xattr.user.mark=.*'";
    assert_eq!(Workplace::new().with(file, script), "xattr.user.mark=here\n");
}

#[test]
fn new_folders_get_their_owners_as_with_buildkit() {
    let file = "FROM busybox
        COPY --chown=app:staff a /home/new/deep/
        USER app
        WORKDIR /home/work/here";
    let script =
        "touch a; build; it 'cd /home; stat -c %n=%u:%g . new new/deep new/deep/a work work/here'";
    let expected = ".=0:0\nnew=1000:50\nnew/deep=1000:50\nnew/deep/a=1000:50\nwork=1000:1000\nwork/here=1000:1000\n";
    assert_eq!(Workplace::new().with(file, script), expected);
}

#[test]
fn copy_takes_what_its_flags_and_the_ignore_file_choose() {
    let place = Workplace::new();
    place.ok("mkdir -p src/{a,b}/deep; touch keep.txt drop.txt src/{a,b}/{x.go,x.md,deep/y.go}");
    for (line, expected) in [
        ("COPY --parents src/*/x.go /o/", "o/ o/src/ o/src/a/ o/src/a/x.go o/src/b/ o/src/b/x.go"),
        ("COPY --parents src/./a/**/y.go /o/", "o/ o/a/ o/a/deep/ o/a/deep/y.go"),
        ("COPY --exclude=*.md --exclude=deep src/a /o", "o/ o/x.go"),
        ("COPY --link --chmod=u=rwx,go= keep.txt /tmp/", "tmp/ tmp/keep.txt"),
        ("COPY none* keep.txt /tmp", "tmp/ tmp/keep.txt"),
    ] {
        assert_eq!(place.with(&format!("FROM busybox\n{line}"), "build; top").trim(), expected);
    }
    let script = r"printf '**\n!./keep.txt\n' >.dockerignore; build; top";
    assert_eq!(place.with("FROM scratch\nCOPY . /", script), "keep.txt\n");
}

#[test]
fn add_unpacks_archives_by_their_content() {
    let script = "for kind in gzip bzip2 xz zstd cat; do echo $kind >$kind; tar -c $kind | $kind >$kind.a; done
        echo plain | gzip >not.tar.gz; build; it 'cat /o/[bcgxz]*; zcat /o/not.tar.gz'";
    let seen = Workplace::new().with("FROM busybox\nADD *.a not.tar.gz /o/", script);
    assert_eq!(seen, "bzip2\ncat\ngzip\nxz\nzstd\nplain\n");
}

#[test]
fn nothing_leads_out_of_the_context() {
    let place = Workplace::new();
    place.ok("mkdir c; echo private >secret; ln -s ../secret c/up; ln -s $PWD/secret c/whole; ln -s .. c/out");
    for line in [
        "COPY ../secret /",
        "COPY up /",
        "COPY whole /",
        "COPY out/secret /",
        "ADD out/../secret /",
        "RUN --mount=source=up,target=/s cat /s",
    ] {
        let script = place.beside(&format!("FROM busybox\n{line}"), "fs build -f Dockerfile c");
        place.fails(
            &script,
            if line.starts_with("RUN") { "to mount" } else { "is not in the context" },
        );
    }
    let script = "fs build -q -t ${N}it -f Dockerfile c; top; not grep -ra private saved";
    assert_eq!(place.with("FROM scratch\nCOPY . out/s* /", script), "out up whole\n");
}
