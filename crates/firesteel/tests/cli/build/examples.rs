//! The apps in `examples/apps`, on images from Debian's packages in place of those that they name.

use firesteel_testkit::{Image, tool};

use crate::workplace::Workplace;

fn greets(app: &str, base: &str, image: Image, greeting: &str) {
    let place = Workplace::new();
    let source = format!("{}/../../examples/apps/{app}/.", env!("CARGO_MANIFEST_DIR"));
    tool("cp").args(["-r", &source]).arg(place.folder.path()).run().succeeds();
    let answer = place.ok(&format!(
        "fs run -d --name ${{N}}app -p 8000 --dockerfile Dockerfile --build-context {base}=docker-image://{}
        grep -qm 1 listening <(firesteel logs -f ${{N}}app); curl -sS $(firesteel port ${{N}}app 8000)
        fs rm -f ${{N}}app",
        place.firesteel.load(image)
    ));
    assert!(answer.contains(greeting), "{answer}");
}

#[test]
fn python() {
    greets("python", "python:3.13-slim", Image::PYTHON, "Hello from Python");
}

#[test]
fn node() {
    greets("node", "node:22-slim", Image::LANGUAGES, "Hello from Node");
}

#[test]
#[ignore = "under emulation it takes minutes"]
fn go() {
    greets("go", "golang:1.24", Image::LANGUAGES, "Hello from Go");
}

#[test]
fn c() {
    greets("c", "gcc:14", Image::LANGUAGES, "Hello from C");
}

#[test]
fn a_static_site() {
    greets("static", "busybox", Image::BUSYBOX, "Hello from a static site");
}
