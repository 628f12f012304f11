//! The API against its own OpenAPI document.

use std::time::Duration;

use firesteel_testkit::tool;
use serde_json::json;

use super::Server;

const CHECKS: &str = "not_a_server_error,status_code_conformance,content_type_conformance,response_headers_conformance,response_schema_conformance,negative_data_rejection,ignored_auth";

#[test]
#[ignore = "under emulation it takes ten minutes"]
fn schemathesis_finds_no_fault() {
    let server = Server::start("");
    let (api, program) = (
        server.token("--tenant acme --scope run,manage,metrics --max-sandboxes 8"),
        firesteel_host::cache().unwrap().join("python/bin/schemathesis"),
    );
    let (it, folder) = (
        api.create(json!({ "image": "busybox", "name": "subject" })),
        tempfile::tempdir().unwrap(),
    );
    api.ok(&format!("POST {it}/snapshots"), json!({ "name": "subject" }));
    api.ok("POST /v1/volumes", json!({ "name": "subject" }));
    api.ok("PUT /v1/templates/subject", json!({ "image": "busybox" }));
    api.ok("POST /v1/images/busybox/tags", json!({ "name": "subject" }));
    let id = it.rsplit('/').next().unwrap();
    // First on what exists, but for the routes that would take that away. Streams that never end are left out.
    for (settings, left_out) in [
        (
            &*format!(
                "[parameters]\nid = '{id}'\n'path.name' = 'subject'\n'query.path' = '/tmp'\n'query.follow' = false\n"
            ),
            "^(remove_(sandbox|snapshot|volume|template|image)|(pause|stop|sleep)_sandbox|get_events|watch_files)$",
        ),
        ("", "^get_events$"),
    ] {
        std::fs::write(folder.path().join("schemathesis.toml"), settings).unwrap();
        let header = format!("Authorization: Bearer {}", api.token.as_ref().unwrap());
        let flags = [
            "--checks",
            CHECKS,
            "--seed=1",
            "--max-examples=10",
            if settings.is_empty() { "--phases=fuzzing" } else { "--phases=coverage,fuzzing" },
            "--request-timeout=300",
            "--suppress-health-check=all",
            "--exclude-operation-id-regex",
            left_out,
            "-H",
            &header,
        ];
        let command = tool(&program)
            .args(["run", &format!("{}/openapi.json", api.url)])
            .args(flags)
            .env("NO_PROXY", "127.0.0.1");
        let output = command
            .configure(|it| _ = it.current_dir(&folder))
            .timeout(Duration::from_secs(1500))
            .run();
        assert!(output.status.success(), "{}{}", output.text(), output.stderr);
        println!("{}", output.text().rsplit("SUMMARY").next().unwrap());
    }
}
