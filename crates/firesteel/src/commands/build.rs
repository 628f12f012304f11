//! `firesteel build`

use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context as _, Result, bail, ensure};
use firesteel_build::{Context, Options, Recipe, Source, is_git};
use firesteel_engine::NetMode;
use firesteel_image::Reference;
use firesteel_proto::ByteSize;

use crate::build_flags::InputFlags;
use crate::build_progress::{self, Display, Manner, Style};
use crate::labels::Labels;
use crate::network_flags::OutlookFlags;
use crate::{images, listing};

/// Build an image from a Dockerfile, with every RUN in a VM, and print its id
#[derive(clap::Args)]
pub struct Args {
    /// The Dockerfile, or `-` for standard input [default: the context's]
    #[arg(short, long, value_name = "FILE")]
    file: Option<String>,
    /// A name for the image
    #[arg(short, long, value_name = "NAME")]
    tag: Vec<String>,
    #[command(flatten)]
    inputs: InputFlags,
    #[command(flatten)]
    labels: Labels,
    /// Pull the images that it names, even if they are here
    #[arg(long)]
    pull: bool,
    /// Only read and plan, with no VM and no network, and print the steps
    #[arg(long, conflicts_with_all = ["output", "tag", "pull"])]
    check: bool,
    /// Write the image to a file too: FILE.tar, FILE.ext4, or type=oci|ext4,dest=FILE[,size=SIZE]
    #[arg(short, long, value_name = "OUTPUT", value_parser = output)]
    output: Vec<Output>,
    /// How to show the steps
    #[arg(long, value_name = "STYLE", default_value = "auto")]
    progress: Style,
    /// The same as `--progress quiet`
    #[arg(short, long, conflicts_with = "progress")]
    quiet: bool,
    /// Open a shell in the VM of a RUN that fails
    #[arg(long)]
    debug: bool,
    /// The vCPUs of each RUN [default: this machine's, up to 16]
    #[arg(long, value_name = "COUNT")]
    cpus: Option<u8>,
    /// The RAM of each RUN [default: 2g for each of this machine's CPUs and at least 4g, up to half of its RAM]
    #[arg(short, long, value_name = "SIZE")]
    memory: Option<ByteSize>,
    /// With `none`, no RUN has a network
    #[arg(long, value_name = "MODE", value_parser = ["default", "none"], default_value = "default")]
    network: String,
    #[command(flatten)]
    outlook: OutlookFlags,
    /// A folder, a git URL with #REF:FOLDER, the URL of a tar, or `-` for a tar or a Dockerfile on standard input
    context: String,
}

#[derive(Clone)]
enum Output {
    Archive(PathBuf),
    Disk(PathBuf, Option<ByteSize>),
}

fn output(text: &str) -> Result<Output> {
    let (mut kind, mut path, mut size) =
        (None, (!text.contains('=')).then(|| text.to_owned()), None);
    for field in crate::storage_flags::fields(text)?.iter().filter(|_| text.contains('=')) {
        match field.split_once('=') {
            Some(("type", value)) => kind = Some(value.to_owned()),
            Some(("dest", value)) => path = Some(value.into()),
            Some(("size", value)) => size = Some(value.parse().map_err(anyhow::Error::msg)?),
            _ => bail!("{field:?} is not supported"),
        }
    }
    let path = PathBuf::from(path.context("give dest=FILE")?);
    match (kind.as_deref().or(path.extension().and_then(|it| it.to_str())), size) {
        (Some("oci" | "docker" | "tar"), None) if kind.as_deref() != Some("tar") => {
            Ok(Output::Archive(path))
        }
        (Some("ext4" | "img"), _) => Ok(Output::Disk(path, size)),
        _ => {
            bail!("give FILE.tar, FILE.ext4, type=oci,dest=FILE or type=ext4,dest=FILE[,size=SIZE]")
        }
    }
}

pub fn run(args: Args) -> Result<ExitCode> {
    let usual = Options::default();
    let options = args.inputs.over(Options {
        tags: args.tag.iter().map(|name| Reference::tagged(name)).collect::<Result<_>>()?,
        labels: args.labels.map(),
        pull: args.pull,
        network: args.outlook.spec(if args.network == "none" {
            NetMode::None
        } else {
            NetMode::Auto
        }),
        vcpus: args.cpus.unwrap_or(usual.vcpus),
        memory: args.memory.unwrap_or(usual.memory),
        ..usual
    })?;
    let readers = [Some(&args.context), args.file.as_ref()]
        .into_iter()
        .flatten()
        .filter(|it| *it == "-")
        .count();
    ensure!(
        readers + usize::from(args.debug) <= 1,
        "only one of the context, -f and --debug can have standard input"
    );
    ensure!(readers == 0 || !io::stdin().is_terminal(), "pipe the input in, or give a path");
    ensure!(
        !args.check || !is_git(&args.context) && !args.context.contains("://"),
        "--check uses no network, and so takes no URL"
    );
    let manner =
        Manner { style: if args.quiet { Style::Quiet } else { args.progress }, debug: args.debug };
    if let Some(server) = crate::target::server().filter(|_| !args.check && args.output.is_empty())
    {
        return listing::print_lines(
            [crate::remote::build(server, &args.context, args.file.as_deref(), options, manner)?
                .id]
            .iter(),
        );
    }
    let store = images::store()?;
    let context = match &*args.context {
        "-" => Context::of_stream(&store, io::stdin())?,
        given => Context::open(&store, given, &options)?,
    };
    let recipe = match args.file.as_deref() {
        Some("-") => Recipe::read("standard input", io::stdin())?,
        name => context.recipe(name)?,
    };
    if args.check {
        let plan =
            firesteel_build::check(&store, &recipe, &options, &Display::new(manner, &options))?;
        return listing::print_lines(plan.stages.iter().flat_map(|stage| {
            let base = match &stage.base {
                Source::Stage(index) => &plan.stages[*index].name,
                Source::Named(name) => name,
                Source::Scratch | Source::Context => "scratch",
            };
            let steps = stage.steps.iter().map(|step| format!("{:4} {}", step.line, step.text));
            [format!("{:4} FROM {base} AS {}", stage.line, stage.name)].into_iter().chain(steps)
        }));
    }
    let image = build_progress::build(&store, context, &recipe, &options, manner)?;
    let names = if args.tag.is_empty() { vec![image.id.to_string()] } else { args.tag };
    for output in args.output {
        match output {
            Output::Archive(path) => store.save_to(&names, &path)?,
            Output::Disk(path, size) => {
                let command = firesteel_engine::Command::of_image(&image.settings, None, None);
                firesteel_build::write_disk(
                    &store,
                    &crate::engine()?,
                    (&image, command),
                    size,
                    &path,
                )?;
            }
        }
    }
    listing::print_lines([image.id].iter())
}
