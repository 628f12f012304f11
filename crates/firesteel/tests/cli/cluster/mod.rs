//! A cluster of real parts, which `make test-cluster` runs as root.
//!
//! Helm installs the chart. Nodes and gateways are processes with the arguments, Secrets and service accounts of
//! its pods, and each node has a cgroup in place of a machine.

mod api;
mod cable;
mod faults;
mod kubernetes;
mod moves;
mod speed;

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use firesteel_testkit::{Firesteel, Image, Output, Running, Storage, User};
use serde_json::{Value, json};

use self::kubernetes::{Kubernetes, free_port, logging};
use crate::server::{Api, emulate, eventually, parsed};

const LEASE: Duration = Duration::from_secs(30);
/// It serves its own process's count, which starts from 1 if it is ever started again, and logs each step.
const COUNTER: &str = "mkdir /w; busybox httpd -p 8000 -h /w; while :; do n=$((n+1)); echo $n >/w/new; mv /w/new /w/n; echo $n; sleep 1; done";

pub struct Cluster {
    nodes: Vec<Node>,
    gateways: Vec<Running>,
    /// For each gateway, with a token of the tenant `acme`.
    apis: Vec<Api>,
    operator: Firesteel,
    values: Value,
    kubernetes: Kubernetes,
    storage: Storage,
}

struct Node {
    name: String,
    firesteel: Firesteel,
    args: Vec<String>,
    env: Vec<(&'static str, String)>,
    port: u16,
    log: PathBuf,
    /// Its cgroup, in which `pod` is the pod's.
    machine: PathBuf,
    process: Mutex<Option<Running>>,
    /// Whether it is cut off from gateways and other nodes, from Kubernetes, and from the store.
    cuts: [Arc<AtomicBool>; 3],
}

fn kill_cgroup(path: &Path) {
    fs::write(path.join("cgroup.kill"), "1").unwrap();
    eventually(|| fs::read_to_string(path.join("cgroup.events")).unwrap().contains("populated 0"));
}

impl Node {
    fn run(&mut self) {
        let script =
            format!("echo 0 >{}/pod/cgroup.procs; exec firesteel \"$@\"", self.machine.display());
        let command = self.firesteel.shell(&script).arg("pod").args(&self.args);
        self.process =
            Some(logging(command.configure(|it| _ = it.envs(self.env.clone())), &self.log)).into();
    }

    fn kill_pod(&mut self) {
        kill_cgroup(&self.machine.join("pod"));
        self.process = None.into();
    }

    fn cut_power(&mut self) {
        kill_cgroup(&self.machine);
        self.process = None.into();
    }

    /// A command on its machine, which passes no network.
    fn local(&self, line: &str) -> Output {
        self.firesteel.run(format!("--tenant acme {line}").split(' '))
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.cut_power();
        ["pod", "vms", ""].iter().for_each(|it| _ = fs::remove_dir(self.machine.join(it)));
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        let logs = self
            .nodes
            .iter()
            .map(|it| it.log.clone())
            .chain([self.kubernetes.path("gateways.log")]);
        for log in logs.filter(|_| std::thread::panicking()) {
            let text = fs::read_to_string(&log).unwrap_or_default();
            let lines = Vec::from_iter(text.lines().filter(|it| !it.contains("\"status\":20")));
            eprintln!(
                "--- {}\n{}",
                log.display(),
                lines[lines.len().saturating_sub(20)..].join("\n")
            );
        }
    }
}

impl Cluster {
    fn start() -> Self {
        Self::with(3, true)
    }

    fn with(nodes: usize, has_cables: bool) -> Self {
        let (kubernetes, storage) = (Kubernetes::start(), Storage::start());
        let args = Vec::from_iter([emulate()].into_iter().filter(|it| !it.is_empty()));
        let values = json!({
            "image": "firesteel.invalid/firesteel", "previewDomain": "sandbox.test", "store": { "url": Storage::URL },
            "node": { "lease": format!("{}s", LEASE.as_secs()), "args": args },
        });
        kubernetes.helm(&values);
        let (operator, (gateways, apis)) = (Firesteel::private(User::Current), Default::default());
        let mut cluster =
            Self { nodes: Vec::new(), gateways, apis, operator, values, kubernetes, storage };
        ["a", "b", "c"][..nodes].iter().for_each(|name| cluster.add_node(name, has_cables));
        let token = cluster.token("acme");
        cluster.apis = Vec::from_iter((0..2).map(|_| cluster.add_gateway(false)).map(|port| {
            let config = ureq::Agent::config_builder().http_status_as_error(false).proxy(None);
            let config = config
                .max_idle_age(Duration::from_secs(5))
                .timeout_global(Some(Duration::from_secs(600)));
            Api {
                url: format!("http://127.0.0.1:{port}"),
                token: Some(token.clone()),
                agent: config.build().into(),
            }
        }));
        cluster.await_nodes();
        let archive = cluster.operator.run(["save", cluster.operator.load(Image::BUSYBOX)]).stdout;
        let (status, answer) = parsed(cluster.apis[0].send("POST", "/v1/images", &archive));
        assert_eq!(status, 201, "{answer}");
        cluster
    }

