//! SDP as a pair on a simulated fabric.

use std::time::Instant;

use fastrand::Rng;
use zerocopy::IntoBytes;

use super::transfer::MAX_ADVERT;
use super::wire::{Caller, Header, HelloError, id};
use super::*;
use crate::proto::queue::fabric::{self, SharedHost};
use crate::proto::queue::*;

type End = fabric::End<Stream<SharedHost>>;
type Pair = fabric::Pair<Stream<SharedHost>>;

const CONFIG: Config =
    Config { send_depth: 64, send_buffer: 256 << 10, receive_buffer: 1 << 20, is_iwarp: false, caller: None };
const CALLER: Caller = Caller { is_v6: false, port: 0x0102, addresses: None };

fn pair_with(a: Config, b: Config) -> Pair {
    let end = |config: Config| {
        End::new([config.send_depth.into(), MAX_RECEIVES as usize], |host| Stream::new(host, config))
    };
    let (mut a, mut b) = (end(Config { caller: Some(CALLER), ..a }), end(b));
    b.stream.handle_hello(Hello::parse(&a.stream.hello().to_bytes(), true).unwrap());
    a.stream.handle_hello(Hello::parse(&b.stream.hello().to_bytes(), false).unwrap());
    Pair::join(a, b)
}

fn random_pair(rng: &mut Rng) -> Pair {
    let mut config = || Config {
        send_depth: rng.choice([2, 16, 96]).unwrap(),
        send_buffer: 1 << rng.u32(13..20),
        receive_buffer: 1 << rng.u32(0..21),
        ..CONFIG
    };
    pair_with(config(), config())
}

#[test]
fn every_byte_arrives_under_any_schedule() {
    schedules::every_byte_arrives_under_any_schedule(random_pair);
}

#[test]
fn a_cut_link_never_looks_like_the_end_of_the_stream() {
    schedules::a_cut_link_never_looks_like_the_end_of_the_stream(random_pair);
}

#[test]
fn hellos_have_their_layout() {
    let addresses = Some(["192.0.2.1", "192.0.2.2"].map(|ip| ip.parse().unwrap()));
    let hello = Hello { credits: 64, receive_size: 0x8010, caller: Some(Caller { addresses, ..CALLER }) };
    let front = [
        &[0, 0, 0, 64, 0, 0, 0, 92][..],
        &[0; 8],
        &[0x22, 0x40, 0, 1, 0, 0, 0x80, 0x10, 0, 0, 0x80, 0x10, 1, 2, 0, 0],
    ]
    .concat();
    let full = [&front[..], &[0; 12], &[192, 0, 2, 1], &[0; 12], &[192, 0, 2, 2], &[0; 28]].concat();
    assert_eq!((hello.to_bytes(), Hello::parse(&full, true)), (full.clone(), Ok(hello)));
    let short = Hello { caller: Some(CALLER), ..hello };
    assert_eq!((short.to_bytes(), Hello::parse(&full[..56], true)), (front, Ok(short)));
    let addresses = Some(["fe80::1", "2001:db8::2"].map(|ip| ip.parse().unwrap()));
    let v6 = Hello { caller: Some(Caller { is_v6: true, addresses, ..CALLER }), ..hello };
    assert_eq!((v6.to_bytes()[17], Hello::parse(&v6.to_bytes(), true)), (0x60, Ok(v6)));
    let ack =
        [&[1, 0, 0, 64, 0, 0, 0, 196][..], &[0; 8], &[0x22, 0, 0, 1, 0, 0, 0x80, 0x10], &[0; 172]].concat();
    assert_eq!(Hello { caller: None, ..hello }.to_bytes(), ack);

    let with = |bytes: &[u8], at: usize, value| {
        Hello::parse(&[&bytes[..at], &[value], &bytes[at + 1..]].concat(), bytes[0] == 0).map(drop)
    };
    assert_eq!([with(&full, 16, 0x2F), with(&ack, 16, 0x20)], [Ok(()); 2]);
    assert_eq!([with(&full, 16, 0x12), with(&ack, 16, 0x32)], [Err(HelloError::Version); 2]);
    assert_eq!(
        [with(&full, 17, 0x50), with(&full, 19, 0), with(&full, 26, 0), with(&ack, 3, 1)],
        [Err(HelloError::BadField); 4]
    );
    assert_eq!([Hello::parse(&ack, true), Hello::parse(&full[..31], true)], [Err(HelloError::NotAHello); 2]);
}

