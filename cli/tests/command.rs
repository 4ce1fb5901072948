//! The `rsock` command from outside. None of this needs an RDMA device.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::OnceLock;

const RSOCK: &str = env!("CARGO_BIN_EXE_rsock");

/// Cargo builds no cdylib for another package's tests, so this does.
fn preload() -> &'static Path {
    static PATH: OnceLock<PathBuf> = OnceLock::new();
    PATH.get_or_init(|| {
        let folder = Path::new(RSOCK).parent().unwrap();
        let profile = if folder.ends_with("release") { "release" } else { "test" };
        let build = Command::new(env!("CARGO"))
            .args(["build", "-qp", "rsock-preload", "--profile", profile])
            .status();
        assert!(build.unwrap().success());
        folder.join("librsock_preload.so").canonicalize().unwrap()
    })
}

fn rsock(arguments: &[&str]) -> Command {
    preload();
    let mut command = Command::new(RSOCK);
    command.args(arguments).env_clear().env("PATH", "/usr/bin:/bin");
    command
}

fn outcome(command: &mut Command) -> (i32, String, String) {
    let output = command.output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (output.status.code().unwrap(), text(output.stdout), text(output.stderr))
}

#[test]
fn run_becomes_the_command_and_adds_nothing_to_its_output() {
    let script = "grep -c librsock_preload /proc/$$/maps >/dev/null && echo \"$1\"; exit 7";
    let result = outcome(&mut rsock(&["run", "sh", "-c", script, "sh", "--strict"]));
    assert_eq!(result, (7, "--strict\n".into(), String::new()));
}

#[test]
fn run_keeps_other_preloads_and_adds_its_own_once() {
    let mut twice = rsock(&["run", "--", RSOCK, "run", "--", "printenv", "LD_PRELOAD"]);
    let (_, list, _) = outcome(twice.env("LD_PRELOAD", "libm.so.6"));
    assert_eq!(list, format!("libm.so.6:{}\n", preload().display()));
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
    let (status, _, error) = outcome(rsock(&["run", "true"]).env("RSOCK_STRICT", "maybe"));
    assert_eq!((status, error.as_str()), (125, "rsock: RSOCK_STRICT=\"maybe\": expected 1 or 0\n"));
    assert_eq!(outcome(rsock(&["run", "true"]).env("RSOCK_PRELOAD", "/missing.so")).0, 125);
    let (status, _, error) = outcome(&mut rsock(&["run", "--transport", "pigeon", "true"]));
    assert!(status == 2 && error.contains("expected rsocket or tcp"), "{error}");
}

#[test]
fn a_bare_preload_warns_of_a_mistake_and_lets_the_program_run() {
    let mut echo = Command::new("echo");
    let (status, output, error) =
        outcome(echo.arg("fine").env("LD_PRELOAD", preload()).env("RSOCK_TRANSPORT", "x"));
    assert_eq!((status, output.as_str()), (0, "fine\n"));
    assert!(
        error.ends_with("RSOCK_TRANSPORT=\"x\": expected rsocket or tcp; leaving TCP sockets alone\n"),
        "{error}"
    );
}

#[test]
fn strict_never_uses_tcp() {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let script = format!("exec 3<>/dev/tcp/127.0.0.1/{}", listener.local_addr().unwrap().port());
    assert_eq!(outcome(&mut rsock(&["run", "bash", "-c", &script])).0, 0);
    listener.accept().unwrap();
    assert_eq!(outcome(&mut rsock(&["run", "--strict", "bash", "-c", &script])).0, 1);
    listener.set_nonblocking(true).unwrap();
    assert!(listener.accept().is_err());
}

#[test]
fn bench_measures_tcp() {
    let arguments =
        ["bench", "--local", "127.0.0.1", "-t", "tcp", "--seconds", "0.05", "--runs", "2", "--json"];
    let (status, output, _) = outcome(&mut rsock(&arguments));
    let report: serde_json::Value = serde_json::from_str(&output).unwrap();
    let figure = |name: &str| report["results"][0][name].as_f64().unwrap();
    assert_eq!(
        (status, &report["version"], &report["results"][0]["transport"]),
        (0, &1.into(), &"tcp".into())
    );
    assert!(figure("round_trip_p50_us") > 0.0 && figure("round_trip_p50_us") <= figure("round_trip_p999_us"));
    for rate in ["round_trips", "small_writes", "throughput_gbit", "connects"] {
        assert!(figure(&format!("{rate}_per_second")) > 0.0);
    }
}

#[test]
fn the_bench_server_outlasts_bad_clients() {
    let mut server =
        rsock(&["bench", "--server", "127.0.0.1", "--port", "0"]).stderr(Stdio::piped()).spawn().unwrap();
    let mut line = String::new();
    BufReader::new(server.stderr.take().unwrap()).read_line(&mut line).unwrap();
    let port = line.trim().rsplit(':').next().unwrap();
    let answers = ["GET /\n", "rsock-bench 1 ; reboot\n"].map(|request| {
        let (mut client, mut answer) =
            (TcpStream::connect(format!("127.0.0.1:{port}")).unwrap(), String::new());
        client.write_all(request.as_bytes()).unwrap();
        client.read_to_string(&mut answer).unwrap();
        answer
    });
    let (status, table, _) =
        outcome(&mut rsock(&["bench", "127.0.0.1", "-p", port, "-t", "tcp", "--seconds", "0.02"]));
    server.kill().unwrap();
    server.wait().unwrap();
    assert_eq!(answers, ["error this is rsock-bench 1\n", "error unknown transport\n"]);
    assert!(status == 0 && table.contains("connects/s"), "{table}");
}
