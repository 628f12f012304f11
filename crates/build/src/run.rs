//! RUN: a VM on the layers so far, its mounts, the command, and then what that has changed.
//!
//! Each mount is first made under [`STAGING`], which is in no layer, and then bound to its target.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail, ensure};
use firesteel_dockerfile::{Content, Mount, Run};
use firesteel_engine::{
    Command, ImageRef, MountSpec, NetMode, NetSpec, VmSpec, VolumeMount, Workshop,
};
use firesteel_image::{Digest, Ignore, Layer};
use firesteel_proto::ByteSize;
use firesteel_proto::agent::WindowSize;
use firesteel_proto::copy::{Bind, Cargo, Errand, Owner};
use firesteel_proto::mounts::Tmpfs;
use firesteel_tar::{Attributes, Kind};

use crate::copy::{Pick, write_tar};
use crate::sources::Tree;
use crate::stages::{Build, State, Work, digest};
use crate::{Event, Options, archive, ssh};

const STAGING: &str = "/dev/.build";
const IMAGE_NAME: &str = "(build)";
const DISK: ByteSize = ByteSize::gib(64);
/// These reach each RUN from `--build-arg` without an ARG, and change no step's key.
pub const PROXY_ARGUMENTS: [&str; 5] =
    ["http_proxy", "https_proxy", "ftp_proxy", "no_proxy", "all_proxy"];

pub fn spec(options: &Options, image: Digest, passing: bool, mounts: MountSpec) -> VmSpec {
    VmSpec {
        hostname: Some("build".into()),
        vcpus: options.vcpus,
        max_vcpus: Some(options.vcpus),
        memory: options.memory,
        disk: DISK,
        passing,
        network: NetSpec { mode: NetMode::None, ..NetSpec::default() },
        mounts,
        ..VmSpec::bare(ImageRef { name: IMAGE_NAME.into(), id: image })
    }
}

fn cache_volume(id: &str) -> String {
    let readable = id.split(|c: char| !c.is_ascii_alphanumeric()).filter(|it| !it.is_empty());
    format!(
        "build-{:.32}-{}",
        Vec::from_iter(readable).join("-"),
        Digest::of(id.as_bytes()).short()
    )
}

/// Where a mount is made.
fn staged(index: usize, mount: &Mount) -> String {
    match &mount.content {
        Content::Cache { id, .. } => format!("{STAGING}/{}", cache_volume(id)),
        Content::Bind { .. } => format!("{STAGING}/files/{index}"),
        _ => format!("{STAGING}/{index}"),
    }
}

