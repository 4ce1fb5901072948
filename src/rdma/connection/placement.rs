//! The regions that a program has mapped on a connection, and its writes to the peer's.

use super::{Connection, Inner};
use crate::proto::queue::{Machine, Region};
use crate::proto::rsocket::Window;
use crate::rdma::{Placed, Placement};
use crate::sys::verbs::{Lent, UserMemory};
use crate::sys::{Errno, Result};

/// A shorter write is copied, which is over sooner than waiting for the device.
const LEAST_LOAN: usize = 1024;
/// Every device takes a message of this size.
const MAX_LOAN: usize = 8 << 20;

pub struct Mapping {
    lent: Lent,
    /// Its place in the peer's table.
    slot: Option<usize>,
    /// It has been unmapped, and goes once this has passed.
    fence: Option<u64>,
}

impl Inner {
    fn registered(&self, data: &[u8]) -> Option<Region> {
        let address = data.as_ptr().expose_provenance();
        let holds = |memory: UserMemory| {
            address.checked_sub(memory.address()).is_some_and(|skip| skip + data.len() <= memory.size())
        };
        let mapping =
            self.mappings.iter().find(|mapping| mapping.fence.is_none() && holds(mapping.lent.memory()))?;
        Some(Region { addr: address as u64, key: mapping.lent.local_key(), len: data.len() as u32 })
    }
}

impl Placement for Connection {
    fn map(&self, memory: UserMemory, offset: u64) -> Result<()> {
        let lent = Lent::new(&self.domain, memory)?;
        self.update(|inner| {
            let (stream, mut slot) = (inner.stream.rsocket().ok_or(Errno::OPNOTSUPP)?, None);
            if memory.is_writable() {
                let mut is_free = vec![true; stream.iomap_slots()];
                inner
                    .mappings
                    .iter()
                    .filter_map(|mapping| mapping.slot)
                    .for_each(|slot| is_free[slot] = false);
                let len = memory.size().try_into().map_err(|_| Errno::INVAL)?;
                let window = Window {
                    offset,
                    region: Region { addr: memory.address() as u64, key: lent.remote_key(), len },
                };
                let free = is_free.iter().position(|is_free| *is_free);
                slot = Some(free.filter(|slot| stream.publish(*slot, window)).ok_or(Errno::NOMEM)?);
            }
            inner.mappings.push(Mapping { lent, slot, fence: None });
            Ok(())
        })
    }

    fn unmap(&self, address: usize, len: usize) -> Result<u64> {
        self.update(|inner| {
            let is_meant = |mapping: &&mut Mapping| {
                mapping.fence.is_none()
                    && (mapping.lent.memory().address(), mapping.lent.memory().size()) == (address, len)
            };
            let (mapping, stream) =
                inner.mappings.iter_mut().find(is_meant).zip(inner.stream.rsocket()).ok_or(Errno::INVAL)?;
            Ok(*mapping.fence.insert(mapping.slot.map_or(0, |slot| stream.withdraw(slot))))
        })
    }

    fn release(&self, fence: u64, is_late: bool) -> bool {
        let mut inner = self.inner.lock();
        let has_passed = is_late || inner.stream.rsocket().is_none_or(|stream| stream.has_passed(fence));
        inner.mappings.retain(|mapping| !has_passed || mapping.fence != Some(fence));
        inner.is_awaited |= !has_passed;
        has_passed
    }

    fn place(&self, data: &[u8], offset: u64) -> Result<Placed> {
        self.update(|inner| {
            let target =
                inner.stream.rsocket().ok_or(Errno::OPNOTSUPP)?.find_window(offset).ok_or(Errno::INVAL)?;
            let data = &data[..data.len().min(target.len as usize).min(MAX_LOAN)];
            let source = inner.registered(data).filter(|_| data.len() >= LEAST_LOAN);
            let stream = inner.stream.rsocket().ok_or(Errno::OPNOTSUPP)?;
            let placed = match source.and_then(|source| stream.lend(source, target)) {
                Some(loan) => Placed { len: data.len(), loan: Some(loan) },
                None => Placed { len: stream.place(data, target), loan: None },
            };
            inner.is_awaited |= placed.len == 0;
            self.card.count(true, placed.len);
            Ok(placed)
        })
    }

    fn is_back(&self, loan: u64) -> Result<bool> {
        let mut inner = self.inner.lock();
        let is_back = inner.stream.rsocket().is_some_and(|stream| stream.is_back(loan));
        inner.is_awaited |= !is_back;
        if is_back || inner.stream.peer().reads() { Ok(is_back) } else { Err(Errno::CONNRESET) }
    }
}
