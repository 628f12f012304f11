//! Variables for a VM's processes that are in no spec, and so in no listing, copy or log.

use std::borrow::Cow;
use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use firesteel_proto::agent::FailureKind::Invalid;
use serde::{Deserialize, Serialize};

use crate::calls::Place;
use crate::folder::{Document, Folder, if_found};
use crate::vm::Vm;

const MOST_BYTES: usize = 100 << 10;
/// To hide a shorter one would only garble the output.
const SHORTEST: usize = 4;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Secrets {
    pub values: BTreeMap<String, String>,
}

impl Document for Secrets {
    const FILE: &str = "secrets.json";
    const FORMAT: u32 = 1;
}

impl Secrets {
    pub(crate) fn of(folder: &Folder) -> Result<Self> {
        Ok(if_found(folder.read())?.unwrap_or_default())
    }

    pub fn check(&self) -> Result<()> {
        for (name, value) in &self.values {
            let is_fit = !name.is_empty() && !name.contains(['=', '\0']) && !value.contains('\0');
            ensure!(
                is_fit,
                Invalid.saying(format_args!("the secret {name:?} cannot be a variable"))
            );
        }
        let size: usize = self.values.iter().map(|(name, value)| name.len() + value.len()).sum();
        ensure!(
            size <= MOST_BYTES,
            Invalid.saying("a VM's secrets can have at most 100 KiB together")
        );
        Ok(())
    }

    /// `text`, with stars over each line of a secret.
    pub fn hide<'a>(&self, text: &'a [u8]) -> Cow<'a, [u8]> {
        let mut hidden = Cow::Borrowed(text);
        for line in self
            .values
            .values()
            .flat_map(|it| it.lines())
            .map(str::trim)
            .filter(|it| it.len() >= SHORTEST)
        {
            memchr::memmem::find_iter(text, line)
                .for_each(|at| hidden.to_mut()[at..][..line.len()].fill(b'*'));
        }
        hidden
    }
}

pub fn change(
    place: &Place,
    vm: &str,
    changes: BTreeMap<String, Option<String>>,
) -> Result<Vec<String>> {
    let vm = Vm::claim(&place.state(), vm)?;
    let (folder, mut secrets) = (&vm.folder, Secrets::of(&vm.folder)?);
    if !changes.is_empty() {
        vm.make_own(place)?;
        secrets.values.retain(|name, _| !changes.contains_key(name));
        secrets.values.extend(changes.into_iter().filter_map(|(name, value)| Some((name, value?))));
        secrets.check().and_then(|()| folder.write(&secrets, true))?;
    }
    Ok(secrets.values.into_keys().collect())
}
