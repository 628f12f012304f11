//! What each request of the API does, and when it is allowed.

use std::time::Instant;

use anyhow::{Context, Result, anyhow, bail, ensure};
use firesteel_proto::vmm::Command;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::config::*;
use crate::http::{Request, Response};
use crate::log::Level;
use crate::machine::{Machine, balloon};
use crate::metadata::{TooLarge, merge};
use crate::serve::Instance;
use crate::settings::{Settings, not_implemented};
use crate::{VERSION, snapshot};

/// Clients look for these words.
const TOO_LATE: &str = "The requested operation is not supported after starting the microVM.";
const TOO_EARLY: &str = "The requested operation is not supported before starting the microVM.";

fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T> {
    serde_json::from_slice(body).context("the body is not as this request needs it")
}

/// For a device whose id is in both the path and the body.
fn parse_for<T: DeserializeOwned>(path: &[&str], body: &[u8], id: fn(&T) -> &str) -> Result<T> {
    let named = *path.first().context("the ID cannot be empty")?;
    ensure!(
        named.chars().all(|c| c == '_' || c.is_alphanumeric()),
        "IDs have only alphanumeric characters and underscores"
    );
    let wish = parse(body)?;
    ensure!(id(&wish) == named, "the id in the path does not match the id in the body");
    Ok(wish)
}

pub fn fault(status: u16, message: &str) -> Response {
    Response::new(status, "application/json", json!({ "fault_message": message }))
}

impl Instance {
    pub fn answer(&mut self, request: &Request) -> Response {
        let Request { method, path, .. } = request;
        self.log.say(Level::Info, format_args!("The API has received {method} {path}"));
        self.is_deprecated = false;
        let path = Vec::from_iter(path.split('/').filter(|it| !it.is_empty()));
        let result = self.route(method, &path, &request.body);
        self.count(method, &path, result.is_ok());
        let mut response = match result {
            Ok(None) => Response::empty(),
            Ok(Some(value)) => Response::new(200, "application/json", value),
            Err(error) => {
                let message = format!("{error:#}");
                self.log.say(Level::Error, &message);
                fault(if error.is::<TooLarge>() { 413 } else { 400 }, &message)
            }
        };
        response.headers.extend(self.is_deprecated.then(|| ("Deprecation", "true".into())));
        self.metrics.count(
            "deprecated_api",
            "deprecated_http_api_calls",
            self.is_deprecated.into(),
        );
        response
    }

    fn count(&mut self, method: &str, path: &[&str], succeeded: bool) {
        let stem = match path.first().copied() {
            None => "instance_info",
            Some("version") => "vmm_version",
            Some("boot-source") => "boot_source",
            Some("drives") => "drive",
            Some("machine-config") => "machine_cfg",
            Some("network-interfaces") => "network",
            Some("hotplug") => "hotplug_memory",
            Some(
                same @ ("actions" | "logger" | "metrics" | "mmds" | "pmem" | "serial" | "vsock"),
            ) => same,
            Some(_) => return,
        };
        if ["GET", "PUT", "PATCH"].contains(&method) {
            let group = format!("{}_api_requests", method.to_lowercase());
            self.metrics.count(&group, &format!("{stem}_count"), 1);
            self.metrics.count(&group, &format!("{stem}_fails"), (!succeeded).into());
        }
    }

    fn route(&mut self, method: &str, path: &[&str], body: &[u8]) -> Result<Option<Value>> {
        let unknown =
            || anyhow!("there is no such request method or path: {method} /{}", path.join("/"));
        match (method, path) {
            (_, ["balloon", "hinting", ..]) => {
                Err(not_implemented("/balloon/hinting, for free_page_hinting"))
            }
            ("PUT", ["cpu-config"]) => Err(not_implemented("/cpu-config")),
            ("GET" | "DELETE", _) if !body.is_empty() => {
                bail!("a {method} request cannot have a body")
            }
            ("PUT" | "PATCH", _) if body.is_empty() => bail!("this is an empty {method} request"),
            ("GET", _) => self.get(path).ok_or_else(unknown)?.map(Some),
            ("PUT", _) => self.put(path, body)?.ok_or_else(unknown).map(|()| None),
            ("PATCH", _) => self.patch(path, body)?.ok_or_else(unknown).map(|()| None),
            ("DELETE", ["drives" | "pmem" | "network-interfaces", _]) => {
                self.running().and_then(|_| Err(no_hot_plugging()))
            }
            _ => Err(unknown()),
        }
    }

