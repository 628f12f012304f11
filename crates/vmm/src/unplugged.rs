//! Ends the VM in good order if its guest points a device at memory that is not plugged.
//!
//! The driver must not do that (virtio 1.2, 5.15.6.1). A check of each address would not be enough,
//! since the guest can unplug a block while another device is using it.

#![allow(unsafe_code, reason = "rustix has no signal handlers")]

use std::ops::Range;
use std::sync::OnceLock;
use std::{mem, ptr};

const COMPLAINT: &str = "the guest gave a device memory that it has not plugged\n";

static GUARDED: OnceLock<Range<usize>> = OnceLock::new();

/// Any other fault recurs without the handler, and is a crash as usual.
pub fn guard(addresses: Range<usize>) {
    extern "C" fn explain(_: libc::c_int, fault: &libc::siginfo_t, _: usize) {
        // SAFETY: the kernel fills in the address for this signal.
        let address = unsafe { fault.si_addr() }.addr();
        if GUARDED.get().is_some_and(|guarded| guarded.contains(&address)) {
            let _ = rustix::io::write(rustix::stdio::stderr(), COMPLAINT.as_bytes());
            // SAFETY: this may be called at any point.
            unsafe { libc::_exit(1) }
        }
    }
    GUARDED.get_or_init(|| addresses);
    // SAFETY: zero is a valid `sigaction`. The handler has the signature for SA_SIGINFO, and
    // neither allocates nor locks.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        action.sa_sigaction = explain as *const () as libc::sighandler_t;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_RESETHAND | libc::SA_ONSTACK;
        libc::sigaction(libc::SIGSEGV, &action, ptr::null_mut());
    }
}

#[cfg(test)]
mod tests {
    use std::env;
    use std::process::Command;

    use vm_memory::{Bytes, MemoryRegionAddress};

    use crate::mapping::HUGE_PAGE;
    use crate::ram::Ram;

    #[test]
    fn a_device_that_touches_it_ends_the_process_with_the_reason() {
        if env::var_os("TOUCH").is_some() {
            let region = Ram::new(HUGE_PAGE, HUGE_PAGE, false, Vec::new(), None)
                .unwrap()
                .growth_region()
                .unwrap();
            return region.write_obj(1u8, MemoryRegionAddress(0)).unwrap();
        }
        let mut again = Command::new(env::current_exe().unwrap());
        let output = again.arg("unplugged::").env("TOUCH", "1").output().unwrap();
        assert_eq!((output.status.code(), &*output.stderr), (Some(1), super::COMPLAINT.as_bytes()));
    }
}