fn fill(pair: &mut Pair) {
    while pair.a.write_all_that_fits(&[1; 50_000]) + pair.b.write_all_that_fits(&[2; 50_000]) > 0 {
        pair.settle();
    }
}

/// `settle` panics if the messages never stop.
#[test]
fn two_full_ends_come_to_rest_and_can_still_close() {
    for receive_buffer in [0, 200_000, 1 << 20] {
        let mut pair = pair_with(Config { receive_buffer, ..CONFIG }, Config { receive_buffer, ..CONFIG });
        fill(&mut pair);
        assert!(pair.a.stream.unread() <= receive_buffer.max(32 << 10));
        pair.a.stream.shutdown(false);
        pair.settle();
        pair.b.stream.shutdown(false);
        pair.settle();
        assert_eq!([pair.a.stream.peer(), pair.b.stream.peer()], [Peer::Shut; 2]);
    }
}

#[test]
fn bulk_gets_larger_buffers_and_small_writes_do_not() {
    let mut pair = pair_with(CONFIG, CONFIG);
    for _ in 0..5000 {
        assert_eq!(pair.a.write_all_that_fits(&[7; 100]), 100);
        pair.settle();
    }
    assert_eq!(
        (pair.b.read(usize::MAX).len(), pair.a.host.borrow().pinned(), pair.b.host.borrow().pinned()),
        (500_000, 44 << 10, 44 << 10)
    );
    fill(&mut pair);
    assert!(pair.a.log.iter().any(|post| post.source.len == 32768 + 16));
}

#[test]
fn a_close_resets_only_a_peer_whose_data_went_unread() {
    for (is_read, is_late, expected) in [
        (true, false, Peer::Closed),
        (false, false, Peer::Reset { complete: true }),
        (true, true, Peer::Reset { complete: true }),
    ] {
        let mut pair = pair_with(CONFIG, CONFIG);
        pair.a.stream.shutdown(false);
        pair.b.stream.write(b"reply");
        pair.settle();
        pair.a.read(if is_read { 5 } else { 4 });
        pair.a.stream.close(Instant::now(), false);
        pair.settle();
        assert!(pair.a.stream.is_finished());
        pair.b.stream.write(if is_late { b"late" } else { b"" });
        pair.b.stream.handle_loss();
        assert_eq!(pair.b.stream.peer(), expected);
    }
}

fn advertise(pair: &mut Pair, len: usize) -> Vec<u8> {
    let data: Vec<u8> = (0..len).map(|at| (at % 251) as u8 + 1).collect();
    assert_eq!((pair.a.stream.advertise(&data), pair.a.stream.write(b"x")), (len.min(MAX_ADVERT), 0));
    data
}

#[test]
fn an_advert_is_read_if_there_is_room_and_otherwise_declined() {
    for (may_read, len, taken) in
        [(true, 300_000, 300_000), (true, 1, 1), (true, 2 << 20, MAX_ADVERT), (false, 300_000, 1)]
    {
        let mut pair = pair_with(CONFIG, Config { is_iwarp: !may_read, ..CONFIG });
        let data = advertise(&mut pair, len);
        pair.settle();
        // A writer that a signal handler has jumped out of never asks for the result, and must not block the others.
        assert_eq!(pair.a.stream.write(b"next"), 4);
        assert_eq!(pair.a.stream.poll_advert(), Some(taken));
        pair.settle();
        assert!(pair.b.read(usize::MAX) == [&data[..taken], b"next"].concat());
    }
}

