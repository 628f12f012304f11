//! Every key of the Compose specification: its type, its short form, and whether a VM can honour it.

use anyhow::Result;
use serde_json::Value;

use self::Shape::*;
use crate::short;

pub enum Shape {
    Any,
    Text,
    Flag,
    Integer,
    Number,
    Size,
    Time,
    /// Octal digits.
    Mode,
    Path,
    /// A path, unless it is a URL.
    Context,
    /// A command, which an override replaces whole.
    Words,
    /// A mapping, or a list of `KEY[=VALUE]`.
    Pairs(&'static Shape),
    /// `NAME=VALUE` texts, which can come as a mapping too.
    Entries,
    /// One item alone stands for a list. Of two with the same identity, the later stays.
    List(&'static Shape, fn(&Value) -> String),
    /// With names of the user's choice. A list of names stands for it too, with this JSON for each.
    Map(&'static Shape, &'static str),
    /// Each entry has several keys, with spaces between.
    Keys(&'static [(&'static str, Shape)]),
    /// A scalar is first made long. Within a list, it may stand for several items.
    Short(fn(&str) -> Result<Value>, &'static Shape),
    /// Leaving it out changes no result, for this reason.
    Idle(&'static str, &'static Shape),
    /// Leaving it out would.
    Impossible(&'static str, &'static Shape),
}

impl Shape {
    /// What is inside the wrappers.
    pub fn core(&self) -> &Self {
        match self {
            Short(_, inner) | Idle(_, inner) | Impossible(_, inner) => inner.core(),
            _ => self,
        }
    }

    pub fn of_key(&self, key: &str) -> Option<&'static Self> {
        match *self.core() {
            Keys(keys) => {
                keys.iter().find(|(names, _)| names.split(' ').any(|it| it == key)).map(|it| &it.1)
            }
            Map(inner, _) | Pairs(inner) => Some(inner),
            Any => Some(&Any),
            _ => None,
        }
    }
}

fn whole(item: &Value) -> String {
    item.to_string()
}

fn by_target(item: &Value) -> String {
    let place = item.get("target").unwrap_or(&item["source"]).as_str().unwrap_or_default();
    place.trim_start_matches("/run/secrets/").trim_matches('/').into()
}

fn by_port(port: &Value) -> String {
    let field = |key, usual| port[key].as_str().unwrap_or(usual);
    let [address, protocol] = [field("host_ip", "0.0.0.0"), field("protocol", "tcp")];
    format!("{address} {} {} {protocol}", port["published"], port["target"])
}

const OWN_KERNEL: &str = "a service has a kernel to itself, and all of its capabilities";
const OWN_SHARE: &str = "a VM is bounded by its vCPUs and memory";
const NO_SWARM: &str = "it is for a swarm";
const NO_DEVICES: &str = "a VM has none of the host's devices";
const NOT_SHARED: &str = "a VM shares no namespace";
const NO_DRIVER: &str = "there are no drivers to choose from";
const MISSING: &str = "firesteel does not have it";

const TEXTS: Shape = List(&Text, whole);
const LABELS: Shape = Pairs(&Text);
const GRANTS: Shape = List(
    &Short(short::source, &Keys(&[("source target uid gid", Text), ("mode", Mode)])),
    by_target,
);
const LIMITS: Shape = Map(&Any, "null");

const BUILD: Shape = Keys(&[
    ("context", Context),
    ("dockerfile dockerfile_inline target network", Text),
    ("args labels", LABELS),
    ("additional_contexts", Pairs(&Context)),
    ("ssh extra_hosts", Entries),
    ("secrets", GRANTS),
    ("tags platforms", TEXTS),
    ("no_cache pull", Flag),
    ("cache_from cache_to", Idle("the cache of steps is this machine's", &TEXTS)),
    ("entitlements", Idle(OWN_KERNEL, &TEXTS)),
    ("privileged", Idle(OWN_KERNEL, &Flag)),
    ("isolation", Idle(OWN_KERNEL, &Text)),
    ("shm_size", Idle("/dev/shm can take half of a build's memory", &Size)),
    ("ulimits", Idle("a build has Linux's highest limits", &LIMITS)),
    ("provenance sbom", Idle("no attestation is made", &Text)),
    ("no_cache_filter", Impossible(MISSING, &TEXTS)),
]);

