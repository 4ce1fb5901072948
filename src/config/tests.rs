use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::*;

fn read(pairs: &[(&str, &str)]) -> Result<Settings, String> {
    Settings::read_under(Path::new("/nonexistent"), |name| {
        pairs.iter().find(|pair| pair.0 == name).map(|pair| pair.1.into())
    })
    .map_err(|mistake| mistake.to_string())
}

#[test]
fn case_and_blanks_do_not_matter() {
    let settings = read(&[("RSOCK_TRANSPORT", " TCP\r"), ("RSOCK_STRICT", "Yes"), ("RSOCK_LOG", "")]);
    assert_eq!(settings.map(|all| (all.transport, all.strict, all.log)), Ok((Transport::Tcp, true, false)));
    assert_eq!(read(&[("RSOCK_SPIN_US", "0")]).unwrap().spin, Duration::ZERO);
}

#[test]
fn the_key_is_in_the_config_folder_unless_it_is_named() {
    let places = [("RSOCK_KEY_FILE", "/k"), ("XDG_CONFIG_HOME", "/x"), ("HOME", "/h")];
    let found = [0, 1, 2, 3].map(|first| read(&places[first..]).unwrap().key_file);
    let expected = [Some("/k"), Some("/x/rsock/key"), Some("/h/.config/rsock/key"), None];
    assert_eq!(found, expected.map(|path| path.map(PathBuf::from)));
}

#[test]
fn trust_is_a_list() {
    let settings = read(&[("RSOCK_TRUST", "192.0.2.0/24, 2001:db8::/32,")]).unwrap();
    let trusts = |ip: &str| settings.trusts(ip.parse().unwrap());
    assert_eq!(["192.0.2.7", "2001:db8::7", "192.0.3.7"].map(trusts), [true, true, false]);
}

#[test]
fn a_mistake_names_its_variable_and_stays_text() {
    assert_eq!(
        read(&[("RSOCK_TRANSPORT", "a\n\x1b")]),
        Err(r#"RSOCK_TRANSPORT="a\n\u{1b}": expected auto, shm, rdma, rsocket, sdp or tcp"#.into())
    );
    for value in ["-1", "1e3", "1000001"] {
        assert!(read(&[("RSOCK_CONNECT_TIMEOUT_MS", value)]).unwrap_err().contains("whole number"));
    }
}

/// Reads settings under a root that has these files.
fn with_files(files: &[(&str, &[u8])], variables: &[(&str, &str)]) -> Result<Settings, String> {
    let root = std::env::temp_dir().join(format!("rsock-config-{}", fastrand::u64(..)));
    for (name, bytes) in files {
        std::fs::create_dir_all(root.join(name).parent().unwrap()).unwrap();
        std::fs::write(root.join(name), bytes).unwrap();
    }
    let variables = [variables, &[("HOME", "/h")]].concat();
    let read = Settings::read_under(&root, |name| variables.iter().find(|v| v.0 == name).map(|v| v.1.into()));
    std::fs::remove_dir_all(&root).unwrap();
    read.map_err(|mistake| mistake.to_string().replace(root.to_str().unwrap(), ""))
}

const SYSTEM: &str = "etc/rsock/config.toml";
const USER: &str = "h/.config/rsock/config.toml";
/// A version 1 file, which every later release must read.
const SAMPLE: &str = r#"# "A site's settings
version = 1
transport = "shm"
strict = true
trust = ["192.0.2.0/24", '2001:db8::/32']

[[rule]]
program = "redis-*"
port = "7000-7010"
transport = "rsocket"

[[rule]]
address = "198.51.100.0/24"
transport = "tcp"
traffic_class = 106
mtu = 1024

[[rule]]
protocol = "udp"
port = 53
transport = "rsocket"
"#;

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    // The comment is long enough for characters to straddle the blocks in which a file is read.
    let long = format!("\u{FEFF}# {}\n{SAMPLE}", "é€𝄞".repeat(3000));
    let utf16 = |unit: fn(u16) -> [u8; 2]| long.encode_utf16().flat_map(unit).collect::<Vec<u8>>();
    let (little, big) = (utf16(u16::to_le_bytes), utf16(u16::to_be_bytes));
    // `echo >>` leaves half a character at the end of a UTF-16 file.
    let appended = [&little[..], b"\n"].concat();
    let windows = format!("\u{FEFF}{}", SAMPLE.replace('\n', "\r\n").replace(' ', "\t"));
    let latin1 = [b"# caf\xe9", &[0xE9; 9000][..], b"\n", SAMPLE.as_bytes(), b"# caf\xe9"].concat();
    for bytes in [
        SAMPLE.into(),
        SAMPLE.to_uppercase().into(),
        windows.into(),
        long.into(),
        little,
        big,
        appended,
        latin1,
    ] {
        let all = with_files(&[(USER, &bytes)], &[]).unwrap();
        assert!(all.strict && all.trusts(ip("2001:db8::1")));
        let (redis, other) = (all.clone().for_program("redis-server"), all.for_program("nginx"));
        let choose = |all: &Settings, peer, port| all.transport_for(ip(peer), port);
        assert_eq!(choose(&redis, "198.51.100.1", 7010), Transport::Rsocket);
        assert_eq!(choose(&redis, "192.0.2.1", 7011), Transport::Shm);
        assert_eq!(choose(&other, "198.51.100.1", 7010), Transport::Tcp);
        assert_eq!([53, 54].map(|port| other.names_udp(ip("192.0.2.1"), port)), [true, false]);
        assert_eq!(
            other.path_policy(ip("198.51.100.1")),
            PathPolicy { traffic_class: Some(106), mtu: Some(1024) }
        );
        assert_eq!(other.path_policy(ip("192.0.2.1")), PathPolicy::default());
    }
}

