//! Both ends of a connection, for tests and the benchmark. ADDRESS is `HOST:PORT`, or a vsock port.
//!
//! `peer serve ADDRESS` obeys each caller's first line, and prints `ready` once it listens.
//! `peer up|down ADDRESS MIB` moves that much, and `peer calls ADDRESS COUNT` makes that many
//! connections, one after another. Each prints the microseconds that it took.

use std::env;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream, ToSocketAddrs};
use std::os::fd::{FromRawFd, OwnedFd};
use std::time::Instant;

const BLOCK: usize = 128 << 10;

const AF_VSOCK: u32 = 40;

#[allow(unsafe_code, reason = "this program is built without libraries")]
unsafe extern "C" {
    safe fn socket(family: i32, kind: i32, protocol: i32) -> i32;
    safe fn bind(socket: i32, address: &[u32; 4], length: u32) -> i32;
    safe fn connect(socket: i32, address: &[u32; 4], length: u32) -> i32;
    safe fn listen(socket: i32, backlog: i32) -> i32;
    safe fn accept(socket: i32, address: Option<&mut u8>, length: Option<&mut u32>) -> i32;
}

#[allow(unsafe_code, reason = "this program is built without libraries")]
fn owned(result: i32) -> io::Result<OwnedFd> {
    // SAFETY: the descriptor is new.
    (result >= 0)
        .then(|| unsafe { OwnedFd::from_raw_fd(result) })
        .ok_or_else(io::Error::last_os_error)
}

fn call_the_host(port: u32) -> io::Result<OwnedFd> {
    let socket = socket(AF_VSOCK as i32, 1, 0);
    owned(if connect(socket, &[AF_VSOCK, port, 2, 0], 16) == 0 { socket } else { -1 })
}

fn vsock(port: u32) -> impl Iterator<Item = io::Result<OwnedFd>> {
    let listener = socket(AF_VSOCK as i32, 1, 0);
    assert_eq!((bind(listener, &[AF_VSOCK, port, u32::MAX, 0], 16), listen(listener, 16)), (0, 0));
    std::iter::repeat_with(move || owned(accept(listener, None, None)))
}

fn send(mut stream: impl Write, mib: usize, block: &[u8]) -> io::Result<()> {
    (0..(mib << 20) / BLOCK).try_for_each(|_| stream.write_all(block))
}

fn receive(mut stream: impl Read, mib: usize, block: &mut [u8]) -> io::Result<()> {
    (0..(mib << 20) / BLOCK).try_for_each(|_| stream.read_exact(block))
}

pub fn serve(callers: impl Iterator<Item = io::Result<OwnedFd>>) -> io::Result<()> {
    let mut block = vec![1; BLOCK];
    for caller in callers {
        let (caller, mut line) = (File::from(caller?), String::new());
        let mut reader = BufReader::with_capacity(32, &caller);
        // One caller's failure is its own.
        let _ = reader.read_line(&mut line).and_then(|_| {
            match line.trim_end().split_once(' ').map(|(word, mib)| (word, mib.parse())) {
                Some(("up", Ok(mib))) => receive(reader, mib, &mut block)?,
                Some(("down", Ok(mib))) => send(&caller, mib, &block)?,
                _ => {}
            }
            (&caller).write_all(b"done\n")
        });
    }
    Ok(())
}

fn main() -> io::Result<()> {
    let words = Vec::from_iter(env::args().skip(1));
    let (verb, address) = (&*words[0], &*words[1]);
    if verb == "serve" {
        let callers: Box<dyn Iterator<Item = _>> = match address.parse() {
            Ok(port) => Box::new(vsock(port)),
            Err(_) => {
                let listener = TcpListener::bind(address)?;
                Box::new(std::iter::repeat_with(move || Ok(listener.accept()?.0.into())))
            }
        };
        println!("ready");
        return serve(callers);
    }
    let port = address.parse().ok();
    let address =
        port.map_or_else(|| address.to_socket_addrs().map(Iterator::min), |_| Ok(None))?;
    let amount: usize = words[2].parse().map_err(io::Error::other)?;
    let (mut block, start) = (vec![1; BLOCK], Instant::now());
    for _ in 0..if verb == "calls" { amount } else { 1 } {
        let mut stream = File::from(match port {
            Some(port) => call_the_host(port)?,
            None => TcpStream::connect(address.ok_or(io::ErrorKind::NotFound)?)?.into(),
        });
        stream.write_all(format!("{verb} {amount}\n").as_bytes())?;
        match verb {
            "up" => send(&stream, amount, &block)?,
            "down" => receive(&stream, amount, &mut block)?,
            _ => {}
        }
        assert_eq!(io::read_to_string(stream)?, "done\n");
    }
    println!("{}", start.elapsed().as_micros());
    Ok(())
}
