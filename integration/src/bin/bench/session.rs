//! A job's side of the talk with the runner: lines of JSON out, and one line in when it may begin.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::Command;
use std::time::Duration;

use extip_lab::{LAB_DIRECTORY, json, try_run};

use crate::contenders::{self, Contender};
use crate::options::Options;

/// The value of something that did not happen in the time allowed.
pub const NEVER: f64 = f64::INFINITY;

pub struct Session {
    pub runs: usize,
    /// The contender's.
    pub name: String,
    options: Options,
    failed: Cell<bool>,
}

impl Session {
    pub fn new(options: Options, name: String) -> Self {
        Self { runs: options.runs, name, options, failed: Cell::new(false) }
    }

    pub fn contender(&self) -> Box<dyn Contender> {
        contenders::named(&self.name, &self.options).expect("a contender that is present")
    }

    /// Waits until the jobs beside this one are set up too, so that none is measured during another's start.
    pub fn begin(&self) {
        println!("{}", json!({ "ready": true }));
        std::io::stdin().read_line(&mut String::new()).expect("the runner's word");
    }

    /// One run's value, for the contender.
    pub fn record(&self, figure: &str, value: f64) {
        self.record_for(figure, &self.name, value);
    }

    pub fn record_for(&self, figure: &str, subject: &str, value: f64) {
        println!("{}", json!({ "figure": figure, "subject": subject, "value": value }));
    }

    pub fn remark(&self, figure: &str, remark: &str) {
        println!("{}", json!({ "figure": figure, "subject": self.name, "remark": remark }));
    }

    /// Runs a part of a measure. If it fails, the lab's logs are kept and the job goes on.
    pub fn attempt(&self, part: &str, work: impl FnOnce()) {
        if catch_unwind(AssertUnwindSafe(work)).is_err() {
            self.failed.set(true);
            let kept = self.options.output.join(format!("{part}-{}.logs", self.name));
            try_run(Command::new("cp").arg("-rT").arg(format!("{LAB_DIRECTORY}/logs")).arg(&kept), "");
            eprintln!("{part} failed; the lab's logs are in {}", kept.display());
        }
    }

    pub fn has_failed(&self) -> bool {
        self.failed.get()
    }
}

pub fn milliseconds(span: Duration) -> f64 {
    span.as_secs_f64() * 1e3
}
