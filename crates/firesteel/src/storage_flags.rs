//! The flags that give a VM volumes, shared folders and drives, in Docker's spellings.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use firesteel_engine::spelling::{mode, shareable, tidy};
use firesteel_engine::{Drive, MountSpec, Share, VolumeMount};
use firesteel_proto::mounts::Tmpfs;

#[derive(clap::Args)]
pub struct StorageFlags {
    /// Mount a named volume, or share a path that starts with `.` or `/`. Options: ro, rw, nocopy
    #[arg(short, long, value_name = "[SOURCE:]MOUNT[:OPTIONS]", value_parser = short)]
    volume: Vec<Wanted>,
    /// The same by keys: type=volume|bind|tmpfs, source, target, readonly, volume-nocopy, tmpfs-size, tmpfs-mode
    #[arg(long, value_name = "KEY=VALUE,...", value_parser = long)]
    mount: Vec<Wanted>,
    /// Attach a file as a raw disk: the first as /dev/vdb, the next as /dev/vdc
    #[arg(long, value_name = "FILE[:ro|rw]")]
    drive: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
enum Wanted {
    Volume(VolumeMount),
    /// Its source is as the user gave it.
    Share(Share),
    Tmpfs(String, Tmpfs),
}

impl StorageFlags {
    pub fn spec(&self) -> Result<MountSpec> {
        let mut spec = MountSpec::default();
        for wanted in self.volume.iter().chain(&self.mount).cloned() {
            match wanted {
                Wanted::Volume(volume) => spec.volumes.push(volume),
                Wanted::Tmpfs(target, tmpfs) => spec.tmpfs.push((target, tmpfs)),
                Wanted::Share(share) => {
                    let source = shareable(&share.source);
                    let source = source
                        .with_context(|| format!("cannot share {}", share.source.display()))?;
                    spec.shares.push(Share { source, ..share });
                }
            }
        }
        for text in &self.drive {
            let (file, writable) = match text.rsplit_once(':') {
                Some((file, mode @ ("ro" | "rw"))) => (file, mode == "rw"),
                _ => (&**text, true),
            };
            let source = Path::new(file)
                .canonicalize()
                .with_context(|| format!("cannot use {file} as a drive"))?;
            spec.drives.push(Drive { source, writable, shared: false });
        }
        Ok(spec)
    }
}

fn short(text: &str) -> Result<Wanted> {
    let (source, rest) = match text.rfind(":/") {
        Some(at) => (Some(&text[..at]), &text[at + 1..]),
        None => (None, text),
    };
    let ((target, options), mut writable, mut seed) =
        (rest.split_once(':').unwrap_or((rest, "")), true, true);
    ensure!(target.starts_with('/'), "give a source, a colon and an absolute path");
    for option in options.split_terminator(',') {
        match option {
            "ro" | "rw" => writable = option == "rw",
            "nocopy" => seed = false,
            // Each of these asks for no more than every mount has.
            "z" | "Z" | "rprivate" | "private" | "consistent" | "cached" | "delegated" => {}
            _ => bail!("a mount has no option {option:?}"),
        }
    }
    let target = tidy(target);
    Ok(match source {
        Some(path) if path.starts_with(['.', '/']) => {
            ensure!(seed, "`nocopy` is for volumes");
            Wanted::Share(Share { source: path.into(), target, writable })
        }
        Some(path) if path.contains('/') => {
            bail!("{path:?} is no volume's name; for a path, write ./{path}")
        }
        name => {
            Wanted::Volume(VolumeMount { name: name.map(String::from), target, writable, seed })
        }
    })
}

/// Splits a line of CSV, as Docker does, so that a field in quotes can hold commas.
pub fn fields(text: &str) -> Result<Vec<String>> {
    let (mut fields, mut field, mut quoted) = (Vec::new(), String::new(), false);
    let mut characters = text.chars().peekable();
    while let Some(character) = characters.next() {
        match character {
            '"' if quoted && characters.next_if_eq(&'"').is_some() => field.push('"'),
            '"' if quoted || field.is_empty() => quoted = !quoted,
            ',' if !quoted => fields.push(std::mem::take(&mut field)),
            _ => field.push(character),
        }
    }
    ensure!(!quoted, "a quote is not closed");
    fields.push(field);
    Ok(fields)
}

fn long(text: &str) -> Result<Wanted> {
    let (mut kind, mut source, mut target) = ("volume".to_owned(), None, None);
    let (mut writable, mut seed, mut tmpfs, mut own_keys) =
        (true, true, Tmpfs::default(), Vec::new());
    for field in fields(text)? {
        let (key, value) =
            field.split_once('=').map_or((&*field, None), |(key, value)| (key, Some(value)));
        let text = || value.with_context(|| format!("{key:?} needs a value"));
        let is_set = || match value.map(str::to_lowercase).as_deref() {
            None | Some("1" | "t" | "true") => Ok(true),
            Some("0" | "f" | "false") => Ok(false),
            Some(other) => bail!("{key} is true or false, not {other:?}"),
        };
        let key = key.to_lowercase();
        match &*key {
            "type" => kind = text()?.to_lowercase(),
            "source" | "src" => source = Some(text()?.to_owned()).filter(|it| !it.is_empty()),
            "target" | "dst" | "destination" => target = Some(tidy(text()?)),
            "readonly" | "ro" => writable = !is_set()?,
            "volume-nocopy" => seed = !is_set()?,
            "tmpfs-size" => tmpfs.size = Some(text()?.parse().map_err(anyhow::Error::msg)?),
            "tmpfs-mode" => tmpfs.mode = Some(mode(text()?)?),
            // As in `short`.
            "consistency" => {}
            "bind-propagation" if matches!(value, Some("rprivate" | "private")) => {}
            _ => bail!("{field:?} is not supported"),
        }
        own_keys.extend(key.contains('-').then_some(key));
    }
    let target = target.context("give a target")?;
    if let Some(key) = own_keys.iter().find(|key| !key.starts_with(&kind)) {
        bail!("a mount of type {kind} has no {key}");
    }
    Ok(match (&*kind, source) {
        ("volume", name) => Wanted::Volume(VolumeMount { name, target, writable, seed }),
        ("bind", Some(path)) => Wanted::Share(Share { source: path.into(), target, writable }),
        ("bind", None) => bail!("a bind mount needs a source"),
        ("tmpfs", None) => Wanted::Tmpfs(target, Tmpfs { read_only: !writable, ..tmpfs }),
        ("tmpfs", Some(_)) => bail!("a tmpfs has no source"),
        _ => bail!("a mount's type is volume, bind or tmpfs, not {kind:?}"),
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn both_spellings_give_a_path_whole(name in "[a-c ,:=\"é]{0,8}z", target in "/[a-c ,=\"é]{1,8}", writable: bool) {
            let source = format!("./{name}");
            let wanted = Wanted::Share(Share { source: source.clone().into(), target: target.clone(), writable });
            let options = if writable { "" } else { ":ro" };
            prop_assert_eq!(&short(&format!("{source}:{target}{options}")).unwrap(), &wanted);
            let [source, target] = [source, target].map(|text| text.replace('"', "\"\""));
            let keys = format!("type=bind,\"src={source}\",\"target={target}\",readonly={}", !writable);
            prop_assert_eq!(long(&keys).unwrap(), wanted);
        }

        #[test]
        fn no_text_makes_them_panic(text in "[a-z/.,:=\"é-]{0,24}") {
            prop_assert!(short(&text).is_err() || text.contains('/'));
            prop_assert!(long(&text).is_err() || text.contains('='));
        }
    }
}
