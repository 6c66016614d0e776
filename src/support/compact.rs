//! An ordered map that keeps an IPv4 key in four bytes, not seventeen: smaller, and quicker to search.

use std::{
    net::IpAddr,
    ops::Bound::{self, Excluded, Included, Unbounded},
};

use super::dense::DenseMap;

/// A key with a short form for IPv4. Short keys keep their order, and sort before all others.
pub trait Key: Copy + Ord {
    type Short: Copy + Ord;

    fn shorten(self) -> Option<Self::Short>;
    fn lengthen(short: Self::Short) -> Self;
}

pub struct CompactMap<K: Key, V> {
    short: DenseMap<K::Short, V>,
    long: DenseMap<K, V>,
}

impl<K: Key, V> CompactMap<K, V> {
    pub fn get(&self, key: &K) -> Option<&V> {
        key.shorten().map_or_else(|| self.long.get(key), |short| self.short.get(&short))
    }

    pub fn get_mut(&mut self, key: &K) -> Option<&mut V> {
        key.shorten().map_or_else(|| self.long.get_mut(key), |short| self.short.get_mut(&short))
    }

    pub fn contains_key(&self, key: &K) -> bool {
        self.get(key).is_some()
    }

    pub fn insert(&mut self, key: K, value: V) -> Option<V> {
        match key.shorten() {
            Some(short) => self.short.insert(short, value),
            None => self.long.insert(key, value),
        }
    }

    pub fn remove(&mut self, key: &K) -> Option<V> {
        key.shorten().map_or_else(|| self.long.remove(key), |short| self.short.remove(&short))
    }

    pub fn len(&self) -> usize {
        self.short.len() + self.long.len()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn iter(&self) -> impl Iterator<Item = (K, &V)> {
        self.iter_from(Unbounded)
    }

    pub fn keys(&self) -> impl Iterator<Item = K> {
        self.iter().map(|(key, _)| key)
    }

    pub fn iter_from(&self, start: Bound<K>) -> impl Iterator<Item = (K, &V)> {
        let short_start = match start {
            Included(key) => key.shorten().map(Included),
            Excluded(key) => key.shorten().map(Excluded),
            Unbounded => Some(Unbounded),
        };
        let short = short_start.into_iter().flat_map(|start| self.short.iter_from(start.as_ref()));
        let long = self.long.iter_from(start.as_ref()).map(|(key, value)| (*key, value));
        short.map(|(key, value)| (K::lengthen(*key), value)).chain(long)
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = (K, &mut V)> {
        let long = self.long.iter_mut().map(|(key, value)| (*key, value));
        self.short.iter_mut().map(|(key, value)| (K::lengthen(*key), value)).chain(long)
    }
}

impl<K: Key, V> Default for CompactMap<K, V> {
    fn default() -> Self {
        CompactMap { short: DenseMap::default(), long: DenseMap::default() }
    }
}

impl Key for IpAddr {
    type Short = u32;

    fn shorten(self) -> Option<u32> {
        if let IpAddr::V4(v4) = self { Some(v4.to_bits()) } else { None }
    }

    fn lengthen(short: u32) -> IpAddr {
        IpAddr::V4(short.into())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn it_behaves_as_a_plain_ordered_map() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut compact, mut plain) = (CompactMap::default(), BTreeMap::new());
        for step in 0..1_000 {
            let octet = random.u8(..8) * 32;
            let key = if random.bool() { IpAddr::from([octet; 4]) } else { IpAddr::from([octet; 16]) };
            if random.bool() {
                assert_eq!(compact.insert(key, step), plain.insert(key, step));
            } else {
                assert_eq!(compact.remove(&key), plain.remove(&key));
            }
            let start = random.choice([Included(key), Excluded(key), Unbounded]).unwrap();
            assert!(compact.iter_from(start).eq(plain.range((start, Unbounded)).map(|(key, value)| (*key, value))));
            assert_eq!((compact.get(&key), compact.len()), (plain.get(&key), plain.len()));
        }
    }
}
