//! A workload for the benchmark: `scribbler MIB` holds twice that much RAM, and takes orders.
//!
//! `scribbler dirty` has it write to every second page. `scribbler watch` has it start to look at
//! the clock each millisecond, and `scribbler gap` prints the longest wait since, in microseconds.

use std::hint::black_box;
use std::io::{self, Write};
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::{Duration, SystemTime};
use std::{env, thread};

const SOCKET: &str = "/dev/shm/scribbler";
const PAGE: usize = 4096;
static GAP: AtomicU64 = AtomicU64::new(0);

fn watch() {
    // Unlike the monotonic clock, this one is put right after a move.
    let mut last = SystemTime::now();
    loop {
        thread::sleep(Duration::from_millis(1));
        let before = std::mem::replace(&mut last, SystemTime::now());
        GAP.fetch_max(last.duration_since(before).unwrap_or_default().as_micros() as u64, SeqCst);
    }
}

fn main() -> io::Result<()> {
    let word = env::args().nth(1).unwrap_or_default();
    let Ok(mib) = word.parse::<usize>() else {
        let mut socket = UnixStream::connect(SOCKET)?;
        socket.write_all(word.as_bytes()).and_then(|()| socket.shutdown(Shutdown::Write))?;
        return io::copy(&mut socket, &mut io::stdout()).map(drop);
    };
    let mut ram = vec![0u8; mib << 21];
    let mut scribble =
        |step| black_box(&mut ram).iter_mut().step_by(step).for_each(|byte| *byte += 1);
    scribble(PAGE);
    let listener = UnixListener::bind(SOCKET)?;
    for caller in listener.incoming() {
        let mut caller = caller?;
        match &*io::read_to_string(&caller)? {
            "dirty" => scribble(2 * PAGE),
            "watch" => drop(thread::spawn(watch)),
            _ => writeln!(caller, "{}", GAP.swap(0, SeqCst))?,
        }
    }
    Ok(())
}
