//! Parses ibacm's address file and hosts file. Letter case does not matter in them.

use std::net::Ipv6Addr;

use super::Address;

/// Where ibacm keeps the names of this host's endpoints.
pub const ADDRESS_FILE: &str = "/etc/rdma/ibacm_addr.cfg";
/// Where it keeps the GIDs of other hosts.
pub const HOSTS_FILE: &str = "/etc/rdma/ibacm_hosts.data";

/// A line of the address file: `name device port pkey`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LocalName {
    /// A name, or an IP address.
    pub address: Address,
    /// The device's name.
    pub device: String,
    /// The port's number.
    pub port: u8,
    /// `None` for the port's first partition.
    pub pkey: Option<u16>,
}

/// Parses the words of each line. Returns the results, and the numbers of the lines that `parse` refused.
fn lines<T>(text: &str, parse: impl Fn(&[&str]) -> Option<T>) -> (Vec<T>, Vec<usize>) {
    let (mut parsed, mut skipped) = (Vec::new(), Vec::new());
    // Files that have been joined have a byte order mark in the middle.
    let text = text.to_lowercase().replace("\r\n", "\n").replace('\u{FEFF}', "");
    for (index, line) in text.split(['\n', '\r']).enumerate() {
        let words: Vec<&str> = line.split_whitespace().take_while(|word| !word.starts_with('#')).collect();
        match parse(&words) {
            Some(item) => parsed.push(item),
            None if words.is_empty() => {}
            None => skipped.push(index + 1),
        }
    }
    (parsed, skipped)
}

/// A comment may follow a line's last word with no space between. A name may hold a `#`.
fn before_comment(word: &str) -> &str {
    word.split_once('#').map_or(word, |(word, _)| word)
}

/// Parses the address file. Returns its entries, and the numbers of the lines that were skipped.
pub fn parse_address_file(text: &str) -> (Vec<LocalName>, Vec<usize>) {
    lines(text, |words| {
        let [name, device, port, pkey] = words.first_chunk()?;
        let pkey = before_comment(pkey);
        let pkey = if pkey == "default" {
            None
        } else {
            Some(u16::from_str_radix(pkey.trim_start_matches("0x"), 16).ok()?)
        };
        Some(LocalName { address: (*name).into(), device: (*device).into(), port: port.parse().ok()?, pkey })
    })
}

pub(super) fn parse_hosts_file(text: &str) -> (Vec<(Address, [u8; 16])>, Vec<usize>) {
    lines(text, |words| {
        words.first_chunk().and_then(|[name, gid]| {
            Some(((*name).into(), before_comment(gid).parse::<Ipv6Addr>().ok()?.octets()))
        })
    })
}
