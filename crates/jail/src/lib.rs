//! Confines a process that may be taken over to the descriptors that it is handed.
//!
//! The parent starts this same executable as a [`Prisoner`], which calls [`enter`] before it reads
//! any input. The promise rests on seccomp, and behind that on Landlock or an empty root. The other
//! layers are added where the host allows them.

mod bpf;
mod cgroup;
mod enter;
mod filter;
mod folders;
mod lease;
mod prisoner;
mod trial;

pub use cgroup::{Limits, sweep};
pub use enter::{enter, narrow, unshare};
pub use filter::Filter;
pub use folders::enter_with;
pub use lease::has_no_writer;
pub use prisoner::{Prisoner, close_the_rest, open_pagemap};
pub use trial::{TRIAL, play_trial, trial};

/// The result of a call that reports failure as -1.
fn check(result: impl Into<i64>) -> std::io::Result<i64> {
    Some(result.into()).filter(|&result| result >= 0).ok_or_else(std::io::Error::last_os_error)
}
