//! riomap and riowrite. `b` publishes, and `a` writes.

use super::*;
use crate::proto::queue::fabric::SimBlock;

fn mapped(edit: fn(Hello) -> Hello) -> (Pair, SimBlock) {
    let (mut a, mut b) = (new_end(Config { iomap_size: 2, endian: Endian::Big, ..CONFIG }), new_end(CONFIG));
    b.stream.handle_hello(Hello::parse(&edit(a.stream.hello()).to_bytes()).unwrap());
    a.stream.handle_hello(b.stream.hello());
    let mut pair = Pair::join(a, b);
    let block = pair.b.host.allocate(100, Access::RemoteWrite).unwrap();
    assert!(pair.b.stream.publish(1, Window { offset: 5000, region: block.remote() }));
    pair.settle();
    (pair, block)
}

fn contents(block: &SimBlock, at: usize) -> [u8; 4] {
    let mut bytes = [0; 4];
    block.read(at, &mut bytes);
    bytes
}

#[test]
fn sizes_round_as_the_wire_has_them() {
    assert_eq!(
        [0, 128, 129, 255, 256, 700, 65534].map(round_iomap_size),
        [0, 128, 128, 128, 256, 512, 32512]
    );
}

#[test]
fn a_placement_is_there_before_later_data_and_stays_within_its_region() {
    let (mut pair, block) = mapped(|hello| hello);
    assert_eq!([4999, 5100, u64::MAX].map(|offset| pair.a.stream.find_window(offset)), [None; 3]);
    assert!(!pair.b.stream.publish(2, Window::default()));
    let target = pair.a.stream.find_window(5096).unwrap();
    assert_eq!(
        (pair.a.stream.write(b"a"), pair.a.stream.place(b"directly", target), pair.a.stream.write(b"b")),
        (1, 4, 1)
    );
    pair.a.transmit(true);
    while pair.b.stream.unread() < 2 {
        assert!(pair.a.deliver(&mut pair.b));
        pair.b.reap(9);
    }
    assert_eq!((&contents(&block, 96), pair.b.read(9)), (b"dire", b"ab".to_vec()));
}

#[test]
fn a_zero_copy_write_leaves_from_the_programs_memory_and_completes() {
    let (mut pair, block) = mapped(|hello| hello);
    let mut source = pair.a.host.allocate(4, Access::Local).unwrap();
    source.write(0, b"mine");
    let number =
        pair.a.stream.place_zero_copy(source.local(), pair.a.stream.find_window(5000).unwrap()).unwrap();
    pair.a.transmit(true);
    assert!(
        !pair.a.stream.is_zero_copy_complete(number) && pair.a.log.last().unwrap().source == source.local()
    );
    pair.settle();
    assert!(pair.a.stream.is_zero_copy_complete(number) && contents(&block, 0) == *b"mine");
}

/// The simulated device panics at a write to a block that is gone.
#[test]
fn memory_may_go_only_after_every_write_that_was_on_its_way() {
    let (mut pair, block) = mapped(|hello| hello);
    assert_eq!(pair.a.stream.place(b"late", pair.a.stream.find_window(5000).unwrap()), 4);
    let fence = pair.b.stream.withdraw(1);
    while !pair.b.stream.has_passed(fence) {
        let Pair { a, b, .. } = &mut pair;
        assert!(b.transmit(true) | b.deliver(a) | a.reap(9) || a.transmit(true) | a.deliver(b) | b.reap(9));
    }
    assert_eq!((&contents(&block, 0), pair.a.stream.find_window(5000)), (b"late", None));
    drop(block);
    pair.settle();
}

#[test]
fn stock_gets_no_message_for_any_number_of_mappings() {
    let (mut pair, block) = mapped(|hello| Hello { extension: 0, ..hello });
    for _ in 0..1000 {
        let fence = pair.b.stream.withdraw(1);
        pair.settle();
        assert!(pair.b.stream.has_passed(fence) && pair.a.stream.find_window(0).is_none());
        assert!(pair.b.stream.publish(1, Window { offset: 0, region: block.remote() }));
        pair.settle();
    }
    assert!(pair.b.log.iter().all(|post| post.operation == Operation::Write));
}

#[test]
fn an_entry_that_wraps_is_no_region() {
    let (pair, _block) = mapped(|hello| hello);
    let entry = Window { offset: 0, region: Region { addr: u64::MAX, key: 1, len: 9 } }.to_entry(Endian::Big);
    pair.a.host.borrow_mut().bytes(pair.a.stream.hello().table.slice(128, 24), true).copy_from_slice(&entry);
    assert_eq!(pair.a.stream.find_window(3), None);
}
