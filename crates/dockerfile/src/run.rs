//! RUN, and its mounts.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};

use crate::file::truth;
use crate::lines::Line;
use crate::plan::{Content, Mount, Owner, Run};
use crate::planner::{Planner, Scope};
use crate::words;

/// The options of one `--mount` that have not been used yet.
struct Options(BTreeMap<String, Option<String>>);

impl Options {
    fn text(&mut self, names: &[&str]) -> Result<Option<String>> {
        let found = names.iter().filter_map(|name| self.0.remove_entry(*name)).next_back();
        let value =
            found.map(|(name, value)| value.with_context(|| format!("{name} needs a value")));
        Ok(value.transpose()?.filter(|value| !value.is_empty()))
    }

    fn switch(&mut self, names: &[&str]) -> Result<Option<bool>> {
        let found = names.iter().filter_map(|name| self.0.remove(*name)).next_back();
        found.map(|value| truth(value.as_deref())).transpose()
    }

    fn owner(&mut self, mode: u16) -> Result<Owner> {
        let mut number = |name, radix| {
            let number = self.text(&[name])?.map(|text| u32::from_str_radix(&text, radix));
            number.transpose().with_context(|| format!("{name} takes a number"))
        };
        let (uid, gid) = (number("uid", 10)?.unwrap_or(0), number("gid", 10)?.unwrap_or(0));
        Ok(Owner { uid, gid, mode: number("mode", 8)?.map_or(mode, |mode| (mode & 0o7777) as u16) })
    }
}

impl Planner<'_> {
    pub fn run(&mut self, line: &Line, scope: &Scope) -> Result<Run> {
        let mut mounts = Vec::new();
        for text in line.flags("mount") {
            let text = text?;
            let mount = self.mount(text, scope, &mounts);
            mounts.push(mount.with_context(|| format!("--mount={text}"))?);
        }
        let argv = match (words::json(&line.rest)?, &line.heredocs[..]) {
            (Some(argv), _) => argv,
            (None, [only]) if words::shell_words(&line.rest).len() == 1 => match only.content() {
                script if script.starts_with("#!") => {
                    let path = "/dev/pipes/script".to_owned();
                    mounts.push(Mount {
                        target: Some(path.clone()),
                        writable: false,
                        content: Content::Script(script),
                    });
                    scope.in_shell(path)
                }
                script => scope.in_shell(script),
            },
            (None, _) => scope.in_shell(line.with_heredocs(&line.rest)),
        };
        ensure!(!argv.is_empty(), "RUN needs a command");
        let has_network = match line.flag("network")? {
            None | Some("default") => true,
            Some("none") => false,
            Some(other) => bail!(
                "--network={other} is not supported; `--allow-private host:PORT` opens a port of the host"
            ),
        };
        // Each step has a kernel to itself, and so all privileges.
        ensure!(
            matches!(line.flag("security")?, None | Some("sandbox" | "insecure")),
            "--security is sandbox or insecure"
        );
        mounts.sort_by_key(|mount| mount.target.as_ref().map(|target| target.matches('/').count()));
        Ok(Run {
            argv,
            env: scope.variables.clone(),
            workdir: scope.absolute(""),
            user: scope.text("User"),
            has_network,
            mounts,
        })
    }

    fn mount(&mut self, text: &str, scope: &Scope, earlier: &[Mount]) -> Result<Mount> {
        let mut options = Options(BTreeMap::new());
        for field in text.split(',').filter(|field| !field.is_empty()) {
            let (name, value) =
                field.split_once('=').map_or((field, None), |(name, value)| (name, Some(value)));
            let expand = |value: &str| {
                if name == "from" { Ok(value.into()) } else { scope.expander().word(value) }
            };
            options.0.insert(name.to_lowercase(), value.map(expand).transpose()?);
        }
        let kind = options.text(&["type"])?.unwrap_or("bind".into()).to_lowercase();
        let mut target =
            options.text(&["target", "dst", "destination"])?.map(|path| scope.absolute(&path));
        let writable = options
            .switch(&["rw", "readwrite"])?
            .or(options.switch(&["ro", "readonly"])?.map(|it| !it));
        let content = match &*kind {
            "bind" => Content::Bind {
                from: self.source(options.text(&["from"])?.as_deref())?,
                path: options.text(&["source", "src"])?.unwrap_or_default(),
            },
            "cache" => {
                // Steps take turns at a cache, which each of the three allows.
                let sharing = options.text(&["sharing"])?;
                ensure!(
                    matches!(sharing.as_deref(), None | Some("shared" | "private" | "locked")),
                    "sharing is shared, private or locked"
                );
                Content::Cache {
                    id: options.text(&["id"])?.or(target.clone()).unwrap_or_default(),
                    owner: options.owner(0o755)?,
                }
            }
            "tmpfs" => Content::Tmpfs(
                options
                    .text(&["size"])?
                    .map(|size| size.parse())
                    .transpose()
                    .map_err(anyhow::Error::msg)?,
            ),
            "secret" => {
                let by_target =
                    target.as_deref().and_then(|path| path.rsplit('/').next()).map(String::from);
                let id = options
                    .text(&["id", "source", "src"])?
                    .or(by_target)
                    .context("a secret needs an id or a target")?;
                let variable = options.text(&["env"])?;
                if variable.is_none() {
                    target.get_or_insert(crate::absolute(
                        "/run/secrets",
                        id.rsplit('/').next().unwrap_or_default(),
                    ));
                }
                Content::Secret {
                    id,
                    variable,
                    required: options.switch(&["required"])? == Some(true),
                    owner: options.owner(0o400)?,
                }
            }
            "ssh" => {
                let number = earlier
                    .iter()
                    .filter(|mount| matches!(mount.content, Content::Ssh { .. }))
                    .count();
                target.get_or_insert(format!("/run/buildkit/ssh_agent.{number}"));
                let (id, required) = (
                    options.text(&["id"])?.unwrap_or("default".into()),
                    options.switch(&["required"])?,
                );
                Content::Ssh { id, required: required == Some(true), owner: options.owner(0o600)? }
            }
            _ => bail!("its type is bind, cache, tmpfs, secret or ssh"),
        };
        if let Some(name) = options.0.keys().next() {
            bail!("{name} is not supported for a mount of type {kind}");
        }
        ensure!(target.is_some() || kind == "secret", "it needs a target");
        ensure!(
            target.as_deref() != Some("/"),
            "its target cannot be the root; is a WORKDIR missing?"
        );
        Ok(Mount {
            target,
            writable: writable.unwrap_or(matches!(&*kind, "cache" | "tmpfs")),
            content,
        })
    }
}