const DEPLOY: Shape = Keys(&[
    ("replicas", Integer),
    (
        "resources",
        Keys(&[
            (
                "limits",
                Keys(&[("cpus", Number), ("memory", Size), ("pids", Idle(OWN_SHARE, &Integer))]),
            ),
            (
                "reservations",
                Keys(&[
                    ("cpus", Idle(OWN_SHARE, &Number)),
                    ("memory", Idle(OWN_SHARE, &Size)),
                    ("devices generic_resources", Impossible(NO_DEVICES, &Any)),
                ]),
            ),
        ]),
    ),
    (
        "restart_policy",
        Keys(&[
            ("condition", Text),
            ("max_attempts", Integer),
            ("delay window", Idle(NO_SWARM, &Time)),
        ]),
    ),
    ("labels", Idle(NO_SWARM, &LABELS)),
    ("mode endpoint_mode placement rollback_config update_config", Idle(NO_SWARM, &Any)),
]);

const PORT: Shape =
    Keys(&[("name mode host_ip published protocol app_protocol", Text), ("target", Integer)]);

const MOUNT: Shape = Keys(&[
    ("type source target consistency", Text),
    ("read_only", Flag),
    (
        "bind",
        Keys(&[
            ("create_host_path", Flag),
            ("selinux", Text),
            (
                "propagation recursive",
                Idle("a VM sees the host's mounts as they are at its start", &Text),
            ),
        ]),
    ),
    (
        "volume",
        Keys(&[
            ("nocopy", Flag),
            ("labels", Idle("volumes have no labels", &LABELS)),
            ("subpath", Impossible(MISSING, &Text)),
        ]),
    ),
    ("tmpfs", Keys(&[("size", Size), ("mode", Integer)])),
    ("image", Impossible(MISSING, &Any)),
]);

const ATTACHMENT: Shape = Keys(&[
    ("aliases", TEXTS),
    ("ipv4_address", Text),
    ("priority gw_priority", Idle("a VM has one card, and one way out", &Integer)),
    ("driver_opts", Idle(NO_DRIVER, &LABELS)),
    (
        "ipv6_address link_local_ips mac_address interface_name",
        Impossible("private networks are IPv4, on one card", &Any),
    ),
]);

