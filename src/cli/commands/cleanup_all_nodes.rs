//! `extip cleanup --all-nodes`: has the agents' DaemonSet run `extip cleanup`, waits for it, and deletes it.

use std::{process::ExitCode, time::Duration};

use anyhow::{Context, bail};
use http::{Request, header::CONTENT_TYPE};
use serde_json::Value;
use tokio::time::{Instant, sleep, timeout};

use super::output::{print, some_of, tell};
use crate::{
    cli::{CleanupFlags, Cli},
    kubernetes::client::{Api, ApiError, WRITE_DEADLINE},
};

const POLL: Duration = Duration::from_millis(500);
/// All pods are replaced at once, or the remaining agents would pass the addresses along. The volumes go because a
/// Secret that is already deleted would keep a pod from starting.
const CLEANUP_MODE: &str = r#"{"spec": {
    "updateStrategy": {"type": "RollingUpdate", "rollingUpdate": {"maxUnavailable": "100%", "maxSurge": 0}},
    "template": {"spec": {
        "containers": [{"name": "extip", "args": ["cleanup", "--stay"], "volumeMounts": null}], "volumes": null}}}}"#;

/// How far the DaemonSet has got.
struct Rollout {
    desired: u64,
    clean: u64,
    /// The nodes whose pods have not finished.
    waiting: Vec<String>,
    /// The DaemonSet's controller has seen its latest spec.
    observed: bool,
}

/// Succeeds even if some nodes never answer, so that a node that is down does not block an uninstall.
pub async fn run(cli: &Cli, flags: &CleanupFlags) -> anyhow::Result<ExitCode> {
    let (limit, dry_run) = (flags.timeout, flags.dry_run || cli.agent.dry_run);
    let (api, namespace) = (Api::new(&cli.cluster.access()).await?, cli.cluster.namespace());
    if let Some(job) = &flags.hook_job
        && was_applied_by_kubectl(&api, &namespace, job, Instant::now() + limit).await?
    {
        tell("warning: kubectl applied the uninstall hook, so no node was cleaned; give helm template --no-hooks");
        return Ok(ExitCode::SUCCESS);
    }
    let (mut last, mut fault) = (None, None);
    let attempts = async {
        // Errors are retried: a hook's Role may take effect a moment after its pod starts.
        loop {
            match advance(&api, &namespace, dry_run).await {
                Ok(Some(rollout)) if !dry_run && !rollout.is_done() => last = Some(rollout),
                Ok(outcome) => return outcome,
                Err(error) => fault = Some(error),
            }
            sleep(POLL).await;
        }
    };
    let rollout = match (timeout(limit, attempts).await, last) {
        (Ok(Some(rollout)), _) | (Err(_), Some(rollout)) => rollout,
        (Ok(None), _) => {
            tell(&format!("warning: {namespace} has no DaemonSet extip, so no node was cleaned"));
            return Ok(ExitCode::SUCCESS);
        }
        (Err(_), None) => {
            let fault = fault.unwrap_or_else(|| ApiError::Silent.into());
            bail!("cannot clean the nodes through the DaemonSet {namespace}/extip: {fault:#}");
        }
    };
    if dry_run {
        print(&format!("would clean every node ({} in all), and delete the DaemonSet\n", rollout.desired))?;
        return Ok(ExitCode::SUCCESS);
    }
    print(&format!("cleaned {} of {} nodes\n", rollout.clean, rollout.desired))?;
    if !rollout.is_done() {
        let nodes = if rollout.waiting.is_empty() { "the others".to_owned() } else { some_of(&rollout.waiting) };
        tell(&format!("warning: gave up waiting for {nodes}; reboot each, or run extip cleanup on it"));
    }
    delete(&api, &set_path(&namespace)).await?;
    if !rollout.is_done() {
        delete_unfinished_pods(&api, &namespace).await?;
    }
    Ok(ExitCode::SUCCESS)
}

/// kubectl knows nothing of hooks, and starts the Job when the chart is installed or upgraded.
async fn was_applied_by_kubectl(api: &Api, namespace: &str, job: &str, deadline: Instant) -> anyhow::Result<bool> {
    let job: Value = loop {
        match api.get(&format!("/apis/batch/v1/namespaces/{namespace}/jobs/{job}")).await {
            // A hook's Role may take effect a moment after its pod starts.
            Err(_) if Instant::now() < deadline => sleep(POLL).await,
            answer => break answer.with_context(|| format!("cannot read the Job {namespace}/{job}"))?,
        }
    };
    let mut managers = job["metadata"]["managedFields"].as_array().into_iter().flatten();
    Ok(managers.any(|entry| entry["manager"].as_str().is_some_and(|name| name.starts_with("kubectl"))))
}

