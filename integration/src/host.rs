//! One machine of the lab: a network namespace.

use std::ffi::OsStr;
use std::fmt::Display;
use std::fs::{self, File};
use std::net::IpAddr;
use std::process::Command;

use nix::sched::{CloneFlags, setns};
use serde_json::Value;

use crate::pod_network::pod_subnet_addresses;
use crate::{ip, run, v6};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Host {
    name: String,
    /// The last byte of its addresses and MACs.
    pub(crate) suffix: u8,
    /// Added to the byte before that, in a lab whose nodes do not fit in a /24.
    pub(crate) carry: u8,
    /// Of its IPv4 subnets.
    pub(crate) prefix: u8,
    /// A pod has the suffix of its node.
    is_pod: bool,
}

impl Host {
    pub(crate) fn new(name: &str, number: u16, prefix: u8) -> Self {
        let [carry, suffix] = number.to_be_bytes();
        Self { name: name.to_owned(), suffix, carry, prefix, is_pod: false }
    }

    pub(crate) fn pod_of(node: &Host) -> Self {
        Self { name: format!("{}-pod", node.name), is_pod: true, ..*node }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its own IPv4 address on the served link, or a pod's in the pod network.
    pub fn ipv4(&self) -> IpAddr {
        if self.is_pod {
            pod_subnet_addresses(self.suffix, 2)[0]
        } else {
            [198, 51, 100 + self.carry, self.suffix].into()
        }
    }

    pub fn ipv6(&self) -> IpAddr {
        if self.is_pod { pod_subnet_addresses(self.suffix, 2)[1] } else { v6(self.number_on_link()) }
    }

    pub(crate) fn number_on_link(&self) -> u16 {
        u16::from_be_bytes([self.carry, self.suffix])
    }

    pub(crate) fn management_address(&self) -> IpAddr {
        [192, 0, 2 + self.carry, self.suffix].into()
    }

    /// The MAC of its `eth0`.
    pub fn mac(&self) -> String {
        crate::network::SERVED.mac_of(self)
    }

    /// The file that names its network namespace.
    pub fn namespace_path(&self) -> String {
        format!("/run/netns/{}", self.name)
    }

    /// A command that runs on this host, without the variables that would configure an agent.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new("nsenter");
        command.arg(format!("--net={}", self.namespace_path())).arg(program);
        without_agent_settings(&mut command);
        command
    }

    /// Runs a shell script that must succeed, and returns what it printed.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        run(self.command("sh").args(["-ec", script]), "")
    }

    /// Runs `ip` commands, one on each line.
    #[track_caller]
    pub fn ip(&self, commands: &str) {
        run(self.command("ip").args(["-batch", "-"]), commands);
    }

    /// Runs `work` with this thread on the host. Sockets opened there stay there.
    pub fn enter<T>(&self, work: impl FnOnce() -> T) -> T {
        struct Return(File);
        impl Drop for Return {
            fn drop(&mut self) {
                setns(&self.0, CloneFlags::CLONE_NEWNET).expect("the way back");
            }
        }
        let _return = Return(File::open("/proc/thread-self/ns/net").expect("this namespace"));
        let namespace = File::open(self.namespace_path()).expect("the host's namespace");
        setns(namespace, CloneFlags::CLONE_NEWNET).expect("to enter the host");
        work()
    }

    /// Sets a value under `/proc/sys/net`, such as `ipv4/conf/all/arp_ignore`.
    pub fn sysctl(&self, key: &str, value: impl Display) {
        self.enter(|| fs::write(format!("/proc/sys/net/{key}"), value.to_string())).expect(key);
    }

    /// Adds an address to `eth0`, as another program would.
    #[track_caller]
    pub fn add_address(&self, address: impl Display) {
        let address = ip(address);
        let options = if address.is_ipv6() { "nodad preferred_lft 0" } else { "" };
        self.ip(&format!("address add {address} dev eth0 {options}"));
    }

    #[track_caller]
    pub fn remove_address(&self, address: impl Display) {
        let address = ip(address);
        let found = self.address(address).expect("the address to be there");
        self.ip(&format!("address del {address}/{} dev {}", found.prefix, found.interface));
    }

    /// The source address that its kernel picks for a destination.
    #[track_caller]
    pub fn source_for(&self, destination: impl Display) -> IpAddr {
        let route = self.ip_json(&format!("route get {destination}"));
        ip(route[0]["prefsrc"].as_str().expect("a source address"))
    }

    /// The MAC in its neighbour cache for an address.
    pub fn neighbour(&self, address: impl Display) -> Option<String> {
        let entries = self.ip_json(&format!("neighbour show to {address}"));
        entries.as_array()?.iter().find_map(|entry| Some(entry["lladdr"].as_str()?.to_owned()))
    }

    /// The kernel may drop a packet on its way out, so no host does this while its own traffic is counted.
    pub fn forget_neighbours(&self) {
        self.ip("neighbour flush all");
    }

    #[track_caller]
    fn ip_json(&self, arguments: &str) -> Value {
        let output = run(self.command("ip").arg("-json").args(arguments.split(' ')), "");
        serde_json::from_str(&output).expect("JSON from ip")
    }
}

pub(crate) fn without_agent_settings(command: &mut Command) {
    const PREFIXES: [&str; 5] = ["EXTIP_", "KUBECONFIG", "KUBERNETES_", "NODE_NAME", "POD_NAMESPACE"];
    for (name, _) in std::env::vars_os() {
        if PREFIXES.iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
            command.env_remove(name);
        }
    }
}
