//! The lines of stock's preload_config, which choose the programs and sockets that use rsocket.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::Path;

use super::{Origin, Rule, Subnet, Transport};

/// The rest of a longer line is ignored.
const MAX_LINE: usize = 4096;
const FAMILIES: [(&str, IpAddr); 2] =
    [("inet", IpAddr::V4(Ipv4Addr::UNSPECIFIED)), ("inet6", IpAddr::V6(Ipv6Addr::UNSPECIFIED))];

/// One line, in lower case and without prefixes such as `AF_`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Filter {
    origin: Origin,
    /// The start of the program's name.
    program: String,
    family: String,
    takes_tcp: bool,
    /// The line asks for UDP by name. A `*` is not enough, since plain UDP peers could not read rsocket's datagrams.
    names_udp: bool,
}

impl Filter {
    /// Parses `program family type protocol`. Returns `None` for a comment, or for a line that makes no sense.
    pub fn parse(line: &str, path: &Path, line_number: usize) -> Option<Self> {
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
        let socket_type = next(&["sock_"], &["stream", "dgram"])?;
        let protocol = next(&["ipproto_"], &["tcp", "udp"])?;
        let says_tcp = socket_type == "stream" || protocol == "tcp";
        let says_udp = socket_type == "dgram" || protocol == "udp";
        Some(Self {
            origin: Origin::File(path.into(), line_number),
            program: program.trim_end_matches('*').into(),
            family: family.into(),
            takes_tcp: !says_udp,
            names_udp: says_udp && !says_tcp,
        })
    }

    pub fn is_for(&self, program: &str) -> bool {
        program.starts_with(&self.program)
    }

    /// Whether the two lines choose the same sockets of their programs.
    pub fn is_same_kind(&self, other: &Self) -> bool {
        self.family == other.family && self.takes_tcp == other.takes_tcp && self.names_udp == other.names_udp
    }
}

/// The rules that these filters amount to for one program. If there is any filter, the sockets that no filter
/// chooses stay with the kernel.
pub fn rules(filters: &[Filter], program: &str) -> Vec<Rule> {
    let Some(first) = filters.first() else { return Vec::new() };
    let mut rules = Vec::new();
    for (family, wildcard) in FAMILIES {
        let matching = || {
            filters.iter().filter(|filter| filter.is_for(program) && ["*", family].contains(&&*filter.family))
        };
        let rule = |filter: &Filter, is_udp, transport| Rule {
            address: Some(Subnet::family_of(wildcard)),
            is_udp,
            transport: Some(transport),
            ..Rule::new(filter.origin.clone())
        };
        if !matching().any(|filter| filter.takes_tcp) {
            rules.push(rule(first, false, Transport::Tcp));
        }
        if let Some(filter) = matching().find(|filter| filter.names_udp) {
            rules.push(rule(filter, true, Transport::Rsocket));
        }
    }
    rules
}
