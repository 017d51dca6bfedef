//! Renders tables under headings as Markdown or HTML. Cells are escaped.

use loopwarden_model::text::printable;

pub struct Document {
    pub title: String,
    pub summary: String,
    pub sections: Vec<Section>,
}

pub struct Section {
    pub title: &'static str,
    pub columns: &'static [&'static str],
    pub rows: Vec<Vec<String>>,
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

impl Document {
    pub fn markdown(&self) -> String {
        let line = |cells: Vec<String>| format!("| {} |\n", cells.join(" | "));
        let table = |Section { title, columns, rows }: &Section| {
            let rows = rows.iter().map(|row| line(row.iter().map(|cell| markdown_cell(cell)).collect()));
            let head = format!("\n## {title}\n\n| {} |\n|{}\n", columns.join(" | "), "---|".repeat(columns.len()));
            head + &rows.collect::<String>()
        };
        format!("# {}\n\n{}\n{}", self.title, self.summary, self.sections.iter().map(table).collect::<String>())
    }

    pub fn html(&self) -> String {
        let element =
            |name: &str, text: &str| format!("<{name}>{}</{name}>", html_escape::encode_text(&printable(text)));
        let table = |section: &Section| {
            let head: String = section.columns.iter().map(|column| element("th", column)).collect();
            let rows: Vec<String> =
                section.rows.iter().map(|row| row.iter().map(|cell| element("td", cell)).collect()).collect();
            format!("{}\n<table>\n<tr>{head}\n<tr>{}\n</table>\n", element("h2", section.title), rows.join("\n<tr>"))
        };
        format!(
            "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n<meta name=\"viewport\" content=\"width=device-width\">\n{}\n<style>{STYLE}</style>\n{}\n{}\n{}",
            element("title", &self.title),
            element("h1", &self.title),
            element("p", &self.summary),
            self.sections.iter().map(table).collect::<String>()
        )
    }
}
