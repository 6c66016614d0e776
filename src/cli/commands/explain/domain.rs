//! The cluster's DNS domain. No API object states it, so it is read from where it was configured.

use futures::future::join_all;
use k8s_openapi::api::core::v1::ConfigMap;
use serde_json::Value;

use crate::cli::commands::{
    requests,
    view::{Permission, Session},
};

/// ConfigMaps in `kube-system`, the most reliable first. Each comes with the keyword that precedes the domain.
const SETTINGS: [(&str, &str); 4] = [
    ("coredns", "kubernetes"),
    ("rke2-coredns-rke2-coredns", "kubernetes"),
    ("kubelet-config", "clusterDomain:"),
    ("kubeadm-config", "dnsDomain:"),
];
/// kubeadm and k3s build the tokens' issuer from the domain, and any service account may read it.
const ISSUER: &str = "/.well-known/openid-configuration";

pub async fn find(session: &Session) -> Option<String> {
    let configured = join_all(SETTINGS.map(|(name, word)| from_config_map(session, name, word))).await;
    match configured.into_iter().flatten().next() {
        None if session.may_get_path(ISSUER).await == Ok(true) => {
            let discovery: Value = session.api.get(ISSUER).await.ok()?;
            as_domain(discovery["issuer"].as_str()?.strip_prefix("https://kubernetes.default.svc.")?)
        }
        found => found,
    }
}

async fn from_config_map(session: &Session, name: &str, word: &str) -> Option<String> {
    let get = Permission { verb: "get", group: "", resource: "configmaps", namespace: "kube-system", name };
    session.may(get).await.ok().filter(|allowed| *allowed)?;
    let maps = requests::dynamic::<ConfigMap>(&session.api, Some("kube-system"));
    requests::read(maps.get(name)).await.ok()?.data["data"]
        .as_object()?
        .values()
        .find_map(|text| domain_after(word, text.as_str()?))
}

fn domain_after(word: &str, text: &str) -> Option<String> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace().take_while(|word| !word.starts_with('#'));
        words.next().filter(|first| *first == word)?;
        words
            .filter_map(as_domain)
            .find(|zone| zone != "in-addr.arpa" && !zone.ends_with(".in-addr.arpa") && !zone.ends_with("ip6.arpa"))
    })
}

fn as_domain(text: &str) -> Option<String> {
    let domain = text.trim_matches(['"', '\'', '.']);
    let valid = domain.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-.".contains(&byte));
    (valid && !domain.is_empty()).then(|| domain.to_ascii_lowercase())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_domain_is_found_among_other_zones_and_comments() {
        for (word, text, domain) in [
            (
                "kubernetes",
                ".:53 {\n  # kubernetes old.example\n  kubernetes corp.example in-addr.arpa {\n",
                Some("corp.example"),
            ),
            ("kubernetes", "kubernetes 10.in-addr.arpa ip6.arpa 10.0.0.0/8 k8s.home.arpa. {", Some("k8s.home.arpa")),
            ("kubernetes", "kubernetes { # all zones", None),
            ("clusterDomain:", "clusterDNS:\n- 10.96.0.10\nclusterDomain: \"corp.example\"\n", Some("corp.example")),
            ("clusterDomain:", "clusterDomain: \"\"", None),
        ] {
            assert_eq!(domain_after(word, text).as_deref(), domain, "{text}");
        }
    }
}
