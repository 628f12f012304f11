//! The image of each service: found, pulled or built.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context as _, Result, bail, ensure};
use firesteel_build::{Context, Options, Recipe};
use firesteel_compose::{Build, Project, Service};
use firesteel_engine::{NetMode, NetSpec, spelling};
use firesteel_image::{Image, Reference, Store};

use crate::Front;

/// What the user wants done even to an image that is here.
#[derive(Clone, Copy, Default)]
pub struct Freshness {
    pub build: bool,
    pub no_cache: bool,
    pub pull: bool,
}

pub struct Preparer<'a> {
    pub project: &'a Project,
    pub store: &'a Store,
    /// The policy and the name servers of every service and every build.
    pub outlook: NetSpec,
    pub freshness: Freshness,
    pub front: &'a dyn Front,
}

const LONGEST_CHAIN: usize = 32;

fn check_platform(platform: &str) -> Result<()> {
    let own: &[_] =
        if cfg!(target_arch = "aarch64") { &["arm64", "aarch64"] } else { &["amd64", "x86_64"] };
    let architecture = platform.split('/').find(|&part| part != "linux");
    ensure!(
        architecture.is_none_or(|it| own.contains(&it)),
        "this machine runs linux/{}, not {platform}",
        own[0]
    );
    Ok(())
}

impl Preparer<'_> {
    pub(crate) fn image_name(&self, service: &str) -> String {
        let own = self.project.model.services[service].image.clone();
        own.unwrap_or_else(|| format!("{}-{service}", self.project.name).to_lowercase())
    }

    /// Says what has no effect, and refuses what would have one.
    pub(crate) fn check(&self, services: &[&String]) -> Result<()> {
        let (fatal, idle): (Vec<_>, _) =
            self.project.remarks(services).into_iter().partition(|it| it.is_fatal);
        idle.iter().for_each(|remark| self.front.warn(&remark.text));
        ensure!(
            fatal.is_empty(),
            "{}",
            Vec::from_iter(fatal.into_iter().map(|it| it.text)).join("\n")
        );
        Ok(())
    }

    /// Those that are built come first, since another service may name their image.
    pub fn images(&self, services: &[&String]) -> Result<BTreeMap<String, Image>> {
        let (mut services, mut images) = (services.to_vec(), BTreeMap::new());
        services.sort_by_key(|name| self.project.model.services[*name].build.is_none());
        services
            .into_iter()
            .try_for_each(|name| self.provide(name, &mut images, 0))
            .map(|()| images)
    }

    fn provide(
        &self,
        name: &String,
        images: &mut BTreeMap<String, Image>,
        depth: usize,
    ) -> Result<()> {
        let service = self
            .project
            .model
            .services
            .get(name)
            .with_context(|| format!("there is no service {name}"))?;
        if !images.contains_key(name) {
            let image = self.find(name, service, images, depth);
            images
                .insert(name.clone(), image.with_context(|| self.project.at(&["services", name]))?);
        }
        Ok(())
    }

    fn find(
        &self,
        name: &str,
        service: &Service,
        images: &mut BTreeMap<String, Image>,
        depth: usize,
    ) -> Result<Image> {
        ensure!(depth < LONGEST_CHAIN, "builds need each other's images");
        service.platform.iter().try_for_each(|it| check_platform(it))?;
        let (name, policy) =
            (self.image_name(name), service.pull_policy.as_deref().unwrap_or("missing"));
        ensure!(
            ["missing", "always", "never", "build"].contains(&policy),
            "pull_policy is missing, always, never or build; `compose pull` refreshes images"
        );
        if let Some((_, image)) = images
            .iter()
            .find(|(other, _)| service.build.is_none() && self.image_name(other) == name)
        {
            return Ok(image.clone());
        }
        let is_stale = match service.build {
            Some(_) => self.freshness.build || matches!(policy, "build" | "always"),
            None => policy == "always" || self.freshness.pull && policy != "never",
        };
        match (self.store.find(&name)?, &service.build) {
            (Some(image), _) if !is_stale => Ok(image),
            (_, Some(build)) => self.build(&name, build, images, depth),
            (_, None) if policy == "never" => {
                bail!("there is no image {name} here, and its pull_policy is never")
            }
            (_, None) => self.front.pull(&name),
        }
    }

    fn build(
        &self,
        name: &str,
        build: &Build,
        images: &mut BTreeMap<String, Image>,
        depth: usize,
    ) -> Result<Image> {
        build.platforms.iter().try_for_each(|it| check_platform(it))?;
        let mut options = Options {
            tags: [name]
                .into_iter()
                .chain(build.tags.iter().map(|it| &**it))
                .map(Reference::tagged)
                .collect::<Result<_>>()?,
            labels: build.labels.clone(),
            no_cache: build.no_cache || self.freshness.no_cache,
            pull: build.pull || self.freshness.pull,
            network: self.outlook.clone(),
            ..Options::default()
        };
        (options.request.target, options.request.arguments) =
            (build.target.clone(), build.args.clone());
        match build.network.as_deref() {
            None | Some("default") => build
                .extra_hosts
                .iter()
                .try_for_each(|it| spelling::host(it).map(|it| options.network.hosts.push(it)))?,
            Some("none") => options.network = NetSpec { mode: NetMode::None, ..NetSpec::default() },
            Some(other) => bail!("a build's network is default or none, not {other}"),
        }
        for (key, source) in &build.additional_contexts {
            let mut source = source.clone();
            if let Some(other) = source.strip_prefix("service:").map(String::from) {
                self.provide(&other, images, depth + 1)?;
                source = format!("docker-image://{}", images[&other].id);
            }
            options.contexts.insert(key.clone(), source);
        }
        for grant in &build.secrets {
            let content =
                crate::service::content(self.project, &self.project.model.secrets[&grant.source])?;
            options.secrets.insert(grant.target.clone().unwrap_or(grant.source.clone()), content);
        }
        for entry in &build.ssh {
            let usual =
                self.project.variables.get("SSH_AUTH_SOCK").map(|socket| (&**entry, &**socket));
            let (id, socket) =
                entry.split_once('=').or(usual).context("SSH_AUTH_SOCK is not set")?;
            options.agents.insert(id.into(), socket.into());
        }
        let (context, folder) =
            (Context::open(self.store, &build.context, &options)?, Path::new(&build.context));
        let recipe = match (&build.dockerfile_inline, &build.dockerfile) {
            (Some(text), _) => Recipe::read("dockerfile_inline", text.as_bytes())?,
            (_, Some(file)) if file != "Dockerfile" && folder.is_absolute() => {
                Recipe::open(&folder.join(file))?
            }
            (_, file) => context.recipe(file.as_deref().filter(|&file| file != "Dockerfile"))?,
        };
        self.front.tell(name, "building");
        self.front.build(context, &recipe, &options)
    }
}
