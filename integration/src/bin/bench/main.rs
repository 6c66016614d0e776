//! The benchmark. Each measure runs for each contender as a job: a child process with a lab of its own.

mod contenders;
mod instruments;
mod measures;
mod options;
mod report;
mod runner;
mod session;

use std::process::ExitCode;

use options::Options;
use report::Results;
use session::Session;

fn main() -> ExitCode {
    let options = match Options::parse(std::env::args().skip(1)) {
        Ok(options) => options,
        Err(fault) => {
            eprintln!("error: {fault}; see scripts/bench --help");
            return ExitCode::from(2);
        }
    };
    if options.help {
        println!("{}", options::usage());
        return ExitCode::SUCCESS;
    }
    if let Some((measure, contender)) = options.job.clone() {
        extip_lab::isolate();
        let session = Session::new(options, contender);
        (measure.run)(&session);
        return if session.has_failed() { ExitCode::FAILURE } else { ExitCode::SUCCESS };
    }

    let mut results = Results::load(&options.output);
    let failed = if options.report_only { Vec::new() } else { runner::run(&options, &mut results) };
    report::publish(&results, &options);
    for job in &failed {
        eprintln!("error: {job} failed; its log is in {}", options.output.display());
    }
    if failed.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
