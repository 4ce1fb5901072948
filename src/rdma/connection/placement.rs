//! Direct data placement: the regions that a program has mapped on a connection, and its writes to the peer's.

use super::Connection;
use super::state::{Mapping, State};
use crate::proto::queue::{Machine, Region};
use crate::proto::rsocket::Window;
use crate::rdma::stream::{Placed, Placement};
use crate::sys::verbs::{UserMemory, UserRegistration};
use crate::sys::{Errno, Result};

/// A shorter write is copied, which takes less time than waiting for the device to read the program's memory.
const LEAST_ZERO_COPY: usize = 1024;
/// Every device takes a message of this size.
const MAX_WRITE: usize = 8 << 20;

/// The region from which the device can read `data`, if the program has mapped all of it.
fn registered(state: &State, data: &[u8]) -> Option<Region> {
    let address = data.as_ptr().expose_provenance();
    let holds_data = |mapping: &&Mapping| {
        let memory = mapping.registration.memory();
        mapping.fence.is_none()
            && address.checked_sub(memory.address()).is_some_and(|skip| skip + data.len() <= memory.size())
    };
    let mapping = state.mappings.iter().find(holds_data)?;
    Some(Region { addr: address as u64, key: mapping.registration.local_key(), len: data.len() as u32 })
}

impl Placement for Connection {
    fn map(&self, memory: UserMemory, offset: u64) -> Result<()> {
        let registration = UserRegistration::new(&self.domain, memory)?;
        self.update(|state| {
            let stream = state.stream.rsocket().ok_or(Errno::OPNOTSUPP)?;
            let mut slot = None;
            if memory.is_writable() {
                let mut is_free = vec![true; stream.iomap_slots()];
                for used in state.mappings.iter().filter_map(|mapping| mapping.slot) {
                    is_free[used] = false;
                }
                let len = memory.size().try_into().map_err(|_| Errno::INVAL)?;
                let region = Region { addr: memory.address() as u64, key: registration.remote_key(), len };
                let free = is_free.iter().position(|is_free| *is_free).ok_or(Errno::NOMEM)?;
                if !stream.publish(free, Window { offset, region }) {
                    return Err(Errno::NOMEM);
                }
                slot = Some(free);
            }
            state.mappings.push(Mapping { registration, slot, fence: None });
            Ok(())
        })
    }

    fn unmap(&self, address: usize, len: usize) -> Result<u64> {
        self.update(|state| {
            let is_named = |mapping: &&mut Mapping| {
                let memory = mapping.registration.memory();
                mapping.fence.is_none() && memory.address() == address && memory.size() == len
            };
            let mapping = state.mappings.iter_mut().find(is_named).ok_or(Errno::INVAL)?;
            let stream = state.stream.rsocket().ok_or(Errno::INVAL)?;
            let fence = mapping.slot.map_or(0, |slot| stream.withdraw(slot));
            mapping.fence = Some(fence);
            Ok(fence)
        })
    }

    fn release(&self, fence: u64, is_late: bool) -> bool {
        let mut state = self.state.lock();
        let has_passed = is_late || state.stream.rsocket().is_none_or(|stream| stream.has_passed(fence));
        if has_passed {
            state.mappings.retain(|mapping| mapping.fence != Some(fence));
        } else {
            state.wakes_on_completion = true;
        }
        has_passed
    }

    fn place(&self, data: &[u8], offset: u64) -> Result<Placed> {
        self.update(|state| {
            let target =
                state.stream.rsocket().ok_or(Errno::OPNOTSUPP)?.find_window(offset).ok_or(Errno::INVAL)?;
            let data = &data[..data.len().min(target.len as usize).min(MAX_WRITE)];
            let source = registered(state, data).filter(|_| data.len() >= LEAST_ZERO_COPY);
            let stream = state.stream.rsocket().ok_or(Errno::OPNOTSUPP)?;
            let placed = match source.and_then(|source| stream.place_zero_copy(source, target)) {
                Some(number) => Placed { len: data.len(), zero_copy: Some(number) },
                None => Placed { len: stream.place(data, target), zero_copy: None },
            };
            state.wakes_on_completion |= placed.len == 0;
            self.status_row.count(true, placed.len);
            Ok(placed)
        })
    }

    fn is_write_complete(&self, number: u64) -> Result<bool> {
        let mut state = self.state.lock();
        let is_complete = state.stream.rsocket().is_some_and(|stream| stream.is_zero_copy_complete(number));
        state.wakes_on_completion |= !is_complete;
        if is_complete || state.stream.peer().reads() { Ok(is_complete) } else { Err(Errno::CONNRESET) }
    }
}
