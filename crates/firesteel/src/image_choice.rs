//! The image of a new VM: one by its name, or one that is built first.

use std::path::PathBuf;

use anyhow::Result;
use firesteel_build::{Context, Recipe};
use firesteel_engine::VmSpec;
use firesteel_image::Store;

use crate::build_flags::InputFlags;
use crate::vm_flags::VmFlags;

#[derive(clap::Args)]
pub struct ImageChoice {
    /// Build this, and run the result in place of IMAGE
    #[arg(long, value_name = "FILE")]
    dockerfile: Option<PathBuf>,
    /// The folder to build from [default: the Dockerfile's]
    #[arg(long, value_name = "DIR", requires = "dockerfile")]
    context: Option<String>,
    #[command(flatten)]
    inputs: InputFlags,
    /// The image, then a command to run in place of its own
    #[arg(required_unless_present = "dockerfile", trailing_var_arg = true, value_names = ["IMAGE", "COMMAND"])]
    words: Vec<String>,
}

impl ImageChoice {
    pub fn spec(&self, store: &Store, vm: &VmFlags) -> Result<VmSpec> {
        let Some(file) = &self.dockerfile else {
            anyhow::ensure!(self.inputs.is_empty(), "the flags for a build need --dockerfile");
            return vm.spec(
                &self.words[0],
                vm.find_image(store, &self.words[0])?,
                &self.words[1..],
            );
        };
        let (recipe, options) = (Recipe::open(file)?, self.inputs.over(vm.build_options()?)?);
        let folder = self
            .context
            .clone()
            .unwrap_or(PathBuf::from(".").join(file).with_file_name("").display().to_string());
        let image = crate::build_progress::build(
            store,
            Context::open(store, &folder, &options)?,
            &recipe,
            &options,
            Default::default(),
        )?;
        vm.spec(&image.id.short(), image, &self.words)
    }
}
