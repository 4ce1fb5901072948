//! The fuzz targets of link groups between hosts. Each takes arbitrary bytes, and panics if it finds a fault.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io::Read;
use std::rc::Rc;
use std::time::{Duration, Instant};

use zerocopy::{FromBytes, IntoBytes};

use super::fuzz::Input;
use super::lane::mux::frame::{Decoder, Frame};
use super::lane::mux::will::{ENTRY_LEN, Will};
use super::lane::mux::{Mux, Phase, Rail};
use super::lane::remote_handshake::{Credentials, Greeting, Purpose, Reply, Request};
use super::lane::{Action, Control, SendWindow, Sink};

/// Whatever a stranger says in a handshake, or changes in an honest one, proves nothing. The frames that follow parse to
/// values that encode as they were understood.
pub fn handshake(bytes: &[u8]) {
    let (mut input, credentials) = (Input(bytes), Credentials { key: Some(&[7; 32]), trusts_peer: false });
    let greeting = Greeting::read_from_bytes(&input.take::<40>()).expect("a greeting has 40 bytes");
    let honest = Request::new(
        &greeting,
        (Purpose::Control, [input.take(), input.take()], input.take()),
        None,
        credentials,
    );
    let (mut request, mut reply) = (honest, Reply::granting(&greeting, &honest, credentials));
    let proof = reply.as_bytes()[1..].to_vec();
    for _ in 0..input.below(90) {
        request.as_mut_bytes()[input.below(size_of::<Request>())] = input.take::<1>()[0];
        reply.as_mut_bytes()[input.below(size_of::<Reply>())] = input.take::<1>()[0];
    }
    assert_eq!(request.check(&greeting, credentials).is_ok(), request.as_bytes() == honest.as_bytes());
    assert_eq!(reply.check(&greeting, &honest, credentials).is_ok(), reply.as_bytes()[1..] == proof);
    let _ = (greeting.is_from_rsock(), greeting.has_our_version(), request.obstacle(), reply.obstacle());

    let decode = |mut bytes: &[u8]| {
        let mut decoder = Decoder::default();
        decoder.fill(usize::MAX, |into| bytes.read(into).unwrap_or(0));
        decoder.next_frame()
    };
    if let Ok(Some(frame)) = decode(bytes) {
        let mut again = Vec::new();
        frame.encode(&mut again);
        assert_eq!(decode(&again), Ok(Some(frame)));
    }
}

/// A rail that takes and confirms everything at once.
#[derive(Default)]
struct Pipe {
    incoming: RefCell<VecDeque<u8>>,
    written: Cell<u64>,
}

impl Rail for Rc<Pipe> {
    fn room(&self) -> usize {
        1 << 20
    }
    fn is_writable(&self) -> bool {
        true
    }
    fn write(&self, data: &[&[u8]]) -> usize {
        data.iter().map(|part| self.write_now(part, false)).sum()
    }
    fn write_now(&self, data: &[u8], _: bool) -> usize {
        self.written.set(self.written.get() + data.len() as u64);
        data.len()
    }
    fn confirmed(&self) -> u64 {
        self.written.get()
    }
    fn read(&self, into: &mut [u8]) -> usize {
        self.incoming.borrow_mut().read(into).unwrap_or(0)
    }
}

impl Will for Vec<u8> {
    fn store(&mut self, at: usize, bytes: [u8; 8]) {
        self.resize(self.len().max(at + 8).next_multiple_of(ENTRY_LEN), 0);
        self[at..at + 8].copy_from_slice(&bytes);
    }
}

/// A frame whose header is right, and whose fields are mostly small numbers.
fn plausible_frame(input: &mut Input<'_>) -> Vec<u8> {
    let (kind, id) = (1 + input.below(12), input.below(4) as u8);
    let len = [8 + input.below(300), 32, 4, 0, 0, 8, 8, 0, 0, 18, 64, 1][kind - 1];
    let mut bytes = vec![kind as u8, 0, (len >> 8) as u8, len as u8, 0, 0, 0, id];
    bytes.resize(8 + len, 0);
    for _ in 0..input.below(8).min(len) {
        bytes[8 + input.below(len.min(32))] = input.take::<1>()[0];
    }
    bytes
}

/// One end of a group, whose peer sends any frames on the rail and the control connection, and leaves any will.
pub fn mux(bytes: &[u8]) {
    let (mut input, now) = (Input(bytes), Instant::now());
    let is_client = input.below(2) == 0;
    let (mut mux, mut pipe) = (Mux::new(is_client, Vec::new()), Rc::<Pipe>::default());
    let mut lanes: Vec<(usize, Control)> = Vec::new();
    while !input.0.is_empty() {
        if mux.rail().is_none() {
            pipe = Rc::default();
            let mut probe = Vec::new();
            Frame::Probe { is_large: true }.encode(&mut probe);
            pipe.incoming.borrow_mut().extend(probe);
            mux.attach(pipe.clone());
        }
        let chosen = lanes.len().checked_sub(1 + input.below(2));
        match (input.below(16), chosen.map(|at| &mut lanes[at])) {
            (0..=3, _) => pipe.incoming.borrow_mut().extend(plausible_frame(&mut input)),
            (4, _) => pipe.incoming.borrow_mut().extend(input.take::<8>()),
            (5 | 6, _) => {
                let frame = plausible_frame(&mut input);
                let mut rest = &frame[..];
                if mux.read_control(|into| rest.read(into).unwrap_or(0)).is_err() {
                    return;
                }
            }
            (7 | 8, _) => {
                let index = if is_client { mux.offer([0; 2], ()) } else { mux.claim([0; 2], ()) };
                lanes.extend(index.map(|index| (index, Control::new(Duration::ZERO))));
            }
            (9, Some((index, control))) if control.sender.sink() == Sink::Lane => {
                mux.write(*index, &[&[0; 400][..input.below(400)]], 0, usize::MAX);
            }
            (10, Some((index, _))) => {
                let got = mux.peek(*index, &mut [&mut [0; 400][..input.below(400)]], 0, true);
                mux.consume(*index, got);
            }
            (11, Some((_, control))) => control.fall_back(input.below(2) == 0, now),
            (12, Some((index, _))) => mux.report_fin(*index),
            (13, _) => _ = mux.detach(),
            (14, _) if input.below(8) == 0 => {
                mux.handle_will(&[[0, 0, 0, 0, 0, 0, 0, 1].as_slice(), &input.take::<24>()].concat());
                mux.enter(Phase::Gone);
            }
            _ => mux.flush_all(),
        }
        if mux.read_rail().is_err() {
            mux.detach();
        }
        lanes.retain_mut(|(index, control)| {
            control.wake();
            control.reader.handle_read();
            let window =
                SendWindow { acknowledged: mux.acknowledged(*index), has_room: mux.is_writable(*index) };
            match control.poll(&mux.view(*index), window, now) {
                Some(Action::Recall) => _ = mux.recall(*index),
                Some(Action::Resend { .. } | Action::CheckKilledPeer) => control.sender.handle_resent(),
                Some(Action::Skip) => mux.skip(*index),
                Some(Action::OfferGrant) => control.reader.grant(),
                Some(Action::Reset | Action::Refill { .. } | Action::End) => {
                    mux.leave(*index);
                    return false;
                }
                None if control.can_take() => control.sender.take(0, usize::MAX, window.acknowledged),
                _ => {}
            }
            mux.publish(*index, control.status());
            assert!(mux.unread(*index) <= 4 << 20);
            true
        });
        mux.flush();
        mux.news.clear();
        mux.events.clear();
        assert_eq!(mux.lane_count(), lanes.len());
    }
}
