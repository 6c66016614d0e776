//! Aligned columns. Text enters only through `Cell`, which escapes control characters.

use super::tone::Tone;
use crate::support::text::printable;

const GAP: usize = 2;

pub struct Cell {
    text: String,
    tone: Tone,
}

#[derive(Default)]
pub struct TextTable {
    rows: Vec<Vec<Cell>>,
    widths: Vec<usize>,
}

impl Cell {
    pub fn toned(text: impl ToString, tone: Tone) -> Self {
        Cell { text: printable(&text.to_string()), tone }
    }

    pub fn plain(text: impl ToString) -> Self {
        Cell::toned(text, Tone::Plain)
    }

    /// An empty value is printed as a dash, so that `awk` finds each column in its place.
    pub fn optional(text: Option<impl ToString>) -> Self {
        text.map_or_else(|| Cell::plain("-"), Cell::plain)
    }
}

impl TextTable {
    pub fn with_headings(headings: &[&str]) -> Self {
        let mut table = TextTable::default();
        table.add(headings.iter().map(|heading| Cell::toned(heading, Tone::Heading)));
        table
    }

    pub fn add(&mut self, row: impl IntoIterator<Item = Cell>) {
        let row = Vec::from_iter(row);
        self.widths.resize(self.widths.len().max(row.len()), 0);
        for (width, cell) in self.widths.iter_mut().zip(&row) {
            *width = cell.text.chars().count().max(*width);
        }
        self.rows.push(row);
    }

    /// Makes room for rows that are still to come.
    pub fn widen(&mut self, least: &[usize]) {
        for (width, least) in self.widths.iter_mut().zip(least) {
            *width = *least.max(width);
        }
    }

    pub fn rows(&self) -> usize {
        self.rows.len()
    }

    /// The rows added since the last call. Columns keep their widths, so later rows line up with these.
    pub fn render(&mut self, indent: usize, colour: bool) -> String {
        let mut text = String::new();
        for row in self.rows.drain(..) {
            let mut padding = indent;
            for (cell, width) in row.iter().zip(&self.widths) {
                if !cell.text.is_empty() {
                    text.extend(std::iter::repeat_n(' ', std::mem::take(&mut padding)));
                    match escape_code(cell.tone).filter(|_| colour) {
                        Some(code) => text.extend(["\x1b[", code, "m", &cell.text, "\x1b[0m"]),
                        None => text += &cell.text,
                    }
                }
                padding += width - cell.text.chars().count() + GAP;
            }
            text.push('\n');
        }
        text
    }
}

fn escape_code(tone: Tone) -> Option<&'static str> {
    match tone {
        Tone::Plain => None,
        Tone::Heading => Some("1"),
        Tone::Good => Some("32"),
        Tone::Warning => Some("33"),
        Tone::Bad => Some("31"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn table() -> TextTable {
        let mut table = TextTable::with_headings(&["A", "B", "C"]);
        table.add([Cell::toned("Held", Tone::Good), Cell::plain("\x1b[2J"), Cell::plain("")]);
        table
    }

    #[test]
    fn columns_line_up_and_outside_text_is_inert() {
        let mut table = table();
        assert_eq!(table.render(0, false), "A     B          C\nHeld  \\u{1b}[2J\n");
        table.add([Cell::plain(""), Cell::optional(None::<&str>), Cell::plain("c")]);
        assert_eq!(table.render(0, false), "      -          c\n");
    }

    #[test]
    fn colour_takes_no_room() {
        assert!(table().render(0, true).ends_with("\n\x1b[32mHeld\x1b[0m  \\u{1b}[2J\n"));
    }
}
