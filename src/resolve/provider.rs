//! What the core asks of a provider.

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use super::{Address, Device, Failure, Port};
use crate::proto::route::Path;

/// A provider's own data for a device, a port or an endpoint. It is dropped when that closes: endpoints before
/// their port, and ports before their device. A lookup that is under way keeps its endpoint's.
pub type State = Arc<dyn Any + Send + Sync>;

/// One partition of an active port, and the addresses that it has.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Endpoint {
    /// Its device, with all its ports.
    pub device: Arc<Device>,
    /// Its port.
    pub port: Port,
    /// Its partition key.
    pub pkey: u16,
    /// IP addresses, and names from the address file.
    pub addresses: Vec<Address>,
    /// The provider that is asked last.
    pub provider: String,
}

/// One question to a provider.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Lookup<'a> {
    /// Where the path starts.
    pub endpoint: &'a Endpoint,
    /// As the client or the routing table named it.
    pub source: Option<&'a Address>,
    /// Where it leads.
    pub destination: &'a Address,
    /// How long the provider may block. With zero it must not.
    pub timeout: Duration,
}

/// What a provider knows.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Found {
    /// The answer.
    Path(Path),
    /// Another name for the destination, about which the next provider is asked.
    Alias(Address),
}

/// A source of paths. The providers that serve a port are asked in turn, until one has a path or fails with
/// anything but [`Failure::NoData`]. Only `resolve` may block, or be called on several threads at once.
#[allow(unused_variables)]
pub trait Provider: Send + Sync {
    /// For listings.
    fn name(&self) -> &str;

    /// Whether it has anything to say about this port.
    fn serves(&self, port: &Port) -> bool;

    /// The first port that it serves on this device has come up.
    fn open_device(&self, device: &Device) -> State {
        Arc::new(())
    }

    /// A port has become active. It is closed and opened again when its LID or its partitions change.
    fn open_port(&self, device: &State, port: &Port) -> State {
        Arc::new(())
    }

    /// A partition is about to get its first address.
    fn open_endpoint(&self, port: &State, pkey: u16) -> State {
        Arc::new(())
    }

    /// An endpoint has a new address.
    fn add_address(&self, endpoint: &State, address: &Address) {}

    /// It has lost one. All are removed before it closes.
    fn remove_address(&self, endpoint: &State, address: &Address) {}

    /// The subnet manager wants its clients to register again.
    fn handle_reregister(&self, port: &State) {}

    /// Finds a path.
    fn resolve(&self, endpoint: &State, lookup: &Lookup<'_>) -> Result<Found, Failure>;
}
