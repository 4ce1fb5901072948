//! A range of IP addresses.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

/// `ADDRESS/LENGTH`, or one address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Subnet {
    address: IpAddr,
    length: u32,
}

/// Returns the address aligned to the top of 128 bits, and its width in bits.
fn bits(address: IpAddr) -> (u128, u32) {
    match address {
        IpAddr::V4(ip) => (u128::from(ip.to_bits()) << 96, 32),
        IpAddr::V6(ip) => (ip.to_bits(), 128),
    }
}

impl Subnet {
    /// The subnet that holds every address of the same family as `address`.
    pub(super) fn family_of(address: IpAddr) -> Self {
        Self { address, length: 0 }
    }

    /// Whether the address, which may be v4-mapped, is in the range.
    pub fn contains(&self, address: IpAddr) -> bool {
        let (own, other) = (bits(self.address), bits(address.to_canonical()));
        own.1 == other.1 && (own.0 ^ other.0).leading_zeros() >= self.length
    }
}

impl FromStr for Subnet {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const EXPECTED: &str = "expected a subnet such as 192.0.2.0/24";
        let (address, length) = text.split_once('/').map_or((text, None), |(ip, length)| (ip, Some(length)));
        let address = address.parse().map_err(|_| EXPECTED)?;
        let most = bits(address).1;
        let length = length.map_or(Some(most), |text| text.parse().ok()).filter(|length| *length <= most);
        Ok(Self { address, length: length.ok_or(EXPECTED)? })
    }
}

impl fmt::Display for Subnet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.address, self.length)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_subnet_holds_its_own_family_and_prefix() {
        let holds = |subnet: &str, ip: &str| subnet.parse::<Subnet>().unwrap().contains(ip.parse().unwrap());
        assert!(holds("192.0.2.0/24", "192.0.2.255") && holds("192.0.2.9/24", "::ffff:192.0.2.1"));
        assert!(holds("0.0.0.0/0", "203.0.113.1") && holds("2001:db8::1", "2001:db8::1"));
        assert!(!holds("192.0.2.0/25", "192.0.2.128") && !holds("192.0.2.1", "192.0.2.0"));
        assert!(!holds("0.0.0.0/0", "2001:db8::1") && !holds("::/0", "192.0.2.1"));
        for text in ["192.0.2.0/33", "192.0.2/24", "192.0.2.0/", "::/129", "host"] {
            assert!(text.parse::<Subnet>().is_err(), "{text}");
        }
    }
}
