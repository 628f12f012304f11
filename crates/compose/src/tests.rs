use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::*;

/// Each case starts at `## NAME`, and each of its files at `#> PATH`. `#$ WORDS` gives flags.
const CASES: &str = include_str!("../samples/projects.txt");
const ENVIRONMENT: [(&str, &str); 3] = [("HOME", "/home/someone"), ("SET", "set"), ("EMPTY", "")];

fn folder(files: &str) -> (TempDir, PathBuf) {
    let top = TempDir::new().unwrap();
    let folder = top.path().canonicalize().unwrap().join("My Café.App");
    for file in format!("compose.yaml\n{files}").split("\n#> ") {
        let (name, text) = file.split_once('\n').unwrap();
        fs::create_dir_all(folder.join(name).parent().unwrap()).unwrap();
        fs::write(folder.join(name), format!("{text}\n")).unwrap();
    }
    (top, folder)
}

fn load(folder: &Path, flags: &[&str]) -> Result<Project> {
    let mut choice = Choice::default();
    for [flag, value] in flags.as_chunks().0 {
        match *flag {
            "-f" => choice.files.push(value.into()),
            "-p" => choice.name = Some((*value).into()),
            "--env-file" => choice.env_files.push(value.into()),
            _ => choice.profiles.push((*value).into()),
        }
    }
    let environment = ENVIRONMENT.map(|(name, value)| (name.into(), value.into())).into();
    choice.resolve(folder, &environment)?.unwrap().load(&[])
}

fn config(folder: &Path, flags: &[&str]) -> Result<Value> {
    load(folder, flags).map(|project| project.config(&Vec::from_iter(&project.enabled)))
}

/// `scripts/setup test` puts it there, if it can.
fn docker_compose() -> Option<PathBuf> {
    let home = || PathBuf::from(std::env::var_os("HOME").unwrap()).join(".cache");
    let cache = std::env::var_os("XDG_CACHE_HOME").map_or_else(home, PathBuf::from);
    let program = cache.join("firesteel/docker-compose/bin/docker-compose");
    if !program.exists() {
        eprintln!("skipped: there is no {}", program.display());
    }
    program.exists().then_some(program)
}

fn differences(way: &str, ours: &Value, theirs: &Value) -> Vec<String> {
    match (ours, theirs) {
        _ if ours == theirs => Vec::new(),
        (Value::Object(a), Value::Object(b)) => {
            let keys = std::collections::BTreeSet::from_iter(a.keys().chain(b.keys()));
            let missing = json!("(missing)");
            let of_key = |key| {
                differences(
                    &format!("{way}.{key}"),
                    a.get(key).unwrap_or(&missing),
                    b.get(key).unwrap_or(&missing),
                )
            };
            keys.into_iter().flat_map(of_key).collect()
        }
        _ => vec![format!("{way}: ours {ours}, theirs {theirs}")],
    }
}

fn compare(program: &Path, name: &str, folder: &Path, flags: &[&str]) -> Vec<String> {
    let mut command = Command::new(program);
    command
        .env_clear()
        .envs(ENVIRONMENT)
        .current_dir(folder)
        .args(flags)
        .args(["config", "--format", "json"]);
    let theirs = command.output().unwrap();
    match (config(folder, flags), serde_json::from_slice(&theirs.stdout)) {
        (Ok(ours), Ok(theirs)) => differences(name, &ours, &theirs),
        (ours, _) => vec![format!(
            "{name}: ours {:?}, theirs {}",
            ours.map(drop),
            String::from_utf8_lossy(&theirs.stderr)
        )],
    }
}

#[test]
fn the_public_files_read_as_in_docker_compose() {
    let corpus = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/corpus/compose");
    let (Some(program), Ok(entries)) =
        (docker_compose(), corpus.canonicalize().and_then(fs::read_dir))
    else {
        return eprintln!("skipped: it needs docker-compose and {}", corpus.display());
    };
    let folders =
        Vec::from_iter(entries.map(|entry| entry.unwrap().path()).filter(|it| it.is_dir()));
    let all = Vec::from_iter(
        folders.iter().flat_map(|it| compare(&program, &it.display().to_string(), it, &[])),
    );
    assert!(folders.len() == 39 && all.is_empty(), "{}", all.join("\n"));
}

