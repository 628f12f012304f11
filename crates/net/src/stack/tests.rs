//! The stack with a real gateway and real sockets, under a guest that loses, repeats and stalls.

use std::io::{Read, Write};
use std::mem::MaybeUninit;
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use etherparse::{TcpHeader, TcpOptionElement};
use firesteel_proto::channel::Handle;
use firesteel_proto::net::{GUEST, HOST};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rustix::event::epoll;

use super::*;
use crate::frame::tests::{parse, reversed};
use crate::gateway::{self, News, Settings};
use crate::policy::tests::policy;
use crate::wire::{Flow, MOST_CONNECTIONS};

/// Buffers for a number of frames.
#[derive(Default)]
struct Card {
    free: usize,
    reserved: VecDeque<Vec<u8>>,
    frames: Vec<Vec<u8>>,
}

impl Guest for Card {
    fn room(&mut self, lengths: &[usize], skip: usize) -> Option<Vec<IoSliceMut<'_>>> {
        self.reserved = lengths.iter().take(self.free).map(|&length| vec![0; length]).collect();
        let room = self.reserved.iter_mut().map(|frame| IoSliceMut::new(&mut frame[skip..]));
        (self.free > 0).then(|| room.collect())
    }

    fn deliver(&mut self, head: &[u8], length: usize) {
        let mut frame = self.reserved.pop_front().unwrap();
        frame[..head.len()].copy_from_slice(head);
        frame.truncate(length);
        self.free -= 1;
        self.frames.push(frame);
    }
}

struct Rig {
    stack: Stack,
    epoll: Arc<OwnedFd>,
    /// The stack's time, which leaps when nothing else happens.
    now: Instant,
    server: TcpListener,
    _keeper: Duplex,
}

impl Rig {
    fn new() -> Self {
        let server = TcpListener::bind("127.0.0.1:0").unwrap();
        rustix::net::listen(&server, 4096).unwrap();
        let [(near, far), (keeper, gateway)] = [(); 2].map(|()| UnixStream::pair().unwrap());
        thread::spawn(|| gateway::serve(Duplex::new(gateway)).unwrap());
        let (mut keeper, port) = (Duplex::new(keeper), server.local_addr().unwrap().port());
        let (resolved, servers, directories, ports, earlier, vsock) = Default::default();
        let (stack, policy) =
            (Some(Handle::new(far)), policy(&format!("only=none.test private=host:{port}")));
        let settings = Settings {
            stack,
            guest: GUEST.addr(),
            policy,
            resolved,
            servers,
            directories,
            ports,
            earlier,
            vsock,
        };
        keeper.push(&settings).and(keeper.flush()).unwrap();
        assert!(matches!(keeper.wait().unwrap(), News::Listening(_)));

        let epoll = Arc::new(epoll::create(epoll::CreateFlags::CLOEXEC).unwrap());
        let (watcher, flags) =
            (epoll.clone(), EventFlags::IN | EventFlags::OUT | EventFlags::RDHUP | EventFlags::ET);
        let watch = move |fd: BorrowedFd<'_>, token| {
            Ok(epoll::add(&watcher, fd, epoll::EventData::new_u64(token), flags)?)
        };
        let mut stack = Stack::new(Box::new(watch));
        near.set_nonblocking(true).unwrap();
        stack.plug_gateway(near.into()).unwrap();
        Self { stack, epoll, now: Instant::now(), server, _keeper: keeper }
    }

    fn flow(&self, port: u16) -> Flow {
        Flow {
            guest: (GUEST.addr(), port).into(),
            far: (HOST, self.server.local_addr().unwrap().port()).into(),
        }
    }

    fn send(&mut self, flow: Flow, header: TcpHeader, data: &[u8]) {
        let head = frame::tcp(reversed(flow), header, data.len(), u16::MAX);
        assert!(self.stack.take(&[IoSlice::new(&head), IoSlice::new(data)]));
    }

    /// Gives the segments for a guest with so many buffers.
    fn turn(&mut self, free: usize) -> Vec<(Flow, TcpHeader, Vec<u8>)> {
        let mut card = Card { free, ..Card::default() };
        for milliseconds in [0, 1] {
            let (mut space, wait) = (
                [MaybeUninit::uninit(); 256],
                Duration::from_millis(milliseconds).try_into().unwrap(),
            );
            let (events, _) = epoll::wait(&self.epoll, &mut space, Some(&wait)).unwrap();
            events.iter().for_each(|event| self.stack.note(event.data.u64(), event.flags));
            self.stack.give(&mut card, self.now);
            if !card.frames.is_empty() {
                break;
            }
            self.now += Duration::from_millis(100);
        }
        let segment = |frame: &Vec<u8>| match parse(frame)? {
            (flow, Transport::Tcp(header), data) => Some((reversed(flow), *header, data.into())),
            _ => None,
        };
        card.frames.iter().filter_map(segment).collect()
    }

    /// Opens a connection, and gives the header of the guest's next segment.
    fn connect(&mut self, flow: Flow, origin: u32) -> (TcpHeader, TcpStream) {
        let mut syn = TcpHeader { syn: true, sequence_number: origin, ..TcpHeader::default() };
        syn.set_options(&[
            TcpOptionElement::MaximumSegmentSize(1460),
            TcpOptionElement::WindowScale(5),
        ])
        .unwrap();
        self.send(flow, syn, &[]);
        let answer = self.expect(flow, |header| header.syn || header.rst);
        assert!(answer.syn && answer.acknowledgment_number == origin.wrapping_add(1));
        let header = TcpHeader {
            ack: true,
            sequence_number: answer.acknowledgment_number,
            acknowledgment_number: answer.sequence_number.wrapping_add(1),
            window_size: 1000,
            ..TcpHeader::default()
        };
        self.send(flow, header.clone(), &[]);
        (header, self.server.accept().unwrap().0)
    }

    #[track_caller]
    fn expect(&mut self, flow: Flow, wanted: impl Fn(&TcpHeader) -> bool) -> TcpHeader {
        let mut segments = (0..60_000).flat_map(|_| self.turn(64));
        segments
            .find(|(own, header, _)| *own == flow && wanted(header))
            .expect("no such segment came")
            .1
    }
}

