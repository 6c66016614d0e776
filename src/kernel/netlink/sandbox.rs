//! Runs a test against the real kernel, in a network namespace that ends with it.

use std::{env, process::Command};

const INSIDE: &str = "EXTIP_TEST_SANDBOX";

/// Runs the calling test again under `unshare`, and there runs `body`.
pub fn sandboxed(body: impl Future<Output = ()>) {
    let test = std::thread::current().name().expect("a test's thread has its name").to_owned();
    if env::var_os(INSIDE).is_some() {
        return tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(body);
    }
    // Root in a container may be refused a network namespace, and root on a host a user namespace.
    let works = |flags: &&[&str]| {
        Command::new("unshare").args(*flags).arg("true").output().is_ok_and(|run| run.status.success())
    };
    let flags = [&["--net"][..], &["--user", "--map-root-user", "--net"]].into_iter().find(works);
    let flags = flags.expect("this test needs `unshare` (util-linux), and root or unprivileged user namespaces");
    let mut again = Command::new("unshare");
    again.args(flags).arg(env::current_exe().unwrap()).args(["--exact", &test, "--nocapture"]).env(INSIDE, "1");
    let run = again.output().unwrap();
    let (out, errors) = (String::from_utf8_lossy(&run.stdout), String::from_utf8_lossy(&run.stderr));
    print!("{errors}");
    assert!(run.status.success() && out.contains("1 passed"), "{out}");
}
