//! The targets of `scripts/fuzz`, which the tests also run. Each takes arbitrary bytes, and panics if it finds a
//! fault.

use std::cell::RefCell;
use std::rc::{Rc, Weak};
use std::sync::atomic::Ordering;
use std::time::Instant;

use zerocopy::{FromBytes, IntoBytes};

use super::lane::chain::{self, End, HEADER_LEN, Header, OFFER, Reader, Request, Side, Windows, Writer};
use super::lane::group::arena::CHUNK;
use super::lane::group::directory::{self, News, SlotId};
use super::lane::group::offer::Tenancy;
use super::lane::group::wake_bitmap::{self, MARKS, Mark, WakeBitmap};
use super::lane::handshake::{Ends, ShmHandshake};
use super::lane::{Action, Control, SendWindow, Shared, Sink};
use super::queue::{Access, Arrival, Block, Machine, Memory, Region};
use super::route::Route;
use super::rsocket::{Config, Endian, Hello, Mode, Stream};
use super::{acm, datagram, sdp};

/// The fuzzer's input. It gives zeros once it has run out.
pub(super) struct Input<'a>(pub &'a [u8]);

impl Input<'_> {
    pub fn take<const N: usize>(&mut self) -> [u8; N] {
        std::array::from_fn(|_| self.0.split_off_first().copied().unwrap_or(0))
    }

    pub fn below(&mut self, limit: usize) -> usize {
        usize::from(u16::from_le_bytes(self.take())) % limit
    }
}

type Bytes = RefCell<Vec<u8>>;

/// Memory that panics on any access outside it, and its address.
#[derive(Clone)]
pub struct Plain(Rc<Bytes>, u64);

impl Plain {
    /// All zeros.
    pub fn new(len: usize) -> Self {
        Self(Rc::new(RefCell::new(vec![0; len])), 0)
    }

    fn update(&self, word: usize, change: impl FnOnce(u64) -> u64) -> u64 {
        let old = self.load(word, Ordering::SeqCst);
        self.store(word, change(old), Ordering::SeqCst);
        old
    }
}

impl Shared for Plain {
    fn size(&self) -> usize {
        self.0.borrow().len()
    }
    fn load(&self, word: usize, _: Ordering) -> u64 {
        u64::from_ne_bytes(Input(&self.0.borrow()[word..word + 8]).take())
    }
    fn store(&self, word: usize, value: u64, _: Ordering) {
        Shared::write(self, word, &value.to_ne_bytes());
    }
    fn set_bits(&self, word: usize, bits: u64) -> u64 {
        self.update(word, |old| old | bits)
    }
    fn clear_bits(&self, word: usize, bits: u64) -> u64 {
        self.update(word, |old| old & !bits)
    }
    fn replace(&self, word: usize, expected: u64, new: u64) -> bool {
        self.update(word, |old| if old == expected { new } else { old }) == expected
    }
    fn fence(&self) {}
    fn read(&self, at: usize, into: &mut [u8]) {
        into.copy_from_slice(&self.0.borrow()[at..at + into.len()]);
    }
    fn write(&self, at: usize, from: &[u8]) {
        self.0.borrow_mut()[at..at + from.len()].copy_from_slice(from);
    }
}

impl Block for Plain {
    fn local(&self) -> Region {
        Region { addr: self.1, key: 0, len: self.0.borrow().len() as u32 }
    }
    fn remote_key(&self) -> u32 {
        0
    }
    fn read(&self, offset: usize, into: &mut [u8]) {
        Shared::read(self, offset, into);
    }
    fn write(&mut self, offset: usize, from: &[u8]) {
        Shared::write(self, offset, from);
    }
}

/// Hands out blocks, each with its number in the high half of its address.
#[derive(Clone, Default)]
struct Heap(Rc<RefCell<Vec<Weak<Bytes>>>>);