#[test]
fn later_layers_win_and_are_named() {
    let files: &[(&str, &[u8])] = &[
        ("etc/rdma/rsocket/sqsize_default", b"100\n"),
        ("etc/rdma/rsocket/inline_default", b"32\n"),
        ("etc/rdma/rsocket/polling_time", b"7"),
        (SYSTEM, b"spin_us = 8\nlog = true\nupgrade_after = 1\n[[rule]]\nport = 1\ntransport = 'sdp'"),
        (USER, b"\nlog = false\nupgrade_after = 2\nkey_file = 'Key'\n[[rule]]\nport = 1\ntransport = 'rdma'"),
    ];
    let all =
        with_files(files, &[("RSOCK_UPGRADE_AFTER", "3"), ("RS_INLINE", "16"), ("RS_RQ_SIZE", "0")]).unwrap();
    for (key, value, origin) in [
        ("send_queue", "100", "sqsize_default:1"),
        ("receive_queue", "384", "default"),
        ("inline", "16", "RS_INLINE"),
        ("spin_us", "8", "etc/rsock/config.toml:1"),
        ("log", "false", ".config/rsock/config.toml:2"),
        ("upgrade_after", "3", "RSOCK_UPGRADE_AFTER"),
    ] {
        let row = all.listing().find(|row| row.0 == key).unwrap();
        assert!(row.1 == value && row.2.to_string().ends_with(origin), "{row:?}");
    }
    assert!(all.key_file.as_ref().unwrap().ends_with("h/.config/rsock/Key"));
    assert_eq!(all.transport_for(ip("::1"), 1), Transport::Rdma);
    let all = with_files(files, &[("RSOCK_TRANSPORT", "tcp")]).unwrap();
    assert_eq!(all.transport_for(ip("::1"), 1), Transport::Tcp);
}

