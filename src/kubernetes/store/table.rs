//! A map that finds, at the end of a list, the rows that the list no longer has.

use std::{borrow::Borrow, ops::Bound};

use crate::support::dense::DenseMap;

#[derive(Debug)]
pub struct ObjectTable<K, V> {
    rows: DenseMap<K, TableRow<V>>,
}

#[derive(Debug)]
struct TableRow<V> {
    value: V,
    listed: bool,
}

/// What a write did to a table.
pub enum RowChange<V> {
    Unchanged,
    Changed { old: Option<V> },
}

impl<K: Ord + Clone, V: PartialEq> ObjectTable<K, V> {
    pub fn get<Q: Ord + ?Sized>(&self, key: &Q) -> Option<&V>
    where
        K: Borrow<Q>,
    {
        self.rows.get(key).map(|row| &row.value)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&K, &V)> + Clone {
        self.rows.iter().map(|(key, row)| (key, &row.value))
    }

    pub fn values(&self) -> impl Iterator<Item = &V> + Clone {
        self.iter().map(|(_, value)| value)
    }

    /// The first row whose key is greater, for going through the table a little at a time.
    pub fn after(&self, key: &K) -> Option<(&K, &V)> {
        self.rows.iter_from(Bound::Excluded(key)).next().map(|(key, row)| (key, &row.value))
    }

    /// Sets a row, or with `None` removes it.
    pub(super) fn write(&mut self, key: &K, value: Option<V>) -> RowChange<V> {
        let old = match (self.rows.get_mut(key), value) {
            (None, None) => return RowChange::Unchanged,
            (Some(row), Some(value)) if row.value == value => {
                row.listed = true;
                return RowChange::Unchanged;
            }
            (_, Some(value)) => self.rows.insert(key.clone(), TableRow { value, listed: true }),
            (Some(_), None) => self.rows.remove(key),
        };
        RowChange::Changed { old: old.map(|row| row.value) }
    }

    /// Ends a list or starts one: returns the keys not written since the last call, and marks all afresh.
    pub(super) fn unlisted(&mut self) -> Vec<K> {
        let was_listed = |row: &mut TableRow<V>| std::mem::take(&mut row.listed);
        self.rows.iter_mut().filter_map(|(key, row)| (!was_listed(row)).then(|| key.clone())).collect()
    }
}

impl<K, V> Default for ObjectTable<K, V> {
    fn default() -> Self {
        ObjectTable { rows: DenseMap::default() }
    }
}
