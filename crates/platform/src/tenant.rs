//! A tenant, as a server holds it.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use anyhow::Result;
use firesteel_engine::Engine;
use firesteel_host::{Host, tenant_folder};

use crate::admission::Tally;
use crate::census::Census;
use crate::warm::Stocks;
use crate::{Events, Space};

pub struct Tenant {
    pub name: String,
    pub events: Events,
    pub(crate) is_transient: bool,
    /// Its engine has no guard.
    pub(crate) space: Space,
    pub(crate) images: PathBuf,
    pub(crate) census: Mutex<Census>,
    /// Held during a census.
    pub(crate) counting: Mutex<()>,
    pub(crate) stocks: Mutex<Stocks>,
    pub(crate) tally: Arc<Tally>,
}

impl Tenant {
    pub fn images(&self) -> Result<firesteel_image::Store> {
        firesteel_image::Store::open(&self.images)
    }

    pub(crate) fn new(home: &Path, host: Host, name: &str, is_transient: bool) -> Result<Self> {
        let (census, counting, stocks, tally) = Default::default();
        Ok(Self {
            space: Space::new(home, name, Engine::new(host.for_tenant(name)))?,
            name: name.into(),
            events: Events::new(),
            images: tenant_folder(&home.join("images"), name),
            is_transient,
            census,
            counting,
            stocks,
            tally,
        })
    }
}