#[test]
fn a_mistake_names_the_file_the_line_and_the_key() {
    for (text, expected) in [
        ("\ntransport = 'fast'", r#":2: transport = "fast": expected auto,"#),
        ("tranport = 'shm'", r#":1: tranport = "shm": no such setting"#),
        ("version = 2\nnew = 1", r#":1: version = "2": this release reads version 1"#),
        ("log = true\ntransport = shm", r#":2: "transport = shm": "#),
        ("log = true\nLOG = false", r#":2: "LOG = false": duplicate key"#),
        ("[[rule]]\ntransport = 'tcp'\nport = 70000", r#":3: port = "70000": expected a port"#),
        ("[[rule]]\nport = 1", ":1: rule = \"\": it needs a transport"),
        ("[[rule]]\nmtu = 1500", r#":2: mtu = "1500": expected 256,"#),
        ("[[rule]]\nprotocol = 'udp'\ntransport = 'sdp'", ":1: rule = \"\": UDP can only"),
        ("[rule]\nport = 1", ":1: rule = \"\": expected [[rule]]"),
    ] {
        let mistake = with_files(&[(SYSTEM, text.as_bytes())], &[]).unwrap_err();
        assert!(mistake.starts_with(&format!("/{SYSTEM}{expected}")), "{mistake}");
    }
    assert!(read(&[("RSOCK_CONFIG", "/gone")]).unwrap_err().contains("/gone: No such file"));
}

#[test]
fn stocks_preload_config_chooses_programs_and_families() {
    let text =
        b"# all\nIPERF * * *\nnc AF_INET6 stream ipproto_tcp extra\nudpong inet dgram *\nshort *\nx y * *\n";
    let all =
        with_files(&[("etc/rdma/rsocket/preload_config", text)], &[("RSOCK_TRANSPORT", "rsocket")]).unwrap();
    let native = |program: &str| {
        let all = all.clone().for_program(program);
        let [v4, v6] = ["192.0.2.1", "2001:db8::1"].map(|peer| all.transport_for(ip(peer), 1).is_native());
        [v4, v6, all.names_udp(ip("192.0.2.1"), 1)]
    };
    assert_eq!(native("iperf3"), [true, true, false]);
    assert_eq!(native("nc"), [false, true, false]);
    assert_eq!(native("udpong"), [false, false, true]);
    assert_eq!(native("short"), [false; 3]);
}

#[test]
fn damaged_files_give_a_line_of_text() {
    for seed in 0..2000 {
        let (mut rng, mut bytes) = (fastrand::Rng::with_seed(seed), SAMPLE.as_bytes().to_vec());
        (0..3).for_each(|_| bytes[rng.usize(..SAMPLE.len())] = rng.u8(..));
        fuzz(&bytes);
    }
}

/// The sample again, in the other forms that TOML has.
const INLINE: &str = r#"'version' = 0x1
"transport" = """
shm"""
strict = "\u0079es" # yes
trust = [ [ "192.0.2.0/24" ], # one
  '''2001:db8::/32''', [], ]
rule = [ { program = "redis-*", port = "7000-7010", transport = "rsocket" },
  { address = "198.51.100.0/24", transport = "tcp",
    traffic_class = +106, mtu = 1_024, },
  { protocol = "udp", port = 0o65, transport = "rsocket" } ]
"#;

fn parsed(text: &str) -> Result<Vec<String>, BadSetting> {
    let mut all = Settings::DEFAULT;
    file::parse(&mut all, text, Path::new("/f"), None)?;
    Ok(all.listing().map(|row| row.1).chain(all.rules.iter().map(Rule::to_string)).collect())
}

/// Writes what the `toml` crate has read in the plainest form. `None` if it has values that no setting takes.
fn plainly(table: &toml::de::DeTable<'_>) -> Option<String> {
    use toml::de::DeValue;
    fn text_of(value: &DeValue<'_>) -> Option<String> {
        Some(match value {
            DeValue::String(text) => text.trim().into(),
            DeValue::Integer(number) => {
                i128::from_str_radix(number.as_str(), number.radix()).ok()?.to_string()
            }
            DeValue::Boolean(switch) => switch.to_string(),
            DeValue::Array(items) => {
                items.iter().map(|item| text_of(item.get_ref())).collect::<Option<Vec<_>>>()?.join(",")
            }
            _ => return None,
        })
    }
    let quote =
        |text: &str| text.chars().map(|letter| format!("\\U{:08x}", letter as u32)).collect::<String>();
    let (mut pairs, mut rules) = (String::new(), String::new());
    for (key, value) in table {
        if key.get_ref() == "rule" {
            for rule in value.get_ref().as_array()?.iter() {
                rules += &format!("[[rule]]\n{}", plainly(rule.get_ref().as_table()?)?);
            }
        } else {
            pairs += &format!("\"{}\" = \"{}\"\n", quote(key.get_ref()), quote(&text_of(value.get_ref())?));
        }
    }
    Some(pairs + &rules)
}

#[test]
fn every_file_that_the_toml_crate_reads_means_the_same_here() {
    assert_eq!(parsed(INLINE).unwrap(), parsed(SAMPLE).unwrap());
    let mut valid = 0;
    for seed in 0..20_000 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut text = String::from(if rng.bool() { SAMPLE } else { INLINE });
        let at = rng.usize(..text.len() - 2);
        let piece = rng.choice([
            "", " ", "\n", "\r", "\r\n", "#", ",", ".", "=", "[", "]", "{", "}", "'", "\"", "\\", "0", "_",
        ]);
        text.replace_range(at..at + rng.usize(..3), piece.unwrap());
        let plain = toml::de::DeTable::parse(&text).ok().and_then(|table| plainly(table.get_ref()));
        if let Some(expected) = plain.and_then(|plain| parsed(&plain).ok()) {
            assert_eq!(parsed(&text), Ok(expected), "{text}");
            valid += 1;
        }
    }
    assert!(valid > 1000, "{valid}");
}

#[test]
fn reading_for_one_program_decides_as_reading_everything_does() {
    let root = std::env::temp_dir().join(format!("rsock-config-{}", fastrand::u64(..)));
    let filters = "x inet * *\nnc inet6 * *\nn inet6 * *\nredis inet dgram *\nredis * * *\n";
    for (name, text) in
        [(SYSTEM, &SAMPLE.replace("\"shm", "\"rsocket")[..]), ("etc/rdma/rsocket/preload_config", filters)]
    {
        std::fs::create_dir_all(root.join(name).parent().unwrap()).unwrap();
        std::fs::write(root.join(name), text).unwrap();
    }
    let decisions = |all: Settings| {
        let places = [("192.0.2.1", 7000), ("198.51.100.1", 7000), ("::1", 53), ("192.0.2.1", 1)];
        let choices =
            places.map(|(peer, port)| (all.transport_for(ip(peer), port), all.names_udp(ip(peer), port)));
        (choices, all.may_use(Transport::is_native), all.rules.len())
    };
    for program in ["Redis-server", "nc", "x", "nginx"] {
        let everything = Settings::read_under(&root, |_| None).unwrap().for_program(program);
        assert_eq!(decisions(Settings::read_for(program, &root, |_| None).unwrap()), decisions(everything));
    }
    std::fs::remove_dir_all(&root).unwrap();
}
