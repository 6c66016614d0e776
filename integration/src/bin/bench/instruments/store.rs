//! Thousands of Services, each with an address and five endpoints.
//!
//! The first is made through the API server. The rest are copies of it as it was stored, put straight into etcd.

use std::net::IpAddr;
use std::time::Duration;

use extip_lab::{Endpoint, Lab, Service, Value, bulk_v4, json, path_of, within};

pub struct Store<'a> {
    lab: &'a Lab,
    /// The first Service's objects, each under its key in etcd.
    originals: [(String, Value); 3],
}

impl<'a> Store<'a> {
    /// `shape` makes the first Service ask for its address; `settle` waits for what the contender writes in it.
    pub fn new(
        lab: &'a Lab,
        shape: impl FnOnce(Service<'a>, IpAddr) -> Service<'a>,
        settle: impl FnOnce(&Service),
    ) -> Self {
        let (name, cluster_ip) = (Self::name(0), cluster_ip(0));
        let service = lab.service(&name).label("app", &name).spec("selector", json!({ "app": name }));
        let service = shape(service.spec("clusterIP", cluster_ip.clone()), bulk_v4(1)[0]);
        let [mut slice, _] = service.slices(lab.nodes().iter().cycle().take(5).map(Endpoint::ready));
        for number in 0..5 {
            let endpoint = &mut slice["endpoints"][number];
            endpoint["addresses"] = json!([format!("{}{}", pod_subnet(0), number + 1)]);
            endpoint["targetRef"] =
                json!({ "kind": "Pod", "namespace": "default", "name": format!("{name}-{number}") });
        }
        lab.api().create(&slice);
        lab.api().create(&service.to_json());
        settle(&service);

        let allocation = lab.api().get(&format!("/apis/networking.k8s.io/v1/ipaddresses/{cluster_ip}"));
        let originals = [
            (format!("/registry/endpointslices/default/{name}-ipv4"), lab.api().get(&path_of(&slice))),
            (format!("/registry/services/specs/default/{name}"), service.get()),
            (format!("/registry/ipaddresses/{cluster_ip}"), allocation),
        ];
        Self { lab, originals }
    }

    pub fn name(number: usize) -> String {
        format!("service-{number:05}")
    }

    /// Makes the first `count` Services as the first one was, whether or not they exist. Returns their addresses.
    pub fn fill(&self, count: usize) -> Vec<IpAddr> {
        let addresses = bulk_v4(count);
        let originals = self.originals.clone().map(|(key, mut object)| {
            object["metadata"]["resourceVersion"].take();
            object["metadata"]["uid"] = uid(0).into();
            (key, object.to_string())
        });
        let particulars = |n: usize| [Self::name(n), addresses[n].to_string(), cluster_ip(n), pod_subnet(n), uid(n)];
        let copy = |text: &String, number: usize| {
            let changes = particulars(0).into_iter().zip(particulars(number));
            changes.fold(text.clone(), |text, (first, own)| text.replace(&first, &own))
        };
        let copies =
            (0..count).flat_map(|n| originals.iter().map(move |(key, object)| (copy(key, n), copy(object, n))));
        self.lab.control_plane().restore(&copies.collect::<Vec<_>>());

        // Version 0 reads the API server's cache, which is what must catch up.
        let last = format!("{}?resourceVersion=0", self.lab.service(&Self::name(count - 1)).path());
        within(Duration::from_secs(120), "the API server has them all", || self.lab.api().find(&last).is_some());
        addresses
    }
}

fn cluster_ip(number: usize) -> String {
    format!("10.96.{}.{}", 100 + number / 250, 1 + number % 250)
}

fn pod_subnet(number: usize) -> String {
    format!("10.{}.{}.", 128 + number / 256, number % 256)
}

fn uid(number: usize) -> String {
    format!("00000000-0000-4000-8000-{number:012}")
}
