//! The flags that say what a caller of the server may reach.

use firesteel_platform::{Folder, Grant, Scope};

use crate::network_flags::RuleFlags;

#[derive(clap::Args)]
pub struct GrantFlags {
    /// Let it share this folder of the host with its VMs
    #[arg(long, value_name = "PATH[:ro]")]
    folder: Vec<Folder>,
    #[command(flatten)]
    rules: RuleFlags,
}

impl GrantFlags {
    /// With every scope, and no quota.
    pub fn grant(&self) -> Grant {
        Grant {
            scopes: Scope::ALL.into(),
            policy: self.rules.policy(),
            folders: self.folder.clone(),
            ..Grant::default()
        }
    }
}
