//! The way to the store. Its credentials, its network and the images are outside, so a thread there
//! serves each of these connections.

use std::io::{BufReader, BufWriter, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use firesteel_host::Tenancy;
use firesteel_image::{Digest, Store};
use firesteel_layers::CHUNK;
use firesteel_proto::vmm::LARGEST_STATE;
use firesteel_proto::{frame, lock};
use firesteel_store::{Chunks, Hash, Pruned, Settings, Upload};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::calls::{Place, answer, receive_answer};
use crate::export::{machine, read_block, read_number, write_block};
use crate::folder::io_kind;
use crate::outside::{self, Errand};

/// When a write is to take effect.
#[derive(Serialize, Deserialize)]
pub enum If {
    Always,
    Absent,
    Version(String),
}

#[derive(Serialize, Deserialize)]
enum Wish {
    Read(String),
    /// Answered with their number. Each key and text then has a frame.
    ReadAll(String),
    Write(String, String, If),
    Delete(String),
    /// These two are answered with nothing, and then a block.
    Chunk(Hash),
    Part(Hash),
    /// They follow, as in an export. What is put stays safe while the connection is open.
    PutPages,
    PutImage(Digest),
    GetImage(Digest, Vec<Hash>),
    Sent,
    Prune(Option<Duration>),
}

pub struct Depot(UnixStream);

impl Depot {
    /// `None` if no store is set.
    pub fn open_if_set(place: &Place) -> Result<Option<Self>> {
        let socket = outside::call(&place.outside, &Errand::Store(place.tenancy.clone()))?;
        Ok(receive_answer::<bool>(&socket)?.then_some(Self(socket)))
    }

    pub fn open(place: &Place) -> Result<Self> {
        Self::open_if_set(place)?.context(Settings::UNSET)
    }

    fn ask<T: DeserializeOwned>(&self, wish: Wish) -> Result<T> {
        frame::send(&self.0, &wish)?;
        receive_answer(&self.0)
    }

    /// Its text and its version.
    pub fn read(&self, key: &str) -> Result<Option<(String, String)>> {
        self.ask(Wish::Read(key.into()))
    }

    /// The key and the text of each.
    pub fn read_all(&self, folder: &str) -> Result<Vec<(String, String)>> {
        let count: usize = self.ask(Wish::ReadAll(folder.into()))?;
        (0..count).map(|_| Ok(frame::receive(&self.0)?)).collect()
    }

    /// Says whether the key now has this text.
    pub fn write(&self, key: &str, text: String, condition: If) -> Result<bool> {
        self.ask(Wish::Write(key.into(), text, condition))
    }

    pub fn delete(&self, key: &str) -> Result<()> {
        self.ask(Wish::Delete(key.into()))
    }

    fn block(&self, wish: Wish) -> Result<Vec<u8>> {
        self.ask::<()>(wish).and_then(|()| read_block(&mut &self.0, "part", LARGEST_STATE))
    }

    pub fn chunk(&self, hash: Hash) -> Result<Vec<u8>> {
        self.block(Wish::Chunk(hash))
    }

    /// All of a small part.
    pub fn part(&self, part: Hash) -> Result<Vec<u8>> {
        self.block(Wish::Part(part))
    }

    pub fn put_pages(
        &self,
        write: impl FnOnce(&mut BufWriter<&UnixStream>) -> Result<()>,
    ) -> Result<Hash> {
        frame::send(&self.0, &Wish::PutPages)?;
        let mut output = BufWriter::with_capacity(CHUNK as usize, &self.0);
        match write(&mut output).and_then(|()| Ok(output.flush()?)) {
            // If the other side has hung up, its answer says why.
            Err(error) if io_kind(&error) != Some(ErrorKind::BrokenPipe) => Err(error),
            _ => receive_answer(&self.0),
        }
    }

    /// Gives the parts for its configuration and for each layer's tar.
    pub fn put_image(&self, id: Digest) -> Result<Vec<Hash>> {
        self.ask(Wish::PutImage(id))
    }

    pub fn get_image(&self, id: Digest, parts: Vec<Hash>) -> Result<()> {
        self.ask(Wish::GetImage(id, parts))
    }

    /// How many bytes the puts so far have added to the store.
    pub fn sent(&self) -> Result<u64> {
        self.ask(Wish::Sent)
    }

    pub fn prune(&self, pin_life: Option<Duration>) -> Result<Pruned> {
        self.ask(Wish::Prune(pin_life))
    }
}

struct Clerk<'a> {
    tenancy: &'a Tenancy,
    chunks: Chunks,
    upload: Upload,
}

