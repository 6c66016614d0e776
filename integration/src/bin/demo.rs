//! A tour: three nodes, a Service, a client's live traffic, and a holder cut off.

use std::net::IpAddr;
use std::process::{Command, exit};

use extip_lab::{Endpoint, Lab, ProxyMode, eventually_some, extip_binary, isolate, pause, v4, v6};

const ADDRESSES: [IpAddr; 2] = [v4(50), v6(0x50)];

fn main() {
    let keep = match std::env::args().skip(1).collect::<Vec<_>>().as_slice() {
        [] => false,
        [flag] if flag == "--keep" => true,
        _ => {
            eprintln!("usage: scripts/demo [--keep]\n  --keep  end in a shell inside the lab, with kubectl");
            exit(2);
        }
    };
    isolate();

    step("Starting an API server, a client, and three nodes with kube-proxy and extip, in network namespaces");
    let lab = Lab::builder(3).without_agents().start();
    let _backends: Vec<_> = lab.nodes().iter().map(|node| node.serve_http(8080)).collect();
    lab.nodes().iter().for_each(|node| node.start_kube_proxy(ProxyMode::Newest));
    lab.start_agents();

    create_a_service(&lab);
    cut_off_the_holder(&lab);
    if keep {
        open_a_shell(&lab);
    }
    step("Done. The lab ends with this program; the host's network was never touched");
}

fn create_a_service(lab: &Lab) {
    step(&format!("Creating the Service \"web\" with the external IPs {} and {}", ADDRESSES[0], ADDRESSES[1]));
    let web = lab.service("web").dual_stack().external_ips(ADDRESSES);
    web.apply().endpoints(lab.nodes().iter().map(Endpoint::ready));
    for address in ADDRESSES {
        let holder = lab.holder(address);
        let line = holder.sh(&format!("ip -brief address show to {address}"));
        println!("    on {}: {}", holder.name(), line.split_whitespace().collect::<Vec<_>>().join(" "));
        fetch_a_page(lab, address);
    }
    lab.settle();
}

fn cut_off_the_holder(lab: &Lab) {
    let address = ADDRESSES[0];
    let holder = lab.holder(address);
    step(&format!("The client pings {address} every 5 ms, and {} is cut off without warning", holder.name()));
    let traffic = lab.client().traffic(address);
    pause(1.0);
    holder.vanish();
    let successor = lab.holder_among(lab.nodes_except(holder), address);
    traffic.eventually_flows();
    pause(1.0);
    let report = traffic.stop();
    println!("    {} took over", successor.name());
    println!("    gap: {} ms ({} of {} packets lost)", report.longest_gap.as_millis(), report.lost, report.sent);

    step(&format!("{} comes back", holder.name()));
    holder.reappear();
    println!("    {address} has one holder: {}", lab.holder(address).name());
    fetch_a_page(lab, address);
}

fn fetch_a_page(lab: &Lab, address: IpAddr) {
    let page = eventually_some("a page", || lab.client().fetch(address, 80));
    let backend = page.split(' ').next().unwrap_or_default();
    println!("    the client fetched a page from {address}, served by the backend on {backend}");
}

fn open_a_shell(lab: &Lab) {
    step("This shell is inside the lab; leaving it ends the lab. Try:");
    println!("    kubectl get services");
    println!("    extip status");
    println!("    ip -n n1 address show eth0");
    println!("    ip netns exec client ping {}", ADDRESSES[0]);
    println!("    ip link set n1-eth0 down      # pulls n1's cable");
    println!("    tail -f /run/lab/logs/extip-*");
    let binaries = extip_binary().parent().expect("a directory").display();
    Command::new("bash")
        .arg("--norc")
        .env("PS1", "lab$ ")
        .env("PATH", format!("{binaries}:{}", std::env::var("PATH").unwrap_or_default()))
        .env("KUBECONFIG", lab.api().admin_kubeconfig())
        .env("KUBECACHEDIR", lab.path("kubectl"))
        .status()
        .expect("bash");
}

fn step(text: &str) {
    println!("\n==> {text}");
}
