//! The chart: each contender's gap when the holder vanishes, on a logarithmic scale.

use super::Results;
use super::table::{in_order, number};

const WIDTH: f64 = 760.0;
const LEFT: f64 = 140.0;
const TOP: f64 = 56.0;
const ROW: f64 = 28.0;
/// The width of one power of ten. The scale starts at 10 ms.
const DECADE: f64 = 150.0;

pub fn render(results: &Results) -> String {
    let mut bars = in_order(results, "vanish");
    bars.retain(|(_, series)| series.worst().is_finite());
    bars.sort_by(|one, other| one.1.median().total_cmp(&other.1.median()));
    let bottom = TOP + ROW * bars.len() as f64;
    let height = bottom + 32.0;

    let mut svg = format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" width="{WIDTH}" font-family="sans-serif" font-size="13" fill="#222">
<rect width="100%" height="100%" fill="#fff"/>
<text x="16" y="24" font-size="15" font-weight="bold">How long a client hears nothing when the holder vanishes</text>
<text x="16" y="43" fill="#555">The bar is the median, and the line runs to the worst run. The scale is logarithmic.</text>
"##
    );
    for (milliseconds, label) in [(10.0, "10 ms"), (100.0, "100 ms"), (1e3, "1 s"), (1e4, "10 s")] {
        let (x, y) = (position(milliseconds), bottom + 18.0);
        svg += &format!("<path d=\"M{x} {TOP}V{bottom}\" stroke=\"#ddd\"/>\n");
        svg += &format!("<text x=\"{x}\" y=\"{y}\" text-anchor=\"middle\" fill=\"#555\">{label}</text>\n");
    }
    for (row, (name, series)) in bars.into_iter().enumerate() {
        let middle = TOP + ROW * (row as f64 + 0.5);
        let (median, worst, baseline) = (position(series.median()), position(series.worst()), middle + 4.0);
        let colour = if name.starts_with("extip") { "#1f6feb" } else { "#9aa4af" };
        svg += &format!("<text x=\"{}\" y=\"{baseline}\" text-anchor=\"end\">{name}</text>\n", LEFT - 8.0);
        svg += &format!("<path d=\"M{LEFT} {middle}H{median}\" stroke=\"{colour}\" stroke-width=\"18\"/>\n");
        svg += &format!("<path d=\"M{median} {middle}H{worst}m0 -5v10\" stroke=\"#222\"/>\n");
        svg += &format!("<text x=\"{}\" y=\"{baseline}\">{} ms</text>\n", worst + 8.0, number(series.median()));
    }
    svg + "</svg>\n"
}

fn position(milliseconds: f64) -> f64 {
    (LEFT + DECADE * (milliseconds.max(10.0) / 10.0).log10()).round()
}
