//! What a figure should be, and whether it is.

use super::Results;
use super::table::number;

pub struct Target {
    /// The subjects that it is for.
    pub of: &'static [&'static str],
    pub bound: Bound,
}

pub enum Bound {
    /// No run exceeds this.
    Worst(f64),
    Median(f64),
    /// The median is at most this multiple of the lowest median among these subjects.
    Times(f64, &'static [&'static str]),
    /// The median is at most this multiple of the same subject's in another figure, which the text describes.
    TimesFigure(f64, &'static str, &'static str),
}

impl Target {
    /// The target in words, and whether it is met. `None` if it is not for this subject, or lacks its yardstick.
    pub fn judge(&self, results: &Results, figure: &str, subject: &str) -> Option<(String, bool)> {
        let series = results.get(figure, subject).filter(|_| self.of.contains(&subject))?;
        let relative = |factor: f64, yardstick: f64, name: &str| {
            let multiple = if factor == 1.0 { String::new() } else { format!("{factor} × ") };
            (format!("median ≤ {multiple}{name}"), series.median() <= factor * yardstick)
        };
        Some(match self.bound {
            Bound::Worst(limit) => (format!("worst ≤ {}", number(limit)), series.worst() <= limit),
            Bound::Median(limit) => (format!("median ≤ {}", number(limit)), series.median() <= limit),
            Bound::Times(factor, others) => {
                let medians = others.iter().filter_map(|other| Some((results.get(figure, other)?.median(), other)));
                let (lowest, name) = medians.min_by(|one, other| one.0.total_cmp(&other.0))?;
                relative(factor, lowest, name)
            }
            Bound::TimesFigure(factor, other, name) => relative(factor, results.get(other, subject)?.median(), name),
        })
    }
}
