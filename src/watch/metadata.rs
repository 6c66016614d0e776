//! The metadata that every decoder reads.

use std::collections::{BTreeMap, HashSet};

use serde::Deserialize;

use crate::model::{Name, selector::Labels};

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Metadata {
    pub name: String,
    pub namespace: String,
    pub uid: String,
    pub resource_version: String,
    pub labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
}

/// Shares the strings that repeat from object to object, such as node and port names.
#[derive(Default)]
pub struct Names(HashSet<Name>);

impl Metadata {
    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.annotations.get(key).map(|value| value.trim())
    }

    pub fn version(&self) -> Result<u64, String> {
        self.resource_version
            .parse()
            .map_err(|_| format!("its resourceVersion {:?} is no number", self.resource_version))
    }

    pub fn labels(&self, names: &mut Names) -> Labels {
        self.labels.iter().map(|(key, value)| (names.share(key), names.share(value))).collect()
    }
}

impl Names {
    /// Starting over at this size bounds the memory, and only costs a second copy of a name.
    const MOST: usize = 2_048;

    pub fn share(&mut self, text: &str) -> Name {
        if let Some(known) = self.0.get(text) {
            return known.clone();
        }
        if self.0.len() >= Self::MOST {
            self.0.clear();
        }
        let name = Name::from(text);
        self.0.insert(name.clone());
        name
    }
}

pub fn parse<'a, T: Deserialize<'a>>(json: &'a str) -> Result<T, String> {
    serde_json::from_str(json).map_err(|error| error.to_string())
}
