//! The address service: it picks the endpoint, asks the cache and then the providers, and follows the kernel's news.

use std::io;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use libc::{POLLIN, pollfd};

use super::cache::{Cache, Claim, Key, Outcome};
use super::core::{Core, Open};
use super::fabric::Watch;
use super::*;
use crate::cm::steps::Endpoints;
use crate::config::{PathPolicy, read_text, settings};
use crate::proto::route::{Path, Route, USABLE};
use crate::runtime::guard::{self, Guarded};
use crate::runtime::notify::{ANY, Source};
use crate::runtime::progress::{self, Backend, Place, PollSet};
use crate::runtime::{callback, wait};
use crate::sys::process::{self, PerProcess};
use crate::sys::sockaddr::{self, Family};
use crate::sys::{Lock, kernel};

/// Long enough for the kernel's three neighbour probes.
const TIMEOUT: Duration = Duration::from_secs(4);

/// As ibacm counts: errors, resolves, answers of no data, address queries, address cache hits, route queries and
/// route cache hits. A lookup by name is an address query too. Addresses have no cache of their own.
pub type Counters = [u64; 7];
const ERRORS: usize = 0;
const RESOLVES: usize = 1;
const NO_DATA: usize = 2;
const ADDRESS_QUERIES: usize = 3;
const ROUTE_QUERIES: usize = 5;
const ROUTE_HITS: usize = 6;

pub(super) struct Model {
    pub core: Core,
    pub cache: Cache,
    /// `None` in tests, which bring their own fabric.
    watch: Option<Watch>,
}

impl Model {
    fn refresh(&mut self) {
        let Some(news) = self.watch.as_mut().map(Watch::poll) else { return };
        if let Some(fabric) = &news.fabric {
            self.core.apply(fabric);
            self.cache.flush();
            // The devices to watch may have changed.
            progress::kick();
        }
        news.reregistered.into_iter().for_each(|(device, port)| self.core.handle_reregister(device, port));
    }
}

pub(super) struct Shared {
    pub model: Lock<Model>,
    /// Notified when a lookup ends.
    source: Arc<Source>,
    counters: [AtomicU64; 7],
}

/// Finds paths. Any number of threads may use it at once, and those that ask the same thing share one lookup.
pub struct Service(pub(super) Guarded<Arc<Shared>>);

/// Every service of this process. The progress thread follows the news for them, so that a device can be removed
/// while nobody asks anything.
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
            let mut model = shared.model.lock();
            if model
                .watch
                .iter()
                .flat_map(Watch::fds)
                .any(|fd| polled.iter().any(|other| other.fd == fd && other.revents != 0))
            {
                model.refresh();
            }
            watch.extend(model.watch.iter().flat_map(Watch::fds).map(|fd| kernel::interest(fd, POLLIN)));
        }
        None
    }

    fn credentials_changed(&self) {
        self.alive().iter().for_each(|shared| shared.model.lock().watch.iter_mut().for_each(Watch::reopen));
    }
}

