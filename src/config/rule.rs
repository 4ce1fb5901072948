//! Rules: what to do for some programs, addresses and ports.

use std::fmt;
use std::net::IpAddr;
use std::ops::RangeInclusive;

use super::value::{Parsed, ports, switch};
use super::{Origin, Subnet, Transport};

/// The properties that rules give the RDMA paths to a destination.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PathPolicy {
    /// The IP header's type of service.
    pub traffic_class: Option<u8>,
    /// The most bytes in a packet.
    pub mtu: Option<u32>,
}

/// One `[[rule]]`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rule {
    /// Where the rule was written.
    pub origin: Origin,
    /// The program's name in lower case. A `*` at the end matches anything.
    pub(super) program: Option<String>,
    pub(super) address: Option<Subnet>,
    pub(super) ports: Option<RangeInclusive<u16>>,
    pub(super) is_udp: bool,
    pub(super) transport: Option<Transport>,
    pub(super) path: PathPolicy,
    pub(super) bypass_protection: Option<bool>,
}

impl Rule {
    pub(super) fn new(origin: Origin) -> Self {
        let (program, address, ports, is_udp, transport, path, bypass_protection) = Default::default();
        Self { origin, program, address, ports, is_udp, transport, path, bypass_protection }
    }

    pub(super) fn set(&mut self, key: &str, text: &str) -> Parsed<()> {
        match key {
            "program" if text.is_empty() || text.contains(['/', ',']) => {
                return Err("expected one name, without its folder");
            }
            "program" => self.program = Some(text.to_lowercase()),
            "address" => self.address = Some(text.parse()?),
            "port" => self.ports = Some(ports(text)?),
            "protocol" if text.eq_ignore_ascii_case("tcp") => {}
            "protocol" if text.eq_ignore_ascii_case("udp") => self.is_udp = true,
            "protocol" => return Err("expected tcp or udp"),
            "transport" => self.transport = Some(text.parse()?),
            "bypass_protection" => self.bypass_protection = Some(switch(text)?),
            "traffic_class" => self.path.traffic_class = Some(text.parse().map_err(|_| "expected 0 to 255")?),
            "mtu" => {
                let mtu = text.parse().ok().filter(|mtu| [256, 512, 1024, 2048, 4096].contains(mtu));
                self.path.mtu = Some(mtu.ok_or("expected 256, 512, 1024, 2048 or 4096")?);
            }
            _ => return Err("no such key in a rule; other settings go above the first rule"),
        }
        Ok(())
    }

    pub(super) fn check(&self) -> Parsed<()> {
        let has_policy = self.path != PathPolicy::default();
        if self.transport.is_none() && !has_policy && self.bypass_protection.is_none() {
            Err("it needs a transport, a traffic_class, an mtu or bypass_protection")
        } else if self.is_udp && !matches!(self.transport, Some(Transport::Rsocket | Transport::Tcp)) {
            Err("UDP can only have the transport rsocket, or tcp for the kernel's")
        } else if has_policy && (self.ports.is_some() || self.is_udp) {
            Err("traffic_class and mtu go by address, not by port or protocol")
        } else {
            Ok(())
        }
    }

    pub(super) fn is_for(&self, program: &str) -> bool {
        self.program.as_ref().is_none_or(|name| {
            name.strip_suffix('*').map_or(name == program, |start| program.starts_with(start))
        })
    }

    /// A listener's wildcard address stands for every peer, so it matches any rule that chooses a native transport.
    pub(super) fn matches(&self, address: IpAddr, port: u16) -> bool {
        let is_open = address.is_unspecified() && self.transport.is_some_and(Transport::is_native);
        self.address.is_none_or(|subnet| is_open || subnet.contains(address))
            && self.ports.as_ref().is_none_or(|ports| ports.contains(&port))
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ports = |ports: &RangeInclusive<u16>| match (ports.start(), ports.end()) {
            (first, last) if first == last => format!("port={first}"),
            (first, last) => format!("port={first}-{last}"),
        };
        let words = [
            self.program.as_ref().map(|name| format!("program={}", name.escape_debug())),
            self.address.map(|subnet| format!("address={subnet}")),
            self.ports.as_ref().map(ports),
            self.is_udp.then(|| "protocol=udp".into()),
            self.transport.map(|transport| format!("transport={transport}")),
            self.path.traffic_class.map(|class| format!("traffic_class={class}")),
            self.path.mtu.map(|mtu| format!("mtu={mtu}")),
            self.bypass_protection.map(|bypass| format!("bypass_protection={bypass}")),
        ];
        f.write_str(&words.into_iter().flatten().collect::<Vec<_>>().join(" "))
    }
}
