//! The prisoner's side: raising the walls around itself, while it still has one thread.

use std::env;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::{Context, Result, ensure};
use landlock::{
    ABI, Access, AccessFs, AccessNet, PathBeneath, Ruleset, RulesetAttr, RulesetCreatedAttr,
    RulesetError, RulesetStatus, Scope,
};
use rustix::mount::{
    MountFlags, MountPropagationFlags, UnmountFlags, mount, mount_change, unmount,
};
use rustix::process::{self, Gid, Resource, Rlimit, Signal, Uid};
use rustix::thread::{self, CapabilitySet, CapabilitySets, UnshareFlags};

use crate::filter::{self, Filter};
use crate::prisoner::{ANY_USER, TERMS, UNJAILED};

const MOST_THREADS: u64 = 128;
const MOST_DESCRIPTORS: u64 = 1 << 16;

pub const NO_WALLS: &str = "this host offers neither Landlock nor user namespaces, and the jail needs \
                            one of them; add `landlock` to the kernel's `lsm=` parameter";

static JAILED: AtomicBool = AtomicBool::new(false);

/// Ties this process, which [`crate::Prisoner::spawn`] has started, to its parent's life, and jails
/// it unless the parent said not to. Gives the names of the layers that are in force.
pub fn enter(filter: Filter) -> Result<Vec<&'static str>> {
    let terms = TERMS
        .get()
        .cloned()
        .or_else(|| env::args().nth(2))
        .context("only firesteel itself can start this process")?;
    if terms == UNJAILED {
        return Ok(die_with_parent().map(|()| Vec::new())?);
    }
    let uid = (terms != ANY_USER).then(|| terms.parse()).transpose()?;
    let is_init = process::getpid().is_init();
    let [mounts, ipc, names, network] =
        [UnshareFlags::NEWNS, UnshareFlags::NEWIPC, UnshareFlags::NEWUTS, UnshareFlags::NEWNET]
            .map(unshare);
    let empty_root = mounts && leave_the_filesystem().is_ok();
    let own_uid = uid.is_some_and(|uid| become_user(uid).is_ok());
    let users = if uid.is_some() { own_uid && unshare(UnshareFlags::NEWUSER) } else { is_init };

    renounce(CapabilitySet::empty())?;
    // Otherwise it would count all the user's processes.
    if own_uid || users {
        limit(Resource::Nproc, MOST_THREADS)?;
    }
    let landlock = deny_all_but([])?;
    ensure!(landlock || empty_root, NO_WALLS);
    install(filter)?;

    let layers = [
        ("seccomp", true),
        ("no capabilities", true),
        ("Landlock", landlock),
        ("empty root", empty_root),
        ("own uid", own_uid),
        ("user namespace", users),
        ("mount namespace", mounts),
        ("PID namespace", is_init),
        ("IPC namespace", ipc),
        ("UTS namespace", names),
        ("network namespace", network),
    ];
    Ok(layers.into_iter().filter_map(|(name, holds)| holds.then_some(name)).collect())
}

fn die_with_parent() -> rustix::io::Result<()> {
    process::set_parent_process_death_signal(Some(Signal::KILL))
}

/// Gives up all capabilities but those `kept`, and every means to gain any.
pub fn renounce(kept: CapabilitySet) -> Result<()> {
    let kept = kept & thread::capabilities(None)?.permitted;
    let sets =
        CapabilitySets { effective: kept, permitted: kept, inheritable: CapabilitySet::empty() };
    thread::set_capabilities(None, sets).context("cannot drop capabilities")?;
    thread::set_no_new_privs(true).context("cannot set no_new_privs")?;
    // A change of user clears it.
    die_with_parent()?;
    // A core limit of 1 stops even a dump to a pipe, which 0 does not.
    limit(Resource::Core, 1)?;
    limit(Resource::Memlock, 0)?;
    limit(Resource::Nofile, MOST_DESCRIPTORS)
}

pub fn install(filter: Filter) -> Result<()> {
    filter::prepare();
    filter.install().context("the jail needs seccomp filters (CONFIG_SECCOMP_FILTER)")?;
    JAILED.store(true, Relaxed);
    Ok(())
}

/// In a jail, leaves the calling thread only the calls that `filter` allows too.
pub fn narrow(filter: Filter) {
    if JAILED.load(Relaxed) {
        filter.install().expect("a thread can add to its filters");
    }
}

#[allow(unsafe_code, reason = "rustix cannot tell which flags are given")]
pub fn unshare(namespace: UnshareFlags) -> bool {
    // SAFETY: only unsharing the descriptor table could break an assumption of Rust's.
    unsafe { thread::unshare_unsafe(namespace) }.is_ok()
}

/// Makes an empty, read-only filesystem the only one in this mount namespace.
pub fn leave_the_filesystem() -> rustix::io::Result<()> {
    // First, or the steps below would show in the namespace that this one was copied from.
    mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    mount("jail", "/dev", "tmpfs", MountFlags::RDONLY, None)?;
    process::chdir("/dev")?;
    process::pivot_root(".", ".")?;
    unmount(".", UnmountFlags::DETACH)
}

fn become_user(id: u32) -> rustix::io::Result<()> {
    let (uid, gid) = (Uid::from_raw(id), Gid::from_raw(id));
    thread::set_thread_groups(&[])?;
    thread::set_thread_res_gid(gid, gid, gid)?;
    thread::set_thread_res_uid(uid, uid, uid)
}

fn limit(resource: Resource, most: u64) -> Result<()> {
    let most = Some(process::getrlimit(resource).maximum.map_or(most, |now| now.min(most)));
    process::setrlimit(resource, Rlimit { current: most, maximum: most })
        .with_context(|| format!("cannot set the limit {resource:?}"))
}

/// Denies all that this kernel's Landlock can, but for `rules`. Says whether it has Landlock.
pub fn deny_all_but<'a>(rules: impl IntoIterator<Item = PathBeneath<&'a OwnedFd>>) -> Result<bool> {
    let (abi, rules) = (ABI::V6, rules.into_iter().map(Ok::<_, RulesetError>));
    let deny = || {
        let ruleset = Ruleset::default().handle_access(AccessFs::from_all(abi))?;
        let ruleset =
            ruleset.handle_access(AccessNet::from_all(abi))?.scope(Scope::from_all(abi))?;
        ruleset.create()?.add_rules(rules)?.restrict_self()
    };
    Ok(deny().context("cannot set Landlock up")?.ruleset != RulesetStatus::NotEnforced)
}
