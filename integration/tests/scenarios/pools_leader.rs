//! No address is given twice, whatever befalls the leader.

use std::collections::BTreeMap;
use std::thread;

use extip_lab::*;

use crate::pools::with_pool;

const SERVICES: &str = "/api/v1/namespaces/default/services";

/// Empties the Lease behind the leader's back, which spares us waiting for it to expire.
fn depose(lab: &Lab) {
    lab.api().patch(&lab.leader_lease(), &json!({ "spec": { "holderIdentity": null } }));
}

fn ledger(lab: &Lab) -> String {
    let lease = lab.api().get(&lab.leader_lease());
    lease["metadata"]["annotations"]["extip.io/ledger"].as_str().unwrap_or_default().to_owned()
}

#[scenario]
fn two_hundred_services_get_an_address_each_while_leaders_are_frozen_and_killed() {
    let lab = with_pool(3, &["198.18.0.1-198.18.0.200"]);
    let services: Vec<_> = (0..200).map(|n| lab.service(&format!("web-{n}")).load_balancer().to_json()).collect();
    let (api, history) = (lab.api(), lab.api().watch(SERVICES));

    for (round, batch) in services.chunks(50).enumerate() {
        let leader = lab.leader();
        thread::scope(|scope| {
            scope.spawn(|| api.create_all(batch));
            let first = format!("\"default/web-{}\"", round * 50);
            let assigned = || api.find(&path_of(&batch[0])).is_some_and(|it| it["status"]["conditions"].is_array());
            eventually("the leader is writing", || ledger(&lab).contains(&first) || assigned());
            if round % 2 == 0 {
                leader.agent().freeze()
            } else {
                leader.agent().kill()
            }
            // The last leader is left to expire.
            if round < 3 {
                depose(&lab);
            }
            eventually("another agent leads", || lab.leader() != leader);
            if round % 2 == 0 { leader.agent().thaw() } else { leader.agent().start() }
        });
    }

    // Every version of every Service, so that a duplicate cannot hide by being brief.
    let judge = thread::spawn(move || {
        let (mut owners, mut addresses) = (BTreeMap::new(), BTreeMap::new());
        for event in history {
            let name = event["object"]["metadata"]["name"].to_string();
            let address = event["object"]["status"]["loadBalancer"]["ingress"][0]["ip"].to_string();
            if address != "null" || addresses.contains_key(&name) {
                assert_eq!(*owners.entry(address.clone()).or_insert(name.clone()), name, "{address} was given twice");
                assert_eq!(*addresses.entry(name.clone()).or_insert(address.clone()), address, "{name} was changed");
            }
            if name == "\"the-end\"" {
                break;
            }
        }
        owners.len()
    });
    eventually("the pool is full", || lab.api().get(&format!("{POOLS}/lan"))["status"]["used"] == 200);
    eventually("no write is under way", || ledger(&lab).is_empty());
    lab.service("the-end").apply();
    assert_eq!(judge.join().unwrap(), 200);
}

#[scenario]
fn a_successor_honours_the_write_that_a_frozen_leader_has_yet_to_send() {
    let lab = Lab::builder(2).without_agents().start();
    lab.define_pools();
    lab.pool("lan", json!({ "addresses": ["198.51.100.60-198.51.100.61"] }));
    let reads = [rule("*", &["*"], &["list", "watch"]), rule("*", &["leases", "events"], &["*"])];
    let (first, second) = (lab.node(1).agent(), lab.node(2).agent());
    first.kubeconfig(lab.api().user("held-up", &reads)).start();
    let promised = lab.service("promised").load_balancer();
    lab.eventually_warns(promised.apply(), "StatusRefused", "services/status");
    assert!(ledger(&lab).contains("198.51.100.60"), "{}", ledger(&lab));

    first.freeze();
    lab.api().grant("held-up", &[rule("*", &["*"], &["*"])]);
    // A leader that knew nothing of the promise would serve this one first.
    let rival = lab.service("rival").load_balancer().annotation("extip.io/addresses", v4(60));
    rival.apply();
    depose(&lab);
    second.start();
    lab.eventually_warns(&rival, "AddressTaken", "default/promised");
    let last = lab.service("last").load_balancer();
    last.apply();
    first.thaw();

    promised.eventually_gets([v4(60)]);
    last.eventually_gets([v4(61)]);
    first.eventually_logs(&["no longer leading"]);
    assert!(rival.ingress().is_empty());

    second.stop();
    assert_eq!(
        lab.api().get(&lab.leader_lease())["spec"]["holderIdentity"].as_str().filter(|it| it.starts_with("n2")),
        None
    );
    second.start();
    promised.delete();
    rival.eventually_gets([v4(60)]);
}
