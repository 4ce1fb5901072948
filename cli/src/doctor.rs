//! `rsock doctor` finds what keeps this host from using each fast path, and prints the command that fixes it.

use std::fs;
use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::process::ExitCode;

use anyhow::Result;
use rsock::config::{Key, Settings};
use rsock::observed::outgoing_ipsec_policies;
use rsock::resolve::{self, Address, Device, Port, Service};
use rustix::process::{Resource, geteuid, getrlimit};
use serde::Serialize;

use crate::bench::{self, BenchTransport};
use crate::config::Flags;
use crate::{preload, table};

/// Enough locked memory for about a thousand idle connections, or a few dozen at full speed.
const AMPLE_LOCKED_MEMORY: u64 = 64 << 20;
const INSTALL_LIBRARIES: &str = "sudo apt-get install librdmacm1 ibverbs-providers";

#[derive(clap::Args)]
pub struct Arguments {
    /// Also try transfers to this host, which must be running `rsock bench --server`
    host: Option<String>,
    /// That server's port
    #[arg(long, short, default_value_t = bench::PORT)]
    port: u16,
    /// Print JSON instead of a table
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Level {
    Ok,
    /// Worth knowing, but nothing is broken.
    Note,
    Fail,
}

#[derive(Serialize)]
struct Finding {
    level: Level,
    topic: String,
    text: String,
    fix: Option<String>,
}

#[derive(Default)]
struct Findings(Vec<Finding>);

impl Findings {
    fn ok(&mut self, topic: &str, text: impl ToString) {
        self.0.push(Finding { level: Level::Ok, topic: topic.into(), text: text.to_string(), fix: None });
    }

    fn add(&mut self, level: Level, topic: &str, text: impl ToString, fix: impl ToString) {
        self.0.push(Finding {
            level,
            topic: topic.into(),
            text: text.to_string(),
            fix: Some(fix.to_string()),
        });
    }

    fn settings(&mut self) -> Option<Settings> {
        let mistake = |mistake: &_| {
            self.add(Level::Fail, "config", mistake, "correct it, and check with: rsock config")
        };
        let settings = Flags::default().settings().inspect_err(mistake).ok()?;
        let files: Vec<_> = settings.files.iter().map(|path| path.display().to_string()).collect();
        self.ok(
            "config",
            format!(
                "transport {}; {}",
                settings.transport,
                if files.is_empty() { "no file".into() } else { files.join(", ") }
            ),
        );
        crate::run::make_key(&settings);
        match settings.key_file.as_ref().map(|path| (path, Key::read(path))) {
            Some((path, Ok(key))) => self
                .ok("key", format!("{} in {}; other hosts need the same", key.fingerprint(), path.display())),
            Some((path, Err(error))) if error.kind() == ErrorKind::Other => {
                let fix = if error.to_string().contains("chmod") {
                    format!("chmod 600 {}", quote(&path.to_string_lossy()))
                } else {
                    "rsock key --replace".into()
                };
                self.add(Level::Fail, "key", format!("{}: {error}", path.display()), fix);
            }
            _ => self.add(
                Level::Note,
                "key",
                "none, so RDMA lanes go only to trusted subnets",
                "RSOCK_KEY_FILE=/a/writable/path rsock key",
            ),
        }
        Some(settings)
    }

    fn devices(&mut self) -> Vec<Device> {
        let has_device =
            fs::read_dir("/sys/class/infiniband").is_ok_and(|mut devices| devices.next().is_some());
        let (devices, level) = (resolve::devices(), if has_device { Level::Fail } else { Level::Note });
        match devices.as_ref().map_err(|error| error.raw_os_error()) {
            Err(Some(libc::ENODEV)) => {
                self.add(level, "libraries", "librdmacm is missing", INSTALL_LIBRARIES)
            }
            _ => self.ok("libraries", "librdmacm and libibverbs load"),
        }
        match &devices {
            _ if !has_device => {
                let fix = format!(
                    "for Soft-RoCE: sudo modprobe rdma_rxe && sudo rdma link add rxe0 type rxe netdev {}",
                    quote(&default_interface())
                );
                self.add(
                    Level::Note,
                    "devices",
                    "no RDMA device, so only connections within this host are accelerated",
                    fix,
                );
            }
            Ok(devices) if devices.is_empty() => self.add(
                level,
                "devices",
                "the kernel has a device, but libibverbs finds none",
                format!("{INSTALL_LIBRARIES} && sudo modprobe ib_uverbs"),
            ),
            Err(error) if error.raw_os_error() != Some(libc::ENODEV) => self.add(
                level,
                "devices",
                format!("cannot open them: {error}"),
                "sudo chmod a+rw /dev/infiniband/uverbs*",
            ),
            _ => {}
        }
        match fs::OpenOptions::new()
            .read(true)
            .write(true)
            .open("/dev/infiniband/rdma_cm")
            .err()
            .filter(|_| has_device)
        {
            Some(error) if error.kind() == ErrorKind::NotFound => {
                self.add(level, "devices", "no connection manager", "sudo modprobe rdma_ucm")
            }
            Some(error) => self.add(
                level,
                "devices",
                format!("/dev/infiniband/rdma_cm: {error}"),
                "sudo chmod a+rw /dev/infiniband/rdma_cm",
            ),
            None => {}
        }
        devices.unwrap_or_default()
    }

