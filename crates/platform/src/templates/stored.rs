//! Templates in the object store, from which any host can start them.

use anyhow::Result;
use firesteel_engine::{Original, StoredKind, Transfer, parse_document, print_document};

use super::Template;
use crate::space::Space;

fn transfer(template: &Template) -> Transfer {
    let (local, stored) = (template.snapshot.clone(), template.name.clone());
    Transfer { kind: StoredKind::Template, local, stored }
}

impl Space {
    /// `None` too if no store is set.
    pub fn stored_template(&self, name: &str) -> Result<Option<Template>> {
        if !self.engine.has_store()? {
            return Ok(None);
        }
        let found = self.engine.find_stored(StoredKind::Template, name)?;
        found.map(|it| parse_document(it.luggage.as_bytes())).transpose()
    }

    pub(super) fn has_snapshot(&self, name: &str) -> bool {
        self.engine.spec_of(Original::Snapshot(name.into())).is_ok()
    }

    /// Gives this host its snapshot, whose pages come as they are needed.
    pub(super) fn pull_template(&self, template: &Template) -> Result<()> {
        if self.has_snapshot(&template.snapshot) {
            return Ok(());
        }
        // Another caller may be doing the same.
        let pulled = self.engine.pull(transfer(template), true);
        pulled.or_else(|error| self.has_snapshot(&template.snapshot).then_some(()).ok_or(error))
    }

    pub(super) fn push_template(&self, template: &Template) -> Result<()> {
        let text = String::from_utf8(print_document(template)?)?;
        self.engine.push(transfer(template), text, true).map(drop)
    }
}
