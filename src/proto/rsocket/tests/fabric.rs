//! A simulated pair of devices. It panics at anything that real hardware would punish.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::super::*;

/// One host's registered memory.
#[derive(Default)]
pub struct Host {
    blocks: BTreeMap<u32, (Access, Vec<u8>)>,
    next_key: u32,
    pub refuse_extra: bool,
}

impl Host {
    pub fn pinned(&self) -> usize {
        self.blocks.values().map(|(_, bytes)| bytes.len()).sum()
    }

    pub fn bytes(&mut self, region: Region, by_peer: bool) -> &mut [u8] {
        if region.len == 0 {
            return &mut [];
        }
        assert_eq!(region.key & REMOTE != 0, by_peer, "wrong kind of key");
        let key = region.key & !REMOTE;
        let (access, bytes) = self.blocks.get_mut(&key).expect("use of a freed block");
        assert!(!by_peer || *access == Access::Remote);
        &mut bytes[(region.addr - base(key)) as usize..][..region.len as usize]
    }
}

const REMOTE: u32 = 1 << 30;

fn base(key: u32) -> u64 {
    0x0102_0304_0000_0000 + (u64::from(key) << 32)
}

pub type SharedHost = Rc<RefCell<Host>>;

pub struct SimBlock(SharedHost, Region);

impl Block for SimBlock {
    fn local(&self) -> Region {
        self.1
    }

    fn remote_key(&self) -> u32 {
        self.1.key | REMOTE
    }

    fn read(&self, offset: usize, into: &mut [u8]) {
        into.copy_from_slice(self.0.borrow_mut().bytes(self.1.slice(offset, into.len()), false));
    }

    fn write(&mut self, offset: usize, from: &[u8]) {
        self.0.borrow_mut().bytes(self.1.slice(offset, from.len()), false).copy_from_slice(from);
    }
}

impl Drop for SimBlock {
    fn drop(&mut self) {
        self.0.borrow_mut().blocks.remove(&self.1.key);
    }
}

impl Memory for SharedHost {
    type Block = SimBlock;

    fn allocate(&mut self, size: usize, access: Access) -> Option<SimBlock> {
        let mut host = self.borrow_mut();
        host.next_key += 1;
        let key = host.next_key;
        host.blocks.insert(key, (access, vec![0; size]));
        Some(SimBlock(self.clone(), Region { addr: base(key), key, len: size as u32 }))
    }

    fn allocate_extra(&mut self, size: usize, access: Access) -> Option<SimBlock> {
        let refuse = self.borrow().refuse_extra;
        if refuse { None } else { self.allocate(size, access) }
    }
}

enum Completion {
    Sent(usize),
    Arrived(Arrival),
}

/// A stream with its queue pair.
pub struct End {
    pub stream: Stream<SharedHost>,
    pub host: SharedHost,
    pub config: Config,
    /// Posted and not yet carried out. Source bytes are read late, as a device may.
    pub wire: VecDeque<Post>,
    /// Every request ever posted.
    pub log: Vec<Post>,
    receives: VecDeque<Region>,
    completions: VecDeque<Completion>,
    occupied: usize,
    unreported: usize,
}

impl End {
    pub fn new(config: Config) -> Self {
        let host = SharedHost::default();
        let mut end = Self {
            stream: Stream::new(host.clone(), config).unwrap(),
            host,
            config,
            wire: VecDeque::new(),
            log: Vec::new(),
            receives: VecDeque::new(),
            completions: VecDeque::new(),
            occupied: 0,
            unreported: 0,
        };
        end.transmit(true);
        end
    }

    pub fn transmit(&mut self, with_data: bool) -> bool {
        let posts: Vec<Post> = std::iter::from_fn(|| self.stream.poll_post(with_data)).collect();
        self.receives.extend(self.stream.poll_receives());
        self.occupied += posts.len();
        assert!(self.occupied <= self.config.send_depth.into(), "send queue overflow");
        assert!(self.receives.len() <= usize::from(self.config.credits + SPARE_RECEIVES));
        self.wire.extend(&posts);
        self.log.extend(&posts);
        !posts.is_empty()
    }

