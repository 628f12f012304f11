//! A service as the spec of a VM. Its volumes and its addresses depend on the others, and come later.

use std::io::Read;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use firesteel_compose::{Content, Grant, Mount, Project, Service};
use firesteel_engine::{
    Command, HealthChanges, InlineFile, NetMode, NetSpec, Restart, Seat, Share, VmSpec,
    VolumeMount, spelling,
};
use firesteel_image::Image;
use firesteel_net::policy::Policy;
use firesteel_net::port::Publish;
use firesteel_proto::ByteSize;
use firesteel_proto::copy::Owner;
use firesteel_proto::mounts::Tmpfs;
use firesteel_proto::vmm::MAX_VCPUS;

use crate::images::Preparer;
use crate::member::Role;

const GRACE: Duration = Duration::from_secs(10);
const USUAL_MOST_VCPUS: u8 = 4;
/// A container's limit leaves out the kernel.
const FOR_KERNEL: ByteSize = ByteSize::mib(64);
const LARGEST_CONTENT: ByteSize = ByteSize::mib(4);

pub fn content(project: &Project, content: &Content) -> Result<Vec<u8>> {
    match content {
        Content { file: Some(file), .. } => {
            let mut bytes = Vec::new();
            fs_err::File::open(file)?.take(LARGEST_CONTENT.0 + 1).read_to_end(&mut bytes)?;
            ensure!(
                bytes.len() as u64 <= LARGEST_CONTENT.0,
                "{} is over the limit of {LARGEST_CONTENT}",
                file.display()
            );
            Ok(bytes)
        }
        Content { environment: Some(name), .. } => Ok(project
            .variables
            .get(name)
            .with_context(|| format!("the variable {name} is not set"))?
            .clone()
            .into()),
        Content { content, .. } => {
            Ok(content.clone().context("it has no file, environment or content")?.into())
        }
    }
}

fn share(source: &Path, target: String, writable: bool) -> Result<Share> {
    let found = spelling::shareable(source)
        .with_context(|| format!("cannot share {}", source.display()))?;
    Ok(Share { source: found, target, writable })
}

fn restart(service: &Service) -> Result<Restart> {
    let Some(policy) = &service.deploy.restart_policy else {
        return service.restart.as_deref().map_or(Ok(Restart::No), str::parse);
    };
    match policy.condition.as_deref() {
        None | Some("any") => Ok(Restart::Always),
        Some("none") => Ok(Restart::No),
        Some("on-failure") => Ok(Restart::OnFailure(policy.max_attempts.filter(|&most| most > 0))),
        Some(other) => other.parse(),
    }
}

