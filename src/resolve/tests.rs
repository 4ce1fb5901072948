//! The core, the cache and reverse translation, on made-up devices and netlink messages.

use std::net::Ipv6Addr;
use std::sync::{Arc, Barrier, Mutex};
use std::time::{Duration, Instant};

use zerocopy::FromZeros;

use super::cache::{self, Cache, CacheEntry, Key};
use super::core::Core;
use super::fabric::Fabric;
use super::reverse::{GidQuery, translate};
use super::*;
use crate::proto::route::Path;
use crate::sys::netlink::route::{Network, made_up};

fn gid(text: &str) -> [u8; 16] {
    text.parse::<Ipv6Addr>().unwrap().octets()
}

const OWN_IB: &str = "fe80::2:c903:0:1";
const OTHER_IB: &str = "fe80::2:c9ff:fe00:2";

fn port(is_ethernet: bool, gids: &[&str]) -> Port {
    let entry = |(index, text): (usize, &&str)| GidEntry {
        index: 300 * index as u32,
        gid: gid(text),
        is_roce_v2: is_ethernet,
        link: 2,
    };
    Port {
        number: 1,
        is_active: true,
        is_ethernet,
        lid: u16::from(!is_ethernet),
        mtu: 1024,
        pkeys: vec![0xFFFF],
        gids: gids.iter().enumerate().map(entry).collect(),
    }
}

fn roce() -> Port {
    port(true, &["fe80::5054:ff:fe00:1", "::ffff:192.0.2.1", "2001:db8::1"])
}

/// Link 2 is Ethernet, and link 3 IPoIB.
fn network() -> Network {
    let ipoib = |flags: u8, text| [&[flags, 0, 0, 0x48][..], &gid(text)].concat();
    let messages = [
        made_up::link(2, 1, &[0x52, 0x54, 0, 0, 0, 1]),
        made_up::link(3, 32, &ipoib(0x80, OWN_IB)),
        made_up::address(2, "192.0.2.1"),
        made_up::address(2, "2001:db8::1"),
        made_up::address(3, "198.51.100.1"),
        made_up::neighbour(2, 2, "fe80::5054:ff:fe00:2", &[0x52, 0x54, 0, 0, 0, 2]),
        made_up::neighbour(2, 4, "192.0.2.2", &[0x52, 0x54, 0, 0, 0, 2]),
        made_up::neighbour(2, 0x20, "192.0.2.3", &[0x52, 0x54, 0, 0, 0, 3]),
        made_up::neighbour(3, 2, "198.51.100.2", &ipoib(0, OTHER_IB)),
        made_up::neighbour(3, 2, "fe80::9", &ipoib(0x80, OTHER_IB)),
        made_up::neighbour(3, 1, "198.51.100.3", &ipoib(0, "fe80::3")),
    ];
    let mut network = Network::default();
    network.add(&messages.concat());
    network
}

#[test]
fn the_kind_of_link_decides_what_a_gid_means() {
    let (roce, ib) = (roce(), port(false, &[OWN_IB]));
    let both = [roce.clone(), ib.clone()];
    let found = |text, near: Option<&str>, ports: &[Port]| {
        let found = translate(GidQuery { gid: gid(text), near: near.map(gid) }, ports, &network());
        found.iter().map(|address| address.to_string().replace(":0", "")).collect::<Vec<_>>().join(" ")
    };
    for ports in [&both[..], &both[..1]] {
        assert_eq!(found("::ffff:192.0.2.9", None, ports), "192.0.2.9");
        assert_eq!(found("2001:db8::9", None, ports), "[2001:db8::9]");
        assert_eq!(found("fe80::5054:ff:fe00:1", None, ports), "192.0.2.1 [2001:db8::1]");
        assert_eq!(found("fe80::5054:ff:fe00:2", None, ports), "192.0.2.2 [fe80::5054:ff:fe00:2%2]");
        assert_eq!(["fe80::5054:ff:fe00:3", "::", "ff02::1"].map(|gid| found(gid, None, ports)), [""; 3]);
    }
    for ports in [&both[..], &both[1..]] {
        assert_eq!(found(OWN_IB, None, ports), "198.51.100.1");
        assert_eq!(found(OTHER_IB, None, ports), "198.51.100.2 [fe80::9%3]");
        assert_eq!(found("fe80::3", None, ports), "");
    }
    assert_eq!(found("fe80::3", None, &[roce]), "[fe80::3%2]");
    assert_eq!(found("fe80::3", Some("2001:db8::1"), &both), "[fe80::3%2]");
    assert_eq!([found("2001:db8::9", None, &[ib]), found("2001:db8::9", Some(OWN_IB), &both)], [""; 2]);
}

