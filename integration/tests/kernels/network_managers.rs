//! Real network managers configure `eth0` of n1 by DHCP, on this machine's own kernel.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use extip_lab::*;

use crate::serving::{BOTH, assert_fails_over, assert_serves};

/// The lab's `/run` is its own, so this bus is too.
const BUS: &str = r#"<busconfig>
  <listen>unix:path=/run/dbus/system_bus_socket</listen>
  <policy context="default">
    <allow user="*"/> <allow own="*"/> <allow send_destination="*"/> <allow receive_sender="*"/>
  </policy>
</busconfig>"#;

#[scenario]
fn systemd_networkd_needs_no_keep_configuration() {
    let site = Site::start();
    let node = site.lab.node(1);
    let networkd = site.start_networkd("");
    site.prefer_n1();

    site.assert_renewals_remove_nothing();
    site.assert_put_back_after(|| site.reconfigure());
    networkd.terminate();
    let _networkd = site.start_networkd("");
    site.assert_served_by_n1();

    println!("something keeps reconfiguring the link, until the log's advice is followed");
    let web = site.lab.service("web").external_ips(BOTH);
    web.annotation("extip.io/node-selector", "kubernetes.io/hostname=n1").apply();
    site.lab.settle();
    eventually("the agent warns", || {
        site.reconfigure();
        pause(0.5);
        !node.agent().lines_with(&["WARN", "keeps removing"]).is_empty()
    });
    node.agent().eventually_logs(&["stop whatever keeps reconfiguring eth0", "KeepConfiguration unset"]);
    site.assert_renewals_remove_nothing();
    assert!(!site.dhcp.log().contains("198.51.100.50"), "the DHCP client asked for the Service's address");
    site.assert_n2_can_take_over();
}

/// The reasons for that advice.
#[scenario]
fn keep_configuration_keeps_nothing_or_makes_dhcp_ask_for_a_services_address() {
    let site = Site::start();
    let networkd = site.start_networkd("KeepConfiguration=static");
    site.prefer_n1();
    site.assert_put_back_after(|| site.reconfigure());
    networkd.terminate();

    // Which of the link's addresses it asks for is up to each process.
    eventually("the DHCP client asks for the Service's address", || {
        let networkd = site.start_networkd("KeepConfiguration=yes");
        site.assert_served_by_n1();
        let leases = site.leases();
        site.reconfigure();
        eventually("the node has a new lease", || site.leases() > leases);
        networkd.terminate();
        site.dhcp.log().contains("DHCPDISCOVER(eth0) 198.51.100.50")
    });
}

#[scenario]
fn network_manager_needs_no_setting() {
    let site = Site::start();
    let mut manager = site.start_network_manager();
    site.prefer_n1();

    site.assert_renewals_remove_nothing();
    site.assert_put_back_after(|| {
        run(site.network_manager_command("usr/bin/nmcli").args(["connection", "up", "served"]), "");
    });
    manager.terminate();
    manager = site.start_network_manager();
    site.assert_renewals_remove_nothing();

    assert!(manager.is_running());
    assert!(!site.dhcp.log().contains("198.51.100.50"), "the DHCP client asked for the Service's address");
    site.assert_n2_can_take_over();
}

/// Two nodes, a DHCP server on the gateway, and a system bus.
struct Site {
    dhcp: Process,
    _bus: Process,
    lab: Lab,
}

impl Site {
    fn start() -> Self {
        let lab = Lab::builder(2).flags(["--failover-time=2s"]).file("bus.conf", BUS).start();
        let node = lab.node(1);
        fs::create_dir("/run/dbus").expect("the bus's directory");
        let mut bus = Command::new("dbus-daemon");
        let bus = Process::spawn("dbus", bus.arg("--config-file").arg(lab.path("bus.conf")));
        eventually("the bus listens", || Path::new("/run/dbus/system_bus_socket").exists());

        let mut dnsmasq = lab.gateway().command("dnsmasq");
        dnsmasq.args(["--no-daemon", "--conf-file=/dev/null", "--port=0", "--leasefile-ro", "--dhcp-authoritative"]);
        dnsmasq.args(["--dhcp-range=198.51.100.0,static,10m", "--dhcp-option=option:T1,4"]);
        dnsmasq.arg(format!("--dhcp-host={},{}", node.mac(), node.ipv4()));
        node.remove_address(node.ipv4());
        Self { dhcp: Process::spawn("dnsmasq", &mut dnsmasq), _bus: bus, lab }
    }

    fn start_networkd(&self, setting: &str) -> Process {
        let network = format!(
            "[Match]\nName=eth0\n\
             [Network]\nDHCP=ipv4\nIPv6AcceptRA=no\nAddress={}/64\nGateway={}\n{setting}\n\
             [DHCPv4]\nClientIdentifier=mac\nUseHostname=no\n",
            self.lab.node(1).ipv6(),
            v6(1),
        );
        fs::create_dir_all("/run/systemd/network").expect("networkd's directory");
        fs::write("/run/systemd/network/00-served.network", network).expect("networkd's configuration");
        self.start_manager("networkd", &mut self.confined("/lib/systemd/systemd-networkd"))
    }

