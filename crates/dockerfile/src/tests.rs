//! The reader against BuildKit's own test files, and the planner against its documented behaviour.

use std::fs;
use std::path::PathBuf;

use anyhow::Result;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use crate::expand::{Expander, Variables};
use crate::lines::{self, Line};
use crate::*;

/// The files belong to others, and so lie beside the checkout or nowhere.
fn corpus() -> Option<PathBuf> {
    let folder =
        PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("../../../shared/corpus/dockerfile");
    if !folder.exists() {
        eprintln!("skipped: there is no {}", folder.display());
    }
    folder.exists().then_some(folder)
}

/// The form of the files called `result`.
fn dump(line: &Line, escape: char) -> Result<String> {
    let rest = &*line.rest;
    let command = |text: &str| {
        anyhow::Ok(
            words::json(text)?.unwrap_or(Vec::from_iter((!text.is_empty()).then(|| text.into()))),
        )
    };
    let arguments: Vec<String> = match &*line.keyword {
        "RUN" | "CMD" | "ENTRYPOINT" | "SHELL" => command(rest)?,
        "ADD" | "COPY" | "VOLUME" => words::list(rest)?,
        "FROM" | "EXPOSE" => rest.split_whitespace().map(String::from).collect(),
        "ARG" => words::quoted_words(rest, escape).into_iter().map(String::from).collect(),
        "ENV" | "LABEL" => {
            let sign = if words::quoted_words(rest, escape)[0].contains('=') { "=" } else { "" };
            words::pairs(rest, escape)?
                .into_iter()
                .flat_map(|(name, value)| [name, value, sign].map(String::from))
                .collect()
        }
        "ONBUILD" => {
            return Ok(format!("(onbuild {})", dump(&Line::new(0, rest, escape), escape)?));
        }
        _ if rest.is_empty() => Vec::new(),
        "HEALTHCHECK" => {
            [vec![words::split_first(rest).0.into()], command(words::split_first(rest).1)?].concat()
        }
        _ => vec![rest.into()],
    };
    let quoted = |all: &[String]| {
        Vec::from_iter(all.iter().map(|it| json!(it).to_string().replace("\\u00", "\\x"))).join(" ")
    };
    let flags = (!line.flags.is_empty()).then(|| format!("[{}]", quoted(&line.flags)));
    let parts = [
        Some(line.keyword.to_lowercase()),
        flags,
        (!arguments.is_empty()).then(|| quoted(&arguments)),
    ];
    Ok(format!("({})", Vec::from_iter(parts.into_iter().flatten()).join(" ")))
}

#[test]
fn buildkits_files_are_read_as_it_reads_them() {
    let Some(corpus) = corpus() else { return };
    for case in fs::read_dir(corpus.join("testfiles")).unwrap() {
        let [text, result] = ["Dockerfile", "result"]
            .map(|name| fs::read_to_string(case.as_ref().unwrap().path().join(name)).unwrap());
        let (lines, escape) = lines::split(&text).unwrap();
        let dumped = Vec::from_iter(lines.iter().map(|line| dump(line, escape).unwrap()));
        assert_eq!(dumped.join("\n"), result.trim_end(), "{case:?}");
    }
    for case in fs::read_dir(corpus.join("testfiles-negative")).unwrap() {
        let text = fs::read(case.as_ref().unwrap().path().join("Dockerfile")).unwrap();
        let error = Dockerfile::parse(&text).err().unwrap();
        assert!(
            ["no FROM", "NAME=VALUE", "only strings"]
                .iter()
                .any(|it| format!("{error:#}").contains(it)),
            "{case:?}"
        );
    }
}

#[test]
fn buildkits_words_are_expanded_as_it_expands_them() {
    let Some(corpus) = corpus() else { return };
    let given = [("PWD", "/home"), ("SHELL", "bash"), ("KOREAN", "한국어"), ("NULL", "")];
    let variables = Variables::from(given.map(|(name, value)| (name.into(), value.into())));
    for row in fs::read_to_string(corpus.join("envVarTest"))
        .unwrap()
        .lines()
        .filter(|row| row.starts_with(['A', 'U']))
    {
        let [_, word, answer] = Vec::from_iter(row.split('|').map(str::trim))[..] else {
            panic!("{row}")
        };
        assert_eq!(
            Expander { variables: &variables, escape: '\\' }
                .word(word)
                .as_deref()
                .unwrap_or("error"),
            answer,
            "{row}"
        );
    }
    let mut variables = Variables::new();
    for row in fs::read_to_string(corpus.join("wordsTest"))
        .unwrap()
        .lines()
        .filter(|row| !row.starts_with('#'))
    {
        if let Some((name, value)) = row.strip_prefix("ENV ").and_then(|pair| pair.split_once('='))
        {
            variables.insert(name.into(), value.into());
        } else if let Some((text, answer)) = row.split_once('|') {
            let words = Expander { variables: &variables, escape: '\\' }.words(text.trim());
            assert_eq!(
                words.map_or("error".into(), |words| words.join(",")),
                answer.trim_start(),
                "{row}"
            );
        }
    }
}