fn pattern(length: usize) -> Vec<u8> {
    (0..length).map(|index| (index % 251) as u8).collect()
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 40, failure_persistence: None, max_shrink_iters: 0, ..Default::default() })]

    /// Each turn has a number of buffers, a window, a segment's size, and whether frames are lost.
    #[test]
    fn an_echo_comes_back_whole_whatever_is_lost(
        origin in prop_oneof![any::<u32>(), u32::MAX - 100_000..],
        length in prop_oneof![0..10usize, 0..1_500_000usize],
        turns in vec((0..6usize, prop_oneof![Just(0), any::<u16>()], 1..65_000usize, prop::bool::weighted(0.2), prop::bool::weighted(0.2)), 1..20),
    ) {
        let (mut rig, sent, mut echoed) = (Rig::new(), pattern(length), Vec::new());
        let flow = rig.flow(4000);
        let (mut header, server) = rig.connect(flow, origin);
        let echo = thread::spawn(move || io::copy(&mut &server, &mut &server).unwrap());
        let (first, mut acked, mut place, mut has_ended) = (header.sequence_number, 0, 0, false);
        let good = (8, u16::MAX, 60_000, false, false);
        // The bad turns end, since a cycle of them may lose every segment that is sent again.
        let bad = turns.iter().chain([&good]).cycle().take(1000);
        let mut turns = bad.chain(std::iter::repeat_n(&good, 50_000));
        while acked <= length || !has_ended {
            let &(free, window, size, loses_own, loses_theirs) = turns.next().expect("it has stalled");
            if free == good.0 {
                place = acked.min(length);
                rig.now += Duration::from_millis(100);
            }
            let data = &sent[place..length.min(place + size)];
            (header.sequence_number, header.window_size) = (first.wrapping_add(place as u32), window);
            place += data.len();
            if !loses_own {
                rig.send(flow, TcpHeader { fin: place == length, ..header.clone() }, data);
            }
            for (_, theirs, data) in rig.turn(free).into_iter().filter(|_| !loses_theirs) {
                if theirs.rst {
                    // The answer to a FIN that was sent again after the end.
                    prop_assert!(has_ended);
                    acked = length + 1;
                    break;
                }
                acked = acked.max(theirs.acknowledgment_number.wrapping_sub(first) as usize);
                let old = header.acknowledgment_number.wrapping_sub(theirs.sequence_number) as usize;
                if let Some(new) = data.get(old..).filter(|_| !has_ended) {
                    echoed.extend_from_slice(new);
                    has_ended = theirs.fin;
                    let count = new.len() as u32 + u32::from(has_ended);
                    header.acknowledgment_number = header.acknowledgment_number.wrapping_add(count);
                }
            }
        }
        prop_assert!(echoed == sent && echo.join().unwrap() == length as u64);
    }

    #[test]
    fn no_segment_of_a_guest_breaks_another_connection(
        segments in vec((any::<[bool; 4]>(), -3..70_000i32, -3..70_000i32, any::<u16>(), 0..3000usize, 0..3usize), 0..60),
    ) {
        let mut rig = Rig::new();
        let [abused, neighbour] = [4000, 4001].map(|port| rig.flow(port));
        let [(base, mut first), (header, mut second)] = [abused, neighbour].map(|flow| rig.connect(flow, 7));
        first.write_all(&pattern(30_000)).unwrap();
        for ([syn, fin, no_ack, rst], ahead, acked, window_size, length, free) in segments {
            let sequence_number = base.sequence_number.wrapping_add_signed(ahead % 4);
            let acknowledgment_number = base.acknowledgment_number.wrapping_add_signed(acked);
            let rare = |flag: bool| flag && window_size % 8 == 0;
            let (syn, fin, ack, rst) = (rare(syn), rare(fin), !rare(no_ack), rare(rst));
            let header = TcpHeader { syn, fin, ack, rst, sequence_number, acknowledgment_number, window_size, ..base.clone() };
            rig.send(abused, header, &pattern(length));
            rig.turn(free);
        }
        rig.send(neighbour, TcpHeader { fin: true, ..header }, b"intact");
        let mut text = String::new();
        second.read_to_string(&mut text).unwrap();
        prop_assert_eq!(text, "intact");
    }
}

