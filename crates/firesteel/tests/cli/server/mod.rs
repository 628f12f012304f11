//! `firesteel serve`, through real HTTP.

mod access;
mod bad_input;
mod code;
mod files;
mod lifetimes;
mod pools;
mod previews;
mod processes;
mod remote;
mod sandboxes;
mod schema;
mod soak;
mod stores;

use std::io::{BufRead, BufReader, Read};
use std::time::{Duration, Instant};

use firesteel_testkit::{Running, Signal};
use serde_json::{Value, json};

use crate::workplace::Workplace;

/// It has a token of the tenant `acme`, whose things go when it is dropped.
pub struct Server<'a> {
    pub place: Workplace<'a>,
    pub api: Api,
    flags: String,
    process: Option<Running>,
}

#[derive(Clone)]
pub struct Api {
    pub url: String,
    pub token: Option<String>,
    pub agent: ureq::Agent,
}

pub type Response = ureq::http::Response<ureq::Body>;

#[track_caller]
pub fn eventually(mut is_so: impl FnMut() -> bool) {
    let began = Instant::now();
    while !is_so() {
        assert!(began.elapsed() < Duration::from_secs(240), "it has not come about");
        std::thread::sleep(Duration::from_millis(100));
    }
}

/// The flag that `serve` and `mcp` need on this machine.
pub fn emulate() -> &'static str {
    if firesteel_host::Host::detect(&std::env::temp_dir()).unwrap().emulated() {
        "--emulate"
    } else {
        ""
    }
}

impl Server<'static> {
    pub fn start(flags: &str) -> Self {
        Self::in_place(Workplace::new(), flags)
    }
}

impl<'a> Server<'a> {
    pub fn in_place(place: Workplace<'a>, flags: &str) -> Self {
        let config = ureq::Agent::config_builder()
            .http_status_as_error(false)
            .max_redirects(0)
            .proxy(None)
            .max_idle_age(Duration::from_secs(5));
        let api = Api {
            url: "http://127.0.0.1:0".into(),
            token: None,
            agent: config.timeout_global(Some(Duration::from_secs(600))).build().into(),
        };
        let flags = format!("--public-image busybox {flags} {}", emulate());
        let mut server = Self { place, api, flags, process: None };
        server.run();
        server.api = server.token("--tenant acme");
        server
    }

    /// On the port that it had.
    pub fn run(&mut self) {
        let (log, address) =
            (self.place.folder.path().join("log"), self.api.url.split_once("//").unwrap().1);
        let _ = std::fs::remove_file(&log);
        let script = format!(
            "cd {}; exec firesteel serve --listen {address} {} 2>log",
            self.place.folder.path().display(),
            self.flags
        );
        self.process =
            Some(self.place.firesteel.shell(&script).timeout(Duration::from_secs(3000)).spawn());
        let line = || {
            std::fs::read_to_string(&log)
                .ok()
                .filter(|text| text.contains("unix://") || text.starts_with("firesteel:"))
        };
        eventually(|| line().is_some());
        self.api.url = line()
            .unwrap()
            .split_once("listening on ")
            .unwrap_or_else(|| panic!("{:?}", line()))
            .1
            .split(' ')
            .next()
            .unwrap()
            .into();
    }

    pub fn end(&mut self, signal: Signal) {
        if let Some(process) = self.process.take() {
            process.signal(signal);
            let _ = process.finish();
        }
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(self.place.folder.path().join("log")).unwrap()
    }

    pub fn id(&self) -> u32 {
        self.process.as_ref().unwrap().id()
    }

    pub fn descriptors(&self) -> usize {
        std::fs::read_dir(format!("/proc/{}/fd", self.id())).unwrap().count()
    }

    /// It can pull from no registry, unless `flags` allow that.
    pub fn token(&self, flags: &str) -> Api {
        let script = format!(
            "firesteel token create {} --allow-only '*.invalid' {flags}",
            crate::vm::fresh_name()
        );
        Api { token: Some(self.place.ok(&script).trim().into()), ..self.api.clone() }
    }