impl Preparer<'_> {
    /// A volume that has no name in the file has none here.
    pub(crate) fn spec(&self, name: &str, image: &Image) -> Result<(VmSpec, Role)> {
        let (project, service) = (self.project, &self.project.model.services[name]);
        let at = |key| move || project.at(&["services", name, key]);
        let own = &service.healthcheck;
        let health = HealthChanges {
            test: if own.disable { vec!["NONE".into()] } else { own.test.clone() },
            interval: own.interval,
            timeout: own.timeout,
            start_period: own.start_period,
            start_interval: own.start_interval,
            retries: own.retries,
        };
        let ((vcpus, memory), limits) =
            (VmSpec::roomy(USUAL_MOST_VCPUS), &service.deploy.resources.limits);
        let cpus = limits.cpus.or(service.cpus).or(service.cpu_count);
        let mut spec = VmSpec {
            hostname: service.hostname.clone(),
            labels: service.labels.clone(),
            vcpus: cpus.map_or(vcpus, |cpus| (cpus.ceil() as u8).clamp(1, MAX_VCPUS)),
            memory: limits
                .memory
                .or(service.mem_limit)
                .map_or(memory, |limit| ByteSize(limit.0 + FOR_KERNEL.0)),
            command: self.command(name, image, None, None)?,
            restart: restart(service).with_context(at("restart"))?,
            sysctls: service.sysctls.clone(),
            network: self.network(name, service)?,
            ..VmSpec::of_image(&self.image_name(name), image, &health)
                .with_context(at("healthcheck"))?
        };
        if let Some(signal) = &service.stop_signal {
            spec.stop_signal = firesteel_proto::signal::parse(signal)
                .map_err(anyhow::Error::msg)
                .with_context(at("stop_signal"))?;
        }
        (spec.mounts.read_only_root, spec.mounts.shm_size) = (service.read_only, service.shm_size);
        spec.mounts.tmpfs = service
            .tmpfs
            .iter()
            .map(|it| spelling::tmpfs(it))
            .collect::<Result<_>>()
            .with_context(at("tmpfs"))?;
        service
            .volumes
            .iter()
            .try_for_each(|it| self.mount(it, &mut spec))
            .with_context(at("volumes"))?;
        for (key, grants, contents, folder) in [
            ("secrets", &service.secrets, &project.model.secrets, "/run/secrets"),
            ("configs", &service.configs, &project.model.configs, "/"),
        ] {
            grants
                .iter()
                .try_for_each(|it| self.grant(it, &contents[&it.source], folder, &mut spec))
                .with_context(at(key))?;
        }
        spec.mounts.add_image_volumes(image.settings.volumes.keys());
        let networks = service.networks.keys().map(|key| &project.model.networks[key]);
        let volumes = service
            .volumes
            .iter()
            .filter(|it| it.kind == "volume")
            .filter_map(|it| project.model.volumes.get(it.source.as_ref()?));
        let role = Role {
            project: project.name.clone(),
            service: name.into(),
            files: project.files.clone(),
            needs: service.depends_on.clone(),
            grace: service.stop_grace_period.unwrap_or(GRACE),
            networks: networks.filter(|it| !it.external).map(|it| it.name.clone()).collect(),
            volumes: volumes.filter(|it| !it.external).map(|it| it.name.clone()).collect(),
            ..Role::default()
        };
        Ok((spec, role))
    }

    /// `entrypoint` and `words` take the place of the service's own.
    pub(crate) fn command(
        &self,
        name: &str,
        image: &Image,
        entrypoint: Option<&[String]>,
        words: Option<&[String]>,
    ) -> Result<Command> {
        let service = &self.project.model.services[name];
        let words = words.or(service
            .command
            .as_deref()
            .filter(|words| !words.is_empty() && entrypoint.is_none()));
        let mut command =
            Command::of_image(&image.settings, entrypoint.or(service.entrypoint.as_deref()), words);
        for (variable, value) in &service.environment {
            command.env.remove(variable);
            command.env.extend(value.clone().map(|value| (variable.clone(), value)));
        }
        for (resource, limit) in &service.ulimits {
            let [soft, hard] = ["soft", "hard"]
                .map(|key| limit.get(key).unwrap_or(limit).to_string().replace('"', ""));
            let limit = spelling::ulimit(&format!("{resource}={soft}:{hard}"));
            command
                .ulimits
                .extend([limit
                    .with_context(|| self.project.at(&["services", name, "ulimits", resource]))?]);
        }
        Ok(Command {
            workdir: service.working_dir.clone().or(command.workdir),
            user: service.user.clone().or(command.user),
            terminal: service.tty,
            stdin: service.stdin_open,
            ..command
        })
    }

    fn network(&self, name: &str, service: &Service) -> Result<NetSpec> {
        let (model, at) =
            (&self.project.model, |key| move || self.project.at(&["services", name, key]));
        let mut spec = match service.network_mode.as_deref() {
            None | Some("bridge" | "default") => self.outlook.clone(),
            Some("none") => NetSpec { mode: NetMode::None, ..NetSpec::default() },
            Some(mode) => bail!(
                "{} is not supported: a VM cannot share the network of {mode}; use `ports`",
                at("network_mode")()
            ),
        };
        for port in &service.ports {
            let [address, host] =
                [&port.host_ip, &port.published].map(|it| it.as_deref().unwrap_or_default());
            let ports =
                Publish::parse(&format!("[{address}]:{host}:{}/{}", port.target, port.protocol));
            spec.ports.extend(ports.with_context(at("ports"))?);
        }
        for host in &service.extra_hosts {
            spec.hosts.push(spelling::host(host).with_context(at("extra_hosts"))?);
        }
        if !service.dns.is_empty() {
            spec.dns = service
                .dns
                .iter()
                .map(|it| spelling::name_server(it))
                .collect::<Result<_>>()
                .with_context(at("dns"))?;
        }
        if !service.dns_search.is_empty() {
            spec.search =
                service.dns_search.iter().filter(|domain| *domain != ".").cloned().collect();
        }
        let links = model
            .services
            .values()
            .flat_map(|other| &other.links)
            .filter_map(|link| link.strip_prefix(name)?.strip_prefix(':'));
        let names = Vec::from_iter([name].into_iter().chain(links).map(String::from));
        for (key, own) in &service.networks {
            let (network, mut seat) =
                (model.networks[key].name.clone(), Seat { aliases: names.clone(), address: None });
            if let Some(own) = own {
                seat.aliases.extend(own.aliases.clone());
                seat.address = own.ipv4_address;
            }
            spec.networks.push(network.clone());
            spec.seats.insert(network, seat);
        }
        if !service.networks.is_empty()
            && service.networks.keys().all(|key| model.networks[key].internal)
        {
            spec.policy = closed()?;
        }
        Ok(spec)
    }

    fn mount(&self, mount: &Mount, spec: &mut VmSpec) -> Result<()> {
        let (target, writable) =
            (format!("/{}", mount.target.trim_start_matches('/')), !mount.read_only);
        match (&*mount.kind, &mount.source) {
            ("volume", source) => {
                let volume = source.as_ref().map(|key| &self.project.model.volumes[key]);
                ensure!(
                    volume.is_none_or(|it| it.driver.as_ref().is_none_or(|it| it == "local")),
                    "the one driver of volumes is `local`"
                );
                let name = volume.map(|volume| volume.name.clone());
                spec.mounts.volumes.push(VolumeMount {
                    name,
                    target,
                    writable,
                    seed: !mount.volume.nocopy,
                });
            }
            ("bind", Some(source)) => {
                if mount.bind.as_ref().is_some_and(|it| it.create_host_path != Some(false))
                    && !fs_err::exists(source)?
                {
                    fs_err::create_dir_all(source)?;
                }
                spec.mounts.shares.push(share(source.as_ref(), target, writable)?);
            }
            ("tmpfs", None) => {
                let (size, mode) = (mount.tmpfs.size, mount.tmpfs.mode);
                spec.mounts
                    .tmpfs
                    .push((target, Tmpfs { size, mode, read_only: !writable, ..Tmpfs::default() }));
            }
            _ => bail!(
                "the mount at {target} is no volume, no bind with a source, and no tmpfs without one"
            ),
        }
        Ok(())
    }

    fn grant(
        &self,
        grant: &Grant,
        source: &Content,
        folder: &str,
        spec: &mut VmSpec,
    ) -> Result<()> {
        let target = spelling::tidy(
            &Path::new(folder)
                .join(grant.target.as_ref().unwrap_or(&grant.source))
                .to_string_lossy(),
        );
        if let (Some(file), [None, None, None]) =
            (&source.file, [&grant.uid, &grant.gid, &grant.mode])
        {
            spec.mounts.shares.push(share(file, target, false)?);
            return Ok(());
        }
        let [uid, gid] = [&grant.uid, &grant.gid]
            .map(|id| id.as_deref().map_or(Ok(0), str::parse).context("uid and gid are numbers"));
        let owner = Owner {
            uid: uid?,
            gid: gid?,
            mode: grant.mode.as_deref().map_or(Ok(0o444), spelling::mode)?,
        };
        spec.mounts.files.push(InlineFile {
            target,
            content: content(self.project, source)?,
            owner,
        });
        Ok(())
    }
}

/// It allows no address and no name.
pub fn closed() -> Result<Policy> {
    Ok(Policy { allow_only: vec!["nothing.invalid".parse()?], ..Policy::default() })
}
