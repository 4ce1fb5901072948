//! The bytes of version 1, which later releases must go on speaking, and a peer that scribbles.

use std::sync::atomic::Ordering;

use zerocopy::IntoBytes;

use super::super::handshake::*;
use super::super::ring::{HEADER, Side};
use super::super::status::{ReaderStatus, SenderStatus};
use super::super::*;
use super::TAKEN;
use crate::proto::fuzz::{Plain, RingEnd};

fn ends(is_client: bool) -> Ends {
    let mut both = ["192.0.2.1:258", "192.0.2.2:80"].map(|text| text.parse().unwrap());
    both.rotate_left(usize::from(!is_client));
    Ends { local: both[0], peer: both[1], is_client }
}

#[test]
fn a_report_has_these_bytes() {
    let status = LaneStatus {
        sending: SenderStatus {
            round: 0x0102,
            stage: Stage::Leaving,
            is_last_round: true,
            tcp_start: 0x0A0B,
        },
        reading: ReaderStatus { round: 0x0304, is_open: true, is_last_round: false },
    };
    let report = Report { status, written: 5, consumed: 6, question: false, answer: true };
    let mut bytes = [1, 3, 1, 2, 0, 0, 0, 5, 0, 0, 0, 0, 0, 0, 10, 11, 2, 1, 3, 4, 0, 0, 0, 6];
    assert_eq!((report.to_bytes(), Report::parse(bytes)), (bytes, Some(report)));
    bytes[1] = 5;
    assert_eq!(Report::parse(bytes), None);
}

#[test]
fn both_ends_know_one_name_and_only_the_peers_handshake_is_accepted() {
    let name = "rsock/1/00000000000000000000ffffc00002010102/00000000000000000000ffffc00002020050";
    assert_eq!([ends(true).rendezvous_name(), ends(false).rendezvous_name()], [name; 2]);
    let handshake = ShmHandshake::new(&ends(true), 7, 0x0809, 0);
    assert_eq!(handshake.as_bytes()[..4], *b"rkM\x01");
    assert_eq!(handshake.as_bytes()[20..32], [1, 2, 8, 9, 0, 0, 0, 0, 0, 0, 0, 7]);
    assert!(handshake.is_from_peer(&ends(false)) && !handshake.is_from_peer(&ends(true)));
    let mut bytes = RdmaHandshake::new(80, [9; 10]).as_bytes().to_vec();
    assert_eq!(bytes, b"rkL\x01\x00\x50\t\t\t\t\t\t\t\t\t\t");
    bytes[3] = 2;
    assert!(RdmaHandshake::parse(&bytes).is_none());
}

#[test]
fn a_proof_holds_for_one_key_role_and_rendezvous() {
    let (a, b) = (Party { nonce: [1; 10], queue_pair: 17 }, Party { nonce: [2; 10], queue_pair: 18 });
    let client = Transcript { ends: ends(true), mine: a, theirs: b };
    let server = Transcript { ends: ends(false), mine: b, theirs: a };
    let (key, proof) = (Some(&[7; 32][..]), client.proof(Some(&[7; 32])));
    // From Python's hmac over the fields that docs/lanes.md lists.
    assert_eq!(proof[..4], [15, 108, 111, 15]);
    assert!(server.is_proved(key, &proof) && client.is_proved(key, &server.proof(key)));
    assert!(!client.is_proved(key, &proof));
    assert!(!server.is_proved(Some(&[8; 32]), &proof) && !server.is_proved(None, &client.proof(None)));
    assert!(!Transcript { theirs: Party { queue_pair: 19, ..a }, ..server }.is_proved(key, &proof));
    assert!(!Transcript { mine: Party { nonce: [3; 10], ..b }, ..server }.is_proved(key, &proof));
}

#[test]
fn scribbling_never_takes_an_end_outside_its_rings() {
    const SIZE: usize = 64;
    let mut noticed = 0;
    for seed in 0..2000 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let extension = [0, 4 * SIZE][seed as usize % 2];
        let memory = Plain::new(HEADER + 2 * (SIZE + extension));
        let mut end =
            RingEnd::new(&memory, if rng.bool() { Side::Host } else { Side::Guest }, SIZE, extension);
        end.both().publish(TAKEN);
        for _ in 0..20 {
            let value = if rng.bool() { rng.u64(..) } else { rng.u64(..100) };
            let word = rng.choice([0, 8, 16, 32, 128, 256]).unwrap() + 512 * rng.usize(..2);
            memory.store(word, value, Ordering::SeqCst);
            end.both().view();
            assert!(end.send(&[1; 2 * SIZE][..rng.usize(..2 * SIZE)]).0 <= SIZE);
            assert!(end.receive(rng.usize(..8 * SIZE)).0.len() <= SIZE + extension);
            _ = end.reader.consume(&memory, 0);
            assert!(end.recall().len() <= SIZE);
        }
        noticed += usize::from(end.both().view().health == Health::Broken);
    }
    assert!(noticed > 1900, "{noticed}");
}

#[test]
fn a_lane_that_grows_and_shrinks_keeps_every_byte() {
    const SIZE: usize = 64;
    const EXTENSION: usize = 4 * SIZE;
    let mut most_unread = 0;
    for seed in 0..300 {
        let (mut rng, memory) = (fastrand::Rng::with_seed(seed), Plain::new(HEADER + 2 * (SIZE + EXTENSION)));
        let [mut sender, mut reader] = [Side::Host, Side::Guest].map(|side| {
            let mut end = RingEnd::new(&memory, side, SIZE, EXTENSION);
            end.both().publish(TAKEN);
            end
        });
        let mut unread = std::collections::VecDeque::<u8>::new();
        for _ in 0..300 {
            let len = rng.usize(1..=seed as usize % 150 + 1);
            match rng.u8(..10) {
                0 => sender.writer.grow(&memory, rng.usize(..2 * EXTENSION)),
                1..=5 => {
                    let bytes: Vec<u8> = std::iter::repeat_with(|| rng.u8(..)).take(len).collect();
                    unread.extend(&bytes[..sender.send(&bytes).0]);
                }
                _ => {
                    let limit = if rng.u8(..4) == 0 { usize::MAX } else { len };
                    assert!(unread.drain(..limit.min(unread.len())).eq(reader.receive(limit).0));
                }
            }
            // In half of the runs the writer sees the reader's cursor only when it asks for that itself.
            if seed % 2 == 0 {
                sender.writer.look_for_room(&memory);
                assert_eq!(unread, sender.recall());
            }
            most_unread = most_unread.max(unread.len());
        }
    }
    assert_eq!(most_unread, EXTENSION);
}