    /// Bash, in which firesteel works through the server.
    pub fn afar(&self, script: &str) -> String {
        format!(
            "export FIRESTEEL_HOST={} FIRESTEEL_TOKEN={} FIRESTEEL_HOME=$PWD/afar\n{script}",
            self.api.url,
            self.api.token.as_ref().unwrap()
        )
    }
}

impl Drop for Server<'_> {
    fn drop(&mut self) {
        self.end(Signal::TERM);
        let clear = r#"clear() { firesteel $1 -q | xargs -r firesteel $2; }
            for tenant in acme rival; do export FIRESTEEL_TENANT=$tenant
                clear 'pool ls' 'pool rm'; clear 'ps -a' 'rm -f'; clear 'template ls' 'template rm'
                clear 'snapshot ls' 'snapshot rm'; clear 'volume ls' 'volume rm'; clear 'network ls' 'network rm'
            done"#;
        let _ = self.place.run(clear);
    }
}

impl Api {
    pub fn attempt(
        &self,
        method: &str,
        path: &str,
        headers: &[(&str, &str)],
        body: &[u8],
    ) -> Result<Response, ureq::Error> {
        let mut request =
            ureq::http::Request::builder().method(method).uri(format!("{}{path}", self.url));
        request = self
            .token
            .iter()
            .fold(request, |it, token| it.header("Authorization", format!("Bearer {token}")));
        request = headers.iter().fold(request, |it, (name, value)| it.header(*name, *value));
        match method {
            "GET" | "DELETE" => self.agent.run(request.body(()).unwrap()),
            _ => self.agent.run(request.body(body).unwrap()),
        }
    }

    pub fn send(&self, method: &str, path: &str, body: &[u8]) -> Response {
        self.attempt(method, path, &[], body).unwrap()
    }

    /// `line` is a method and a path.
    pub fn call(&self, line: &str, body: Value) -> (u16, Value) {
        let (method, path) = line.split_once(' ').unwrap();
        parsed(self.send(method, path, body.to_string().as_bytes()))
    }

    #[track_caller]
    pub fn ok(&self, line: &str, body: Value) -> Value {
        let (status, answer) = self.call(line, body);
        assert!(status < 300, "{line}: {status} {answer}");
        answer
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        self.ok(&format!("GET {path}"), Value::Null)
    }

    /// `expected` is a code, a colon and a part of the message.
    #[track_caller]
    pub fn refuses(&self, line: &str, body: Value, expected: &str) {
        let ((status, answer), (code, words)) =
            (self.call(line, body), expected.split_once(": ").unwrap());
        assert!(
            status >= 400
                && answer["code"] == code
                && answer["message"].as_str().unwrap().contains(words),
            "{line}: {status} {answer}"
        );
    }

    /// Gives its path.
    #[track_caller]
    pub fn create(&self, wish: Value) -> String {
        format!("/v1/sandboxes/{}", self.ok("POST /v1/sandboxes", wish)["id"].as_str().unwrap())
    }

    #[track_caller]
    pub fn busybox(&self) -> String {
        self.create(json!({ "image": "busybox" }))
    }

    #[track_caller]
    pub fn sh(&self, sandbox: &str, script: &str) -> String {
        let result =
            self.ok(&format!("POST {sandbox}/exec"), json!({ "command": ["sh", "-ec", script] }));
        assert_eq!(result["exit"]["code"], 0, "{script}: {result}");
        result["stdout"].as_str().unwrap().into()
    }
}

pub fn bytes(response: Response) -> Vec<u8> {
    let mut all = Vec::new();
    response.into_body().into_reader().read_to_end(&mut all).map(|_| all).unwrap()
}

pub fn parsed(response: Response) -> (u16, Value) {
    (response.status().as_u16(), serde_json::from_slice(&bytes(response)).unwrap_or_default())
}

/// The data of each event, until the stream ends or breaks.
pub fn events(response: Response) -> impl Iterator<Item = Value> {
    if response.headers()["content-type"] != "text/event-stream" {
        panic!("{:?}", parsed(response));
    }
    let lines = BufReader::new(response.into_body().into_reader()).lines().map_while(Result::ok);
    lines.filter_map(|line| serde_json::from_str(line.strip_prefix("data: ")?).ok())
}
