//! The `rsock` command from outside. None of this needs an RDMA device.

mod common;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Command, Stdio};

use common::{RSOCK, outcome, preload, rsock, scratch};

#[test]
fn run_becomes_the_command_and_adds_nothing_to_its_output() {
    let script = "grep -c librsock_preload /proc/$$/maps >/dev/null && echo \"$1\"; exit 7";
    let result = outcome(&mut rsock(&["run", "sh", "-c", script, "sh", "--strict"]));
    assert_eq!(result, (7, "--strict\n".into(), String::new()));
}

#[test]
fn run_passes_on_ignored_signals_and_closed_descriptors() {
    preload();
    let show = "grep SigIgn /proc/$$/status; test -e /proc/$$/fd/0; echo $?";
    for setup in ["", "trap '' PIPE; exec <&-;"] {
        let [plain, launched] = ["", "\"$0\" run --"].map(|launcher| {
            let script = format!("{setup} exec {launcher} sh -c '{show}'");
            outcome(Command::new("sh").args(["-c", &script, RSOCK]).env("RSOCK_TRANSPORT", "shm"))
        });
        assert_eq!(launched, plain);
    }
}

#[test]
fn run_keeps_other_preloads_and_adds_its_own_once() {
    let mut twice = rsock(&["run", "--", RSOCK, "run", "--", "printenv", "LD_PRELOAD"]);
    let (_, list, _) = outcome(twice.env("LD_PRELOAD", "libm.so.6"));
    let ours = preload().with_file_name("by-libc/${LIB}/librsock_preload.so");
    assert_eq!(list, format!("libm.so.6:{}\n", ours.display()));
}

#[test]
fn flags_override_variables() {
    let mut command =
        rsock(&["run", "--transport", "TCP", "--strict", "printenv", "RSOCK_TRANSPORT", "RSOCK_STRICT"]);
    assert_eq!(outcome(command.env("RSOCK_TRANSPORT", "nonsense").env("RSOCK_STRICT", "0")).1, "tcp\n1\n");
}

#[test]
fn run_says_what_is_wrong() {
    let (status, _, error) = outcome(&mut rsock(&["run", "no-such-program"]));
    assert!(status == 127 && error.contains("\"no-such-program\""), "{error}");
    assert_eq!(outcome(&mut rsock(&["run", "/dev/null"])).0, 126);
    assert_eq!(outcome(rsock(&["run", "true"]).env("RSOCK_PRELOAD", "/missing.so")).0, 125);
    let (status, _, error) = outcome(&mut rsock(&["run", "--transport", "pigeon", "true"]));
    assert!(status == 2 && error.contains("expected auto, shm, rdma, rsocket, sdp or tcp"), "{error}");
}

#[test]
fn a_bare_preload_warns_of_a_mistake_and_lets_the_program_run() {
    let mut echo = Command::new("echo");
    let (status, output, error) =
        outcome(echo.arg("fine").env("LD_PRELOAD", preload()).env("RSOCK_TRANSPORT", "x"));
    assert_eq!((status, output.as_str()), (0, "fine\n"));
    assert!(
        error.ends_with(
            "RSOCK_TRANSPORT=\"x\": expected auto, shm, rdma, rsocket, sdp or tcp; leaving TCP sockets alone\n"
        ),
        "{error}"
    );
}

#[test]
fn strict_rsocket_never_uses_tcp() {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let script = format!("exec 3<>/dev/tcp/127.0.0.1/{}", listener.local_addr().unwrap().port());
    assert_eq!(outcome(&mut rsock(&["run", "bash", "-c", &script])).0, 0);
    listener.accept().unwrap();
    assert_eq!(
        outcome(&mut rsock(&["run", "--transport", "rsocket", "--strict", "bash", "-c", &script])).0,
        1
    );
    listener.set_nonblocking(true).unwrap();
    assert!(listener.accept().is_err());
}

