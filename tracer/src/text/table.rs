//! Aligned columns of text, which give way when the terminal is narrow.

use textwrap::core::display_width as width;

const GAP: &str = "  ";
/// Text is cut no shorter than this.
const NARROWEST_COLUMNS: usize = 16;

#[derive(Clone, Copy)]
pub struct Column {
    heading: &'static str,
    is_number: bool,
    need: Need,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Need {
    Always,
    Secondary,
    Optional,
}

impl Column {
    pub const fn text(heading: &'static str) -> Self {
        Self { heading, is_number: false, need: Need::Always }
    }

    pub const fn number(heading: &'static str) -> Self {
        Self { is_number: true, ..Self::text(heading) }
    }

    /// Left out, from the right, if the table is too wide.
    pub const fn optional(self) -> Self {
        Self { need: Need::Optional, ..self }
    }

    /// Left out, from the right, if even cutting long text is not enough.
    pub const fn secondary(self) -> Self {
        Self { need: Need::Secondary, ..self }
    }
}

pub struct Table {
    columns: Vec<Column>,
    /// The headings come first.
    rows: Vec<Vec<String>>,
}

impl Table {
    pub fn new<const N: usize>(
        columns: &'static [Column; N],
        rows: impl IntoIterator<Item = [String; N]>,
    ) -> Self {
        Self::of_rows(columns.to_vec(), rows.into_iter().map(Vec::from).collect())
    }

    /// Each row must have a cell for each column.
    pub fn of_rows(columns: Vec<Column>, mut rows: Vec<Vec<String>>) -> Self {
        rows.insert(0, columns.iter().map(|column| column.heading.to_owned()).collect());
        Self { columns, rows }
    }

    /// The headings and then each row, made to fit in `room` where that is possible.
    pub fn lines(&self, room: usize) -> Vec<String> {
        let shown = self.fit(room);
        let line = |row: &Vec<String>| {
            let cells = shown.iter().map(|&(at, room)| {
                let cell = cut(&row[at], room);
                let padding = " ".repeat(room.saturating_sub(width(&cell)));
                if self.columns[at].is_number { padding + &cell } else { cell + &padding }
            });
            cells.collect::<Vec<_>>().join(GAP).trim_end().to_owned()
        };
        self.rows.iter().map(line).collect()
    }

    /// The columns to show, each with its width.
    fn fit(&self, room: usize) -> Vec<(usize, usize)> {
        let widest = |at: usize| self.rows.iter().map(|row| width(&row[at])).max().unwrap_or(0);
        let mut shown: Vec<_> = (0..self.columns.len()).map(|at| (at, widest(at))).collect();
        while shown.iter().map(|(_, width)| width + GAP.len()).sum::<usize>() - GAP.len() > room {
            let last = |need| shown.iter().rposition(|&(at, _)| self.columns[at].need == need);
            let optional = last(Need::Optional);
            let secondary = last(Need::Secondary);
            // Of equally wide columns, the last keeps the most.
            let longest =
                shown.iter_mut().rev().map(|(_, width)| width).max_by_key(|width| **width);
            match (optional, longest, secondary) {
                (None, Some(width), _) if *width > NARROWEST_COLUMNS => *width -= 1,
                (Some(index), ..) | (None, _, Some(index)) => {
                    shown.remove(index);
                    shown.iter_mut().for_each(|(at, width)| *width = widest(*at));
                }
                (None, _, None) => break,
            }
        }
        shown
    }
}

fn cut(text: &str, room: usize) -> String {
    let mut text = text.to_owned();
    if width(&text) > room {
        while width(&text) >= room && text.pop().is_some() {}
        text.push('~');
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_narrow_table_loses_optional_columns_and_then_the_ends_of_long_text() {
        const COLUMNS: [Column; 3] = [
            Column::text("NAME"),
            Column::text("KIND").optional(),
            Column::number("TIME").secondary(),
        ];
        let rows = [["a_rather_long_function", "work", "5 s"], ["\u{65e5}\u{672c}", "", "10 ms"]];
        let table = Table::new(&COLUMNS, rows.map(|row| row.map(String::from)));
        assert_eq!(table.lines(35)[1], "a_rather_long_function  work    5 s");
        assert_eq!(table.lines(22)[1], "a_rather_long_function");
        assert_eq!(table.lines(34)[1], "a_rather_long_function    5 s");
        assert_eq!(
            table.lines(24),
            [
                "NAME                TIME",
                "a_rather_long_fu~    5 s",
                "\u{65e5}\u{672c}               10 ms"
            ]
        );
    }
}
