//! Whatever the order of events, lists, restarts and failures, the kernel ends up with the wanted set.

use std::{collections::BTreeMap, sync::Arc};

use proptest::{
    collection::{btree_set, vec},
    option,
    prelude::*,
    sample::Index,
};

use super::*;
use crate::{
    kubernetes::store::{Object, Update},
    model::{
        endpoints::{Endpoint, Endpoints, Health, Slice},
        network::Link,
        service::{Options, Port, Protocol, Service, ServiceKey, Unproxied},
    },
    placement::{Action, Config, Mode},
    support::generated,
};

struct Bench {
    /// Whether each of the next binds fails. Later ones succeed.
    bind_failures: std::vec::IntoIter<bool>,
    pipeline: Pipeline,
    /// The Services as the API server has them.
    truth: BTreeMap<ServiceKey, Arc<Service>>,
    watching: bool,
    kernel: BTreeSet<IpAddr>,
    /// Binds that failed, and that the worker will retry.
    failing: BTreeSet<IpAddr>,
}

#[derive(Clone, Debug)]
enum PipelineOperation {
    BreakWatch,
    Restart,
    /// Lists the Services in an order that the seed decides. The list may fail after some of them.
    List {
        seed: u64,
        fails_after: Option<usize>,
    },
    LoseAddress(Index),
    /// Gives a Service the addresses with these last bytes, or deletes it.
    EditService(u8, Option<BTreeSet<u8>>),
}

fn operation() -> impl Strategy<Value = PipelineOperation> {
    use PipelineOperation::*;
    let hosts = option::weighted(0.75, btree_set(50..58_u8, 0..4));
    prop_oneof![
        1 => Just(BreakWatch),
        1 => Just(Restart),
        2 => (any::<u64>(), option::of(0..4_usize)).prop_map(|(seed, fails_after)| List { seed, fails_after }),
        1 => any::<Index>().prop_map(LoseAddress),
        5 => (0..5_u8, hosts).prop_map(|(service, hosts)| EditService(service, hosts)),
    ]
}

proptest! {
    #![proptest_config(generated::cases(200))]

    #[test]
    fn the_kernel_ends_up_with_the_wanted_set_and_nothing_wanted_flaps(
        operations in vec(operation(), 0..120),
        bind_failures in vec(proptest::bool::weighted(0.2), 0..200),
    ) {
        check_convergence(operations, bind_failures);
    }
}

fn check_convergence(operations: Vec<PipelineOperation>, bind_failures: Vec<bool>) {
    let mut bench = Bench::new(bind_failures);
    for operation in operations {
        match operation {
            PipelineOperation::BreakWatch => bench.watching = false,
            PipelineOperation::Restart => bench.restart(),
            PipelineOperation::List { seed, fails_after } => bench.list(seed, fails_after),
            PipelineOperation::LoseAddress(index) => bench.lose_address(index),
            PipelineOperation::EditService(service, hosts) => bench.edit_service(service, hosts),
        }
    }
    bench.list(0, None);
    bench.kernel.append(&mut bench.failing);
    assert_eq!(bench.kernel, bench.wanted());
}

#[test]
fn a_turn_reads_a_large_service_once_and_leaves_what_exceeds_its_budget_to_the_next() {
    const ENDPOINTS: usize = 10_000;
    const PORTS: usize = 1_000;
    let addresses: BTreeSet<_> = (0..=255).map(|host| IpAddr::from([198, 18, 1, host])).collect();
    let port = |number| Port {
        name: format!("p{number}").into(),
        protocol: Protocol::Tcp,
        port: number as u16,
        node_port: None,
        target: None,
        target_name: None,
    };
    let key = ServiceKey::new("shop", "large");
    let service = Service {
        key: key.clone(),
        local: true,
        external_ips: addresses.iter().copied().collect(),
        ports: (1..=PORTS).map(port).collect(),
        options: Some(Options { unproxied: Some(Unproxied::Label("other".into())), ..Options::default() }.into()),
        ..Service::default()
    };
    let mut pipeline = start(&addresses);
    feed(&mut pipeline, Update::Object(Object::Service(key.clone(), Some(service.into()))));
    feed(&mut pipeline, Update::Listed(Kind::Services));
    feed(&mut pipeline, Update::Listed(Kind::EndpointSlices));
    for id in 0..100 {
        let endpoint =
            |host| Endpoint { address: [10, 0, id, host].into(), node: Some("n1".into()), health: Health::Ready };
        let endpoints = Endpoints::new(&Vec::from_iter((0..100).map(endpoint)));
        let slice = Slice { service: key.clone(), ports: [].into(), endpoints };
        feed(&mut pipeline, Update::Object(Object::Slice(id.into(), Some(slice))));
    }
    assert_eq!(pipeline.cache.get_mut().items_read, 0, "nothing is worked out between turns");

    let mut adjusted = Vec::new();
    while pipeline.has_backlog() {
        let touched = pipeline.catch_up();
        assert!(touched.iter().all(|address| pipeline.open_ports(*address).unwrap().len() == 2 * PORTS));
        assert!((2..=WORK_PER_TURN / PORTS).contains(&touched.len()) || !pipeline.has_backlog(), "{touched:?}");
        // Once for the nodes that serve it, and once for what listens on this one.
        assert_eq!(pipeline.cache.get_mut().items_read, 2 * ENDPOINTS + PORTS);
        adjusted.extend(touched);
    }
    assert_eq!(adjusted, Vec::from_iter(addresses));
}