type Log = Arc<Mutex<Vec<String>>>;

struct LogsDrop(Log, &'static str);

impl Drop for LogsDrop {
    fn drop(&mut self) {
        self.0.lock().unwrap().push(format!("close {}", self.1));
    }
}

/// A provider that logs each call. It answers for GIDs, after waiting at the barrier.
struct Recorder(Log, Arc<Barrier>);

impl Recorder {
    fn open(&self, what: &'static str) -> State {
        self.0.lock().unwrap().push(format!("open {what}"));
        Arc::new(LogsDrop(self.0.clone(), what))
    }
}

impl Provider for Recorder {
    fn name(&self) -> &str {
        "recorder"
    }
    fn serves(&self, _: &Port) -> bool {
        true
    }
    fn open_device(&self, _: &Device) -> State {
        self.open("device")
    }
    fn open_port(&self, device: &State, _: &Port) -> State {
        assert_eq!(device.downcast_ref::<LogsDrop>().unwrap().1, "device");
        self.open("port")
    }
    fn open_endpoint(&self, _: &State, _: u16) -> State {
        self.open("endpoint")
    }
    fn add_address(&self, _: &State, address: &Address) {
        self.0.lock().unwrap().push(format!("+{address}"));
    }
    fn remove_address(&self, _: &State, address: &Address) {
        self.0.lock().unwrap().push(format!("-{address}"));
    }
    fn handle_reregister(&self, port: &State) {
        self.0.lock().unwrap().push(format!("reregister {}", port.downcast_ref::<LogsDrop>().unwrap().1));
    }
    fn resolve(&self, _: &State, lookup: &Lookup<'_>) -> Result<Found, Failure> {
        let Address::Gid(dgid) = *lookup.destination else { return Err(Failure::NoData) };
        self.1.wait();
        Ok(Found::Path(Path { dgid, ..Path::new_zeroed() }))
    }
}

fn fabric(ports: Vec<Port>) -> Fabric {
    Fabric { devices: vec![Device { name: "dev0".into(), guid: 7, ports }], network: network() }
}

fn core(log: &Log, barrier: Arc<Barrier>) -> Core {
    let (names, skipped) = parse_address_file(
        "# names\r\n\tMe  DEV0 1 Default # ours\r\nother dev0 1 0x8009\nbroken dev0 x default\n\n",
    );
    let (hosts, skipped_hosts) = Hosts::parse("Far FE80::5\nbroken\n203.0.113.5 fe80::6\nfar fe80::7");
    assert_eq!((skipped, skipped_hosts), (vec![4], vec![2]));
    Core::new(vec![Box::new(hosts), Box::new(Recorder(log.clone(), barrier))], names)
}

#[test]
fn an_address_file_reads_the_same_however_it_was_saved() {
    let clean = parse_address_file("# names\nme#1 dev0 1 default\nbroken\n");
    assert_eq!((clean.0.len(), &clean.1[..]), (1, &[3][..]));
    for saved in [
        "# names\r\nme#1 dev0 1 default\r\nbroken\r\n",
        "# names\rme#1 dev0 1 default\rbroken\r",
        "# names\n\u{FEFF}me#1 dev0 1 default# ours\nbroken",
    ] {
        assert_eq!(parse_address_file(saved), clean, "{saved:?}");
    }
}

#[test]
fn providers_hear_of_each_change_once_and_in_order() {
    let log = Log::default();
    let mut core = core(&log, Arc::new(Barrier::new(1)));
    let step = |core: &mut Core, fabric: Fabric| {
        core.apply(&fabric);
        std::mem::take(&mut *log.lock().unwrap()).join(", ")
    };
    assert_eq!(step(&mut core, fabric(vec![Port { is_active: false, ..roce() }])), "");
    assert_eq!(
        step(&mut core, fabric(vec![roce()])),
        "open device, open port, open endpoint, +me, +192.0.2.1, +2001:db8::1"
    );
    assert_eq!(
        (core.port(7, 1).unwrap().gid_index(&gid("2001:db8::1")), core.port(7, 2), core.port(8, 1)),
        (Some(600), None, None)
    );
    core.handle_reregister("dev0".into(), 1);
    assert_eq!(step(&mut core, fabric(vec![roce()])), "reregister port");
    assert_eq!(step(&mut core, fabric(vec![port(true, &["2001:db8::1"])])), "-192.0.2.1");
    let reopened = "-me, -2001:db8::1, close endpoint, close port, close device, open device, open port, open endpoint, +me, +198.51.100.1";
    assert_eq!(step(&mut core, fabric(vec![port(false, &[OWN_IB])])), reopened);
    assert_eq!(
        step(&mut core, Fabric::default()),
        "-me, -198.51.100.1, close endpoint, close port, close device"
    );
}

#[test]
fn concurrent_lookups_share_one_and_later_ones_hit_the_cache() {
    let barrier = Arc::new(Barrier::new(2));
    let mut core = core(&Log::default(), barrier.clone());
    core.apply(&fabric(vec![port(false, &[OWN_IB])]));
    let service = Service::with_watch(core, None);
    let query = Query { source: Some("ME".into()), ..Query::to("far") };
    let at_once = Query { effort: Effort::NoDelay, ..query.clone() };
    assert_eq!([service.resolve(&at_once), service.resolve(&at_once)], [Err(Failure::NoData); 2]);
    std::thread::scope(|scope| {
        let askers: Vec<_> =
            (0..4).map(|_| scope.spawn(|| service.resolve(&query).unwrap().path.dgid)).collect();
        barrier.wait();
        assert!(askers.into_iter().all(|asker| asker.join().unwrap() == gid("fe80::5")));
    });
    let hits = service.counters()[6];
    assert!(service.resolve(&at_once).is_ok());
    assert_eq!(
        service.resolve(&Query { source: Some("nobody".into()), ..query.clone() }),
        Err(Failure::SourceAddress)
    );
    assert_eq!(service.resolve(&Query { pkey: 9, ..query }), Err(Failure::SourceAddress));
    assert_eq!(
        (service.counters(), service.endpoints()[0].1),
        ([2, 9, 2, 1, 0, 1, hits + 1], [0, 7, 2, 1, 0, 1, hits + 1])
    );
}

#[test]
fn the_cache_expires_is_bounded_and_forgets_what_a_flush_overtook() {
    let (mut cache, now, path) = (Cache::default(), Instant::now(), Path::new_zeroed());
    let key =
        |number: usize| Key { endpoint: (0, 1, 0), source: None, destination: Address::Lid(number as u16) };
    for is_flushed in [true, false] {
        let Ok(CacheEntry::Started(outcome)) = cache.get_or_start(&key(0), now, true) else { panic!() };
        if is_flushed {
            cache.flush();
        }
        cache.finish(&key(0), &outcome, Ok(path), now);
        assert_eq!((outcome.get(), cache.get(&key(0), now).is_none()), (Some(&Ok(path)), is_flushed));
    }
    assert!(
        cache.get(&key(0), now + cache::LIFETIME - Duration::from_secs(1)).is_some()
            && cache.get(&key(0), now + cache::LIFETIME).is_none()
    );
    assert_eq!(
        (1..1000).filter(|number| cache.get_or_start(&key(*number), now, false).is_ok()).count(),
        cache::MAX_PENDING
    );
    assert!(cache.get_or_start(&key(1000), now, true).is_ok());
    (0..40_000).for_each(|number| cache.insert(key(number), path, now));
    assert!((0..40_000).filter(|number| cache.get(&key(*number), now).is_some()).count() <= cache::MAX_PATHS);
}

#[test]
fn no_record_is_an_error_and_a_cancelled_lookup_never_calls() {
    let unknown = gid("fe80::12:34ff:fe56:789a");
    assert_eq!(lookup(unknown, Duration::from_millis(1)).unwrap_err().raw_os_error(), Some(libc::ENODATA));
    let (sender, results) = std::sync::mpsc::channel();
    let start = |gid, sender: std::sync::mpsc::Sender<_>| {
        lookup_async(gid, Duration::from_secs(600), move |result| sender.send(result.unwrap()).unwrap())
            .unwrap()
    };
    assert!(start(unknown, sender.clone()).cancel());
    let pending = start(gid("2001:db8::9"), sender);
    assert_eq!(
        (results.recv().unwrap(), pending.cancel()),
        (vec!["[2001:db8::9]:0".parse().unwrap()], false)
    );
    assert!(results.recv().is_err());
}

#[test]
fn the_files_take_noise() {
    (0..500).for_each(|seed| {
        let mut rng = fastrand::Rng::with_seed(seed);
        fuzz(&(0..200).map(|_| rng.choice(*b"01 \t\n#:.xf\xff").unwrap()).collect::<Vec<u8>>());
    });
}
