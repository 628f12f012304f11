//! `firesteel pool`

use std::process::ExitCode;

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

pub fn run(args: Args) -> Result<ExitCode> {
    let own = server().is_none().then(own_server).flatten();
    let (server, path) = (server().map(|it| &**it).or(own.as_ref()), |name: &str| {
        format!("/v1/pools/{}", escape(name))
    });
    match args.action {
        Action::Set { template, size } => {
            outcome::change_each(&[template], |_, template| match server {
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
            let all = server.map_or_else(|| space()?.pools(), |server| server.list("/v1/pools"))?;
            form.print(&all, |pool| json!(pool), ["TEMPLATE", "SIZE", "READY", "ERROR"], row)
        }
        Action::Rm { templates } => outcome::change_each(&templates, |_, template| match server {
            Some(server) => server.call("DELETE", &path(template), &()),
            None => space()?.remove_pool(template),
        }),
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
