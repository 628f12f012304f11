//! Sessions that run code.

use firesteel_testkit::Image;
use serde_json::{Value, json};

use super::{Api, Server};
use crate::workplace::Workplace;

fn start() -> (Server<'static>, String) {
    let place = Workplace::new();
    let image = place.firesteel.load(Image::SANDBOX);
    let server = Server::in_place(place, &format!("--public-image {image}"));
    let it = server.api.create(json!({ "image": image, "memory_mib": 300 }));
    (server, it)
}

fn run(api: &Api, it: &str, language: &str, code: &str) -> Value {
    api.ok(&format!("POST {it}/code"), json!({ "language": language, "code": code }))
}

#[test]
fn a_fork_keeps_the_variables_and_has_its_own_random_numbers() {
    let (server, it) = start();
    let api = &server.api;
    let draws = [
        ("python", "import random, ssl; x = 41", "[x, random.random(), ssl.RAND_bytes(8).hex()]"),
        (
            "javascript",
            "let x = 41; const c = require('crypto')",
            "[x, Math.random(), c.randomUUID(), c.randomBytes(8).toString('hex'), c.randomInt(1e14)]",
        ),
    ];
    for (language, before, draw) in draws {
        assert_eq!(run(api, &it, language, &format!("{before}; {draw}"))["error"], Value::Null);
    }
    let forks = api.ok(&format!("POST {it}/fork"), json!({ "count": 2 }));
    let [first, second] = [0, 1]
        .map(|at| format!("/v1/sandboxes/{}", forks["sandboxes"][at]["id"].as_str().unwrap()));
    api.ok(&format!("POST {second}/sleep"), Value::Null);
    for (language, _, draw) in draws {
        let [a, b, c] = [&it, &first, &second]
            .map(|it| run(api, it, language, draw)["results"][0]["json"].take());
        assert_eq!([&a[0], &b[0], &c[0]], [41; 3]);
        assert!(
            (1..a.as_array().unwrap().len())
                .all(|at| a[at] != b[at] && b[at] != c[at] && a[at] != c[at]),
            "{a} {b} {c}"
        );
    }
}

#[test]
fn a_session_outlasts_errors_and_timeouts_and_says_when_it_has_ended() {
    let (server, it) = start();
    let (api, code) = (&server.api, &format!("POST {it}/code"));
    for (language, wrong, endless, image, end) in [
        (
            "python",
            "x = 1; print('a'); x.y",
            "while True: pass",
            "class A:\n def _repr_png_(_): return b'\\x89PNG'\nA()",
            "import os; os._exit(1)",
        ),
        (
            "javascript",
            "x = 1; console.log('a'); x.y.z",
            "for (;;);",
            "Buffer.from('89504e47', 'hex')",
            "process.exit(1)",
        ),
    ] {
        let failed = run(api, &it, language, wrong);
        assert!(
            failed["stdout"] == "a\n"
                && failed["error"]["traceback"].as_str().unwrap().contains("code"),
            "{failed}"
        );
        assert_eq!(
            api.ok(code, json!({ "language": language, "code": endless, "timeout_seconds": 2 }))["timed_out"],
            true
        );
        assert_eq!(run(api, &it, language, "x")["results"][0]["text"], "1");
        assert_eq!(run(api, &it, language, image)["results"][0]["png"], "iVBORw==");
        assert_eq!(run(api, &it, language, end)["error"]["name"], "SessionEnded");
    }
    let deaf = "import signal, os; os.system('echo $A'); signal.signal(2, signal.SIG_IGN)";
    assert_eq!(
        api.ok(code, json!({ "code": deaf, "session": "deaf", "env": { "A": "b" } }))["stdout"],
        "b\n"
    );
    assert_eq!(
        api.get(&format!("{it}/sessions"))["items"],
        json!([{ "id": "python-deaf", "language": "python", "workdir": "/" }])
    );
    assert_eq!(
        api.ok(
            code,
            json!({ "code": "while True: pass", "session": "deaf", "timeout_seconds": 1 })
        )["timed_out"],
        true
    );
    api.refuses(&format!("DELETE {it}/sessions/python-deaf"), Value::Null, "not_found: no session");
    api.refuses(code, json!({ "code": "1", "session": "../a" }), "invalid_request: session name");
    api.refuses(
        &format!("POST {}/code", api.busybox()),
        json!({ "code": "1" }),
        "command_not_found: python3",
    );
}
