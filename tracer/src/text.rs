//! Text for people: units, untrusted names, tables, and the standard streams.

pub mod diagnostics;
pub mod file;
pub mod instance;
pub mod stdout;
pub mod table;
pub mod units;
pub mod untrusted;

/// Breaks text into lines of `width` columns. The first starts with `lead`, and the rest are
/// indented by `indent`. A word is never split, so that a name can be searched for.
pub fn wrap(lead: &str, text: &str, indent: usize, width: usize) -> Vec<String> {
    let indent = " ".repeat(indent);
    let options = textwrap::Options::new(width)
        .initial_indent(lead)
        .subsequent_indent(&indent)
        .break_words(false)
        .word_splitter(textwrap::WordSplitter::NoHyphenation);
    textwrap::wrap(text, options).into_iter().map(String::from).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_long_line_goes_on_under_its_text() {
        let lines = super::wrap("  next  ", "one two three", 8, 15);
        assert_eq!(lines, ["  next  one two", "        three"]);
    }
}
