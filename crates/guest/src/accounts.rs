//! Resolves `USER[:GROUP]` in the image's own /etc/passwd and /etc/group, by Docker's rules.

use std::fs::File;
use std::io::{ErrorKind, Read};
use std::os::unix::fs::OpenOptionsExt;

use anyhow::{Context, Result, ensure};

/// The largest /etc/passwd or /etc/group: over 100,000 accounts.
const MAX_FILE: u64 = 10 << 20;
/// Linux's NGROUPS_MAX.
const MAX_GROUPS: usize = 65536;

#[derive(Debug, PartialEq)]
pub struct User {
    pub uid: u32,
    pub gid: u32,
    /// Every group that the user is in, `gid` included.
    pub groups: Vec<u32>,
    pub home: Vec<u8>,
}

#[derive(Default)]
pub struct Accounts {
    passwd: Vec<u8>,
    group: Vec<u8>,
}

impl Accounts {
    pub fn read() -> Result<Self> {
        let read =
            |path| read_table(path).with_context(|| format!("cannot read the image's {path}"));
        Ok(Self { passwd: read("/etc/passwd")?, group: read("/etc/group")? })
    }

    /// Those of a user and a group, or their numbers where they have none.
    pub fn names(&self, uid: u32, gid: u32) -> [String; 2] {
        [(&self.passwd, uid), (&self.group, gid)].map(|(table, wanted)| {
            let row = rows(table).find(|[_, _, own]| id(own) == Some(wanted));
            row.map_or(wanted.to_string(), |[name, ..]| String::from_utf8_lossy(name).into())
        })
    }

    /// A name must have an entry, and a number need not. An explicit group is the only group.
    pub fn resolve(&self, spec: &str) -> Result<User> {
        let (user, group) = spec.split_once(':').unwrap_or((spec, ""));
        let wanted = if user.is_empty() { Some(0) } else { id(user.as_bytes()) };
        let entry = rows(&self.passwd)
            .filter_map(|[name, _, uid, gid, _, home]| Some((name, id(uid)?, id(gid)?, home)))
            .find(|&(name, uid, ..)| wanted.map_or(name == user.as_bytes(), |id| id == uid));
        let (name, uid, mut gid, home) =
            entry
                .or(wanted.map(|uid| (&b""[..], uid, 0, &b""[..])))
                .with_context(|| format!("the image's /etc/passwd has no user `{user}`"))?;

        let mut table =
            rows(&self.group).filter_map(|[name, _, gid, members]| Some((name, id(gid)?, members)));
        let mut groups = Vec::new();
        if !group.is_empty() {
            gid = id(group.as_bytes())
                .or_else(|| Some(table.find(|row| row.0 == group.as_bytes())?.1))
                .with_context(|| format!("the image's /etc/group has no group `{group}`"))?;
        } else if !name.is_empty() {
            let is_member = |members: &[u8]| members.split(|&b| b == b',').any(|one| one == name);
            groups.extend(table.filter(|row| is_member(row.2)).map(|row| row.1));
        }
        groups.push(gid);
        groups.sort_unstable();
        groups.dedup();
        ensure!(groups.len() <= MAX_GROUPS, "user `{user}` is in over {MAX_GROUPS} groups");
        Ok(User { uid, gid, groups, home: if home.is_empty() { b"/" } else { home }.to_vec() })
    }
}

fn read_table(path: &str) -> Result<Vec<u8>> {
    // The image may have anything there, such as a pipe that would never open.
    let flags = libc::O_NONBLOCK | libc::O_NOCTTY;
    let mut table = Vec::new();
    match File::options().read(true).custom_flags(flags).open(path) {
        Ok(mut file) => {
            let found = file.metadata()?;
            ensure!(found.len() <= MAX_FILE, "it is over {} MiB", MAX_FILE >> 20);
            if found.is_file() {
                file.read_to_end(&mut table)?;
            }
        }
        Err(error) if error.kind() == ErrorKind::NotFound => {}
        Err(error) => return Err(error.into()),
    }
    Ok(table)
}

