//! An ordered map for the large tables. A `BTreeMap` that is filled in order, as by a list, stays half empty.

use std::{
    borrow::Borrow,
    ops::Bound::{self, Excluded, Included, Unbounded},
};

/// A run is split at this length, which bounds what a change has to move.
const LONGEST_RUN: usize = 128;
const SPARE_ROOM: usize = 8;

#[derive(Debug)]
pub struct DenseMap<K, V> {
    /// In order, and none is empty.
    runs: Vec<Vec<(K, V)>>,
    len: usize,
}

pub type DenseSet<K> = DenseMap<K, ()>;

impl<K: Ord, V> DenseMap<K, V> {
    pub fn get<Q: Ord + ?Sized>(&self, key: &Q) -> Option<&V>
    where
        K: Borrow<Q>,
    {
        let (run, place) = self.find(key);
        Some(&self.runs.get(run)?[place.ok()?].1)
    }

    pub fn get_mut(&mut self, key: &K) -> Option<&mut V> {
        let (run, place) = self.find(key);
        Some(&mut self.runs.get_mut(run)?[place.ok()?].1)
    }

    pub fn contains_key(&self, key: &K) -> bool {
        self.get(key).is_some()
    }

    pub fn insert(&mut self, key: K, value: V) -> Option<V> {
        match self.find(&key) {
            (run, Ok(place)) => return Some(std::mem::replace(&mut self.runs[run][place].1, value)),
            (run, Err(place)) if self.runs.is_empty() || (run + 1, place) == (self.runs.len(), LONGEST_RUN) => {
                self.runs.push(vec![(key, value)]);
            }
            (run, Err(place)) => self.insert_at(run, place, (key, value)),
        }
        self.len += 1;
        None
    }

    pub fn remove(&mut self, key: &K) -> Option<V> {
        let (run, place) = self.find(key);
        Some(self.remove_at(run, place.ok()?).1)
    }

    pub fn pop_first(&mut self) -> Option<(K, V)> {
        (!self.is_empty()).then(|| self.remove_at(0, 0))
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn iter(&self) -> impl Iterator<Item = (&K, &V)> + Clone {
        self.iter_from(Unbounded)
    }

    pub fn keys(&self) -> impl Iterator<Item = &K> + Clone {
        self.iter().map(|(key, _)| key)
    }

    pub fn iter_from<'a>(&'a self, start: Bound<&K>) -> impl Iterator<Item = (&'a K, &'a V)> + Clone + use<'a, K, V> {
        let (run, skipped) = match start.map(|key| self.find(key)) {
            Unbounded => (0, 0),
            Excluded((run, Ok(place))) => (run, place + 1),
            Included((run, Ok(place) | Err(place))) | Excluded((run, Err(place))) => (run, place),
        };
        self.runs[run..].iter().flatten().skip(skipped).map(|(key, value)| (key, value))
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = (&K, &mut V)> {
        self.runs.iter_mut().flatten().map(|(key, value)| (&*key, value))
    }

    pub fn retain(&mut self, mut keep: impl FnMut(&K, &V) -> bool) {
        self.runs.iter_mut().for_each(|run| run.retain(|(key, value)| keep(key, value)));
        self.runs.retain(|run| !run.is_empty());
        self.len = self.runs.iter().map(Vec::len).sum();
    }

    /// The run that has the key or should get it, and its place there.
    fn find<Q: Ord + ?Sized>(&self, key: &Q) -> (usize, Result<usize, usize>)
    where
        K: Borrow<Q>,
    {
        let run = self.runs.partition_point(|run| run[0].0.borrow() <= key).saturating_sub(1);
        (run, self.runs.get(run).map_or(Err(0), |run| run.binary_search_by(|(other, _)| other.borrow().cmp(key))))
    }

    fn insert_at(&mut self, run: usize, place: usize, item: (K, V)) {
        let items = &mut self.runs[run];
        if items.len() == items.capacity() {
            items.reserve_exact(SPARE_ROOM);
        }
        items.insert(place, item);
        if items.len() > LONGEST_RUN {
            let upper = items.split_off(LONGEST_RUN / 2);
            items.shrink_to_fit();
            self.runs.insert(run + 1, upper);
        }
    }

    fn remove_at(&mut self, run: usize, place: usize) -> (K, V) {
        let items = &mut self.runs[run];
        let item = items.remove(place);
        if items.is_empty() {
            self.runs.remove(run);
        } else if items.capacity() > 2 * items.len() + SPARE_ROOM {
            items.shrink_to_fit();
        }
        self.len -= 1;
        item
    }
}

impl<K, V> Default for DenseMap<K, V> {
    fn default() -> Self {
        DenseMap { runs: Vec::new(), len: 0 }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn it_behaves_as_a_plain_ordered_map() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut dense, mut plain) = (DenseMap::default(), BTreeMap::new());
        for step in 0..30_000_u32 {
            let (phase, any) = (step / 2_000 % 3, random.u32(..3_000));
            let key = if phase == 0 { step % 2_000 } else { any };
            match random.u8(..10) {
                roll if phase == 0 || (roll < 7) == (phase == 1) => {
                    assert_eq!(dense.insert(key, step), plain.insert(key, step))
                }
                0..4 => assert_eq!(dense.pop_first(), plain.pop_first()),
                _ => assert_eq!(dense.remove(&key), plain.remove(&key)),
            }
            let start = random.choice([Included(&any), Excluded(&any), Unbounded]).unwrap();
            assert!(dense.iter_from(start).take(3).eq(plain.range((start, Unbounded)).take(3)));
            assert_eq!((dense.get(&any), dense.len()), (plain.get(&any), plain.len()));
            if step % 6_000 == 5_999 {
                assert!(dense.iter().eq(&plain));
                dense.retain(|key, _| key % 500 < 9);
                plain.retain(|key, _| key % 500 < 9);
            }
        }
    }

    #[test]
    fn little_room_is_left_over_in_any_order_of_filling() {
        let down = |number| 20_000 - number;
        let up_then_down = |number| if number < LONGEST_RUN as u64 { number } else { 20_000 - number };
        for order in [|number| number, down, up_then_down, crate::support::hash::mix] {
            let mut map = DenseMap::default();
            (0..10_000).for_each(|number| _ = map.insert(order(number), ()));
            assert!(map.runs.iter().map(Vec::capacity).sum::<usize>() < 11_000);
            assert!(map.runs.len() <= 2 * 10_000 / LONGEST_RUN + 1);
        }
    }
}
