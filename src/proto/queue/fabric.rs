//! A simulated pair of devices. It panics at anything that real hardware would punish.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::*;

/// The limits of a device and its host.
#[derive(Clone, Copy)]
pub struct Nic {
    pub queue_depth: u16,
    /// Memory is pinned in whole pages, up to the limit.
    page: usize,
    pin_limit: usize,
    /// A buffer that is not essential is registered only at every so many requests, as if that took long.
    registration_delay: u32,
    /// The completion of a send shows only after this many further steps of the wire, or once that is idle.
    completion_delay: usize,
}

impl Nic {
    pub const ROOMY: Self = Self {
        queue_depth: u16::MAX,
        page: 1,
        pin_limit: usize::MAX,
        registration_delay: 0,
        completion_delay: 0,
    };
    /// What real devices may be like, and Soft-RoCE is not.
    pub const TIGHT: Self = Self {
        queue_depth: 16,
        page: 64 << 10,
        pin_limit: 640 << 10,
        registration_delay: 20,
        completion_delay: 12,
    };
}

impl Default for Nic {
    fn default() -> Self {
        Self::ROOMY
    }
}

/// One host's registered memory.
#[derive(Default)]
pub struct Host {
    nic: Nic,
    pub registrations: u32,
    extra_requests: u32,
    blocks: BTreeMap<u32, (Access, Vec<u8>)>,
    next_key: u32,
    pub refuse_extra: bool,
}

impl Host {
    pub fn pinned(&self) -> usize {
        self.blocks.values().map(|(_, bytes)| bytes.len().next_multiple_of(self.nic.page)).sum()
    }

    pub fn bytes(&mut self, region: Region, by_peer: bool) -> &mut [u8] {
        if region.len == 0 {
            return &mut [];
        }
        assert_eq!(region.key & REMOTE != 0, by_peer, "wrong kind of key");
        let key = region.key & !REMOTE;
        let (access, bytes) = self.blocks.get_mut(&key).expect("use of a freed block");
        assert!(!by_peer || *access != Access::Local);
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
        if host.pinned() + size.next_multiple_of(host.nic.page) > host.nic.pin_limit {
            return None;
        }
        host.registrations += 1;
        host.next_key += 1;
        let key = host.next_key;
        host.blocks.insert(key, (access, vec![0; size]));
        Some(SimBlock(self.clone(), Region { addr: base(key), key, len: size as u32 }))
    }

    fn allocate_extra(&mut self, size: usize, access: Access) -> Option<SimBlock> {
        self.borrow_mut().extra_requests += 1;
        let Host { refuse_extra, extra_requests, nic, .. } = *self.borrow();
        let refuse = refuse_extra || extra_requests % (nic.registration_delay + 1) != 0;
        if refuse { None } else { self.allocate(size, access) }
    }
}

enum Completion {
    Sent(usize),
    Arrived(Arrival),
}

/// A stream with its queue pair.
pub struct End<S> {
    pub stream: S,
    pub host: SharedHost,
    /// The depths of its send and receive queues.
    depths: [usize; 2],
    /// Posted and not yet carried out. Source bytes are read late, as a device may.
    pub wire: VecDeque<Post>,
    /// Every request ever posted.
    pub log: Vec<Post>,
    receives: VecDeque<Region>,
    completions: VecDeque<Completion>,
    /// One entry for each of the last steps of the wire, with the requests that it has completed.
    late: VecDeque<Option<usize>>,
    occupied: usize,
    unreported: usize,
}

impl<S: Machine> End<S> {
    pub fn new(depths: [usize; 2], make: impl FnOnce(SharedHost) -> Option<S>) -> Self {
        Self::on(Nic::ROOMY, depths, make)
    }

    pub fn on(nic: Nic, depths: [usize; 2], make: impl FnOnce(SharedHost) -> Option<S>) -> Self {
        let host = SharedHost::new(Host { nic, ..Host::default() }.into());
        let mut end = Self {
            stream: make(host.clone()).unwrap(),
            host,
            depths,
            wire: VecDeque::new(),
            log: Vec::new(),
            receives: VecDeque::new(),
            completions: VecDeque::new(),
            late: VecDeque::new(),
            occupied: 0,
            unreported: 0,
        };
        end.transmit(true);
        end
    }