/// The first `N` fields of each line that is no comment. Missing fields are empty.
fn rows<const N: usize>(table: &[u8]) -> impl Iterator<Item = [&[u8]; N]> {
    let table = table.strip_prefix("\u{feff}".as_bytes()).unwrap_or(table);
    let lines = table.split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii);
    lines.filter(|line| !line.starts_with(b"#")).map(|line| {
        let mut fields = line.split(|&byte| byte == b':');
        std::array::from_fn(|_| fields.next().unwrap_or_default())
    })
}

/// To `setresuid`, the highest number means "stay as you are", which here would be root.
fn id(digits: &[u8]) -> Option<u32> {
    str::from_utf8(digits).ok()?.parse().ok().filter(|&id| id != u32::MAX)
}

#[cfg(test)]
mod tests {
    use proptest::collection::{btree_map, vec};
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn resolve(spec: &str) -> Result<(u32, u32, Vec<u32>, String)> {
        let accounts = Accounts {
            passwd: b"root:x:0:0::/root:/bin/sh\n#old:x:7:7::/:\napp:x:1000:100::/home/app:".into(),
            group: b"root:x:0:\nwheel:x:10:root,app\napps:x:20:application\nusers:x:100:".into(),
        };
        let User { uid, gid, groups, home } = accounts.resolve(spec)?;
        Ok((uid, gid, groups, String::from_utf8(home)?))
    }

    #[test]
    fn follows_dockers_rules() {
        for (spec, uid, gid, groups, home) in [
            ("", 0, 0, &[0, 10][..], "/root"),
            ("app", 1000, 100, &[10, 100], "/home/app"),
            ("1000", 1000, 100, &[10, 100], "/home/app"),
            ("app:", 1000, 100, &[10, 100], "/home/app"),
            ("app:apps", 1000, 20, &[20], "/home/app"),
            (":55", 0, 55, &[55], "/root"),
            ("7", 7, 0, &[0], "/"),
            ("1001:1002", 1001, 1002, &[1002], "/"),
        ] {
            assert_eq!(resolve(spec).unwrap(), (uid, gid, groups.into(), home.into()), "{spec}");
        }
    }

    #[test]
    fn refuses_what_would_otherwise_run_as_root() {
        for spec in ["nobody", "#old", "-1", "4294967295", "4294967296", "app:none", "1:4294967295"]
        {
            let error = resolve(spec).unwrap_err().to_string();
            assert!(error.contains(spec.rsplit(':').next().unwrap()), "{error}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn every_user_is_found_however_the_file_was_saved(
            users in btree_map("[a-c]{1,3}", (0..u32::MAX, 0..9u32, "/[a-z ]{0,5}[a-z]", any::<[bool; 4]>()), 1..8),
            start in "\u{feff}?",
            end in "\r?\n(\n|# note\n|  )?",
        ) {
            let lines = users.iter().map(|(name, (uid, gid, home, _))| format!("{name}:x:{uid}:{gid}:Zoë:{home}"));
            let passwd = start.clone() + &lines.collect::<Vec<_>>().join(&end);
            let lines = (0..4).map(|gid| {
                let members = users.iter().filter(|(_, user)| user.3[gid]).map(|(name, _)| &**name);
                format!("g{gid}:x:{gid}:{}{end}", members.collect::<Vec<_>>().join(","))
            });
            let group = start + &lines.collect::<String>();
            let accounts = Accounts { passwd: passwd.into(), group: group.into() };
            for (name, (uid, gid, home, member)) in users {
                let groups = (0..9).filter(|&n| n == gid || member.get(n as usize) == Some(&true));
                let expected = User { uid, gid, groups: groups.collect(), home: home.into() };
                prop_assert_eq!(accounts.resolve(&name).unwrap(), expected);
            }
        }

        #[test]
        fn a_numeric_user_keeps_its_number_whatever_the_files_hold(
            noise in vec(prop::sample::select(b"::::,\n\r#01a\0\xff".to_vec()), 0..200),
            uid in 0..12u32,
        ) {
            let user = Accounts { passwd: noise.clone(), group: noise }.resolve(&uid.to_string()).unwrap();
            prop_assert_eq!(user.uid, uid);
            prop_assert!(user.groups.contains(&user.gid) && !user.home.is_empty());
        }
    }
}
