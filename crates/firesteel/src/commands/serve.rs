//! `firesteel serve`

use std::ffi::OsString;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::{Args as _, FromArgMatches};
use firesteel_engine::StoreSettings;
use firesteel_host::Host;
use firesteel_image::Reference;
use firesteel_net::policy::domain;
use firesteel_net::port::Ports;
use firesteel_platform::{CLOSED_PORTS, Settings};
use firesteel_proto::ByteSize;
use firesteel_server::Config;

use crate::grant_flags::GrantFlags;

/// Serve sandboxes over HTTP. The policy and folder flags are for callers on the socket who have no token
#[derive(clap::Args)]
pub struct Args {
    /// Read these flags from a TOML file too, each by its long name
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Listen on this socket [default: server.sock in FIRESTEEL_HOME]
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,
    /// Listen on TCP too, where every call needs a token
    #[arg(long, value_name = "ADDRESS:PORT")]
    listen: Vec<SocketAddr>,
    /// Use TLS there, with this chain of certificates in PEM
    #[arg(long, value_name = "FILE")]
    tls_cert: Option<PathBuf>,
    /// The certificate's key
    #[arg(long, value_name = "FILE")]
    tls_key: Option<PathBuf>,
    /// Listen beyond loopback without TLS, behind a proxy that has it
    #[arg(long)]
    plain_http: bool,
    /// How browsers reach the server, for preview URLs [default: as its caller has]
    #[arg(long, value_name = "URL")]
    public_url: Option<String>,
    /// Serve each preview on a name of its own below this domain too
    #[arg(long, value_name = "DOMAIN", value_parser = domain)]
    preview_domain: Option<String>,
    /// Let every tenant use this image of yours
    #[arg(long, value_name = "IMAGE")]
    public_image: Vec<Reference>,
    /// Open one of the ports for mail and mining, which are closed to every caller
    #[arg(long, value_name = "PORT", value_delimiter = ',')]
    open_port: Vec<u16>,
    /// Start no VM that would leave less RAM free
    #[arg(long, value_name = "SIZE", default_value_t = Settings::KEEP_MEMORY)]
    keep_memory: ByteSize,
    /// Make nothing while less of the disk is free
    #[arg(long, value_name = "SIZE", default_value_t = Settings::KEEP_DISK)]
    keep_disk: ByteSize,
    /// How many VMs may be starting for pools at once [default: half of the CPUs]
    #[arg(long, value_name = "COUNT")]
    pool_starts: Option<std::num::NonZero<usize>>,
    /// The largest file, archive or image that a request may bring
    #[arg(long, value_name = "SIZE", default_value_t = ByteSize::gib(16))]
    max_upload: ByteSize,
    /// Let callers move their sandboxes to this server
    #[arg(long, value_name = "URL")]
    peer: Vec<String>,
    /// Do `store set` with this first
    #[arg(long, value_name = "URL")]
    store: Option<String>,
    /// Run the VMs in the emulated host, which is no barrier to hostile code
    #[arg(long)]
    emulate: bool,
    #[command(flatten)]
    grant: GrantFlags,
    #[command(flatten)]
    node: super::cluster::NodeFlags,
}

fn flags_in(path: &Path) -> Result<Vec<OsString>> {
    let (table, mut flags): (toml::Table, _) =
        (toml::from_str(&fs_err::read_to_string(path)?)?, Vec::new());
    for (key, value) in table {
        let flag = format!("--{}", key.replace('_', "-"));
        ensure!(key != "config", "it cannot name another");
        for item in value.as_array().cloned().unwrap_or(vec![value]) {
            flags.extend(match item {
                toml::Value::Boolean(is_on) => is_on.then(|| flag.clone()),
                toml::Value::String(text) => Some(format!("{flag}={text}")),
                toml::Value::Integer(number) => Some(format!("{flag}={number}")),
                _ => bail!("{key} is no string, number, boolean or list of those"),
            });
        }
    }
    Ok(flags.into_iter().map(Into::into).collect())
}

/// The command line's own flags come after the file's, and so win.
fn with_config(path: &Path) -> Result<Args> {
    let own = std::env::args_os().skip_while(|word| word != "serve").skip(1);
    let command = Args::augment_args(clap::Command::new("serve"))
        .no_binary_name(true)
        .args_override_self(true)
        .disable_help_flag(true);
    let matches = command.try_get_matches_from(flags_in(path)?.into_iter().chain(own));
    let brief = |error: clap::Error| {
        anyhow!(
            "{}",
            error.to_string().lines().next().unwrap_or_default().trim_start_matches("error: ")
        )
    };
    Ok(Args::from_arg_matches(&matches.map_err(brief)?)?)
}

pub fn run(mut args: Args) -> Result<ExitCode> {
    if let Some(path) = args.config {
        args = with_config(&path).with_context(|| format!("cannot use {}", path.display()))?;
    }
    ensure!(
        crate::target::tenant() == firesteel_host::LOCAL_TENANT,
        "a server serves every tenant"
    );
    ensure!(
        args.tls_cert.is_some() == args.tls_key.is_some(),
        "give both --tls-cert and --tls-key"
    );
    ensure!(
        args.public_url.iter().all(|url| url.starts_with("http://") || url.starts_with("https://")),
        "--public-url starts with https:// or http://"
    );
    ensure!(
        args.open_port.iter().all(|port| CLOSED_PORTS.contains(port)),
        "--open-port takes those that are closed: {CLOSED_PORTS:?}"
    );
    let home = firesteel_host::home()?;
    if let Some(code) = args.node.leave_pod()? {
        return Ok(code);
    }
    let host = host_for_strangers(&home, args.emulate)?;
    if let Some(url) = args.store {
        let old = StoreSettings::of(&home)?;
        let cache = old.as_ref().map_or(StoreSettings::CACHE, |it| it.cache);
        // An outage of the store must not keep a server from starting again.
        if old != Some(StoreSettings::new(url.clone(), cache)) {
            super::store::set(url, cache)?;
        }
    }
    let settings = Settings {
        closed_ports: CLOSED_PORTS
            .into_iter()
            .filter(|port| !args.open_port.contains(port))
            .map(Ports::one)
            .collect(),
        public_images: args.public_image,
        keep_memory: args.keep_memory,
        keep_disk: args.keep_disk,
        pool_starts: args
            .pool_starts
            .map_or(std::thread::available_parallelism()?.get().div_ceil(2), Into::into),
        complain: firesteel_server::complain,
    };
    let mut config = Config {
        socket: args.socket.unwrap_or(usual_socket(&home)),
        listen: args.listen,
        tls: args.tls_cert.zip(args.tls_key),
        plain_http: args.plain_http,
        public_url: args.public_url,
        preview_domain: args.preview_domain,
        max_upload: args.max_upload,
        peers: args.peer,
        grant: args.grant.grant(),
        extension: None,
    };
    args.node.join(&home, &settings, &mut config)?;
    firesteel_server::serve(&home, host, config, settings).map(|()| ExitCode::SUCCESS)
}

pub fn host_for_strangers(home: &Path, emulate: bool) -> Result<Host> {
    let host = if emulate { Host::emulate(home)? } else { Host::detect(home)? };
    ensure!(
        emulate || !host.emulated(),
        "VMs here would run in the emulated host, which is no barrier to hostile code; `--emulate` serves from it all the same"
    );
    Ok(host)
}

pub fn usual_socket(home: &Path) -> PathBuf {
    home.join("server.sock")
}