fn key_of(open: &Open, source: Option<&Address>, destination: &Address) -> Key {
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

impl Service {
    /// With these providers, in the order in which they are asked, and these names for its own endpoints.
    pub fn new(providers: Vec<Box<dyn Provider>>, names: Vec<LocalName>) -> io::Result<Self> {
        process::follow_forks();
        crate::cm::loading::load();
        let made = guard::within(|| {
            let service = Self::with_watch(Core::new(providers, names), Some(Watch::new()?));
            service.0.model.lock().refresh();
            SERVICES.get().all.lock().push(Arc::downgrade(&service.0));
            progress::start(Place::Resolve, SERVICES.get()).map(|()| progress::kick()).map(|()| service)
        });
        Ok(made?)
    }

    pub(super) fn with_watch(core: Core, watch: Option<Watch>) -> Self {
        let model = Lock::new(Model { core, cache: Cache::default(), watch });
        Self(Guarded::new(Arc::new(Shared { model, source: Arc::default(), counters: Default::default() })))
    }

    /// The process's own, which its sockets use too. It has rsock's three providers, the rules of the settings,
    /// and ibacm's two files if they exist.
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

    fn with<T: Default>(&self, work: impl FnOnce(&mut Model) -> T) -> T {
        let look = || {
            let mut model = self.0.model.lock();
            model.refresh();
            Ok(work(&mut model))
        };
        guard::within(look).unwrap_or_default()
    }

    /// The endpoints of active ports, each with its counters.
    pub fn endpoints(&self) -> Vec<(Arc<Endpoint>, Counters)> {
        let describe =
            |open: &Open| (open.endpoint.clone(), open.counters.each_ref().map(|count| count.load(Relaxed)));
        self.with(|model| model.core.endpoints().map(describe).collect())
    }

    /// The active port with this number, on the device with this GUID.
    pub fn port(&self, guid: u64, number: u8) -> Option<Port> {
        self.with(|model| model.core.port(guid, number).cloned())
    }

    /// The counts of all endpoints, those that have gone included.
    pub fn counters(&self) -> Counters {
        self.0.counters.each_ref().map(|count| count.load(Relaxed))
    }

    /// The endpoints that a query may start from, and the source if the routing table chose it.
    fn candidates(&self, query: &Query) -> (Vec<Open>, Option<IpAddr>) {
        let find = |model: &mut Model| {
            let routed = query.source.is_none().then(|| routed_source(&query.destination)).flatten();
            let source = query.source.clone().or(routed.map(Address::Ip));
            let fits = |open: &&Open| {
                [0, open.endpoint.pkey & 0x7FFF].contains(&query.pkey)
                    && source.as_ref().is_none_or(|source| open.endpoint.has(source))
            };
            (model.core.endpoints().filter(fits).cloned().collect(), routed)
        };
        self.with(find)
    }

    /// Finds a path. It may block for 4 s for each endpoint that it tries, and a name may go to the DNS.
    pub fn resolve(&self, query: &Query) -> Result<Answer, Failure> {
        let ((candidates, routed), mut result) = (self.candidates(query), Err(Failure::SourceAddress));
        let (source, mut last) = (query.source.clone().or(routed.map(Address::Ip)), None);
        for open in &candidates {
            last = Some(open);
            result = self.resolve_from(open, key_of(open, source.as_ref(), &query.destination), query.effort);
            if result.is_ok() {
                break;
            }
        }
        self.0.count(last, RESOLVES);
        result
            .inspect_err(|failure| {
                self.0.count(last, if *failure == Failure::NoData { NO_DATA } else { ERRORS })
            })
            .map(|path| {
                // librdmacm needs a source whenever it gave none.
                let own = || {
                    last?
                        .endpoint
                        .addresses
                        .iter()
                        .find_map(|own| if let Address::Ip(ip) = own { Some(*ip) } else { None })
                };
                let from_path = Some(IpAddr::from(path.sgid).to_canonical())
                    .filter(|ip| last.is_some_and(|open| open.endpoint.has(&Address::Ip(*ip))));
                let is_chosen =
                    query.source.is_none() && matches!(query.destination, Address::Ip(_) | Address::Name(_));
                Answer { path, source: routed.or(from_path).or_else(own).filter(|_| is_chosen) }
            })
    }

    fn resolve_from(&self, open: &Open, key: Key, effort: Effort) -> Result<Path, Failure> {
        if effort == Effort::Fresh {
            return self.0.ask(open, &key, TIMEOUT);
        }
        let claim = guard::within(|| Ok(self.0.model.lock().cache.claim(&key, Instant::now())))
            .map_err(|_| Failure::NotConnected)?;
        let outcome = match (claim?, effort) {
            (Claim::Hit(path), _) => {
                self.0.count(Some(open), ROUTE_HITS);
                return Ok(path);
            }
            (Claim::Yours(outcome), Effort::NoDelay) => {
                let (service, open, own_key, own) =
                    (Self(Guarded::new(Arc::clone(&self.0))), open.clone(), key.clone(), outcome.clone());
                let work = move || service.0.finish(&own_key, &own, service.0.ask(&open, &own_key, TIMEOUT));
                let spawned = callback::spawn(std::thread::Builder::new().name("rsock-resolve".into()), work);
                spawned.is_err().then(|| self.0.finish(&key, &outcome, Err(Failure::Busy)));
                return Err(Failure::NoData);
            }
            (Claim::Joined(_), Effort::NoDelay) => return Err(Failure::NoData),
            (Claim::Yours(outcome), _) => {
                self.0.finish(&key, &outcome, self.0.ask(open, &key, TIMEOUT));
                outcome
            }
            (Claim::Joined(outcome), _) => outcome,
        };
        let joined = wait::until(Some(4 * TIMEOUT), |turn| {
            turn.watch(&self.0.source);
            Ok(outcome.get().copied())
        });
        joined.unwrap_or(Err(Failure::TimedOut))
    }

    /// The endpoint and key of a socket's path.
    fn place(&self, local: SocketAddr, peer: SocketAddr) -> Option<(Open, Key)> {
        let source = Some(local.ip()).filter(|ip| !ip.is_unspecified()).map(Address::from);
        let query = Query { source, ..Query::to(peer.ip()) };
        let (candidates, routed) = self.candidates(&query);
        let open = candidates.into_iter().next().filter(|_| Family::of(peer) != Family::Ib)?;
        let key = key_of(&open, query.source.or(routed.map(Address::Ip)).as_ref(), &query.destination);
        Some((open, key))
    }
}

impl Shared {
    fn count(&self, open: Option<&Open>, counter: usize) {
        [&self.counters]
            .into_iter()
            .chain(open.map(|open| &*open.counters))
            .for_each(|counters| _ = counters[counter].fetch_add(1, Relaxed));
    }

    fn finish(&self, key: &Key, outcome: &Outcome, result: Result<Path, Failure>) {
        let _ = guard::within(|| {
            self.model.lock().cache.finish(key, outcome, result, Instant::now());
            self.source.notify(ANY);
            Ok(())
        });
    }

    /// A name that no provider knows is one of this host's, or else goes to the DNS.
    fn ask(&self, open: &Open, key: &Key, timeout: Duration) -> Result<Path, Failure> {
        self.count(Some(open), ROUTE_QUERIES);
        let Address::Name(name) = &key.destination else {
            return self.ask_providers(open, key, &key.destination, timeout);
        };
        self.count(Some(open), ADDRESS_QUERIES);
        let mut result = self.ask_providers(open, key, &key.destination, timeout);
        if result == Err(Failure::NoData) {
            let own = |model: &Model| {
                model
                    .core
                    .endpoints()
                    .find(|own| own.endpoint.has(&key.destination))
                    .map(|own| own.endpoint.clone())
            };
            let aliases: Vec<Address> = match guard::within(|| Ok(own(&self.model.lock()))).ok().flatten() {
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
        open: &Open,
        key: &Key,
        destination: &Address,
        timeout: Duration,
    ) -> Result<Path, Failure> {
        let providers = guard::within(|| Ok(self.model.lock().core.providers.clone()))
            .map_err(|_| Failure::NotConnected)?;
        let mut destination = destination.clone();
        for (index, state) in &open.states {
            let lookup = Lookup {
                endpoint: &open.endpoint,
                source: key.source.as_ref(),
                destination: &destination,
                timeout,
            };
            // Whoever has joined this lookup must hear how it ended.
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

/// The path for a socket, where the kernel's own would not do or would be slow: one that a rule shapes, or an
/// InfiniBand path that is cached. Otherwise it is empty. It does not block.
pub fn preferred(local: SocketAddr, peer: SocketAddr) -> Route {
    let has_policy = settings().path_policy(peer.ip()) != PathPolicy::default();
    let find = |service: &Service| {
        let (open, key) =
            service.place(local, peer).filter(|(open, _)| has_policy || !open.endpoint.port.is_ethernet)?;
        let cached = service.0.model.lock().cache.get(&key, Instant::now());
        cached.or_else(|| service.0.ask(&open, &key, Duration::ZERO).ok())
    };
    Route(if has_policy { Service::built_in().ok() } else { existing() }.and_then(find).into_iter().collect())
}

/// Keeps an InfiniBand path that the kernel has resolved, which saves the subnet administrator the next question.
pub fn remember(endpoints: &Endpoints) {
    let Some(path) = endpoints.route().0.first().copied().filter(|path| path.dlid != 0) else { return };
    if let Ok(service) = Service::built_in()
        && let Some((_, key)) = service.place(endpoints.local(), endpoints.peer())
    {
        let (cache, now) = (&mut service.0.model.lock().cache, Instant::now());
        cache.get(&key, now).is_none().then(|| cache.insert(key, Path { flags: USABLE.into(), ..path }, now));
    }
}

/// A connect has failed in a way that a stale path could explain.
pub fn doubt() {
    existing().into_iter().for_each(|service| service.0.model.lock().cache.flush());
}
