//! One promise of the engine per test.

use std::time::Duration;

use super::super::wire::Message;
use super::*;

fn as_stock(hello: Hello) -> Hello {
    Hello { extension: 0, ..hello }
}

fn messages(end: &End) -> Vec<Message> {
    let word = |post: &Post| match post.operation {
        Operation::WriteWithImmediate(word) => Message::parse(word),
        _ => None,
    };
    end.log.iter().filter_map(word).collect()
}

#[test]
fn a_round_trip_costs_one_request_each_way_and_few_completions() {
    let mut pair = Pair::new();
    for _ in 0..10_000 {
        assert_eq!(pair.a.write_all_that_fits(&[1; 64]), 64);
        pair.settle();
        let request = pair.b.read(64);
        assert_eq!(pair.b.write_all_that_fits(&request), 64);
        pair.settle();
        assert_eq!(pair.a.read(64), [1; 64]);
    }
    assert!(pair.a.log.len() < 10_100, "{}", pair.a.log.len());
    assert!(pair.a.log.iter().filter(|post| post.signalled).count() < 640);
    assert!(pair.a.host.borrow().pinned() <= 28 << 10);
}

#[test]
fn held_writes_become_one_message() {
    let mut pair = Pair::new();
    for byte in 0..100 {
        pair.a.stream.write(&[byte]);
        assert!(!pair.a.transmit(false));
    }
    pair.settle();
    assert_eq!(messages(&pair.a), [Message::Data(100)]);
    assert_eq!(pair.b.read(200), (0..100).collect::<Vec<u8>>());
}

#[test]
fn buffers_grow_to_the_limit_and_shrink_again() {
    let mut pair = Pair::new();
    let mut sent = 0;
    while let taken @ 1.. = pair.a.write_all_that_fits(&[7; 1 << 20]) {
        sent += taken;
        pair.settle();
    }
    assert!((1 << 20..=2 << 20).contains(&sent), "{sent}");
    assert!(!pair.a.stream.is_writable());
    assert_eq!(pair.b.read(usize::MAX).len(), sent);
    for _ in 0..500_000 {
        pair.settle();
        assert_eq!(pair.a.stream.write(&[7; 4]), 4);
        pair.b.read(4);
    }
    assert!(pair.b.host.borrow().pinned() <= 33 << 10, "{}", pair.b.host.borrow().pinned());
}

#[test]
fn the_accepting_side_is_silent_until_the_peer_is_ready() {
    let (a, mut b) = (new_end(CONFIG), new_end(CONFIG));
    b.stream.handle_hello(a.stream.hello());
    assert_eq!(b.stream.write(b"hi"), 2);
    assert!(!b.transmit(true));
    b.stream.handle_established();
    assert!(b.transmit(true));
}

#[test]
fn data_may_overtake_the_hello() {
    let (mut a, b) = (new_end(CONFIG), new_end(CONFIG));
    a.inject(5, 5);
    assert_eq!(a.stream.unread(), 0);
    a.stream.handle_hello(b.stream.hello());
    assert_eq!(a.stream.unread(), 5);
}

#[test]
fn half_close_follows_the_data_and_leaves_the_other_way_open() {
    let mut pair = Pair::new();
    pair.a.stream.write(b"last");
    pair.a.stream.shutdown(false);
    assert_eq!(pair.a.stream.write(b"late"), 0);
    pair.settle();
    assert_eq!(messages(&pair.a), [Message::Data(4), Message::Shutdown]);
    assert_eq!((pair.b.stream.peer(), pair.b.read(9)), (Peer::Shut, b"last".to_vec()));
    for _ in 0..2000 {
        assert_eq!(pair.b.write_all_that_fits(&[3; 1000]), 1000);
        pair.settle();
        assert_eq!(pair.a.read(1000), [3; 1000]);
    }
}

#[test]
fn close_needs_only_the_peers_device() {
    let Pair { mut a, mut b, now } = Pair::new();
    let sent = a.write_all_that_fits(&[1; 1 << 20]);
    a.stream.close(now, false);
    assert!(!a.stream.is_finished());
    while a.transmit(true) | a.deliver(&mut b) | a.reap(1) {}
    assert!(a.stream.is_finished());
    b.reap(usize::MAX);
    b.stream.handle_loss();
    assert_eq!((b.stream.peer(), b.stream.unread()), (Peer::Closed, sent));
}

#[test]
fn closing_with_unread_data_resets_an_rsock_peer_only() {
    for (edit, seen) in
        [(as_stock as fn(Hello) -> Hello, Peer::Closed), (|hello| hello, Peer::Reset { complete: false })]
    {
        let mut pair = Pair::with(CONFIG, CONFIG, edit);
        pair.b.stream.write(b"unread");
        pair.settle();
        pair.a.stream.close(pair.now, false);
        pair.settle();
        assert_eq!(pair.b.stream.peer(), seen);
        assert_eq!(messages(&pair.a).last(), Some(&Message::Disconnect));
    }
}

#[test]
fn a_close_that_is_never_acknowledged_times_out() {
    let mut pair = Pair::new();
    pair.a.stream.close(pair.now, false);
    pair.a.transmit(true);
    pair.advance(LINGER - Duration::from_millis(1));
    assert!(!pair.a.stream.is_finished());
    pair.advance(Duration::from_millis(1));
    assert!(pair.a.stream.is_finished());
}

