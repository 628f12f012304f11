//! `firesteel migrate`

use std::process::ExitCode;

use anyhow::{Context, Result};
use firesteel_proto::ByteSize;
use firesteel_server::{Moved, escape};
use serde_json::json;

use crate::{listing, target};

const TOKEN: &str = "FIRESTEEL_TO_TOKEN";

/// Move a VM to a server while it runs. The token for that server is in FIRESTEEL_TO_TOKEN
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    action: Action,
    /// A name or an id
    vm: String,
}

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
struct Action {
    /// The server to move it to
    #[arg(long, value_name = "URL")]
    to: Option<String>,
    /// Ask again whether an interrupted move has succeeded, and remove the VM or let it go on
    #[arg(long)]
    settle: bool,
    /// Let it go on here without asking. If the other server has it, there are then two
    #[arg(long)]
    abandon: bool,
}

pub fn run(Args { action, vm }: Args) -> Result<ExitCode> {
    let Some(url) = action.to else {
        target::require_here()?;
        if action.abandon {
            return crate::outcome::change_each(&[vm], firesteel_engine::Engine::abandon_move);
        }
        let has_moved = firesteel_server::settle(&crate::engine()?, &vm)?;
        let has_moved = has_moved.with_context(|| format!("the VM {vm} is not moving"))?;
        return listing::print_lines([if has_moved { "moved" } else { "stayed" }].into_iter());
    };
    let token = target::setting(TOKEN);
    let sent = match target::server() {
        Some(server) => {
            let wish =
                json!({ "to": url, "token": token.with_context(|| format!("set {TOKEN}"))? });
            let path = format!("/v1/sandboxes/{}/migrate", escape(&vm));
            ByteSize(server.call::<Moved>("POST", &path, &wish)?.sent)
        }
        None => target::space()?.migrate(&vm, &firesteel_server::destination(&url, token)?)?,
    };
    eprintln!("Sent {sent}");
    listing::print_lines([vm].into_iter())
}
