//! Child processes: those that run to their end, and those that keep running with a log.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::Mutex;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::wait::poll;
use crate::{LAB_DIRECTORY, eventually_some};

/// A running program. Dropping it kills it.
pub struct Process {
    name: String,
    child: Mutex<Child>,
}

/// What a program that has ended left behind.
#[derive(Debug)]
pub struct Finished {
    /// `None` if a signal ended it.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Process {
    /// Both output streams are appended to the log called `name`, which is shown on a failure.
    pub fn spawn(name: &str, command: &mut Command) -> Self {
        let log = File::options().create(true).append(true).open(log_path(name)).expect("a log");
        let child = command
            .stdin(Stdio::null())
            .stdout(log.try_clone().expect("a second handle"))
            .stderr(log)
            .spawn()
            .unwrap_or_else(|error| panic!("cannot start {name}: {error}"));
        Self { name: name.to_owned(), child: Mutex::new(child) }
    }

    pub fn pid(&self) -> u32 {
        self.child.lock().unwrap().id()
    }

    pub fn log(&self) -> String {
        read_log(&self.name)
    }

    pub fn exit_status(&self) -> Option<ExitStatus> {
        self.child.lock().unwrap().try_wait().expect("a child's status")
    }

    pub fn is_running(&self) -> bool {
        self.exit_status().is_none()
    }

    #[track_caller]
    pub fn wait(&self) -> ExitStatus {
        eventually_some(&format!("{} should exit", self.name), || self.exit_status())
    }

    /// Sends SIGTERM and waits.
    #[track_caller]
    pub fn terminate(&self) -> ExitStatus {
        self.signal(Signal::SIGTERM);
        self.wait()
    }

    /// Sends SIGTERM, and gives up waiting after `grace`.
    pub fn terminate_within(&self, grace: Duration) -> Option<ExitStatus> {
        self.signal(Signal::SIGTERM);
        poll(grace, || self.exit_status())
    }

    pub fn freeze(&self) {
        self.signal(Signal::SIGSTOP);
    }

    pub fn thaw(&self) {
        self.signal(Signal::SIGCONT);
    }

    /// A size from `/proc/PID/status`, such as `VmRSS` or `VmHWM`, in KiB.
    pub fn memory(&self, field: &str) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid())).expect("status");
        let line = status.lines().find(|line| line.starts_with(field));
        line.and_then(|line| line.split_whitespace().nth(1)?.parse().ok()).expect(field)
    }

    fn signal(&self, signal: Signal) {
        assert!(self.is_running(), "{} has exited", self.name);
        kill(Pid::from_raw(self.pid() as i32), signal).expect("a signal to our own child");
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if let Ok(child) = self.child.get_mut() {
            let _ = child.kill();
            let _ = child.wait();
        }
    }
}

/// Runs a command that must succeed, and returns what it printed.
#[track_caller]
pub fn run(command: &mut Command, input: &str) -> String {
    let finished = try_run(command, input);
    assert!(finished.code == Some(0), "{command:?} failed: {}\n{input}", finished.stderr);
    finished.stdout
}

#[track_caller]
pub fn try_run(command: &mut Command, input: &str) -> Finished {
    let spawned = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
    let mut child = spawned.unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    let mut stdin = child.stdin.take().expect("a pipe");
    let output = std::thread::scope(|scope| {
        // A program may exit without reading all of it.
        scope.spawn(move || stdin.write_all(input.as_bytes()).ok());
        child.wait_with_output().expect("a child's output")
    });
    Finished {
        code: output.status.code(),
        stdout: String::from_utf8_lossy(&output.stdout).into_owned(),
        stderr: String::from_utf8_lossy(&output.stderr).into_owned(),
    }
}

pub(crate) fn log_directory() -> PathBuf {
    Path::new(LAB_DIRECTORY).join("logs")
}

pub(crate) fn read_log(name: &str) -> String {
    let mut bytes = Vec::new();
    if let Ok(mut file) = File::open(log_path(name)) {
        file.read_to_end(&mut bytes).expect("a log");
    }
    String::from_utf8_lossy(&bytes).into_owned()
}

/// Prints the end of every log: much of an agent's, and a little of the others.
pub(crate) fn print_logs() {
    let entries = fs::read_dir(log_directory()).into_iter().flatten().flatten();
    let mut names: Vec<_> = entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    names.sort();
    for name in names {
        let log = read_log(&name);
        let lines: Vec<_> = log.lines().collect();
        let shown = if name.starts_with("extip") { 60 } else { 4 };
        eprintln!("---- {name} ({} lines) ----", lines.len());
        for line in &lines[lines.len().saturating_sub(shown)..] {
            eprintln!("{line:.400}");
        }
    }
}

fn log_path(name: &str) -> PathBuf {
    log_directory().join(name)
}
