//! One image as a part of a longer stream, which is read and written in one pass.
//!
//! It is the configuration and then each layer's tar, lowest first, each after its length as a
//! little-endian 64-bit number.

use std::io::{self, Read, Write};

use anyhow::{Context, Result};

use super::{Image, Store};
use crate::Digest;
use crate::config::Config;
use crate::layer::{self, Layer};
use crate::limits::Budget;
use crate::manifest::{read_document, verified};
use crate::stream::check_digest;

type Convert<'a> = &'a mut dyn FnMut(&mut (dyn Read + Send)) -> Result<()>;

/// An image that has been read and checked. Dropping it leaves nothing in the store.
pub struct Staged<'a> {
    store: &'a Store,
    config: Vec<u8>,
    layers: Vec<Layer>,
}

impl Staged<'_> {
    /// Adds it to the store, with no name.
    pub fn install(self) -> Result<Image> {
        self.store.explain(self.store.install(&self.config, &Vec::from_iter(&self.layers), &[]))
    }
}

impl Store {
    pub fn write_image(&self, id: &Digest, output: &mut impl Write) -> Result<()> {
        let (config, layers) = self.parts(id)?;
        output.write_all(&(config.len() as u64).to_le_bytes())?;
        output.write_all(&config)?;
        for layer in layers {
            output.write_all(&layer.tar_size().to_le_bytes())?;
            layer.replay(output).with_context(|| format!("layer {}", layer.diff_id.short()))?;
        }
        Ok(())
    }

    /// Reads the image `id`, and not a byte more.
    pub fn read_image(&self, id: &Digest, input: &mut (impl Read + Send)) -> Result<Staged<'_>> {
        let config = read_document(part(input)?)?;
        self.stage(id, config, |_, convert| {
            let mut tar = part(input)?;
            match convert {
                Some(convert) => convert(&mut tar),
                None => Ok(io::copy(&mut tar, &mut io::sink()).map(drop)?),
            }
        })
    }

    /// Adds the image `id` with no name. `open` is asked for the tar of each layer that the store
    /// lacks, by its place in the image.
    pub fn complete_image<R: Read + Send>(
        &self,
        id: &Digest,
        config: Vec<u8>,
        mut open: impl FnMut(usize) -> Result<R>,
    ) -> Result<Image> {
        let _hold = self.hold()?;
        let staged = self.stage(id, config, |index, convert| {
            convert.map_or(Ok(()), |convert| convert(&mut open(index)?))
        });
        staged?.install()
    }

    /// `visit` is called for each layer, with the means to convert its tar if that is needed.
    fn stage(
        &self,
        id: &Digest,
        config: Vec<u8>,
        mut visit: impl FnMut(usize, Option<Convert<'_>>) -> Result<()>,
    ) -> Result<Staged<'_>> {
        let config = verified(config, id).context("the configuration")?;
        let (parsed, budget, mut layers) = (Config::parse(&config)?, Budget::default(), Vec::new());
        parsed.check()?;
        for (index, diff_id) in parsed.rootfs.diff_ids.iter().enumerate() {
            let mut read = || {
                let mut found = self.layer(diff_id)?;
                let is_missing = found.is_none();
                let mut convert = |tar: &mut (dyn Read + Send)| {
                    let layer = layer::convert(tar, None, &self.scratch(), &budget)?;
                    check_digest(&found.insert(layer).diff_id, diff_id)
                };
                visit(index, is_missing.then_some(&mut convert))?;
                found.context("it has not come")
            };
            layers
                .push(self.explain(read()).with_context(|| format!("layer {}", diff_id.short()))?);
        }
        Ok(Staged { store: self, config, layers })
    }
}

fn part<R: Read>(input: &mut R) -> Result<io::Take<&mut R>> {
    let mut length = [0; 8];
    input.read_exact(&mut length)?;
    let (length, most) = (u64::from_le_bytes(length), crate::limits::APPARENT);
    anyhow::ensure!(length <= most.0, "it is larger than the limit of {most}");
    Ok(input.take(length))
}
