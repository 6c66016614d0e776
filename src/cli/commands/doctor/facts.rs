//! All that the doctor reads, gathered first, so that each check is a pure function of it.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    net::IpAddr,
    path::Path,
};

use anyhow::Context;
use serde_json::Value;

use super::{permissions, platform, rivals};
use crate::{
    claims::rules,
    cli::{
        Cli, DoctorFlags,
        commands::view::{Session, View},
    },
    kernel::{guard, worker},
    kubernetes::store::Kind,
    model::{
        Name,
        network::{Link, Network, choose_link},
        rules::Rules,
    },
    placement::Mode,
};

const IPV4_SETTINGS: &str = "/proc/sys/net/ipv4/conf";

#[derive(Default)]
pub struct Facts {
    pub node: Name,
    pub settings: Settings,
    pub host: Host,
    pub api: ApiFacts,
    /// Kinds that we may not list are missing from it.
    pub view: View,
}

/// The agent's flags, as far as they can be known here.
#[derive(Default)]
pub struct Settings {
    pub interfaces: Vec<Name>,
    pub every_node: bool,
    pub port_guard: bool,
    pub annotate_services: bool,
}

#[derive(Default)]
pub struct Host {
    /// The effective set, a bit for each.
    pub capabilities: u64,
    pub release: String,
    /// Why the kernel could not keep our mark, or run the port guard.
    pub mark_fault: Option<String>,
    pub guard_fault: Option<String>,
    pub network: Network,
    /// The addresses that carry our mark.
    pub held: BTreeSet<IpAddr>,
    /// By interface, with `all` folded in as the kernel does.
    pub ipv4: BTreeMap<String, Ipv4Settings>,
    pub without_ipv6: BTreeSet<Name>,
    /// The names of the processes that we can see, which in a pod are only its own.
    pub programs: BTreeSet<String>,
    /// The address and the port of each of IPVS's virtual servers.
    pub virtual_servers: Vec<(IpAddr, u16)>,
}

#[derive(Clone, Copy, Default)]
pub struct Ipv4Settings {
    pub arp_ignore: u8,
    pub arp_filter: u8,
    pub rp_filter: u8,
}

#[derive(Default)]
pub struct ApiFacts {
    /// Why nothing else here is known.
    pub fault: Option<String>,
    pub url: String,
    /// As in `v1.34.3+k3s1`.
    pub version: String,
    pub in_pod: bool,
    pub denied: Vec<permissions::Denied>,
    pub groups: Vec<String>,
    /// Those of running DaemonSets. Unset if we may not list them.
    pub containers: Option<Vec<Container>>,
}

#[derive(Default)]
pub struct Container {
    /// The DaemonSet, as `namespace/name`.
    pub owner: String,
    pub image: String,
    /// Its flags and variables, each as `name=value`.
    pub settings: Vec<String>,
}

impl Facts {
    pub async fn gather(cli: &Cli, flags: &DoctorFlags) -> anyhow::Result<Facts> {
        let node = flags.node_name.clone().map_or_else(|| cli.agent.node_name(), Ok)?;
        let (api, view) = ask_cluster(cli).await.unwrap_or_else(|error| {
            (ApiFacts { fault: Some(format!("{error:#}")), ..ApiFacts::default() }, View::default())
        });
        let reported = view.report(&node).into_iter().flat_map(|report| &report.profile.links);
        let reported = reported.filter(|link| link.named).map(|link| link.name.clone()).collect();
        let named =
            [flags.iface.clone(), cli.agent.iface.clone(), reported].into_iter().find(|names| !names.is_empty());
        let settings = Settings {
            interfaces: named.unwrap_or_default(),
            every_node: cli.agent.placement == Mode::EveryNode,
            port_guard: cli.agent.port_guard,
            annotate_services: cli.agent.observe.annotate_services,
        };
        Ok(Facts { node, host: Host::inspect(&settings.interfaces).await?, settings, api, view })
    }

    /// The links that addresses are served on, or would be, each with those addresses.
    pub fn serving_links(&self) -> Vec<(&Link, Vec<IpAddr>)> {
        let (links, view) = (&self.host.network.links, &self.view);
        let mut serving: BTreeMap<&Name, (&Link, Vec<IpAddr>)> = BTreeMap::new();
        let addresses = view.claims.addresses().chain(self.host.held.iter().copied());
        let wanted = Vec::from_iter(addresses.map(|address| (address, self.rules(address).interfaces)));
        let pool_links: BTreeSet<&Name> = wanted.iter().flat_map(|(_, interfaces)| interfaces).collect();
        let candidates = self.host.network.candidates(|name| pool_links.contains(name));
        for (address, interfaces) in &wanted {
            let chosen = choose_link(&candidates, *address, interfaces);
            if let Some(link) = chosen.and_then(|chosen| links.iter().find(|link| link.name == chosen.name)) {
                serving.entry(&link.name).or_insert((link, Vec::new())).1.push(*address);
            }
        }
        let by_default = serving.is_empty() && self.settings.interfaces.is_empty();
        for link in links.iter().filter(|link| link.named || (by_default && (link.default_v4 || link.default_v6))) {
            serving.entry(&link.name).or_insert((link, Vec::new()));
        }
        serving.into_values().collect()
    }

