//! A connection that this machine makes for a stranger, as far as a guest's policy would let it.

use std::net::{IpAddr, SocketAddr, ToSocketAddrs};

use anyhow::{Context, Result, bail};
use firesteel_proto::net::{HOST, HOST_NAME};

use super::warden::Warden;
use crate::policy::Policy;

/// The addresses of `host` that may be dialled, of which there is at least one.
pub fn admitted(policy: &Policy, host: &str, port: u16) -> Result<Vec<SocketAddr>> {
    let (name, mut warden) =
        (host.trim_end_matches('.').to_lowercase(), Warden::new(policy.clone(), Vec::new()));
    let addresses = match host.trim_matches(['[', ']']).parse::<IpAddr>() {
        Ok(address) => vec![(address, port).into()],
        Err(_) if name == HOST_NAME => vec![(HOST, port).into()],
        Err(_) => {
            if let Err(objection) = policy.judge_name(&name) {
                warden.refuse("dns", name, None, objection);
                bail!("{}", warden.refusals[0]);
            }
            let found = Vec::from_iter(
                (host, port).to_socket_addrs().with_context(|| format!("cannot find {host}"))?,
            );
            found.iter().for_each(|address| warden.remember(address.ip(), &name));
            found
        }
    };
    let allowed =
        Vec::from_iter(addresses.into_iter().filter_map(|to| warden.admit("tcp", to).ok()));
    match warden.refusals.front() {
        _ if !allowed.is_empty() => Ok(allowed),
        Some(refusal) => bail!("{refusal}"),
        None => bail!("there is no route to {host}"),
    }
}
