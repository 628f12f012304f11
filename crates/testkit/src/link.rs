//! A TCP relay on loopback, through which a test can damage what passes.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use firesteel_proto::lock;

/// What has been read from one side of a connection.
pub struct Passage<'a> {
    /// They are numbered in the order of their arrival.
    pub connection: usize,
    pub to_server: bool,
    pub bytes: &'a mut [u8],
}

pub enum Fate {
    Pass,
    /// The bytes are lost, and the connection stays open.
    Swallow,
    /// Their sender gets this instead.
    Answer(&'static str),
    Cut,
}

type Judge = Arc<dyn Fn(Passage<'_>) -> Fate + Send + Sync>;

/// It lasts as long as the test program.
#[derive(Clone)]
pub struct Link {
    /// `127.0.0.1:PORT`
    pub host: String,
    server: Arc<Mutex<String>>,
    judge: Arc<Mutex<Judge>>,
}

impl Link {
    /// It passes everything, once it has been told where to.
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let host = listener.local_addr().unwrap().to_string();
        let judge: Judge = Arc::new(|_| Fate::Pass);
        let link = Self { host, server: Arc::default(), judge: Arc::new(judge.into()) };
        let own = link.clone();
        thread::spawn(move || {
            for (number, client) in listener.incoming().flatten().enumerate() {
                let Ok(server) = TcpStream::connect(&*lock(&own.server)) else { continue };
                let ends = Arc::new([client, server]);
                for to_server in [true, false] {
                    let (own, ends) = (own.clone(), ends.clone());
                    thread::spawn(move || own.relay(number, to_server, &ends));
                }
            }
        });
        link
    }

    pub fn lead_to(&self, host: &str) {
        *lock(&self.server) = host.into();
    }

    pub fn judge(&self, judge: impl Fn(Passage<'_>) -> Fate + Send + Sync + 'static) {
        *lock(&self.judge) = Arc::new(judge);
    }

    fn relay(&self, connection: usize, to_server: bool, ends: &[TcpStream; 2]) {
        let (mut from, mut to) = (&ends[usize::from(!to_server)], &ends[usize::from(to_server)]);
        let (mut buffer, _) = (vec![0; 256 << 10], to.set_nodelay(true));
        while let Ok(count @ 1..) = from.read(&mut buffer) {
            let (judge, bytes) = (lock(&self.judge).clone(), &mut buffer[..count]);
            let done = match judge(Passage { connection, to_server, bytes }) {
                Fate::Pass => to.write_all(bytes),
                Fate::Swallow => Ok(()),
                Fate::Answer(text) => from.write_all(text.as_bytes()),
                Fate::Cut => break,
            };
            if done.is_err() {
                break;
            }
        }
        ends.iter().for_each(|end| drop(end.shutdown(Shutdown::Both)));
    }
}