/// `base` is an image, `unknown` would have to be downloaded, and `extra` is a context.
struct Known;

impl Outside for Known {
    fn is_context(&self, name: &str) -> bool {
        name == "extra"
    }

    fn config(&mut self, name: &str) -> Result<Option<Value>> {
        let settings = json!({ "Env": ["PATH=/bin", "B=base"], "Cmd": ["sh"], "OnBuild": ["LABEL trigger=$B"] });
        Ok((name != "unknown")
            .then(|| if name == "base" { json!({ "config": settings }) } else { json!({}) }))
    }
}

fn plan(text: &str) -> Result<Plan> {
    let request = Request {
        target: None,
        arguments: [("GIVEN", "given"), ("SPARE", "")].map(|(a, b)| (a.into(), b.into())).into(),
    };
    Dockerfile::parse(text.as_bytes())?.plan(&request, &mut Known)
}

fn settings(text: &str) -> Value {
    plan(text).unwrap().config["config"].take()
}

fn last_action(text: &str) -> Action {
    plan(text).unwrap().stages.pop().unwrap().steps.pop().unwrap().action
}

#[test]
fn patterns_trim_and_replace() {
    let variables = Variables::from([("V".into(), "fé.tar.gz*".into())]);
    let expand = |text| Expander { variables: &variables, escape: '\\' }.word(text).unwrap();
    let texts = [
        "${V#*.}",
        "${V##*.}",
        "${V%.*}",
        "${V%%.*}",
        "${V%\\*}",
        "${V/./-}",
        "${V//./-}",
        "${V/?./}",
        "${V#x}",
    ];
    let answers = [
        "tar.gz*",
        "gz*",
        "fé.tar",
        "fé",
        "fé.tar.gz",
        "fé-tar.gz*",
        "fé-tar-gz*",
        "ftar.gz*",
        "fé.tar.gz*",
    ];
    assert_eq!(texts.map(expand), answers);
}

#[test]
fn an_argument_is_seen_only_where_it_is_declared() {
    let text = "ARG A=global GIVEN=no\nARG I=ba${X:-se}\nFROM $I AS one\nLABEL before=$A$GIVEN\nARG A GIVEN TARGETOS\nFROM one\nLABEL after=$A-$GIVEN-$TARGETOS-$I";
    assert_eq!(
        settings(text)["Labels"],
        json!({ "trigger": "base", "before": "", "after": "global-given-linux-" })
    );
    assert_eq!(plan(text).unwrap().unused, ["SPARE"]);
    assert_eq!(
        settings("FROM base\nARG A=1\nENV B=new C=$B$A")["Env"],
        json!(["PATH=/bin", "B=new", "C=base1"])
    );
}

#[test]
fn an_entrypoint_clears_only_an_inherited_command() {
    assert_eq!(settings("FROM base\nENTRYPOINT [\"a\"]")["Cmd"], Value::Null);
    assert_eq!(settings("FROM base AS a\nCMD b\nFROM a\nENTRYPOINT a")["Cmd"], Value::Null);
    assert_eq!(
        settings("FROM base\nSHELL [\"x\"]\nCMD b $B\nENTRYPOINT a")["Cmd"],
        json!(["x", "b $B"])
    );
}

#[test]
fn a_run_gets_its_heredoc_untouched_and_a_copy_gets_it_expanded() {
    let body = "\t# no comment \\\n\n${B} \\${B} '$B'\n";
    let Action::Run(run) = last_action(&format!("FROM base\nRUN <<END\n{body}END")) else {
        panic!()
    };
    assert_eq!(run.argv, ["/bin/sh", "-c", body]);
    let Action::Run(run) = last_action(&format!("FROM base\nRUN cat << 'END' >f\n{body}END"))
    else {
        panic!()
    };
    assert_eq!(run.argv[2], format!("cat << 'END' >f\n{body}END"));
    let Action::Copy(copy) =
        last_action(&format!("FROM base\nCOPY <<-A <<'B' /d/\n{body}\tA\n{body}B"))
    else {
        panic!()
    };
    let text =
        |name: &str, content: &str| Item::Text { name: name.into(), content: content.into() };
    assert_eq!(copy.items, [text("A", "# no comment \n\nbase ${B} 'base'\n"), text("B", body)]);
}

