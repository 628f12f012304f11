//! Plays the sequences of `samples/firecracker.txt`, which describes their form.

use serde_json::{Value, json};

use super::{Instance, Yard, boot_source, in_a_yard};

const SEQUENCES: &str = include_str!("../../samples/firecracker.txt");

fn holds(found: &Value, part: &Value) -> bool {
    match (found, part) {
        (Value::Object(_), Value::Object(part)) => {
            part.iter().all(|(name, part)| holds(&found[name], part))
        }
        (Value::Array(found), Value::Array(part)) => {
            found.len() == part.len() && found.iter().zip(part).all(|(a, b)| holds(a, b))
        }
        _ => found == part,
    }
}

fn check(instance: &mut Instance, line: &str) -> Result<(), String> {
    let (request, expected) = line.split_once(" => ").unwrap_or((line, "204"));
    let mut words = request.splitn(3, ' ');
    let [method, path, body] = [(); 3].map(|()| words.next().unwrap_or_default());
    let (status, head, body) =
        instance.request(&format!("{method} {path}"), &body.replace("LONG", &"x".repeat(3000)));
    let (wanted, rest) = expected.split_once(' ').unwrap_or((expected, ""));
    let (found, parse) = (serde_json::from_str(&body).unwrap_or(Value::Null), |text| {
        serde_json::from_str(text).unwrap()
    });
    let is_right = match (status, rest.strip_prefix('~')) {
        _ if status.to_string() != wanted => false,
        (200, Some(part)) => holds(&found, &parse(part)),
        (200, None) => found == parse(rest),
        (204, _) => body.is_empty() && head.contains("Deprecation: true") == (rest == "deprecated"),
        _ => found["fault_message"].as_str().is_some_and(|it| it.to_lowercase().contains(rest)),
    };
    is_right.then_some(()).ok_or(format!("{line}\n    gave {status} {body}"))
}

fn play(yard: &Yard, program: &str, script: &str) -> Result<(), String> {
    let flags = script.lines().find_map(|line| line.strip_prefix("flags ")).unwrap_or_default();
    let launch = || yard.launch(program, &format!("--level Off {flags}"), script.contains("tap"));
    let mut instance = launch();
    for line in script.lines().filter(|line| !line.is_empty() && !line.starts_with("flags ")) {
        match line {
            "start" => {
                // With no root, it waits for one.
                instance.ok("PUT /boot-source", json!({ "kernel_image_path": "kernel", "boot_args": "root=/dev/none rootwait" }));
                instance.ok("PUT /actions", json!({ "action_type": "InstanceStart" }));
                instance.ok("PATCH /vm", json!({ "state": "Paused" }));
            }
            "boot" => instance.boot(boot_source(Some("initrd"))),
            "anew" => {
                drop(instance);
                instance = launch();
            }
            "ends" => {
                return Some(())
                    .filter(|()| instance.process.finish().status.code() == Some(1))
                    .ok_or(line.into());
            }
            line if let Some(script) = line.strip_prefix("$ ") => drop(yard.sh(script)),
            line => check(&mut instance, line)?,
        }
    }
    Ok(())
}

#[test]
fn requests_get_firecrackers_answers() {
    in_a_yard(|yard| {
        yard.sh("truncate -s 2m one two; echo '{\"a\": {\"b\": \"c\"}}' >data");
        let theirs = std::env::var("FIRECRACKER").ok();
        let sequences = SEQUENCES.split("\n## ").skip(1).map(|it| it.split_once('\n').unwrap());
        let sequences = Vec::from_iter(
            sequences.filter(|(name, _)| theirs.is_none() || !name.starts_with("differs")),
        );
        let program = theirs.as_deref().unwrap_or("./firecracker");
        let failures = sequences.iter().filter_map(|(name, script)| {
            Some(format!("{name}: {}", play(yard, program, script).err()?))
        });
        let failures = Vec::from_iter(failures);
        assert!(sequences.len() > 100 && failures.is_empty(), "{}", failures.join("\n"));
    });
}
