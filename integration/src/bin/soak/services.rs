//! The checker's own watch of Services: which addresses are wanted, and what became of each assignment.

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use extip_lab::{Api, Value, ip, pause};

use crate::findings::Kind;

pub const COLLECTION: &str = "/api/v1/namespaces/default/services";

#[derive(Default)]
pub struct Services {
    by_uid: HashMap<String, Service>,
    /// Each address that a Service names, and since when without a break.
    pub wanted: HashMap<IpAddr, Instant>,
    /// Wrongs that need no waiting, until the checker takes them.
    pub wrongs: Vec<(Kind, IpAddr, String)>,
    pub events: usize,
}

struct Service {
    name: String,
    external: BTreeSet<IpAddr>,
    assigned: BTreeSet<IpAddr>,
    /// How many addresses the pool owes it.
    due: usize,
}

impl Services {
    /// The thread lasts as long as the program.
    pub fn follow(api: Api) -> Arc<Mutex<Services>> {
        let services = Arc::new(Mutex::new(Services::default()));
        let shared = services.clone();
        std::thread::spawn(move || {
            loop {
                list_and_watch(&api, &shared);
                pause(1.0);
            }
        });
        services
    }

    pub fn len(&self) -> usize {
        self.by_uid.len()
    }

    /// The LoadBalancer Services that lack an address.
    pub fn waiting(&self) -> Vec<String> {
        let waiting = self.by_uid.iter().filter(|(_, service)| service.assigned.len() < service.due);
        waiting.map(|(uid, service)| format!("default/{} {uid}", service.name)).collect()
    }

    fn store(&mut self, object: &Value) {
        let service = Service::read(object);
        let before = self.by_uid.remove(uid(object)).map(|before| before.assigned).unwrap_or_default();
        for lost in &before - &service.assigned {
            self.wrongs.push((Kind::Reassigned, lost, format!("{} now has {:?}", service.name, service.assigned)));
        }
        for gained in &service.assigned - &before {
            if let Some(other) = self.by_uid.values().find(|other| other.assigned.contains(&gained)) {
                self.wrongs.push((Kind::AssignedTwice, gained, format!("to {} and {}", other.name, service.name)));
            }
        }
        self.by_uid.insert(uid(object).to_owned(), service);
    }

    fn recount(&mut self) {
        let addresses = self.by_uid.values().flat_map(|service| service.external.union(&service.assigned));
        let since = |address| self.wanted.get(address).copied().unwrap_or_else(Instant::now);
        self.wanted = addresses.map(|address| (*address, since(address))).collect();
    }
}

impl Service {
    fn read(object: &Value) -> Service {
        let items = |list: &Value| list.as_array().cloned().unwrap_or_default();
        let (spec, ingress) = (&object["spec"], items(&object["status"]["loadBalancer"]["ingress"]));
        Service {
            name: object["metadata"]["name"].as_str().expect("a name").to_owned(),
            external: items(&spec["externalIPs"]).iter().filter_map(Value::as_str).map(ip).collect(),
            assigned: ingress.iter().filter_map(|entry| entry["ip"].as_str()).map(ip).collect(),
            due: if spec["type"] == "LoadBalancer" { items(&spec["ipFamilies"]).len() } else { 0 },
        }
    }
}

fn list_and_watch(api: &Api, services: &Mutex<Services>) -> Option<()> {
    let list = api.try_request("GET", COLLECTION, &Value::Null).filter(|response| response.is_success())?.json();
    {
        let (mut services, objects) = (services.lock().unwrap(), list["items"].as_array()?);
        let present: BTreeSet<_> = objects.iter().map(uid).collect();
        services.by_uid.retain(|uid, _| present.contains(uid.as_str()));
        services.recount();
        objects.iter().for_each(|object| services.store(object));
        services.recount();
    }
    for event in api.try_watch(COLLECTION, list["metadata"]["resourceVersion"].as_str()?)? {
        let mut services = services.lock().unwrap();
        match event["type"].as_str()? {
            "ADDED" | "MODIFIED" => services.store(&event["object"]),
            "DELETED" => _ = services.by_uid.remove(uid(&event["object"])),
            _ => return None,
        }
        services.events += 1;
        services.recount();
    }
    None
}

fn uid(object: &Value) -> &str {
    object["metadata"]["uid"].as_str().expect("a uid")
}
