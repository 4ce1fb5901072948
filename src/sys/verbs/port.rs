//! What a device says of its ports, and its asynchronous events about them.

use std::os::fd::RawFd;

use super::super::bindings::*;
use super::super::own_fd::opening_own_fds;
use super::super::{Errno, Result, check};
use super::{Context, check_code};

/// One entry of a port's GID table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GidEntry {
    /// Its place in the table, which may have holes.
    pub index: u32,
    /// The GID.
    pub gid: [u8; 16],
    /// Whether it is for RoCE v2.
    pub is_roce_v2: bool,
    /// On RoCE, the index of its network interface.
    pub link: u32,
}

/// A port of a device.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Port {
    /// The port's number, from 1.
    pub number: u8,
    /// Whether it is up.
    pub is_active: bool,
    /// True for RoCE and iWARP, and false for InfiniBand.
    pub is_ethernet: bool,
    /// Its local identifier, which is 0 on Ethernet.
    pub lid: u16,
    /// The most bytes in a packet.
    pub mtu: u32,
    /// Its partitions.
    pub pkeys: Vec<u16>,
    /// Its GIDs.
    pub gids: Vec<GidEntry>,
}

impl Port {
    /// The index of a GID, for RoCE v2 if there is a choice.
    pub fn gid_index(&self, gid: &[u8; 16]) -> Option<u32> {
        self.gids
            .iter()
            .filter(|entry| entry.gid == *gid)
            .min_by_key(|entry| !entry.is_roce_v2)
            .map(|entry| entry.index)
    }
}

impl Context {
    pub fn ports(&self) -> Result<Vec<Port>> {
        // libibverbs reads some of the answers from files.
        opening_own_fds(|| self.query_ports())
    }

    fn query_ports(&self) -> Result<Vec<Port>> {
        let mut ports = Vec::new();
        let mut table_len = 0;
        for number in 1..=self.port_count {
            let mut facts = ibv_port_attr::default();
            // SAFETY: the context is open, and the structure is at least as long as any release writes.
            check_code(unsafe { (self.library()?.ibv_query_port)(self.raw.as_ptr(), number, &mut facts) })?;
            table_len += facts.gid_tbl_len.max(0) as usize;
            let is_ethernet = u32::from(facts.link_layer) == LINK_LAYER_ETHERNET;
            let pkeys = (0..if is_ethernet { 1 } else { facts.pkey_tbl_len })
                .filter_map(|index| self.pkey(number, index));
            ports.push(Port {
                number,
                is_active: facts.state == IBV_PORT_ACTIVE,
                is_ethernet,
                lid: facts.lid,
                mtu: 128 << facts.active_mtu.min(5),
                pkeys: pkeys.filter(|pkey| pkey & 0x7FFF != 0).collect(),
                gids: Vec::new(),
            });
        }
        let query = self.library()?._ibv_query_gid_table.ok_or(Errno::NOSYS)?;
        let mut table = vec![ibv_gid_entry::default(); table_len.max(1)];
        // SAFETY: the context is open, and the table has this many entries of this size.
        let count = unsafe {
            query(self.raw.as_ptr(), table.as_mut_ptr(), table.len(), 0, size_of::<ibv_gid_entry>())
        };
        table.truncate(usize::try_from(count).map_err(|_| Errno::IO)?);
        for entry in table {
            // SAFETY: both members of a GID are 16 plain bytes.
            let (gid, is_roce_v2) = (unsafe { entry.gid.raw }, entry.gid_type == IBV_GID_TYPE_ROCE_V2);
            if let Some(port) = ports.iter_mut().find(|port| u32::from(port.number) == entry.port_num) {
                port.gids.push(GidEntry {
                    index: entry.gid_index,
                    gid,
                    is_roce_v2,
                    link: entry.ndev_ifindex,
                });
            }
        }
        Ok(ports)
    }

    fn pkey(&self, port: u8, index: u16) -> Option<u16> {
        let mut pkey = 0;
        // SAFETY: the context is open.
        let code = unsafe {
            (self.library().ok()?.ibv_query_pkey)(self.raw.as_ptr(), port, index.into(), &mut pkey)
        };
        (code == 0).then_some(u16::from_be(pkey))
    }

    /// A descriptor that is readable when the device has an asynchronous event.
    pub fn async_event_fd(&self) -> RawFd {
        // SAFETY: the context is open.
        unsafe { (*self.raw.as_ptr()).async_fd }
    }

    /// Takes one event, or gives EAGAIN.
    pub fn take_async_event(&self) -> Result<AsyncEvent> {
        let mut event = ibv_async_event::default();
        // SAFETY: the context is open. An event about a port has its number in the union.
        unsafe {
            check((self.library()?.ibv_get_async_event)(self.raw.as_ptr(), &mut event))?;
            (self.library()?.ibv_ack_async_event)(&mut event);
            Ok(match event.event_type {
                IBV_EVENT_DEVICE_FATAL | IBV_EVENT_CQ_ERR => AsyncEvent::Fatal,
                IBV_EVENT_CLIENT_REREGISTER => AsyncEvent::Reregister(event.element.port_num as u8),
                IBV_EVENT_PORT_ACTIVE..=IBV_EVENT_SM_CHANGE | IBV_EVENT_GID_CHANGE => AsyncEvent::PortChange,
                _ => AsyncEvent::Other,
            })
        }
    }
}

/// What a device reports outside its completion queues.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AsyncEvent {
    /// The device, or a completion queue of ours, is of no more use.
    Fatal,
    /// This port's subnet manager asks its clients to register again.
    Reregister(u8),
    /// A port's state, addresses or partitions have changed.
    PortChange,
    Other,
}

const LINK_LAYER_ETHERNET: u32 = 2;
