//! The measured program: blocking sockets, with only the calls that stock's preload also carries.

use std::io::Read;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};

use super::client::Client;
use super::job::{Event, Job, Task};
use super::measure::measure;
use super::server::serve;

#[derive(clap::Args)]
pub struct Arguments {
    job: String,
}

fn work(job: &Job) -> Result<()> {
    let client = Client::new(job);
    if !matches!(job.task, Task::Serve { .. }) {
        client.say_hello().with_context(|| format!("cannot connect to {}", job.address))?;
        Event::Connected.print();
    }
    match &job.task {
        Task::Serve { has_datagrams } => serve(job, *has_datagrams),
        Task::Check(check, seconds) => check.run(&client, Duration::from_secs_f64(*seconds)),
        Task::Measure(cases, timing) => cases.iter().try_for_each(|case| {
            measure(&client, case, *timing).map(|run| Event::Measured(Box::new(run)).print())
        }),
    }
}

pub fn main(arguments: Arguments) -> Result<ExitCode> {
    // A worker ends when its standard input does, even if its parent is killed.
    std::thread::spawn(|| {
        let _ = std::io::stdin().read(&mut [0]);
        #[allow(clippy::exit)]
        std::process::exit(0);
    });
    let result = work(&serde_json::from_str(&arguments.job)?);
    result.map_or_else(|error| Event::Failed(format!("{error:#}")), |()| Event::Done).print();
    Ok(ExitCode::SUCCESS)
}
