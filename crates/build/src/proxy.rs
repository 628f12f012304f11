//! A proxy on loopback that connects only where the egress policy allows. What a stranger has named
//! is fetched through it, and so each redirect is judged too, by the address that is really dialled.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::Mutex;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use firesteel_net::gateway::admitted;
use firesteel_net::policy::Policy;
use firesteel_proto::lock;

const CONNECT: Duration = Duration::from_secs(20);

/// Gives `work` the proxy's address. It speaks SOCKS 5.
pub fn with_proxy<T>(policy: &Policy, work: impl FnOnce(SocketAddr) -> Result<T>) -> Result<T> {
    let (listener, failure) = (TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?, &Mutex::new(None));
    let (address, callers) = (listener.local_addr()?, &Mutex::new(Vec::new()));
    let result = thread::scope(|scope| {
        let listener = &listener;
        let accepting = scope.spawn(move || {
            for caller in listener.incoming().map_while(Result::ok) {
                lock(callers).extend(caller.try_clone());
                scope.spawn(move || {
                    (serve(policy, &caller, failure), caller.shutdown(Shutdown::Both))
                });
            }
        });
        let result = work(address);
        let _ = rustix::net::shutdown(listener, rustix::net::Shutdown::Both);
        let _ = accepting.join();
        lock(callers).iter().for_each(|caller| drop(caller.shutdown(Shutdown::Both)));
        result
    });
    // The client knows only that the proxy has failed it.
    result.map_err(|error| lock(failure).take().unwrap_or(error))
}

fn bytes<const N: usize>(input: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    input.read_exact(&mut bytes).map(|()| bytes)
}

fn counted(input: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; self::bytes::<1>(input)?[0].into()];
    input.read_exact(&mut bytes).map(|()| bytes)
}

/// Gives the host and the port that the caller wants (RFC 1928, sections 3 to 5).
fn greet(input: &mut &TcpStream) -> io::Result<(String, u16)> {
    bytes::<1>(input).and_then(|_| counted(input))?;
    input.write_all(&[5, 0])?;
    let host = match bytes(input)? {
        [5, 1, 0, 1] => Ipv4Addr::from(bytes(input)?).to_string(),
        [5, 1, 0, 3] => String::from_utf8_lossy(&counted(input)?).into(),
        [5, 1, 0, 4] => Ipv6Addr::from(bytes::<16>(input)?).to_string(),
        _ => return Err(io::ErrorKind::InvalidData.into()),
    };
    Ok((host, u16::from_be_bytes(bytes(input)?)))
}

fn dial(policy: &Policy, host: &str, port: u16) -> Result<TcpStream> {
    let mut last = Err(anyhow!("it has no address"));
    for address in admitted(policy, host, port)? {
        last = last.or_else(|_| {
            TcpStream::connect_timeout(&address, CONNECT)
                .with_context(|| format!("cannot reach {host}:{port}"))
        });
    }
    last
}

fn serve(
    policy: &Policy,
    mut caller: &TcpStream,
    failure: &Mutex<Option<anyhow::Error>>,
) -> io::Result<()> {
    let mut input = caller;
    let (host, port) = greet(&mut input)?;
    let server = match dial(policy, &host, port) {
        Ok(server) => server,
        Err(error) => {
            *lock(failure) = Some(error);
            return Ok(());
        }
    };
    caller.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0])?;
    thread::scope(|scope| {
        scope.spawn(|| (io::copy(&mut &server, &mut caller), caller.shutdown(Shutdown::Both)));
        let _ = io::copy(&mut input, &mut &server);
        server.shutdown(Shutdown::Both)
    })
}
