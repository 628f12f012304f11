//! The Model Context Protocol, through its official Python client.

use std::io::Write;

use firesteel_testkit::{Firesteel, Signal, User};
use serde_json::json;

use super::script;
use crate::server::{Server, emulate, eventually};
use crate::workplace::Workplace;

const CLIENT: &str = "python $CHECKOUT/crates/firesteel/tests/cli/clients/with_mcp.py";
const LEFT: &str = "{ firesteel ps -aq --filter label=mcp; firesteel snapshot ls -q | { grep ^mcp- || true; }; } | wc -l";

#[test]
fn each_tool_works_on_standard_streams() {
    // The client starts the program as its own user.
    let place = Workplace::of(Firesteel::shared(User::Current));
    let binary = place.ok("idle other; command -v firesteel");
    let flags =
        format!("--max-command-time 20s --image busybox --allow-only '*.invalid' {}", emulate());
    let client =
        script(&place, &format!("{CLIENT} {}other {} mcp {flags}", place.prefix, binary.trim()));
    assert_eq!(client.run().succeeds(), "done\n");
    eventually(|| place.ok(LEFT) == "0\n");
    assert_eq!(place.ok("within other 'echo well'"), "well\n");
}

#[test]
fn each_tool_works_over_http() {
    let server = Server::start("");
    let (api, other) = (&server.api, server.api.busybox());
    let arguments = format!(
        "{} {}/mcp {}",
        other.rsplit('/').next().unwrap(),
        api.url,
        api.token.as_ref().unwrap()
    );
    assert_eq!(script(&server.place, &format!("{CLIENT} {arguments}")).run().succeeds(), "done\n");
    server.token("--scope read").refuses("POST /mcp", json!({}), "forbidden: scope");
    crate::server::Api { token: None, ..api.clone() }.refuses(
        "POST /mcp",
        json!({}),
        "unauthorized: token",
    );
}

#[test]
fn sandboxes_end_with_their_time_and_with_a_kill() {
    let place = Workplace::new();
    for (time, is_killed) in [("3s", false), ("1h", true)] {
        let line =
            format!("exec firesteel mcp --image busybox --max-sandbox-time {time} {}", emulate());
        let mut mcp = place.firesteel.shell(&line).spawn();
        let (mut stdin, client) = (mcp.take_stdin(), json!({ "name": "test", "version": "1" }));
        for mut message in [
            json!({ "id": 1, "method": "initialize", "params": { "protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client } }),
            json!({ "method": "notifications/initialized" }),
            json!({ "id": 2, "method": "tools/call", "params": { "name": "create", "arguments": {} } }),
        ] {
            message["jsonrpc"] = "2.0".into();
            writeln!(stdin, "{message}").unwrap();
        }
        assert!(mcp.wait_for("isError").contains("\"isError\":false"));
        if is_killed {
            assert_eq!(place.ok(LEFT), "1\n");
            mcp.signal(Signal::KILL);
        }
        eventually(|| place.ok(LEFT) == "0\n");
    }
}