impl Bench {
    fn new(bind_failures: Vec<bool>) -> Self {
        let (truth, kernel, failing) = Default::default();
        Bench {
            bind_failures: bind_failures.into_iter(),
            pipeline: start(&kernel),
            truth,
            watching: false,
            kernel,
            failing,
        }
    }

    fn wanted(&self) -> BTreeSet<IpAddr> {
        self.truth.values().flat_map(|service| service.external_ips.iter().copied()).collect()
    }

    fn restart(&mut self) {
        (self.pipeline, self.watching) = (start(&self.kernel), false);
        self.failing.clear();
        self.work();
    }

    fn edit_service(&mut self, number: u8, hosts: Option<BTreeSet<u8>>) {
        let key = ServiceKey::new("shop", &format!("web-{number}"));
        let service = hosts.map(|hosts| {
            let external_ips = hosts.into_iter().map(|host| IpAddr::from([198, 51, 100, host])).collect();
            Arc::new(Service { key: key.clone(), external_ips, ..Service::default() })
        });
        match &service {
            Some(service) => self.truth.insert(key.clone(), service.clone()),
            None => self.truth.remove(&key),
        };
        if self.watching {
            self.apply(Update::Object(Object::Service(key, service)));
        }
    }

    fn list(&mut self, seed: u64, fails_after: Option<usize>) {
        let whole = fails_after.is_none();
        let mut services: Vec<_> = self.truth.clone().into_iter().collect();
        fastrand::Rng::with_seed(seed).shuffle(&mut services);
        services.truncate(fails_after.unwrap_or(usize::MAX));
        self.apply(Update::Listing(Kind::Services));
        for (key, service) in services {
            self.apply(Update::Object(Object::Service(key, Some(service))));
        }
        self.apply(if whole { Update::Listed(Kind::Services) } else { Update::Unavailable(Kind::Services) });
        self.watching = whole;
    }

    fn lose_address(&mut self, index: Index) {
        if let Some(address) = self.kernel.iter().copied().nth(index.index(self.kernel.len().max(1))) {
            self.kernel.remove(&address);
            self.pipeline.tell(Event::Lost(address));
            self.work();
        }
    }

    fn apply(&mut self, update: Update) {
        feed(&mut self.pipeline, update);
        self.work();
    }

    /// Plays the worker.
    fn work(&mut self) {
        self.pipeline.catch_up();
        self.pipeline.placement.advance(self.pipeline.now);
        while let Some(action) = self.pipeline.placement.next_action() {
            match action {
                Action::Bind { address, .. } if self.bind_failures.next() == Some(true) => {
                    self.failing.insert(address);
                    self.pipeline.tell(Event::BindFailed(address, "no memory".into()));
                }
                Action::Bind { address, .. } => {
                    self.kernel.insert(address);
                    self.pipeline.tell(Event::Bound(address));
                }
                Action::Unbind(address) => {
                    assert!(!self.wanted().contains(&address), "{address} was removed while it was wanted");
                    self.kernel.remove(&address);
                    self.failing.remove(&address);
                }
                _ => {}
            }
        }
    }
}

fn start(kernel: &BTreeSet<IpAddr>) -> Pipeline {
    let config = Config::for_tests(Mode::EveryNode);
    let mut pipeline = Pipeline::new("n1".into(), Placement::new(config), AddressFilter::new(Vec::new(), 32));
    pipeline.network_changed(Network {
        links: vec![Link { index: 1, named: true, carrier: true, ..Link::default() }],
        ..Network::default()
    });
    for &address in kernel {
        pipeline.tell(Event::Found { address, link: 1, expires: false });
    }
    pipeline.learn(Fact::ProxyHealthy(true));
    pipeline.learn(Fact::Forwarding(Forwarding::Works));
    pipeline.learn(Fact::ApiServer(Vec::new()));
    for kind in [Kind::Nodes, Kind::Leases, Kind::AddressPools] {
        feed(&mut pipeline, Update::Unavailable(kind));
    }
    pipeline
}

fn feed(pipeline: &mut Pipeline, update: Update) {
    for change in pipeline.cluster.apply(update) {
        pipeline.changed(&change);
    }
}
