//! The settings of one process, and what they decide for a connection.

use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::filter::{self, Filter};
use super::{Origin, PathPolicy, Rule, Subnet, Transport};
use crate::sys::{Errno, files};

/// Where the site key is for users who have none of their own, as services usually do not.
pub const SYSTEM_KEY: &str = "/etc/rsock/key";

/// The settings of one process.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Settings {
    /// What the preload does with TCP sockets for which there is no rule.
    pub transport: Transport,
    /// What `rsocket` makes: `Rsocket` for native connections, or `Auto` for TCP connections with lanes.
    pub c_api: Transport,
    /// Report each busy connection that stays on TCP; on a native transport, fail it.
    pub strict: bool,
    /// Print each connection's path on standard error.
    pub log: bool,
    /// The longest that a waiting thread polls before it sleeps. It costs CPU time and saves a wake-up.
    pub spin: Duration,
    /// How long a connect that may fall back waits for an RDMA answer.
    pub connect_timeout: Duration,
    /// How busy a connection must be to get a lane: each call counts 1, and so does each 8 KiB.
    pub upgrade_after: u64,
    /// Peers in these subnets need no key for an RDMA lane.
    pub trusted: Vec<Subnet>,
    /// Peers in these subnets may get an RDMA lane, as those that are on-link or have private addresses may.
    pub rdma_subnets: Vec<Subnet>,
    /// The ports on which a client waits for control connections, in place of its connections' own ports.
    pub control_ports: Option<RangeInclusive<u16>>,
    /// The path that the settings name for the site key, or else the user's own, if there is a home folder to keep it
    /// in. See [`Self::key_path`].
    pub key_file: Option<PathBuf>,
    /// Put the preload and its settings back into an environment that a program has cleared for its child.
    pub keep_preload: bool,
    /// For each question, the first matching rule that answers it counts. The user's rules come before the system's.
    pub rules: Vec<Rule>,
    /// The files that were read.
    pub files: Vec<PathBuf>,
    pub(crate) sizes: Sizes,
    /// Whether to use stock's scheme for servers that accept and then fork.
    pub(crate) fork_scheme: bool,
    pub(super) filters: Vec<Filter>,
    pub(super) origins: Vec<(&'static str, Origin)>,
    /// The program for which these settings were read, in lower case. `None` if they are for every program.
    pub(super) program: Option<String>,
    /// Every transport that a TCP connection could get. It is worked out in advance if `program` is set.
    pub(super) usable: Option<Vec<Transport>>,
}

/// The queue and buffer sizes of a native connection, unless the program sets others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Sizes {
    pub send_queue: u16,
    pub receive_queue: u16,
    pub inline: u16,
    pub iomap_size: u16,
    /// The most bytes of pinned memory to which the send ring may grow. `receive_buffer` limits the receive buffers
    /// likewise.
    pub send_buffer: usize,
    pub receive_buffer: usize,
}

impl Sizes {
    pub const DEFAULT: Self = Self {
        send_queue: 384,
        receive_queue: 384,
        inline: 64,
        iomap_size: 0,
        send_buffer: 256 << 10,
        receive_buffer: 1 << 20,
    };
    pub const MAX_QUEUE: u32 = 65534;
    pub const MAX_BUFFER: usize = 64 << 20;

    /// The size to which the send ring really grows, which is a power of two.
    pub fn send_ring(&self) -> usize {
        1 << self.send_buffer.max(1).ilog2()
    }
}

impl Settings {
    pub(super) const DEFAULT: Self = Self {
        transport: Transport::Auto,
        c_api: Transport::Rsocket,
        strict: false,
        log: false,
        spin: Duration::from_micros(50),
        connect_timeout: Duration::from_secs(2),
        upgrade_after: 32,
        trusted: Vec::new(),
        rdma_subnets: Vec::new(),
        control_ports: None,
        key_file: None,
        keep_preload: false,
        rules: Vec::new(),
        files: Vec::new(),
        sizes: Sizes::DEFAULT,
        fork_scheme: false,
        filters: Vec::new(),
        origins: Vec::new(),
        program: None,
        usable: None,
    };

