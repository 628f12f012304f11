//! Snapshots: a state file of our own, and the RAM in a plain file, as Firecracker has it.
//!
//! The state file is a magic string, a version, a CRC-32 of the rest, one line of JSON for [`Head`], and
//! then the VMM's own state.

use std::fs::File;
use std::io::{Read, Seek, Write};
use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use firesteel_proto::channel::Handle;
use firesteel_proto::vmm::{Command, Dump, LARGEST_STATE, Origin, Pages};
use rustix::fs::{MemfdFlags, memfd_create};
use serde::{Deserialize, Serialize};

use crate::config::*;
use crate::machine::{Machine, mib};
use crate::settings::Settings;
use crate::vmm::Custody;

const MAGIC: &[u8] = b"firesteel-firecracker\0";
pub const FORMAT: u32 = 1;
/// Each of Firecracker's state files has this near its start: the high half of its magic number.
const FOREIGN: [u8; 4] = 0x0710_1984u32.to_le_bytes();

#[derive(Serialize, Deserialize)]
struct Head {
    config: Config,
    time: SystemTime,
}

fn encode(head: &Head, state: &[u8]) -> Result<Vec<u8>> {
    let body = [&serde_json::to_vec(head)?[..], b"\n", state].concat();
    Ok([MAGIC, &FORMAT.to_le_bytes(), &crc32fast::hash(&body).to_le_bytes(), &body].concat())
}

fn decode(bytes: &[u8]) -> Result<(Head, &[u8])> {
    let Some(rest) = bytes.strip_prefix(MAGIC) else {
        if bytes.windows(4).take(64).any(|it| it == FOREIGN) {
            bail!(
                "this is a snapshot state file of Firecracker's, and firesteel loads only its own format; boot the guest and snapshot it anew"
            );
        }
        bail!("this is not a snapshot state file of firesteel's");
    };
    let damaged = "the snapshot state file is cut short or damaged";
    let (format, rest) = rest.split_first_chunk().context(damaged)?;
    let format = u32::from_le_bytes(*format);
    ensure!(format == FORMAT, "the snapshot has format {format}; a newer firesteel made it");
    let (checksum, body) = rest.split_first_chunk().context(damaged)?;
    ensure!(*checksum == crc32fast::hash(body).to_le_bytes(), damaged);
    let (head, state) =
        body.split_at(body.iter().position(|&byte| byte == b'\n').context(damaged)?);
    Ok((serde_json::from_slice(head).context(damaged)?, &state[1..]))
}

fn read(file: impl Read) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.take(LARGEST_STATE.0).read_to_end(&mut bytes)?;
    Ok(bytes)
}

pub fn format_of(path: &Path) -> Result<u32> {
    decode(&read(fs_err::File::open(path)?)?).map(|_| FORMAT)
}

fn memory_file() -> Result<File> {
    Ok(memfd_create("state", MemfdFlags::CLOEXEC)?.into())
}

fn memory_size(config: &Config) -> u64 {
    mib(config.machine().mem_size_mib).0 + config.room().0
}

/// Both files are written in place, since a caller may have made them, or have other links to them.
pub fn create(machine: &mut Machine, config: &Config, wish: &NewSnapshot) -> Result<()> {
    ensure!(
        machine.is_paused,
        "a snapshot cannot be made while the machine is running; PATCH /vm to Paused first"
    );
    let open = |path| {
        fs_err::OpenOptions::new().read(true).write(true).create(true).truncate(false).open(path)
    };
    let (mut output, memory, mut state) =
        (open(&wish.snapshot_path)?, open(&wish.mem_file_path)?, memory_file()?);
    if memory.metadata()?.len() != memory_size(config) {
        memory.set_len(0)?;
        memory.set_len(memory_size(config))?;
    }
    // The old state must not pass for that of the new memory.
    output.set_len(0)?;
    let pages = match (wish.snapshot_type, std::mem::take(&mut machine.has_whole_snapshot)) {
        (SnapshotType::Full, _) => Pages::All,
        (SnapshotType::Diff, true) => Pages::Changed,
        (SnapshotType::Diff, false) => Pages::Written,
    };
    let time = SystemTime::now();
    machine.vmm.call(&Command::Dump(Dump {
        pagemap: Handle::share(&machine.vmm.pagemap),
        state: Handle::new(state.try_clone()?),
        memory: Handle::new(memory.file().try_clone()?),
        pages,
        remember: config.machine().track_dirty_pages,
    }))?;
    state.rewind()?;
    let sync = |file: &fs_err::File| {
        if wish.sync_snapshot_files == Some(false) { Ok(()) } else { file.sync_all() }
    };
    sync(&memory)?;
    output.write_all(&encode(&Head { config: config.clone(), time }, &read(state)?)?)?;
    sync(&output)?;
    machine.has_whole_snapshot = true;
    Ok(())
}