impl Build<'_> {
    pub fn run(&self, run: &Run, state: &mut State, work: &Work<'_>) -> Result<()> {
        let (mut picks, mut described) = (Vec::new(), Vec::new());
        for Mount { target, writable, content } in &run.mounts {
            let Content::Bind { from, path } = content else {
                described.push(format!("{:?}", (target, writable, content)));
                continue;
            };
            let pick = Pick::at(&self.tree(from)?, path.as_bytes(), false)?;
            picks.push(pick.with_context(|| format!("there is no {path} to mount"))?);
            described.push(format!("{:?}", (target, writable)));
        }
        let (below, all) = (state.tree.clone(), Ignore::default());
        let reading = (!picks.is_empty()).then(|| self.read(&picks, &all)).transpose()?;
        let settings = (&run.argv, &run.env, &run.workdir, &run.user, run.has_network);
        let key =
            digest(&("run", below.id, settings, described, reading.as_ref().map(|it| it.digest)));
        self.step(key, state, work, || {
            let layer = self.execute(run, &below, &picks, work)?;
            Ok((
                layer,
                reading.map_or(Ok(true), |reading| self.is_current(&reading, &picks, &all))?,
            ))
        })
    }

    fn execute(&self, run: &Run, below: &Tree, picks: &[Pick], work: &Work<'_>) -> Result<Layer> {
        let (mut mounts, mut caches) = (MountSpec::default(), BTreeSet::new());
        let volume = |name, target| VolumeMount { name, target, writable: true, seed: false };
        for (index, mount) in run.mounts.iter().enumerate() {
            match &mount.content {
                Content::Cache { id, .. } if caches.insert(id) => {
                    mounts.volumes.push(volume(Some(cache_volume(id)), staged(index, mount)))
                }
                &Content::Tmpfs(size) => mounts
                    .tmpfs
                    .push((staged(index, mount), Tmpfs { size, exec: true, ..Tmpfs::default() })),
                _ => {}
            }
        }
        mounts.volumes.extend(picks.first().map(|_| volume(None, format!("{STAGING}/files"))));
        mounts.tmpfs.extend(run.mounts.first().map(|_| {
            (STAGING.into(), Tmpfs { exec: true, mode: Some(0o700), ..Tmpfs::default() })
        }));
        // In one order for all, so that no two wait for each other.
        let _turns = caches
            .iter()
            .map(|id| self.store.steps().turn(&digest(id)))
            .collect::<Result<Vec<_>>>()?;
        let _seat = self.seats.take();
        // The VM of a build that was killed may still be writing one out.
        for volume in if caches.is_empty() { Vec::new() } else { self.engine()?.volumes()? } {
            if let Some(writer) =
                volume.writer.filter(|_| caches.iter().any(|id| cache_volume(id) == volume.name))
                && self
                    .engine()?
                    .inspect(&writer)
                    .is_ok_and(|it| it.record.spec.image.name == IMAGE_NAME)
            {
                let _ = self.engine()?.remove(&writer, true);
            }
        }

        let image = below.image.map_or_else(
            || self.store.offer(self.hold, below.layers.as_deref().unwrap_or_default()),
            Ok,
        )?;
        let mut spec = spec(self.options, image, below.image.is_none(), mounts);
        if run.has_network && self.options.network.mode != NetMode::None {
            spec.network = self.options.network.clone();
        }
        let workshop = self.engine()?.workshop(spec)?;
        let result = self.work_in(&workshop, run, picks, work);
        if result.is_err() || !caches.is_empty() {
            workshop.close(|hints| work.tell(Event::Output(hints)))?;
        }
        result
    }

    fn work_in(
        &self,
        workshop: &Workshop<'_>,
        run: &Run,
        picks: &[Pick],
        work: &Work<'_>,
    ) -> Result<Layer> {
        let is_proxy = |name: &&String| PROXY_ARGUMENTS.contains(&&*name.to_lowercase());
        let mut env = BTreeMap::from_iter(
            self.options
                .request
                .arguments
                .iter()
                .filter(|(name, _)| is_proxy(name))
                .map(|(a, b)| (a.clone(), b.clone())),
        );
        env.extend(run.env.clone());
        let binds = self.stage_mounts(workshop, run, picks, &mut env)?;
        let points = Vec::from_iter(binds.iter().map(|bind| bind.target.clone()));
        if !binds.is_empty() {
            workshop.errand(Errand::Bind(binds), |_| Ok(()))?;
        }
        let (argv, workdir, user) = (run.argv.clone(), Some(run.workdir.clone()), run.user.clone());
        let command = Command { argv, env, workdir, user, ..Command::default() };
        let session = workshop.exec(command.clone(), WindowSize::default())?;
        self.reporter.observer.running(session.input());
        let ended = self.cancellable(session.input(), || {
            session.finish(|_, bytes| {
                work.tell(Event::Output(bytes));
                Ok(())
            })
        })?;
        if !ended.as_ref().is_ok_and(|exit| exit.code == 0) && self.is_first_failure() {
            self.reporter.observer.inspect(work.number, workshop, command)?;
        }
        match ended? {
            exit if exit.code == 0 => self.store.make_layer(workshop.harvest(points)?),
            exit if exit.out_of_memory => {
                bail!("the VM ran out of memory; raise --memory from {}", self.options.memory)
            }
            exit => bail!("the command failed with exit code {}", exit.code),
        }
    }

    fn stage_mounts(
        &self,
        workshop: &Workshop<'_>,
        run: &Run,
        picks: &[Pick],
        env: &mut BTreeMap<String, String>,
    ) -> Result<Vec<Bind>> {
        let (mut binds, mut picks) = (Vec::new(), picks.iter());
        let unpack = || Errand::Unpack { path: b"/".into(), cargo: Cargo::Archive, owner: None };
        for (index, mount) in run.mounts.iter().enumerate() {
            let source = staged(index, mount);
            let put = |content: &[u8]| {
                let kind = Kind::File(firesteel_tar::Content::whole(content.len() as u64));
                workshop.errand(unpack(), |output| {
                    archive::add(
                        output,
                        source.as_bytes(),
                        kind,
                        Attributes::default(),
                        Some(content),
                    )?;
                    archive::write(output, |_| Ok(()))
                })
            };
            let owner = match &mount.content {
                Content::Bind { .. } => {
                    let pick = picks.next().context("a mount has no files")?;
                    workshop
                        .errand(unpack(), |output| write_tar(pick, &source, output))
                        .map(|()| None)?
                }
                Content::Script(script) => {
                    put(script.as_bytes()).map(|()| Some(Owner { uid: 0, gid: 0, mode: 0o755 }))?
                }
                Content::Cache { owner, .. } => Some(*owner),
                Content::Tmpfs(_) => None,
                Content::Secret { id, variable, required, owner } => {
                    let Some(secret) = self.options.secrets.get(id) else {
                        ensure!(
                            !required,
                            "it needs the secret {id}; give `--secret id={id},src=FILE`"
                        );
                        continue;
                    };
                    if let Some(name) = variable {
                        env.insert(
                            name.clone(),
                            String::from_utf8(secret.clone())
                                .ok()
                                .with_context(|| format!("the secret {id} is no text"))?,
                        );
                    }
                    mount.target.iter().try_for_each(|_| put(secret)).map(|()| Some(*owner))?
                }
                Content::Ssh { id, required, owner } => {
                    let Some(agent) = self.options.agents.get(id) else {
                        ensure!(!required, "it needs the SSH agent {id}; give `--ssh {id}`");
                        continue;
                    };
                    env.entry("SSH_AUTH_SOCK".into())
                        .or_insert(mount.target.clone().unwrap_or_default());
                    ssh::forward(workshop, source.clone(), agent.clone()).map(|()| Some(*owner))?
                }
            };
            binds.extend(mount.target.clone().map(|target| Bind {
                source,
                target,
                writable: mount.writable,
                owner,
            }));
        }
        Ok(binds)
    }
}
