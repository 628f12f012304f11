//! A way to a port on loopback, which can be cut.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

/// Gives its port. While `is_cut`, nothing passes and nothing is refused. What was under way arrives afterwards.
pub fn lay(to: u16, is_cut: &Arc<AtomicBool>) -> u16 {
    let (listener, is_cut) = (TcpListener::bind("127.0.0.1:0").unwrap(), is_cut.clone());
    let port = listener.local_addr().unwrap().port();
    thread::spawn(move || {
        for near in listener.incoming().flatten() {
            let Ok(far) = TcpStream::connect(("127.0.0.1", to)) else { continue };
            for (from, to) in [(near.try_clone().unwrap(), far.try_clone().unwrap()), (far, near)] {
                let is_cut = is_cut.clone();
                thread::spawn(move || carry(from, to, &is_cut));
            }
        }
    });
    port
}

fn carry(mut from: TcpStream, mut to: TcpStream, is_cut: &AtomicBool) {
    let (mut chunk, _) = (vec![0; 1 << 16], to.set_nodelay(true));
    loop {
        let length = from.read(&mut chunk).unwrap_or(0);
        while is_cut.load(SeqCst) {
            thread::sleep(Duration::from_millis(50));
        }
        if length == 0 || to.write_all(&chunk[..length]).is_err() {
            return drop(to.shutdown(Shutdown::Write));
        }
    }
}
