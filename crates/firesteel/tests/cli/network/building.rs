//! What a build fetches, and whose rules hold for it.

use super::*;
use crate::workplace::Workplace;

/// `repository NAME SCRIPT` commits what the script makes, and offers it on every server.
const REPOSITORY: &str = r#"export GIT_CONFIG_COUNT=2 GIT_CONFIG_KEY_0=user.name GIT_CONFIG_VALUE_0=tests
    export GIT_CONFIG_KEY_1=user.email GIT_CONFIG_VALUE_1=tests@example.test
    repository() { (git init -qb main work/$1; cd work/$1; eval "$2"; git add --ignore-removal .; git commit -qm it
        git clone -q --bare . ../../web/$1.git; git -C ../../web/$1.git update-server-info); }
    submodule() { printf '[submodule "s"]\npath = sub\nurl = %s\n' $1 >.gitmodules
        git update-index --add --cacheinfo 160000,$(git -C ../$2 rev-parse HEAD),sub; }
"#;

fn publish(script: &str) -> String {
    WORLD.internet(&format!("{REPOSITORY}{script}")).run().succeeds()
}

#[test]
fn add_and_run_download_under_the_policy() {
    let sum = publish("echo fetched >web/added; sha256sum <web/added | head -c 64");
    WORLD.serve_on_host(7300, "busybox httpd -f -p 127.0.0.1:7300 -h web");
    let redirect = r"printf 'HTTP/1.0 302 Found\r\nLocation: http://127.0.0.1:7300/added\r\n\r\n' >moved
        socat TCP-LISTEN:7101,fork SYSTEM:'head -n 1 >/dev/null; cat moved'";
    WORLD.serve_on_internet(7101, redirect);
    let place = Workplace::of(&FIRESTEEL);
    let file = format!(
        "FROM busybox\nADD --checksum=sha256:{sum} http://web.example.test/added /d/\nRUN wget -qO /ran web/added"
    );
    assert_eq!(
        place.with(&file, "build; it 'cat /d/added /ran; stat -c %a /d/added'"),
        "fetched\nfetched\n600\n"
    );
    let wrong = format!("ADD --checksum=sha256:{} http://web.example.test/added /", "0".repeat(64));
    for (line, flags, reason) in [
        (&*wrong, "", "has the checksum"),
        ("ADD http://web.example.test/missing /", "", "404"),
        ("ADD http://127.0.0.1:7300/added /", "", "refused "),
        ("ADD http://web.example.test:7101/ /moved", "", "refused "),
        ("ADD http://web.example.test/added /", "--allow-only other.example.test", "refused "),
        ("ADD http://127.0.0.1:7300/a.git /", "", "refused "),
        ("RUN wget web/added", "--deny 11.2.0.1 --deny 2600:2::1", "refused tcp"),
        ("RUN wget 11.2.0.1/added", "--network none", "exit code 1"),
    ] {
        place.fails(
            &place.beside(&format!("FROM busybox\n{line}"), &format!("build {flags}")),
            reason,
        );
    }
    let own = "FROM busybox\nADD http://host.firesteel.internal:7300/added /";
    assert_eq!(place.with(own, "build --allow-private host:7300; it 'cat /added'"), "fetched\n");
}

#[test]
fn repositories_are_contexts_and_sources_with_their_submodules() {
    let commit = publish(
        r"repository library 'echo library >file'
        repository app 'submodule ../library.git library; mkdir part; echo part >part/file
            printf FROM\ busybox\\nCOPY\ .\ /app\\n | tee Dockerfile >part/Dockerfile'
        repository prying 'submodule http://127.0.0.1:7300/library.git library; echo FROM busybox >Dockerfile'
        repository local 'submodule $PWD/../library library; echo FROM busybox >Dockerfile'
        git -C work/app rev-parse HEAD",
    );
    WORLD.serve_on_internet(9418, "git daemon --export-all --base-path=web");
    let place = Workplace::of(&FIRESTEEL);
    let script = format!(
        "fs build -q -t ${{N}}it http://web.example.test/app.git; it 'ls -A /app | xargs; cat /app/sub/file'
        fs build -q -t ${{N}}it git://web.example.test/app.git#main:part; it 'cat /app/file'
        firesteel repo --rm --ref {} --subdir part git://web.example.test/app.git cat /app/file
        build; it 'cat /a/sub/file /b/.git/HEAD'",
        &commit[..8]
    );
    let file = "FROM busybox
        ADD git://web.example.test/app.git /a
        ADD --keep-git-dir=true http://web.example.test/app.git#main /b";
    let expected =
        format!(".gitmodules Dockerfile part sub\nlibrary\npart\npart\nlibrary\n{commit}");
    assert_eq!(place.with(file, &script), expected);
    place.fails("fs build http://web.example.test/prying.git", "refused ");
    place.fails("fs build http://web.example.test/local.git", "its submodule \"sub\"");
    place.fails("fs build git://web.example.test/app.git#nowhere", "nowhere");
}

#[test]
fn repo_finds_the_one_dockerfile_or_lists_the_several() {
    publish(
        r"repository one 'mkdir deep; echo found >deep/file; printf FROM\ busybox\\nCOPY\ file\ /\\nCMD\ cat\ /file >deep/Dockerfile'
        repository several 'mkdir a b; touch a/Dockerfile b/web.Dockerfile'",
    );
    let place = Workplace::of(&FIRESTEEL);
    assert_eq!(place.ok("firesteel repo --rm http://web.example.test/one.git"), "found\n");
    place.fails(
        "fs repo http://web.example.test/several.git",
        "\n  a/Dockerfile\n  b/web.Dockerfile",
    );
}

#[test]
fn a_dockerfile_gets_credentials_only_through_flags() {
    publish("repository private 'echo private >file'; echo /:x-access-token:token >private.conf");
    WORLD.serve_on_internet(7102, "busybox httpd -f -p 7102 -h web -c $PWD/private.conf");
    let place = Workplace::of(&FIRESTEEL);
    let file = "FROM busybox\nADD http://web.example.test:7102/private.git /p";
    let own = "mkdir -p own; export HOME=$PWD/own; echo default login x-access-token password token >own/.netrc";
    place.fails(&place.beside(file, &format!("{own}; build")), "could not read Username");
    let script = "GIT_AUTH_TOKEN=token build --secret id=GIT_AUTH_TOKEN; it 'cat /p/file'";
    assert_eq!(place.with(file, script), "private\n");

    let key = place.ok("ssh-keygen -q -t ed25519 -N '' -f key; cat key.pub");
    let server = format!(
        "mkdir -pm 700 root root/.ssh; echo '{}' >root/.ssh/authorized_keys; dropbearkey -t ed25519 -f host.key >&2
        unshare --mount sh -c 'mount --bind root /root; exec dropbear -FEs -r host.key -p 22'",
        key.trim()
    );
    WORLD.serve_on_internet(22, &server);
    let file = format!(
        "FROM busybox\nADD root@web.example.test:{}/web/private.git /s",
        WORLD.folder().display()
    );
    let agent = r#"ssh-agent -D -a agent >/dev/null & trap "kill $!" EXIT; until [[ -S agent ]]; do sleep 0.02; done
        export SSH_AUTH_SOCK=agent; ssh-add -q key; not build 2>/dev/null; grep -c -e '--ssh default' log
        build --ssh default; it 'cat /s/file'"#;
    assert_eq!(place.with(&file, agent), "1\nprivate\n");
}
