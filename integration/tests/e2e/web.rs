//! The application behind the addresses: real pods, their Services, and a client's view of them.

use std::io::{Read, Write};
use std::net::{IpAddr, TcpStream};
use std::time::Duration;

use extip_lab::*;

use crate::cluster::{Cluster, SLOW};

/// Echoes TCP and UDP, in the pods and in their Services.
pub const ECHO_PORT: u16 = 7000;

impl<'a> Cluster<'a> {
    /// One pod on each node. Each drains like any other, but comes back only to its own node.
    pub fn deploy_web(&self) {
        for machine in &self.machines {
            let labels = json!({ "app": "web", "node": machine.name() });
            let container = json!({
                "name": "web", "image": "localhost/pod:1", "args": ["serve"],
                "ports": [{ "name": "page", "containerPort": 8080 }],
            });
            let pod = json!({
                "containers": [container], "terminationGracePeriodSeconds": 1,
                "nodeSelector": { "kubernetes.io/hostname": machine.name() },
            });
            self.lab.api().apply(&json!({
                "apiVersion": "apps/v1", "kind": "Deployment",
                "metadata": { "name": format!("web-{}", machine.name()), "namespace": "default" },
                "spec": { "selector": { "matchLabels": labels }, "template": { "metadata": { "labels": labels }, "spec": pod } },
            }));
        }
    }

    pub fn wait_for_web(&self) {
        self.sh("for node in n1 n2 n3; do kubectl rollout status deployment/web-$node; done");
    }

    /// A Service for those pods, still to be applied.
    pub fn web_service(&self, name: &str) -> Service<'a> {
        let ports = json!([
            { "name": "http", "protocol": "TCP", "port": 80, "targetPort": "page" },
            { "name": "stream", "protocol": "TCP", "port": ECHO_PORT },
            { "name": "datagram", "protocol": "UDP", "port": ECHO_PORT },
        ]);
        self.lab.service(name).spec("selector", json!({ "app": "web" })).spec("ports", ports)
    }

    /// Waits for the addresses that a pool gives a Service.
    #[track_caller]
    pub fn assigned(&self, service: &Service) -> Vec<IpAddr> {
        within(SLOW, "the Service has an address", || !service.ingress().is_empty());
        service.ingress().into_iter().collect()
    }

    /// Waits for a page from a pod, asked for with a cold neighbour cache.
    #[track_caller]
    pub fn page(&self, address: IpAddr) -> String {
        let page = eventually_some(&format!("a page from {address}"), || self.lab.client().fetch(address, 80));
        assert!(page.starts_with("web-"), "{address} answered {page:?}");
        page
    }
}

/// An open TCP connection to a pod.
pub struct Connection(TcpStream);

impl Connection {
    pub fn open(client: &Host, address: IpAddr) -> Self {
        let stream = client.enter(|| TcpStream::connect((address, ECHO_PORT))).expect("a connection");
        stream.set_read_timeout(Some(Duration::from_secs(30))).expect("a timeout");
        let mut connection = Self(stream);
        connection.assert_alive();
        connection
    }

    #[track_caller]
    pub fn assert_alive(&mut self) {
        let mut answer = [0; 5];
        self.0.write_all(b"hello").and_then(|()| self.0.read_exact(&mut answer)).expect("the connection to be open");
        assert_eq!(&answer, b"hello");
    }
}
