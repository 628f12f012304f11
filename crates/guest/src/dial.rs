//! Joins an errand's streams to a TCP port of the guest, even one that listens only on loopback.

use std::io::{self, BufReader, Read};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream};

use anyhow::Result;
use firesteel_proto::agent::{CHUNK, FailureKind};
use firesteel_proto::files::Verdict;
use firesteel_proto::frame;
use firesteel_proto::net::GUEST;

use crate::copy::stdout;

pub fn run(port: u16, mut input: impl Read + Send + 'static) -> Result<()> {
    let own: [IpAddr; 3] =
        [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into(), GUEST.addr().into()];
    let mut output = stdout()?;
    let Ok(mut server) = TcpStream::connect(&own.map(|address| SocketAddr::new(address, port))[..])
    else {
        let refusal =
            FailureKind::WrongState.saying(format_args!("nothing listens on port {port}"));
        return Ok(frame::send(&output, &Verdict::<()>::Err(refusal))?);
    };
    server.set_nodelay(true)?;
    frame::send(&output, &Verdict::Ok(()))?;
    let mut to_server = server.try_clone()?;
    std::thread::spawn(move || {
        // A server may answer before it has read all, and that answer is still wanted.
        if io::copy(&mut input, &mut to_server).is_ok() {
            std::process::exit(0);
        }
    });
    // Behind `dyn`, it is not spliced. A splice would lock the pipe while it waits, and so stop the agent.
    let server: &mut dyn Read = &mut server;
    Ok(io::copy(&mut BufReader::with_capacity(CHUNK, server), &mut output).map(drop)?)
}