impl Heap {
    /// Returns the block that holds `region`, and the offset in it. Panics if no block does, where a device would
    /// fault.
    fn find(&self, region: Region) -> (Plain, usize) {
        let (number, offset) = (region.addr >> 32, region.addr as u32 as usize);
        let block = Plain(self.0.borrow()[number as usize].upgrade().expect("a freed block"), number << 32);
        assert!(offset + region.len as usize <= Block::size(&block));
        (block, offset)
    }

    fn check(&self, region: Region) {
        if region.len > 0 {
            self.find(region);
        }
    }
}

impl Memory for Heap {
    type Block = Plain;

    fn allocate(&mut self, size: usize, _: Access) -> Option<Plain> {
        let mut blocks = self.0.borrow_mut();
        let block = Plain(Plain::new(size).0, (blocks.len() as u64) << 32);
        blocks.push(Rc::downgrade(&block.0));
        Some(block)
    }

    fn allocate_extra(&mut self, size: usize, access: Access) -> Option<Plain> {
        self.allocate(size, access)
    }
}

/// The private data, handshakes and headers that a peer sends.
pub fn parsers(bytes: &[u8]) {
    if let Ok(hello) = Hello::parse(bytes) {
        assert_eq!(Hello::parse(&hello.to_bytes()), Ok(hello));
    }
    if let Ok(route) = Route::parse(bytes) {
        assert_eq!(route.as_bytes(), bytes);
    }
    for is_set in [false, true] {
        if let Ok(hello) = sdp::Hello::parse(bytes, is_set) {
            assert_eq!(sdp::Hello::parse(&hello.to_bytes(), is_set), Ok(hello));
        }
        assert!(
            datagram::UdpHeader::parse(bytes, is_set).is_none_or(|(header, _)| header.queue_pair < 1 << 24)
        );
    }
    assert!(
        datagram::parse_ud(bytes)
            .is_none_or(|(source, rest)| datagram::ud_header(source).len() + rest.len() == bytes.len())
    );
    let address = ([127, 0, 0, 1], 1).into();
    let is_handshake = |handshake: ShmHandshake| {
        handshake.is_from_peer(&Ends { local: address, peer: address, is_client: true })
    };
    assert!(!ShmHandshake::read_from_bytes(bytes).is_ok_and(is_handshake) || bytes.starts_with(b"rkM\x02"));
}

/// One end of a shared-memory lane, with its memory.
pub struct ChainEnd<S> {
    pub memory: S,
    pub writer: Writer,
    pub reader: Reader,
}

impl<S: Shared> ChainEnd<S> {
    /// The header is at the start of the memory.
    pub fn new(
        memory: &S,
        side: Side,
        windows: Windows,
        blocks: impl IntoIterator<Item = chain::Block>,
    ) -> Self {
        let header = Header::new(0, side);
        let mut writer = Writer::new(header, windows);
        blocks.into_iter().for_each(|block| writer.add_block(block));
        Self { memory: memory.clone(), writer, reader: Reader::new(header, windows) }
    }

    pub fn both(&mut self) -> End<'_, S> {
        End { memory: self.memory.clone(), writer: &mut self.writer, reader: &mut self.reader }
    }

    /// Returns how much was taken, and whether the reader must be woken.
    pub fn send(&mut self, data: &[u8]) -> (usize, bool) {
        let is_sure = self.writer.has_room_for(&self.memory, data.len());
        let len = self.writer.write(&self.memory, data);
        assert!(len == data.len() || !is_sure);
        let attention = self.writer.commit(&self.memory);
        (len, self.writer.header().take_requests(&self.memory, attention, Request::FOR_DATA).is_some())
    }

    /// Returns up to `limit` bytes, and whether the sender must be woken.
    pub fn receive(&mut self, limit: usize) -> (Vec<u8>, bool) {
        let mut got = vec![0; self.reader.unread(&self.memory, limit).min(limit)];
        let mut place = self.reader.place();
        if !place.copy(&self.memory, &mut got) {
            self.reader.spoil();
        } else if !got.is_empty() && self.reader.consume(&self.memory, got.len(), place) {
            return (got, self.reader.take_room_requests(&self.memory).is_some());
        }
        (Vec::new(), false)
    }

    pub fn recall(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.writer.unacknowledged()];
        self.writer.recall(&self.memory, &mut bytes);
        bytes
    }
}

