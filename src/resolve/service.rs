//! The address service. It picks an endpoint, asks the cache and then the providers, and follows the kernel's events.

use std::io;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use libc::{POLLIN, pollfd};

use super::cache::{Cache, CacheEntry, Key, Outcome};
use super::core::{Core, OpenEndpoint};
use super::fabric::Watch;
use super::files::{ADDRESS_FILE, HOSTS_FILE, LocalName, parse_address_file};
use super::provider::{Endpoint, Found, Lookup, Provider};
use super::providers::{Hosts, Infiniband, Roce};
use super::{Address, Answer, Effort, Failure, Port, Query};
use crate::cm::endpoints::Endpoints;
use crate::config::{PathPolicy, read_text, settings};
use crate::proto::route::{Path, Route, USABLE};
use crate::runtime::guard::{self, Guarded};
use crate::runtime::notify::{ANY, Source};
use crate::runtime::progress::{self, Backend, Place, PollSet};
use crate::runtime::{callback, wait};
use crate::sys::process::{self, PerProcess};
use crate::sys::sockaddr::{self, Family};
use crate::sys::{Lock, kernel};

/// The time limit of one lookup, which is long enough for the kernel's three neighbour probes.
const TIMEOUT: Duration = Duration::from_secs(4);

/// ibacm's counters, in its order: errors, resolves, answers of no data, address queries, address cache hits, route
/// queries and route cache hits. A lookup by name is also an address query. rsock has no address cache.
pub type Counters = [u64; 7];
const ERRORS: usize = 0;
const RESOLVES: usize = 1;
const NO_DATA: usize = 2;
const ADDRESS_QUERIES: usize = 3;
const ROUTE_QUERIES: usize = 5;
const ROUTE_HITS: usize = 6;

pub(super) struct Inner {
    pub core: Core,
    pub cache: Cache,
    /// `None` in tests, which bring their own fabric.
    watch: Option<Watch>,
}

impl Inner {
    fn refresh(&mut self) {
        let Some(changes) = self.watch.as_mut().map(Watch::poll) else { return };
        if let Some(fabric) = &changes.fabric {
            self.core.apply(fabric);
            self.cache.flush();
            // The devices to watch may have changed.
            progress::kick();
        }
        for (device, port) in changes.reregistered {
            self.core.handle_reregister(device, port);
        }
    }
}

pub(super) struct Shared {
    pub inner: Lock<Inner>,
    /// Notified when a lookup ends.
    source: Arc<Source>,
    counters: [AtomicU64; 7],
}

/// Finds paths. Any number of threads may use it at once, and those that ask the same thing share one lookup.
pub struct Service(pub(super) Guarded<Arc<Shared>>);

/// Every service of this process. The progress thread handles the kernel's events for them, so that a device can be
/// removed even while the program makes no lookups.
#[derive(Default)]
struct Services {
    all: Lock<Vec<Weak<Shared>>>,
    built_in: OnceLock<Service>,
}

static SERVICES: PerProcess<Services> = PerProcess::new();

impl Services {
    fn alive(&self) -> Vec<Arc<Shared>> {
        let mut all = self.all.lock();
        all.retain(|shared| shared.strong_count() > 0);
        all.iter().filter_map(Weak::upgrade).collect()
    }
}

impl Backend for Services {
    fn drive(&self) {}

    fn arm(&self, _: &mut PollSet) {}

    fn has_connections(&self) -> bool {
        false
    }

    fn is_idle(&self) -> bool {
        true
    }

    fn service(&self, polled: &[pollfd], watch: &mut PollSet) -> Option<Instant> {
        for shared in self.alive() {
            let mut inner = shared.inner.lock();
            if inner
                .watch
                .iter()
                .flat_map(Watch::fds)
                .any(|fd| polled.iter().any(|other| other.fd == fd && other.revents != 0))
            {
                inner.refresh();
            }
            watch.extend(inner.watch.iter().flat_map(Watch::fds).map(|fd| kernel::interest(fd, POLLIN)));
        }
        None
    }

    fn credentials_changed(&self) {
        for shared in self.alive() {
            if let Some(watch) = &mut shared.inner.lock().watch {
                watch.reopen();
            }
        }
    }
}

fn key_of(open: &OpenEndpoint, source: Option<&Address>, destination: &Address) -> Key {
    let Endpoint { device, port, pkey, .. } = &*open.endpoint;
    Key {
        endpoint: (device.guid, port.number, *pkey),
        source: source.cloned(),
        destination: destination.clone(),
    }
}