#[test]
fn each_rule_of_merging_and_interpolation_is_docker_composes() {
    let Some(program) = docker_compose() else { return };
    let mut all = Vec::new();
    for (name, case) in CASES.split("\n## ").skip(1).map(|case| case.split_once('\n').unwrap()) {
        let flags = Vec::from_iter(
            case.lines().filter_map(|line| line.strip_prefix("#$ ")).flat_map(|it| it.split(' ')),
        );
        let (_keep, folder) = folder(case);
        all.extend(compare(&program, name, &folder, &flags));
        let ours = config(&folder, &flags).unwrap_or_default();
        fs::write(folder.join("again.yaml"), as_yaml(&ours)).unwrap();
        all.extend(differences(
            &format!("{name}, read again"),
            &config(&folder, &["-f", "again.yaml", "--profile", "*", "--env-file", "/dev/null"])
                .unwrap_or_default(),
            &ours,
        ));
    }
    assert!(all.is_empty(), "{}", all.join("\n"));
}

#[test]
fn variables_resolve_and_an_override_replaces_the_command() {
    let (_keep, folder) = folder(
        "services: {a: {extends: {file: x/one.yaml, service: b}, command: [old], environment: [SET, 'C=$B${A+y}']}}
#> compose.override.yaml\nservices: {a: {command: new}}
#> x/one.yaml\nservices: {b: {extends: {file: y/two.yaml, service: c}, volumes: ['./one:/one']}}
#> x/y/two.yaml\nservices: {c: {build: .}}
#> .env\nA=1\nB=x$A",
    );
    let service = config(&folder, &[]).unwrap()["services"]["a"].take();
    assert_eq!(service["environment"], json!({ "SET": "set", "C": "x1y" }));
    assert_eq!(service["command"], json!(["new"]));
    assert_eq!(service["build"]["context"], json!(folder.join("x/y")));
    assert_eq!(service["volumes"][0]["source"], json!(folder.join("x/one")));
}

#[test]
fn an_error_names_the_file_the_line_and_the_key() {
    for (lines, expected) in [
        ("    command: [a", "compose.yaml: line 5: "),
        ("\tuser: x", "compose.yaml: line 3: while scanning a plain scalar, found a tab"),
        ("    image: j", "line 4: image is given on line 3 already"),
        ("    imag: j", "line 4: services.a.imag: Compose has no such key"),
        ("    ports:\n      - 80\n      - 1:x", "line 6: services.a.ports.1: \"x\" is no port"),
        (
            "    user: ${WHO:?say who}",
            "line 4: services.a.user: the variable WHO needs a value: say who",
        ),
        ("    user: ${WHO", "line 4: services.a.user: a `${` is not closed"),
        ("    tty: maybe", "line 4: services.a.tty: \"maybe\" is not true or false"),
        ("    environment:\n      - A: b", "line 4: services.a.environment: write KEY=VALUE"),
        ("    depends_on: [b]", "line 4: services.a.depends_on.b: there is no service b"),
        (
            "    depends_on: [b]\n  b: {image: i, depends_on: [a]}",
            "line 5: services.b.depends_on: these depend on each other: a -> b -> a",
        ),
        ("    volumes: ['data:/d']", "line 4: services.a.volumes: data is not among the `volumes`"),
        ("    extends: a", "line 4: services.a.extends: it leads back to itself"),
        ("    env_file: none.env", "line 4: services.a.env_file: "),
        ("    env_file: e\n#> e\nA=1\nB='", "/e: line 2: a ' is not closed"),
        ("include: [compose.yaml]", "line 4: include: it leads back to itself"),
        ("  b: {}", "line 4: services.b: it has neither image nor build"),
    ] {
        let (_keep, folder) = folder(&format!("services:\n  a:\n    image: i\n{lines}"));
        let error = format!("{:#}", config(&folder, &[]).unwrap_err());
        assert!(error.contains(expected), "{lines}: {error}");
    }
}

