//! The value of the `RDMA_ROUTE` socket option: a packed array of `struct ibv_path_data`.

use zerocopy::network_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned, native_endian};

/// Size of one record.
pub const PATH_LEN: usize = size_of::<Path>();
/// Most records that a route may hold.
pub const MAX_PATHS: usize = 64;
/// The path flags GMP, primary, outbound and inbound-reverse. The kernel uses the first record that has exactly
/// these.
pub const USABLE: u32 = 0x2B;
/// Selector bits of the MTU, rate and lifetime fields that mean "exactly this value".
pub const EXACTLY: u8 = 0x80;

/// One `struct ibv_path_data`. Only `flags` is in host order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Path {
    pub flags: native_endian::U32,
    pub reserved: [u8; 4],
    pub service_id: U64,
    pub dgid: [u8; 16],
    pub sgid: [u8; 16],
    pub dlid: U16,
    pub slid: U16,
    /// Flow label in bits 27..8, hop limit in bits 7..0.
    pub flow_label_hop_limit: U32,
    pub traffic_class: u8,
    /// Bit 7 says that the path is reversible. The lower bits hold the number of paths.
    pub reversible_count: u8,
    pub pkey: U16,
    pub service_level: U16,
    pub mtu: u8,
    pub rate: u8,
    pub lifetime: u8,
    pub preference: u8,
    pub padding: [u8; 6],
}

impl Path {
    /// Whether the path's rate, which is one of the codes of `enum ib_rate`, is at least 100 Gb/s.
    pub(crate) fn is_100_gbps_or_more(&self) -> bool {
        matches!(self.rate & 0x3F, 10 | 13 | 14 | 16..=18 | 21..)
    }

    /// The flow label.
    pub fn flow_label(&self) -> u32 {
        self.flow_label_hop_limit.get() >> 8 & 0xF_FFFF
    }

    /// The hop limit.
    pub fn hop_limit(&self) -> u8 {
        self.flow_label_hop_limit.get() as u8
    }

    /// The path MTU in bytes, if its code is one of the five defined.
    pub fn mtu_bytes(&self) -> Option<u32> {
        let code = self.mtu & 0x3F;
        (1..=5).contains(&code).then(|| 128 << code)
    }
}

/// Why bytes are not a route that a connect could use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RouteError {
    /// The value is not between 1 and [`MAX_PATHS`] whole records long.
    Length,
    /// No record has the flags [`USABLE`].
    NoUsablePath,
    /// The record that would be used lacks a destination or a valid MTU.
    BadPath,
}

/// Zero or more paths to one peer.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Route(pub Vec<Path>);

impl Route {
    /// Checks a route that a program supplies. The records are kept bit for bit.
    pub fn parse(bytes: &[u8]) -> Result<Self, RouteError> {
        let paths = <[Path]>::ref_from_bytes(bytes).map_err(|_| RouteError::Length)?;
        if !(1..=MAX_PATHS).contains(&paths.len()) {
            return Err(RouteError::Length);
        }
        let used = paths.iter().find(|path| path.flags.get() == USABLE).ok_or(RouteError::NoUsablePath)?;
        if used.mtu_bytes().is_none() || (used.dgid == [0; 16] && used.dlid.get() == 0) {
            return Err(RouteError::BadPath);
        }
        Ok(Self(paths.to_vec()))
    }

    /// The value for `RDMA_ROUTE`.
    pub fn as_bytes(&self) -> &[u8] {
        self.0.as_bytes()
    }

    /// As many whole records as fit in `room` bytes; `None` if that is less than one record.
    pub fn fit(&self, room: usize) -> Option<&[u8]> {
        (room >= PATH_LEN).then(|| self.0[..self.0.len().min(room / PATH_LEN)].as_bytes())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use zerocopy::FromZeros;

    fn path(flags: u32, tag: u8) -> Path {
        Path { flags: flags.into(), dgid: [tag; 16], mtu: EXACTLY | 3, ..Path::new_zeroed() }
    }

    #[test]
    fn several_paths_read_back_in_whole_records() {
        let paths = [path(0x04, 1), path(USABLE, 2), path(0x2D, 3)];
        let bytes = paths.as_bytes();
        let route = Route::parse(bytes).unwrap();
        assert_eq!(PATH_LEN, 72);
        assert_eq!(route.fit(71), None);
        assert_eq!(route.fit(72), Some(&bytes[..72]));
        assert_eq!(route.fit(215), Some(&bytes[..144]));
        assert_eq!(route.fit(4096), Some(bytes));
    }

    #[test]
    fn no_path_reads_as_nothing() {
        assert_eq!(Route::default().fit(72), Some(&[][..]));
        assert_eq!(Route::default().fit(0), None);
    }

    #[test]
    fn unusable_routes_are_refused() {
        let good = path(USABLE, 1);
        assert_eq!(Route::parse(&[]), Err(RouteError::Length));
        assert_eq!(Route::parse(&good.as_bytes()[..71]), Err(RouteError::Length));
        assert_eq!(Route::parse([good; MAX_PATHS + 1].as_bytes()), Err(RouteError::Length));
        assert!(Route::parse([good; MAX_PATHS].as_bytes()).is_ok());
        assert_eq!(Route::parse(path(0x2F, 1).as_bytes()), Err(RouteError::NoUsablePath));
        assert_eq!(Route::parse([path(USABLE, 0), good].as_bytes()), Err(RouteError::BadPath));
        assert_eq!(Route::parse(Path { mtu: EXACTLY | 6, ..good }.as_bytes()), Err(RouteError::BadPath));
    }
}
