//! Finds the API server and our credentials.

use std::{env, path::PathBuf};

use anyhow::Context;
use kube::config::{Config, KubeConfigOptions, Kubeconfig};

#[derive(Clone, Debug, Default)]
pub struct ApiAccess {
    pub kubeconfig: Option<PathBuf>,
    /// Replaces the address that the credentials came with.
    pub server: Option<http::Uri>,
}

impl ApiAccess {
    pub(super) async fn load(&self) -> anyhow::Result<Config> {
        let mut config = self.credentials().await?;
        if let Some(server) = &self.server {
            config.cluster_url = server.clone();
        }
        Ok(config)
    }

    async fn credentials(&self) -> anyhow::Result<Config> {
        let is_set = |variable| env::var_os(variable).is_some_and(|value| !value.is_empty());
        let mut file = if let Some(path) = &self.kubeconfig {
            Kubeconfig::read_from(path).with_context(|| format!("cannot use --kubeconfig {}", path.display()))?
        } else if is_set("KUBECONFIG") {
            Kubeconfig::read().context("cannot use the files that KUBECONFIG names")?
        } else if is_set("KUBERNETES_SERVICE_HOST") {
            return Config::incluster()
                .context("cannot use this pod's service account; mount its token, or set --kubeconfig");
        } else {
            Kubeconfig::read().context("found no cluster to talk to; set --kubeconfig or KUBECONFIG")?
        };
        // Here too, so that NO_PROXY is matched against the server that we will really talk to.
        if let Some(server) = &self.server {
            let clusters = file.clusters.iter_mut().filter_map(|named| named.cluster.as_mut());
            clusters.for_each(|cluster| cluster.server = Some(server.to_string()));
        }
        Config::from_custom_kubeconfig(file, &KubeConfigOptions::default())
            .await
            .context("cannot use the kubeconfig's current context")
    }
}