/// The other end of a [`Depot`].
pub fn serve(tenancy: &Tenancy, socket: &UnixStream) -> Result<()> {
    let Tenancy { home, tenant } = tenancy;
    let open = || Settings::of(home)?.map(|it| it.chunks_of(home, tenant)).transpose();
    let chunks = match open() {
        Ok(Some(chunks)) => chunks,
        other => {
            answer(socket, other.map(|_| false));
            return Ok(());
        }
    };
    answer(socket, Ok(true));
    let mut clerk = Clerk { tenancy, upload: Upload::new(chunks.bucket.clone()), chunks };
    let mut input = BufReader::with_capacity(CHUNK as usize, socket);
    loop {
        let (bucket, give) = (&clerk.chunks.bucket, |block: Result<Vec<u8>>| match block {
            Ok(block) => {
                answer(socket, Ok(()));
                write_block(&mut &*socket, &block)
            }
            Err(error) => {
                answer::<()>(socket, Err(error));
                Ok(())
            }
        });
        match frame::receive(&mut input)? {
            Wish::Read(key) => answer(socket, clerk.read(&key)),
            Wish::ReadAll(folder) => match clerk.read_all(&folder) {
                Ok(all) => {
                    answer(socket, Ok(all.len()));
                    all.iter().try_for_each(|one| frame::send(socket, one))?;
                }
                Err(error) => answer::<()>(socket, Err(error)),
            },
            Wish::Write(key, text, condition) => answer(socket, clerk.write(&key, text, condition)),
            Wish::Delete(key) => answer(socket, bucket.delete([key])),
            Wish::Chunk(hash) => give(clerk.chunks.get(&hash))?,
            Wish::Part(part) => give(clerk.part(&part))?,
            Wish::PutPages => {
                let part = clerk.put_pages(&mut input);
                let has_failed = part.is_err();
                answer(socket, part);
                ensure!(!has_failed, "the rest of the pages are not wanted");
            }
            Wish::PutImage(id) => answer(socket, clerk.put_image(&id)),
            Wish::GetImage(id, parts) => answer(socket, clerk.get_image(&id, &parts)),
            Wish::Sent => answer(socket, Ok(clerk.upload.sent())),
            Wish::Prune(pin_life) => answer(socket, clerk.chunks.prune(pin_life)),
        }
    }
}

impl Clerk<'_> {
    fn read(&self, key: &str) -> Result<Option<(String, String)>> {
        let found = self.chunks.bucket.get_versioned(key)?;
        found.map(|it| Ok((String::from_utf8(it.content)?, it.version))).transpose()
    }

    fn read_all(&self, folder: &str) -> Result<Vec<(String, String)>> {
        let all = Mutex::new(Vec::new());
        firesteel_store::for_each(self.chunks.bucket.list(folder)?, |(): &mut (), entry| {
            let found = self.read(&entry.key)?.map(|(text, _)| (entry.key, text));
            lock(&all).extend(found);
            Ok(())
        })?;
        Ok(all.into_inner()?)
    }

    fn write(&self, key: &str, text: String, condition: If) -> Result<bool> {
        self.upload.check_in_time()?;
        let (bucket, content) = (&self.chunks.bucket, text.clone().into_bytes());
        let is_written = match condition {
            If::Always => bucket.put(key, content).map(|()| true)?,
            If::Absent => bucket.create(key, content)?,
            If::Version(version) => bucket.replace(key, content, &version)?,
        };
        // A write whose answer was lost is sent again, and is then refused because of itself.
        Ok(is_written || self.read(key)?.is_some_and(|(found, _)| found == text))
    }

    fn part(&self, part: &Hash) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.chunks.read(part)?.take(LARGEST_STATE.0).read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    fn put_pages(&mut self, input: &mut impl Read) -> Result<Hash> {
        let (size, mut part) = (read_number(input)?, self.upload.part());
        machine::read_runs(input, size, |start, pages| part.put(start, pages))?;
        part.finish(size)
    }

    fn put_image(&mut self, id: &Digest) -> Result<Vec<Hash>> {
        let (config, layers) = Store::open(self.tenancy.images())?.open_image(id)?;
        let mut part = self.upload.part();
        part.put(0, &config)?;
        let mut parts = vec![part.finish(0)?];
        for layer in layers {
            let mut part = self.upload.part();
            layer.replay(&mut part)?;
            parts.push(part.finish(0)?);
        }
        Ok(parts)
    }

    fn get_image(&self, id: &Digest, parts: &[Hash]) -> Result<()> {
        let images = Store::open(self.tenancy.images())?;
        if images.find(&id.to_string())?.is_some() {
            return Ok(());
        }
        let part = |index: usize| parts.get(index).context("the manifest lacks part of its image");
        let config = self.part(part(0)?)?;
        images.complete_image(id, config, |index| self.chunks.read(part(index + 1)?)).map(drop)
    }
}
