//! The devices, ports, endpoints and addresses, and the providers' states for each. It does no I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use super::fabric::Fabric;
use super::network;
use super::{Address, Device, Endpoint, LocalName, Port, Provider, State};
use crate::sys::netlink::route::Network;

/// Providers, by their place in the core's list, with their states.
type States = Vec<(usize, State)>;

/// An endpoint as a lookup holds it.
#[derive(Clone)]
pub struct Open {
    pub endpoint: Arc<Endpoint>,
    pub states: States,
    pub counters: Arc<[AtomicU64; 7]>,
}

struct OpenPort {
    /// Declared first, so that they close before the port.
    endpoints: BTreeMap<u16, Open>,
    states: States,
    guid: u64,
    port: Port,
}

pub struct Core {
    pub providers: Arc<[Box<dyn Provider>]>,
    names: Vec<LocalName>,
    /// By device name and number. Declared before the devices, likewise.
    ports: BTreeMap<(String, u8), OpenPort>,
    devices: BTreeMap<(String, usize), State>,
}

/// The partitions of a port that have addresses. On RoCE those are its GIDs that are an interface's address too.
fn addresses(
    device: &Device,
    port: &Port,
    network: &Network,
    names: &[LocalName],
) -> BTreeMap<u16, BTreeSet<Address>> {
    let (mut all, first) =
        (BTreeMap::<u16, BTreeSet<Address>>::new(), port.pkeys.first().copied().unwrap_or(0xFFFF));
    let own = |pkey: u16| port.pkeys.iter().copied().find(|own| (own ^ pkey) & 0x7FFF == 0);
    for entry in port.gids.iter().filter(|_| port.is_ethernet) {
        let ip = IpAddr::from(entry.gid).to_canonical();
        if network.addresses_of(entry.link).any(|own| own == ip) {
            all.entry(first).or_default().insert(ip.into());
        }
    }
    for link in network.links.iter().filter(|link| link.is_ipoib && !port.is_ethernet) {
        let is_ours = network::ipoib_gid(&link.hardware).is_some_and(|gid| port.gid_index(gid).is_some());
        // The broadcast address holds the partition.
        let pkey =
            link.broadcast.get(8..10).map_or(Some(first), |pkey| own(u16::from_be_bytes([pkey[0], pkey[1]])));
        for (pkey, ip) in
            network.addresses_of(link.index).filter(|_| is_ours).filter_map(|ip| Some((pkey?, ip)))
        {
            all.entry(pkey).or_default().insert(ip.into());
        }
    }
    for name in
        names.iter().filter(|name| name.device.eq_ignore_ascii_case(&device.name) && name.port == port.number)
    {
        name.pkey
            .map_or(Some(first), own)
            .map(|pkey| all.entry(pkey).or_default().insert(name.address.clone()));
    }
    all
}

impl Core {
    pub fn new(providers: Vec<Box<dyn Provider>>, names: Vec<LocalName>) -> Self {
        Self { providers: providers.into(), names, ports: BTreeMap::new(), devices: BTreeMap::new() }
    }

    pub fn endpoints(&self) -> impl Iterator<Item = &Open> {
        self.ports.values().flat_map(|port| port.endpoints.values())
    }

    pub fn port(&self, guid: u64, number: u8) -> Option<&Port> {
        self.ports
            .values()
            .find(|open| (open.guid, open.port.number) == (guid, number))
            .map(|open| &open.port)
    }

    pub fn handle_reregister(&self, device: String, port: u8) {
        let states = self.ports.get(&(device, port)).into_iter().flat_map(|open| &open.states);
        states.for_each(|(provider, state)| self.providers[*provider].handle_reregister(state));
    }

    /// Brings everything in line with the fabric, and tells the providers of each difference.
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

    fn set_addresses(
        &self,
        port: &mut OpenPort,
        device: &Arc<Device>,
        wanted: BTreeMap<u16, BTreeSet<Address>>,
    ) {
        let tell = |states: &States, tell: &dyn Fn(&dyn Provider, &State)| {
            states.iter().for_each(|(index, state)| tell(&*self.providers[*index], state))
        };
        port.endpoints.retain(|pkey, open| {
            for address in open
                .endpoint
                .addresses
                .iter()
                .filter(|address| !wanted.get(pkey).is_some_and(|all| all.contains(address)))
            {
                tell(&open.states, &|provider, state| provider.remove_address(state, address));
            }
            wanted.contains_key(pkey)
        });
        for (pkey, addresses) in wanted {
            let old = port.endpoints.remove(&pkey);
            let open = || {
                port.states
                    .iter()
                    .map(|(index, state)| (*index, self.providers[*index].open_endpoint(state, pkey)))
                    .collect()
            };
            let (states, counters) = old
                .as_ref()
                .map_or_else(|| (open(), Arc::default()), |old| (old.states.clone(), old.counters.clone()));
            for address in addresses.iter().filter(|address| {
                old.as_ref().is_none_or(|old| old.endpoint.addresses.binary_search(address).is_err())
            }) {
                tell(&states, &|provider, state| provider.add_address(state, address));
            }
            let provider = states.last().map_or("none", |(index, _)| self.providers[*index].name()).into();
            let endpoint = Endpoint {
                device: device.clone(),
                port: port.port.clone(),
                pkey,
                addresses: addresses.into_iter().collect(),
                provider,
            };
            port.endpoints.insert(pkey, Open { endpoint: endpoint.into(), states, counters });
        }
    }
}

impl Endpoint {
    /// Whether this is one of its addresses, or its port's GID or LID.
    pub fn has(&self, address: &Address) -> bool {
        match address {
            Address::Gid(gid) => self.port.gid_index(gid).is_some(),
            Address::Lid(lid) => self.port.lid == *lid,
            _ => self.addresses.contains(address),
        }
    }
}
