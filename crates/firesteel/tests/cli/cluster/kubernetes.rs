//! A real API server on loopback, with etcd and no kubelet.

use std::fs::{self, File};
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::time::Duration;

use data_encoding::BASE64;
use firesteel_testkit::{Command, Running, tool};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::server::eventually;

pub const LIFE: Duration = Duration::from_secs(3600);
const ADMIN: &str = "the-tests-own";

pub struct Kubernetes {
    pub port: u16,
    etcd_port: u16,
    api_server: Option<Running>,
    _etcd: Running,
    pub folder: TempDir,
}

pub fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

/// For a program that keeps running.
pub fn logging(command: Command, log: &Path) -> Running {
    let log = File::options().create(true).append(true).open(log).unwrap();
    command.configure(|it| _ = it.stderr(log)).timeout(LIFE).spawn()
}

/// With nothing of the developer's settings.
fn program(name: &str, home: &Path) -> Command {
    let path = firesteel_host::cache().unwrap().join("cluster/bin").join(name);
    assert!(path.exists(), "{name} is missing; `make test-cluster` installs it");
    tool(path).configure(|it| _ = it.env_clear().env("HOME", home).current_dir(home))
}

impl Kubernetes {
    pub fn start() -> Self {
        let (folder, etcd_port) = (TempDir::new().unwrap(), free_port());
        let [own, peer] = [etcd_port, free_port()].map(|it| format!("http://127.0.0.1:{it}"));
        let flags = format!(
            "--data-dir=etcd --listen-client-urls={own} --advertise-client-urls={own} --listen-peer-urls={peer} \
             --initial-advertise-peer-urls={peer} --initial-cluster=default={peer}"
        );
        let _etcd = logging(
            program("etcd", folder.path()).args(flags.split(' ')),
            &folder.path().join("etcd.log"),
        );
        fs::write(folder.path().join("tokens"), format!("{ADMIN},admin,1,system:masters\n"))
            .unwrap();
        tool("openssl")
            .args(["genrsa", "-out"])
            .arg(folder.path().join("accounts.key"))
            .run()
            .succeeds();
        let mut own = Self { port: free_port(), etcd_port, api_server: None, _etcd, folder };
        own.run();
        own
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn run(&mut self) {
        let flags = format!(
            "--etcd-servers=http://127.0.0.1:{} --secure-port={} --bind-address=127.0.0.1 --advertise-address=127.0.0.1 \
             --endpoint-reconciler-type=none --cert-dir=. --token-auth-file=tokens --authorization-mode=RBAC \
             --allow-privileged --service-cluster-ip-range=10.0.0.0/24 --service-account-issuer=firesteel-test \
             --service-account-key-file=accounts.key --service-account-signing-key-file=accounts.key",
            self.etcd_port, self.port
        );
        let command = program("kube-apiserver", self.folder.path()).args(flags.split(' '));
        self.api_server = Some(logging(command, &self.path("kube-apiserver.log")));
        eventually(|| self.attempt(ADMIN, "GET /readyz", &Value::Null).0 == 200);
    }

    pub fn kill(&mut self) {
        self.api_server = None;
    }

    /// `line` is a method and a path.
    pub fn attempt(&self, token: &str, line: &str, body: &Value) -> (u16, Value) {
        let (method, path) = line.split_once(' ').unwrap();
        let kind = if method == "PATCH" { "merge-patch+json" } else { "json" };
        let curl = tool("curl")
            .args([
                "-q",
                "--silent",
                "--noproxy",
                "*",
                "--write-out",
                "\n%{http_code}",
                "--request",
                method,
                "--cacert",
            ])
            .arg(self.path("apiserver.crt"))
            .args([
                "--oauth2-bearer",
                token,
                "--header",
                &format!("Content-Type: application/{kind}"),
            ])
            .args(["--data-binary", "@-"].iter().filter(|_| !body.is_null()))
            .arg(format!("https://127.0.0.1:{}{path}", self.port));
        let printed = curl.input(body.to_string()).run().text();
        let (text, status) = printed.rsplit_once('\n').unwrap_or(("", "0"));
        (status.parse().unwrap(), serde_json::from_str(text).unwrap_or_default())
    }

    #[track_caller]
    pub fn ok(&self, line: &str, body: Value) -> Value {
        let (status, answer) = self.attempt(ADMIN, line, &body);
        assert!((200..300).contains(&status), "{line}: {status} {answer}");
        answer
    }

    /// Makes many objects, on one connection.
    pub fn create_all(&self, path: &str, objects: impl Iterator<Item = Value>) {
        let (ca, port) = (self.path("apiserver.crt"), self.port);
        let request = |object: Value| {
            let body = Value::from(object.to_string());
            format!(
                "url=https://127.0.0.1:{port}{path}\njson={body}\ncacert={ca:?}\noauth2-bearer={ADMIN}\nnoproxy=*\nfail\n"
            )
        };
        let requests = Vec::from_iter(objects.map(request)).join("next\n");
        tool("curl")
            .args(["-q", "-sS", "--fail-early", "--config", "-"])
            .input(requests)
            .timeout(LIFE)
            .run()
            .succeeds();
    }

    /// The token of one of the chart's service accounts.
    pub fn account(&self, name: &str) -> String {
        let line = format!("POST /api/v1/namespaces/sandboxes/serviceaccounts/{name}/token");
        self.ok(&line, json!({ "spec": {} }))["status"]["token"].as_str().unwrap().into()
    }

    /// Writes a kubeconfig. Without an account it is the administrator's.
    pub fn config(&self, account: Option<&str>, port: u16) -> PathBuf {
        let server = json!({ "server": format!("https://127.0.0.1:{port}"), "certificate-authority": self.path("apiserver.crt") });
        let config = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "it",
            "clusters": [{ "name": "it", "cluster": server }],
            "users": [{ "name": "it", "user": { "token": account.map_or(ADMIN.into(), |it| self.account(it)) } }],
            "contexts": [{ "name": "it", "context": { "cluster": "it", "user": "it", "namespace": "sandboxes" } }],
        });
        let path = self.path(&format!("{}-{port}.kubeconfig", account.unwrap_or("admin")));
        fs::write(&path, config.to_string()).unwrap();
        path
    }

    /// Installs the chart, or upgrades it.
    pub fn helm(&self, values: &Value) {
        let chart = concat!(env!("CARGO_MANIFEST_DIR"), "/../../deploy/helm");
        let helm =
            program("helm", self.folder.path()).env("KUBECONFIG", self.config(None, self.port));
        let args = ["upgrade", "--install", "--create-namespace", "--values=-", "firesteel", chart];
        helm.args(args).input(values.to_string()).run().succeeds();
    }

    pub fn secret(&self, name: &str) -> Value {
        self.ok(&format!("GET /api/v1/namespaces/sandboxes/secrets/{name}"), Value::Null)["data"]
            .take()
    }

    /// Does a kubelet's part for a workload of the chart: writes its Secrets out, and gives its service account and
    /// its arguments, which name those files.
    pub fn pod(&self, workload: &str) -> (String, Vec<String>) {
        let line = format!("GET /apis/apps/v1/namespaces/sandboxes/{workload}");
        let pod = self.ok(&line, Value::Null)["spec"]["template"]["spec"].take();
        let (container, root) = (&pod["containers"][0], self.path(workload));
        let (text, list) = (
            |it: &Value| it.as_str().unwrap().to_owned(),
            |it: &Value| it.as_array().cloned().unwrap_or_default(),
        );
        for mount in list(&container["volumeMounts"]) {
            let volume =
                list(&pod["volumes"]).into_iter().find(|it| it["name"] == mount["name"]).unwrap();
            let folder = root.join(&text(&mount["mountPath"])[1..]);
            fs::create_dir_all(&folder).unwrap();
            for item in list(&volume["secret"]["items"]) {
                let content =
                    text(&self.secret(&text(&volume["secret"]["secretName"]))[text(&item["key"])]);
                fs::write(
                    folder.join(text(&item["path"])),
                    BASE64.decode(content.as_bytes()).unwrap(),
                )
                .unwrap();
            }
        }
        let args = list(&container["args"])
            .iter()
            .map(|it| text(it).replace("=/etc/", &format!("={}/etc/", root.display())))
            .collect();
        (text(&pod["serviceAccountName"]), args)
    }
}
