//! The guest's name server. It knows the VM's peers and the host, and asks the host's servers the rest.

use std::io::{self, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6, TcpStream, UdpSocket};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use firesteel_proto::net::{GUEST, HOST, HOST_NAME};
use resolv_conf::{Config, ScopedIp};
use simple_dns::rdata::{OPT, RData};
use simple_dns::{CLASS, Name, OPCODE, Packet, PacketFlag, QTYPE, RCODE, ResourceRecord, TYPE};

use super::lock;
use super::warden::Warden;
use crate::switch::Directory;

pub const PORT: u16 = 53;
const HEADER: usize = 12;
/// For a server that has others after it, and for the last.
const PATIENCE: [Duration; 2] = [Duration::from_secs(2), Duration::from_secs(10)];
/// A peer's address goes when the peer does.
const LOCAL_TTL: u32 = 5;
/// As many as fit a datagram of 512 bytes, beside the longest name.
const MOST_ANSWERS: usize = 15;
/// A longer message is no query that a resolver makes.
pub const LONGEST_QUERY: usize = 1024;

pub struct Resolver {
    pub warden: Arc<Mutex<Warden>>,
    /// In place of the host's.
    pub servers: Vec<SocketAddr>,
    pub directories: Mutex<Vec<Directory>>,
}

/// The host's settings as they are now. A laptop's change with each network that it joins.
fn host_settings() -> Config {
    Config::parse_with_errors(&std::fs::read("/etc/resolv.conf").unwrap_or_default()).0
}

/// The domains that the host tries short names in.
pub fn search_domains() -> Vec<String> {
    let settings = host_settings();
    settings.get_last_search_or_domain().flat_map(|name| crate::policy::domain(name)).collect()
}

fn host_servers() -> Vec<SocketAddr> {
    let address = |server: ScopedIp| match server {
        ScopedIp::V6(address, Some(card)) => {
            let index = std::fs::read_to_string(format!("/sys/class/net/{card}/ifindex"));
            let scope = index.as_deref().unwrap_or(&card).trim().parse().unwrap_or(0);
            SocketAddrV6::new(address, PORT, 0, scope).into()
        }
        other => SocketAddr::new(other.into(), PORT),
    };
    host_settings().get_nameservers_or_local().into_iter().map(address).collect()
}

/// A name as rules have it. A byte that no rule could hold, a dot in a label too, becomes `?`.
fn text(name: &Name<'_>) -> String {
    let plain = |&byte: &u8| match byte {
        b'-' | b'_' | b'0'..=b'9' | b'a'..=b'z' | b'A'..=b'Z' => byte.to_ascii_lowercase().into(),
        _ => '?',
    };
    let labels = name.as_bytes().map(|label| label.iter().map(plain).collect::<String>());
    Vec::from_iter(labels).join(".")
}

impl Resolver {
    /// Serves a TCP connection until it ends or falls silent.
    pub fn converse(&self, mut stream: impl Read + Write) -> io::Result<()> {
        loop {
            let reply = self.answer(&read_message(&mut stream)?, true);
            write_message(&mut stream, &reply.ok_or(io::ErrorKind::InvalidData)?)?;
        }
    }

    pub fn answer(&self, query: &[u8], over_tcp: bool) -> Option<Vec<u8>> {
        let (id, header) = (*query.first_chunk()?, query.get(..HEADER)?);
        if header[2] & 0x80 != 0 || query.len() > LONGEST_QUERY {
            return None;
        }
        let mut reply = Packet::new_reply(u16::from_be_bytes(id));
        reply.set_flags(PacketFlag::RECURSION_DESIRED | PacketFlag::RECURSION_AVAILABLE);
        let is_plain =
            |q: &Packet<'_>| q.opcode() == OPCODE::StandardQuery && q.questions.len() == 1;
        let Some(query) = Packet::parse(query).ok().filter(is_plain) else {
            *reply.rcode_mut() = RCODE::FormatError;
            return reply.build_bytes_vec().ok();
        };
        let (question, name) = (&query.questions[0], text(&query.questions[0].qname));
        reply.questions.push(question.clone());
        *reply.rcode_mut() = match self.look_up(&name) {
            Some(addresses) if !addresses.is_empty() => {
                let record = |address: Ipv4Addr| {
                    let data = RData::A(address.into());
                    ResourceRecord::new(question.qname.clone(), CLASS::IN, LOCAL_TTL, data)
                };
                if question.qtype == QTYPE::TYPE(TYPE::A) {
                    reply.answers.extend(addresses.into_iter().take(MOST_ANSWERS).map(record));
                }
                RCODE::NoError
            }
            // musl takes no other code for an answer, and would wait for one.
            Some(_) => RCODE::NameError,
            None => match self.forward(&query, &name, over_tcp) {
                Some(answer) => return Some([&id, &answer[2..]].concat()),
                None => RCODE::ServerFailure,
            },
        };
        reply.build_bytes_vec_compressed().ok()
    }