/// The address from which the kernel would reach this one.
fn routed_source(destination: &Address) -> Option<IpAddr> {
    let Address::Ip(ip) = destination else { return None };
    Some(sockaddr::source_for(sockaddr::wildcard(ip.is_ipv6(), 0), (*ip, 1).into()).ip())
        .filter(|ip| !ip.is_unspecified())
}

/// The endpoint's IP address that is in the path's source GID, or else its first IP address.
fn source_of(endpoint: &Endpoint, path: &Path) -> Option<IpAddr> {
    let in_gid = IpAddr::from(path.sgid).to_canonical();
    if endpoint.has(&Address::Ip(in_gid)) {
        return Some(in_gid);
    }
    endpoint.addresses.iter().find_map(|own| if let Address::Ip(ip) = own { Some(*ip) } else { None })
}

impl Service {
    /// Starts a service. The providers are asked in this order, and `names` name this host's endpoints.
    pub fn new(providers: Vec<Box<dyn Provider>>, names: Vec<LocalName>) -> io::Result<Self> {
        process::follow_forks();
        crate::cm::loading::load();
        let made = guard::within(|| {
            let service = Self::with_watch(Core::new(providers, names), Some(Watch::new()?));
            service.0.inner.lock().refresh();
            SERVICES.get().all.lock().push(Arc::downgrade(&service.0));
            progress::start(Place::Resolve, SERVICES.get()).map(|()| progress::kick()).map(|()| service)
        });
        Ok(made?)
    }

    pub(super) fn with_watch(core: Core, watch: Option<Watch>) -> Self {
        let inner = Lock::new(Inner { core, cache: Cache::default(), watch });
        Self(Guarded::new(Arc::new(Shared { inner, source: Arc::default(), counters: Default::default() })))
    }