    /// The file of the site key. Unless the settings name one, [`SYSTEM_KEY`] stands in for a user's that does not exist.
    pub fn key_path(&self) -> Option<&Path> {
        let (own, system) = (self.key_file.as_deref(), Path::new(SYSTEM_KEY));
        let is_named = self.origins.iter().any(|(key, _)| *key == "key_file");
        // A folder that this user may not search is taken to hold the key, or they would be given a second one.
        let has_system_key = || matches!(files::status(system).map(drop), Ok(()) | Err(Errno::ACCESS));
        let has_own_key = || own.is_some_and(|path| files::status(path).is_ok());
        if !is_named && !has_own_key() && has_system_key() { Some(system) } else { own }
    }

    pub(crate) fn trusts(&self, peer: IpAddr) -> bool {
        self.trusted.iter().any(|subnet| subnet.contains(peer))
    }

    /// Keeps only the rules for the program of this name.
    pub fn for_program(mut self, name: &str) -> Self {
        let name = name.to_lowercase();
        self.rules.retain(|rule| rule.is_for(&name));
        let from_stock = if self.transport == Transport::Rsocket {
            filter::rules(&self.filters, &name)
        } else {
            Vec::new()
        };
        self.rules.extend(from_stock);
        self
    }

    /// The first rule that matches and names a transport.
    fn choosing_rule(&self, is_udp: bool, address: IpAddr, port: u16) -> Option<&Rule> {
        self.rules
            .iter()
            .find(|rule| rule.is_udp == is_udp && rule.transport.is_some() && rule.matches(address, port))
    }

    fn first_choice(&self, is_udp: bool, address: IpAddr, port: u16) -> Option<Transport> {
        self.choosing_rule(is_udp, address, port)?.transport
    }

    /// The transport of a TCP connection with this peer, or a listener at this address. The port is the server's.
    pub fn transport_for(&self, address: IpAddr, port: u16) -> Transport {
        self.first_choice(false, address, port).unwrap_or(self.transport)
    }

    /// Whether the rule that chooses a TCP connection's transport names its port.
    pub(crate) fn names_port(&self, address: IpAddr, port: u16) -> bool {
        self.choosing_rule(false, address, port).is_some_and(|rule| rule.ports.is_some())
    }

    /// Whether some TCP connection could get a transport of this kind.
    pub fn may_use(&self, is_wanted: fn(Transport) -> bool) -> bool {
        match &self.usable {
            Some(usable) => usable.iter().copied().any(is_wanted),
            None => self.usable_transports().into_iter().any(is_wanted),
        }
    }

    pub(super) fn usable_transports(&self) -> Vec<Transport> {
        let mut usable = Vec::new();
        for rule in self.rules.iter().filter(|rule| !rule.is_udp) {
            let Some(transport) = rule.transport else { continue };
            if !usable.contains(&transport) {
                usable.push(transport);
            }
            // A rule that matches every connection hides all that follows it.
            if rule.address.is_none() && rule.ports.is_none() {
                return usable;
            }
        }
        usable.push(self.transport);
        usable
    }

    /// Whether a rule lets an RDMA lane go around IPsec or a TCP signature. The port is the server's.
    pub(crate) fn may_bypass_protection(&self, peer: IpAddr, port: u16) -> bool {
        let mut matching = self.rules.iter().filter(|rule| !rule.is_udp && rule.matches(peer, port));
        matching.find_map(|rule| rule.bypass_protection).unwrap_or(false)
    }

    pub(crate) fn has_udp_rules(&self) -> bool {
        self.rules.iter().any(|rule| rule.is_udp && rule.transport == Some(Transport::Rsocket))
    }

    pub(crate) fn names_udp(&self, address: IpAddr, port: u16) -> bool {
        self.first_choice(true, address, port) == Some(Transport::Rsocket)
    }

    /// The traffic class and MTU that rules give the paths to `peer`.
    pub fn path_policy(&self, peer: IpAddr) -> PathPolicy {
        let policies = self.rules.iter().filter(|rule| rule.matches(peer, 0)).map(|rule| rule.path);
        policies.fold(PathPolicy::default(), |first, next| PathPolicy {
            traffic_class: first.traffic_class.or(next.traffic_class),
            mtu: first.mtu.or(next.mtu),
        })
    }
}