#[test]
fn more_connections_than_the_limit_come_and_go() {
    let mut rig = Rig::new();
    for count in 0..MOST_CONNECTIONS as u16 + 100 {
        let flow = rig.flow(2000 + count % 50);
        let (mut header, server) = rig.connect(flow, count.into());
        server.shutdown(Shutdown::Write).unwrap();
        rig.expect(flow, |header| header.fin);
        header.acknowledgment_number = header.acknowledgment_number.wrapping_add(1);
        rig.send(flow, TcpHeader { fin: true, ..header }, &[]);
        rig.expect(flow, |header| header.acknowledgment_number == u32::from(count) + 2);
        assert_eq!(io::read_to_string(server).unwrap(), "");
    }
    assert!(rig.stack.save().resets.is_empty());
}

#[test]
fn a_guests_reset_is_passed_on() {
    let mut rig = Rig::new();
    let flow = rig.flow(4000);
    let (header, server) = rig.connect(flow, 7);
    rig.send(flow, TcpHeader { rst: true, ..header }, &[]);
    rig.turn(1);
    assert_eq!(io::read_to_string(server).unwrap_err().kind(), io::ErrorKind::ConnectionReset);
}

#[test]
fn a_connection_that_the_guest_has_closed_and_forgotten_is_found_out() {
    let mut rig = Rig::new();
    let flow = rig.flow(4000);
    let (header, _silent) = rig.connect(flow, 7);
    rig.send(flow, TcpHeader { fin: true, ..header.clone() }, &[]);
    rig.expect(flow, |probe| probe.sequence_number == header.acknowledgment_number.wrapping_sub(1));
}

#[test]
fn floods_are_held_within_bounds() {
    let mut rig = Rig::new();
    let (data, mut servers) = (pattern(60_000), Vec::new());
    for port in 2000..2080 {
        let flow = rig.flow(port);
        let (mut header, server) = rig.connect(flow, 0);
        servers.push(server);
        for _ in 0..100 {
            rig.send(flow, header.clone(), &data);
            header.sequence_number += data.len() as u32;
        }
    }
    assert!(
        (connections::MOST_HELD..connections::MOST_HELD + (1 << 20))
            .contains(&rig.stack.connections.held)
    );

    // The guest takes no frame, so every answer waits.
    for count in 0..100_000u32 {
        let flow = Flow { far: (HOST, 1 + (count >> 16) as u16).into(), ..rig.flow(count as u16) };
        rig.send(flow, TcpHeader { syn: true, ..TcpHeader::default() }, &[]);
    }
    assert!(rig.stack.connections.entries.len() <= MOST_CONNECTIONS);
    assert!((MOST_BACKLOG..MOST_BACKLOG + 1000).contains(&rig.stack.outlets.waiting));
}