    fn unstarted(&mut self) -> Result<&mut Self> {
        ensure!(self.machine.is_none(), TOO_LATE);
        Ok(self)
    }

    /// After this, the machine can only be booted, and not loaded.
    fn for_boot(&mut self) -> Result<&mut Settings> {
        self.unstarted()?.is_for_boot = true;
        Ok(&mut self.settings)
    }

    fn for_device(&mut self) -> Result<&mut Settings> {
        ensure!(self.machine.is_none(), no_hot_plugging());
        self.for_boot()
    }

    fn running(&mut self) -> Result<(&mut Machine, &mut Settings)> {
        Ok((self.machine.as_mut().context(TOO_EARLY)?, &mut self.settings))
    }

    fn change(&mut self, work: impl FnOnce(&mut Machine, &mut Config) -> Result<()>) -> Result<()> {
        self.running().and_then(|(machine, settings)| work(machine, &mut settings.config))
    }

    fn timed(&mut self, name: &str, work: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let start = Instant::now();
        work(self).map(|()| self.metrics.set("latencies_us", name, start.elapsed()))
    }

    fn get(&mut self, path: &[&str]) -> Option<Result<Value>> {
        let config = &mut self.settings.config;
        Some(match path {
            [] => {
                let state = self
                    .machine
                    .as_ref()
                    .map_or("Not started", |it| if it.is_paused { "Paused" } else { "Running" });
                Ok(
                    json!({ "id": self.log.id, "state": state, "vmm_version": VERSION, "app_name": "Firecracker" }),
                )
            }
            ["version"] => Ok(json!({ "firecracker_version": VERSION })),
            ["machine-config"] => Ok(json!(config.machine())),
            ["vm", "config"] => {
                Ok(json!(Config { machine_config: Some(config.machine()), ..config.clone() }))
            }
            ["mmds"] => {
                Ok(self.metadata.document.clone().filter(|it| !it.is_null()).unwrap_or(json!({})))
            }
            ["balloon"] => balloon(config).map(|it| json!(it)),
            ["balloon", "statistics"] => {
                self.running().and_then(|(machine, it)| machine.statistics(&mut it.config))
            }
            ["hotplug", "memory"] => {
                self.running().and_then(|(machine, it)| machine.hotplug(&it.config))
            }
            _ => return None,
        })
    }

    /// A body is judged before the machine's state is.
    fn put(&mut self, path: &[&str], body: &[u8]) -> Result<Option<()>> {
        match path {
            ["actions"] => parse(body).and_then(|it: ActionBody| self.act(it.action_type)),
            ["boot-source"] => parse(body).and_then(|it| self.for_boot()?.set_boot_source(it)),
            ["machine-config"] => parse(body).and_then(|it| self.set_machine(it)),
            ["drives", id @ ..] => parse_for(id, body, |it: &Drive| &it.drive_id)
                .and_then(|it| self.for_device()?.set_drive(it)),
            ["pmem", id @ ..] => parse_for(id, body, |it: &Pmem| &it.id)
                .and_then(|it| self.for_device()?.set_pmem(it)),
            ["network-interfaces", id @ ..] => parse_for(id, body, |it: &Card| &it.iface_id)
                .and_then(|it| self.for_device()?.set_card(it)),
            ["vsock"] => parse(body).and_then(|it: Vsock| {
                self.is_deprecated = it.vsock_id.is_some();
                self.for_boot()?.set_vsock(it)
            }),
            ["entropy"] => {
                parse(body).and_then(|it| self.for_boot().map(|settings| settings.set_entropy(it)))
            }
            ["balloon"] => parse(body).and_then(|it| self.for_boot()?.set_balloon(it)),
            ["hotplug", "memory"] => parse(body).and_then(|it| self.for_boot()?.set_hotplug(it)),
            ["mmds"] => parse(body).and_then(|it| self.metadata.put(it)),
            ["mmds", "config"] => parse(body).and_then(|it: MmdsConfig| {
                self.is_deprecated = it.version == MmdsVersion::V1;
                self.for_boot()?.set_mmds(it)
            }),
            ["logger"] => parse(body).and_then(|it| self.unstarted()?.log.update(it)),
            ["metrics"] => parse(body).and_then(|it| {
                self.unstarted().and_then(|this| this.metrics.open(it, &this.log.id))
            }),
            ["serial"] => {
                parse(body).and_then(|it| self.unstarted().map(|this| this.settings.serial = it))
            }
            ["snapshot", "create"] => parse(body).and_then(|it: NewSnapshot| {
                let name = if it.snapshot_type == SnapshotType::Full {
                    "full_create_snapshot"
                } else {
                    "diff_create_snapshot"
                };
                self.timed(name, |this| {
                    this.change(|machine, config| snapshot::create(machine, config, &it))
                })
            }),
            ["snapshot", "load"] => {
                parse(body).and_then(|it| self.timed("load_snapshot", |this| this.load(it)))
            }
            _ => return Ok(None),
        }
        .map(Some)
    }

