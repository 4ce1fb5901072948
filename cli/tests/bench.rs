//! `rsock bench` on loopback. scripts/guest-tests has the tests on RDMA.

mod common;

use std::io::{BufRead, BufReader, Lines, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::process::{Child, ChildStderr, Stdio};

use common::*;
use serde_json::{Value, json};
use socket2::{Domain, Socket, Type};

fn report(arguments: &str) -> (i32, Value) {
    let words: Vec<_> = ["bench", "--json"].into_iter().chain(arguments.split(' ')).collect();
    let (status, output, errors) = outcome(&mut rsock(&words));
    (status, serde_json::from_str(&output).expect(&errors))
}

struct Server {
    child: Child,
    port: String,
    log: Lines<BufReader<ChildStderr>>,
}

impl Server {
    fn start(flags: &[&str]) -> Self {
        let mut command = rsock(&["bench", "--server", "127.0.0.1", "--port", "0"]);
        let mut child = command.args(flags).stderr(Stdio::piped()).spawn().unwrap();
        let mut log = BufReader::new(child.stderr.take().unwrap()).lines();
        let port = log.next().unwrap().unwrap().rsplit(':').next().unwrap().into();
        Self { child, port, log }
    }

    fn await_line(&mut self, text: &str) {
        assert!(self.log.any(|line| line.unwrap().contains(text)), "the log has no {text:?}");
    }

    /// Sends lines as a client would, and returns the answer to the last.
    fn say(&self, lines: &[&str]) -> (TcpStream, String) {
        let (mut client, mut answer) =
            (TcpStream::connect(format!("127.0.0.1:{}", self.port)).unwrap(), String::new());
        for line in lines {
            answer.clear();
            client.write_all(format!("{line}\n").as_bytes()).unwrap();
            BufReader::new(&client).read_line(&mut answer).unwrap();
        }
        (client, answer)
    }

    fn run(&self, flags: &str) -> (i32, Value) {
        report(&format!("127.0.0.1 -p {} --seconds 0.02 {flags}", self.port))
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

#[test]
fn the_default_compares_tcp_with_the_path_that_run_takes() {
    let (status, report) = report("--local 127.0.0.1 --seconds 0.2 --runs 2");
    let [tcp, auto] = &report["results"].as_array().unwrap()[..] else { panic!("{report}") };
    assert_eq!(
        (status, &report["version"], &tcp["transport"], &auto["transport"]),
        (0, &json!(1), &json!("tcp"), &json!("auto"))
    );
    for rate in ["round_trips", "small_writes", "throughput_gbit", "connects"] {
        assert!([tcp, auto].iter().all(|column| column[format!("{rate}_per_second")].as_f64() > Some(0.0)));
    }
    let (trips, latency) = (&tcp["tests"][0], &tcp["tests"][0]["latency"]);
    let sum = |list: &Value, key| {
        list.as_array().unwrap().iter().map(|item: &Value| item[key].as_u64().unwrap()).sum::<u64>()
    };
    assert_eq!(
        [sum(&latency["histogram"], "count"), sum(&trips["runs"], "operations")].map(Some),
        [latency["samples"].as_u64(); 2]
    );
    assert!(
        latency["min_us"].as_f64() <= tcp["round_trip_p50_us"].as_f64()
            && tcp["round_trip_p50_us"].as_f64() <= latency["max_us"].as_f64()
    );
    assert!(
        trips["client_cpu_percent"].as_f64() > Some(0.0) && trips["server_cpu_percent"].as_f64() > Some(0.0)
    );
    assert!(
        trips["runs"][1]["server"]["counters"]["tcp/retransmits"].is_u64() && trips["path"]["mtu"].is_u64()
    );
    assert_eq!([0, 3].map(|test| &auto["tests"][test]["path"]["name"]), ["shm", "tcp"]);
    assert_eq!(auto["tests"][3]["notes"], json!(["ran on TCP: a connection this short gets no lane"]));
}

#[test]
fn a_default_path_that_is_tcp_says_why() {
    let mut command =
        rsock(&["bench", "--local", "127.0.0.1", "-t", "auto", "--test", "latency", "--seconds", "0.02"]);
    let (status, table, _) = outcome(command.env("RSOCK_TRANSPORT", "tcp"));
    assert!(
        status == 0 && table.contains("auto: * 64 B round trips/s: ran on TCP: the settings choose TCP"),
        "{table}"
    );
}

#[test]
fn sizes_streams_directions_and_intervals_are_as_asked() {
    let (status, both) =
        report("--local ::1 -t tcp,shm --bidir -P 3 -l 100,1M --seconds 0.2 -O 0 -i 0.1 -S 32 -w 128K");
    assert_eq!((status, &both["results"][0]["tests"][0]["path"]["traffic_class"]), (0, &json!(32)), "{both}");
    for (test, size) in both["results"][1]["tests"].as_array().unwrap().iter().zip([100, 1 << 20]) {
        assert_eq!(
            [&test["test"], &test["size"], &test["streams"]],
            [&json!("throughput"), &json!(size), &json!(3)]
        );
        assert!(test["reverse_per_second"].as_f64() < test["per_second"].as_f64());
        assert_eq!(test["runs"][0]["intervals"].as_array().unwrap().len(), 2);
    }
    let reverse = &report("--local 127.0.0.1 -B 127.0.0.2 -t tcp -R --test writes --seconds 0.05").1["results"]
        [0]["tests"][0];
    assert!(
        reverse["per_second"].as_f64() > Some(0.0) && reverse["reverse_per_second"] == reverse["per_second"]
    );
}

#[test]
fn a_paced_test_makes_no_more_requests_and_claims_no_more_than_it_knows() {
    let (status, report) =
        report("--local 127.0.0.1 -t tcp --test latency,datagram --rate 100 -P 2 --seconds 0.4");
    for test in report["results"][0]["tests"].as_array().unwrap() {
        assert!((2..=40).contains(&test["latency"]["samples"].as_u64().unwrap()), "{test}");
        assert!(status == 0 && test["latency"]["p99_us"].is_null() && test["latency"]["p999_us"].is_null());
    }
    assert_eq!(report["results"][0]["tests"][1]["path"]["name"], "udp");
}

#[test]
fn a_sweep_makes_a_chart() {
    let file = scratch("chart").join("sweep.svg");
    let (status, report) =
        report(&format!("--local 127.0.0.1 --sweep=1K-5K --seconds 0.01 --chart {}", file.display()));
    let sizes: Vec<_> =
        report["results"][1]["tests"].as_array().unwrap().iter().map(|test| &test["size"]).collect();
    assert_eq!((status, json!(sizes)), (0, json!([1024, 2048, 4096, 1024, 2048, 4096])));
    let chart = std::fs::read_to_string(file).unwrap();
    assert!(chart.contains("2 KiB") && chart.contains("auto") && chart.matches("<circle").count() == 12);
}

#[test]
fn flags_that_do_not_fit_are_refused() {
    for flags in [
        "-l 0",
        "-l 65M",
        "--sweep=8-4",
        "-P 128 -l 64M",
        "-R --test latency",
        "--test datagram -l 4K",
        "--chart /",
    ] {
        let (status, output, errors) =
            outcome(rsock(&["bench", "--local", "127.0.0.1"]).args(flags.split(' ')));
        assert!(status != 0 && output.is_empty() && !errors.is_empty(), "{flags}");
    }
}

#[test]
fn the_server_outlasts_bad_and_stalled_clients() {
    let mut server = Server::start(&[]);
    assert!(server.say(&["GET /"]).1.starts_with("error this is rsock-bench 2"));
    assert_eq!(server.say(&["rsock-bench 2", "; reboot"]).1, "");
    let start = r#"{"start":{"transport":"tcp","options":{},"has_datagrams":false,"seconds":1e9}}"#;
    let (mut stalled, answer) = server.say(&["rsock-bench 2", start]);
    let worker = format!("127.0.0.1:{}", answer.strip_prefix("ok ").unwrap().trim());
    let (status, refused) = server.run("-t tcp");
    assert_eq!(
        (status, &refused["results"][0]["error"]),
        (1, &json!("the server says \"busy with 127.0.0.1\""))
    );
    assert_eq!(stalled.read(&mut [0]).unwrap(), 0);
    assert!(TcpStream::connect(worker).is_err());
    server.await_line("gone silent");
    assert_eq!(server.run("-t tcp").0, 0);
    server.await_line("127.0.0.1: tcp ran for");
}

#[test]
fn a_server_for_one_client_uses_the_port_that_it_was_given() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port().to_string();
    let mut server = Server::start(&["--once", "--data-port", &port]);
    let error = server.run("-t tcp").1["results"][0]["error"].to_string();
    assert!(error.contains(&format!("cannot listen on 127.0.0.1:{port}")), "{error}");
    assert!(server.child.wait().unwrap().success());
}

#[test]
fn the_runs_before_a_failure_are_kept() {
    let mut server = Server::start(&[]);
    let arguments = format!("127.0.0.1 -p {} -t tcp --test writes --seconds 0.05 --runs 1000", server.port);
    let client = std::thread::spawn(move || report(&arguments));
    (0..3).for_each(|_| server.await_line("tcp ran for"));
    drop(server);
    let (status, report) = client.join().unwrap();
    let column = &report["results"][0];
    assert!(
        status == 1 && column["error"].is_string() && column["small_writes_per_second"].as_f64() > Some(0.0)
    );
    assert!(column["tests"][0]["runs"].as_array().unwrap().len() >= 3);
}

/// A listener whose queue is full drops each SYN, as a firewall would.
#[test]
fn a_blocked_port_is_named() {
    let blocked = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    blocked.bind(&SocketAddr::from(([127, 0, 0, 1], 0)).into()).and_then(|()| blocked.listen(0)).unwrap();
    let address = blocked.local_addr().unwrap().as_socket().unwrap();
    let (_filler, control) =
        (TcpStream::connect(address).unwrap(), TcpListener::bind("127.0.0.1:0").unwrap());
    let control_port = control.local_addr().unwrap().port();
    std::thread::spawn(move || {
        let client = control.accept().unwrap().0;
        let answers = [r#"{"rsock":"","kernel":""}"#.into(), address.port().to_string()].into_iter();
        for (_, answer) in
            BufReader::new(&client).lines().zip(answers.chain(std::iter::repeat("null".into())))
        {
            writeln!(&client, "ok {answer}").unwrap();
        }
    });
    std::thread::scope(|scope| {
        for port in [control_port, address.port()] {
            scope.spawn(move || {
                let error =
                    report(&format!("127.0.0.1 -p {port} -t tcp")).1["results"][0]["error"].to_string();
                assert!(error.contains(&format!("TCP port {} of 127.0.0.1", address.port())), "{error}");
            });
        }
    });
}
