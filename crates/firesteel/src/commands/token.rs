//! `firesteel token`

use std::process::ExitCode;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use firesteel_platform::{Grant, Keyring, Scope, Token, Tokens};
use firesteel_proto::ByteSize;
use serde_json::{Value, json};

use crate::grant_flags::GrantFlags;
use crate::process_flags::duration;
use crate::{listing, outcome};

/// Manage the tokens of this machine's server
#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    Create(Box<Create>),
    /// List tokens
    Ls(listing::Form),
    /// End tokens, at once. Their sandboxes stay
    Revoke {
        /// Names of tokens
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
    },
}

/// Make a token, and print it. It is never shown again
#[derive(clap::Args)]
struct Create {
    /// Whose sandboxes and images it sees; `local` is your own [default: a tenant of its name]
    #[arg(long, value_name = "NAME")]
    tenant: Option<String>,
    /// How long it lasts
    #[arg(long, value_name = "TIME", value_parser = duration, default_value = "90d")]
    expires: Duration,
    /// What it may do: read, run, manage, ports or metrics
    #[arg(long, value_name = "SCOPE", value_delimiter = ',', default_value = "run,manage")]
    scope: Vec<Scope>,
    /// The most sandboxes that its tenant may have, in any state
    #[arg(long, value_name = "COUNT", default_value_t = 256)]
    max_sandboxes: usize,
    /// The most vCPUs of each
    #[arg(long, value_name = "COUNT", default_value_t = 8)]
    max_cpus: u8,
    /// The most RAM of each
    #[arg(long, value_name = "SIZE", default_value_t = ByteSize::gib(16))]
    max_memory: ByteSize,
    /// Store nothing more once its tenant takes this much of the disk
    #[arg(long, value_name = "SIZE", default_value_t = ByteSize::gib(100))]
    max_storage: ByteSize,
    #[command(flatten)]
    grant: GrantFlags,
    /// A name for the token
    name: String,
}

pub fn run(args: Args) -> Result<ExitCode> {
    run_on(&Tokens::of(&firesteel_host::home()?), args)
}

pub fn run_on(tokens: &dyn Keyring, args: Args) -> Result<ExitCode> {
    match args.action {
        Action::Create(new) => {
            let grant = Grant {
                scopes: new.scope,
                max_sandboxes: Some(new.max_sandboxes),
                max_cpus: Some(new.max_cpus),
                max_memory: Some(new.max_memory),
                max_storage: Some(new.max_storage),
                ..new.grant.grant()
            };
            let chosen =
                Some(crate::target::tenant()).filter(|it| *it != firesteel_host::LOCAL_TENANT);
            let tenant = new.tenant.as_deref().or(chosen);
            anyhow::ensure!(
                tenant.is_some() || new.name != firesteel_host::LOCAL_TENANT,
                "for a token that sees your own VMs, give `--tenant local`"
            );
            listing::print_lines(
                [tokens.create(&new.name, tenant.unwrap_or(&new.name), new.expires, grant)?].iter(),
            )
        }
        Action::Ls(form) => {
            form.print(&tokens.list()?, object, ["NAME", "TENANT", "SCOPES", "EXPIRES"], row)
        }
        Action::Revoke { names } => Ok(outcome::for_each(&names, |name| {
            tokens.revoke(name).and_then(|()| listing::print_lines([name].iter())).map(drop)
        })),
    }
}

fn time(seconds: u64) -> String {
    humantime::format_rfc3339_seconds(SystemTime::UNIX_EPOCH + Duration::from_secs(seconds))
        .to_string()
}

fn object(Token { name, tenant, created, expires, grant }: &Token) -> Value {
    json!({ "name": name, "tenant": tenant, "created": time(*created), "expires": time(*expires), "grant": grant })
}

fn row(token: &Token) -> [String; 4] {
    let scopes = Vec::from_iter(token.grant.scopes.iter().map(|it| it.name())).join(",");
    [
        token.name.clone(),
        token.tenant.clone(),
        scopes,
        if token.has_expired() { "expired".into() } else { time(token.expires) },
    ]
}