    pub fn rules(&self, address: IpAddr) -> Rules {
        rules(&self.view.cluster, &self.view.claims, address)
    }

    pub fn ipv4(&self, link: &Link) -> Ipv4Settings {
        self.host.ipv4.get(&*link.name).copied().unwrap_or_default()
    }
}

impl Host {
    async fn inspect(interfaces: &[Name]) -> anyhow::Result<Host> {
        let (network, found) = worker::inspect(interfaces).await.context("cannot read this node's interfaces")?;
        let status = read("/proc/self/status");
        let effective =
            status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("CapEff:")?.trim(), 16).ok());
        let lacks_ipv6 = |name: &&Name| read(format!("/proc/sys/net/ipv6/conf/{name}/disable_ipv6")) != "0";
        let processes = entries("/proc").filter(|name| name.bytes().all(|byte| byte.is_ascii_digit()));
        Ok(Host {
            capabilities: effective.unwrap_or_default(),
            release: read("/proc/sys/kernel/osrelease"),
            mark_fault: worker::check_kernel().err().map(|error| format!("{error:#}")),
            guard_fault: guard::supported().err().map(|error| format!("{error:#}")),
            held: found.iter().map(|found| found.address).collect(),
            ipv4: entries(IPV4_SETTINGS).map(|name| (name.clone(), Ipv4Settings::of(&name))).collect(),
            without_ipv6: network.links.iter().map(|link| &link.name).filter(lacks_ipv6).cloned().collect(),
            programs: processes.map(|process| read(format!("/proc/{process}/comm"))).collect(),
            virtual_servers: read("/proc/net/ip_vs").lines().filter_map(platform::virtual_server).collect(),
            network,
        })
    }
}

impl Ipv4Settings {
    fn of(interface: &str) -> Self {
        let effective = |setting| {
            let values =
                ["all", interface].map(|scope| read(format!("{IPV4_SETTINGS}/{scope}/{setting}")).parse().unwrap_or(0));
            values[0].max(values[1])
        };
        Ipv4Settings {
            arp_ignore: effective("arp_ignore"),
            arp_filter: effective("arp_filter"),
            rp_filter: effective("rp_filter"),
        }
    }
}

async fn ask_cluster(cli: &Cli) -> anyhow::Result<(ApiFacts, View)> {
    let session = Session::open(cli).await?;
    let denied = permissions::denied(&session).await.context("cannot ask what we may do")?;
    let may_list =
        |resource| !denied.iter().any(|denied| denied.resource == resource && denied.verbs.contains(&"list"));
    let kinds = [
        ("services", Kind::Services),
        ("leases", Kind::Leases),
        ("nodes", Kind::Nodes),
        ("addresspools", Kind::AddressPools),
    ];
    let kinds: Vec<Kind> =
        kinds.into_iter().filter(|(resource, _)| may_list(*resource)).map(|(_, kind)| kind).collect();
    let (view, version, groups, containers) = tokio::join!(
        session.view(&kinds),
        session.api.get::<Value>("/version"),
        session.api.get::<Value>("/apis"),
        rivals::running_containers(&session)
    );
    let (version, groups) = (version.unwrap_or_default(), groups.unwrap_or_default());
    let groups = groups["groups"].as_array().into_iter().flatten().filter_map(|group| group["name"].as_str());
    let api = ApiFacts {
        fault: None,
        url: session.api.url().to_string(),
        version: version["gitVersion"].as_str().unwrap_or_default().to_owned(),
        in_pod: std::env::var_os("KUBERNETES_SERVICE_HOST").is_some(),
        denied,
        groups: groups.map(str::to_owned).collect(),
        containers,
    };
    Ok((api, view?))
}

/// Empty if it cannot be read.
fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(path).unwrap_or_default().trim().to_owned()
}

fn entries(directory: &str) -> impl Iterator<Item = String> {
    fs::read_dir(directory).into_iter().flatten().flatten().filter_map(|entry| entry.file_name().into_string().ok())
}
