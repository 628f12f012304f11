//! Requests and settings that are malformed, too large or too slow.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use serde_json::{Value, json};

use super::{Server, parsed};
use crate::workplace::Workplace;

#[test]
fn each_gets_a_specific_answer() {
    let server = Server::start("--max-upload 1k");
    let (api, token) = (&server.api, server.api.token.as_ref().unwrap());
    let begin = |text: String| {
        let mut stream = TcpStream::connect(&api.url["http://".len()..]).unwrap();
        stream.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
        let _ = stream.write_all(text.as_bytes());
        stream
    };
    let post = |path: &str, rest: &str| {
        begin(format!("POST {path} HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {token}\r\n{rest}"))
    };
    for (mut stream, status) in [
        (post("/v1/sandboxes", "Content-Length: 9\r\n\r\n{"), "408"),
        (post("/v1/sandboxes", "Content-Length: 3000000\r\n\r\n"), "413"),
        (post("/v1/uploads", "Content-Length: 2000\r\n\r\n"), "413"),
        (
            post(
                "/v1/uploads",
                &format!("Transfer-Encoding: chunked\r\n\r\n800\r\n{}\r\n", "a".repeat(0x800)),
            ),
            "413",
        ),
        (post("/v1/sandboxes", &"A: b\r\n".repeat(200)), "431"),
        (begin("nonsense\r\n\r\n".into()), "400"),
        (post("/v1/sandboxes", "Never-Ending: "), ""),
    ] {
        let mut start = [0; 12];
        let count = stream.read(&mut start).unwrap();
        assert_eq!(String::from_utf8_lossy(&start[..count]).get(9..).unwrap_or_default(), status);
    }
    for (body, reason) in [
        ("{", "EOF"),
        ("[]", "no JSON object"),
        ("{} x", "trailing"),
        (r#"{"imgae": "a"}"#, "imgae"),
        (r#"{"cpus": "two"}"#, "cpus"),
        ("\u{feff}{}\r\n", "give one of"),
    ] {
        let (status, error) = parsed(api.send("POST", "/v1/sandboxes", body.as_bytes()));
        assert!(status == 400 && error["message"].as_str().unwrap().contains(reason), "{error}");
    }
    api.refuses(
        "POST /v1/sandboxes",
        json!({ "template": "t", "user": "a" }),
        "invalid_request: its own",
    );
    api.refuses(
        "POST /v1/sandboxes",
        json!({ "image": "busybox", "name": "../a" }),
        "invalid_request: valid name",
    );
    api.refuses("GET /v1/templates/..%2Ftokens", Value::Null, "invalid_request: valid name");
    api.refuses("GET /v1/sandboxes?limit=0", Value::Null, "invalid_request: 1 to 1000");
    api.refuses("GET /v1/sandboxes?limt=1", Value::Null, "invalid_request: limt");
    api.refuses("GET /v2", Value::Null, "not_found: route");
    api.refuses("PUT /v1/sandboxes", Value::Null, "method_not_allowed: method");
}

#[test]
fn unsafe_and_mistaken_settings_are_refused() {
    let place = Workplace::new();
    place.fails("firesteel serve --emulate --listen 0.0.0.0:0", "in the clear");
    place.fails("FIRESTEEL_EMULATE=1 firesteel serve", "--emulate");
    place.fails("echo 'lisen = \"a\"' >file; firesteel serve --config file", "lisen");
    place.fails("printf '\\xef\\xbb\\xbfemulate = true\\r\\nlisten = [\"0.0.0.0:0\"]\\r\\n' >file; firesteel serve --config file", "in the clear");
}
