//! Works out the least that must change in a service for it to get lanes.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rsock::config::{KEEP_VARIABLE, KEY_VARIABLE, SYSTEM_KEY};

use super::unit::Unit;

/// The system calls that the preload tries before it uses lanes. See docs/system-calls.md.
const SYSTEM_CALLS: &str = "openat read pread64 write sendfile close lseek fcntl ioctl dup3 pipe2 fstat newfstatat statx \
    fstatfs getdents64 faccessat readlinkat memfd_create ftruncate fallocate mmap mprotect mremap munmap madvise brk socket \
    socketpair bind listen accept4 connect shutdown getsockname getpeername getsockopt setsockopt sendto sendmsg recvfrom \
    recvmsg ppoll epoll_create1 epoll_ctl epoll_pwait eventfd2 futex sched_yield clock_nanosleep clock_gettime clone clone3 \
    set_robust_list rseq prctl sched_getaffinity exit exit_group wait4 rt_sigaction rt_sigprocmask rt_sigpending \
    rt_sigtimedwait rt_tgsigqueueinfo tgkill kill getpid gettid getuid geteuid getrandom prlimit64 getrusage";
const OLDER_CALLS: &str =
    if cfg!(target_arch = "x86_64") { "open dup2 access readlink poll epoll_wait" } else { "" };
/// Enough locked memory for the rails to a few dozen peer processes.
const LOCKED_MEMORY: u64 = 64 << 20;

pub struct Host {
    pub library: PathBuf,
    /// What names that in `LD_PRELOAD`.
    pub preload_entry: PathBuf,
    pub has_rdma: bool,
    pub needs_key: bool,
}

/// Quotes a word as systemd.syntax(7) and systemd.unit(5) ask.
fn quote(word: &str) -> Result<String> {
    ensure!(!word.contains(char::is_control), "{word:?} cannot be written in a unit");
    Ok(format!("\"{}\"", word.replace('\\', "\\\\").replace('"', "\\\"").replace('%', "%%")))
}

fn text_of(path: &Path) -> Result<&str> {
    path.to_str().with_context(|| format!("{path:?} cannot be written in a unit"))
}

