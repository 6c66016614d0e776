//! keepalived: VRRP for one fixed address, with no Kubernetes.

use std::fs;
use std::net::IpAddr;
use std::process::Command;

use extip_lab::{Lab, Node, Service};

use super::{ADDRESS, Contender};

pub struct Keepalived {
    pub advert_seconds: f64,
}

impl Contender for Keepalived {
    fn daemon(&self, lab: &Lab, node: &Node) -> Command {
        let file = |ending: &str| lab.path(&format!("keepalived-{}.{ending}", node.name()));
        // Version 3 allows adverts under a second; nopreempt saves it a second move when a node returns.
        let configuration = format!(
            "vrrp_instance bench {{
                version 3
                state BACKUP
                nopreempt
                interface eth0
                virtual_router_id 1
                priority {}
                advert_int {}
                virtual_ipaddress {{
                    {ADDRESS}/32
                }}
            }}\n",
            250 - 30 * node.number(),
            self.advert_seconds,
        );
        fs::write(file("conf"), configuration).expect("keepalived's configuration");
        let mut command = node.command("keepalived");
        command.args(["--dont-fork", "--vrrp", "--log-console", "--no-syslog"]).arg("--use-file").arg(file("conf"));
        for (flag, ending) in [("--pid", "pid"), ("--vrrp_pid", "vrrp.pid")] {
            let _ = fs::remove_file(file(ending));
            command.arg(flag).arg(file(ending));
        }
        command
    }

    /// Only so that kube-proxy forwards it.
    fn request<'a>(&self, service: Service<'a>, address: IpAddr) -> Service<'a> {
        service.external_ips([address])
    }
}
