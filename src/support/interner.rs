//! Keeps one copy of a value that thousands of Services or addresses have in common.

use std::{borrow::Borrow, collections::BTreeSet, marker::PhantomData, sync::Arc};

use arcstr::ArcStr;

/// Hands out pointers `P` to values `T`. Values that are no longer in use are dropped as new ones arrive.
#[derive(Debug)]
pub struct Interner<T: ?Sized, P = Arc<T>> {
    values: BTreeSet<P>,
    /// Unused values are dropped when the set has grown to this size.
    prune_at: usize,
    target: PhantomData<T>,
}

/// A reference-counted pointer.
pub trait Counted: Clone + Ord {
    fn has_other_owners(&self) -> bool;
}

impl<T: Ord + ?Sized, P: Counted + Borrow<T>> Interner<T, P> {
    pub fn intern(&mut self, value: T) -> P
    where
        T: Sized,
        P: From<T>,
    {
        self.values.get(&value).cloned().unwrap_or_else(|| self.add(value.into()))
    }

    /// For strings and slices, which are copied only if they are new.
    pub fn intern_ref<'a>(&mut self, value: &'a T) -> P
    where
        P: From<&'a T>,
    {
        self.values.get(value).cloned().unwrap_or_else(|| self.add(value.into()))
    }

    fn add(&mut self, value: P) -> P {
        if self.values.len() >= self.prune_at {
            self.values.retain(P::has_other_owners);
            self.prune_at = self.values.len() * 2 + 16;
        }
        self.values.insert(value.clone());
        value
    }
}

impl<T: ?Sized, P> Default for Interner<T, P> {
    fn default() -> Self {
        Interner { values: BTreeSet::new(), prune_at: 0, target: PhantomData }
    }
}

impl<T: Ord + ?Sized> Counted for Arc<T> {
    fn has_other_owners(&self) -> bool {
        Arc::strong_count(self) > 1
    }
}

impl Counted for ArcStr {
    fn has_other_owners(&self) -> bool {
        ArcStr::strong_count(self).is_some_and(|count| count > 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_in_use_stays_shared_and_unused_ones_are_dropped() {
        let mut names = Interner::<str, ArcStr>::default();
        let kept = names.intern_ref("kept");
        (0..1_000).for_each(|number| drop(names.intern_ref(&number.to_string())));
        assert!(ArcStr::ptr_eq(&kept, &names.intern_ref("kept")));
        assert!(names.values.len() < 32, "{}", names.values.len());
    }
}
