//! Starts the jobs, and saves what they say as they say it.

use std::fmt;
use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use extip_lab::{Value, extip_binary};

use crate::contenders;
use crate::measures::{MEASURES, Measure};
use crate::options::Options;
use crate::report::Results;

/// Starting a lab keeps a core busy.
const STARTING_AT_ONCE: usize = 4;
/// An idle lab takes a twentieth of a core, and one with traffic more. With more of them, gaps grow.
const LABS_PER_CORE: usize = 4;

#[derive(Clone, Copy)]
struct Job {
    measure: &'static Measure,
    contender: &'static str,
}

/// A job's number, and its next line or its end.
type Message = (usize, Option<Value>);

/// Returns the jobs that failed.
pub fn run(options: &Options, results: &mut Results) -> Vec<String> {
    results.describe_machine();
    let (together, alone): (Vec<_>, Vec<_>) = jobs(options).into_iter().partition(|job| job.measure.mostly_waits);
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let groups = together.chunks(LABS_PER_CORE * cores).chain(alone.chunks(1));
    groups.flat_map(|group| run_group(group, options, results)).collect()
}

fn jobs(options: &Options) -> Vec<Job> {
    let chosen = |name: &&str| options.only.is_empty() || options.only.iter().any(|only| only == name);
    let (present, absent): (Vec<_>, Vec<_>) =
        contenders::ALL.into_iter().filter(chosen).partition(|name| contenders::named(name, options).is_some());
    if !absent.is_empty() {
        eprintln!("bench: not measured, because their programs were not given: {}", absent.join(", "));
    }
    let measures = MEASURES.iter().filter(|measure| options.selects(measure));
    let all = measures.flat_map(|measure| measure.contenders.iter().map(move |contender| Job { measure, contender }));
    all.filter(|job| present.contains(&job.contender)).collect()
}

fn run_group(jobs: &[Job], options: &Options, results: &mut Results) -> Vec<String> {
    let start = Instant::now();
    let deadline = start + Duration::from_secs(900 + 90 * options.runs as u64);
    let (sender, messages) = mpsc::channel();
    let (mut children, mut starting, mut ended, mut failed) = (Vec::new(), Vec::new(), 0, Vec::new());
    while ended < jobs.len() {
        while children.len() < jobs.len() && starting.len() < STARTING_AT_ONCE {
            starting.push(children.len());
            children.push(spawn(jobs[children.len()], children.len(), options, sender.clone()));
        }
        if starting.is_empty() {
            children.iter_mut().filter_map(|child| child.stdin.take()).for_each(|mut job| drop(writeln!(job)));
        }
        match messages.recv_timeout(Duration::from_secs(1)) {
            Ok((number, Some(line))) if line["ready"] == true => {
                starting.retain(|other| *other != number);
                eprintln!("bench: {} is set up after {:.0?}", jobs[number], start.elapsed());
            }
            Ok((_, Some(line))) => results.add(&line),
            Ok((number, None)) => {
                starting.retain(|other| *other != number);
                ended += 1;
                let succeeded = children[number].wait().is_ok_and(|status| status.success());
                let outcome = if succeeded { "is done" } else { "FAILED" };
                eprintln!("bench: {} {outcome} after {:.0?}", jobs[number], start.elapsed());
                failed.extend((!succeeded).then(|| jobs[number].to_string()));
                results.save();
            }
            Err(RecvTimeoutError::Timeout) if Instant::now() < deadline => results.save(),
            Err(_) => children.iter_mut().for_each(|child| drop(child.kill())),
        }
    }
    failed
}

fn spawn(job: Job, number: usize, options: &Options, messages: Sender<Message>) -> Child {
    let log = File::create(options.output.join(format!("{}-{}.log", job.measure.name, job.contender))).expect("a log");
    let mut command = Command::new("setpriv");
    command.arg("--pdeathsig=KILL").arg(std::env::current_exe().expect("this program's path"));
    command.args(std::env::args_os().skip(1)).args(["--job", job.measure.name, job.contender]);
    command.env("EXTIP_BINARY", extip_binary()).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(log);
    let mut child = command.spawn().expect("a job");
    let lines = BufReader::new(child.stdout.take().expect("a pipe")).lines().map_while(Result::ok);
    std::thread::spawn(move || {
        let said = lines.filter_map(|line| line.parse().ok()).map(Some);
        said.chain([None]).try_for_each(|line| messages.send((number, line))).ok();
    });
    child
}

impl fmt::Display for Job {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{} for {}", self.measure.name, self.contender)
    }
}
