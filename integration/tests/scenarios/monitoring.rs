//! Probes and metrics on `--listen`.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use extip_lab::*;

const LISTEN: &str = "127.0.0.1:9477";

fn connect(node: &Node) -> TcpStream {
    let stream = node.enter(|| TcpStream::connect(LISTEN)).unwrap();
    stream.set_read_timeout(Some(Duration::from_secs(45))).unwrap();
    stream
}

fn status_line(node: &Node, request: &str) -> String {
    let (mut stream, mut line) = (connect(node), [0; 12]);
    stream.write_all(request.as_bytes()).unwrap();
    stream.read_exact(&mut line).unwrap();
    String::from_utf8_lossy(&line).into()
}

#[scenario]
fn metrics_follow_binds_conflicts_pools_and_a_failover() {
    let lab = Lab::with_nodes(2);
    lab.settle();
    let (first, second) = (lab.node(1), lab.node(2));
    lab.place(first, "web", [v4(50), v6(0x50)]);
    lab.foreign_host().announce(v4(50));

    for (node, series, value) in [
        (first, "extip_addresses{state=\"Held\"}", 2.0),
        (second, "extip_addresses{state=\"Standby\"}", 2.0),
        (first, "extip_bind_seconds_count", 2.0),
        (first, "extip_conflicts_total", 1.0),
        (first, "extip_peers_alive", 1.0),
        (first, "extip_queue_depth", 0.0),
        (first, "extip_ready", 1.0),
        (lab.leader(), "extip_leader", 1.0),
    ] {
        eventually_eq(series, Some(value), || node.agent().metric(series));
    }
    assert!(first.agent().metric("extip_watch_age_seconds{kind=\"Services\"}").is_some());
    assert_eq!(first.agent().metric("extip_watch_age_seconds{kind=\"EndpointSlices\"}"), None, "nothing needs them");

    lab.define_pools();
    lab.pool("lan", json!({"addresses": ["198.51.100.200-198.51.100.203"]}));
    let free = "extip_pool_addresses{pool=\"lan\",state=\"free\"}";
    eventually_eq(free, Some(4.0), || second.agent().metric(free));

    first.power_off();
    for (series, value) in [
        ("extip_moves_total{cause=\"NodeLost\"}", 2.0),
        ("extip_failover_seconds_count", 2.0),
        ("extip_peers_alive", 0.0),
    ] {
        eventually_eq(series, Some(value), || second.agent().metric(series));
    }
}

#[scenario]
fn probes_outlast_a_busy_port_a_silent_api_server_and_careless_clients() {
    let lab = Lab::builder(1).without_agents().start();
    let (node, agent) = (lab.node(1), lab.node(1).agent());
    lab.service("web").external_ips([v4(50)]).apply();
    let squatter = node.enter(|| TcpListener::bind(LISTEN)).unwrap();
    agent.spawn();
    node.eventually_holds([v4(50)]);
    agent.eventually_logs(&["WARN", "cannot listen on 127.0.0.1:9477", "--listen"]);
    drop(squatter);
    agent.wait_until_ready();

    let idle: Vec<_> = (0..100).map(|_| connect(node)).collect();
    assert_eq!(status_line(node, "GET /healthz?verbose HTTP/1.0\r\n\r\n"), "HTTP/1.0 200");
    assert_eq!(status_line(node, "GET /other HTTP/1.1\r\n\r\n"), "HTTP/1.1 404");
    assert_eq!(status_line(node, "POST /metrics HTTP/1.1\r\n\r\n"), "HTTP/1.1 405");
    assert_eq!(
        status_line(node, &format!("GET /healthz HTTP/1.1\r\nLong: {}\r\n\r\n", "x".repeat(20_000))),
        "HTTP/1.1 431"
    );
    for mut stream in idle {
        assert_eq!(stream.read(&mut [0]).unwrap(), 0, "an idle connection is closed");
    }

    agent.stop();
    lab.control_plane().freeze();
    agent.spawn();
    eventually("the agent is alive", || agent.http_get("/healthz").is_some_and(|answer| answer.is_success()));
    let readiness = agent.http_get("/readyz").unwrap();
    assert!(readiness.status == 503 && readiness.body.contains("API server"), "{}", readiness.body);
    lab.control_plane().thaw();
    agent.wait_until_ready();

    agent.stop();
    agent.flags(["--listen", "off"]).spawn();
    lab.service("web").external_ips([v4(51)]).apply();
    node.eventually_holds([v4(51)]);
    assert!(agent.http_get("/healthz").is_none());

    agent.stop();
    agent.flags(["cleanup", "--stay", "--listen", "[127.0.0.1]:9477"]).start();
    assert!(node.held().is_empty());
    assert!(agent.http_get("/healthz").unwrap().is_success());
    assert!(agent.stop().success());
}
