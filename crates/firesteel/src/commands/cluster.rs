//! `firesteel cluster`, and the flags that make `serve` a node.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use firesteel_cluster::{Operator, Standing, gateway, node};
use firesteel_platform::Settings;
use firesteel_proto::ByteSize;
use firesteel_server::Config;

use super::token;
use crate::listing;
use crate::process_flags::duration;

/// Run and manage a cluster on Kubernetes, which is found as kubectl finds it
#[derive(clap::Args)]
pub struct Args {
    /// The namespace of the chart [default: that of the current context]
    #[arg(short, long, value_name = "NAME")]
    namespace: Option<String>,
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// List nodes
    Nodes(listing::Form),
    /// Cordon a node, and wait until its sandboxes have moved to others
    Drain {
        /// Give up waiting after this long
        #[arg(long, value_name = "TIME", value_parser = duration, default_value = "1h")]
        timeout: Duration,
        /// The name of a node
        node: String,
    },
    /// Let a node take sandboxes again
    Uncordon {
        /// The name of a node
        node: String,
    },
    /// Manage the cluster's tokens
    Token(token::Args),
    Gateway(Gateway),
}

/// Serve the API of all nodes. The chart runs this
#[derive(clap::Args)]
struct Gateway {
    /// Where to listen
    #[arg(long, value_name = "ADDRESS:PORT")]
    listen: SocketAddr,
    /// The folder with the cluster's `key` and `ca.crt`
    #[arg(long, value_name = "DIR")]
    cluster_secrets: PathBuf,
    /// Use TLS, with this chain of certificates in PEM
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The certificate's key
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Listen beyond loopback without TLS, behind a proxy that has it
    #[arg(long)]
    plain_http: bool,
    /// The nodes' domain for previews
    #[arg(long, value_name = "DOMAIN", value_parser = firesteel_net::policy::domain)]
    preview_domain: Option<String>,
    /// The largest code disk that a request may bring
    #[arg(long, value_name = "SIZE", default_value_t = ByteSize::gib(16))]
    max_upload: ByteSize,
}

#[derive(clap::Args)]
pub struct NodeFlags {
    /// Be this Node of the Kubernetes cluster. The chart gives this flag and the next four
    #[arg(long, value_name = "NAME")]
    node: Option<String>,
    /// Where gateways and other nodes reach it
    #[arg(long, value_name = "HOST:PORT", requires = "node")]
    node_address: Option<String>,
    /// The folder with the cluster's `key` and `ca.crt`, and the nodes' `tls.crt` and `tls.key`
    #[arg(long, value_name = "DIR", requires = "node")]
    cluster_secrets: Option<PathBuf>,
    /// How long its Lease lasts [default: 30s]
    #[arg(long, value_name = "TIME", value_parser = duration, requires = "node")]
    lease: Option<Duration>,
    /// Move to this cgroup, so that VMs outlive the one that it is started in
    #[arg(long, value_name = "DIR")]
    cgroup: Option<PathBuf>,
}

impl NodeFlags {
    /// Gives an exit code in the process that has stayed behind.
    pub fn leave_pod(&self) -> Result<Option<ExitCode>> {
        self.cgroup.as_deref().map_or(Ok(None), firesteel_cluster::pod::leave)
    }

    pub fn join(self, home: &Path, settings: &Settings, server: &mut Config) -> Result<()> {
        let Some(name) = self.node else { return Ok(()) };
        let (address, secrets) = (self.node_address.zip(self.cluster_secrets))
            .context("--node needs --node-address and --cluster-secrets")?;
        let lease = self.lease.unwrap_or(Duration::from_secs(30));
        ensure!((6..=3600).contains(&lease.as_secs()), "a Lease lasts from 6 seconds to an hour");
        node::join(home, node::Config { name, address, secrets, lease }, settings, server)
    }
}

pub fn run(Args { namespace, action }: Args) -> Result<ExitCode> {
    let operator = || Operator::new(namespace.clone());
    match action {
        Action::Nodes(form) => {
            let heading = ["NAME", "STATUS", "SANDBOXES", "FREE MEMORY", "ADDRESS", "ERROR"];
            return form.print(&operator()?.nodes()?, |it| serde_json::json!(it), heading, row);
        }
        Action::Token(args) => return token::run_on(&operator()?, args),
        Action::Drain { timeout, node } => operator()?.drain(&node, timeout),
        Action::Uncordon { node } => operator()?.cordon(&node, false),
        Action::Gateway(flags) => gateway::serve(gateway::Config {
            namespace,
            listen: flags.listen,
            secrets: flags.cluster_secrets,
            tls: flags.tls_cert.zip(flags.tls_key),
            plain_http: flags.plain_http,
            preview_domain: flags.preview_domain,
            max_upload: flags.max_upload,
        }),
    }
    .map(|()| ExitCode::SUCCESS)
}

fn row(node: &Standing) -> [String; 6] {
    [
        node.name.clone(),
        node.status.into(),
        node.sandboxes.to_string(),
        ByteSize::mib(node.free_memory_mib).to_string(),
        node.address.clone(),
        node.error.clone().unwrap_or_default(),
    ]
}