    fn add_node(&mut self, name: &str, has_cables: bool) {
        let (account, args) = self.kubernetes.pod("daemonsets/firesteel-node");
        self.kubernetes.ok("POST /api/v1/nodes", json!({ "metadata": { "name": name } }));
        let mounts = fs::read_to_string("/proc/mounts").unwrap();
        let cgroups =
            mounts.lines().find(|it| it.contains(" cgroup2 ")).unwrap().split(' ').nth(1).unwrap();
        let machine =
            Path::new(cgroups).join(format!("firesteel-test-{}-{name}", self.kubernetes.port));
        fs::create_dir_all(machine.join("pod")).expect("the cluster's tests need root");
        let (port, cuts): (_, [_; 3]) = (free_port(), Default::default());
        let way = |port, cut: usize| if has_cables { cable::lay(port, &cuts[cut]) } else { port };
        let own = |arg: String| match arg.split('=').next().unwrap() {
            "--node-address" => format!("--node-address=127.0.0.1:{}", way(port, 0)),
            "--listen" => format!("--listen=127.0.0.1:{port}"),
            "--cgroup" => format!("--cgroup={}/vms", machine.display()),
            _ => arg.replace("$(NODE_NAME)", name),
        };
        let config = self.kubernetes.config(Some(&account), way(self.kubernetes.port, 1));
        let store = way(self.storage.host.split_once(':').unwrap().1.parse().unwrap(), 2);
        let mut env = Vec::from(Storage::variables(&format!("127.0.0.1:{store}")));
        env.push(("KUBECONFIG", config.display().to_string()));
        let (firesteel, log) =
            (Firesteel::private(User::Current), self.kubernetes.path(&format!("{name}.log")));
        let args = args.into_iter().map(own).collect();
        let mut node = Node {
            name: name.into(),
            firesteel,
            args,
            env,
            port,
            log,
            machine,
            process: None.into(),
            cuts,
        };
        node.run();
        self.nodes.push(node);
    }

    /// Gives its port.
    fn add_gateway(&mut self, has_tls: bool) -> u16 {
        let ((account, args), port) =
            (self.kubernetes.pod("deployments/firesteel-gateway"), free_port());
        let args = args.iter().filter(|it| has_tls || !it.starts_with("--tls"));
        let command = self
            .operator
            .command(args.map(|it| it.replace("0.0.0.0:7070", &format!("127.0.0.1:{port}"))));
        let command =
            command.env("KUBECONFIG", self.kubernetes.config(Some(&account), self.kubernetes.port));
        self.gateways.push(logging(command, &self.kubernetes.path("gateways.log")));
        eventually(|| std::net::TcpStream::connect(("127.0.0.1", port)).is_ok());
        port
    }

    /// `firesteel cluster`, as the administrator.
    fn operate(&self, line: &str) -> Output {
        let command = self
            .operator
            .command(["cluster"])
            .args(line.split(' '))
            .timeout(Duration::from_secs(900));
        command.env("KUBECONFIG", self.kubernetes.config(None, self.kubernetes.port)).run()
    }

    /// It can pull from no registry.
    fn token(&self, flags: &str) -> String {
        self.operate(&format!("token create --allow-only *.invalid {flags}"))
            .succeeds()
            .trim()
            .into()
    }

    fn standing(&self, node: &str) -> Value {
        let all: Vec<Value> =
            serde_json::from_str(&self.operate("nodes --json").succeeds()).unwrap();
        all.into_iter().find(|it| it["name"] == node).unwrap_or_default()
    }

    fn await_nodes(&self) {
        for Node { name, .. } in &self.nodes {
            eventually(|| self.standing(name)["status"] == "ready");
            let line = format!("GET /nodes/{name}/v1/pools");
            eventually(|| self.apis.iter().all(|api| api.call(&line, Value::Null).0 == 200));
        }
    }

    /// The node of a sandbox, if it can be reached.
    fn place(&self, gateway: usize, sandbox: &str) -> Option<usize> {
        let response = self.apis[gateway].send("GET", sandbox, b"");
        let name = response.headers().get("firesteel-node").filter(|_| response.status() == 200)?;
        self.nodes.iter().position(|it| name == &it.name)
    }

    /// A sandbox that counts, on this node, with the path of its preview.
    fn counter(&self, node: usize, mut wish: Value) -> Counter {
        // The node gets the image from the one that has it only for a create that a gateway places.
        if self.nodes[node].local("images").succeeds().lines().count() < 2 {
            let archive = self.apis[0].send("GET", "/v1/images/busybox/archive", b"");
            let path = format!("/nodes/{}/v1/images", self.nodes[node].name);
            assert_eq!(
                self.apis[0].send("POST", &path, &crate::server::bytes(archive)).status(),
                201
            );
        }
        (wish["image"], wish["command"]) = (json!("busybox"), json!(["sh", "-c", COUNTER]));
        let made =
            self.apis[0].ok(&format!("POST /nodes/{}/v1/sandboxes", self.nodes[node].name), wish);
        let [id, name] = ["id", "name"].map(|it| made[it].as_str().unwrap().to_owned());
        let path = format!("/v1/sandboxes/{id}");
        let preview = self.apis[0].ok(&format!("POST {path}/previews"), json!({ "port": 8000 }));
        let counter =
            Counter { name, path, preview: format!("{}n", preview["path"].as_str().unwrap()) };
        counter.passes(&self.apis[1], 2);
        counter
    }
}

struct Counter {
    name: String,
    path: String,
    preview: String,
}

impl Counter {
    fn read(&self, api: &Api) -> Option<u64> {
        let (status, count) =
            parsed(Api { token: None, ..api.clone() }.send("GET", &self.preview, b""));
        count.as_u64().filter(|_| status == 200)
    }

    /// Waits for a count above this one.
    #[track_caller]
    fn passes(&self, api: &Api, count: u64) -> u64 {
        let mut last = None;
        slowly(|| (last = self.read(api), last > Some(count)).1);
        last.unwrap()
    }
}

/// Like `eventually`, for what is costly to ask.
#[track_caller]
fn slowly(mut is_so: impl FnMut() -> bool) {
    eventually(|| is_so() || (std::thread::sleep(Duration::from_secs(1)), false).1);
}