/// The `count` blocks of one side, after a header. Each holds `len` bytes, which must be whole words.
pub fn blocks_of(side: Side, count: usize, len: usize) -> impl Iterator<Item = chain::Block> {
    let start = move |index| HEADER_LEN + (side as usize * count + index) * (len + size_of::<u64>());
    (0..count).map(move |index| chain::Block { start: start(index) as u32, len: len as u32 })
}

/// The words of a group, whose peer writes anything to them, to the headers that they lead to, and to the marks.
pub fn group(bytes: &[u8]) {
    let (mut input, memory) = (Input(bytes), Plain::new(4 * CHUNK));
    let bitmap = WakeBitmap { memory: memory.clone(), side: Side::Host };
    while !input.0.is_empty() {
        let slot = SlotId { owner: Side::Guest, index: input.below(4) as u16 * 127 };
        match input.below(6) {
            0 => Shared::write(&memory, input.below(wake_bitmap::LEN + 4096), &input.take::<2>()),
            1 => directory::publish_chunk(&memory, slot, input.below(6) * CHUNK + input.below(9) / 8),
            2 => {
                let word = directory::header_in(input.below(4) * CHUNK, slot) + OFFER + input.below(4) * 8;
                memory.store(word, input.below(1024) as u64, Ordering::SeqCst);
            }
            3 | 4 => bitmap.set_quietly(&Mark::new(
                Side::Host,
                slot.mark(News::Other) + input.below(2) * input.below(MARKS),
            )),
            _ => bitmap.collect(|mark| {
                let (slot, news) = SlotId::of_mark(mark);
                assert_eq!(slot.mark(news), mark);
                let offer =
                    directory::find_header(&memory, slot).and_then(|header| Tenancy::read(&memory, header));
                if let Some((tenancy, _)) = offer {
                    assert!(tenancy.claim(&memory, 1) && !tenancy.claim(&memory, 2));
                    assert!(tenancy.header + HEADER_LEN <= Shared::size(&memory));
                    tenancy.leave(&memory, false);
                }
            }),
        }
    }
}

/// One end of a shared-memory lane, whose peer writes anything to any word.
pub fn chain(bytes: &[u8]) {
    const SIZE: usize = 256;
    const BLOCK: usize = 120;
    let (mut input, memory) = (Input(bytes), Plain::new(HEADER_LEN + 6 * (BLOCK + 8)));
    let side = [Side::Host, Side::Guest][input.below(2)];
    let windows = Windows { usual: SIZE as u32, largest: SIZE as u32 };
    let mut end = ChainEnd::new(&memory, side, windows, blocks_of(side, 3, BLOCK));
    let (mut control, now) = (Control::new(std::time::Duration::ZERO), Instant::now());
    while !input.0.is_empty() {
        match input.below(8) {
            0..=2 => {
                let word = [0, 8, 16, 128, 192][input.below(5)] + 256 * input.below(2);
                Shared::write(&memory, word + input.below(4) * 2, &input.take::<2>());
            }
            3 if control.sender.sink() == Sink::Lane => {
                assert!(end.send(&[0; 2 * SIZE][..input.below(2 * SIZE)]).0 <= SIZE);
            }
            4 => assert!(end.receive(input.below(2 * SIZE)).0.len() <= SIZE),
            5 => match input.below(3) {
                0 => control.sender.leave(),
                1 => control.reader.fall_back(now),
                _ => control.sender.leave_for_good(),
            },
            6 => {
                let link = HEADER_LEN + input.below(6) * (BLOCK + 8) + BLOCK;
                Shared::write(&memory, link + input.below(4) * 2, &input.take::<2>());
            }
            _ => {}
        }
        end.both().publish(control.status());
        control.wake();
        control.reader.handle_read();
        let window = SendWindow {
            has_room: end.writer.is_window_open(&memory),
            acknowledged: end.writer.acknowledged(),
        };
        match control.poll(&end.both().view(), window, now) {
            Some(Action::Recall) => assert!(end.recall().len() <= SIZE),
            Some(Action::Resend { .. } | Action::CheckKilledPeer) => control.sender.handle_resent(),
            Some(Action::Skip) => end.reader.skip(&memory),
            Some(Action::OfferGrant) => control.reader.grant(),
            Some(Action::Reset | Action::Refill { .. } | Action::End) => return,
            None if control.can_take() => control.sender.take(0, usize::MAX, window.acknowledged),
            _ => {}
        }
        end.both().publish(control.status());
    }
}

