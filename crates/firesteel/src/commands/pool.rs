//! `firesteel pool`

use std::process::ExitCode;
use std::sync::Arc;

use anyhow::Result;
use firesteel_host::LOCAL_TENANT;
use firesteel_platform::{Grant, Pool, PoolStatus};
use firesteel_server::{Client, escape};
use serde_json::json;

use crate::target::{server, space, tenant};
use crate::{listing, outcome};

/// Have a server keep VMs of a template waiting
#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Make a pool, or change its size
    Set {
        /// The name of a template
        template: String,
        /// How many VMs are to be waiting
        size: usize,
    },
    /// List pools
    Ls(listing::Form),
    /// Remove pools, and the VMs that are waiting in them
    Rm {
        /// Names of their templates
        #[arg(required = true, value_name = "TEMPLATE")]
        templates: Vec<String>,
    },
}

/// The server of this home, if it is running and can speak for the tenant.
fn own_server() -> Option<Client> {
    let socket = super::serve::usual_socket(&firesteel_host::home().ok()?);
    let client = Client::new(&format!("unix://{}", socket.display()), None)
        .ok()
        .filter(|_| tenant() == LOCAL_TENANT)?;
    client.call::<serde_json::Value>("GET", "/healthz", &()).ok().map(|_| client)
}

pub fn list() -> Result<Vec<PoolStatus>> {
    pool_server().map_or_else(|| space()?.pools(), |server| server.list("/v1/pools"))
}

fn pool_server() -> Option<Arc<Client>> {
    server().cloned().or_else(|| own_server().map(Arc::new))
}

pub fn run(args: Args) -> Result<ExitCode> {
    let path = |name: &str| format!("/v1/pools/{}", escape(name));
    match args.action {
        Action::Set { template, size } => {
            outcome::change_each(&[template], |_, template| match pool_server() {
                Some(server) => server
                    .call::<PoolStatus>("PUT", &path(template), &json!({ "size": size }))
                    .map(drop),
                None => {
                    space()?.set_pool(&Pool {
                        template: template.into(),
                        size,
                        grant: Grant::default(),
                    })?;
                    eprintln!("firesteel: the pool is filled while `firesteel serve` runs");
                    Ok(())
                }
            })
        }
        Action::Ls(form) => {
            form.print(&list()?, |pool| json!(pool), ["TEMPLATE", "SIZE", "READY", "ERROR"], row)
        }
        Action::Rm { templates } => {
            outcome::change_each(&templates, |_, template| match pool_server() {
                Some(server) => server.call("DELETE", &path(template), &()),
                None => space()?.remove_pool(template),
            })
        }
    }
}

fn row(PoolStatus { template, size, ready, error }: &PoolStatus) -> [String; 4] {
    [
        template.clone(),
        size.to_string(),
        ready.map_or("-".into(), |it| it.to_string()),
        error.clone().unwrap_or_default(),
    ]
}
