//! The flags that every command which builds has.

use std::env;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::FileTypeExt;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use firesteel_build::Options;

const LARGEST_SECRET: u64 = 4 << 20;

#[derive(clap::Args)]
pub struct InputFlags {
    /// Build this stage, and not the last
    #[arg(long, value_name = "STAGE")]
    target: Option<String>,
    /// Give an ARG a value. A name alone passes on its value from here
    #[arg(long, value_name = "NAME[=VALUE]")]
    build_arg: Vec<String>,
    /// Offer a secret to `RUN --mount=type=secret`
    #[arg(long, value_name = "id=ID[,src=FILE|,env=NAME]")]
    secret: Vec<String>,
    /// Offer an SSH agent to `RUN --mount=type=ssh`; `default` is for git too
    #[arg(long, value_name = "ID[=SOCKET]")]
    ssh: Vec<String>,
    /// Have a name stand for a folder, a git URL, a tar's URL or docker-image://IMAGE
    #[arg(long, value_name = "NAME=SOURCE")]
    build_context: Vec<String>,
    /// Run every step, even if it is cached
    #[arg(long)]
    no_cache: bool,
}

impl InputFlags {
    pub fn is_empty(&self) -> bool {
        let lists = [&self.build_arg, &self.secret, &self.ssh, &self.build_context];
        lists.iter().all(|list| list.is_empty()) && self.target.is_none() && !self.no_cache
    }

    pub fn over(&self, mut options: Options) -> Result<Options> {
        (options.request.target, options.no_cache) = (self.target.clone(), self.no_cache);
        for text in &self.build_arg {
            let (name, value) = text
                .split_once('=')
                .map_or((&**text, env::var(text).ok()), |(name, value)| (name, Some(value.into())));
            options.request.arguments.extend(value.map(|value| (name.into(), value)));
        }
        for text in &self.build_context {
            let (name, source) = text
                .split_once('=')
                .with_context(|| format!("--build-context {text} is not NAME=SOURCE"))?;
            options.contexts.insert(name.into(), source.into());
        }
        for text in &self.secret {
            options.secrets.extend([secret(text).with_context(|| format!("--secret {text}"))?]);
        }
        for text in &self.ssh {
            let (id, socket) = text
                .split_once('=')
                .map_or((&**text, env::var_os("SSH_AUTH_SOCK")), |(id, path)| {
                    (id, Some(path.into()))
                });
            let socket = std::path::absolute(
                socket.with_context(|| format!("--ssh {text}: SSH_AUTH_SOCK is not set"))?,
            )?;
            ensure!(
                fs_err::metadata(&socket)?.file_type().is_socket(),
                "--ssh {text} is no agent's socket; `ssh-add` gives an agent a key"
            );
            options.agents.insert(id.into(), socket);
        }
        Ok(options)
    }
}

fn secret(text: &str) -> Result<(String, Vec<u8>)> {
    let (mut id, mut source, mut variable, mut kind) = (None, None, None, None);
    for field in crate::storage_flags::fields(text)? {
        let (key, value) = field.split_once('=').context("give id=ID, and src=FILE or env=NAME")?;
        *match key {
            "id" => &mut id,
            "src" | "source" => &mut source,
            "env" => &mut variable,
            "type" if matches!(value, "file" | "env") => &mut kind,
            _ => bail!("{field:?} is not supported"),
        } = Some(value.to_owned());
    }
    let id = id.context("it has no id")?;
    let is_variable = kind
        .map_or(variable.is_some() || source.is_none() && env::var_os(&id).is_some(), |kind| {
            kind == "env"
        });
    let name = variable.or(source).unwrap_or(id.clone());
    if is_variable {
        return Ok((
            id,
            env::var_os(&name).with_context(|| format!("{name} is not set"))?.into_vec(),
        ));
    }
    let mut content = Vec::new();
    std::io::copy(
        &mut std::io::Read::take(fs_err::File::open(PathBuf::from(name))?, LARGEST_SECRET + 1),
        &mut content,
    )?;
    ensure!(content.len() as u64 <= LARGEST_SECRET, "it is larger than the limit of 4 MiB");
    Ok((id, content))
}
