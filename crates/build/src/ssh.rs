//! Lends a step the user's SSH agent. The keys stay here.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::thread;

use anyhow::Result;
use firesteel_engine::Workshop;
use firesteel_proto::copy::{Errand, read_agent_message};

const MOST_CALLERS: usize = 64;
/// REQUEST_IDENTITIES, SIGN_REQUEST and EXTENSION. Others would change or lock the agent.
const HARMLESS: [u8; 3] = [11, 13, 27];
const FAILURE: [u8; 5] = [0, 0, 0, 1, 5];

/// Has a socket at `path` in the VM lead to `agent`, for as long as the VM lasts.
pub fn forward(workshop: &Workshop<'_>, path: String, agent: PathBuf) -> Result<()> {
    let (mut questions, mut answers) = workshop.start_errand(Errand::SshAgent(path))?;
    questions.read_exact(&mut [0])?;
    thread::spawn(move || -> io::Result<()> {
        let mut callers = BTreeMap::new();
        loop {
            let mut number = [0; 4];
            let question = questions
                .read_exact(&mut number)
                .and_then(|()| read_agent_message(&mut questions))?;
            if callers.len() > MOST_CALLERS {
                callers.pop_first();
            }
            let mut ask = || {
                let mut caller =
                    callers.remove(&number).map_or_else(|| UnixStream::connect(&agent), Ok)?;
                let answer = caller.write_all(&question).and_then(|()| read_agent_message(&caller));
                callers.insert(number, caller);
                answer
            };
            let is_harmless = question.get(4).is_some_and(|kind| HARMLESS.contains(kind));
            answers.write_all(&if is_harmless {
                ask().unwrap_or(vec![0; 4])
            } else {
                FAILURE.into()
            })?;
        }
    });
    Ok(())
}
