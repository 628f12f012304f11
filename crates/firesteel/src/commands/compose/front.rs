//! Shows the work on a stack, on stderr.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use firesteel_build::{Context, Options, Recipe};
use firesteel_compose::Project;
use firesteel_engine::NetSpec;
use firesteel_image::{Image, Store};
use firesteel_stack::{Freshness, Front, Preparer};

use crate::{build_progress, images};

type Watcher = Box<dyn Fn(&str, &str) + Sync>;

#[derive(Default)]
pub struct Terminal {
    pub interrupted: Arc<AtomicBool>,
    /// Told of the service and the name of each VM that runs.
    pub watcher: Option<Watcher>,
}

impl Terminal {
    pub fn preparer<'a>(
        &'a self,
        project: &'a Project,
        store: &'a Store,
        outlook: NetSpec,
        freshness: Freshness,
    ) -> Preparer<'a> {
        Preparer { project, store, outlook, freshness, front: self }
    }
}

impl Front for Terminal {
    fn tell(&self, subject: &str, news: &str) {
        eprintln!("{subject}: {news}");
    }

    fn warn(&self, text: &str) {
        eprintln!("firesteel: {text}");
    }

    fn runs(&self, service: &str, vm: &str) {
        self.watcher.iter().for_each(|watcher| watcher(service, vm));
    }

    fn is_interrupted(&self) -> bool {
        self.interrupted.load(Ordering::SeqCst)
    }

    fn pull(&self, name: &str) -> Result<Image> {
        crate::commands::pull::with_progress(&images::store()?, name)
    }

    fn build(&self, context: Context, recipe: &Recipe, options: &Options) -> Result<Image> {
        build_progress::build(&images::store()?, context, recipe, options, Default::default())
    }
}
