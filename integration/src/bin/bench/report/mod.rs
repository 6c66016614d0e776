//! Turns the saved results into tables and a chart.

mod chart;
mod figures;
mod results;
mod table;
mod target;

use std::fs;

use extip_lab::repository;

use crate::options::Options;
pub use results::Results;

/// Only what stands between two of these in the page is rewritten.
const MARKER: &str = "<!-- scripts/bench --docs -->";

pub fn publish(results: &Results, options: &Options) {
    let (tables, chart) = (table::render(results), chart::render(results));
    println!("{tables}");
    results.save();
    fs::write(options.output.join("chart.svg"), &chart).expect("the chart");
    eprintln!("bench: results.json and chart.svg are in {}", options.output.display());
    if options.docs {
        let path = repository().join("docs/performance.md");
        let page = fs::read_to_string(&path).expect("docs/performance.md");
        let parts: Vec<_> = page.split(MARKER).collect();
        let [before, _, after] = parts[..] else { panic!("docs/performance.md must have {MARKER} twice") };
        fs::write(&path, format!("{before}{MARKER}\n\n{tables}\n{MARKER}{after}")).expect("docs/performance.md");
        fs::write(path.with_extension("svg"), chart).expect("docs/performance.svg");
    }
}
