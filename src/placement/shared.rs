//! Keeps one copy of a value that thousands of addresses have in common.

use std::{collections::BTreeSet, sync::Arc};

#[derive(Debug)]
pub struct Shared<T> {
    values: BTreeSet<Arc<T>>,
    tidy_at: usize,
}

impl<T: Ord> Shared<T> {
    pub fn share(&mut self, value: T) -> Arc<T> {
        if let Some(known) = self.values.get(&value) {
            return known.clone();
        }
        if self.values.len() >= self.tidy_at {
            self.values.retain(|value| Arc::strong_count(value) > 1);
            self.tidy_at = self.values.len() * 2 + 16;
        }
        let value = Arc::new(value);
        self.values.insert(value.clone());
        value
    }
}

impl<T> Default for Shared<T> {
    fn default() -> Self {
        Shared { values: BTreeSet::new(), tidy_at: 0 }
    }
}
