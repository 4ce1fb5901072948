//! Registered memory, pooled by protection domain.
//!
//! A remote key works from every queue pair of its domain, so each connection has a domain to itself.
//! What is pooled is a whole domain with its small blocks: the next connection gets them zeroed, and
//! registers nothing until it needs more.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crate::cm::deferred::Deferred;
use crate::proto::queue::{Access, Block, Memory, Region};
use crate::runtime::signals;
use crate::sys::own_fd::opening_own_fds;
use crate::sys::verbs::{Context, Domain, PeerAccess, Registered, Span};
use crate::sys::{Lock, Result, process};

/// Blocks that are larger than this and than a page are unpinned as soon as their connection is done with them.
const LARGEST_KEPT: usize = 32 << 10;
const MAX_IDLE_DOMAINS: usize = 16;

/// A registered block that counts towards its pool's total.
struct Pinned(Deferred<Registered>, Arc<AtomicUsize>);

impl Drop for Pinned {
    fn drop(&mut self) {
        self.1.fetch_sub(self.0.size(), Relaxed);
    }
}

/// Buffers grow only within half of the locked-memory limit. The rest is for new connections.
pub fn growth_limit() -> usize {
    opening_own_fds(process::pin_limit).map_or(usize::MAX, |limit| limit / 2)
}

pub struct Pool {
    context: Arc<Context>,
    idle: Lock<Vec<(Arc<Domain>, Vec<Pinned>)>>,
    /// The bytes in all of the pool's blocks, idle or in use.
    pinned: Arc<AtomicUsize>,
    growth_limit: usize,
}

impl Pool {
    pub fn new(context: &Arc<Context>) -> Arc<Self> {
        Arc::new(Self {
            context: context.clone(),
            idle: Lock::default(),
            pinned: Arc::default(),
            growth_limit: growth_limit(),
        })
    }

    /// Returns an idle domain, or else a new one.
    pub fn take_domain(self: &Arc<Self>) -> Result<Arc<PooledDomain>> {
        let idle = self.idle.lock().pop();
        let (domain, free) =
            idle.map_or_else(|| Domain::new(&self.context).map(|new| (new, Vec::new())), Ok)?;
        Ok(Arc::new(PooledDomain { domain, free: Lock::new(free), pool: self.clone() }))
    }
}

/// One connection's protection domain, with the blocks that it is not using now. Dropping it returns it to the pool, so
/// the connection must destroy its queue pair first.
pub struct PooledDomain {
    pub domain: Arc<Domain>,
    free: Lock<Vec<Pinned>>,
    pool: Arc<Pool>,
}

impl PooledDomain {
    /// Returns a pooled block. Failing that it registers a new one, if the pool then has no more than `limit` bytes pinned.
    fn block(
        self: &Arc<Self>,
        size: usize,
        access: Access,
        limit: impl Fn() -> usize,
    ) -> Option<PooledBlock> {
        // The kernel pins and counts whole pages, which may be 64 KiB.
        let len = size.next_multiple_of(rustix::param::page_size());
        let access = match access {
            Access::Local => PeerAccess::None,
            Access::RemoteWrite => PeerAccess::Write,
            Access::RemoteRead => PeerAccess::Read,
            Access::RemoteReadWrite => PeerAccess::ReadWrite,
        };
        let mut free = self.free.lock();
        let pinned = match free.iter().position(|block| block.0.size() == len && block.0.access() == access) {
            Some(index) => {
                let mut block = free.swap_remove(index);
                block.0.clear();
                block
            }
            None if self.pool.pinned.load(Relaxed).saturating_add(len) > limit() => return None,
            None => {
                let register = || Registered::new(&self.domain, len, access);
                let after_freeing_idle = |_| {
                    self.pool.idle.lock().clear();
                    register()
                };
                let memory = register().or_else(after_freeing_idle).ok()?;
                self.pool.pinned.fetch_add(len, Relaxed);
                Pinned(Deferred::new(memory), self.pool.pinned.clone())
            }
        };
        let Span { addr, key, len } = pinned.0.span(0, size);
        let region = Region { addr, key, len };
        Some(PooledBlock {
            region,
            remote_key: pinned.0.remote_key(),
            memory: Some(pinned),
            domain: self.clone(),
        })
    }
}

impl Drop for PooledDomain {
    fn drop(&mut self) {
        let mut idle = self.pool.idle.lock();
        if idle.len() < MAX_IDLE_DOMAINS {
            idle.push((self.domain.clone(), std::mem::take(&mut self.free.lock())));
        }
    }
}

impl Memory for Arc<PooledDomain> {
    type Block = PooledBlock;

    fn allocate(&mut self, size: usize, access: Access) -> Option<PooledBlock> {
        self.block(size, access, || usize::MAX)
    }

    fn allocate_extra(&mut self, size: usize, access: Access) -> Option<PooledBlock> {
        // Registering memory calls the program's `malloc`, which a signal handler may have interrupted.
        self.block(size, access, || if signals::may_be_in_handler() { 0 } else { self.pool.growth_limit })
    }
}

impl From<Region> for Span {
    fn from(Region { addr, key, len }: Region) -> Self {
        Self { addr, key, len }
    }
}

/// A block in use. Dropping it returns it to its domain, unless it is large.
pub struct PooledBlock {
    region: Region,
    remote_key: u32,
    /// `None` only during the drop.
    memory: Option<Pinned>,
    domain: Arc<PooledDomain>,
}

impl Block for PooledBlock {
    fn local(&self) -> Region {
        self.region
    }

    fn remote_key(&self) -> u32 {
        self.remote_key
    }

    #[inline]
    fn read(&self, offset: usize, into: &mut [u8]) {
        if let Some(memory) = &self.memory {
            memory.0.read(offset, into);
        }
    }

    #[inline]
    fn write(&mut self, offset: usize, from: &[u8]) {
        if let Some(memory) = &mut self.memory {
            memory.0.write(offset, from);
        }
    }
}

impl Drop for PooledBlock {
    fn drop(&mut self) {
        let memory = self
            .memory
            .take()
            .filter(|memory| memory.0.size() <= LARGEST_KEPT.max(rustix::param::page_size()));
        self.domain.free.lock().extend(memory);
    }
}
