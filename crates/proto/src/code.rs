//! Errands for sessions that run code. Each first writes a [`crate::files::Verdict`] frame to its stdout.
//!
//! A session is an interpreter that listens on a socket in the guest's RAM. So a copy of the VM has it too.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// With a session's name after it, the path of its socket.
pub const SOCKETS: &str = "/dev/shm/.code-";
/// What follows the session's own lines, if its time has run out.
pub const TIMED_OUT: &str = "\n{\"type\":\"timed_out\"}\n";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Order {
    /// Passes one line of stdin to a session, and all that it answers to stdout. If stdin ends or the
    /// time runs out first, the session is interrupted, and then killed if that does not stop it.
    Run {
        session: String,
        timeout: Option<Duration>,
    },
    End(String),
    /// Gives the name and the working folder of each.
    List,
}
