//! `firesteel template`

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, SystemTime};

use anyhow::{Result, ensure};
use firesteel_build::Options;
use firesteel_engine::{NetMode, NetSpec, Original};
use firesteel_platform::{Definition, Template};
use firesteel_proto::ByteSize;
use firesteel_server::escape;
use serde_json::{Value, json};

use crate::build_progress::{Display, Manner, build_file};
use crate::copy_flags::CopyFlags;
use crate::environment::Environment;
use crate::images::store;
use crate::network_flags::OutlookFlags;
use crate::process_flags::duration;
use crate::target::{server, space};
use crate::{listing, outcome};

/// Manage templates: VMs that are set up once, and saved when they are ready
#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    Create(Box<Create>),
    /// Start a VM from a template, and print its id
    Run {
        #[command(flatten)]
        copy: Box<CopyFlags>,
        /// The name of a template
        template: String,
    },
    /// List templates
    Ls(listing::Form),
    /// Print all that is known of templates, as a JSON array
    Inspect(Names),
    /// Remove templates. The VMs that came from them are not affected
    Rm(Names),
}

#[derive(clap::Args)]
struct Names {
    /// Names of templates
    #[arg(required = true, value_name = "NAME")]
    names: Vec<String>,
}

/// Make a template, or replace it, and print its hash. If one with the same inputs is there, nothing is built
#[derive(clap::Args)]
struct Create {
    /// Start from this image
    #[arg(long, group = "source")]
    image: Option<String>,
    /// Start from what this builds
    #[arg(long, value_name = "FILE", group = "source")]
    dockerfile: Option<PathBuf>,
    /// The folder to build from [default: the Dockerfile's]
    #[arg(long, value_name = "DIR", requires = "dockerfile")]
    context: Option<String>,
    /// Start from python, node, bun, go, browser, agent, base or code-interpreter-v1 [default: NAME]
    #[arg(long, value_name = "KIND", group = "source")]
    from: Option<String>,
    /// Run this in a shell first, and keep its files
    #[arg(long, value_name = "SCRIPT")]
    setup: Vec<String>,
    /// Leave this running in a shell
    #[arg(long, value_name = "SCRIPT")]
    start: Option<String>,
    /// Save the VM once this succeeds
    #[arg(long, value_name = "SCRIPT")]
    ready: Option<String>,
    /// How long that may take [default: 2m]
    #[arg(long, value_name = "TIME", value_parser = duration)]
    ready_timeout: Option<Duration>,
    #[command(flatten)]
    environment: Environment,
    /// The working folder
    #[arg(short, long, value_name = "PATH")]
    workdir: Option<String>,
    /// The user of all but the set-up
    #[arg(short, long, value_name = "USER[:GROUP]")]
    user: Option<String>,
    /// The number of vCPUs
    #[arg(long, value_name = "COUNT")]
    cpus: Option<u8>,
    /// RAM
    #[arg(short, long, value_name = "SIZE")]
    memory: Option<ByteSize>,
    #[command(flatten)]
    outlook: OutlookFlags,
    /// A name for the template
    name: String,
}

fn path(name: &str) -> String {
    format!("/v1/templates/{}", escape(name))
}

fn find(name: &str) -> Result<Template> {
    server().map_or_else(|| space()?.template(name), |server| server.call("GET", &path(name), &()))
}

pub fn run(args: Args) -> Result<ExitCode> {
    match args.action {
        Action::Create(new) => listing::print_lines([create(*new)?.hash].iter()),
        Action::Run { copy, template } => {
            copy.start(Original::Snapshot(find(&template)?.snapshot), 1)
        }
        Action::Ls(form) => {
            let all = server()
                .map_or_else(|| space()?.templates(), |server| server.list("/v1/templates"))?;
            form.print(&all, object, ["NAME", "IMAGE", "SNAPSHOT", "CREATED"], row)
        }
        Action::Inspect(Names { names }) => listing::print_json(
            names.iter().map(|name| Ok(object(&find(name)?))).collect::<Result<Vec<_>>>()?,
        ),
        Action::Rm(Names { names }) => outcome::change_each(&names, |_, name| match server() {
            Some(server) => server.call("DELETE", &path(name), &()),
            None => space()?.remove_template(&store()?, name),
        }),
    }
}

fn create(new: Create) -> Result<Template> {
    let (options, mut env) = (
        || Options { network: new.outlook.spec(NetMode::Auto), ..Options::default() },
        BTreeMap::new(),
    );
    ensure!(
        server().is_none() || options().network == NetSpec::default(),
        "on a server, a template is set up under the token's policy"
    );
    new.environment.apply(&mut env)?;
    let build = |file: &PathBuf| {
        build_file(new.context.clone(), file, options()).map(|image| image.id.to_string())
    };
    let definition = Definition {
        image: new.dockerfile.as_ref().map(build).transpose()?.or(new.image),
        dockerfile: None,
        from: new.from,
        setup: new.setup,
        start: new.start,
        ready: new.ready,
        ready_seconds: new.ready_timeout.map(|it| it.as_secs_f64().ceil() as u32),
        workdir: new.workdir,
        user: new.user,
        cpus: new.cpus,
        memory_mib: new.memory.map(|it| it.0.div_ceil(1 << 20).try_into()).transpose()?,
        env,
    };
    match server() {
        Some(server) => server.call("PUT", &path(&new.name), &definition),
        None => space()?.create_template(
            &store()?,
            &new.name,
            definition,
            &options(),
            &Display::new(Manner::default(), &options()),
        ),
    }
}

fn object(template: &Template) -> Value {
    json!(template)
}

fn row(Template { name, snapshot, created, definition, .. }: &Template) -> [String; 4] {
    let age = listing::age(SystemTime::UNIX_EPOCH + Duration::from_secs(*created));
    [
        name.clone(),
        format!("{:.40}", definition.image.as_deref().unwrap_or("-")),
        snapshot.clone(),
        format!("{age} ago"),
    ]
}
