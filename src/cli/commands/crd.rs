//! `extip crd`: prints the AddressPool CRD.

use std::process::ExitCode;

use super::output::print;

const CRD: &str = include_str!("../../../daemonset/crd.yaml");

pub fn run() -> anyhow::Result<ExitCode> {
    print(CRD).map(|_| ExitCode::SUCCESS)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::{kubernetes::watch::PoolSpec, model::limits::RANGES_PER_POOL};

    #[test]
    fn the_agent_reads_every_field_of_the_schema() {
        let crd: Value = serde_saphyr::from_str(CRD).unwrap();
        let fields = &crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"]["properties"];
        for (name, schema) in fields.as_object().unwrap() {
            let sample = match schema["type"].as_str().unwrap() {
                "array" => json!(["a"]),
                "boolean" => json!(true),
                "integer" => json!(1),
                _ => json!({}),
            };
            let spec: PoolSpec = serde_json::from_value(json!({name: sample})).unwrap();
            assert_ne!(spec, PoolSpec::default(), "{name}");
        }
        assert_eq!(fields["addresses"]["maxItems"], RANGES_PER_POOL);
    }
}