    pub fn transmit(&mut self, with_data: bool) -> bool {
        let posts: Vec<Post> = std::iter::from_fn(|| self.stream.poll_post(with_data)).collect();
        self.receives.extend(std::iter::from_fn(|| self.stream.poll_receive()));
        assert!(self.receives.len() <= self.depths[1]);
        for post in &posts {
            self.post(*post);
        }
        !posts.is_empty()
    }

    pub fn post(&mut self, post: Post) {
        self.occupied += 1;
        assert!(self.occupied <= self.depths[0], "send queue overflow");
        self.wire.push_back(post);
        self.log.push(post);
    }

    pub fn posted_receives(&self) -> usize {
        self.receives.len()
    }

    /// Offers the next completion to `take` if it is an arrival with immediate data, and removes it if that agrees.
    pub fn reap_immediate(&mut self, take: impl FnOnce(&mut S, u32) -> bool) -> bool {
        let is_taken = |next: &mut Completion| match *next {
            Completion::Arrived(Arrival::Immediate { word, .. }) => take(&mut self.stream, word),
            _ => false,
        };
        self.completions.pop_front_if(is_taken).is_some()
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
        let Some(post) = self.wire.pop_front() else { return self.complete_all_but(0) };
        let mut body = self.host.borrow_mut().bytes(post.source, false).to_vec();
        match post.operation {
            Operation::Write => to.host.borrow_mut().bytes(post.target, true).copy_from_slice(&body),
            Operation::WriteWithImmediate(word) => {
                to.host.borrow_mut().bytes(post.target, true).copy_from_slice(&body);
                to.receives.pop_front().expect("receiver not ready");
                to.completions
                    .push_back(Completion::Arrived(Arrival::Immediate { word, len: post.source.len }));
            }
            Operation::SendWord(word) => to.take_send(&word),
            Operation::Send => to.take_send(&body),
            Operation::Read => {
                body.copy_from_slice(to.host.borrow_mut().bytes(post.target, true));
                self.host.borrow_mut().bytes(post.source, false).copy_from_slice(&body);
            }
        }
        self.unreported += 1;
        self.late.push_back(post.signalled.then(|| std::mem::take(&mut self.unreported)));
        let delay = self.host.borrow().nic.completion_delay;
        self.complete_all_but(delay);
        true
    }

    fn complete_all_but(&mut self, last: usize) -> bool {
        let due = self.late.len().saturating_sub(last);
        self.completions.extend(self.late.drain(..due).flatten().map(Completion::Sent));
        due > 0
    }

    pub fn has_completions(&self) -> bool {
        !self.completions.is_empty()
    }

    pub fn take_send(&mut self, body: &[u8]) {
        let receive = self.receives.pop_front().expect("receiver not ready");
        self.host.borrow_mut().bytes(receive, false)[..body.len()].copy_from_slice(body);
        self.completions.push_back(Completion::Arrived(Arrival::Send { len: body.len() as u32 }));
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

pub struct Pair<S> {
    pub a: End<S>,
    pub b: End<S>,
    pub now: Instant,
}

impl<S: Machine> Pair<S> {
    /// Each must have had the other's hello.
    pub fn join(mut a: End<S>, mut b: End<S>) -> Self {
        a.stream.handle_established();
        b.stream.handle_established();
        Self { a, b, now: Instant::now() }
    }

    /// Runs until nothing moves.
    pub fn settle(&mut self) {
        let Self { a, b, .. } = self;
        let moves = |_: &u32| {
            a.transmit(true) | b.transmit(true) | a.deliver(b) | b.deliver(a) | a.reap(1) | b.reap(1)
        };
        assert!((0..100_000).take_while(moves).count() < 100_000, "it never comes to rest");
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