#[test]
fn what_would_grow_without_bound_is_refused() {
    let aliases =
        String::from_iter((1..40).map(|n| format!("x-{n}: &a{n} [*a{0}, *a{0}]\n", n - 1)));
    let doublings = String::from_iter((1..40).map(|n| format!("V{n}=$V{0}$V{0}\n", n - 1)));
    for (files, expected) in [
        (format!("x-0: &a0 text\n{aliases}"), "over the limit of 64 MiB"),
        (format!("x: {}", "[".repeat(100) + &"]".repeat(100)), "deeper than the limit"),
        (format!("services: {{}}\n#> .env\nV0=text\n{doublings}"), "more than the limit of 64 MiB"),
        ("#".repeat(5 << 20), "over the limit of 4 MiB"),
    ] {
        let error = format!("{:#}", config(&folder(&files).1, &[]).unwrap_err());
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn files_from_windows_read_as_clean_ones() {
    let (_keep, folder) = folder(
        "services:\n  a:\n    image: i\n    command: >\n      echo\n      grüß $A\n#> .env\nA=é\nB='x\ny'",
    );
    let clean = config(&folder, &[]).unwrap();
    for file in ["compose.yaml", ".env"].map(|name| folder.join(name)) {
        fs::write(
            &file,
            format!("\u{feff}{}", fs::read_to_string(&file).unwrap().replace('\n', "\r\n")),
        )
        .unwrap();
    }
    assert_eq!(config(&folder, &[]).unwrap(), clean);
    assert_eq!(clean["services"]["a"]["command"], json!(["echo", "grüß", "é"]));
}

#[test]
fn a_key_that_a_vm_cannot_honour_is_named() {
    let (_keep, folder) = folder(
        "services:\n  a:\n    image: i\n    cap_add: [ALL]\n    pid: host\n    deploy: {replicas: 2}",
    );
    let project = load(&folder, &[]).unwrap();
    let remarks = project.remarks(&Vec::from_iter(&project.enabled));
    let [idle, fatal] = &remarks[..] else { panic!("there are {} remarks", remarks.len()) };
    assert!(!idle.is_fatal && idle.text.contains("line 4: services.a.cap_add has no effect"));
    assert!(fatal.is_fatal && fatal.text.contains("line 5: services.a.pid is not supported"));
}

fn any_value() -> impl Strategy<Value = Value> {
    let keys = "image|build|context|ports|target|volumes|type|source|depends_on|links|networks|deploy|secrets|labels|extends|service|external|environment|env_file|healthcheck|test|a";
    let scalar = prop_oneof![
        Just(Value::Null),
        any::<i8>().prop_map(Value::from),
        "[a1:/$={}~.é -]{0,6}".prop_map(Value::from)
    ];
    scalar.prop_recursive(4, 24, 4, move |inner| {
        let entries = prop::collection::vec((keys, inner.clone()), 0..4);
        prop_oneof![
            prop::collection::vec(inner, 0..3).prop_map(Value::from),
            entries.prop_map(Value::from_iter)
        ]
    })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 1000, ..Default::default() })]

    #[test]
    fn any_text_survives_being_printed_and_read(text in "[ -~\n\té]{0,12}|[-+0-9._xeo]{1,5}") {
        let service = json!({ "image": "i", "environment": { "A": text.replace('$', "$$") } });
        let (_keep, folder) = folder(&as_yaml(&json!({ "services": { "a": service } })));
        let project = load(&folder, &[]).unwrap();
prop_assert_eq!(&project.model.services["a"].environment["A"], &Some(text));
    }

    #[test]
    fn any_tree_is_read_or_refused_with_its_file(service in any_value(), over in any_value(), kind in "networks|volumes|secrets|include") {
        let files = [json!({ "services": { "a": { "image": "i" }, "b": service } }), json!({ "services": { "a": over }, &kind: over })];
        let (_keep, folder) = folder(&files.map(|it| as_yaml(&it)).join("#> compose.override.yaml\n"));
        if let Err(error) = load(&folder, &[]) {
            prop_assert!(format!("{error:#}").contains(".yaml"), "{error:#}");
        }
    }

    #[test]
    fn a_file_of_variables_is_read_or_refused_with_its_line(text in "[aé=:#'\"\\\\${}\n -]{0,16}") {
        let dotenv = dotenv::Dotenv { interpolator: &Default::default(), outer: &Variables::new(), is_raw: false };
        if let Err(error) = dotenv.parse(&text, &mut Variables::new()) {
            prop_assert!(error.to_string().starts_with("line "));
        }
    }
}
