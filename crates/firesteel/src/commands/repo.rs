//! `firesteel repo`

use std::process::ExitCode;

use anyhow::{Result, bail, ensure};
use firesteel_build::{Context, Options, Recipe};

use super::run::RunFlags;
use crate::build_flags::InputFlags;
use crate::build_progress;

/// Clone a git repository, build its Dockerfile, and run the result
#[derive(clap::Args)]
pub struct Args {
    /// A branch, a tag or a commit [default: the repository's HEAD]
    #[arg(long = "ref", value_name = "REF")]
    reference: Option<String>,
    /// Build from this folder of it
    #[arg(long, value_name = "FOLDER")]
    subdir: Option<String>,
    /// The Dockerfile, by its path from that folder [default: the one at its top, or its only one]
    #[arg(short, long, value_name = "FILE")]
    file: Option<String>,
    #[command(flatten)]
    inputs: InputFlags,
    #[command(flatten)]
    run: RunFlags,
    /// Anything that `git clone` takes, then a command to run in place of the image's own
    #[arg(required = true, trailing_var_arg = true, value_names = ["URL", "COMMAND"])]
    words: Vec<String>,
}

pub fn run(args: Args) -> Result<ExitCode> {
    Ok(args.run.launch(|vm| {
        let store = &crate::images::store()?;
        let options = args.inputs.over(vm.build_options()?)?;
        let (context, recipe) = args.fetch(&options)?;
        let image = build_progress::build(store, context, &recipe, &options, Default::default())?;
        vm.spec(&image.id.short(), image, &args.words[1..])
    }))
}

impl Args {
    fn fetch(&self, options: &Options) -> Result<(Context, Recipe)> {
        let mut url = self.words[0].clone();
        if self.reference.is_some() || self.subdir.is_some() {
            ensure!(!url.contains('#'), "give the ref and the folder either after # or as flags");
            url += &format!(
                "#{}:{}",
                self.reference.as_deref().unwrap_or_default(),
                self.subdir.as_deref().unwrap_or_default()
            );
        }
        let context = Context::of_repository(&url, options)?;
        let found = if self.file.is_some() { Vec::new() } else { context.dockerfiles()? };
        let (context, name) = match &found[..] {
            _ if self.file.is_some() => (context, self.file.as_deref()),
            _ if found.iter().any(|path| path == "Dockerfile") => (context, None),
            [] => bail!("the repository has no Dockerfile"),
            [only] if let Some((folder, name)) = only.rsplit_once('/') => {
                (context.narrow(folder)?, Some(name))
            }
            [only] => (context, Some(&**only)),
            _ => {
                let list = String::from_iter(
                    found.iter().map(|path| format!("\n  {}", path.escape_debug())),
                );
                bail!("the repository has several Dockerfiles; choose with --subdir or -f:{list}")
            }
        };
        context.recipe(name).map(|recipe| (context, recipe))
    }
}
