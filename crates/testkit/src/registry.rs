//! A real registry (Debian's docker-registry) on a free loopback port.

use std::io::{self, BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use fs_err as fs;
use tempfile::TempDir;

use crate::{stage, tool};

/// The server stops when this is dropped.
pub struct Registry {
    server: Child,
    folder: TempDir,
    /// `127.0.0.1:PORT`
    pub host: String,
}

impl Registry {
    pub const USER: &str = "tester";
    pub const PASSWORD: &str = "pass: wörd";
    /// Also in the certificate. Linux sends it to loopback, but firesteel takes it for remote.
    pub const REMOTE: &str = "0.0.0.0";

    /// With plain HTTP, and open to all.
    pub fn start() -> Self {
        Self::serve(TempDir::new_in(stage::folder()).unwrap(), "")
    }

    /// With TLS under a CA of its own, and only for [`Self::USER`].
    pub fn start_private() -> Self {
        let folder = TempDir::new_in(stage::folder()).unwrap();
        let script = r#"
            new() { openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 "$@"; }
            new -subj /CN=ca -keyout ca.key -out ca.crt
            new -subj /CN=server -keyout tls.key -out tls.crt -CA ca.crt -CAkey ca.key \
                -addext basicConstraints=CA:FALSE -addext "subjectAltName=IP:127.0.0.1,IP:$0,DNS:host.firesteel.internal"
            htpasswd -Bbc -C 4 htpasswd "$1" "$2""#;
        let bash = tool("bash").args(["-ec", script, Self::REMOTE, Self::USER, Self::PASSWORD]);
        bash.configure(|command| _ = command.current_dir(&folder)).run().succeeds();
        let settings = "  tls: {certificate: tls.crt, key: tls.key}\n\
            auth: {htpasswd: {realm: test, path: htpasswd}}\n";
        Self::serve(folder, settings)
    }

    fn serve(folder: TempDir, settings: &str) -> Self {
        let config = format!(
            "version: 0.1\n\
            log: {{accesslog: {{disabled: true}}}}\n\
            storage: {{filesystem: {{rootdirectory: {:?}}}}}\n\
            http:\n  addr: 127.0.0.1:0\n{settings}",
            folder.path().join("data")
        );
        fs::write(folder.path().join("config.yml"), config).unwrap();
        let mut command = Command::new("docker-registry");
        command.args(["serve", "config.yml"]).current_dir(&folder).env_clear();
        let server = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn();
        let mut registry =
            Self { server: server.expect("docker-registry"), folder, host: String::new() };

        let mut log = BufReader::new(registry.server.stderr.take().unwrap());
        let (sender, address) = mpsc::channel();
        thread::spawn(move || {
            let mut lines = (&mut log).lines().map_while(Result::ok);
            let _ = sender.send(lines.find_map(|line| {
                Some(line.split_once("listening on ")?.1.split([',', '"']).next()?.to_owned())
            }));
            io::copy(&mut log, &mut io::sink())
        });
        let address = address.recv_timeout(Duration::from_secs(60)).ok().flatten();
        registry.host = address.expect("docker-registry did not start");
        registry
    }

    /// The PEM file of a private registry's CA.
    pub fn ca(&self) -> PathBuf {
        self.folder.path().join("ca.crt")
    }

    /// Where the server keeps a blob, for tests that damage it.
    pub fn blob_file(&self, hex: &str) -> PathBuf {
        let blobs = self.folder.path().join("data/docker/registry/v2/blobs/sha256");
        blobs.join(&hex[..2]).join(hex).join("data")
    }

    /// Pushes the `latest` of an OCI layout as `name`, and gives the name to pull it by.
    #[track_caller]
    pub fn push(&self, layout: &Path, name: &str) -> String {
        self.push_with(layout, name, &[])
    }

    /// Pushes with more options for `skopeo copy`.
    #[track_caller]
    pub fn push_with(&self, layout: &Path, name: &str, options: &[&str]) -> String {
        let name = format!("{}/{name}", self.host);
        let credentials = format!("--dest-creds={}:{}", Self::USER, Self::PASSWORD);
        let skopeo = tool("skopeo").configure(|command| _ = command.env_clear());
        let skopeo =
            skopeo.env("HOME", self.folder.path()).env("XDG_RUNTIME_DIR", self.folder.path());
        let copy =
            skopeo.args(["copy", "--insecure-policy", "--dest-tls-verify=false", &credentials]);
        let ends = [format!("oci:{}:latest", layout.display()), format!("docker://{name}")];
        copy.args(options).args(ends).run().succeeds();
        name
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        let _ = self.server.kill();
        let _ = self.server.wait();
    }
}
