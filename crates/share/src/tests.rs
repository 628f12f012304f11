//! The server, asked as a guest's kernel would ask it.

use std::collections::BTreeSet;
use std::fs;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rustix::io::{Errno, Result};
use zerocopy::{FromBytes, IntoBytes};

use crate::fuse::*;
use crate::hostile::{self, server};
use crate::server::Server;

const RW: u64 = 2;

fn ask(server: &mut Server, opcode: u32, node: u64, body: &[u8]) -> Result<Vec<u8>> {
    server.handle(InHeader { opcode, node, ..InHeader::default() }, body);
    match OutHeader::read_from_prefix(&server.answer).unwrap() {
        (OutHeader { error: 0, .. }, answer) => Ok(answer.into()),
        (header, _) => Err(Errno::from_raw_os_error(-header.error)),
    }
}

fn lookup(server: &mut Server, folder: u64, name: &str) -> u64 {
    let entry = ask(server, LOOKUP, folder, format!("{name}\0").as_bytes()).unwrap();
    EntryOut::read_from_bytes(&entry).unwrap().node
}

fn read(server: &mut Server, node: u64) -> Result<Vec<u8>> {
    ask(server, READ, node, Transfer { size: 99, ..Transfer::default() }.as_bytes())
}

#[test]
fn a_file_that_the_host_has_changed_is_looked_up_again_before_it_opens() {
    let top = tempfile::tempdir().unwrap();
    let server = &mut server(top.path(), 0);
    let old = lookup(server, RW, "file");
    fs::write(top.path().join("rw/file"), "longer").unwrap();
    assert_eq!(ask(server, OPEN, old, &[0; 8]), Err(Errno::STALE));
    assert_eq!(lookup(server, RW, "file"), old);
    ask(server, OPEN, old, &[0; 8]).unwrap();

    fs::write(top.path().join("next"), "next").unwrap();
    fs::rename(top.path().join("next"), top.path().join("rw/file")).unwrap();
    assert_eq!(ask(server, OPEN, old, &[0; 8]), Err(Errno::STALE));
    assert_ne!(lookup(server, RW, "file"), old);
    assert_eq!(read(server, old).unwrap(), b"longer");
}

#[test]
fn a_folder_that_a_link_has_replaced_is_not_entered() {
    let top = tempfile::tempdir().unwrap();
    let (server, inner) = (&mut server(top.path(), 0), top.path().join("rw/inner"));
    fs::write(inner.join("file"), "moved").unwrap();
    let folder = lookup(server, RW, "inner");
    let file = lookup(server, folder, "file");
    fs::rename(&inner, top.path().join("moved")).unwrap();
    std::os::unix::fs::symlink("../moved", &inner).unwrap();
    for _ in 0..2 {
        assert_eq!(ask(server, OPEN, file, &[0; 8]), Err(Errno::STALE));
    }
}

#[test]
fn nodes_and_open_files_carry_over_to_a_copy_of_the_folder() {
    let [top, copy] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let (first, second) = (&mut server(top.path(), 0), &mut server(copy.path(), 0));
    let file = lookup(first, RW, "file");
    ask(first, OPEN, file, &[0; 8]).unwrap();
    fs::write(copy.path().join("rw/file"), "copy").unwrap();
    ask(second, RESTORE, 0, &ask(first, SAVE, 0, &[]).unwrap()).unwrap();
    assert_eq!((read(second, file).unwrap(), lookup(second, RW, "file")), (b"copy".into(), file));
}

/// Snapshots hold this, so it is never changed.
#[test]
fn saved_nodes_of_format_1_open() {
    let top = tempfile::tempdir().unwrap();
    let server = &mut server(top.path(), 0);
    let saved = b"\x07\x08\x81\x80\x04\x02\x02\0\0\0\0\0\x80\x80\x01\0\0\0\0\
                  \x81\x80\x04\0\x02\x04file\0\0\x80\x80\x02\x01\x01\0\0";
    ask(server, RESTORE, 0, saved).unwrap();
    assert_eq!((read(server, 0x10001).unwrap(), server.owners.workload), (b"rw".into(), [7, 8]));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 300, failure_persistence: None, ..Default::default() })]

    #[test]
    fn no_request_reaches_outside_or_changes_a_read_only_share(script in vec(any::<u8>(), 0..1800)) {
        hostile::requests(&script, tempfile::tempdir_in("/dev/shm")?.path());
    }

    #[test]
    fn a_listing_has_each_lasting_entry_once(changes in vec((0..40u8, any::<bool>(), any::<bool>()), 60)) {
        let top = tempfile::tempdir_in("/dev/shm")?;
        let (server, inner) = (&mut server(top.path(), 0), top.path().join("rw/inner"));
        let mut lasting = BTreeSet::from_iter((0..30).map(|number| number.to_string()));
        lasting.iter().try_for_each(|name| fs::write(inner.join(name), ""))?;
        let (folder, mut offset, mut seen) = (lookup(server, RW, "inner"), 0, BTreeSet::new());
        for (number, removes, restarts) in changes {
            let answer = ask(server, READDIR, folder, Transfer { offset, size: 32, ..Transfer::default() }.as_bytes())?;
            let Ok((entry, name)) = Dirent::read_from_prefix(&answer) else { break };
            prop_assert!(seen.insert(String::from_utf8(name[..entry.length as usize].into())?));
            offset = entry.next;
            let name = number.to_string();
            if removes {
                let _ = fs::remove_file(inner.join(&name));
                lasting.remove(&name);
            } else {
                fs::write(inner.join(name), "")?;
            }
            if restarts {
                ask(server, READDIR, folder, Transfer::default().as_bytes())?;
            }
        }
        prop_assert!(seen.is_superset(&lasting));
    }
}
