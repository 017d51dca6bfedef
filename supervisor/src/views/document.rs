//! Renders tables under headings as Markdown or HTML. Cells are escaped.

use anyhow::Result;
use loopwarden_model::text::printable;
use std::io::Write;
use std::iter::Peekable;

pub struct Document<'a> {
    pub title: String,
    pub summary: String,
    pub sections: Vec<Section<'a>>,
}

/// Rows are made as they are written, since there may be more than fit in memory.
pub type Rows<'a> = Box<dyn Iterator<Item = Result<Vec<String>>> + 'a>;

pub struct Section<'a> {
    pub title: &'static str,
    pub columns: &'static [&'static str],
    pub rows: Peekable<Rows<'a>>,
}

const STYLE: &str = ":root{color-scheme:light dark}body{font:15px/1.45 system-ui,sans-serif;margin:1.5rem auto;max-width:70rem;\
    padding:0 1rem}table{border-collapse:collapse;display:block;overflow-x:auto}th,td{border-bottom:1px solid #8884;\
    padding:.35rem 1rem .35rem 0;text-align:left;vertical-align:top}";

/// Puts unusual text in a code span, the only place where no renderer turns it into a link or a mention.
fn markdown_cell(text: &str) -> String {
    let is_plain = text.chars().all(|letter| letter.is_alphanumeric() || " ,-()".contains(letter))
        || text.chars().all(|letter| letter.is_ascii_digit() || letter.is_ascii_uppercase() || " .".contains(letter));
    if is_plain { text.to_owned() } else { format!("` {} `", printable(text).replace('`', "'").replace('|', "¦")) }
}

impl Document<'_> {
    pub fn write_markdown(self, output: &mut impl Write) -> Result<()> {
        writeln!(output, "# {}\n\n{}", self.title, self.summary)?;
        for Section { title, columns, rows } in self.sections {
            writeln!(output, "\n## {title}\n\n| {} |\n|{}", columns.join(" | "), "---|".repeat(columns.len()))?;
            for row in rows {
                let cells: Vec<_> = row?.iter().map(|cell| markdown_cell(cell)).collect();
                writeln!(output, "| {} |", cells.join(" | "))?;
            }
        }
        Ok(())
    }

    pub fn write_html(self, output: &mut impl Write) -> Result<()> {
        let element =
            |name: &str, text: &str| format!("<{name}>{}</{name}>", html_escape::encode_text(&printable(text)));
        writeln!(
            output,
            "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n<meta name=\"viewport\" content=\"width=device-width\">\n{}\n<style>{STYLE}</style>\n{}\n{}",
            element("title", &self.title),
            element("h1", &self.title),
            element("p", &self.summary),
        )?;
        for Section { title, columns, rows } in self.sections {
            let head: String = columns.iter().map(|column| element("th", column)).collect();
            writeln!(output, "{}\n<table>\n<tr>{head}", element("h2", title))?;
            for row in rows {
                writeln!(output, "<tr>{}", row?.iter().map(|cell| element("td", cell)).collect::<String>())?;
            }
            writeln!(output, "</table>")?;
        }
        Ok(())
    }
}
