//! Living in a shell: as a kubectl plugin, with completions and a manual, and in a pipe.

use std::os::unix::fs::symlink;
use std::process::{Command, Stdio};
use std::{env, fs, io};

use extip_lab::*;

use super::*;

fn extip(arguments: &[&str]) -> Command {
    let mut command = Command::new(extip_binary());
    command.args(arguments);
    command
}

#[scenario]
fn bash_completes_commands_and_flags() {
    let script = run(&mut extip(&["completions", "bash"]), "");
    let complete = |words: &str, current: &str| {
        let ask = format!(
            "COMP_WORDS=({words} {current}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1)); _extip extip {current}; echo ${{COMPREPLY[*]}}"
        );
        run(&mut Command::new("bash"), &format!("{script}\n{ask}"))
    };
    assert_eq!(complete("extip", "reb"), "rebalance\n");
    assert_eq!(complete("extip status", "--wa"), "--watch\n");
    for shell in ["zsh", "fish"] {
        assert!(run(&mut extip(&["completions", shell]), "").contains("undrain"), "{shell}");
    }
}

#[scenario]
fn a_closed_pipe_is_no_failure_and_a_full_disk_is() {
    for arguments in [&["man"][..], &["completions", "bash"]] {
        let (reader, writer) = io::pipe().unwrap();
        drop(reader);
        let output = extip(arguments).stdout(writer).output().unwrap();
        assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    }
    let full = fs::File::options().write(true).open("/dev/full").unwrap();
    let output = extip(&["man"]).stdout(Stdio::from(full)).output().unwrap();
    assert_eq!(output.status.code(), Some(1), "{output:?}");
}

#[scenario]
fn kubectl_runs_it_as_a_plugin_and_never_as_an_agent() {
    let lab = Lab::builder(1).without_agents().start();
    lab.service("web").external_ips([v4(50)]).apply();
    symlink(extip_binary(), lab.path("kubectl-extip")).unwrap();
    let kubectl = |arguments: &[&str]| {
        let mut kubectl = Command::new("kubectl");
        kubectl.env("PATH", format!("{}:{}", lab.path("").display(), env::var("PATH").unwrap()));
        try_run(kubectl.env("KUBECONFIG", lab.api().admin_kubeconfig()).arg("extip").args(arguments), "")
    };

    let status = kubectl(&["status"]);
    assert_line(&status.stdout, &["198.51.100.50", "default/web", "Pending"]);
    assert_line(&status.stderr, &["no agent has a Lease", "--namespace"]);

    let bare = kubectl(&[]);
    assert_eq!(bare.code, Some(2), "{bare:?}");
    assert_line(&bare.stderr, &["Usage: kubectl extip"]);
    assert!(!bare.stderr.contains("--mask"), "{bare:?}");

    // With no agent to say what the node holds, "drained" would be a guess.
    assert_fails(&kubectl(&["drain", "n1"]), &["cannot tell what n1 holds"]);
    assert_eq!(lab.api().get(&lab.node(1).path())["metadata"]["annotations"], Value::Null);

    lab.control_plane().stop();
    for command in [&["status"][..], &["status", "--watch"], &["explain", "web"], &["undrain", "n1"], &["rebalance"]] {
        assert_fails(&kubectl(command), &[&lab.api().url(), "refused"]);
    }
}
