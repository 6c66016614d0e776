//! Which seeds the simulations run: `SIMULATION_SEEDS=17`, or `=0..5000`.

use std::ops::Range;

pub fn chosen_or(usual: Range<u64>) -> Range<u64> {
    let Ok(seeds) = std::env::var("SIMULATION_SEEDS") else { return usual };
    let number = |text: &str| text.parse::<u64>().expect("SIMULATION_SEEDS to be like 17 or 0..5000");
    seeds.split_once("..").map_or_else(|| number(&seeds)..number(&seeds) + 1, |(first, end)| number(first)..number(end))
}
