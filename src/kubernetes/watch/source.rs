//! The first stage: lists and watches API objects, and turns them into small domain values.

mod audit;
mod balancer;
mod filter;
mod follow;
mod lease;
mod metadata;
mod names;
mod node;
mod pool;
mod service;
mod slice;
#[cfg(test)]
mod tests;

use tokio::{sync::watch, time::Instant};

use crate::kubernetes::{
    client::{Api, ApiError},
    leases,
    store::{Kind, Object, Update},
};
pub use filter::Filter;
pub use follow::follow;
use names::Names;
pub use pool::{POOLS_PATH, PoolSpec, read_selector};

/// Where one kind of object comes from, and how it is read.
pub struct Source {
    kind: Kind,
    path: String,
    filter: Filter,
    names: Names,
    relists: Option<watch::Receiver<u64>>,
    restores: Option<watch::Receiver<Instant>>,
    quiet: bool,
}

impl Source {
    /// `namespace` is where our Leases live.
    pub fn new(kind: Kind, namespace: &str, filter: &Filter) -> Self {
        let path = match kind {
            Kind::Services => "/api/v1/services".to_owned(),
            Kind::Nodes => "/api/v1/nodes".to_owned(),
            Kind::Leases => leases::ours_path(namespace),
            Kind::EndpointSlices => "/apis/discovery.k8s.io/v1/endpointslices".to_owned(),
            Kind::AddressPools => POOLS_PATH.to_owned(),
            Kind::Namespaces => "/api/v1/namespaces".to_owned(),
        };
        Source {
            kind,
            path,
            filter: filter.clone(),
            names: Names::default(),
            relists: None,
            restores: None,
            quiet: false,
        }
    }

    /// For commands, whose users did not ask about a kind that the cluster lacks.
    pub fn quiet(self) -> Self {
        Source { quiet: true, ..self }
    }

    /// Each number sent makes the watch start over with a list; see `Cluster::has_relisted`.
    pub fn with_relists(self, relists: watch::Receiver<u64>) -> Self {
        Source { relists: Some(relists), ..self }
    }

    /// Each moment sent says that etcd may have been restored since then.
    pub fn with_restores(self, restores: watch::Receiver<Instant>) -> Self {
        Source { restores: Some(restores), ..self }
    }

    /// `None` is an object of no interest.
    pub fn decode(&mut self, json: &str) -> Result<Option<Object>, String> {
        match self.kind {
            Kind::Services => service::decode(json, &self.filter, &mut self.names).map(Some),
            Kind::Nodes => node::decode(json, &mut self.names).map(Some),
            Kind::Leases => lease::decode(json),
            Kind::EndpointSlices => slice::decode(json, &mut self.names).map(Some),
            Kind::AddressPools => pool::decode(json).map(Some),
            Kind::Namespaces => pool::decode_namespace(json, &mut self.names).map(Some),
        }
    }

    /// What going without this kind means for the user.
    fn consequence(&self) -> &'static str {
        match self.kind {
            Kind::Services => "addresses stay as they are",
            Kind::Nodes => "going on without Nodes' addresses, labels and conditions",
            Kind::Leases => "going on without peers; grant it as daemonset/extip.yaml does, or set --namespace",
            Kind::EndpointSlices => "treating the traffic policy Local as Cluster",
            Kind::AddressPools => "going on without pools",
            Kind::Namespaces => "Services that depend on a pool's namespaceSelector will wait",
        }
    }
}

/// Lists one kind once, for commands that do not keep watching.
pub async fn load(api: &Api, mut source: Source, mut store: impl FnMut(Update)) -> Result<(), ApiError> {
    let store = |update| {
        store(update);
        std::future::ready(())
    };
    follow::list(api, &mut source, &mut follow::Skipped::default(), store).await.map(drop)
}