    pub fn reap(&mut self, most: usize) -> bool {
        let count = most.min(self.completions.len());
        for completion in self.completions.drain(..count) {
            match completion {
                Completion::Sent(requests) => {
                    self.occupied -= requests;
                    self.stream.handle_sent();
                }
                Completion::Arrived(arrival) => self.stream.handle_arrival(arrival),
            }
        }
        count > 0
    }

    /// Carries out one request. A missing receive is fatal, as on iWARP.
    pub fn deliver(&mut self, to: &mut Self) -> bool {
        let Some(post) = self.wire.pop_front() else { return false };
        let body = self.host.borrow_mut().bytes(post.source, false).to_vec();
        to.host.borrow_mut().bytes(post.target, true).copy_from_slice(&body);
        if post.operation != Operation::Write {
            let receive = to.receives.pop_front().expect("receiver not ready");
            to.completions.push_back(Completion::Arrived(match post.operation {
                Operation::Send(bytes) => {
                    to.host.borrow_mut().bytes(receive, false).copy_from_slice(&bytes);
                    Arrival::Send { len: 4 }
                }
                Operation::WriteWithImmediate(word) => Arrival::Immediate { word, len: post.source.len },
                Operation::Write => unreachable!(),
            }));
        }
        self.unreported += 1;
        if post.signalled {
            self.completions.push_back(Completion::Sent(std::mem::take(&mut self.unreported)));
        }
        true
    }

    /// A message that no stream sent.
    pub fn inject(&mut self, word: u32, len: u32) {
        self.receives.pop_front();
        self.stream.handle_arrival(Arrival::Immediate { word, len });
    }

    pub fn write_all_that_fits(&mut self, data: &[u8]) -> usize {
        let mut done = 0;
        while let taken @ 1.. = self.stream.write(&data[done..]) {
            done += taken;
        }
        done
    }

    pub fn read(&mut self, most: usize) -> Vec<u8> {
        let mut bytes = vec![0; most.min(self.stream.unread())];
        assert_eq!(self.stream.peek(0, &mut bytes), bytes.len());
        assert_eq!(self.stream.consume(bytes.len()), bytes.len());
        bytes
    }
}

pub const CONFIG: Config = Config {
    mode: Mode::Immediate,
    endian: Endian::Little,
    send_depth: 128,
    credits: 384,
    send_buffer: 512 << 10,
    receive_buffer: 2 << 20,
};

pub struct Pair {
    pub a: End,
    pub b: End,
    pub now: Instant,
}

impl Pair {
    pub fn new() -> Self {
        Self::with(CONFIG, CONFIG, |hello| hello)
    }

    /// `edit` changes the hello that `a` receives.
    pub fn with(a: Config, b: Config, edit: impl Fn(Hello) -> Hello) -> Self {
        let (mut a, mut b) = (End::new(a), End::new(b));
        a.stream.handle_hello(Hello::parse(&edit(b.stream.hello()).to_bytes()).unwrap());
        b.stream.handle_hello(Hello::parse(&a.stream.hello().to_bytes()).unwrap());
        a.stream.handle_established();
        b.stream.handle_established();
        Self { a, b, now: Instant::now() }
    }

    /// Runs until nothing moves.
    pub fn settle(&mut self) {
        let Self { a, b, .. } = self;
        while a.transmit(true) | b.transmit(true) | a.deliver(b) | b.deliver(a) | a.reap(1) | b.reap(1) {}
    }

    pub fn advance(&mut self, by: Duration) {
        self.now += by;
        for end in [&mut self.a, &mut self.b] {
            if end.stream.poll_timeout().is_some_and(|at| at <= self.now) {
                end.stream.handle_timeout(self.now);
            }
        }
    }
}
