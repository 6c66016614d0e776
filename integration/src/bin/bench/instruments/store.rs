//! Thousands of Services, each with an address and five endpoints.
//!
//! The first is made through the API server. The rest are copies of it as it was stored, put straight into etcd.

use std::net::IpAddr;
use std::time::Duration;

use extip_lab::{Endpoint, Lab, Service, ip, json, within};

/// The Services' addresses are consecutive in runs of this many.
pub const RUN: usize = 125;

pub struct Store<'a> {
    lab: &'a Lab,
    /// The first Service's objects, each under its key in etcd.
    originals: [(Vec<u8>, Vec<u8>); 3],
    uid: String,
}

/// Bytes, and where each of the particulars stands in them.
struct Form<'a> {
    bytes: &'a [u8],
    blanks: Vec<(usize, usize)>,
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
        let service = shape(service.spec("clusterIP", cluster_ip.clone()), address(0));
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

        let keys = [
            format!("/registry/endpointslices/default/{name}-ipv4"),
            format!("/registry/services/specs/default/{name}"),
            format!("/registry/ipaddresses/{cluster_ip}"),
        ];
        let originals = keys.map(|key| (key.clone().into_bytes(), lab.control_plane().stored(&key)));
        let uid = service.get()["metadata"]["uid"].as_str().expect("a uid").to_owned();
        Self { lab, originals, uid }
    }

    pub fn name(number: usize) -> String {
        format!("service-{number:05}")
    }

    /// Makes the first `count` Services as the first one was, whether or not they exist. Returns their addresses.
    pub fn fill(&self, count: usize) -> Vec<IpAddr> {
        let first = self.particulars(0);
        let originals =
            self.originals.each_ref().map(|(key, object)| [key, object].map(|bytes| Form::new(bytes, &first)));
        let copies = (0..count).flat_map(|number| {
            let own = self.particulars(number);
            originals.each_ref().map(|[key, object]| (key.filled(&own), object.filled(&own)))
        });
        self.lab.control_plane().restore(&copies.collect::<Vec<_>>());

        // Version 0 reads the API server's cache, which is what must catch up.
        let last = format!("{}?resourceVersion=0", self.lab.service(&Self::name(count - 1)).path());
        within(Duration::from_secs(120), "the API server has them all", || self.lab.api().find(&last).is_some());
        (0..count).map(address).collect()
    }

    /// What differs between Services. Each is as long for every number, so it can be overwritten in protobuf.
    fn particulars(&self, number: usize) -> [String; 5] {
        let uid = if number == 0 { self.uid.clone() } else { format!("00000000-0000-4000-8000-{number:012}") };
        [Self::name(number), address(number).to_string(), cluster_ip(number), pod_subnet(number), uid]
    }
}

impl<'a> Form<'a> {
    fn new(bytes: &'a [u8], particulars: &[String]) -> Self {
        let starts_at = |at: usize| particulars.iter().position(|text| bytes[at..].starts_with(text.as_bytes()));
        Self { bytes, blanks: (0..bytes.len()).filter_map(|at| Some((at, starts_at(at)?))).collect() }
    }

    fn filled(&self, particulars: &[String]) -> Vec<u8> {
        let mut bytes = self.bytes.to_vec();
        for &(at, which) in &self.blanks {
            bytes[at..][..particulars[which].len()].copy_from_slice(particulars[which].as_bytes());
        }
        bytes
    }
}

fn address(number: usize) -> IpAddr {
    ip(format!("198.18.{}", two_octets(number)))
}

fn cluster_ip(number: usize) -> String {
    format!("10.96.{}", two_octets(number))
}

fn pod_subnet(number: usize) -> String {
    format!("10.{}.", two_octets(number))
}

fn two_octets(number: usize) -> String {
    format!("{}.{}", 100 + number / RUN, 100 + number % RUN)
}
