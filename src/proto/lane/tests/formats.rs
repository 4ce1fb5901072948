//! The bytes that the two ends exchange.

use zerocopy::IntoBytes;

use super::super::handshake::*;
use super::super::status::{ReaderStatus, SenderStatus};
use super::super::*;
use super::TAKEN;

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
    let name = "rsock/2/00000000000000000000ffffc00002020050/00000000000000000000ffffc00002010102";
    assert_eq!([ends(true).rendezvous_name(), ends(false).rendezvous_name()], [name; 2]);
    let handshake = ShmHandshake::new(&ends(true), 7, true, false);
    assert_eq!(handshake.as_bytes()[..4], *b"rkM\x02");
    assert_eq!(handshake.as_bytes()[20..], [1, 2, 1, 0, 0, 0, 0, 0, 0, 0, 0, 7]);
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
fn only_joining_granting_and_taking_can_wait_for_the_peers_next_call() {
    let joined = LaneStatus {
        sending: SenderStatus { stage: Stage::Idle, ..SenderStatus::default() },
        ..LaneStatus::default()
    };
    let granted = LaneStatus { reading: TAKEN.reading, ..joined };
    assert!(
        joined.only_opens(LaneStatus::default()) && granted.only_opens(joined) && TAKEN.only_opens(granted)
    );
    let sending = |stage, is_last_round| LaneStatus {
        sending: SenderStatus { stage, is_last_round, ..TAKEN.sending },
        ..TAKEN
    };
    let frozen = LaneStatus { reading: ReaderStatus { is_open: false, ..TAKEN.reading }, ..TAKEN };
    for status in
        [sending(Stage::Leaving, false), sending(Stage::Idle, false), sending(Stage::Taken, true), frozen]
    {
        assert!(!status.only_opens(TAKEN), "{status:?}");
    }
}
