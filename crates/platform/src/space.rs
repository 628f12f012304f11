//! What a tenant has on the disk, as both a command and a server use it.

use std::path::Path;

use anyhow::Result;
use firesteel_engine::{Engine, check_name};
use firesteel_host::tenant_folder;

use crate::births::Births;
use crate::drawer::Drawer;
use crate::sandbox::Note;
use crate::{Pool, Template};

#[derive(Clone)]
pub struct Space {
    pub engine: Engine,
    pub(crate) births: Births,
    pub(crate) templates: Drawer<Template>,
    pub(crate) pools: Drawer<Pool>,
    pub(crate) notes: Drawer<Note>,
}

impl Space {
    /// `engine` is the tenant's.
    pub fn new(home: &Path, tenant: &str, engine: Engine) -> Result<Self> {
        check_name("tenant name", tenant)?;
        let folder = tenant_folder(&crate::folder(home), tenant);
        crate::drawer::create(&folder)?;
        Ok(Self {
            engine,
            births: Births::within(&folder),
            templates: Drawer::within(&folder),
            pools: Drawer::within(&folder),
            notes: Drawer::within(&folder),
        })
    }

    /// Removes the VMs whose maker has gone before they were anyone's.
    pub fn sweep(&self) -> Result<()> {
        self.births.sweep(&self.engine, &self.engine.list()?)
    }
}
