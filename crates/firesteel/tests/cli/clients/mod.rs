//! Programs that use a server: our SDKs and their examples, and others' clients for E2B and MCP.

mod e2b;
mod mcp;
mod sdks;
mod wire;

use std::path::{Path, PathBuf};
use std::time::Duration;

use firesteel_testkit::{Command, Image, tool};

use crate::server::{Api, Server};
use crate::workplace::Workplace;

const IMAGE: &str = Image::SANDBOX.name;

pub fn checkout() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

/// With a token that allows a VM 1 GiB.
fn serve() -> (Server<'static>, Api) {
    let place = Workplace::new();
    place.firesteel.load(Image::SANDBOX);
    let server = Server::in_place(place, &format!("--public-image {IMAGE}"));
    let api = server.token("--tenant acme --max-memory 1g");
    (server, api)
}

/// Bash in the place's folder, with the tools that `scripts/setup` has installed, and no proxy.
fn script(place: &Workplace, script: &str) -> Command {
    let (checkout, cache) = (checkout(), firesteel_host::cache().unwrap());
    let own =
        [cache.join("python/bin"), checkout.join("node_modules/.bin"), cache.join("node/bin")];
    let path = own
        .into_iter()
        .chain(Vec::from_iter(std::env::split_paths(&std::env::var_os("PATH").unwrap())));
    let bash =
        tool("bash").args(["-euo", "pipefail", "-c", script]).timeout(Duration::from_secs(900));
    bash.configure(|it| _ = it.env_clear().current_dir(&place.folder))
        .env("PATH", std::env::join_paths(path).unwrap())
        .env("CHECKOUT", checkout)
        .env("HOME", place.folder.path())
        .env("TMPDIR", place.folder.path())
        .env("GOCACHE", cache.join("go"))
        .env("PYTHONDONTWRITEBYTECODE", "1")
        .env("FIRESTEEL_HOME", place.firesteel.home())
        .env("IMAGE", IMAGE)
}
