//! Counts the kernel's IPsec policies, for `rsock doctor`.

use super::{Netlink, attribute};
use crate::sys::Errno;

const XFRM_MSG_GETSPDINFO: u16 = 0x25;
const XFRMA_SPD_INFO: u16 = 1;

/// The number of outgoing policies. Returns `None` if the caller may not ask, which takes CAP_NET_ADMIN.
pub fn outgoing_ipsec_policies() -> Option<u32> {
    let socket = match Netlink::xfrm() {
        // This kernel has no IPsec.
        Err(Errno::PROTONOSUPPORT) => return Some(0),
        socket => socket.ok()?,
    };
    // The request and the reply both start with one word of flags.
    let reply = socket.get(XFRM_MSG_GETSPDINFO, &[0; 4], &[]).ok()?.ok()?;
    // `struct xfrmu_spdinfo` starts with the counts of incoming and of outgoing policies.
    let counts = attribute(reply.get(4..)?, XFRMA_SPD_INFO)?.as_chunks().0;
    Some(u32::from_ne_bytes(*counts.get(1)?))
}
