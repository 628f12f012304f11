//! Moving a VM to another host. docs/migration.md gives the steps.
//!
//! The target decides. It takes the VM by one rename, and refuses it for good by another of the same
//! folder. From before the last step until it has heard which, the source does not let the VM run.

mod cargo;
pub mod source;
pub mod target;

use anyhow::{Result, bail};
use firesteel_proto::agent::FailureKind::WrongState;
use firesteel_vmm::Processor;
use serde::{Deserialize, Serialize};

use crate::folder::{Document, Folder, if_found};
use crate::record::Record;
use crate::vm::Vm;

/// What a target judges a VM by, before any of it is sent.
#[derive(Debug, Serialize, Deserialize)]
pub struct Offer {
    pub record: Record,
    /// If it has memory.
    pub needs: Option<Needs>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Needs {
    processor: Processor,
    /// Of the agent's protocol and of the image's layout.
    versions: (u32, u32),
}

/// One attempt, as its target knows it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ticket {
    /// Only that host can say what has become of it.
    host: String,
    number: String,
}

/// In the folder of a VM that another host may have taken.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Departure {
    pub url: String,
    pub token: Option<String>,
    pub(crate) ticket: Ticket,
    /// Whether it is to run, on whichever side it ends up.
    pub(crate) runs: bool,
}

impl Document for Departure {
    const FILE: &str = "departure.json";
    const FORMAT: u32 = 1;
}

impl Departure {
    pub(crate) fn of(folder: &Folder) -> Result<Option<Self>> {
        if_found(folder.read())
    }

    pub(crate) fn check_none(vm: &Vm) -> Result<()> {
        let Some(Self { url, .. }) = Self::of(&vm.folder)? else { return Ok(()) };
        let name = vm.record.name();
        bail!(WrongState.saying(format_args!(
            "the VM {name} is moving to {url}, and may be running there; \
             `firesteel migrate {name} --settle` asks"
        )))
    }
}

/// From the source to the target. Each is answered.
#[derive(Serialize, Deserialize)]
enum Step {
    /// Answered with those that the target lacks. They follow, then the VM's other files, and it is
    /// answered again once all that is on its disk.
    Layers(Vec<crate::layers::FileName>),
    /// The VM as it has come to rest, with sealed layers that have all been sent.
    Take { record: Box<Record>, runs: bool },
}
