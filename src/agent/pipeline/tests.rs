//! Whatever the order of events, lists, restarts and failures, the kernel ends up with the wanted set.

use std::{collections::BTreeMap, sync::Arc};

use fastrand::Rng;

use super::*;
use crate::{
    kubernetes::store::{Object, Update},
    model::{
        network::Link,
        service::{Service, ServiceKey},
    },
    placement::{Action, Config, Mode},
};

struct Bench {
    random: Rng,
    pipeline: Pipeline,
    /// The Services as the API server has them.
    truth: BTreeMap<ServiceKey, Arc<Service>>,
    watching: bool,
    kernel: BTreeSet<IpAddr>,
    /// Binds that failed, and that the worker will retry.
    failing: BTreeSet<IpAddr>,
}

#[test]
fn the_kernel_ends_up_with_the_wanted_set_and_nothing_wanted_flaps() {
    for seed in 0..200 {
        println!("seed {seed}");
        let mut bench = Bench::new(seed);
        for _ in 0..60 {
            match bench.random.u8(..10) {
                0 => bench.watching = false,
                1 => bench.restart(),
                2 => bench.list(false),
                3 => bench.list(true),
                4 => bench.drift(),
                _ => bench.edit_service(),
            }
        }
        bench.list(true);
        for address in std::mem::take(&mut bench.failing) {
            bench.kernel.insert(address);
        }
        assert_eq!(bench.kernel, bench.wanted());
    }
}

impl Bench {
    fn new(seed: u64) -> Self {
        let (truth, kernel, failing) = Default::default();
        Bench { random: Rng::with_seed(seed), pipeline: start(&kernel), truth, watching: false, kernel, failing }
    }

    fn wanted(&self) -> BTreeSet<IpAddr> {
        self.truth.values().flat_map(|service| service.external_ips.iter().copied()).collect()
    }

    fn restart(&mut self) {
        (self.pipeline, self.watching) = (start(&self.kernel), false);
        self.failing.clear();
        self.work();
    }

    fn edit_service(&mut self) {
        let key = ServiceKey::new("shop", &format!("web-{}", self.random.u8(..5)));
        let addresses: BTreeSet<IpAddr> =
            (0..self.random.u8(..4)).map(|_| [198, 51, 100, self.random.u8(50..58)].into()).collect();
        let service = Service { key: key.clone(), external_ips: addresses.into_iter().collect(), ..Service::default() };
        let service = (self.random.u8(..4) > 0).then(|| Arc::new(service));
        match &service {
            Some(service) => self.truth.insert(key.clone(), service.clone()),
            None => self.truth.remove(&key),
        };
        if self.watching {
            self.apply(Update::Object(Object::Service(key, service)));
        }
    }

    fn list(&mut self, whole: bool) {
        let mut services: Vec<_> = self.truth.clone().into_iter().collect();
        self.random.shuffle(&mut services);
        services.truncate(if whole { usize::MAX } else { self.random.usize(..4) });
        self.apply(Update::Listing(Kind::Services));
        for (key, service) in services {
            self.apply(Update::Object(Object::Service(key, Some(service))));
        }
        self.apply(if whole { Update::Listed(Kind::Services) } else { Update::Unavailable(Kind::Services) });
        self.watching = whole;
    }

    fn drift(&mut self) {
        if let Some(address) = self.random.choice(self.kernel.iter().copied()) {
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
        self.pipeline.placement.advance(self.pipeline.now);
        while let Some(action) = self.pipeline.placement.next_action() {
            match action {
                Action::Bind { address, .. } if self.random.u8(..5) == 0 => {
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
    let mut pipeline = Pipeline::new("n1".into(), Placement::new(config), Screen::new(Vec::new(), 32));
    pipeline.network_changed(Network {
        links: vec![Link { index: 1, named: true, carrier: true, ..Link::default() }],
        ..Network::default()
    });
    for &address in kernel {
        pipeline.tell(Event::Found { address, link: 1, expires: false });
    }
    pipeline.learn(Fact::ProxyHealthy(true));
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
