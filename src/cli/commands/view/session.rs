//! A command's connection to the cluster, and its one-off reads.

use std::{cell::RefCell, collections::BTreeSet};

use anyhow::Context;
use futures::future::try_join_all;
use k8s_openapi::api::{
    authorization::v1::{
        NonResourceAttributes, ResourceAttributes, SelfSubjectAccessReview, SelfSubjectAccessReviewSpec,
    },
    coordination::v1::Lease,
};
use kube::api::{ListParams, PostParams};

use super::snapshot::ClusterView;
use crate::{
    cli::{
        Cli,
        commands::{
            output::{some_of, tell},
            requests,
        },
    },
    kubernetes::{
        client::{Api, ApiError},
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

    /// Asking first keeps denials out of the audit log, where they would look like an attack.
    pub async fn may(
        &self,
        Permission { verb, group, resource, namespace, name }: Permission<'_>,
    ) -> Result<bool, ApiError> {
        let (resource, subresource) = resource.split_once('/').unwrap_or((resource, ""));
        let attributes = ResourceAttributes {
            verb: Some(verb.into()),
            group: Some(group.into()),
            resource: Some(resource.into()),
            subresource: Some(subresource.into()),
            namespace: Some(namespace.into()),
            name: Some(name.into()),
            ..Default::default()
        };
        self.review(SelfSubjectAccessReviewSpec { resource_attributes: Some(attributes), ..Default::default() }).await
    }

    pub async fn may_get_path(&self, path: &str) -> Result<bool, ApiError> {
        let attributes = NonResourceAttributes { verb: Some("get".into()), path: Some(path.into()) };
        self.review(SelfSubjectAccessReviewSpec { non_resource_attributes: Some(attributes), ..Default::default() })
            .await
    }

    async fn review(&self, spec: SelfSubjectAccessReviewSpec) -> Result<bool, ApiError> {
        let (reviews, review) =
            (kube::Api::all(self.api.client()), SelfSubjectAccessReview { spec, ..Default::default() });
        let reply = requests::write(reviews.create(&PostParams::default(), &review)).await?;
        Ok(reply.status.is_some_and(|status| status.allowed))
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
        let selector = format!("{}={}", leases::ROLE_LABEL, leases::Role::Heartbeat.label());
        let all = requests::dynamic::<Lease>(&self.api, None);
        let heartbeats = requests::list(&all, ListParams::default().labels(&selector)).await.unwrap_or_default();
        let found: BTreeSet<&str> = heartbeats.iter().filter_map(|lease| lease.metadata.namespace.as_deref()).collect();
        Ok(if found.contains(&*self.namespace) { Vec::new() } else { found.into_iter().map(str::to_owned).collect() })
    }
}