    fn port(&mut self, device: &Device, port: &Port, addresses: &[IpAddr]) {
        let topic = &format!("{} port {}", device.name, port.number);
        let named = |entry: &resolve::GidEntry| {
            fs::read_to_string(format!(
                "/sys/class/infiniband/{}/ports/{}/gid_attrs/ndevs/{}",
                device.name, port.number, entry.index
            ))
            .ok()
        };
        let interface = quote(
            port.gids
                .iter()
                .find_map(named)
                .as_deref()
                .unwrap_or(if port.is_ethernet { "INTERFACE" } else { "ib0" })
                .trim(),
        );
        if !port.is_active {
            let fix = if port.is_ethernet {
                format!("sudo ip link set {interface} up")
            } else {
                "check the cable, and that a subnet manager runs: sudo systemctl start opensm".into()
            };
            self.add(Level::Note, topic, "down", fix);
            return;
        }
        let gids: Vec<_> =
            port.gids.iter().take(4).map(|entry| IpAddr::from(entry.gid).to_string()).collect();
        self.ok(
            topic,
            format!(
                "active, {}, MTU {}, {} GIDs: {}",
                if port.is_ethernet { "Ethernet" } else { "InfiniBand" },
                port.mtu,
                port.gids.len(),
                gids.join(" ")
            ),
        );
        if addresses.is_empty() {
            self.add(
                Level::Note,
                topic,
                "no IP address, so no connection can use it",
                format!("sudo ip address add ADDRESS/PREFIX dev {interface}"),
            );
        }
        if port.is_ethernet && port.mtu < 4096 {
            self.add(
                Level::Note,
                topic,
                format!("its MTU of {} costs throughput", port.mtu),
                format!("on every host and switch: sudo ip link set {interface} mtu 9000"),
            );
        }
    }

    fn locked_memory(&mut self) {
        match getrlimit(Resource::Memlock).current.filter(|_| !geteuid().is_root()) {
            Some(limit) if limit < AMPLE_LOCKED_MEMORY => {
                let text = format!(
                    "{} may be locked; an RDMA connection takes from 28 KiB to over 1 MiB",
                    table::size(limit)
                );
                self.add(Level::Note, "memlock", text, "echo '* - memlock unlimited' | sudo tee /etc/security/limits.d/rdma.conf, and log in again");
            }
            limit => self.ok("memlock", limit.map_or("no limit".into(), table::size)),
        }
    }

    fn ipsec(&mut self) {
        const EFFECT: &str = "the connections that they cover stay on TCP";
        match outgoing_ipsec_policies() {
            Some(0) => self.ok("ipsec", "no policies"),
            Some(count) => self.add(
                Level::Note,
                "ipsec",
                format!("outgoing policies: {count}; {EFFECT}"),
                "none is needed; to send those over RDMA unencrypted, write a rule with bypass_protection = true",
            ),
            None => self.ok("ipsec", format!("policies cannot be listed by this user; if there are any, {EFFECT}")),
        }
    }