    /// The service that this process's sockets use. It has rsock's three providers, the rules of the settings, and
    /// ibacm's two files if they exist.
    pub fn built_in() -> io::Result<&'static Self> {
        if let Some(service) = SERVICES.get().built_in.get() {
            return Ok(service);
        }
        let read = |path: &str| read_text(path.as_ref()).unwrap_or_default();
        let providers: Vec<Box<dyn Provider>> = vec![
            Box::new(Hosts::parse(&read(HOSTS_FILE)).0),
            Box::new(Roce::new(settings())),
            Box::new(Infiniband),
        ];
        let service = Self::new(providers, parse_address_file(&read(ADDRESS_FILE)).0)?;
        Ok(SERVICES.get().built_in.get_or_init(|| service))
    }

    fn with<T: Default>(&self, work: impl FnOnce(&mut Inner) -> T) -> T {
        let look = || {
            let mut inner = self.0.inner.lock();
            inner.refresh();
            Ok(work(&mut inner))
        };
        guard::within(look).unwrap_or_default()
    }

    /// The endpoints of active ports, each with its counters.
    pub fn endpoints(&self) -> Vec<(Arc<Endpoint>, Counters)> {
        let describe = |open: &OpenEndpoint| {
            (open.endpoint.clone(), open.counters.each_ref().map(|count| count.load(Relaxed)))
        };
        self.with(|inner| inner.core.endpoints().map(describe).collect())
    }

    /// The active port with this number, on the device with this GUID.
    pub fn port(&self, guid: u64, number: u8) -> Option<Port> {
        self.with(|inner| inner.core.port(guid, number).cloned())
    }

    /// The counts of all endpoints, those that have gone included.
    pub fn counters(&self) -> Counters {
        self.0.counters.each_ref().map(|count| count.load(Relaxed))
    }

    /// The endpoints that a query may start from, and the source if the routing table chose it.
    fn candidates(&self, query: &Query) -> (Vec<OpenEndpoint>, Option<IpAddr>) {
        let find = |inner: &mut Inner| {
            let routed = if query.source.is_none() { routed_source(&query.destination) } else { None };
            let source = query.source.clone().or(routed.map(Address::Ip));
            let fits = |open: &&OpenEndpoint| {
                [0, open.endpoint.pkey & 0x7FFF].contains(&query.pkey)
                    && source.as_ref().is_none_or(|source| open.endpoint.has(source))
            };
            (inner.core.endpoints().filter(fits).cloned().collect(), routed)
        };
        self.with(find)
    }

    /// Finds a path. It may block for 4 s for each endpoint that it tries, and a name may go to the DNS.
    pub fn resolve(&self, query: &Query) -> Result<Answer, Failure> {
        let (candidates, routed) = self.candidates(query);
        let source = query.source.clone().or(routed.map(Address::Ip));
        let mut result = Err(Failure::SourceAddress);
        let mut last_tried = None;
        for open in &candidates {
            last_tried = Some(open);
            result = self.resolve_from(open, key_of(open, source.as_ref(), &query.destination), query.effort);
            if result.is_ok() {
                break;
            }
        }
        self.0.count(last_tried, RESOLVES);
        if let Err(failure) = result {
            self.0.count(last_tried, if failure == Failure::NoData { NO_DATA } else { ERRORS });
        }
        let path = result?;
        // librdmacm needs a source in the answer whenever its query had none.
        if query.source.is_none() && matches!(query.destination, Address::Ip(_) | Address::Name(_)) {
            Ok(Answer { path, source: routed.or_else(|| source_of(&last_tried?.endpoint, &path)) })
        } else {
            Ok(Answer { path, source: None })
        }
    }

    fn resolve_from(&self, open: &OpenEndpoint, key: Key, effort: Effort) -> Result<Path, Failure> {
        if effort == Effort::Fresh {
            return self.0.ask(open, &key, TIMEOUT);
        }
        let get_or_start = guard::within(|| {
            Ok(self.0.inner.lock().cache.get_or_start(&key, Instant::now(), effort != Effort::NoDelay))
        })
        .map_err(|_| Failure::NotConnected)?;
        let outcome = match (get_or_start?, effort) {
            (CacheEntry::Hit(path), _) => {
                self.0.count(Some(open), ROUTE_HITS);
                return Ok(path);
            }
            (CacheEntry::Started(outcome), Effort::NoDelay) => {
                let (service, open, own_key, own) =
                    (Self(Guarded::new(Arc::clone(&self.0))), open.clone(), key.clone(), outcome.clone());
                let work = move || service.0.finish(&own_key, &own, service.0.ask(&open, &own_key, TIMEOUT));
                let spawned = callback::spawn(std::thread::Builder::new().name("rsock-resolve".into()), work);
                if spawned.is_err() {
                    self.0.finish(&key, &outcome, Err(Failure::Busy));
                }
                return Err(Failure::NoData);
            }
            (CacheEntry::Pending(_), Effort::NoDelay) => return Err(Failure::NoData),
            (CacheEntry::Started(outcome), _) => {
                self.0.finish(&key, &outcome, self.0.ask(open, &key, TIMEOUT));
                outcome
            }
            (CacheEntry::Pending(outcome), _) => outcome,
        };
        let joined = wait::until(Some(4 * TIMEOUT), |turn| {
            turn.watch(&self.0.source);
            Ok(outcome.get().copied())
        });
        joined.unwrap_or(Err(Failure::TimedOut))
    }

    /// The endpoint and the cache key for the path between these two addresses.
    fn endpoint_between(&self, local: SocketAddr, peer: SocketAddr) -> Option<(OpenEndpoint, Key)> {
        let source = Some(local.ip()).filter(|ip| !ip.is_unspecified()).map(Address::from);
        let query = Query { source, ..Query::to(peer.ip()) };
        let (candidates, routed) = self.candidates(&query);
        let open = candidates.into_iter().next().filter(|_| Family::of(peer) != Family::Ib)?;
        let key = key_of(&open, query.source.or(routed.map(Address::Ip)).as_ref(), &query.destination);
        Some((open, key))
    }
}

impl Shared {
    fn count(&self, open: Option<&OpenEndpoint>, counter: usize) {
        self.counters[counter].fetch_add(1, Relaxed);
        if let Some(open) = open {
            open.counters[counter].fetch_add(1, Relaxed);
        }
    }

    fn finish(&self, key: &Key, outcome: &Outcome, result: Result<Path, Failure>) {
        let _ = guard::within(|| {
            self.inner.lock().cache.finish(key, outcome, result, Instant::now());
            self.source.notify(ANY);
            Ok(())
        });
    }