/// Puts the DaemonSet in cleanup mode unless it already is. Unset if there is no DaemonSet.
async fn advance(api: &Api, namespace: &str, dry_run: bool) -> anyhow::Result<Option<Rollout>> {
    let set: Value = match api.get(&set_path(namespace)).await {
        Err(error) if error.code() == Some(404) => return Ok(None),
        answer => answer?,
    };
    // Read first, so that no agent is stopped by someone who could not then see the outcome.
    let pods = pods(api, namespace).await?;
    let switched = runs_cleanup(&set["spec"]["template"]);
    if !switched && !dry_run {
        let patch = Request::patch(set_path(namespace)).header(CONTENT_TYPE, "application/strategic-merge-patch+json");
        write(api, patch.body(CLEANUP_MODE.into())?).await?;
    }
    let (clean, waiting): (Vec<_>, Vec<_>) = pods.iter().partition(|pod| has_finished(pod));
    Ok(Some(Rollout {
        desired: set["status"]["desiredNumberScheduled"].as_u64().unwrap_or_default(),
        clean: clean.len() as u64,
        waiting: waiting.iter().filter_map(|pod| pod["spec"]["nodeName"].as_str()).map(str::to_owned).collect(),
        observed: switched && set["status"]["observedGeneration"] == set["metadata"]["generation"],
    }))
}

/// A pod on a node that is down would terminate for ever, and keep its namespace from being deleted.
async fn delete_unfinished_pods(api: &Api, namespace: &str) -> anyhow::Result<()> {
    // Lets the DaemonSet's controller learn of the deletion, or it would replace the pods.
    sleep(4 * POLL).await;
    let pods = pods(api, namespace).await?;
    let unfinished = pods.iter().filter(|pod| !has_finished(pod));
    for name in unfinished.filter_map(|pod| pod["metadata"]["name"].as_str()) {
        delete(api, &format!("/api/v1/namespaces/{namespace}/pods/{name}?gracePeriodSeconds=0")).await?;
    }
    Ok(())
}

impl Rollout {
    fn is_done(&self) -> bool {
        self.observed && self.clean >= self.desired
    }
}

fn set_path(namespace: &str) -> String {
    format!("/apis/apps/v1/namespaces/{namespace}/daemonsets/extip")
}

/// The DaemonSet's own, and no other pod that happens to have its label.
async fn pods(api: &Api, namespace: &str) -> Result<Vec<Value>, ApiError> {
    let path = format!("/api/v1/namespaces/{namespace}/pods?labelSelector=app.kubernetes.io/name%3Dextip");
    let is_owner = |owner: &Value| owner["kind"] == "DaemonSet" && owner["name"] == "extip";
    let list: Value = api.get(&path).await?;
    Ok(items(&list["items"]).filter(|pod| items(&pod["metadata"]["ownerReferences"]).any(is_owner)).cloned().collect())
}

async fn delete(api: &Api, path: &str) -> anyhow::Result<()> {
    write(api, Request::delete(path).body(Vec::new())?).await
}

/// An object that is already gone is no error.
async fn write(api: &Api, request: Request<Vec<u8>>) -> anyhow::Result<()> {
    let what = format!("{} {} failed", request.method(), request.uri().path());
    match timeout(WRITE_DEADLINE, api.client().request_text(request)).await {
        Ok(Err(kube::Error::Api(status))) if status.code == 404 => Ok(()),
        Ok(answer) => answer.map(drop).context(what),
        Err(_) => Err(ApiError::Silent).context(what),
    }
}

fn runs_cleanup(pod: &Value) -> bool {
    items(&pod["spec"]["containers"]).any(|container| container["name"] == "extip" && container["args"][0] == "cleanup")
}

/// A cleanup's pod becomes ready once its node is clean.
fn has_finished(pod: &Value) -> bool {
    let is_ready = |condition: &Value| condition["type"] == "Ready" && condition["status"] == "True";
    runs_cleanup(pod) && items(&pod["status"]["conditions"]).any(is_ready)
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}