/// One end of an rsocket stream, whose peer sends any hello, messages and table entries.
pub fn stream(bytes: &[u8]) {
    const LIMIT: usize = 64 << 10;
    let (mut input, heap) = (Input(bytes), Heap::default());
    let mode = [Mode::Immediate, Mode::Message][input.below(2)];
    let config = Config {
        mode,
        endian: Endian::Little,
        send_depth: 8,
        credits: 16,
        send_buffer: LIMIT,
        receive_buffer: LIMIT,
        iomap_size: 2,
    };
    let mut hello: [u8; 40] = input.take();
    (hello[0], hello[23]) = (1, hello[23] | 2);
    let (Some(mut stream), Ok(hello)) = (Stream::new(heap.clone(), config), Hello::parse(&hello)) else {
        return;
    };
    // The first block is the one that the peer writes its tables to.
    let (control, _) = heap.find(Region::default());
    let mut buffer = vec![0; LIMIT];
    stream.handle_hello(hello);
    stream.handle_established();
    while !input.0.is_empty() {
        match input.below(10) {
            0 => stream.handle_arrival(Arrival::Immediate {
                word: u32::from_le_bytes(input.take()),
                len: input.below(2) as u32,
            }),
            1 => stream.handle_arrival(Arrival::Immediate {
                word: (input.below(8) << 29 | input.below(9000)) as u32,
                len: 16,
            }),
            2 => stream.handle_arrival(Arrival::Send { len: input.below(6) as u32 }),
            3 => Shared::write(&control, input.below(Block::size(&control) / 16) * 16, &input.take::<16>()),
            4 => _ = stream.write(&buffer[..input.below(LIMIT)]),
            5 => {
                let got = stream.peek(0, &mut buffer[..input.below(LIMIT)]);
                assert_eq!(stream.consume(got), got);
            }
            6 => stream.confirm(input.below(100) as u64),
            8 => {
                _ = stream
                    .find_window(input.below(300) as u64)
                    .map(|target| stream.place(&buffer[..input.below(LIMIT)], target))
            }
            7 if input.below(8) == 0 => stream.close(Instant::now(), false),
            _ => stream.handle_sent(),
        }
        while let Some(post) = stream.poll_post(true) {
            heap.check(post.source);
        }
        std::iter::from_fn(|| stream.poll_receive()).for_each(|region| heap.check(region));
        assert!(stream.unread() <= 2 * LIMIT);
    }
}

