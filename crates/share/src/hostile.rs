//! Requests from a VMM that has been taken over, for property tests and fuzzing.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::Path;

use rustix::fs::{Mode, OFlags};
use zerocopy::IntoBytes;

use crate::fuse::*;
use crate::server::Server;

const NAMES: [&str; 10] =
    ["file", "inner", "out", "secret", "new", "..", "../secret", "out/secret", "", "0"];
const OPCODES: [u32; 20] = [
    LOOKUP,
    LOOKUP,
    LOOKUP,
    SETATTR,
    SYMLINK,
    MKNOD,
    MKDIR,
    CREATE,
    LINK,
    UNLINK,
    RMDIR,
    RENAME,
    RENAME2,
    OPEN,
    WRITE,
    READ,
    READDIRPLUS,
    FORGET,
    SAVE,
    RESTORE,
];

/// A server of `top/rw` and `top/ro`. Each has `file`, `inner/`, and the links `out` and `secret`.
pub fn server(top: &Path, user: u32) -> Server {
    let roots = [("rw", true), ("ro", false)].map(|(name, writable)| {
        let root = top.join(name);
        if !root.exists() {
            fs::create_dir_all(root.join("inner")).unwrap();
            fs::write(top.join("secret"), "SECRET").unwrap();
            fs::write(root.join("file"), name).unwrap();
            symlink(top, root.join("out")).unwrap();
            symlink("../secret", root.join("secret")).unwrap();
        }
        (rustix::fs::open(root, OFlags::PATH, Mode::empty()).unwrap(), writable)
    });
    Server::new(roots.into_iter(), user, false).unwrap()
}

/// Whatever `script` asks, nothing outside `top/rw` changes and nothing outside the shares is read.
pub fn requests(script: &[u8], top: &Path) {
    let user = rustix::process::geteuid().as_raw();
    let (mut serving, mut saved) = (server(top, user), Vec::new());
    let others = || {
        let facts = |name: &str| {
            top.join(name).symlink_metadata().map(|it| (it.ctime(), it.ctime_nsec(), it.nlink()))
        };
        ["", "ro", "ro/file", "ro/inner", "ro/out"].map(|name| facts(name).unwrap())
    };
    let secret = || {
        fs::metadata(top.join("secret"))
            .map(|it| (it.mode(), it.nlink(), it.len(), it.uid()))
            .unwrap()
    };
    let before = (others(), secret());
    for &[opcode, node, other, first, second, bits] in script.as_chunks().0 {
        let number = |byte: u8| {
            if byte % 8 < 4 { u64::from(byte % 8) } else { (1 << 16) + u64::from(byte / 8 % 8) }
        };
        let [first, second] =
            [first, second].map(|byte| [NAMES[usize::from(byte) % NAMES.len()], "\0"].concat());
        let (opcode, mode) =
            (OPCODES[usize::from(opcode) % OPCODES.len()], u32::from(bits) << 9 | 0o755);
        let head = match opcode {
            SETATTR => {
                SetattrIn { valid: bits.into(), mode, size: 1, uid: 7, ..Default::default() }
                    .as_bytes()
                    .into()
            }
            MKNOD => [mode, 0, 0, 0].as_bytes().into(),
            MKDIR => [mode, 0].as_bytes().into(),
            CREATE => [0, mode, 0, 0].as_bytes().into(),
            LINK | RENAME | FORGET => number(other).as_bytes().into(),
            RENAME2 => [number(other), u64::from(bits % 8)].as_bytes().into(),
            OPEN => [u32::from(bits) << 2 | u32::from(other % 3), 0].as_bytes().into(),
            WRITE | READ | READDIRPLUS => {
                Transfer { fh: (bits % 2).into(), size: 4096, ..Default::default() }
                    .as_bytes()
                    .into()
            }
            RESTORE => {
                serving = server(top, user);
                let mut damaged: Vec<u8> = saved.clone();
                damaged.get_mut(usize::from(other)).into_iter().for_each(|byte| *byte ^= bits % 4);
                damaged
            }
            _ => Vec::new(),
        };
        let request =
            InHeader { opcode, node: number(node), uid: bits.into(), ..InHeader::default() };
        serving.handle(request, &[&head, first.as_bytes(), second.as_bytes()].concat());
        assert!(!serving.answer.windows(6).any(|bytes| bytes == b"SECRET"));
        if opcode == SAVE {
            saved = serving.answer[size_of::<OutHeader>()..].into();
        }
    }
    assert_eq!((others(), secret()), before);
    for entry in fs::read_dir(top.join("rw")).into_iter().flatten().flatten() {
        let mode = entry.metadata().unwrap().mode();
        assert!(mode & 0o4000 == 0 && ![0o020000, 0o060000].contains(&(mode & 0o170000)));
    }
}