    fn reconfigure(&self) {
        run(self.lab.node(1).command("networkctl").args(["reconfigure", "eth0"]), "");
    }

    fn start_network_manager(&self) -> Process {
        let settings = "[main]\nplugins=keyfile\ndns=none\nrc-manager=unmanaged\nhostname-mode=none\n\
                        auth-polkit=false\nno-auto-default=*\n\
                        [keyfile]\npath=/run/lab/connections\nunmanaged-devices=except:interface-name:eth0\n";
        let connection = format!(
            "[connection]\nid=served\ntype=ethernet\ninterface-name=eth0\n\
             [ipv4]\nmethod=auto\nmay-fail=false\n\
             [ipv6]\nmethod=manual\naddress1={}/64,{}\n",
            self.lab.node(1).ipv6(),
            v6(1),
        );
        fs::write(self.lab.path("NetworkManager.conf"), settings).expect("NetworkManager's settings");
        // It ignores a connection that others can read.
        let mut install = Command::new("install");
        run(install.args(["-D", "--mode=600", "/dev/stdin", "/run/lab/connections/served.nmconnection"]), &connection);
        if !Path::new("/run/NetworkManager").exists() {
            // At first it would leave alone a link that is configured already.
            self.lab.node(1).ip("address flush dev eth0\nlink set eth0 down");
        }
        let mut command = self.network_manager_command("usr/sbin/NetworkManager");
        command.args(["--debug", "--config=/run/lab/NetworkManager.conf", "--config-dir=/run/lab/none"]);
        self.start_manager("NetworkManager", &mut command)
    }

    fn network_manager_command(&self, program: &str) -> Command {
        let home = env::var_os("LAB_NETWORK_MANAGER").expect("LAB_NETWORK_MANAGER, which scripts/kernels sets");
        let home = PathBuf::from(home);
        let mut command = self.confined(home.join(program));
        command.env("LD_LIBRARY_PATH", home.join("usr/lib/x86_64-linux-gnu"));
        command
    }

    /// A command on n1 that leaves this machine's name and state alone. A read-only `/sys` says that there is no udev.
    fn confined(&self, program: impl AsRef<Path>) -> Command {
        let script = "mount -t sysfs -o ro sysfs /sys; mount -t tmpfs state /var/lib; exec \"$@\"";
        let mut command = self.lab.node(1).command("unshare");
        command.args(["--mount", "--uts", "sh", "-ec", script, "sh"]).arg(program.as_ref());
        command
    }

    fn start_manager(&self, name: &str, command: &mut Command) -> Process {
        let (node, leases) = (self.lab.node(1), self.leases());
        let manager = Process::spawn(name, command);
        eventually(&format!("{name} has leased the node's address"), || {
            assert!(manager.is_running(), "{name} exited");
            self.leases() > leases && node.address(node.ipv4()).is_some()
        });
        manager
    }

    /// The addresses may move to n2 while n1 is without its own. This brings them back within the manager's reach.
    fn prefer_n1(&self) {
        let web = self.lab.service("web").external_ips(BOTH);
        web.annotation("extip.io/preferred-nodes", "n1").apply();
        self.assert_served_by_n1();
    }

    #[track_caller]
    fn assert_n2_can_take_over(&self) {
        let lab = &self.lab;
        lab.service("web").external_ips(BOTH).apply();
        lab.settle();
        assert_fails_over(lab, lab.node(2), &[("eth0", &BOTH)], || lab.node(1).vanish());
    }

    /// How many leases the DHCP server has granted or renewed.
    fn leases(&self) -> usize {
        self.dhcp.log().matches("DHCPACK").count()
    }

    #[track_caller]
    fn assert_renewals_remove_nothing(&self) {
        let wait_for_lease = || {
            let leases = self.leases();
            eventually("the lease is renewed", || self.leases() > leases);
        };
        // By then the manager has finished what it was doing.
        wait_for_lease();
        wait_for_lease();
        self.assert_served_by_n1();
        let recorder = self.lab.record();
        wait_for_lease();
        wait_for_lease();
        recorder.assert_nothing_moved();
        self.assert_served_by_n1();
    }

    #[track_caller]
    fn assert_put_back_after(&self, action: impl FnOnce()) {
        let node = self.lab.node(1);
        // Frozen, so that what goes is the manager's doing.
        node.agent().freeze();
        action();
        node.eventually_holds_nothing();
        node.agent().thaw();
        eventually("the node has its own address", || node.address(node.ipv4()).is_some());
        self.assert_served_by_n1();
    }

    #[track_caller]
    fn assert_served_by_n1(&self) {
        self.lab.eventually_only_on(self.lab.node(1), BOTH);
        assert_serves(&self.lab, self.lab.node(1), "eth0", &BOTH);
    }
}