    /// The addresses of a name that is not to be asked about elsewhere.
    fn look_up(&self, name: &str) -> Option<Vec<Ipv4Addr>> {
        if name == HOST_NAME {
            return Some(vec![HOST]);
        }
        let mut directories = lock(&self.directories);
        if let Some(reversed) = name.strip_suffix(".in-addr.arpa").and_then(|a| a.parse().ok()) {
            let address = Ipv4Addr::from_bits(Ipv4Addr::to_bits(reversed).swap_bytes());
            if GUEST.contains(&address) || directories.iter().any(|d| d.subnet.contains(&address)) {
                return Some(Vec::new());
            }
        }
        let mut peers = directories.iter_mut().flat_map(|directory| directory.look_up(name));
        if let Some(addresses) = peers.find(|addresses| !addresses.is_empty()) {
            return Some(addresses);
        }
        let mut warden = lock(&self.warden);
        let objection = warden.policy.judge_name(name).err()?;
        warden.refuse("dns", name.into(), None, objection);
        Some(Vec::new())
    }

    /// Only the question goes out: the rest of a query could carry data past an allow-list.
    fn forward(&self, asked: &Packet<'_>, name: &str, over_tcp: bool) -> Option<Vec<u8>> {
        let mut query = Packet::new_query(u16::from_ne_bytes(firesteel_proto::random()));
        query.set_flags(PacketFlag::RECURSION_DESIRED);
        query.questions.clone_from(&asked.questions);
        *query.opt_mut() = asked.opt().map(|asked| {
            let udp_packet_size = asked.udp_packet_size.clamp(512, 4096);
            let mut options = OPT { opt_codes: Vec::new(), udp_packet_size, version: 0, flags: 0 };
            options.set_dnssec_ok(asked.dnssec_ok());
            options
        });
        let query = query.build_bytes_vec().ok()?;
        let servers = if self.servers.is_empty() { &host_servers() } else { &self.servers };
        let answer = servers.iter().enumerate().find_map(|(index, &server)| {
            let is_last = index + 1 == servers.len();
            let ask = if over_tcp { ask_over_tcp } else { ask_over_udp };
            let answer = ask(server, &query, PATIENCE[usize::from(is_last)]).ok()?;
            let code = RCODE::from(u16::from(answer[3] & 0xf));
            (is_last || [RCODE::NoError, RCODE::NameError].contains(&code)).then_some(answer)
        })?;
        let mut warden = lock(&self.warden);
        for record in Packet::parse(&answer).iter().flat_map(|answer| &answer.answers) {
            match &record.rdata {
                RData::A(a) => warden.remember(Ipv4Addr::from_bits(a.address).into(), name),
                RData::AAAA(a) => warden.remember(Ipv6Addr::from_bits(a.address).into(), name),
                _ => {}
            }
        }
        Some(answer)
    }
}

fn answers(answer: &[u8], query: &[u8]) -> bool {
    answer.len() >= HEADER && answer[..2] == query[..2] && answer[2] & 0x80 != 0
}

fn ask_over_udp(server: SocketAddr, query: &[u8], patience: Duration) -> io::Result<Vec<u8>> {
    let any: IpAddr =
        if server.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let (socket, deadline) = (UdpSocket::bind((any, 0))?, Instant::now() + patience);
    socket.connect(server)?;
    socket.send(query)?;
    let mut buffer = [0; 4096];
    loop {
        // A timeout of zero is an error.
        socket.set_read_timeout(Some(deadline.saturating_duration_since(Instant::now())))?;
        let length = socket.recv(&mut buffer)?;
        if answers(&buffer[..length], query) {
            return Ok(buffer[..length].into());
        }
    }
}

fn ask_over_tcp(server: SocketAddr, query: &[u8], patience: Duration) -> io::Result<Vec<u8>> {
    let mut stream = TcpStream::connect_timeout(&server, patience)?;
    stream.set_read_timeout(Some(patience))?;
    write_message(&mut stream, query)?;
    let answer = read_message(&mut stream)?;
    answers(&answer, query).then_some(answer).ok_or(io::ErrorKind::InvalidData.into())
}

/// RFC 1035, 4.2.2: over TCP, a message follows its length.
fn read_message(stream: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut length = [0; 2];
    stream.read_exact(&mut length)?;
    let mut message = vec![0; u16::from_be_bytes(length).into()];
    stream.read_exact(&mut message).map(|()| message)
}

fn write_message(stream: &mut impl Write, message: &[u8]) -> io::Result<()> {
    stream.write_all(&[&(message.len() as u16).to_be_bytes(), message].concat())
}

#[cfg(test)]
mod tests;