const SERVICE: Shape = Keys(&[
    (
        "image user working_dir hostname container_name network_mode platform pull_policy restart stop_signal",
        Text,
    ),
    ("build", Short(short::build, &BUILD)),
    ("command entrypoint", Words),
    ("environment labels sysctls", LABELS),
    (
        "env_file",
        List(
            &Short(short::path, &Keys(&[("path", Path), ("format", Text), ("required", Flag)])),
            whole,
        ),
    ),
    ("ports", List(&Short(short::ports, &PORT), by_port)),
    ("expose dns dns_search links profiles tmpfs", TEXTS),
    ("extra_hosts", Entries),
    ("networks", Map(&ATTACHMENT, "null")),
    ("volumes", List(&Short(short::mount, &MOUNT), by_target)),
    ("secrets configs", GRANTS),
    (
        "healthcheck",
        Keys(&[
            ("test", Short(short::test, &Words)),
            ("interval timeout start_period start_interval", Time),
            ("retries", Integer),
            ("disable", Flag),
        ]),
    ),
    (
        "depends_on",
        Map(
            &Keys(&[("condition", Text), ("restart required", Flag)]),
            r#"{"condition": "service_started", "required": true}"#,
        ),
    ),
    ("extends", Short(short::service, &Keys(&[("service", Text), ("file", Path)]))),
    ("deploy", DEPLOY),
    // Every VM has an init.
    ("read_only tty stdin_open attach init", Flag),
    ("stop_grace_period", Time),
    ("mem_limit shm_size", Size),
    ("cpus", Number),
    ("scale cpu_count", Integer),
    ("ulimits", LIMITS),
    ("cap_add cap_drop security_opt device_cgroup_rules", Idle(OWN_KERNEL, &TEXTS)),
    ("privileged oom_kill_disable", Idle(OWN_KERNEL, &Flag)),
    ("runtime isolation userns_mode cgroup cgroup_parent", Idle(OWN_KERNEL, &Text)),
    (
        "cpu_percent cpu_shares cpu_quota cpu_period cpu_rt_period cpu_rt_runtime oom_score_adj pids_limit",
        Idle(OWN_SHARE, &Integer),
    ),
    ("mem_reservation memswap_limit mem_swappiness", Idle(OWN_SHARE, &Size)),
    ("cpuset blkio_config storage_opt", Idle(OWN_SHARE, &Any)),
    (
        "logging",
        Idle("output goes to the VM's own log", &Keys(&[("driver", Text), ("options", LABELS)])),
    ),
    ("annotations", Idle("nothing reads them", &LABELS)),
    ("develop", Idle("there is no `compose watch`", &Any)),
    ("dns_opt", Idle("the host's resolver is asked", &TEXTS)),
    ("pull_refresh_after", Idle("`compose pull` refreshes images", &Text)),
    ("devices", Impossible(NO_DEVICES, &List(&Short(short::device, &Any), by_target))),
    ("gpus use_api_socket", Impossible(NO_DEVICES, &Any)),
    ("ipc pid uts", Impossible(NOT_SHARED, &Text)),
    ("volumes_from", Impossible("give both services a named volume", &TEXTS)),
    ("group_add external_links", Impossible(MISSING, &TEXTS)),
    (
        "domainname mac_address credential_spec label_file models provider pre_start post_start pre_stop",
        Impossible(MISSING, &Any),
    ),
]);

const NETWORK: Shape = Keys(&[
    ("name driver", Text),
    ("external internal attachable", Flag),
    (
        "ipam",
        Keys(&[
            ("driver", Text),
            ("options", Idle(NO_DRIVER, &LABELS)),
            (
                "config",
                List(
                    &Keys(&[
                        ("subnet", Text),
                        (
                            "ip_range gateway aux_addresses",
                            Idle("addresses come from all of the subnet", &Any),
                        ),
                    ]),
                    |pool| pool["subnet"].to_string(),
                ),
            ),
        ]),
    ),
    ("driver_opts", Idle(NO_DRIVER, &LABELS)),
    ("labels", Idle("networks have no labels", &LABELS)),
    ("enable_ipv4 enable_ipv6", Idle("private networks are IPv4", &Flag)),
]);

const VOLUME: Shape = Keys(&[
    ("name driver", Text),
    ("external", Flag),
    ("labels", Idle("volumes have no labels", &LABELS)),
    ("driver_opts", Impossible(NO_DRIVER, &LABELS)),
]);

const CONTENT: Shape = Keys(&[
    ("name environment content", Text),
    ("file", Path),
    ("labels", Idle("nothing reads them", &LABELS)),
    ("external", Impossible(NO_SWARM, &Flag)),
    ("driver driver_opts template_driver", Impossible(NO_DRIVER, &Any)),
]);

const INCLUDE: Shape = Keys(&[("path env_file", List(&Path, whole)), ("project_directory", Path)]);

pub const FILE: Shape = Keys(&[
    ("name version", Text),
    ("include", List(&Short(short::path, &INCLUDE), whole)),
    ("services", Map(&SERVICE, "")),
    ("networks", Map(&NETWORK, "")),
    ("volumes", Map(&VOLUME, "")),
    ("secrets configs", Map(&CONTENT, "")),
    ("models jobs", Impossible(MISSING, &Any)),
]);