/// The fabric panics if a read names a block that has been freed.
#[test]
fn a_committed_advert_arrives_whole_however_late_the_peer_reads_or_declines() {
    for may_read in [false, true] {
        let mut pair = pair_with(CONFIG, Config { is_iwarp: !may_read, ..CONFIG });
        let data = advertise(&mut pair, 300_000);
        let Pair { a, b, .. } = &mut pair;
        assert!(a.transmit(true) && a.deliver(b) && b.reap(1) && b.transmit(true));
        assert_eq!((a.stream.poll_advert(), a.stream.commit_advert()), (None, data.len()));
        a.stream.shutdown(false);
        pair.settle();
        assert!(pair.b.read(usize::MAX) == data && pair.b.stream.peer() == Peer::Shut);
    }
}

#[test]
fn urgent_data_has_its_mark() {
    let mut pair = pair_with(CONFIG, CONFIG);
    assert!(
        pair.a.stream.write(b"ab") == 2 && pair.a.stream.write_urgent(b'!') && pair.a.stream.write(b"c") == 1
    );
    pair.settle();
    assert_eq!(
        (pair.b.stream.mark(), pair.b.stream.hidden()),
        (Some(Mark { ahead: 2, byte: Some(b'!') }), 0)
    );
    assert_eq!((pair.b.read(2), pair.b.stream.hidden()), (b"ab".to_vec(), 1));
    assert_eq!((pair.b.read(9), pair.b.stream.mark()), (b"!c".to_vec(), None));
}

#[test]
fn a_peer_that_breaks_the_rules_is_cut_off() {
    let message = |id, sequence: u32, acknowledged: u32, body: &[u8]| {
        let (len, sequence, acknowledged) =
            ((16 + body.len() as u32).into(), sequence.into(), acknowledged.into());
        [Header { id, flags: 0, buffers: 9.into(), len, sequence, acknowledged }.as_bytes(), body].concat()
    };
    let advert = |len: u32, addr: u64, inline: &[u8]| {
        [&len.to_be_bytes()[..], &[0; 4], &addr.to_be_bytes(), inline].concat()
    };
    let flood: Vec<_> = (1..=15).map(|sequence| message(id::DATA, sequence, 0, b"x")).collect();
    for (messages, expected) in [
        (vec![message(0x77, 1, 0, b"unknown"), message(id::SEND_SM, 2, 0, b"")], None),
        (vec![vec![0xFF; 15]], Some(Violation::BadMessage)),
        (vec![message(id::DATA, 1, 0, b"abc")[..18].to_vec()], Some(Violation::BadMessage)),
        (vec![message(id::CH_RCV_BUF, 1, 0, b"")], Some(Violation::BadMessage)),
        (vec![message(id::DISCONN, 1, 0, b""), message(id::DATA, 2, 0, b"x")], Some(Violation::BadMessage)),
        (vec![message(id::DATA, 2, 0, b"x")], Some(Violation::BadSequence)),
        (vec![message(id::DATA, 1, 1, b"x")], Some(Violation::BadSequence)),
        (vec![message(id::SRC_AVAIL, 1, 0, &advert(9, 0, b""))], Some(Violation::BadAdvertisement)),
        (vec![message(id::SRC_AVAIL, 1, 0, &advert(1, 0, b"ab"))], Some(Violation::BadAdvertisement)),
        (vec![message(id::SRC_AVAIL, 1, 0, &advert(9, u64::MAX, b"a"))], Some(Violation::BadAdvertisement)),
        (flood, Some(Violation::CreditOverrun)),
    ] {
        let mut end = pair_with(CONFIG, CONFIG).b;
        messages.iter().for_each(|message| end.take_send(message));
        end.reap(usize::MAX);
        assert_eq!(
            (end.stream.violation(), end.stream.is_finished()),
            (expected, expected.is_some()),
            "{messages:?}"
        );
    }
}