    /// Looks up a path. A name that no provider knows is tried as one of this host's own names, or else through the
    /// DNS.
    fn ask(&self, open: &OpenEndpoint, key: &Key, timeout: Duration) -> Result<Path, Failure> {
        self.count(Some(open), ROUTE_QUERIES);
        let Address::Name(name) = &key.destination else {
            return self.ask_providers(open, key, &key.destination, timeout);
        };
        self.count(Some(open), ADDRESS_QUERIES);
        let mut result = self.ask_providers(open, key, &key.destination, timeout);
        if result == Err(Failure::NoData) {
            let own = |inner: &Inner| {
                inner
                    .core
                    .endpoints()
                    .find(|own| own.endpoint.has(&key.destination))
                    .map(|own| own.endpoint.clone())
            };
            let aliases: Vec<Address> = match guard::within(|| Ok(own(&self.inner.lock()))).ok().flatten() {
                Some(own) => own
                    .addresses
                    .iter()
                    .filter(|address| matches!(address, Address::Ip(_)))
                    .cloned()
                    .chain(own.port.gids.first().map(|entry| Address::Gid(entry.gid)))
                    .collect(),
                None => (&**name, 0)
                    .to_socket_addrs()
                    .into_iter()
                    .flatten()
                    .map(|found| found.ip().into())
                    .collect(),
            };
            for alias in aliases.iter().take(8) {
                result = result.or_else(|_| self.ask_providers(open, key, alias, timeout));
            }
        }
        result
    }

    fn ask_providers(
        &self,
        open: &OpenEndpoint,
        key: &Key,
        destination: &Address,
        timeout: Duration,
    ) -> Result<Path, Failure> {
        let providers = guard::within(|| Ok(self.inner.lock().core.providers.clone()))
            .map_err(|_| Failure::NotConnected)?;
        let mut destination = destination.clone();
        for (index, state) in &open.states {
            let lookup = Lookup {
                endpoint: &open.endpoint,
                source: key.source.as_ref(),
                destination: &destination,
                timeout,
            };
            // A provider's panic becomes a failure, since other threads may be waiting for this lookup.
            let found = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
                providers[*index].resolve(state, &lookup)
            }));
            match found.unwrap_or(Err(Failure::NotConnected)) {
                Ok(Found::Path(path)) => return Ok(path),
                Ok(Found::Alias(alias)) => destination = alias,
                Err(Failure::NoData) => {}
                Err(failure) => return Err(failure),
            }
        }
        Err(Failure::NoData)
    }
}

fn existing() -> Option<&'static Service> {
    SERVICES.existing()?.built_in.get()
}

/// The path that a socket should use in place of the kernel's: one that a rule changes, or a cached InfiniBand path,
/// which the kernel would be slow to find. Otherwise the route is empty. This does not block.
pub fn preferred(local: SocketAddr, peer: SocketAddr) -> Route {
    known_route(local, peer, settings().path_policy(peer.ip()) != PathPolicy::default())
}

/// As [`preferred`], for a caller that applies the rules by itself.
pub fn cached(local: SocketAddr, peer: SocketAddr) -> Route {
    known_route(local, peer, false)
}

fn known_route(local: SocketAddr, peer: SocketAddr, has_policy: bool) -> Route {
    let find = |service: &Service| {
        let (open, key) = service
            .endpoint_between(local, peer)
            .filter(|(open, _)| has_policy || !open.endpoint.port.is_ethernet)?;
        let cached = service.0.inner.lock().cache.get(&key, Instant::now());
        cached.or_else(|| service.0.ask(&open, &key, Duration::ZERO).ok())
    };
    let service = if has_policy { Service::built_in().ok() } else { existing() };
    Route(Vec::from_iter(service.and_then(find)))
}

/// Caches an InfiniBand path that the kernel has resolved, so that the subnet administrator is not asked again.
pub fn remember(endpoints: &Endpoints) {
    let Some(path) = endpoints.route().0.first().copied().filter(|path| path.dlid != 0) else { return };
    if let Ok(service) = Service::built_in()
        && let Some((_, key)) = service.endpoint_between(endpoints.local(), endpoints.peer())
    {
        let (cache, now) = (&mut service.0.inner.lock().cache, Instant::now());
        if cache.get(&key, now).is_none() {
            cache.insert(key, Path { flags: USABLE.into(), ..path }, now);
        }
    }
}

/// Empties the cache. Call this when a connect has failed in a way that a stale path could explain.
pub fn doubt() {
    if let Some(service) = existing() {
        service.0.inner.lock().cache.flush();
    }
}
