//! Work that is due at some time, at most once for each key.

use crate::support::dense::{DenseMap, DenseSet};

/// Milliseconds since the observer started: half the size of an `Instant`, and thousands are kept.
pub type Tick = u64;

pub struct Schedule<K, V> {
    items: DenseMap<K, (Tick, V)>,
    order: DenseSet<(Tick, K)>,
}

impl<K: Ord + Clone, V> Schedule<K, V> {
    /// Replaces what the key had.
    pub fn set(&mut self, key: K, due: Tick, value: V) {
        self.remove(&key);
        self.order.insert((due, key.clone()), ());
        self.items.insert(key, (due, value));
    }

    /// Makes the key due no later than `due`, and keeps its value if it has one.
    pub fn hasten(&mut self, key: K, due: Tick, value: V) {
        match self.items.get(&key) {
            Some((sooner, _)) if *sooner <= due => {}
            _ => {
                let value = self.remove(&key).map_or(value, |(_, kept)| kept);
                self.set(key, due, value);
            }
        }
    }

    pub fn remove(&mut self, key: &K) -> Option<(Tick, V)> {
        let (due, value) = self.items.remove(key)?;
        self.order.remove(&(due, key.clone()));
        Some((due, value))
    }

    /// The earliest item, if it is due by `now`.
    pub fn pop(&mut self, now: Tick) -> Option<(K, Tick, V)> {
        let (_, key) = self.order.keys().next().filter(|(due, _)| *due <= now)?.clone();
        self.remove(&key).map(|(due, value)| (key, due, value))
    }

    pub fn retain(&mut self, keep: impl Fn(&V) -> bool) {
        self.items.retain(|key, (due, value)| keep(value) || self.order.remove(&(*due, key.clone())).is_none());
    }

    pub fn contains(&self, key: &K) -> bool {
        self.items.contains_key(key)
    }

    pub fn due(&self) -> Option<Tick> {
        self.order.keys().next().map(|(due, _)| *due)
    }

    pub fn len(&self) -> usize {
        self.items.len()
    }
}

impl<K, V> Default for Schedule<K, V> {
    fn default() -> Self {
        Schedule { items: DenseMap::default(), order: DenseSet::default() }
    }
}

pub fn earliest(times: impl IntoIterator<Item = Option<Tick>>) -> Option<Tick> {
    times.into_iter().flatten().min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hastening_keeps_the_value_and_never_delays() {
        let mut schedule = Schedule::default();
        schedule.set("a", 30, "first");
        schedule.set("b", 20, "other");
        schedule.hasten("a", 10, "second");
        schedule.hasten("b", 40, "third");
        assert_eq!(schedule.pop(9), None);
        assert_eq!([schedule.pop(20), schedule.pop(20)], [Some(("a", 10, "first")), Some(("b", 20, "other"))]);
        assert_eq!(schedule.due(), None);
    }
}
