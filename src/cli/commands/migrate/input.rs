//! Reads MetalLB's objects from files or from the cluster.

use std::{
    fs,
    io::{self, Read},
    path::{Path, PathBuf},
};

use anyhow::{Context, bail, ensure};
use k8s_openapi::api::core::v1::Service;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, ListParams};
use serde_json::Value;

use super::objects::Objects;
use crate::{
    cli::commands::requests,
    kubernetes::client::{Api, ApiAccess, ApiError},
};

/// More than `kubectl get -o yaml` prints for ten thousand Services.
const MOST_BYTES: u64 = 64 << 20;

pub fn from_files(files: &[PathBuf]) -> anyhow::Result<Objects> {
    let mut objects = Objects::default();
    for file in files {
        let outcome = read(file).and_then(|bytes| add_documents(&mut objects, &bytes));
        outcome.with_context(|| format!("cannot use {}", file.display()))?;
    }
    if objects.pools.is_empty() {
        let hints: String = objects.unsupported.iter().map(|hint| format!(" ({hint})")).collect();
        bail!("found no IPAddressPool in the input{hints}; expected manifests, or the YAML or JSON of kubectl get");
    }
    Ok(objects)
}

pub async fn from_cluster(access: &ApiAccess) -> anyhow::Result<Objects> {
    let api = Api::new(access).await?;
    let mut objects = Objects::default();
    let metallb = |version, kind, plural| {
        ApiResource::from_gvk_with_plural(&GroupVersionKind::gvk("metallb.io", version, kind), plural)
    };
    for resource in [
        metallb("v1beta1", "IPAddressPool", "ipaddresspools"),
        metallb("v1beta1", "L2Advertisement", "l2advertisements"),
        metallb("v1beta1", "BGPAdvertisement", "bgpadvertisements"),
        metallb("v1beta2", "BGPPeer", "bgppeers"),
        ApiResource::erase::<Service>(&()),
    ] {
        let all = kube::Api::<DynamicObject>::all_with(api.client(), &resource);
        let items = match requests::list(&all, ListParams::default()).await {
            Err(ApiError::Refused { code: 404, .. }) => continue,
            listed => listed.with_context(|| format!("cannot list {}s", resource.kind))?,
        };
        for item in items {
            objects.add(serde_json::to_value(item)?, Some(&resource.kind))?;
        }
    }
    ensure!(!objects.pools.is_empty(), "the cluster has no IPAddressPool of MetalLB; to read manifests, use --file");
    Ok(objects)
}

/// Takes YAML or JSON, in UTF-8 or in the UTF-16 that PowerShell's `>` writes.
pub fn add_documents(objects: &mut Objects, bytes: &[u8]) -> anyhow::Result<()> {
    let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&rest.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>())
    };
    let text = match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        // All that matters is ASCII, so a comment in another encoding is harmless.
        _ => String::from_utf8_lossy(bytes).into_owned(),
    };
    let text = text.trim_start_matches('\u{feff}');
    // Several JSON objects may follow one another, which YAML does not allow.
    let documents: Vec<Value> = match serde_json::Deserializer::from_str(text).into_iter().collect() {
        Ok(documents) => documents,
        Err(_) => serde_saphyr::from_multiple_with_options(text, yaml_options())?,
    };
    documents.into_iter().try_for_each(|document| objects.add(document, None))
}

fn yaml_options() -> serde_saphyr::Options {
    // The default budget ends at a few thousand Services; the size limit bounds us instead.
    let budget = serde_saphyr::budget! { max_events: 20_000_000, max_nodes: 10_000_000, max_documents: 100_000 };
    serde_saphyr::options! { budget: budget, with_snippet: false }
}

fn read(file: &Path) -> anyhow::Result<Vec<u8>> {
    let source: Box<dyn Read> = if file == "-" { Box::new(io::stdin()) } else { Box::new(fs::File::open(file)?) };
    let mut bytes = Vec::new();
    source.take(MOST_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MOST_BYTES, "it is larger than {} MiB", MOST_BYTES >> 20);
    Ok(bytes)
}
