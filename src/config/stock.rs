//! The files and variables of rdma-core's rsocket. As there, whatever makes no sense is skipped.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::Path;

use super::fields::{self, MAX_ENTRIES};
use super::{BadSetting, Origin, Rule, Settings, Subnet, Transport, read_text};
use crate::sys::files;

/// The rest of a longer line of preload_config is ignored.
const MAX_LINE: usize = 4096;
const FILES: [(&str, &str); 7] = [
    ("mem_default", "receive_buffer"),
    ("wmem_default", "send_buffer"),
    ("sqsize_default", "send_queue"),
    ("rqsize_default", "receive_queue"),
    ("inline_default", "inline"),
    ("iomap_size", "iomap_size"),
    ("polling_time", "spin_us"),
];
const VARIABLES: [(&str, &str); 4] = [
    ("RS_SQ_SIZE", "send_queue"),
    ("RS_RQ_SIZE", "receive_queue"),
    ("RS_INLINE", "inline"),
    ("RDMAV_FORK_SAFE", "fork_scheme"),
];
const FAMILIES: [(&str, IpAddr); 2] =
    [("inet", IpAddr::V4(Ipv4Addr::UNSPECIFIED)), ("inet6", IpAddr::V6(Ipv6Addr::UNSPECIFIED))];

/// A line of preload_config, in lower case and without the words' prefixes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Filter {
    origin: Origin,
    program: String,
    family: String,
    takes_tcp: bool,
    /// A `*` is not enough, since plain UDP peers could not read what we send.
    names_udp: bool,
}

fn set(all: &mut Settings, key: &str, value: &str, origin: Origin) {
    fields::named(key).into_iter().for_each(|field| _ = all.set(field, value, origin.clone()));
}

pub fn read_files(all: &mut Settings, folder: &Path) -> Result<(), BadSetting> {
    if !files::status(folder).is_ok_and(|file| file.st_mode & libc::S_IFMT == libc::S_IFDIR) {
        return Ok(());
    }
    for (path, key) in FILES.map(|(name, key)| (folder.join(name), key)) {
        let text = read_text(&path).unwrap_or_default();
        set(all, key, text.split_whitespace().next().unwrap_or(""), Origin::File(path, 1));
    }
    all.files.push(folder.into());
    let path = folder.join("preload_config");
    match read_text(&path) {
        Ok(text) => parse_filters(all, &text, &path),
        // Going on without its filters would move programs that it leaves on TCP.
        Err(error) if matches!(error.kind(), ErrorKind::OutOfMemory | ErrorKind::FileTooLarge) => {
            Err(BadSetting::in_file(&path, error))
        }
        Err(_) => Ok(()),
    }
}

pub fn read_variables(all: &mut Settings, variable: impl Fn(&str) -> Option<OsString>) {
    for (name, key) in VARIABLES {
        let number = variable(name).and_then(|value| value.to_str()?.trim().parse::<i64>().ok());
        if let Some(number) = number.filter(|number| *number != 0) {
            set(all, key, &if key == "fork_scheme" { 1 } else { number }.to_string(), Origin::Variable(name));
        }
    }
}

pub fn parse_filters(all: &mut Settings, text: &str, path: &Path) -> Result<(), BadSetting> {
    let parse = |(index, line): (usize, &str)| {
        let line = line.trim_start();
        let line = line[..line.floor_char_boundary(MAX_LINE)].to_lowercase();
        let mut words = line.split_whitespace();
        let program = words.next().filter(|word| !word.starts_with('#'))?;
        let mut next = |prefixes: &[&str], known: &[&str]| {
            let word = words.next()?;
            let word = prefixes.iter().find_map(|prefix| word.strip_prefix(prefix)).unwrap_or(word);
            (word == "*" || known.contains(&word)).then_some(word)
        };
        let family = next(&["af_", "pf_"], &["inet", "inet6", "ib"])?;
        let kinds = [next(&["sock_"], &["stream", "dgram"])?, next(&["ipproto_"], &["tcp", "udp"])?];
        let [says_tcp, says_udp] =
            [["stream", "tcp"], ["dgram", "udp"]].map(|names| kinds.iter().any(|kind| names.contains(kind)));
        Some(Filter {
            origin: Origin::File(path.into(), index + 1),
            program: program.trim_end_matches('*').into(),
            family: family.into(),
            takes_tcp: !says_udp,
            names_udp: says_udp && !says_tcp,
        })
    };
    for (count, filter) in text.lines().enumerate().filter_map(parse).enumerate() {
        if count == MAX_ENTRIES {
            return Err(BadSetting::in_file(path, "more than 250000 lines"));
        }
        // For one program, only the first line counts, and the first of each kind that matches it.
        let is_alike = |kept: &Filter| {
            (&kept.family, kept.takes_tcp, kept.names_udp)
                == (&filter.family, filter.takes_tcp, filter.names_udp)
        };
        let matters = |program: &String| {
            program.starts_with(&filter.program) && !all.filters.iter().skip(1).any(is_alike)
        };
        if count == 0 || all.program.as_ref().is_none_or(matters) {
            all.filters.push(filter);
        }
    }
    Ok(())
}

/// With any filter at all, what none of them takes stays with the kernel.
pub fn rules(filters: &[Filter], program: &str) -> Vec<Rule> {
    let mut rules = Vec::new();
    for (first, (family, any)) in
        filters.first().into_iter().flat_map(|first| FAMILIES.map(|family| (first, family)))
    {
        let matching = || {
            filters.iter().filter(|filter| {
                program.starts_with(&filter.program) && ["*", family].contains(&&*filter.family)
            })
        };
        let mut add = |filter: &Filter, is_udp, transport| {
            let mut rule = Rule::new(filter.origin.clone());
            (rule.address, rule.is_udp, rule.transport) =
                (Some(Subnet::family_of(any)), is_udp, Some(transport));
            rules.push(rule);
        };
        if !matching().any(|filter| filter.takes_tcp) {
            add(first, false, Transport::Tcp);
        }
        matching()
            .filter(|filter| filter.names_udp)
            .take(1)
            .for_each(|filter| add(filter, true, Transport::Rsocket));
    }
    rules
}
