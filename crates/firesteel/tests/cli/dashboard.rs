//! `firesteel tui`, in tmux.

use firesteel_testkit::{Firesteel, User};

use crate::workplace::Workplace;

const WORDS: &str = r#"export LC_ALL=C.UTF-8 SHELL=/bin/sh
    t() { tmux -S socket -f /dev/null "$@"; }
    has() { grep -qE -- "$1" <(t capture-pane -p); }
    sees() { eventually has "$1" || { t capture-pane -p >&2; false; }; }"#;

#[test]
fn it_shows_vms_and_works_on_them_and_no_log_drives_the_terminal() {
    let firesteel = Firesteel::private(User::Ordinary);
    let place = Workplace::of(&firesteel);
    let step = |script: &str| place.ok(&format!("{WORDS}; {script}"));
    place.fails("firesteel tui", "needs a terminal");
    step(
        r#"fs run -d --name first busybox sh -c 'printf "\033]2;taken\007\033[2J\033[31mplain \302\233 text\n"; exec sleep 3600'
        fs template create warm --image busybox; fs pool set warm 3
        t new-session -d -x 110 -y 30 'firesteel tui; echo "ended with $?"; sleep 1000'
        sees 'first +running +busybox +[0-9]+% +[0-9.]+ ?[KM]iB'; sees 'warm +. of 3 ready'; sees 'plain +text'
        not grep taken <(t display-message -p '#{pane_title}'); not grep -F $'\e[31m' <(t capture-pane -pe)"#,
    );
    step("t send-keys s; sees 'saved as first-'; firesteel snapshot ls | grep first-");
    step("t send-keys f; sees '└ first-.* running'; t send-keys Down; sees 'Log of first-'");
    step(
        "t send-keys Enter; sees '/ #'; t send-keys 'touch /mark; exit' Enter; sees 'the shell in first-'",
    );
    step(
        "fs exec $(firesteel ps -q | head -1) ls /mark; t send-keys d; sees y/n; t send-keys n; sees 'kept first-'",
    );
    step("t send-keys d; sees y/n; t send-keys y; sees 'deleted first-'; sees 'VMs: 1'");
    assert_eq!(
        step(
            "t send-keys q; sees 'ended with 0'; t kill-server; firesteel ps -aq | wc -l; fs rm -f first"
        ),
        "1\n"
    );
}
