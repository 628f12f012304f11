//! The long form of each short one.

use std::net::IpAddr;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

pub fn build(text: &str) -> Result<Value> {
    Ok(json!({ "context": text }))
}

pub fn source(text: &str) -> Result<Value> {
    Ok(json!({ "source": text }))
}

pub fn service(text: &str) -> Result<Value> {
    Ok(json!({ "service": text }))
}

pub fn path(text: &str) -> Result<Value> {
    Ok(json!({ "path": text }))
}

pub fn test(text: &str) -> Result<Value> {
    Ok(json!(["CMD-SHELL", text]))
}

pub fn device(text: &str) -> Result<Value> {
    let mut parts = text.split(':');
    let source = parts.next();
    Ok(
        json!({ "source": source, "target": parts.next().or(source), "permissions": parts.next().unwrap_or("rwm") }),
    )
}

/// `[[ADDRESS:]HOST:]GUEST[/PROTOCOL]`, where the ports may be ranges.
pub fn ports(text: &str) -> Result<Value> {
    let (rest, protocol) = text.split_once('/').unwrap_or((text, "tcp"));
    let mut parts = rest.rsplitn(3, ':');
    let [guest, host, address] = [(); 3].map(|()| parts.next().unwrap_or_default());
    let address = address.trim_matches(['[', ']']);
    ensure!(
        address.is_empty() || address.parse::<IpAddr>().is_ok(),
        "{address:?} is no IP address"
    );
    let range = |text: &str| {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        let ports =
            first.parse::<u16>().ok().zip(last.parse().ok()).map(|(first, last)| first..=last);
        ports
            .filter(|ports| !ports.is_empty())
            .with_context(|| format!("{text:?} is no port, and no range of them"))
    };
    let (guests, mut hosts) = (range(guest)?, (!host.is_empty()).then(|| range(host)).transpose()?);
    let is_range = guests.len() > 1;
    ensure!(guests.len() <= 1024, "a VM can publish at most 1024 ports");
    ensure!(
        !is_range || hosts.as_ref().is_none_or(|hosts| hosts.len() == guests.len()),
        "the host's ports {host} are not as many as the service's, {guest}"
    );
    let each = |target| {
        let own = hosts.as_mut().and_then(Iterator::next).filter(|_| is_range);
        let published = own.map_or(host.into(), |port| port.to_string());
        json!({ "host_ip": address, "published": published, "target": target, "protocol": protocol.to_lowercase() })
    };
    Ok(guests.map(each).collect())
}

/// `[SOURCE:]TARGET[:OPTIONS]`
pub fn mount(text: &str) -> Result<Value> {
    let (source, target, options) = match Vec::from_iter(text.split(':'))[..] {
        [target] => ("", target, ""),
        [source, target] if !source.is_empty() => (source, target, ""),
        [source, target, options] if !source.is_empty() => (source, target, options),
        _ => bail!("{text:?} is not [SOURCE:]TARGET[:OPTIONS]"),
    };
    ensure!(!target.is_empty(), "{text:?} has no target");
    let kind = if source.starts_with(['.', '/', '~']) { "bind" } else { "volume" };
    let mut mount = json!({ "type": kind, "source": source, "target": target, kind: {} });
    for option in options.split_terminator(',') {
        match option {
            "ro" | "rw" => mount["read_only"] = (option == "ro").into(),
            "nocopy" => mount["volume"]["nocopy"] = true.into(),
            "z" | "Z" => mount["bind"]["selinux"] = option.into(),
            "private" | "rprivate" | "shared" | "rshared" | "slave" | "rslave" => {
                mount["bind"]["propagation"] = option.into()
            }
            // Each asks for no more than every mount has.
            "consistent" | "cached" | "delegated" => {}
            _ => bail!("a mount has no option {option:?}"),
        }
    }
    Ok(mount)
}
