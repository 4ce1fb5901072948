//! The bytes that the two ends exchange.

use zerocopy::IntoBytes;

use super::super::handshake::*;
use super::super::mux::frame::{Candidate, Decoder, Frame, Message, Update};
use super::super::remote_handshake::*;
use super::super::status::{ReaderStatus, Report, SenderStatus};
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
            obstacle: Some(Obstacle::NO_KEY),
        },
        reading: ReaderStatus { round: 0x0304, is_open: true, is_last_round: false },
    };
    let report = Report { status, written: 5, consumed: 6 };
    let mut bytes = [7, 3, 1, 2, 0, 0, 0, 5, 0, 0, 0, 0, 0, 0, 10, 11, 0, 1, 3, 4, 0, 0, 0, 6];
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
}

#[test]
fn a_proof_holds_for_one_key_role_and_handshake() {
    let with = |key| Credentials { key, trusts_peer: false };
    let (keyed, greeting) = (with(Some(&[7; 32][..])), Greeting::new([1; 16], [2; 16]));
    let request = Request::new(&greeting, (Purpose::Control, ends(false).pair(), [3; 16]), None, keyed);
    assert_eq!(greeting.as_bytes()[..8], *b"rsock/2\n");
    // From Python's hmac over the fields that docs/lanes.md lists.
    assert_eq!(request.as_bytes()[56..60], [160, 210, 226, 226]);
    assert_eq!(request.check(&greeting, keyed), Ok(Purpose::Control));
    assert_eq!(request.check(&greeting, with(Some(&[8; 32]))), Err(Obstacle::FAILED_PROOF));
    assert_eq!(request.check(&greeting, with(None)), Err(Obstacle::NO_KEY));
    assert_eq!(request.check(&greeting, Credentials { key: None, trusts_peer: true }), Ok(Purpose::Control));
    assert_eq!(request.check(&Greeting::new([1; 16], [4; 16]), keyed), Err(Obstacle::FAILED_PROOF));
    assert_eq!(Reply::granting(&greeting, &request, keyed).check(&greeting, &request, keyed), Ok(()));
    let reflected = <Reply as zerocopy::FromBytes>::read_from_bytes(&request.as_bytes()[55..]).unwrap();
    assert_eq!(reflected.check(&greeting, &request, keyed), Err(Obstacle::FAILED_PROOF));
}

#[test]
fn frames_have_these_bytes_and_are_decoded_however_they_are_split() {
    let Ends { local: client, peer: server, .. } = ends(true);
    let candidates = vec![Candidate { server: server.ip(), client, traffic_class: Some(0), mtu: Some(1024) }];
    let frames = [
        Frame::Data { id: 0x0102, cursor: 3, consumed: 4, len: 0 },
        Frame::Offer { id: 5, ports: [80, 258] },
        Frame::Update {
            id: 5,
            update: Update { sequence: 6, answer: 7, has_left: true, ..Update::default() },
        },
        Frame::Probe { is_large: true },
        Frame::Message(Message::Invite {
            attempt: 1,
            addresses: vec![server.ip(), "2001:db8::1".parse().unwrap()],
        }),
        Frame::Message(Message::Listening { attempt: 1, tokens: [[1; 12], [2; 12]], candidates }),
        Frame::Message(Message::RailDown { attempt: 1, obstacle: Obstacle::PATH_MTU }),
    ];
    let mut bytes = Vec::new();
    frames.iter().for_each(|frame| frame.encode(&mut bytes));
    assert_eq!(bytes[..16], [1, 0, 0, 8, 0, 0, 1, 2, 0, 0, 0, 3, 0, 0, 0, 4]);
    assert_eq!(
        bytes[16..44],
        [3, 0, 0, 4, 0, 0, 0, 5, 0, 80, 1, 2, 2, 0, 0, 32, 0, 0, 0, 5, 0, 0, 0, 6, 0, 7, 1, 0]
    );
    for size in [1, 7, 5000] {
        let (mut decoder, mut decoded) = (Decoder::default(), Vec::new());
        for mut chunk in bytes.chunks(size) {
            decoder.fill(size, |into| std::io::Read::read(&mut chunk, into).unwrap());
            decoded.extend(std::iter::from_fn(|| decoder.next_frame().unwrap()));
        }
        assert_eq!(decoded, frames);
    }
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
