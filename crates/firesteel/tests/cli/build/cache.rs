//! Which steps run again.

use crate::workplace::Workplace;

#[test]
fn a_step_runs_again_only_if_its_inputs_have_changed() {
    let file = "FROM busybox
        ARG V=1
        COPY a /
        RUN cat /a >/c
        COPY b /";
    let script = r#"echo $N >a; echo 1 >b; build; cp id first; ran | wc -l
        build; cmp id first; ran; echo touched; touch a b; build; ran
        echo edited; echo 2 >b; build; ran; echo mode; chmod +x b; build; ran
        echo argument; build --build-arg V=2; ran; echo proxy; build --build-arg HTTP_PROXY=x; ran
        echo back; echo 1 >b; chmod -x b; build; cmp id first; build --no-cache; ran | wc -l"#;
    let expected = "3\ntouched\nedited\nCOPY b /\nmode\nCOPY b /\nargument\nRUN cat /a >/c\nCOPY b /\nproxy\nback\n3\n";
    assert_eq!(Workplace::new().with(file, script), expected);
}

#[test]
fn an_edit_that_keeps_the_size_and_the_time_is_seen() {
    let script = r#"for word in one two six; do echo $word >a; touch -d 2020-01-01 a; build; it 'cat /a'; done"#;
    assert_eq!(Workplace::new().with("FROM busybox\nCOPY a /", script), "one\ntwo\nsix\n");
}

#[test]
fn copy_from_a_stage_is_cached_by_content() {
    let file = "FROM busybox AS maker
        COPY input /
        RUN head -n 1 /input >/product
        FROM busybox
        COPY --from=maker /product /
        RUN cat /product >/final";
    let script = r#"printf '%s\n' $N 1 >input; build; printf '%s\n' $N 2 >input; build; ran
        echo other $N >input; build; it 'cut -c 1-5 /final'"#;
    let expected = "COPY input /\nRUN head -n 1 /input >/product\nother\n";
    assert_eq!(Workplace::new().with(file, script), expected);
}

#[test]
fn an_interrupted_build_leaves_the_cache_sound() {
    let file = "FROM busybox
        RUN echo $N >/first
        RUN --mount=type=cache,id=$N,target=/c echo half >/second; \\
            [ -e /c/again ] || { touch /c/again; sync; echo waiting $(hostname); sleep 3600; }; echo whole >/second";
    let script = r#"firesteel build . 2>log & until grep -q 'waiting build' log; do kill -0 $!; sleep 0.1; done
        kill -KILL $!; build; ran | cut -c 1-11; it 'cat /second'"#;
    assert_eq!(Workplace::new().with(file, script), "RUN --mount\nwhole\n");
}
