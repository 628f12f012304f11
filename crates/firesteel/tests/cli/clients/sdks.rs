//! Each SDK is installed from its path, and plays the one scenario.

use super::{IMAGE, checkout, script, serve};

const INSTALL_PYTHON: &str =
    "pip install --quiet --no-index --no-build-isolation --target installed $CHECKOUT/sdk/python
    export PYTHONPATH=$PWD/installed";

fn play(program: &str) {
    let (server, api) = serve();
    let line =
        program.replace("$ARGUMENTS", &format!("{} {} {IMAGE}", api.url, api.token.unwrap()));
    let expected = std::fs::read_to_string(checkout().join("sdk/scenario.txt")).unwrap();
    assert_eq!(script(&server.place, &line).run().succeeds(), expected);
}

#[test]
fn python_plays_the_scenario() {
    play(&format!("{INSTALL_PYTHON}; python $CHECKOUT/sdk/python/tests/scenario.py $ARGUMENTS"));
}

#[test]
fn python_plays_the_scenario_with_asyncio() {
    play(&format!(
        "{INSTALL_PYTHON}; python $CHECKOUT/sdk/python/tests/scenario.py $ARGUMENTS async"
    ));
}

#[test]
fn typescript_plays_the_scenario() {
    play(
        "export npm_config_offline=true npm_config_update_notifier=false
        { npm pack $CHECKOUT/sdk/typescript; npm install --no-audit --prefix . ./firesteel-*.tgz; } >&2
        cp $CHECKOUT/sdk/typescript/test/scenario.mts .
        tsc --strict --skipLibCheck --target es2022 --lib es2023,esnext.disposable --module nodenext \\
            --typeRoots $CHECKOUT/node_modules/@types --types node scenario.mts >&2
        node scenario.mjs $ARGUMENTS",
    );
}

#[test]
fn go_plays_the_scenario() {
    play(
        "cd $CHECKOUT/sdk/go/scenario; CGO_ENABLED=0 GOPROXY=off GOFLAGS=-buildvcs=false go run . $ARGUMENTS",
    );
}

/// Debian's Python stands in for the image that they name.
#[test]
fn the_cookbook_works() {
    let (server, api) = serve();
    api.create(serde_json::json!({ "image": IMAGE }));
    api.ok(
        &format!("POST /v1/images/{IMAGE}/tags"),
        serde_json::json!({ "name": "python:3.13-slim" }),
    );
    let cook = |name: &str| {
        let command = script(
            &server.place,
            &format!(
                "PYTHONPATH=$CHECKOUT/sdk/python/src python $CHECKOUT/examples/cookbook/{name}.py"
            ),
        );
        command.env("FIRESTEEL_HOST", &api.url).env("FIRESTEEL_TOKEN", api.token.as_ref().unwrap())
    };
    assert_eq!(
        cook("generated_code").run().succeeds(),
        "NameError: name 'statistics' is not defined\n12.5\n"
    );
    assert_eq!(
        cook("best_attempt").run().succeeds(),
        "scores: [1, 3, 2]\nkept: def middle(xs): return sorted(xs)[len(xs) // 2]\n"
    );
    assert_eq!(cook("deploy").run().succeeds(), "version 1\nversion 2\nversion 1\n");
    let mut preview = cook("preview").spawn();
    let url = preview
        .wait_for("Enter")
        .lines()
        .next()
        .unwrap()
        .strip_prefix(&api.url)
        .unwrap()
        .to_owned();
    assert_eq!(crate::server::bytes(api.send("GET", &url, b"")), b"<h1>Hello from a VM</h1>");
    std::io::Write::write_all(&mut preview.take_stdin(), b"\n").unwrap();
    preview.finish().succeeds();
    assert_eq!(api.get("/v1/sandboxes")["items"].as_array().unwrap().len(), 1);
    api.ok("DELETE /v1/images/python:3.13-slim", serde_json::Value::Null);
}
