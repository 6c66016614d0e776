//! `extip migrate metallb`: prints the AddressPools that stand for MetalLB's. It changes nothing.

mod input;
mod objects;
mod pins;
mod pools;
#[cfg(test)]
mod tests;

use std::{fmt::Write, path::PathBuf, process::ExitCode};

use serde::Serialize;

use super::output::{print, tell};
use crate::{
    kubernetes::{client::ApiAccess, watch::PoolSpec},
    support::text::printable,
};
use objects::Objects;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Manifest<'a> {
    api_version: &'a str,
    kind: &'a str,
    metadata: ManifestName<'a>,
    spec: &'a PoolSpec,
}

#[derive(Serialize)]
struct ManifestName<'a> {
    name: &'a str,
}

/// Reads `files`, or the cluster if there are none.
pub async fn metallb(files: &[PathBuf], access: &ApiAccess) -> anyhow::Result<ExitCode> {
    let objects = if files.is_empty() { input::from_cluster(access).await? } else { input::from_files(files)? };
    let (yaml, losses) = convert(&objects)?;
    print(&yaml)?;
    for loss in losses {
        tell(&format!("warning: not carried over: {loss}"));
    }
    Ok(ExitCode::SUCCESS)
}

/// YAML for `kubectl apply`, in which all but the pools is a comment, and what could not be carried over.
fn convert(objects: &Objects) -> anyhow::Result<(String, Vec<String>)> {
    let mut losses = objects.unsupported.clone();
    let pools = pools::convert(objects, &mut losses)?;
    let pins = pins::collect(objects, &pools, &mut losses);

    let mut yaml = String::new();
    for (name, spec) in &pools {
        let manifest =
            Manifest { api_version: "extip.io/v1alpha1", kind: "AddressPool", metadata: ManifestName { name }, spec };
        write!(yaml, "---\n{}", serde_saphyr::to_string(&manifest)?)?;
    }
    if !pins.is_empty() {
        yaml += "\n# extip adopts today's addresses as they are. To keep one even if its Service is created anew,\n";
        yaml += "# add its annotation to the Service's manifest:\n";
    }
    for (service, addresses) in pins {
        writeln!(yaml, "#   {}\n#     extip.io/addresses: \"{addresses}\"", printable(&service))?;
    }
    if !losses.is_empty() {
        yaml += "\n# Not carried over:\n";
    }
    for loss in &losses {
        writeln!(yaml, "#   - {}", printable(loss))?;
    }
    Ok((yaml, losses))
}
