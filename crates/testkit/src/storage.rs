//! A real S3 server (SeaweedFS, from conda-forge) on free loopback ports.

use std::net::TcpListener;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use tempfile::TempDir;

use crate::{stage, tool};

const KEY: &str = "tester";
const SECRET: &str = "tester-secret";
const PATIENCE: Duration = Duration::from_secs(180);

/// The server stops when this is dropped.
pub struct Storage {
    server: Child,
    folder: TempDir,
    /// `127.0.0.1:PORT`
    pub host: String,
}

impl Storage {
    /// Its one bucket.
    pub const URL: &str = "s3://bucket";

    pub fn start() -> Self {
        let folder = TempDir::new_in(stage::folder()).unwrap();
        let users = format!(
            r#"{{"identities": [{{"name": "{KEY}", "actions": ["Admin", "Read", "Write", "List"],
                "credentials": [{{"accessKey": "{KEY}", "secretKey": "{SECRET}"}}]}}]}}"#
        );
        fs::write(folder.path().join("users.json"), users).unwrap();
        let mut command = Command::new(firesteel_host::cache().unwrap().join("seaweedfs/bin/weed"));
        command.args(["server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3"]);
        command.args(["-s3.config=users.json", "-s3.port.iceberg=0", "-master.telemetry=false"]);
        command.args(["-master.volumeSizeLimitMB=1024", "-volume.max=64", "-master.peers=none"]);
        command.args(["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"]);
        let listeners = [(); 8].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let ports = listeners.each_ref().map(|it| it.local_addr().unwrap().port());
        for (part, [web, grpc]) in
            ["s3", "master", "volume", "filer"].iter().zip(ports.as_chunks().0)
        {
            command.args([format!("-{part}.port={web}"), format!("-{part}.port.grpc={grpc}")]);
        }
        drop(listeners);
        let log = fs::File::create(folder.path().join("log")).unwrap();
        command.current_dir(&folder).env_clear().env("HOME", folder.path());
        let server = command.stdout(Stdio::null()).stderr(log).spawn();
        let server = server.expect("`scripts/setup test` installs SeaweedFS, with micromamba");
        let (storage, began) =
            (Self { server, folder, host: format!("127.0.0.1:{}", ports[0]) }, Instant::now());
        // It listens before it can store anything.
        let mut has_bucket = false;
        loop {
            has_bucket = has_bucket || storage.try_put("", "/dev/null");
            if has_bucket && storage.try_put("/probe", "users.json") {
                return storage;
            }
            let log = || fs::read_to_string(storage.folder.path().join("log")).unwrap();
            assert!(began.elapsed() < PATIENCE, "SeaweedFS did not start: {}", log());
            thread::sleep(Duration::from_millis(200));
        }
    }

    /// What a client needs to reach it at `host`, which is its own or that of a relay.
    pub fn variables(host: &str) -> [(&'static str, String); 4] {
        [
            ("AWS_ENDPOINT_URL", format!("http://{host}")),
            ("AWS_ACCESS_KEY_ID", KEY.into()),
            ("AWS_SECRET_ACCESS_KEY", SECRET.into()),
            ("AWS_REGION", "us-east-1".into()),
        ]
    }

    /// Stores a file under `/KEY` of the bucket, or with an empty `key` makes the bucket.
    pub fn try_put(&self, key: &str, file: &str) -> bool {
        let curl = tool("curl").configure(|it| _ = it.env_clear().current_dir(&self.folder));
        let curl = curl.args(["-fsS", "-m30", "-XPUT", "--aws-sigv4", "aws:amz:us-east-1:s3"]);
        let curl = curl.args([
            "-H",
            "x-amz-content-sha256: UNSIGNED-PAYLOAD",
            "-u",
            &format!("{KEY}:{SECRET}"),
        ]);
        let curl = curl.args(["--data-binary", &format!("@{file}")]);
        curl.arg(format!("http://{}/bucket{key}", self.host)).run().status.success()
    }
}

impl Drop for Storage {
    fn drop(&mut self) {
        let _ = self.server.kill();
        let _ = self.server.wait();
    }
}
