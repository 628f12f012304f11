//! What a Dockerfile says, and what is said of one that is wrong.

use serde_json::{Value, json};

use crate::workplace::Workplace;

#[test]
fn heredocs_reach_the_shell_untouched_and_files_expanded() {
    let file = r#"FROM busybox
        ARG A=outer
        RUN <<EOF
        A=inner; echo "${A} \${B} # $((1 + 1))" >/run.txt
        # a comment, and a line that ends in a backslash
        echo one \
        two >>/run.txt
        EOF
        COPY <<EOF <<'RAW' /made/
        ${A} \${B}
        EOF
        ${A} \${B}
        RAW
        RUN <<SCRIPT
        #!/bin/awk -f
        BEGIN { print "awk" >"/awk.txt" }
        SCRIPT
        RUN cat <<ONE >/one && cat <<-TWO >/two
        $A
        ONE
        	tabbed
        	TWO"#;
    let seen = Workplace::new().with(file, "build; it 'cat /run.txt /made/* /awk.txt /one /two'");
    assert_eq!(seen, "inner ${B} # 2\none two\nouter ${B}\n${A} \\${B}\nawk\nouter\ntabbed\n");
}

#[test]
fn settings_follow_buildkit() {
    let file = r#"ARG TOP=top
        FROM busybox AS base
        ONBUILD ENV TRIGGERED=yes
        FROM base
        ENV BEFORE=${TOP:-unseen}
        ARG TOP TARGETPLATFORM
        ENV AFTER=${TOP/o/i} ON=$TARGETPLATFORM
        ENTRYPOINT ["echo"]
        HEALTHCHECK --interval=2s --retries=5 CMD true"#;
    let config = Workplace::new().with(file, "build --label a=b; config");
    let mut config = serde_json::from_str::<Value>(&config).unwrap()["config"].take();
    config["Env"].as_array_mut().unwrap().remove(0);
    let expected = json!({
        "Env": ["TRIGGERED=yes", "BEFORE=unseen", "AFTER=tip", "ON=linux/amd64"],
        "Entrypoint": ["echo"],
        "Labels": {"a": "b"},
        "Healthcheck": {"Test": ["CMD-SHELL", "true"], "Interval": 2_000_000_000_u64, "Retries": 5},
    });
    assert_eq!(config, expected);
}

#[test]
fn a_file_as_people_save_it_gives_the_same_image() {
    let file = "FROM busybox
        ENV GRÜSSE=\"grüß dich\" \\
            B=$N
        COPY größe.txt /
        RUN <<EOF
        echo \"$GRÜSSE\" >/out
        EOF";
    let script = r#"echo 1 >größe.txt; build; cp Dockerfile clean; cat id
        sed 's/$/\r/' clean >Dockerfile; build; cat id
        { printf '\xef\xbb\xbf'; cat clean; } >Dockerfile; build; cat id
        sed -E 's/^(FROM|ENV|COPY|RUN)/\L&/' clean >Dockerfile; build; cat id"#;
    let ids = Workplace::new().with(file, script);
    assert_eq!(ids, ids.split_inclusive('\n').next().unwrap().repeat(4));
}

#[test]
fn an_error_gives_the_file_the_line_and_the_cause() {
    let place = Workplace::new();
    for (lines, reason) in [
        ("COPPY a b", "Dockerfile: line 2: "),
        ("COPY --wrong a b", "--wrong"),
        ("\nRUN --network=host true", "line 3: "),
        ("COPY missing /", "line 2: COPY missing /: missing is not in the context"),
        ("COPY --chown=nemo <<A /\nA", "/etc/passwd has no nemo"),
        ("RUN <<EOF\ntrue", "EOF"),
        ("RUN --mount=type=secret,id=key,required true", "--secret id=key"),
    ] {
        place.fails(&place.beside(&format!("FROM busybox\n{lines}"), "build"), reason);
    }
    let failing = place.beside("FROM busybox\nRUN echo $((6 * 7))nd >&2; exit 7", "build -q");
    place.fails(&failing, " 42nd\n");
    place.fails(
        &failing,
        "line 2: RUN echo $((6 * 7))nd >&2; exit 7: the command failed with exit code 7",
    );
}

#[test]
fn check_plans_with_no_image_and_no_vm() {
    let file =
        "FROM nowhere.invalid/a AS used\nRUN false\nFROM scratch AS unused\nFROM used\nUSER app";
    let expected = "   1 FROM nowhere.invalid/a AS used\n   2 RUN false\n   4 FROM used AS stage-2\n   5 USER app\n";
    assert_eq!(Workplace::new().with(file, "firesteel build --check ."), expected);
}

#[test]
fn stages_run_side_by_side_and_only_if_needed() {
    let file = "FROM busybox AS a
        RUN echo began $N; exec sleep 3600
        FROM busybox AS unneeded
        RUN echo never
        FROM busybox AS b
        RUN echo began b $N; exit 3
        FROM scratch
        COPY --from=a /bin /
        COPY --from=b /bin /";
    // One after the other, the first would never end. The failure of the second ends it.
    let place = Workplace::new();
    let script = "not build 2>/dev/null; not grep never log; tail -n 1 log";
    assert!(place.with(file, script).ends_with("the command failed with exit code 3\n"));
}

#[test]
fn debug_opens_a_shell_where_the_step_failed() {
    let file = "FROM busybox\nWORKDIR /w\nENV A=b\nRUN echo left >trace; false";
    let script = "echo 'cat trace; echo $A' | not firesteel build --debug . 2>log";
    assert_eq!(Workplace::new().with(file, script), "left\nb\n");
}

#[test]
fn a_context_can_come_on_standard_input_or_by_name() {
    let file = "FROM base\nCOPY --from=extra note /\nCOPY own /";
    let script = r#"mkdir extra; echo noted >extra/note; echo own >own
        others='--build-context base=docker-image://busybox --build-context extra=extra'
        tar -cz Dockerfile own | fs build -q -t ${N}it $others -; it 'cat /note /own'
        printf 'FROM busybox\nCOPY <<A /a\nalone\nA' | fs build -q -t ${N}it -; it 'cat /a'
        printf 'FROM busybox\nCOPY own /b' | build -f -; it 'cat /b'
        firesteel run --rm --dockerfile Dockerfile $others cat /own"#;
    assert_eq!(Workplace::new().with(file, script), "noted\nown\nalone\nown\nown\n");
}