#[test]
fn keepalive_is_a_signalled_empty_write() {
    let mut pair = Pair::new();
    pair.a.stream.timers().set_keepalive(pair.now, Some(Duration::from_secs(10)));
    for _ in 0..35 {
        pair.advance(Duration::from_secs(1));
        pair.settle();
    }
    assert_eq!(pair.a.log.len(), 3);
    assert!(pair.a.log.iter().all(|p| p.operation == Operation::Write && p.signalled && p.source.len == 0));
    pair.a.stream.timers().set_keepalive(pair.now, None);
    assert_eq!(pair.a.stream.poll_timeout(), None);
}

#[test]
fn some_of_stocks_credits_stay_unused() {
    let mut pair = Pair::with(CONFIG, CONFIG, |hello| Hello { credits: 16, ..as_stock(hello) });
    while pair.a.stream.write(b"x") == 1 {
        pair.a.transmit(true);
    }
    assert_eq!(pair.a.log.len(), 12);
}

#[test]
fn stocks_two_slots_are_written_in_turn_from_the_second() {
    let mut pair =
        Pair::with(CONFIG, CONFIG, |hello| Hello { table: Region { len: 2, ..hello.table }, ..hello });
    let table = pair.b.stream.hello().table.addr;
    let mut size = pair.a.stream.hello().first.len;
    for _ in 0..3 {
        pair.a.inject(size, size);
        pair.a.read(usize::MAX);
        pair.a.transmit(true);
        size = 32 << 10;
    }
    assert_eq!(pair.a.log.iter().map(|post| post.target.addr - table).collect::<Vec<_>>(), [16, 0, 16, 0]);
}

#[test]
fn an_empty_first_buffer_is_followed_by_slot_zero() {
    let mut pair = Pair::with(CONFIG, CONFIG, |hello| Hello { first: Region::default(), ..hello });
    assert_eq!(pair.a.stream.write(b"x"), 0);
    let entry = pair.b.stream.hello().first.to_entry(Endian::Little);
    pair.a.host.borrow_mut().bytes(pair.a.stream.hello().table.slice(0, 16), true).copy_from_slice(&entry);
    pair.a.inject(Message::Credit(384).to_word(), 16);
    assert_eq!(pair.a.stream.write(b"x"), 1);
}

#[test]
fn iomap_messages_get_their_credit_back() {
    let mut pair = Pair::new();
    (0..192).for_each(|_| pair.a.inject(Message::Iomap.to_word(), 24));
    pair.a.transmit(true);
    assert_eq!(messages(&pair.a), [Message::Credit(192 + 384)]);
}

#[test]
fn a_peer_that_breaks_the_rules_is_reset() {
    let flood_table = |end: &mut End| {
        for slot in 1..=8 {
            let entry = Region { addr: 1, key: 1, len: 1 }.to_entry(Endian::Little);
            let place = end.stream.hello().table.slice(slot % 8 * 16, 16);
            end.host.borrow_mut().bytes(place, true).copy_from_slice(&entry);
            end.inject(Message::Credit(384).to_word(), 16);
        }
    };
    type Misdeed = fn(&mut End);
    let cases: [(Misdeed, Violation); 6] = [
        (|end| end.inject(8193, 0), Violation::BufferOverrun),
        (|end| [8192, 1].into_iter().for_each(|len| end.inject(len, len)), Violation::BufferOverrun),
        (|end| (0..385).for_each(|_| end.inject(1, 1)), Violation::CreditOverrun),
        (|end| end.inject(0x2000_0001, 1), Violation::BadMessage),
        (|end| end.stream.handle_arrival(Arrival::Send { len: 0 }), Violation::BadMessage),
        (flood_table, Violation::BadAdvertisement),
    ];
    for (attack, violation) in cases {
        let mut end = Pair::new().a;
        attack(&mut end);
        let unread = end.stream.unread();
        end.inject(1, 1);
        assert_eq!((end.stream.violation(), end.stream.unread()), (Some(violation), unread));
        assert_eq!(end.stream.peer(), Peer::Reset { complete: false });
        assert!(end.stream.is_finished() && !end.transmit(true));
    }
}

#[test]
fn with_ib_addresses_the_request_leaves_room_for_the_kernels_header() {
    let (mut client, mut server) = (new_end(CONFIG), new_end(CONFIG));
    let mut request = client.stream.hello().to_request(true);
    assert_eq!((request.len(), &request[..37]), (76, &[[0; 36].as_slice(), &[1]].concat()[..]));
    // InfiniBand pads it, and stock leaves the front uninitialised.
    request.resize(92, 0);
    request[..36].fill(0xAA);
    assert!(
        Hello::parse_request(&request, false).is_err() && Hello::parse_request(&request[..20], true).is_err()
    );
    server.stream.handle_hello(Hello::parse_request(&request, true).unwrap());
    client.stream.handle_hello(Hello::parse(&server.stream.hello().to_bytes()).unwrap());
    let mut pair = Pair::join(client, server);
    assert_eq!((pair.a.stream.write(b"up"), pair.b.stream.write(b"down")), (2, 4));
    pair.settle();
    assert_eq!((pair.b.read(9), pair.a.read(9)), (b"up".to_vec(), b"down".to_vec()));
}
