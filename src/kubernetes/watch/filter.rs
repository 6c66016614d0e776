//! Which Services the flags tell us to serve.

use regex_lite::Regex;

use crate::model::{
    selector::{Labels, Selector},
    service::{ServiceKey, Skip},
};

/// Applied here rather than by the server, because the allocator must see every Service's addresses.
#[derive(Clone, Debug, Default)]
pub struct Filter {
    pub namespaces: Vec<String>,
    pub selector: Option<Selector>,
    pub skip_names: Option<Regex>,
    /// Any change to a Service matters, not only one to the fields that we keep.
    pub whole_manifests: bool,
    /// A LoadBalancer Service without a class is another controller's.
    pub require_class: bool,
}

impl Filter {
    pub(super) fn skips(&self, key: &ServiceKey, labels: impl FnOnce() -> Labels) -> Option<Skip> {
        if !self.namespaces.is_empty() && !self.namespaces.iter().any(|namespace| namespace == key.namespace()) {
            Some(Skip::Namespace)
        } else if self.selector.as_ref().is_some_and(|selector| !selector.matches(&labels())) {
            Some(Skip::Selector)
        } else if self.skip_names.as_ref().is_some_and(|pattern| pattern.is_match(key.name())) {
            Some(Skip::Name)
        } else {
            None
        }
    }
}
