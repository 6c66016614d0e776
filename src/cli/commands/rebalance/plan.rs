//! The most even spread of addresses, reached with the fewest moves.
//!
//! This is a minimum-cost flow. Each step passes one address's worth of load along the cheapest
//! chain of nodes, where moving an address costs one and sending it home again earns one back.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, VecDeque},
};

/// Nodes are numbered from zero.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Placed {
    pub holder: usize,
    /// Where it may be, its holder included. Empty if it must stay.
    pub candidates: Vec<usize>,
}

/// The node that each address should end up on.
pub fn plan(nodes: usize, addresses: &[Placed]) -> Vec<usize> {
    let mut spread = Spread { loads: vec![0; nodes], stock: vec![BTreeMap::new(); nodes] };
    for (index, address) in addresses.iter().enumerate() {
        spread.loads[address.holder] += 1;
        spread.stock[address.holder].entry(address).or_default().push(index);
    }
    while spread.improve() {}
    let mut destinations = vec![0; addresses.len()];
    for (node, stock) in spread.stock.iter().enumerate() {
        stock.values().flatten().for_each(|index| destinations[*index] = node);
    }
    destinations
}

struct Spread<'a> {
    loads: Vec<usize>,
    /// What each node has now. Addresses with the same home and candidates are interchangeable.
    stock: Vec<BTreeMap<&'a Placed, Vec<usize>>>,
}

/// The cheapest way to pass load to a node: its cost, and its last hop.
#[derive(Clone, Copy)]
struct LoadPath<'a> {
    cost: isize,
    hop: Option<(usize, &'a Placed)>,
}

impl<'a> Spread<'a> {
    /// Unloads the fullest node until it cannot be helped, then the next. False if none could be.
    fn improve(&mut self) -> bool {
        let mut open: Vec<usize> = (0..self.loads.len()).collect();
        let mut improved = false;
        while let Some(fullest) = open.iter().copied().min_by_key(|node| Reverse(self.loads[*node])) {
            if self.unload(fullest) {
                improved = true;
            } else {
                open.retain(|node| *node != fullest);
            }
        }
        improved
    }

    fn unload(&mut self, source: usize) -> bool {
        let routes = self.routes_from(source);
        let reached =
            routes.iter().enumerate().filter_map(|(node, route)| Some((self.loads[node], (*route)?.cost, node)));
        // Passing load to a node that has just one less evens nothing out, but it may save a move.
        let helps = |(load, cost, _): &(usize, isize, usize)| (load + 1, *cost) < (self.loads[source], 0);
        let Some((_, _, mut node)) = reached.filter(helps).min() else { return false };
        self.loads[source] -= 1;
        self.loads[node] += 1;
        while let Some((from, kind)) = routes[node].and_then(|route| route.hop) {
            let address = self.stock[from].get_mut(kind).and_then(Vec::pop);
            self.stock[from].retain(|_, addresses| !addresses.is_empty());
            self.stock[node].entry(kind).or_default().extend(address);
            node = from;
        }
        true
    }

    /// Bellman-Ford. Only ever using cheapest routes keeps every cycle's cost from going negative.
    fn routes_from(&self, source: usize) -> Vec<Option<LoadPath<'a>>> {
        let mut routes = vec![None; self.loads.len()];
        routes[source] = Some(LoadPath { cost: 0, hop: None });
        let mut queue = VecDeque::from([(source, 0)]);
        while let Some((from, so_far)) = queue.pop_front() {
            for kind in self.stock[from].keys().copied() {
                for to in kind.candidates.iter().copied() {
                    let cost = so_far + isize::from(to != kind.holder) - isize::from(from != kind.holder);
                    if routes[to].is_none_or(|known: LoadPath| cost < known.cost) {
                        routes[to] = Some(LoadPath { cost, hop: Some((from, kind)) });
                        queue.push_back((to, cost));
                    }
                }
            }
        }
        routes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NODES: usize = 4;

    /// Lower is better: first the unevenness, then the moves.
    fn score(addresses: &[Placed], destinations: &[usize]) -> (usize, usize) {
        let load = |node| destinations.iter().filter(|to| **to == node).count();
        let moves = addresses.iter().zip(destinations).filter(|(address, to)| address.holder != **to).count();
        ((0..NODES).map(|node| load(node).pow(2)).sum(), moves)
    }

    fn options(address: &Placed) -> Vec<usize> {
        if address.candidates.is_empty() { vec![address.holder] } else { address.candidates.clone() }
    }

    fn best_by_trying_all(addresses: &[Placed], chosen: &mut Vec<usize>) -> (usize, usize) {
        let Some(next) = addresses.get(chosen.len()) else { return score(addresses, chosen) };
        let scores = options(next).into_iter().map(|node| {
            chosen.push(node);
            let best = best_by_trying_all(addresses, chosen);
            chosen.pop();
            best
        });
        scores.min().unwrap()
    }

    #[test]
    fn no_other_plan_is_more_even_or_as_even_with_fewer_moves() {
        for seed in 0..1_000 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut address = |_| {
                let holder = random.usize(..NODES).min(random.usize(..NODES));
                let pinned = random.u8(..6) == 0;
                let candidates = (0..NODES).filter(|node| !pinned && (*node == holder || random.u8(..5) < 2));
                Placed { holder, candidates: candidates.collect() }
            };
            let addresses: Vec<Placed> = (0..seed % 10).map(&mut address).collect();
            let destinations = plan(NODES, &addresses);
            assert!(
                addresses.iter().zip(&destinations).all(|(address, to)| options(address).contains(to)),
                "seed {seed}"
            );
            assert_eq!(
                score(&addresses, &destinations),
                best_by_trying_all(&addresses, &mut Vec::new()),
                "seed {seed}"
            );
        }
    }

    #[test]
    fn ten_thousand_addresses_on_one_node_are_spread() {
        let addresses = vec![Placed { holder: 0, candidates: (0..NODES).collect() }; 10_000];
        assert_eq!(score(&addresses, &plan(NODES, &addresses)), (NODES * 2_500 * 2_500, 7_500));
    }
}
