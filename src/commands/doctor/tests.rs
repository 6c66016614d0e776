//! Each check against facts that a lab cannot produce, or not cheaply.

use super::{
    facts::{ApiFacts, Host, Ipv4Settings, Settings},
    permissions::Denied,
    *,
};
use crate::{
    commands::view::fixture::{Fixture, eth0, ip},
    model::{
        network::{Link, Network},
        node::{AddressSource, Node},
        state::State,
    },
};

fn cluster() -> Fixture {
    let node = Node { name: "n1".into(), ..Node::default() };
    Fixture::default().listed().service("web", &[50]).node(node).agent("n1", &[(50, State::Held)])
}

fn healthy() -> Facts {
    Facts {
        node: "n1".into(),
        settings: Settings { port_guard: true, ..Settings::default() },
        host: Host {
            capabilities: 0x3000,
            network: Network { links: vec![eth0()], ..Network::default() },
            ..Host::default()
        },
        api: ApiFacts { version: "v1.34.3".into(), ..ApiFacts::default() },
        view: cluster().view(),
    }
}

/// What is not in order, as `Verdict check: message; fix`.
fn complaints(change: impl FnOnce(&mut Facts)) -> String {
    let mut facts = healthy();
    change(&mut facts);
    let amiss = examine(&facts).into_iter().filter(|finding| finding.result != Verdict::Ok);
    let line = |Finding { check, result, message, fix }| {
        format!("{result:?} {check}: {message}; {}\n", fix.unwrap_or_default())
    };
    amiss.map(line).collect()
}

#[track_caller]
fn assert_one(start: &str, part: &str, change: impl FnOnce(&mut Facts)) {
    let found = complaints(change);
    assert!(found.lines().count() == 1 && found.starts_with(start) && found.contains(part), "{found}");
}

fn in_ipvs_mode(facts: &mut Facts, arp_ignore: u8) {
    for link in ["kube-ipvs0", "eth0"] {
        facts.host.ipv4.insert(link.into(), Ipv4Settings { arp_ignore, ..Ipv4Settings::default() });
    }
}

#[test]
fn a_healthy_node_has_no_finding() {
    assert_eq!(complaints(|_| {}), "");
}

#[test]
fn ipvs_needs_strict_arp_only_where_one_node_holds_an_address() {
    assert_one("Fail ipvs", "strictARP: true", |facts| in_ipvs_mode(facts, 0));
    assert_eq!(complaints(|facts| in_ipvs_mode(facts, 1)), "");
    let routed = |facts: &mut Facts| {
        in_ipvs_mode(facts, 0);
        facts.settings.every_node = true;
    };
    assert_eq!(complaints(routed), "");
}

#[test]
fn an_old_kernel_fails_and_one_without_nftables_warns() {
    assert_one("Fail kernel", "5.18", |facts| facts.host.mark_fault = Some("no mark; run it on Linux 5.18".into()));
    assert_one("Warn kernel", "nf_tables", |facts| facts.host.guard_fault = Some("no table".into()));
}

#[test]
fn a_strict_filter_matters_only_off_the_default_route() {
    let strict = |facts: &mut Facts| {
        facts.host.ipv4.insert("eth0".into(), Ipv4Settings { rp_filter: 1, ..Ipv4Settings::default() });
    };
    assert_eq!(complaints(strict), "");
    assert_one("Warn rp-filter", "eth0/rp_filter=2", |facts| {
        strict(facts);
        let wan = Link { name: "wan".into(), addresses: Vec::new(), ..eth0() };
        facts.host.network.links = vec![Link { default_v4: false, ..eth0() }, wan];
    });
}

#[test]
fn the_version_matters_only_with_external_ips() {
    for (version, start, part) in [
        ("v1.36.0+k3s1", "Warn kubernetes", "shop/web"),
        ("v1.40.1", "Fail kubernetes", "AllowServiceExternalIPs"),
        ("v1.43.0-rc.1", "Fail kubernetes", "LoadBalancer"),
    ] {
        assert_one(start, part, |facts| facts.api.version = version.into());
        let without = |facts: &mut Facts| {
            facts.api.version = version.into();
            facts.view = cluster().service("web", &[]).view();
        };
        assert_eq!(complaints(without), "");
    }
}

#[test]
fn a_node_that_took_a_served_address_is_told_from_a_service_that_names_a_nodes() {
    let node = || Node { name: "n2".into(), addresses: vec![(ip(50), AddressSource::Calico)], ..Node::default() };
    assert_one("Fail node-address", "IP_AUTODETECTION_METHOD", |facts| facts.view = cluster().node(node()).view());
    assert_eq!(
        complaints(|facts| facts.view = cluster().node(node()).agent("n1", &[(50, State::NodeAddress)]).view()),
        ""
    );
}

#[test]
fn rivals_are_found_by_their_traces() {
    assert_one("Warn rivals", "kube-vip", |facts| facts.host.programs = ["kube-vip".to_owned()].into());
    assert_one("Warn rivals", "PureLB", |facts| facts.api.groups = vec!["purelb.io".into()]);
    assert_one("Warn rivals", "--disable servicelb", |facts| {
        facts.api.images = Some(vec![("rancher/klipper-lb:v0.4".into(), "kube-system/svclb-web".into())]);
    });
    assert_one("Fail rivals", "198.51.100.50", |facts| {
        facts.view = cluster().agent("n1", &[(50, State::InUse)]).view()
    });
}

#[test]
fn a_permission_is_missed_only_where_it_is_used() {
    let deny =
        |facts: &mut Facts, resource| facts.api.denied.push(Denied { resource, verbs: vec!["patch"], consequence: "" });
    assert_eq!(complaints(|facts| deny(facts, "services")), "");
    assert_one("Fail rbac", "patch leases in extip-system", |facts| deny(facts, "leases"));
    assert_one("Warn rbac", "patch leases", |facts| {
        deny(facts, "leases");
        facts.settings.every_node = true;
    });
}

#[test]
fn every_check_is_in_the_manual() {
    let page = crate::commands::documented::page("commands.md");
    for (check, _) in CHECKS {
        assert!(page.contains(&format!("| `{check}` |")), "{check}");
    }
}
