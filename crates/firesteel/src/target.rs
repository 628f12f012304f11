//! Whose VMs a command works on: this user's, a tenant's, or a server's.

use std::env;
use std::sync::{Arc, OnceLock};

use anyhow::{Result, ensure};
use firesteel_engine::{Engine, check_name};
use firesteel_host::{Host, LOCAL_TENANT};
use firesteel_platform::Space;
use firesteel_server::Client;

static CHOSEN: OnceLock<(String, Option<Arc<Client>>)> = OnceLock::new();

#[derive(clap::Args)]
pub struct TargetFlags {
    /// Work on this server, with the token in FIRESTEEL_TOKEN [default: FIRESTEEL_HOST]
    #[arg(short = 'H', long, value_name = "URL")]
    host: Option<String>,
    /// Work on this tenant's VMs and images, on the server's own machine [default: FIRESTEEL_TENANT, or local]
    #[arg(long, value_name = "NAME")]
    tenant: Option<String>,
}

pub fn setting(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

impl TargetFlags {
    pub fn choose(self) -> Result<()> {
        let (host, tenant) = (
            self.host.or_else(|| setting("FIRESTEEL_HOST")),
            self.tenant.or_else(|| setting("FIRESTEEL_TENANT")),
        );
        ensure!(host.is_none() || tenant.is_none(), "on a server, the token chooses the tenant");
        let (tenant, client) = (
            tenant.unwrap_or(LOCAL_TENANT.into()),
            host.map(|url| Client::new(&url, setting("FIRESTEEL_TOKEN"))).transpose()?,
        );
        check_name("tenant name", &tenant)?;
        CHOSEN.get_or_init(|| (tenant, client.map(Arc::new)));
        Ok(())
    }
}

pub fn tenant() -> &'static str {
    CHOSEN.get().map_or(LOCAL_TENANT, |(tenant, _)| tenant)
}

pub fn server() -> Option<&'static Arc<Client>> {
    CHOSEN.get()?.1.as_ref()
}

pub fn require_here() -> Result<()> {
    ensure!(
        server().is_none(),
        "this works only on the server's own machine, and not with --host or FIRESTEEL_HOST"
    );
    Ok(())
}

pub fn engine() -> Result<Engine> {
    if let Some(client) = server() {
        return Ok(client.clone().engine());
    }
    let host = Host::detect(&firesteel_host::home()?)?.for_tenant(tenant());
    Ok(Engine::new(host.with_notice(|line| eprintln!("firesteel: {line}"))))
}

pub fn space() -> Result<Space> {
    Space::new(&firesteel_host::home()?, tenant(), engine()?)
}
