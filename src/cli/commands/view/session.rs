//! A command's connection to the cluster, and its one-off reads.

use std::{cell::RefCell, collections::BTreeSet};

use anyhow::Context;
use futures::future::try_join_all;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::snapshot::ClusterView;
use crate::{
    cli::{
        Cli,
        commands::output::{some_of, tell},
    },
    kubernetes::{
        client::{Api, ApiError, escape},
        leases,
        store::{Cluster, Kind, Update},
        watch::{self, Filter, Source},
    },
};

pub struct Session {
    pub api: Api,
    /// Where our Leases are.
    pub namespace: String,
    /// The Service filters: none on a laptop, and the agent's own in an agent's pod.
    filter: Filter,
}

/// One verb on one resource. An empty namespace stands for all, and an empty name for any.
#[derive(Clone, Copy, Debug, Default)]
pub struct Permission<'a> {
    pub verb: &'a str,
    pub group: &'a str,
    /// May end in a subresource, as `services/status` does.
    pub resource: &'a str,
    pub namespace: &'a str,
    pub name: &'a str,
}

impl Session {
    pub async fn open(cli: &Cli) -> anyhow::Result<Session> {
        let api = Api::new(&cli.cluster.access()).await?;
        let filter = Filter { whole_manifests: false, ..cli.agent.filter() };
        let mut session = Session { api, namespace: cli.cluster.namespace(), filter };
        let looked_in = session.namespace.clone();
        match &session.other_namespaces().await?[..] {
            [] => {}
            [only] if !cli.cluster.names_namespace() => session.namespace = only.clone(),
            others => tell(&format!(
                "warning: extip has no Leases in {looked_in}, but has in {}; set --namespace",
                some_of(others)
            )),
        }
        Ok(session)
    }

    pub fn source(&self, kind: Kind) -> Source {
        Source::new(kind, &self.namespace, &self.filter).quiet()
    }

    /// Lists the kinds concurrently. Like an agent, it goes on without a forbidden kind, except Services and Leases.
    pub async fn view(&self, kinds: &[Kind]) -> anyhow::Result<ClusterView> {
        let cluster = RefCell::new(Cluster::default());
        let store = |update| drop(cluster.borrow_mut().apply(update));
        let load = async |kind: Kind| match watch::load(&self.api, self.source(kind), store).await {
            Err(error) if error.is_unavailable() && !matches!(kind, Kind::Services | Kind::Leases) => {
                if error.code() == Some(403) {
                    tell(&format!("warning: going on without {kind}: {error}"));
                }
                store(Update::Unavailable(kind));
                Ok(())
            }
            outcome => outcome.with_context(|| format!("cannot list {kind}")),
        };
        try_join_all(kinds.iter().copied().map(load)).await?;
        Ok(ClusterView::new(cluster.into_inner(), &self.namespace))
    }

    /// Every item of a list. One that does not fit `T` is left out.
    pub async fn list<T: DeserializeOwned>(&self, path: &str) -> Result<Vec<T>, ApiError> {
        let mut items = Vec::new();
        self.api.list(path, |item| items.extend(serde_json::from_str(item.get()).ok())).await?;
        Ok(items)
    }

    /// Asking first keeps denials out of the audit log, where they would look like an attack.
    pub async fn may(
        &self,
        Permission { verb, group, resource, namespace, name }: Permission<'_>,
    ) -> Result<bool, ApiError> {
        let (resource, subresource) = resource.split_once('/').unwrap_or((resource, ""));
        let attributes = json!({
            "verb": verb, "group": group, "resource": resource, "subresource": subresource,
            "namespace": namespace, "name": name,
        });
        self.review(json!({ "resourceAttributes": attributes })).await
    }

    pub async fn may_get_path(&self, path: &str) -> Result<bool, ApiError> {
        self.review(json!({ "nonResourceAttributes": { "verb": "get", "path": path } })).await
    }

    async fn review(&self, spec: Value) -> Result<bool, ApiError> {
        let review =
            json!({ "apiVersion": "authorization.k8s.io/v1", "kind": "SelfSubjectAccessReview", "spec": spec });
        let answer: Value = self.api.create("/apis/authorization.k8s.io/v1/selfsubjectaccessreviews", &review).await?;
        Ok(answer["status"]["allowed"] == true)
    }

    /// The namespaces that have our Leases, if ours has none and we may look.
    async fn other_namespaces(&self) -> anyhow::Result<Vec<String>> {
        let list =
            Permission { verb: "list", group: "coordination.k8s.io", resource: "leases", ..Permission::default() };
        match self.may(list).await {
            Ok(true) => {}
            Err(error) if !error.is_unavailable() => {
                return Err(error).with_context(|| format!("cannot use the cluster at {}", self.api.url()));
            }
            _ => return Ok(Vec::new()),
        }
        let selector = escape(&format!("{}={}", leases::ROLE_LABEL, leases::Role::Heartbeat.label()));
        let heartbeats: Vec<Value> = self
            .list(&format!("/apis/coordination.k8s.io/v1/leases?labelSelector={selector}"))
            .await
            .unwrap_or_default();
        let found: BTreeSet<&str> =
            heartbeats.iter().filter_map(|lease| lease["metadata"]["namespace"].as_str()).collect();
        Ok(if found.contains(&*self.namespace) { Vec::new() } else { found.into_iter().map(str::to_owned).collect() })
    }
}
