//! Runs this program again inside throw-away network, mount and PID namespaces.
//!
//! When that process ends, however it ends, the kernel ends all that it started.

use std::env;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::OnceLock;

use serde_json::Value;

/// Set inside the namespaces, to the binary under test.
pub(crate) const INSIDE: &str = "LAB_BINARY";
/// Ends a scenario that hangs, unless `LAB_SCENARIO_SECONDS` says otherwise.
const SCENARIO_SECONDS: &str = "420";

/// The first call in a program's `main`. It returns only inside the namespaces.
pub fn isolate() {
    if is_isolated() {
        return;
    }
    let status =
        isolated_self(&[]).args(env::args_os().skip(1)).status().expect("setpriv and unshare, from util-linux");
    std::process::exit(status.code().unwrap_or(1));
}

/// What `#[scenario]` expands to.
#[doc(hidden)]
pub fn run_scenario(module: &str, function: &str, body: fn()) {
    if is_isolated() {
        return body();
    }
    let name = match module.split_once("::") {
        Some((_crate, path)) => format!("{path}::{function}"),
        None => function.to_owned(),
    };
    let seconds = env::var("LAB_SCENARIO_SECONDS").unwrap_or(SCENARIO_SECONDS.to_owned());
    let (mut reader, writer) = std::io::pipe().expect("a pipe");
    let mut child = isolated_self(&["timeout", "--foreground", "--verbose", &seconds])
        .args(["--exact", &name, "--nocapture", "--quiet", "--color=never"])
        .stdin(Stdio::null())
        .stdout(writer.try_clone().expect("a second end"))
        .stderr(writer)
        .spawn()
        .expect("setpriv and unshare, from util-linux");
    let mut output = Vec::new();
    reader.read_to_end(&mut output).expect("the scenario's output");
    let status = child.wait().expect("the scenario's status");

    let output = String::from_utf8_lossy(&output);
    println!("{output}");
    assert!(status.success(), "{name} failed ({status})");
    assert!(output.contains("1 passed"), "{name} did not run");
}

/// The binary under test: `EXTIP_BINARY`, or else a fresh build in this program's own profile.
pub fn extip_binary() -> &'static Path {
    static BINARY: OnceLock<PathBuf> = OnceLock::new();
    BINARY.get_or_init(|| match env::var_os(INSIDE).or(env::var_os("EXTIP_BINARY")) {
        Some(path) => {
            Path::new(&path).canonicalize().unwrap_or_else(|error| panic!("EXTIP_BINARY={}: {error}", path.display()))
        }
        None => build_extip(),
    })
}

/// The root of the checkout.
pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("the workspace")
}

pub(crate) fn is_isolated() -> bool {
    env::var_os(INSIDE).is_some()
}

fn isolated_self(wrapper: &[&str]) -> Command {
    let mut command = Command::new("setpriv");
    command.args(["--pdeathsig=KILL", "unshare"]);
    if !nix::unistd::geteuid().is_root() {
        command.args(["--user", "--map-root-user"]);
    }
    command.args(["--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]);
    // A shell is process 1, because that process ignores signals and must reap orphans.
    command.args(["sh", "-c", "\"$@\"; exit", "sh"]).args(wrapper);
    command.arg(env::current_exe().expect("this program's path"));
    command.env("PATH", path_with_tools()).env(INSIDE, extip_binary());
    for (name, _) in env::vars_os() {
        if name.to_string_lossy().to_lowercase().ends_with("_proxy") {
            command.env_remove(name);
        }
    }
    command
}

fn path_with_tools() -> &'static str {
    static PATH: OnceLock<String> = OnceLock::new();
    PATH.get_or_init(|| {
        let tools =
            Command::new(repository().join("scripts/tools")).stderr(Stdio::inherit()).output().expect("scripts/tools");
        assert!(tools.status.success(), "scripts/tools failed; its message is above");
        String::from_utf8_lossy(&tools.stdout).trim().to_owned()
    })
}

fn build_extip() -> PathBuf {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    cargo.args(["build", "--quiet", "--package=extip", "--bin=extip"]);
    cargo.arg("--message-format=json-render-diagnostics");
    if !cfg!(debug_assertions) {
        cargo.arg("--release");
    }
    // Build scripts watch the variables that Cargo set for us, and would run again.
    for (name, _) in env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            cargo.env_remove(&name);
        }
    }
    let build = cargo.current_dir(repository()).stderr(Stdio::inherit()).output().expect("cargo");
    assert!(build.status.success(), "extip did not build");
    String::from_utf8_lossy(&build.stdout)
        .lines()
        .filter_map(|line| serde_json::from_str::<Value>(line).ok())
        .find_map(|message| message["executable"].as_str().map(PathBuf::from))
        .expect("cargo to name the binary that it built")
}