#[test]
fn one_private_key_is_made_and_kept_until_it_is_replaced() {
    let home = scratch("key");
    let (path, run) =
        (home.join(".config/rsock/key"), |words: &[&str]| outcome(rsock(words).env("HOME", &home)));
    let racers: Vec<_> =
        (0..4).map(|_| rsock(&["key"]).env("HOME", &home).stdout(Stdio::piped()).spawn().unwrap()).collect();
    let shown: Vec<_> = racers.into_iter().map(|racer| racer.wait_with_output().unwrap().stdout).collect();
    let first = run(&["key"]).1;
    assert!(shown.iter().all(|line| line == first.as_bytes()) && first.ends_with("/.config/rsock/key\n"));
    assert_ne!(run(&["key", "--replace"]).1, first);
    fs::remove_file(&path).unwrap();
    assert_eq!(run(&["run", "true"]), (0, String::new(), String::new()));
    assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);
    assert_eq!(fs::read_dir(path.parent().unwrap()).unwrap().count(), 1);
    fs::set_permissions(&path, fs::Permissions::from_mode(0o644)).unwrap();
    assert!(matches!(run(&["key"]), (1, _, error) if error.contains("chmod 600")));
    assert_eq!(outcome(rsock(&["run", "true"]).env("HOME", "/dev/null")), (0, String::new(), String::new()));
}

#[test]
fn trusted_subnets_are_checked_and_joined() {
    let words = ["run", "--trust", "192.0.2.0/24", "--trust", "2001:db8::/32,::1", "printenv", "RSOCK_TRUST"];
    assert_eq!(outcome(&mut rsock(&words)).1, "192.0.2.0/24,2001:db8::/32,::1/128\n");
    assert_eq!(outcome(&mut rsock(&["run", "--trust", "192.0.2.0/33", "true"])).0, 2);
}

/// What rsock says of a connection over which `before` runs and then `trips` bytes go to and fro.
fn said(flags: &[&str], variables: &[(&str, &str)], before: &str, trips: u32) -> Vec<String> {
    let script = format!(
        "import os, socket, subprocess, time
listener = socket.create_server(('127.0.0.1', 0))
a = socket.create_connection(listener.getsockname()); b = listener.accept()[0]
{before}
for _ in range({trips}): a.send(b'x'); b.recv(1); b.send(b'x'); a.recv(1); time.sleep(0.002)
print(len(os.listdir('/proc/self/task')))"
    );
    let mut command = rsock(&[&["run"], flags, &["python3", "-c", &script]].concat());
    let (status, threads, log) = outcome(command.envs(variables.iter().copied()));
    assert_eq!(status, 0, "{log}");
    assert!(trips > 1 || threads == "1\n");
    let mut paths: Vec<_> = log.lines().map(|line| line.splitn(3, ": ").last().unwrap().to_owned()).collect();
    paths.truncate(2);
    paths
}

#[test]
fn the_log_names_each_path_and_reason() {
    let log = |flags: &[&str], before, trips| said(flags, &[("RSOCK_LOG", "1")], before, trips);
    assert_eq!(log(&[], "", 200), ["shm"; 2]);
    assert_eq!(log(&[], "", 1), ["tcp (not busy yet)"; 2]);
    assert_eq!(log(&["--transport", "rdma"], "", 200), ["tcp (loopback address)"; 2]);
    let stdio = "the socket is used through stdio, as by fdopen or dprintf; use read and write";
    let mut both_ends = log(&[], "import ctypes; ctypes.CDLL(None).fdopen(a.fileno(), b'r')", 200);
    both_ends.sort();
    assert_eq!(both_ends, [format!("tcp (the peer declined: {stdio})"), format!("tcp ({stdio})")]);
}

#[test]
fn strict_reports_only_busy_connections_that_stay_on_tcp() {
    let low_water =
        "for s in a, b: s.setsockopt(1, socket.SO_RCVLOWAT, 2); s.setsockopt(1, socket.SO_RCVLOWAT, 1)";
    assert_eq!(
        said(&["--strict"], &[], low_water, 200),
        ["tcp (the program set SO_RCVLOWAT; turn that off in the program)"; 2]
    );
    for (flags, before, trips) in
        [(&["--strict"][..], "", 200), (&["--strict"], low_water, 1), (&[], low_water, 200)]
    {
        assert_eq!(said(flags, &[], before, trips), [""; 0]);
    }
}

#[test]
fn under_the_name_of_stocks_preload_it_is_native() {
    let link = scratch("stock").join("librspreload.so");
    std::os::unix::fs::symlink(preload(), &link).unwrap();
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let script = format!("exec 3<>/dev/tcp/127.0.0.1/{}", listener.local_addr().unwrap().port());
    let status = |library: &Path| {
        outcome(
            Command::new("bash").args(["-c", &script]).env("LD_PRELOAD", library).env("RSOCK_STRICT", "1"),
        )
        .0
    };
    assert_eq!((status(preload()), status(&link)), (0, 1));
}
