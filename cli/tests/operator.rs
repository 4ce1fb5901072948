//! `rsock status`, `config`, `doctor` and `run --summary`, from outside.

mod common;

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, Stdio};

use common::{RSOCK, outcome, preload, rsock, scratch};
use serde_json::Value;

/// Puts 1,000,000 bytes through a connection that is on a lane, and holds it until its input ends.
const TRAFFIC: &str = "import socket, sys
listener = socket.create_server(('127.0.0.1', 0))
a = socket.create_connection(listener.getsockname()); b = listener.accept()[0]
on_tcp = lambda: a.getsockopt(6, socket.TCP_INFO, 160)[152:]  # segments with data
def trips(count):
    before = on_tcp()
    for _ in range(count): a.send(bytes(1000)); b.send(b.recv(1000)[:1]); a.recv(1)
    return before == on_tcp()
while not trips(10): __import__('time').sleep(0.01)
trips(1000); print(flush=True); sys.stdin.read()";

fn started(command: &mut Command) -> Child {
    let mut child =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    assert_eq!(BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap(), 1);
    child
}

fn json(command: &mut Command) -> Value {
    serde_json::from_str(&outcome(command).1).unwrap()
}

#[test]
fn status_counts_a_lane_in_every_format_and_keeps_names_as_text() {
    let named = format!("open('/proc/self/comm', 'w').write('a\"\\x1b\\\\b')\n{TRAFFIC}");
    let mut child = started(&mut rsock(&["run", "python3", "-c", &named]));
    let pid = &child.id().to_string();
    let rows = json(&mut rsock(&["status", "--json", pid]))["connections"].as_array().unwrap().clone();
    assert!(rows.len() == 2 && rows.iter().all(|row| row["path"] == "shm" && row["program"] == "a\"?\\b"));
    let most = |field| rows.iter().map(|row| row[field].as_u64().unwrap()).max().unwrap();
    assert!(
        most("fast_sent") >= 1_000_000 && most("fast_sent") == most("fast_received") && most("tcp_sent") > 0
    );
    assert_eq!(outcome(&mut rsock(&["status", pid])).1.matches(" shm ").count(), 2);
    assert!(outcome(&mut rsock(&["status", "--prometheus", pid])).1.contains(r#"program="a\"?\\b""#));

    let mut watch = rsock(&["status", "--json", "--watch=0.05", pid]).stdout(Stdio::piped()).spawn().unwrap();
    let second = BufReader::new(watch.stdout.take().unwrap()).lines().nth(1).unwrap().unwrap();
    assert!(second.contains(r#""fast_bytes_per_second":0"#) && watch.wait().unwrap().success());

    if rustix::process::geteuid().is_root() {
        let copy = std::env::temp_dir().join(format!("rsock-{pid}"));
        assert!(Command::new("cp").arg(RSOCK).arg(&copy).status().unwrap().success());
        let as_stranger = |words: &[&str]| outcome(Command::new(&copy).args(words).uid(65534).gid(65534));
        let (all, one) = (as_stranger(&["status"]), as_stranger(&["status", pid]));
        fs::remove_file(copy).unwrap();
        assert!(all.0 == 0 && !all.1.contains(rows[0]["local"].as_str().unwrap()) && one.0 == 1);
    }
    child.kill().unwrap();
    child.wait().unwrap();
    assert!(outcome(&mut rsock(&["status", pid])).2.contains("no process"));
}

#[test]
fn the_summary_gives_shares_and_reasons() {
    let output =
        started(&mut rsock(&["run", "--summary", "python3", "-c", TRAFFIC])).wait_with_output().unwrap();
    let summary = String::from_utf8(output.stderr).unwrap();
    assert!(
        summary.contains("% of ") && summary.contains(" shm\n") && summary.contains("tcp (not busy yet)"),
        "{summary}"
    );
    let short = "import socket; l = socket.create_server(('127.0.0.1', 0)); socket.create_connection(l.getsockname()).send(b'x')";
    let summary = outcome(&mut rsock(&["run", "--summary", "--transport", "tcp", "python3", "-c", short])).2;
    assert!(
        summary.starts_with("rsock: 0.0% of 1 B") && summary.contains("the settings choose TCP"),
        "{summary}"
    );
}

#[test]
fn the_summary_passes_on_signals_and_the_exit_status() {
    let end = |script| {
        let mut child = started(&mut rsock(&["run", "--summary", "python3", "-c", script]));
        assert!(Command::new("sh").args(["-c", &format!("kill {}", child.id())]).status().unwrap().success());
        child.wait().unwrap()
    };
    assert_eq!(end("import time; print(flush=True); time.sleep(60)").signal(), Some(libc::SIGTERM));
    let caught = "import signal, sys, time; signal.signal(15, lambda *_: sys.exit(9)); print(flush=True); time.sleep(60)";
    assert_eq!(end(caught).code(), Some(9));
}

#[test]
fn run_warns_of_programs_that_it_cannot_reach() {
    let folder = scratch("reach");
    let warning = |name: &str, source: &str, flags: &[&str], mode: u32| {
        let (program, file) = (folder.join(name), folder.join("main.c"));
        fs::write(&file, format!("{source} int main(void) {{ return 3; }}")).unwrap();
        assert!(Command::new("cc").args(flags).arg(file).arg("-o").arg(&program).status().unwrap().success());
        let is_foreign = std::os::unix::fs::chown(&program, Some(65534), None).is_ok();
        fs::set_permissions(&program, fs::Permissions::from_mode(mode)).unwrap();
        let (status, _, error) = outcome(rsock(&["run"]).arg(program));
        assert_eq!(status, 3);
        (error, is_foreign)
    };
    assert_eq!(warning("plain", "", &[], 0o755).0, "");
    assert!(warning("static", "", &["-static"], 0o755).0.contains("is a static program"));
    assert!(
        warning("go", "__attribute__((section(\".go.buildinfo\"))) int mark;", &[], 0o755)
            .0
            .contains("is a Go program")
    );
    let (error, is_foreign) = warning("setuid", "", &[], 0o4755);
    assert_eq!(error.contains("is a setuid"), is_foreign);
}

#[test]
fn config_names_each_source_and_each_mistake() {
    let home = scratch("config");
    let file = home.join(".config/rsock/config.toml");
    fs::create_dir_all(file.parent().unwrap()).unwrap();
    fs::write(&file, "version = 1\nspin_us = 7\nupgrade_after = 8\nstrict = false\n").unwrap();
    let shown = json(rsock(&["config", "--json", "--strict"]).env("HOME", &home).env("RSOCK_SPIN_US", "9"));
    let setting = |key| ["value", "from"].map(|field| shown["settings"][key][field].as_str().unwrap());
    assert_eq!([setting("spin_us"), setting("strict")], [["9", "RSOCK_SPIN_US"], ["true", "--strict"]]);
    assert!(setting("upgrade_after")[0] == "8" && setting("upgrade_after")[1].ends_with("config.toml:3"));

    fs::write(&file, "version = 1\n\ntransprot = 'shm'\n").unwrap();
    for (words, expected) in
        [(&["config"][..], 1), (&["run", "python3", "-c", "import socket; socket.socket()"], 0)]
    {
        let (status, _, error) = outcome(rsock(words).env("HOME", &home));
        assert!(
            status == expected && error.contains("config.toml:3") && error.contains("transprot"),
            "{error}"
        );
    }
}

#[test]
fn rules_choose_by_program_and_port() {
    let file = scratch("rules").join("rules.toml");
    let paths = |rule: &str| {
        fs::write(&file, format!("version = 1\nlog = true\n[[rule]]\ntransport = 'tcp'\n{rule}\n")).unwrap();
        let script = "import socket, time
listener = socket.create_server(('127.0.0.1', 0))
a = socket.create_connection(listener.getsockname()); b = listener.accept()[0]
for _ in range(300): a.send(b'x'); b.send(b.recv(1)); a.recv(1); time.sleep(0.002)";
        let (status, _, log) = outcome(rsock(&["run", "python3", "-c", script]).env("RSOCK_CONFIG", &file));
        assert!(status == 0 && !log.contains("rules.toml"), "{log}");
        log.matches(": shm").count()
    };
    let rules = [
        "program = 'python3'",
        "program = 'nginx'",
        "port = '1024-65535'",
        "port = 80",
        "address = '127.0.0.0/8'",
    ];
    assert_eq!(rules.map(paths), [0, 2, 0, 2, 0]);
}

#[test]
fn doctor_gives_a_fix_for_each_finding() {
    let home = scratch("doctor");
    let examine = || json(rsock(&["doctor", "--json"]).env("HOME", &home));
    let healthy = examine();
    let findings = healthy["findings"].as_array().unwrap();
    assert!(
        healthy["passed"] == true
            && findings.iter().all(|finding| finding["level"] == "ok" || finding["fix"].is_string()),
        "{healthy}"
    );
    assert!(
        findings.iter().any(|finding| finding["topic"] == "shm to 127.0.0.1" && finding["level"] == "ok")
    );
    fs::set_permissions(home.join(".config/rsock/key"), fs::Permissions::from_mode(0o644)).unwrap();
    let sick = examine();
    assert!(sick["passed"] == false && sick.to_string().contains("\"fix\":\"chmod 600 /"), "{sick}");
}

#[test]
fn each_reason_that_needs_no_device_is_read_back() {
    let path = format!("{}:/usr/bin:/bin", preload().parent().unwrap().display());
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/reasons.py");
    let (status, output, error) =
        outcome(Command::new("python3").args([script, "host"]).env_clear().env("PATH", path));
    assert_eq!(status, 0, "{output}{error}");
}
