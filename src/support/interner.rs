//! Keeps one copy of a value that thousands of addresses have in common.

use std::{collections::BTreeSet, sync::Arc};

#[derive(Debug)]
pub struct Interner<T> {
    values: BTreeSet<Arc<T>>,
    tidy_at: usize,
}

impl<T: Ord> Interner<T> {
    pub fn intern(&mut self, value: T) -> Arc<T> {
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

impl<T> Default for Interner<T> {
    fn default() -> Self {
        Interner { values: BTreeSet::new(), tidy_at: 0 }
    }
}
