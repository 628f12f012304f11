//! Exec, in each of its forms.

use data_encoding::BASE64;
use serde_json::{Value, json};

use super::{Server, events, eventually};

fn data(event: &Value) -> Vec<u8> {
    BASE64.decode(event["data"].as_str().unwrap_or_default().as_bytes()).unwrap()
}

#[test]
fn a_buffered_command_gives_its_streams_and_its_end() {
    let server = Server::start("");
    let (api, exec) = (&server.api, &format!("POST {}/exec", server.api.busybox()));
    let result = api.ok(exec, json!({ "command": ["sh", "-c", "cat; echo $A >&2; exit 3"], "stdin": "größe", "env": { "A": "b" } }));
    assert_eq!(
        [&result["stdout"], &result["stderr"], &result["exit"]["code"]],
        [&json!("größe"), &json!("b\n"), &json!(3)]
    );
    assert_eq!(
        api.ok(exec, json!({ "command": ["cat"], "stdin": "AP/+", "encoding": "base64" }))["stdout"],
        "AP/+"
    );
    assert_eq!(
        api.ok(exec, json!({ "command": ["sleep", "3600"], "timeout_seconds": 0.2 }))["exit"]["timed_out"],
        true
    );
    let long = api.ok(exec, json!({ "command": ["sh", "-c", "yes | head -c 9000000"] }));
    assert_eq!(
        (long["stdout"].as_str().unwrap().len(), &long["truncated"]),
        (8 << 20, &json!(true))
    );
    api.refuses(exec, json!({ "command": ["nothing"] }), "command_not_found: nothing");
    api.refuses(exec, json!({ "command": ["/etc"] }), "command_not_executable: folder");
}

#[test]
fn a_stream_loses_nothing_and_ends_with_its_caller() {
    let server = Server::start("");
    let (api, it) = (&server.api, server.api.busybox());
    let stream = |script: &str| {
        events(api.send(
            "POST",
            &format!("{it}/exec/stream"),
            json!({ "command": ["sh", "-c", script] }).to_string().as_bytes(),
        ))
    };
    let all = Vec::from_iter(stream("seq 400000"));
    assert!(
        all.iter()
            .flat_map(data)
            .eq((1..=400000).flat_map(|number| format!("{number}\n").into_bytes()))
    );
    assert_eq!(all.last().unwrap()["exit"]["code"], 0);

    let before = server.descriptors();
    assert_eq!(
        stream("sleep 4001 & echo on; sleep 4002").nth(1).map(|it| data(&it)).unwrap(),
        b"on\n"
    );
    drop(api.send("GET", &format!("{it}/logs?follow=true"), b""));
    drop(api.send("GET", &format!("{it}/files/watch?path=/tmp"), b""));
    eventually(|| api.sh(&it, "ps | grep -c '[s]leep 400\\|[e]xe copy' || true") == "0\n");
    eventually(|| server.descriptors() <= before + 1);
    assert_eq!(api.get(&format!("{it}/processes"))["items"], json!([]));
}

#[test]
fn a_background_process_takes_stdin_and_signals_and_can_be_joined_again() {
    let server = Server::start("");
    let (api, it) = (&server.api, server.api.busybox());
    let start = |wish| {
        format!(
            "{it}/processes/{}",
            api.ok(&format!("POST {it}/processes"), wish)["id"].as_str().unwrap()
        )
    };
    let output = |process: &str, after: u32| {
        events(api.send("GET", &format!("{process}/output?after={after}"), b"")).skip(1)
    };
    let cat = start(json!({ "command": ["cat"], "interactive": true, "stdin": "one " }));
    assert_eq!(data(&output(&cat, 0).next().unwrap()), b"one ");
    assert_eq!(api.send("POST", &format!("{cat}/stdin?close=true"), b"two").status(), 204);
    assert_eq!(Vec::from_iter(output(&cat, 2).flat_map(|it| data(&it))), b"e two");
    assert_eq!(api.get(&cat)["exit"]["code"], 0);

    let sleeper = start(json!({ "command": ["sleep", "3600"] }));
    api.ok(&format!("POST {it}/fork"), json!({}));
    api.refuses(&format!("POST {sleeper}/stdin"), json!("x"), "wrong_state: interactive");
    api.ok(&format!("POST {sleeper}/signal"), json!({ "signal": "TERM" }));
    assert_eq!(output(&sleeper, 0).last().unwrap()["exit"]["code"], 143);

    let chatty = start(json!({ "command": ["sh", "-c", "yes | head -c 3000000"] }));
    eventually(|| !api.get(&chatty)["exit"].is_null());
    let all = Vec::from_iter(output(&chatty, 0));
    assert_eq!(
        all[0]["bytes"].as_u64().unwrap() as usize + all.iter().flat_map(data).count(),
        3000000
    );

    let shell = start(json!({ "command": ["sh"], "terminal": { "rows": 11, "columns": 22 } }));
    api.ok(&format!("POST {shell}/resize"), json!({ "rows": 33, "columns": 44 }));
    api.send("POST", &format!("{shell}/stdin"), b"stty size; exit\n");
    assert!(
        String::from_utf8(output(&shell, 0).flat_map(|it| data(&it)).collect())
            .unwrap()
            .contains("33 44\r\n")
    );
}
