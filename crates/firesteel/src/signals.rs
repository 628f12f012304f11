//! Signals: their names, and catching those that are meant for a process in a VM.

#![allow(unsafe_code, reason = "rustix has no signal masks")]

use std::{mem, ptr, thread};

use anyhow::Result;

const CAUGHT: [i32; 8] = {
    use libc::*;
    [SIGHUP, SIGINT, SIGQUIT, SIGUSR1, SIGUSR2, SIGALRM, SIGTERM, SIGWINCH]
};

pub fn parse(text: &str) -> Result<i32> {
    firesteel_proto::signal::parse(text).map_err(anyhow::Error::msg)
}

/// From now on, signals go to `handle` on a thread of their own. Call it before other threads start.
pub fn catch(mut handle: impl FnMut(i32) + Send + 'static) {
    // SAFETY: a zeroed set is the empty set, and each call gets a live one.
    let set = unsafe {
        let mut set = mem::zeroed();
        CAUGHT.iter().for_each(|&signal| _ = libc::sigaddset(&mut set, signal));
        libc::pthread_sigmask(libc::SIG_BLOCK, &set, ptr::null_mut());
        set
    };
    thread::spawn(move || {
        let mut signal = 0;
        // SAFETY: both pointers are to live values of the right type.
        while unsafe { libc::sigwait(&set, &mut signal) } == 0 {
            handle(signal);
        }
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_dockers_spellings() {
        let texts = ["9", "KILL", "sigquit", "SIGWINCH", "SYS", "SIGRTMIN+3", "RTMAX-1"];
        assert_eq!(
            texts.map(|text| parse(text).unwrap()),
            [9, 9, 3, libc::SIGWINCH, libc::SIGSYS, 37, 63]
        );
        assert!(["", "0", "65", "SIGNOPE", "RTMAX+1"].iter().all(|text| parse(text).is_err()));
    }
}