/// One end of an SDP stream, whose peer sends any messages. Their lengths and numbers are mostly right.
pub fn sdp(bytes: &[u8]) {
    use sdp::wire::{Header, id};
    const LIMIT: usize = 1 << 20;
    let (mut input, heap) = (Input(bytes), Heap::default());
    let config = sdp::Config {
        send_depth: 8,
        send_buffer: 64 << 10,
        receive_buffer: LIMIT,
        is_iwarp: false,
        caller: None,
    };
    let Some(mut stream) = sdp::Stream::new(heap.clone(), config) else { return };
    stream.handle_hello(sdp::Hello {
        credits: 2 + input.below(40) as u16,
        receive_size: 17 + input.below(9000) as u32,
        caller: None,
    });
    stream.handle_established();
    let (mut buffer, mut receives, mut sequence, mut sent) =
        (vec![0; 20_000], std::collections::VecDeque::new(), 0, 0);
    while !input.0.is_empty() {
        while let Some(post) = stream.poll_post(true) {
            heap.check(post.source);
            sent += u32::from(post.operation == super::queue::Operation::Send);
        }
        receives.extend(std::iter::from_fn(|| stream.poll_receive()));
        match input.below(10) {
            0..=3 => {
                let Some(place) = receives.pop_front() else { return };
                let kinds = [
                    id::DATA,
                    id::SRC_AVAIL,
                    id::SEND_SM,
                    id::RDMA_RD_COMPL,
                    id::CH_RCV_BUF,
                    id::CH_RCV_BUF_ACK,
                    id::SRC_AVAIL_CANCEL,
                    id::DISCONN,
                ];
                let ([flags, buffers], len) = (input.take(), 16 + input.below(24) as u32);
                sequence += 1;
                let (kind, acknowledged) =
                    (kinds[input.below(8)], sent.wrapping_sub(u32::from(flags == 255)));
                let header = Header {
                    id: kind,
                    flags,
                    buffers: u16::from(buffers).into(),
                    len: len.into(),
                    sequence: sequence.into(),
                    acknowledged: acknowledged.into(),
                };
                let (block, at) = heap.find(place);
                Shared::write(&block, at, &[header.as_bytes(), &input.take::<24>()].concat());
                stream.handle_arrival(Arrival::Send { len });
            }
            4 => _ = stream.write(&buffer[..1 + input.below(19_000)]),
            5 => {
                let got = stream.peek(0, &mut buffer[..input.below(19_000)]);
                assert_eq!(stream.consume(got), got);
            }
            6 if stream.advertise(&buffer) > 0 => assert_eq!(stream.commit_advert(), buffer.len()),
            7 => _ = stream.write_urgent(0),
            8 if input.below(8) == 0 => stream.close(Instant::now(), false),
            _ => stream.handle_sent(),
        }
        assert!(stream.unread() <= 2 * LIMIT && stream.hidden() <= stream.unread());
    }
}

/// A request to the address daemon, and a reply from one.
pub fn acm(bytes: &[u8]) {
    assert!(acm::length(&Input(bytes).take()).is_none_or(|len| len <= acm::MAX_LEN));
    if let Ok(acm::Request::Resolve(query)) = acm::Request::parse(bytes) {
        assert!(!acm::ask(&query).is_ok_and(|again| acm::Request::parse(&again).is_err()));
    }
    if let Ok(answer) = acm::parse_answer(bytes) {
        assert_eq!(
            acm::parse_answer(&acm::Reply(&[1; 16]).answer(&answer)).map(|again| again.path.dgid),
            Ok(answer.path.dgid)
        );
    }
}

/// Found by fuzzing: a message is queued at the far end of a send ring that has just grown.
#[test]
fn sdp_stamps_a_message_in_the_block_that_holds_it() {
    sdp(b"\xae\x05\x31\x35\x68\x00\x61\x6d\xa2\xa2\xa6\xa2\xa2\xa2\x15\xa6\xa2\xa2\x15\xa2\x15\xa2\x15\
        \xa2\xe2\xa2\xa2\xa2\x82\xa2\xa2\xa2\x82\xa2\xa6\xa2\xa2\x15\xa2\x15\x15");
}

#[test]
fn every_target_takes_seeded_noise() {
    for seed in 0..3000 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let largest = rng.choice([1, 3, 255]).unwrap();
        let bytes: Vec<u8> = (0..rng.usize(..600)).map(|_| rng.u8(..=largest)).collect();
        use super::fuzz_remote::{handshake, mux};
        [parsers, chain, group, stream, sdp, acm, handshake, mux]
            .into_iter()
            .for_each(|target| target(&bytes));
    }
}
