//! `rsock status --summary` and `--prometheus`, from outside.

mod common;

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};

use common::{outcome, rsock, scratch};
use serde_json::{Value, json};

/// Takes the name of its argument, and runs each line of its input as Python.
const PUPPET: &str = "import ctypes, os, socket, struct, sys, threading, time
open('/proc/self/comm', 'w').write(sys.argv[1])
listener = socket.create_server(('127.0.0.1', 0))
def pair(port=0):
    a = socket.socket(); a.setsockopt(1, socket.SO_REUSEADDR, 1); a.bind(('127.0.0.1', port))
    a.connect(listener.getsockname()); return a, listener.accept()[0]
def trips(ends, count):
    before = ends[0].getsockopt(6, socket.TCP_INFO, 160)[152:]
    for _ in range(count): ends[0].send(bytes(999)); ends[1].send(ends[1].recv(999)[:1]); ends[0].recv(1)
    return before == ends[0].getsockopt(6, socket.TCP_INFO, 160)[152:]
def on_lane():
    ends = pair()
    while not trips(ends, 10): time.sleep(0.01)
    return ends
def close(ends): ends[0].close(); ends[1].close()
for line in sys.stdin: exec(line); print(flush=True)";

struct Puppet(Child);

impl Puppet {
    fn start(name: &str) -> Self {
        Self(
            rsock(&["run", "python3", "-c", PUPPET, name])
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .spawn()
                .unwrap(),
        )
    }

    fn run(&mut self, line: &str) {
        writeln!(self.0.stdin.as_mut().unwrap(), "{line}").unwrap();
        assert_eq!(BufReader::new(self.0.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap(), 1);
    }

    fn status(&self, flags: &[&str]) -> String {
        outcome(rsock(&["status", &self.0.id().to_string()]).args(flags)).1
    }
}

impl Drop for Puppet {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// The sum of the series that start so.
fn sum(text: &str, start: &str) -> u64 {
    text.lines()
        .filter(|line| line.starts_with(start))
        .map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap())
        .sum()
}

#[test]
fn totals_outlive_connections_and_processes() {
    let (mut puppet, state) = (Puppet::start("counted"), scratch("totals").join("state.json"));
    let look = || {
        let (status, text, errors) =
            outcome(rsock(&["status", "--prometheus", "--summary", "--state"]).arg(&state));
        assert!(status == 0 && !text.contains("pid="), "{errors}");
        let of =
            |name: &str, path: &str| sum(&text, &format!("rsock_{name}{{program=\"counted\",path={path}"));
        [
            of("bytes_total", ""),
            of("closed_connections_total", "\"shm"),
            of("closed_connections_total", "\"tcp"),
            of("fallbacks_total", ""),
        ]
    };
    puppet.run("first = on_lane(); trips(first, 1000)");
    let open = look();
    assert!(open[0] > 2_000_000 && open[1..] == [0; 3], "{open:?}");
    // Both ends of each round trip count its 1,000 bytes.
    puppet.run("trips(first, 500); close(first)");
    assert_eq!(look(), [open[0] + 1_000_000, 2, 0, 0]);
    puppet.run("for _ in range(3): short = pair(); trips(short, 1); close(short)");
    let closed = look();
    assert_eq!((closed[0], closed[1] + closed[2]), (open[0] + 1_006_000, 8));
    puppet.run(
        "last = on_lane(); last[0].setsockopt(1, socket.SO_RCVLOWAT, 1); last[0].send(b'!', socket.MSG_OOB)",
    );
    let fallen = look();
    drop(puppet);
    assert!(
        fallen[3] >= 1 && look().iter().zip(fallen).all(|(after, before)| *after >= before),
        "{fallen:?}"
    );
}

#[test]
fn a_process_with_only_short_connections_is_counted_too() {
    let mut puppet = Puppet::start("short");
    puppet.run("for _ in range(50): short = pair(); trips(short, 1); close(short)");
    let text = puppet.status(&["--prometheus"]);
    assert_eq!(
        (sum(&text, "rsock_closed_connections_total"), sum(&text, "rsock_bytes_total")),
        (100, 100_000)
    );
}

#[test]
fn a_reset_socket_neither_repeats_a_series_nor_lowers_one() {
    let mut puppet = Puppet::start("a\"b\\");
    puppet.run("old = on_lane(); port = old[0].getsockname()[1]");
    puppet.run(
        "old[0].setsockopt(1, socket.SO_LINGER, struct.pack('ii', 1, 0)); old[0].close(); time.sleep(0.3)",
    );
    let text = puppet.status(&["--prometheus"]);
    assert!(!text.lines().any(|line| line.contains("via=\"tcp\"") && line.ends_with(" 0")), "{text}");
    puppet.run("new = pair(port); trips(new, 100)");
    let text = puppet.status(&["--prometheus"]);
    let mut names: Vec<_> = text.lines().map(|line| line.rsplit_once(' ').unwrap().0).collect();
    names.sort_unstable();
    assert!(
        names.windows(2).all(|two| two[0] != two[1]) && sum(&text, "rsock_connection_info") == 2,
        "{text}"
    );
}

#[test]
fn the_summary_has_a_row_for_each_program_path_and_reason() {
    let mut puppet = Puppet::start("summed");
    puppet.run("idle = [pair() for _ in range(100)]; busy = on_lane()");
    let report: Value = serde_json::from_str(&puppet.status(&["--summary", "--json"])).unwrap();
    let brief =
        |group: &Value| json!([group["program"], group["path"], group["reason_code"], group["connections"]]);
    let groups: Vec<_> = report["groups"].as_array().unwrap().iter().map(brief).collect();
    assert_eq!(json!(groups), json!([["summed", "tcp", "not_busy", 200], ["summed", "shm", null, 2]]));
    assert_eq!(puppet.status(&["--summary"]).lines().count(), 3);

    puppet.run("threading.Thread(target=trips, args=(busy, 10**9), daemon=True).start()");
    let mut watch: Command = rsock(&["status", "-s", "--json", "--watch=0.1", &puppet.0.id().to_string()]);
    let mut watch = watch.stdout(Stdio::piped()).spawn().unwrap();
    let is_moving = |line: String| {
        serde_json::from_str::<Value>(&line).unwrap()["groups"][1]["fast_bytes_per_second"].as_u64() > Some(0)
    };
    assert!(
        BufReader::new(watch.stdout.take().unwrap()).lines().take(600).map(Result::unwrap).any(is_moving)
    );
    watch.wait().unwrap();
}

#[test]
fn a_process_whose_main_thread_has_ended_is_still_seen() {
    let mut puppet = Puppet::start("headless");
    puppet.run("busy = on_lane()");
    let is_over = "open(f'/proc/{os.getpid()}/stat').read().split()[2] == 'Z'";
    let waiter =
        format!("exec(\"while not {is_over}: time.sleep(0.01)\") or print(flush=True) or time.sleep(600)");
    puppet.run(&format!(
        "threading.Thread(target=lambda: {waiter}).start(); ctypes.CDLL(None).pthread_exit(0)"
    ));
    assert_eq!(
        puppet.status(&[]).lines().filter(|line| line.contains("headless") && line.contains(" shm ")).count(),
        2
    );
}

#[test]
fn the_doctor_keeps_its_findings_when_a_name_has_no_address() {
    let (status, text, _) = outcome(&mut rsock(&["doctor", "--json", "no such host"]));
    let findings = serde_json::from_str::<Value>(&text).unwrap()["findings"].as_array().unwrap().clone();
    assert!(status == 1 && findings.len() > 3 && findings.last().unwrap()["topic"] == "host", "{text}");
}
