//! Keeps the list of devices, ports, endpoints and addresses, with each provider's state for them. It does no I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use super::fabric::Fabric;
use super::network;
use super::{Address, Device, Endpoint, LocalName, Port, Provider, State};
use crate::sys::netlink::route::Network;

/// Each provider's index in [`Core::providers`], with its state.
type States = Vec<(usize, State)>;
/// The addresses in each partition, by its key.
type Partitions = BTreeMap<u16, BTreeSet<Address>>;

/// An endpoint, with the providers' states and its counters. A lookup holds a clone while it runs.
#[derive(Clone)]
pub struct OpenEndpoint {
    pub endpoint: Arc<Endpoint>,
    pub states: States,
    pub counters: Arc<[AtomicU64; 7]>,
}

struct OpenPort {
    /// This field comes first, so that the endpoints are dropped before the port's own states.
    endpoints: BTreeMap<u16, OpenEndpoint>,
    states: States,
    guid: u64,
    port: Port,
}

pub struct Core {
    pub providers: Arc<[Box<dyn Provider>]>,
    names: Vec<LocalName>,
    /// The ports, by device name and port number. This field comes before `devices`, so that ports are dropped first.
    ports: BTreeMap<(String, u8), OpenPort>,
    devices: BTreeMap<(String, usize), State>,
}

/// Lists a port's addresses by partition key. On RoCE, a GID counts only if its interface has that IP address.
fn addresses(device: &Device, port: &Port, network: &Network, names: &[LocalName]) -> Partitions {
    let mut partitions = Partitions::new();
    let mut add = |pkey, address| _ = partitions.entry(pkey).or_default().insert(address);
    // This finds the port's own key for a partition, whose membership bit may differ. `None` means the first.
    let own_pkey = |wanted: Option<u16>| match wanted {
        Some(wanted) => port.pkeys.iter().copied().find(|own| (own ^ wanted) & 0x7FFF == 0),
        None => Some(port.pkeys.first().copied().unwrap_or(0xFFFF)),
    };
    if port.is_ethernet {
        for entry in &port.gids {
            let ip = IpAddr::from(entry.gid).to_canonical();
            if let Some(pkey) = own_pkey(None)
                && network.addresses_of(entry.link).any(|own| own == ip)
            {
                add(pkey, ip.into());
            }
        }
    } else {
        for link in network.links.iter().filter(|link| link.is_ipoib) {
            let is_on_port =
                network::ipoib_gid(&link.hardware).is_some_and(|gid| port.gid_index(gid).is_some());
            // An IPoIB broadcast address holds the partition key.
            let pkey = link.broadcast.get(8..10).map(|pkey| u16::from_be_bytes([pkey[0], pkey[1]]));
            if is_on_port && let Some(pkey) = own_pkey(pkey) {
                for ip in network.addresses_of(link.index) {
                    add(pkey, ip.into());
                }
            }
        }
    }
    for name in names {
        if name.device.eq_ignore_ascii_case(&device.name)
            && name.port == port.number
            && let Some(pkey) = own_pkey(name.pkey)
        {
            add(pkey, name.address.clone());
        }
    }
    partitions
}

impl Core {
    pub fn new(providers: Vec<Box<dyn Provider>>, names: Vec<LocalName>) -> Self {
        Self { providers: providers.into(), names, ports: BTreeMap::new(), devices: BTreeMap::new() }
    }

    pub fn endpoints(&self) -> impl Iterator<Item = &OpenEndpoint> {
        self.ports.values().flat_map(|port| port.endpoints.values())
    }

    pub fn port(&self, guid: u64, number: u8) -> Option<&Port> {
        self.ports
            .values()
            .find(|open| (open.guid, open.port.number) == (guid, number))
            .map(|open| &open.port)
    }

    pub fn handle_reregister(&self, device: String, port: u8) {
        let Some(open) = self.ports.get(&(device, port)) else { return };
        for (index, state) in &open.states {
            self.providers[*index].handle_reregister(state);
        }
    }

    /// Updates the list to match a snapshot of the fabric, and tells the providers of each difference.
    pub fn apply(&mut self, fabric: &Fabric) {
        for (key, mut open) in std::mem::take(&mut self.ports) {
            let device =
                fabric.devices.iter().find(|device| device.name == key.0 && device.guid == open.guid);
            let is_same = |port: &Port| {
                port.is_active
                    && (port.number, port.lid, &port.pkeys) == (key.1, open.port.lid, &open.port.pkeys)
            };
            if device.is_some_and(|device| device.ports.iter().any(is_same)) {
                self.ports.insert(key, open);
            } else {
                self.set_addresses(&mut open, &Arc::default(), BTreeMap::new());
            }
        }
        self.devices.retain(|(name, provider), _| {
            self.ports
                .iter()
                .any(|(key, open)| key.0 == *name && open.states.iter().any(|state| state.0 == *provider))
        });
        for device in fabric.devices.iter().cloned().map(Arc::new) {
            for port in device.ports.iter().filter(|port| port.is_active) {
                let key = (device.name.clone(), port.number);
                let mut open = self.ports.remove(&key).unwrap_or_else(|| self.open_port(&device, port));
                open.port = port.clone();
                self.set_addresses(
                    &mut open,
                    &device,
                    addresses(&device, port, &fabric.network, &self.names),
                );
                self.ports.insert(key, open);
            }
        }
    }

    fn open_port(&mut self, device: &Device, port: &Port) -> OpenPort {
        let serving = self.providers.iter().enumerate().filter(|(_, provider)| provider.serves(port));
        let states = serving.map(|(index, provider)| {
            let state = self
                .devices
                .entry((device.name.clone(), index))
                .or_insert_with(|| provider.open_device(device));
            (index, provider.open_port(state, port))
        });
        OpenPort {
            endpoints: BTreeMap::new(),
            states: states.collect(),
            guid: device.guid,
            port: port.clone(),
        }
    }

    /// Opens, updates and closes a port's endpoints until they have exactly the addresses in `wanted`.
    fn set_addresses(&self, port: &mut OpenPort, device: &Arc<Device>, wanted: Partitions) {
        port.endpoints.retain(|pkey, open| {
            let is_gone = |address: &&Address| !wanted.get(pkey).is_some_and(|all| all.contains(*address));
            for address in open.endpoint.addresses.iter().filter(is_gone) {
                for (index, state) in &open.states {
                    self.providers[*index].remove_address(state, address);
                }
            }
            wanted.contains_key(pkey)
        });
        for (pkey, addresses) in wanted {
            let old = port.endpoints.remove(&pkey);
            let (states, counters, known) = match &old {
                Some(old) => (old.states.clone(), old.counters.clone(), &old.endpoint.addresses[..]),
                None => {
                    let open = |(index, state): &(usize, State)| {
                        (*index, self.providers[*index].open_endpoint(state, pkey))
                    };
                    (port.states.iter().map(open).collect(), Arc::default(), &[][..])
                }
            };
            for address in addresses.iter().filter(|address| known.binary_search(address).is_err()) {
                for (index, state) in &states {
                    self.providers[*index].add_address(state, address);
                }
            }
            let endpoint = Endpoint {
                device: device.clone(),
                port: port.port.clone(),
                pkey,
                addresses: addresses.into_iter().collect(),
                provider: states.last().map_or("none", |(index, _)| self.providers[*index].name()).into(),
            };
            port.endpoints.insert(pkey, OpenEndpoint { endpoint: endpoint.into(), states, counters });
        }
    }
}