/// The drop-in's section, with the reason for each setting in a comment.
pub fn for_unit(unit: &Unit, host: &Host) -> Result<String> {
    let is_under = |folders: &[&str]| folders.iter().any(|folder| host.library.starts_with(folder));
    let is_hidden = (unit.is_on("ProtectHome") && is_under(&["/home", "/root"]))
        || (unit.is_on("PrivateTmp") && is_under(&["/tmp", "/var/tmp"]))
        || unit.is_on("RootDirectory")
        || unit.is_on("RootImage");
    ensure!(!is_hidden, "{} cannot see {:?}; install rsock where it can", unit.name, host.library);

    let mut text = String::from("[Service]\n");
    let mut add = |why: &str, settings: &str| text += &format!("# {why}\n{settings}\n");
    let variables = shlex::split(unit.text("Environment")).unwrap_or_default();
    let others = variables.iter().filter_map(|variable| variable.strip_prefix("LD_PRELOAD="));
    let preloads: Vec<_> = others.chain([text_of(&host.preload_entry)?]).collect();
    add(
        "Load rsock, even where a launcher clears the environment.",
        &format!("Environment={} {KEEP_VARIABLE}=1", quote(&format!("LD_PRELOAD={}", preloads.join(":")))?),
    );
    let may_execute = |path: &str| host.library.starts_with(path.trim_start_matches(['-', '+']));
    if unit.is_on("NoExecPaths") && !unit.words("ExecPaths").any(may_execute) {
        add("The loader must be able to map it.", &format!("ExecPaths={}", quote(text_of(&host.library)?)?));
    }
    if unit.is_on("PrivateUsers") {
        add("A lane on one host must know which user has the other end.", "PrivateUsers=no");
    }
    let families = unit.forbidden("RestrictAddressFamilies", ["AF_UNIX", "AF_NETLINK"]).join(" ");
    if !families.is_empty() {
        add("rsock finds and checks its peer through these.", &format!("RestrictAddressFamilies={families}"));
    }
    let calls = unit.forbidden(
        "SystemCallFilter",
        [SYSTEM_CALLS, OLDER_CALLS].iter().flat_map(|calls| calls.split_whitespace()),
    );
    if !calls.is_empty() {
        add("Lanes need these system calls.", &format!("SystemCallFilter={}", calls.join(" ")));
    }
    if host.has_rdma && unit.text("LimitMEMLOCKSoft").parse().is_ok_and(|limit: u64| limit < LOCKED_MEMORY) {
        let hard = unit
            .text("LimitMEMLOCK")
            .parse()
            .map_or("infinity".into(), |limit: u64| limit.max(LOCKED_MEMORY).to_string());
        add("RDMA pins its buffers.", &format!("LimitMEMLOCK={LOCKED_MEMORY}:{hard}"));
    }
    if host.has_rdma && unit.is_on("PrivateDevices") {
        add("Its private /dev gets the RDMA devices.", "BindPaths=-/dev/infiniband");
    }
    let limits_devices =
        unit.is_on("PrivateDevices") || unit.is_on("DeviceAllow") || unit.text("DevicePolicy") != "auto";
    if host.has_rdma && limits_devices {
        add(
            "It may open the RDMA devices.",
            "DeviceAllow=char-infiniband_verbs rw\nDeviceAllow=/dev/infiniband/rdma_cm rw",
        );
    }
    if host.needs_key && unit.is_on("DynamicUser") {
        add(
            "Its user changes, so it is given its own copy of the site key.",
            &format!("LoadCredential=rsock-key:{SYSTEM_KEY}\nEnvironment={KEY_VARIABLE}=%d/rsock-key"),
        );
    }
    Ok(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settings(properties: &str, has_rdma: bool) -> Result<Vec<String>> {
        let host = Host {
            library: "/home/a%/p.so".into(),
            preload_entry: "/${LIB}/p%.so".into(),
            has_rdma,
            needs_key: false,
        };
        let text = for_unit(&Unit::parse(&format!("DevicePolicy=auto\n{properties}")), &host)?;
        Ok(text.lines().filter(|line| !line.starts_with(['#', '['])).map(String::from).collect())
    }

    #[test]
    fn only_what_a_unit_forbids_is_loosened() {
        let open =
            "PrivateUsers=no\nRestrictAddressFamilies=~\nSystemCallFilter=~\nLimitMEMLOCKSoft=infinity";
        assert_eq!(
            settings(open, true).unwrap(),
            [r#"Environment="LD_PRELOAD=/${LIB}/p%%.so" RSOCK_KEEP_PRELOAD=1"#]
        );
        let strict = "Environment=A=b LD_PRELOAD=jemalloc.so\nPrivateUsers=yes\nRestrictAddressFamilies=AF_INET AF_UNIX\n\
                      SystemCallFilter=~mount memfd_create:EPERM\nPrivateDevices=yes\nNoExecPaths=/\nExecPaths=/usr/lib";
        assert_eq!(
            settings(strict, false).unwrap(),
            [
                r#"Environment="LD_PRELOAD=jemalloc.so:/${LIB}/p%%.so" RSOCK_KEEP_PRELOAD=1"#,
                r#"ExecPaths="/home/a%%/p.so""#,
                "PrivateUsers=no",
                "RestrictAddressFamilies=AF_NETLINK",
                "SystemCallFilter=memfd_create"
            ]
        );
        assert!(settings("ProtectHome=yes", false).is_err());
    }

    #[test]
    fn the_system_calls_are_those_of_the_manual() {
        let rows = include_str!("../../../docs/system-calls.md")
            .split("## The calls that are tried")
            .nth(1)
            .unwrap();
        let rows = rows.lines().filter(|line| line.starts_with('|')).skip(2).take(6);
        let mut listed: Vec<_> = rows.flat_map(|row| row.split('`').skip(1).step_by(2)).collect();
        let mut ours: Vec<_> = SYSTEM_CALLS
            .split_whitespace()
            .chain("open dup2 access readlink poll epoll_wait".split(' '))
            .collect();
        listed.sort_unstable();
        ours.sort_unstable();
        assert_eq!(ours, listed);
    }
}
