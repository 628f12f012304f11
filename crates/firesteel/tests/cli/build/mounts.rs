//! `RUN --mount` and `RUN --network`.

use firesteel_testkit::{Firesteel, Image, User};

use crate::workplace::Workplace;

#[test]
fn a_cache_lasts_between_builds_and_is_in_no_layer() {
    let file = "FROM busybox
        USER app
        RUN --mount=type=cache,id=$N,target=/c,uid=1000 echo once >>/c/count; cp /c/count /tmp";
    let script = "build; build --no-cache; it 'cat /tmp/count; [ ! -e /c ]'";
    assert_eq!(Workplace::new().with(file, script), "once\nonce\n");
}

#[test]
fn binds_show_files_and_keep_no_change() {
    let file = "FROM busybox AS other
        RUN echo staged >/made
        FROM busybox
        RUN --mount=source=src,target=/ro --mount=source=src,target=/rw,rw \\
            --mount=from=other,source=/made,target=/etc/made --mount=type=tmpfs,target=/t,size=1m \\
            ! touch /ro/new && echo more >>/rw/a && cat /ro/a /rw/a /etc/made >/out && ! head -c 2m /dev/zero >/t/x
        RUN --network=none ls /sys/class/net >>/out";
    let script = "mkdir src; echo a >src/a; build; it 'cat /out'; cat src/a
        echo b >src/a; build; it 'head -n 1 /out'";
    assert_eq!(Workplace::new().with(file, script), "a\na\nmore\nstaged\nlo\na\nb\n");
}

#[test]
fn a_secret_is_readable_in_its_step_and_stored_nowhere() {
    let firesteel = Firesteel::private(User::Ordinary);
    let file = "FROM busybox
        RUN --mount=type=secret,id=file --mount=type=secret,id=word,env=WORD --mount=type=secret,id=absent \\
            { cat /run/secrets/file; echo $WORD; } | tee /dev/stderr | sha256sum >/sum; stat -c %a /run/secrets/* >/modes
        RUN [ ! -e /run ] && [ -z \"$WORD\" ]";
    let script = r#"word=$(head -c 15 /dev/urandom | base32); echo "file$word" >key
        W=$word build --secret id=file,src=key --secret id=word,env=W
        [[ $(it 'cat /sum') == $(printf 'file%s\n%s\n' $word $word | sha256sum) ]]; it 'cat /modes'
        W=new build --secret id=file,src=id --secret id=word,env=W; ran
        find $FIRESTEEL_HOME log -type f | while read -r path; do
            tar -cSPf - "$path" --warning=none | grep -ac $word || true; done | sort -u"#;
    assert_eq!(Workplace::of(&firesteel).with(file, script), "400\n0\n");
}

#[test]
fn a_step_can_use_the_ssh_agent_but_not_change_it() {
    let place = Workplace::new();
    place.firesteel.load(Image::NETWORK);
    // Message 11 asks for the keys, and 19 would remove them all.
    let file = r#"FROM debian-network
        RUN --mount=type=ssh for kind in 23 13; do \
            printf "\0\0\0\1\\$kind" | socat -t 60 - UNIX:$SSH_AUTH_SOCK; done | grep -ac $N >/keys"#;
    let script = r#"ssh-keygen -q -t ed25519 -N '' -C $N -f key
        ssh-agent -D -a agent >/dev/null & trap "kill $!" EXIT; until [[ -S agent ]]; do sleep 0.02; done
        export SSH_AUTH_SOCK=agent; ssh-add -q key; build --ssh default; top; it 'cat /keys'; ssh-add -l | wc -l"#;
    assert_eq!(place.with(file, script), "keys\n1\n1\n");
}
