//! What the API server's audit log says of the shipped service account.

use std::collections::BTreeSet;
use std::fs;

use extip_lab::*;

use crate::cluster::Cluster;

pub const POLICY: &str = "
apiVersion: audit.k8s.io/v1
kind: Policy
omitStages: [RequestReceived]
rules:
  - level: Metadata
    users: ['system:serviceaccount:extip-system:extip']
";

impl Cluster<'_> {
    #[track_caller]
    pub fn assert_nothing_denied(&self) {
        let requests = self.audited_requests();
        assert!(!requests.is_empty(), "the audit log has no request from an agent");
        let denied = requests.iter().filter(|request| request["responseStatus"]["code"] == 403);
        assert_eq!(denied.map(permission_for).collect::<BTreeSet<_>>(), BTreeSet::new(), "these were denied");
    }

    /// What the installed roles grant and no agent has asked for.
    pub fn unused_permissions(&self) -> BTreeSet<String> {
        let mut granted = BTreeSet::new();
        for role in ["clusterroles/extip", "namespaces/extip-system/roles/extip"] {
            let role = self.lab.api().get(&format!("/apis/rbac.authorization.k8s.io/v1/{role}"));
            for rule in role["rules"].as_array().expect("rules") {
                for resource in strings(&rule["resources"]) {
                    granted.extend(strings(&rule["verbs"]).map(|verb| format!("{verb} {resource}")));
                }
            }
        }
        &granted - &self.audited_requests().iter().map(permission_for).collect()
    }

    fn audited_requests(&self) -> Vec<Value> {
        let log = fs::read_to_string(self.lab.path("audit.log")).expect("the audit log");
        // The last line may be half written.
        let whole = log.split_inclusive('\n').filter(|line| line.ends_with('\n'));
        whole.map(|line| serde_json::from_str(line).expect("an audit event")).collect()
    }
}

/// As in `patch services/status`.
fn permission_for(request: &Value) -> String {
    let object = &request["objectRef"];
    let resource = object["resource"].as_str().or(request["requestURI"].as_str());
    let path: Vec<_> = resource.into_iter().chain(object["subresource"].as_str()).collect();
    format!("{} {}", request["verb"].as_str().expect("a verb"), path.join("/"))
}

fn strings(list: &Value) -> impl Iterator<Item = &str> {
    list.as_array().into_iter().flatten().filter_map(Value::as_str)
}
