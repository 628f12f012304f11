//! Docker's spellings of a spec's parts, which flags and Compose files share.

use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use firesteel_proto::mounts::Tmpfs;
use firesteel_proto::net::HOST;

/// In the order of Linux's numbers for them.
const RESOURCES: [&str; 16] = [
    "cpu",
    "fsize",
    "data",
    "stack",
    "core",
    "rss",
    "nproc",
    "nofile",
    "memlock",
    "as",
    "locks",
    "sigpending",
    "msgqueue",
    "nice",
    "rtprio",
    "rttime",
];

pub(crate) fn resource(name: &str) -> Result<u32> {
    let number = RESOURCES.iter().position(|known| *known == name);
    Ok(number.with_context(|| format!("there is no ulimit {name:?}"))? as u32)
}

/// `NAME=SOFT[:HARD]`, where -1 is no limit.
pub fn ulimit(text: &str) -> Result<(String, [u64; 2])> {
    let (name, values) = text.split_once('=').context("write it as NAME=SOFT[:HARD]")?;
    let (soft, hard) = values.split_once(':').unwrap_or((values, values));
    let number = |text: &str| if text == "-1" { Ok(u64::MAX) } else { text.parse() };
    let limits = [number(soft)?, number(hard)?];
    ensure!(limits.is_sorted(), "the soft limit of {name} is above its hard one");
    resource(name).map(|_| (name.into(), limits))
}

pub fn host(text: &str) -> Result<(String, IpAddr)> {
    let (name, address) = text.split_once([':', '=']).context("write it as NAME:ADDRESS")?;
    let address = match address.trim_matches(['[', ']']) {
        "host-gateway" => HOST.into(),
        other => other.parse()?,
    };
    Ok((name.into(), address))
}

pub fn name_server(text: &str) -> Result<SocketAddr> {
    Ok(text.parse().or_else(|_| text.parse::<IpAddr>().map(|address| (address, 53).into()))?)
}

/// The path by which a [`crate::Share`] names it.
pub fn shareable(path: &Path) -> Result<PathBuf> {
    let found = path.metadata()?;
    // Its other end would be the guest's own kernel.
    ensure!(found.is_dir() || found.is_file(), "it is neither a file nor a folder");
    let path = path.canonicalize()?;
    ensure!(path.to_str().is_some(), "its whole path is not UTF-8");
    Ok(path)
}

/// Without repeated or trailing slashes.
pub fn tidy(path: &str) -> String {
    PathBuf::from_iter(Path::new(path).components()).display().to_string()
}

pub fn mode(text: &str) -> Result<u16> {
    let bits = u16::from_str_radix(text, 8).ok().filter(|&bits| bits <= 0o7777);
    bits.context("a mode is up to four octal digits")
}

pub fn tmpfs(text: &str) -> Result<(String, Tmpfs)> {
    let ((target, options), mut tmpfs) =
        (text.split_once(':').unwrap_or((text, "")), Tmpfs::default());
    for option in options.split_terminator(',') {
        match (option, option.split_once('=')) {
            ("ro" | "rw", _) => tmpfs.read_only = option == "ro",
            ("exec" | "noexec", _) => tmpfs.exec = option == "exec",
            ("suid" | "nosuid", _) => tmpfs.suid = option == "suid",
            ("dev" | "nodev", _) => tmpfs.dev = option == "dev",
            (_, Some(("size", size))) => {
                tmpfs.size = Some(size.parse().map_err(anyhow::Error::msg)?)
            }
            (_, Some(("uid", number))) => tmpfs.uid = number.parse()?,
            (_, Some(("gid", number))) => tmpfs.gid = number.parse()?,
            (_, Some(("mode", text))) => tmpfs.mode = Some(mode(text)?),
            _ => bail!("a tmpfs has no option {option:?}"),
        }
    }
    Ok((tidy(target), tmpfs))
}
