//! The findings on this host by itself: its settings, devices and limits.

use std::fs;
use std::io::ErrorKind;
use std::net::IpAddr;
use std::process::Command;

use rsock::config::{Key, Settings};
use rsock::observed::outgoing_ipsec_policies;
use rsock::resolve::{self, Address, Device, Port, Service};
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};
use serde_json::Value;

use super::findings::{Findings, Level};
use crate::config::Flags;
use crate::table;

/// Enough locked memory for a few hundred idle peers, or a few dozen at full speed.
const AMPLE_LOCKED_MEMORY: u64 = 64 << 20;
const INSTALL_LIBRARIES: &str = "sudo apt-get install librdmacm1 ibverbs-providers";

impl Findings {
    pub fn settings(&mut self) -> Option<Settings> {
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
        match settings.key_path().map(|path| (path, Key::read(path))) {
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

    pub fn devices(&mut self) -> Vec<Device> {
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

    pub fn port(&mut self, device: &Device, port: &Port, addresses: &[IpAddr]) {
        let topic = &format!("{} port {}", device.name, port.number);
        let interface = interface_of(device, port);
        let interface =
            quote(interface.as_deref().unwrap_or(if port.is_ethernet { "INTERFACE" } else { "ib0" }));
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

    pub fn locked_memory(&mut self) {
        let is_exempt = capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK));
        match getrlimit(Resource::Memlock).current.filter(|_| !is_exempt) {
            Some(limit) if limit < AMPLE_LOCKED_MEMORY => {
                let text = format!(
                    "{} may be locked; each peer process, or native connection, takes from about 130 KiB to several MiB",
                    table::size(limit)
                );
                self.add(Level::Note, "memlock", text, "echo '* - memlock unlimited' | sudo tee /etc/security/limits.d/rdma.conf, and log in again");
            }
            limit => self.ok("memlock", limit.map_or("no limit".into(), table::size)),
        }
    }

    pub fn ipsec(&mut self) {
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

    /// The kernel lists the listeners of every process, whether they are rsock's or not.
    pub fn listeners(&mut self) {
        let output = Command::new("rdma").args(["--json", "resource", "show", "cm_id"]).output();
        let Some(ids) =
            output.ok().and_then(|output| serde_json::from_slice::<Vec<Value>>(&output.stdout).ok())
        else {
            return self.add(
                Level::Note,
                "listeners",
                "they cannot be listed without `rdma`",
                "sudo apt-get install iproute2",
            );
        };
        let describe = |id: &Value| {
            Some(format!(
                "{} (process {}) on {}",
                id["comm"].as_str()?,
                id["pid"].as_u64()?,
                id["src-addr"].as_str()?
            ))
        };
        let mut open: Vec<_> = ids.iter().filter(|id| id["state"] == "LISTEN").filter_map(describe).collect();
        open.sort();
        open.dedup();
        if open.is_empty() {
            return self.ok("listeners", "no program listens on RDMA");
        }
        self.add(
            Level::Note,
            "listeners",
            format!("reachable over RDMA, past any TCP firewall: {}", open.join(", ")),
            "if the firewall must apply, use the default transport instead of rsocket or sdp",
        );
    }
}

fn quote(word: &str) -> String {
    shlex::try_quote(word).unwrap_or_default().into()
}

fn default_interface() -> String {
    let mut routes = procfs::net::route().into_iter().flatten();
    routes.find(|route| route.destination.is_unspecified()).map_or("eth0".into(), |route| route.iface)
}

/// The network interface of a RoCE or iWARP port.
fn interface_of(device: &Device, port: &Port) -> Option<String> {
    let folder = format!("/sys/class/infiniband/{}/ports/{}/gid_attrs/ndevs", device.name, port.number);
    let name =
        port.gids.iter().find_map(|entry| fs::read_to_string(format!("{folder}/{}", entry.index)).ok())?;
    Some(name.trim().into())
}

pub fn addresses(device: &Device, port: &Port) -> Vec<IpAddr> {
    let endpoints = Service::built_in().map(Service::endpoints).unwrap_or_default();
    let own = endpoints
        .iter()
        .filter(|(endpoint, _)| endpoint.device.name == device.name && endpoint.port.number == port.number);
    let ip_of = |address: &Address| if let Address::Ip(ip) = address { Some(*ip) } else { None };
    let mut ips: Vec<_> = own.flat_map(|(endpoint, _)| &endpoint.addresses).filter_map(ip_of).collect();
    let index = |name| fs::read_to_string(format!("/sys/class/net/{name}/ifindex")).ok()?.trim().parse().ok();
    if let Some(index) = interface_of(device, port).and_then(index).filter(|_| ips.is_empty()) {
        ips = resolve::interface_addresses(index).unwrap_or_default();
    }
    ips.retain(|ip| !matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local()));
    ips
}
