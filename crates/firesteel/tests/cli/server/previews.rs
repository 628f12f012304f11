//! Preview URLs.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;

use firesteel_testkit::{Image, Signal};
use serde_json::{Value, json};

use super::{Api, Server, bytes, eventually, parsed};

const APP: &str = r#"
import http.server, json, sys
class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    def do_GET(self):
        if self.headers["Upgrade"] == "websocket":
            self.wfile.write(b"HTTP/1.1 101 OK\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n\r\n")
            while line := self.rfile.readline():
                self.wfile.write(line.upper())
        elif self.path == "/stream":
            self.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n6\r\nfirst\n\r\n")
            self.rfile.read()
        else:
            sent = self.rfile.read(int(self.headers["Content-Length"] or 0))
            body = json.dumps({"path": self.path, "length": len(sent), **self.headers}).encode()
            self.send_response(200)
            for header in ["Set-Cookie: own=1", "Set-Cookie: wide=1; Domain=sandbox.test", "Location: /next", "Service-Worker-Allowed: /"]:
                self.send_header(*header.split(": "))
            self.send_header("Content-Length", len(body))
            self.end_headers()
            self.wfile.write(body)
    do_POST = do_GET
http.server.ThreadingHTTPServer(("127.0.0.1", 8000), Handler).serve_forever()
"#;

#[test]
fn a_preview_passes_http_streams_and_upgrades_but_no_credentials() {
    let mut server = Server::start("--preview-domain sandbox.test --public-image debian-python");
    let api = server.api.clone();
    let it = api.create(json!({ "image": server.place.firesteel.load(Image::PYTHON), "command": ["python3", "-c", APP] }));
    let make = |wish| api.ok(&format!("POST {it}/previews"), wish);
    let (preview, brief, unserved) = (
        make(json!({ "port": 8000 })),
        make(json!({ "port": 8000, "seconds": 1 })),
        make(json!({ "port": 9 })),
    );
    let (path, anyone) = (preview["path"].as_str().unwrap(), Api { token: None, ..api.clone() });
    assert_eq!(preview["url"], format!("{}{path}", api.url));
    eventually(|| anyone.send("GET", path, b"").status() == 200);

    let by_path = api
        .attempt("POST", &format!("{path}a/b?c=d"), &[("Cookie", "a=b")], &[0; 1 << 20])
        .unwrap();
    let headers = by_path.headers().clone();
    assert!(
        headers["content-security-policy"]
            .to_str()
            .is_ok_and(|it| it.starts_with("sandbox ") && !it.contains("same-origin"))
    );
    assert!(!headers.contains_key("set-cookie") && !headers.contains_key("service-worker-allowed"));
    assert_eq!(headers["location"], format!("{path}next"));
    let (_, seen) = parsed(by_path);
    assert_eq!(
        [&seen["path"], &seen["length"], &seen["cookie"], &seen["authorization"]],
        [&json!("/a/b?c=d"), &json!(1 << 20), &Value::Null, &Value::Null]
    );

    let host = preview["subdomain_url"].as_str().unwrap().split('/').nth(2).unwrap();
    let by_name =
        api.attempt("GET", "/v1/sandboxes", &[("Host", host), ("Cookie", "a=b")], b"").unwrap();
    assert_eq!(Vec::from_iter(by_name.headers().get_all("set-cookie")), ["own=1"]);
    let (_, seen) = parsed(by_name);
    assert_eq!(
        [&seen["path"], &seen["cookie"], &seen["authorization"]],
        [&json!("/v1/sandboxes"), &json!("a=b"), &Value::Null]
    );

    let mut first = [0; 6];
    anyone
        .send("GET", &format!("{path}stream"), b"")
        .into_body()
        .into_reader()
        .read_exact(&mut first)
        .unwrap();
    assert_eq!(&first, b"first\n");
    let socket = TcpStream::connect(&api.url["http://".len()..]).unwrap();
    write!(
        &socket,
        "GET {path} HTTP/1.1\r\nHost: a\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n\r\n"
    )
    .unwrap();
    let mut lines = BufReader::new(&socket).lines().map(Result::unwrap);
    assert!(lines.next().unwrap().contains(" 101 ") && lines.any(|line| line.is_empty()));
    writeln!(&socket, "both ways").unwrap();
    assert_eq!(lines.next().unwrap(), "BOTH WAYS");
    drop(socket);
    eventually(|| api.sh(&it, "grep -l 'exe.cop[y]' /proc/*/cmdline | wc -l") == "0\n");

    let get = |path: &Value| format!("GET {}", path.as_str().unwrap());
    anyone.refuses(&get(&brief["path"]), Value::Null, "forbidden: expired");
    anyone.refuses(&get(&unserved["path"]), Value::Null, "bad_gateway: port 9");
    anyone.refuses(
        &format!("GET {}0/", path.trim_end_matches('/')),
        Value::Null,
        "not_found: preview",
    );
    api.ok(&format!("POST {it}/sleep"), json!({}));
    server.end(Signal::KILL);
    server.run();
    assert!(bytes(anyone.send("GET", path, b"")).starts_with(br#"{"path": "/""#));
}