    fn transfer(&mut self, transport: BenchTransport, server: SocketAddr, is_local: bool) -> bool {
        let topic = &format!("{} to {}", transport.name(), server.ip());
        let error = match bench::try_out(transport, server, is_local) {
            Ok(figures) => {
                self.ok(
                    topic,
                    format!(
                        "{:.0} round trips/s, {:.1} Gb/s",
                        figures.round_trips_per_second, figures.throughput_gbit_per_second
                    ),
                );
                return true;
            }
            Err(error) => error,
        };
        let again = format!(
            "RSOCK_LOG=1 rsock bench {}{} --transport {}",
            if is_local { "--local " } else { "" },
            server.ip(),
            transport.name()
        );
        let fix = match transport {
            BenchTransport::Tcp if !is_local => {
                format!("on that host: rsock bench --server --port {}", server.port())
            }
            BenchTransport::Shm => format!("sudo modprobe tcp_diag; for the reason: {again}"),
            BenchTransport::Rdma if !is_local => format!(
                "compare `rsock key` on both hosts, and run `rsock doctor` there; for the reason: {again}"
            ),
            _ => format!("for the reason: {again}"),
        };
        self.add(Level::Fail, topic, format!("{error:#}"), fix);
        false
    }
}

fn quote(word: &str) -> String {
    shlex::try_quote(word).unwrap_or_default().into()
}

fn default_interface() -> String {
    let mut routes = procfs::net::route().into_iter().flatten();
    routes.find(|route| route.destination.is_unspecified()).map_or("eth0".into(), |route| route.iface)
}

fn addresses(device: &Device, port: &Port) -> Vec<IpAddr> {
    let endpoints = Service::built_in().map(Service::endpoints).unwrap_or_default();
    let own = endpoints
        .iter()
        .filter(|(endpoint, _)| endpoint.device.name == device.name && endpoint.port.number == port.number);
    let routable = |address: &Address| match address {
        Address::Ip(IpAddr::V6(ip)) if ip.is_unicast_link_local() => None,
        Address::Ip(ip) => Some(*ip),
        _ => None,
    };
    own.flat_map(|(endpoint, _)| &endpoint.addresses).filter_map(routable).collect()
}

pub fn main(arguments: Arguments) -> Result<ExitCode> {
    let mut findings = Findings::default();
    let mut own: Vec<IpAddr> = Vec::new();
    let has_preload = preload::find().map(|path| findings.ok("preload", path.display())).map_err(|error| {
        findings.add(
            Level::Fail,
            "preload",
            format!("{error:#}"),
            "install rsock again, or in a checkout: cargo build --release --workspace",
        );
    });
    let settings = findings.settings();
    for device in findings.devices() {
        for port in &device.ports {
            let addresses = addresses(&device, port);
            findings.port(&device, port, &addresses);
            own.extend(addresses.first());
        }
    }
    findings.locked_memory();
    findings.ipsec();
    if let (Ok(()), Some(settings)) = (has_preload, settings) {
        let has_key = settings.key_file.as_ref().is_some_and(|path| Key::read(path).is_ok());
        let over_rdma = |ip| {
            (has_key || settings.trusted.iter().any(|subnet| subnet.contains(ip)))
                .then_some(BenchTransport::Rdma)
                .into_iter()
                .chain([BenchTransport::Rsocket, BenchTransport::Sdp])
        };
        for transport in [BenchTransport::Tcp, BenchTransport::Shm] {
            findings.transfer(transport, (Ipv4Addr::LOCALHOST, 0).into(), true);
        }
        for &ip in &own {
            for transport in over_rdma(ip) {
                findings.transfer(transport, (ip, 0).into(), true);
            }
        }
        if let Some(server) = arguments.host.map(|host| bench::resolve(&host, arguments.port)).transpose()?
            && findings.transfer(BenchTransport::Tcp, server, false)
            && !own.is_empty()
            && !server.ip().is_loopback()
        {
            for transport in over_rdma(server.ip()) {
                findings.transfer(transport, server, false);
            }
        }
    }
    let passes = findings.0.iter().all(|finding| finding.level != Level::Fail);
    if arguments.json {
        table::print(&format!(
            "{:#}\n",
            serde_json::json!({"version": 1, "passed": passes, "findings": findings.0})
        ));
    } else {
        let rows = findings.0.iter().flat_map(|Finding { level, topic, text, fix }| {
            let first = vec![["ok", "note", "FAIL"][*level as usize].into(), topic.clone(), text.clone()];
            [first]
                .into_iter()
                .chain(fix.iter().map(|fix| vec![String::new(), String::new(), format!("fix: {fix}")]))
        });
        table::print(&table::render(&rows.collect::<Vec<_>>()));
    }
    Ok(if passes { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
