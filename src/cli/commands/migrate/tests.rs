use serde_json::{Value, json};

use super::*;
use crate::fuzz;

const SAMPLE: &str = include_str!("sample.yaml");
const POOL: &str = "kind: IPAddressPool\nmetadata: {name: lan}\nspec: {addresses: [10.0.0.0/24]}\n";

fn migrate(input: impl AsRef<[u8]>) -> Result<(String, Vec<String>), String> {
    let mut objects = Objects::default();
    input::add_documents(&mut objects, input.as_ref())
        .and_then(|()| convert(&objects))
        .map_err(|error| format!("{error:#}"))
}

#[test]
fn pools_are_converted_addresses_pinned_and_the_rest_named() {
    let (yaml, losses) = migrate(SAMPLE).unwrap();
    let spec = json!({
        "addresses": ["198.51.100.200 - 198.51.100.250", "2001:db8::100/120"],
        "autoAssign": false,
        "avoidBuggyIPs": true,
        "priority": 10,
        "namespaces": ["shop"],
        "serviceSelector": {"matchLabels": {"tier": "edge"}},
        "nodeSelector": {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": ["n1", "n2"]}]},
        "interfaces": ["eth0"],
    });
    let pool =
        json!({"apiVersion": "extip.io/v1alpha1", "kind": "AddressPool", "metadata": {"name": "lan"}, "spec": spec});
    assert_eq!(serde_saphyr::from_multiple::<Value>(&yaml).unwrap(), [pool]);
    assert!(yaml.contains("shop/web\n#     extip.io/addresses: \"198.51.100.207,2001:db8::107\""), "{yaml}");
    assert_eq!(losses.len(), 3, "{losses:#?}");
    for (loss, named) in losses.iter().zip(["team in (web)", "routed: it is advertised only over BGP", "shop/api"]) {
        assert!(loss.contains(named) && yaml.contains(loss), "{loss}");
    }
}

#[test]
fn the_way_a_file_was_saved_makes_no_difference() {
    let documents: Vec<Value> = serde_saphyr::from_multiple(SAMPLE).unwrap();
    let windows = format!("\u{feff}{}", SAMPLE.replace('\n', "\r\n"));
    for variant in [
        windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        windows.into_bytes(),
        [b"# caf\xe9\n---\n", SAMPLE.as_bytes(), b"---\n---\nkind: Namespace\n"].concat(),
        documents.iter().map(Value::to_string).collect::<String>().into_bytes(),
        json!({"kind": "List", "items": documents}).to_string().into_bytes(),
    ] {
        assert_eq!(migrate(variant), migrate(SAMPLE));
    }
}

#[test]
fn an_advertisement_without_limits_lifts_the_others() {
    let limited = "kind: L2Advertisement\nspec: {interfaces: [eth1]}\n";
    let (yaml, losses) = migrate(format!("{POOL}---\n{limited}---\nkind: L2Advertisement\nspec:\n")).unwrap();
    assert!(!yaml.contains("eth1") && losses.is_empty(), "{yaml}");
}

#[test]
fn bad_input_is_named() {
    for (input, named) in [
        (POOL.replace("10.0.0.0/24", "10.0.0.9-10.0.0.1"), "lan: addresses: range \"10.0.0.9-10.0.0.1\" is reversed"),
        (POOL.replace("[10.0.0.0/24]", "7"), "cannot read IPAddressPool lan"),
        (POOL.replace("IPAddressPool", "IpAddressPool\napiVersion: metallb.io/v1beta1"), "kind \"IpAddressPool\""),
        (POOL.replace("]}", "}"), "line 3"),
        (format!("{POOL}---\n{}", POOL.replace("10.0", "10.1")), "two different IPAddressPools are named lan"),
    ] {
        let error = migrate(input).unwrap_err();
        assert!(error.contains(named), "{error}");
    }
}

#[test]
fn fuzzed_input_is_refused_or_becomes_nothing_but_pools() {
    let list = json!({"kind": "List", "items": serde_saphyr::from_multiple::<Value>(SAMPLE).unwrap()});
    fuzz::run_slow(10, &[SAMPLE.to_owned(), list.to_string()], |input| {
        let outcome = migrate(input);
        fuzz::assert_in_proportion(input, &outcome);
        let Ok((yaml, _)) = outcome else { return false };
        let documents: Vec<Value> = serde_saphyr::from_multiple(&yaml).expect(&yaml);
        assert!(documents.iter().all(|document| document["kind"] == "AddressPool"), "{yaml}");
        true
    });
}
