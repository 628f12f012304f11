//! The image of a new VM: one by its name, or one that is built first.

use std::path::PathBuf;

use anyhow::Result;
use firesteel_engine::VmSpec;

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
    pub fn spec(&self, vm: &VmFlags) -> Result<VmSpec> {
        let Some(file) = &self.dockerfile else {
            anyhow::ensure!(self.inputs.is_empty(), "the flags for a build need --dockerfile");
            return vm.spec(&self.words[0], vm.find_image(&self.words[0])?, &self.words[1..]);
        };
        let image = crate::build_progress::build_file(
            self.context.clone(),
            file,
            self.inputs.over(vm.build_options()?)?,
        )?;
        vm.spec(&image.id.short(), image, &self.words)
    }
}