pub fn backend(wish: &Load) -> Result<Backend> {
    match (wish.mem_backend.clone(), wish.mem_file_path.clone()) {
        (Some(backend), None) => Ok(backend),
        (None, Some(backend_path)) => Ok(Backend { backend_path, backend_type: BackendType::File }),
        _ => bail!("give either `mem_backend` or `mem_file_path`, and not both"),
    }
}

pub fn load(settings: &mut Settings, custody: &Custody, wish: Load) -> Result<Machine> {
    let (bytes, Backend { backend_path, backend_type }) =
        (read(fs_err::File::open(&wish.snapshot_path)?)?, backend(&wish)?);
    let (Head { mut config, time }, saved) = decode(&bytes)?;
    for CardOverride { iface_id, host_dev_name } in wish.network_overrides {
        let card = config.network_interfaces.iter_mut().find(|it| it.iface_id == iface_id);
        card.with_context(|| format!("the snapshot has no network device {iface_id}"))?
            .host_dev_name = host_dev_name;
    }
    if let Some(VsockOverride { uds_path }) = wish.vsock_override {
        config.vsock.as_mut().context("the snapshot has no vsock device")?.uds_path = uds_path;
    }
    let size = config.machine_config.get_or_insert_default();
    size.track_dirty_pages = wish.track_dirty_pages || wish.enable_diff_snapshots;
    size.huge_pages = match wish.huge_pages.unwrap_or_default() {
        LoadedPages::Snapshot => size.huge_pages,
        LoadedPages::None => HugePages::None,
        LoadedPages::Transparent => HugePages::Transparent,
        LoadedPages::Reserved => HugePages::Reserved,
    };
    let memory = (backend_type == BackendType::File)
        .then(|| fs_err::File::open(&backend_path))
        .transpose()?;
    if let Some(memory) = &memory {
        let (found, wanted) = (memory.metadata()?.len(), memory_size(&config));
        ensure!(
            found == wanted,
            "the memory file has {found} bytes, and the snapshot needs {wanted}"
        );
    }
    settings.config.boot_source = config.boot_source.clone();
    settings.set_all(config)?;
    let mut state = memory_file()?;
    state.write_all(saved)?;
    let skipped =
        if wish.clock_realtime { time.elapsed().unwrap_or_default() } else { Duration::ZERO };
    let handler = memory.is_none().then_some(&*backend_path);
    let origin = Origin::Load {
        state: Handle::new(state),
        memory: memory.map(|it| Handle::new(it.into_file())),
        skipped,
    };
    let mut machine = Machine::build(settings, custody, origin, handler, false)?;
    if wish.resume_vm {
        machine.set_state(Wanted::Resumed)?;
    }
    Ok(machine)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_state_file_reads_back_whole_or_not_at_all(line: String, state: Vec<u8>, place: prop::sample::Index) {
            let mut config = Config::default();
            config.boot_source.boot_args = Some(line.clone() + "\n");
            let mut bytes = encode(&Head { config, time: SystemTime::UNIX_EPOCH }, &state).unwrap();
            let (head, found) = decode(&bytes).unwrap();
            prop_assert_eq!((head.config.boot_source.boot_args, found), (Some(line + "\n"), &state[..]));
            let place = place.index(bytes.len());
            prop_assert!(decode(&bytes[..place]).is_err());
            bytes[place] ^= 1;
            prop_assert!(decode(&bytes).is_err());
        }
    }
}