#[test]
fn only_the_stages_that_are_needed_are_planned() {
    let text = "FROM base AS a\nFROM base AS idle\nFROM base AS extra\nFROM base AS b\nFROM A\nCOPY --from=extra x y\nRUN --mount=from=3,target=/b x";
    assert!(plan(text).unwrap().stages.iter().map(|stage| &stage.name).eq(["a", "b", "stage-4"]));
    assert!(plan("FROM unknown\nEXPOSE ${PORT:?}").is_ok());
}

#[test]
fn an_error_has_its_line_and_its_cause() {
    for (line, cause) in [
        ("FORM a", "no instruction"),
        ("COPY --fast a b", "--fast is not supported"),
        ("COPY a", "a source and a destination"),
        ("COPY --from=$A a b", "no variable"),
        ("COPY --from=0 a b", "depends on itself"),
        ("COPY --chmod=9 a b", "no mode"),
        ("ADD --checksum=sha256:0 a b", "for one URL"),
        ("RUN --device=x a", "not supported"),
        ("RUN --network=host a", "not supported"),
        ("RUN --mount=type=cache,target=/a,from=b a", "from is not supported"),
        ("RUN --mount=type=bind a", "needs a target"),
        ("RUN <<END", "no line with just END"),
        ("ENV A=\"${B:?is wanted}\"", "B: is wanted"),
        ("ENV A='b", "not closed"),
        ("EXPOSE 70000", "is not PORT"),
        ("STOPSIGNAL LOUD", "LOUD"),
        ("HEALTHCHECK --interval=soon CMD a", "takes a time"),
        ("ONBUILD FROM a", "cannot take FROM"),
        ("FROM --platform=linux/s390x a", "not for linux/s390x"),
    ] {
        let error = format!("{:#}", plan(&format!("FROM a\n\n# note\n{line}")).unwrap_err());
        assert!(error.starts_with("line 4: ") && error.contains(cause), "{line}: {error}");
    }
    assert!(
        plan("# syntax=other/frontend\nFROM a")
            .unwrap_err()
            .to_string()
            .starts_with("line 1: the frontend")
    );
    let doubling = format!("FROM a\nENV A=xx\n{}", "ENV A=$A$A\n".repeat(60));
    assert!(format!("{:#}", plan(&doubling).unwrap_err()).contains("limit of 128 KiB"));
}

#[test]
fn symbolic_modes_are_those_of_chmod() {
    let apply = |(text, old, is_folder): (&str, _, _)| {
        text.parse::<Mode>().unwrap().applied_to(old, is_folder)
    };
    let cases = [
        ("u=rwX,go=rX", 0o600, false),
        ("u=rwX,go=rX", 0, true),
        ("+x", 0o640, false),
        ("g=u-w,o+t", 0o700, true),
    ];
    assert_eq!(cases.map(apply), [0o644, 0o755, 0o751, 0o1750]);
}

const SAMPLE: [&str; 7] = [
    "FROM base",
    "ENV É=ü \\\n  # note\n  C=d",
    "COPY <<END /é\n$É\nEND",
    "RUN a \\\n\n b",
    "WORKDIR /a b",
    "ONBUILD RUN <<A\nx\nA",
    "CMD [\"a\"]",
];

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, failure_persistence: None, ..Default::default() })]

    #[test]
    fn the_way_in_which_a_file_was_saved_changes_nothing(lower: [bool; 7], mark: bool, end in "\r|\r\n|\n", last: bool) {
        let lines = SAMPLE.iter().zip(lower).map(|(line, lower)| match line.split_once(' ') {
            Some((keyword, rest)) if lower => format!(" {}\t{rest}", keyword.to_lowercase()),
            _ => line.to_string(),
        });
        let text = format!("{}{}{}", if mark { "\u{feff}" } else { "" }, Vec::from_iter(lines).join("\n"), if last { "\n" } else { "" });
        prop_assert_eq!(plan(&text.replace('\n', &end)).unwrap(), plan(&SAMPLE.join("\n")).unwrap());
    }

    #[test]
    fn any_text_gives_a_plan_or_an_error_with_its_line(
        text in r#"((RUN|COPY|ADD|ENV|ARG|FROM|EXPOSE|ONBUILD|HEALTHCHECK) (--mount=|--from=|--chmod=|<<|\$\{|[-aé ,=:/*#%}"'\\\[\]\n])*\n){0,3}"#,
    ) {
        if let Err(error) = plan(&format!("FROM base\n{text}")) {
            prop_assert!(error.to_string().starts_with("line "), "{error:#}");
        }
    }

    #[test]
    fn quoted_text_comes_through_whole(text in "[^\0\r\n]{0,20}") {
        let escaped = text.replace('\\', "\\\\").replace('"', "\\\"").replace('$', "\\$");
        prop_assert_eq!(&settings(&format!("FROM a\nLABEL k=\"{escaped}\" other=1"))["Labels"]["k"], &json!(text));
    }
}