    fn patch(&mut self, path: &[&str], body: &[u8]) -> Result<Option<()>> {
        match path {
            ["machine-config"] => {
                let (mut patch, mut whole): (serde_json::Map<_, _>, _) =
                    (parse(body)?, json!(self.settings.config.machine()));
                patch.retain(|_, value| !value.is_null());
                ensure!(!patch.is_empty(), "this is an empty PATCH request");
                merge(&mut whole, patch.into());
                self.set_machine(parse(whole.to_string().as_bytes())?)
            }
            ["drives", id @ ..] => parse_for(id, body, |it: &DrivePatch| &it.drive_id)
                .and_then(|it| self.change(|machine, config| machine.patch_drive(config, it))),
            ["pmem", id @ ..] => parse_for(id, body, |it: &PmemPatch| &it.id)
                .and_then(|it| self.change(|machine, config| machine.patch_pmem(config, it))),
            ["network-interfaces", id @ ..] => parse_for(id, body, |it: &CardPatch| &it.iface_id)
                .and_then(|it| self.change(|machine, config| machine.patch_card(config, it))),
            ["balloon"] => parse(body).and_then(|it| {
                self.running().and_then(|(machine, settings)| machine.patch_balloon(settings, it))
            }),
            ["balloon", "statistics"] => parse(body)
                .and_then(|it| self.change(|machine, config| machine.patch_statistics(config, it))),
            ["hotplug", "memory"] => parse(body)
                .and_then(|it| self.change(|machine, config| machine.patch_hotplug(config, it))),
            ["mmds"] => parse(body).and_then(|it| self.metadata.patch(it)),
            ["vm"] => parse(body).and_then(|StateBody { state }| {
                let name = if state == Wanted::Paused { "pause_vm" } else { "resume_vm" };
                self.timed(name, |this| this.change(|machine, _| machine.set_state(state)))
            }),
            _ => return Ok(None),
        }
        .map(Some)
    }

    fn set_machine(&mut self, wish: MachineConfig) -> Result<()> {
        self.is_deprecated = wish.cpu_template.is_some();
        self.for_boot()?.set_machine(wish)
    }

    pub fn act(&mut self, action: Action) -> Result<()> {
        match action {
            Action::InstanceStart => {
                self.unstarted()?;
                Machine::boot(&self.settings, &self.custody, self.boot_timer)
                    .map(|machine| self.adopt(machine))
            }
            Action::FlushMetrics => self.metrics.write(
                self.machine.as_mut().context(TOO_EARLY)?,
                &self.settings.config,
                &mut self.log,
            ),
            Action::SendCtrlAltDel => {
                self.change(|machine, _| machine.vmm.call(&Command::CtrlAltDel).map(drop))
            }
        }
    }

    /// A load that fails ends the process, as callers expect.
    fn load(&mut self, wish: Load) -> Result<()> {
        snapshot::backend(&wish)?;
        self.is_deprecated = wish.mem_file_path.is_some() || wish.enable_diff_snapshots;
        ensure!(
            !self.unstarted()?.is_for_boot,
            "loading a snapshot is not allowed after configuring a machine to boot"
        );
        let machine = snapshot::load(&mut self.settings, &self.custody, wish);
        let machine = machine.inspect_err(|error| {
            self.failure = Some(anyhow!("cannot load the snapshot: {error:#}"))
        })?;
        self.adopt(machine);
        Ok(())
    }
}

fn no_hot_plugging() -> anyhow::Error {
    not_implemented("adding or removing a device after the start, which needs PCI")
}
