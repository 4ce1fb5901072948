//! Where a connection runs: its device, addresses and paths.

use std::net::SocketAddr;

use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::proto::route::{EXACTLY, Path, Route};
use crate::sys::Result;
use crate::sys::rdmacm::{self, Id, PathRecord};
use crate::sys::sockaddr::{self, RawAddress};
use crate::sys::verbs::DeviceName;

/// It consists of plain bytes, so that it can be passed to a worker process.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Endpoints {
    pub device: DeviceName,
    local: RawAddress,
    peer: RawAddress,
    path_count: u64,
    /// The kernel keeps a primary and an alternate path at most.
    paths: [Path; 2],
}

impl Endpoints {
    pub fn of(id: &Id) -> Result<Self> {
        let (local, peer) = (id.local_address()?.into(), id.peer_address()?.into());
        let mut endpoints = Self { device: id.device_name()?, local, peer, ..Self::new_zeroed() };
        for (path, record) in endpoints.paths.iter_mut().zip(id.paths()) {
            *path = to_path(&record);
            endpoints.path_count += 1;
        }
        Ok(endpoints)
    }

    pub fn local(&self) -> SocketAddr {
        self.local.parse().unwrap_or(sockaddr::wildcard(false, 0))
    }

    pub fn peer(&self) -> SocketAddr {
        self.peer.parse().unwrap_or(sockaddr::wildcard(false, 0))
    }

    pub fn route(&self) -> Route {
        Route(self.paths.iter().take(self.path_count as usize).copied().collect())
    }

    /// Whether a listener at this address may take the request. The kernel treats a loopback address like a
    /// wildcard, and would let the whole fabric in. So such a listener takes only requests whose source GID is
    /// their destination's. A peer can claim any address, but not any GID.
    pub fn may_reach(&self, listener: SocketAddr) -> bool {
        !listener.ip().is_loopback() || (self.path_count > 0 && self.paths[0].dgid == self.paths[0].sgid)
    }
}

/// librdmacm keeps the kernel's path flags in the record's preference field.
fn to_path(record: &PathRecord) -> Path {
    let (dgid, sgid) = rdmacm::gids(record);
    Path {
        flags: u32::from(record.preference).into(),
        dgid,
        sgid,
        dlid: u16::from_be(record.dlid).into(),
        slid: u16::from_be(record.slid).into(),
        flow_label_hop_limit: (u32::from_be(record.flow_label) << 8 | u32::from(record.hop_limit)).into(),
        traffic_class: record.traffic_class,
        reversible_count: u8::from(record.reversible != 0) << 7 | 1,
        pkey: u16::from_be(record.pkey).into(),
        service_level: u16::from(record.sl).into(),
        mtu: EXACTLY | record.mtu,
        rate: EXACTLY | record.rate,
        lifetime: EXACTLY | record.packet_life_time,
        ..Path::new_zeroed()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_field_has_its_place_and_byte_order() {
        let mut record = PathRecord {
            dlid: 0x0102_u16.to_be(),
            slid: 0x0304_u16.to_be(),
            flow_label: 0x0A_BCDE_u32.to_be(),
            hop_limit: 0x40,
            traffic_class: 0x11,
            reversible: 1,
            pkey: 0x8001_u16.to_be(),
            sl: 5,
            mtu: 4,
            rate: 7,
            packet_life_time: 18,
            preference: 0x2B,
            ..PathRecord::default()
        };
        record.dgid.raw = std::array::from_fn(|i| 0xD0 + i as u8);
        record.sgid.raw = std::array::from_fn(|i| 0x50 + i as u8);
        let expected = [
            &0x2B_u32.to_ne_bytes()[..],
            &[0; 12],
            &(0xD0..0xE0).collect::<Vec<u8>>(),
            &(0x50..0x60).collect::<Vec<u8>>(),
            &[1, 2, 3, 4, 0x0A, 0xBC, 0xDE, 0x40, 0x11, 0x81, 0x80, 0x01, 0, 5, 0x84, 0x87, 0x92],
            &[0; 7],
        ];
        assert_eq!(to_path(&record).as_bytes(), expected.concat());
    }
}
