//! The vCPUs' threads, and stopping them all between two instructions.

#![allow(unsafe_code, reason = "a vCPU is stopped by a signal and a flag shared with KVM")]

use std::os::unix::thread::JoinHandleExt;
use std::sync::atomic::{AtomicU8, Ordering::SeqCst};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::Result;
use firesteel_proto::lock;
use firesteel_proto::vmm::Report;
use kvm_bindings::KVM_MP_STATE_RUNNABLE;
use kvm_ioctls::{VcpuExit, VcpuFd};

use crate::bus::Bus;
use crate::keeper::Reporter;
use crate::{arch, policy};

const KICK: libc::c_int = libc::SIGUSR1;
const IDLE_CHECKS: usize = 10;
const IDLE_CHECK_INTERVAL: Duration = Duration::from_micros(100);

/// Whether the vCPUs may run.
#[derive(Default)]
struct Gate {
    open: Mutex<bool>,
    opened: Condvar,
}

struct Vcpu {
    /// Its thread holds this lock for as long as the vCPU runs.
    fd: Arc<Mutex<VcpuFd>>,
    immediate_exit: &'static AtomicU8,
    thread: JoinHandle<()>,
}

pub struct Vcpus {
    gate: Arc<Gate>,
    all: Vec<Vcpu>,
}

impl Vcpus {
    /// Gives each vCPU a thread. They start out paused.
    pub fn new(fds: Vec<VcpuFd>, bus: &Arc<Bus>, reporter: &Reporter) -> Result<Self> {
        extern "C" fn interrupt_only(_: libc::c_int) {}
        // SAFETY: the handler does nothing, which is safe at any point.
        unsafe { libc::signal(KICK, interrupt_only as *const () as libc::sighandler_t) };
        let mut vcpus = Self { gate: Arc::default(), all: Vec::new() };
        fds.into_iter().try_for_each(|fd| vcpus.add(fd, bus, reporter))?;
        Ok(vcpus)
    }

    pub fn add(&mut self, mut fd: VcpuFd, bus: &Arc<Bus>, reporter: &Reporter) -> Result<()> {
        // SAFETY: `kvm_run` stays mapped for good, since the thread never drops the vCPU, and
        // this is the only access to the byte from Rust.
        let immediate_exit =
            unsafe { AtomicU8::from_ptr(&raw mut fd.get_kvm_run().immediate_exit) };
        let fd = Arc::new(Mutex::new(fd));
        let (own, gate, bus, reporter) =
            (fd.clone(), self.gate.clone(), bus.clone(), reporter.clone());
        let thread = thread::Builder::new().spawn(move || {
            firesteel_jail::narrow(policy::vcpu_thread());
            let reason = loop {
                let open = gate.opened.wait_while(lock(&gate.open), |open| !*open);
                // Locked before the gate is let go, so a pause cannot miss a starting vCPU.
                let mut fd = lock(&own);
                drop(open.unwrap_or_else(PoisonError::into_inner));
                if let Some(reason) = run(&mut fd, &bus) {
                    break reason;
                }
            };
            reporter.send(&Report::Stopped { reason, console: lock(&bus.console.serial).output() });
            loop {
                thread::park();
            }
        })?;
        self.all.push(Vcpu { fd, immediate_exit, thread });
        Ok(())
    }

    pub fn count(&self) -> u8 {
        self.all.len() as u8
    }

    pub fn are_running(&self) -> bool {
        *lock(&self.gate.open)
    }

    pub fn resume(&self) {
        self.all.iter().for_each(|vcpu| vcpu.immediate_exit.store(0, SeqCst));
        *lock(&self.gate.open) = true;
        self.gate.opened.notify_all();
    }

    /// Gives a guest that is about to go idle a moment to get there. Whatever it has left to do
    /// when it is saved is done again by every copy, at the price of a fault for each page.
    pub fn let_finish(&self) {
        for _ in 0..IDLE_CHECKS {
            let halted = |fd: &MutexGuard<VcpuFd>| {
                fd.get_mp_state().is_ok_and(|state| state.mp_state != KVM_MP_STATE_RUNNABLE)
            };
            if self.pause().iter().all(halted) {
                return;
            }
            self.resume();
            thread::sleep(IDLE_CHECK_INTERVAL);
        }
    }

    /// Stops every vCPU and lends them out.
    pub fn pause(&self) -> Vec<MutexGuard<'_, VcpuFd>> {
        *lock(&self.gate.open) = false;
        for vcpu in &self.all {
            vcpu.immediate_exit.store(1, SeqCst);
            // SAFETY: the thread never ends, so its id stays valid.
            unsafe { libc::pthread_kill(vcpu.thread.as_pthread_t(), KICK) };
        }
        self.all.iter().map(|vcpu| lock(&vcpu.fd)).collect()
    }
}

/// Runs until interrupted, or until the guest stops for the reason returned.
///
/// KVM finishes an I/O instruction only on the next `KVM_RUN`, and does so even if that returns at
/// once. Leaving only on `EINTR` therefore never leaves one half done.
fn run(fd: &mut VcpuFd, bus: &Bus) -> Option<String> {
    loop {
        match fd.run() {
            Ok(VcpuExit::MmioRead(address, data)) => bus.read(address, data),
            Ok(VcpuExit::MmioWrite(address, data)) => bus.write(address, data),
            Ok(exit) => {
                if let Some(reason) = arch::handle_exit(exit, bus) {
                    return Some(reason);
                }
            }
            Err(error) if error.errno() == libc::EINTR => return None,
            // A vCPU that waited to be started has been.
            Err(error) if error.errno() == libc::EAGAIN => {}
            Err(error) => return Some(format!("KVM could not run it: {error}")),
        }
    }
}
