//! Calls the parser, and reads the nodes of its tree.

use std::ops::ControlFlow;
use std::time::Instant;
use tree_sitter::{Node, ParseOptions, ParseState, Parser, Tree};

/// `None` if the deadline passes.
pub fn parse(source: &str, deadline: Instant) -> Option<Tree> {
    // The grammar's C scanner passes characters to `isdigit`, which reads out of bounds for those beyond a byte.
    // No such character is syntax, so the parser is given a letter for each of their bytes.
    let bytes: Vec<_> = source.bytes().map(|byte| if byte.is_ascii() && byte != 0 { byte } else { b'x' }).collect();

    let mut parser = Parser::new();
    parser.set_language(&tree_sitter_bash::LANGUAGE.into()).ok()?;
    let mut on_progress =
        |_: &ParseState| if Instant::now() > deadline { ControlFlow::Break(()) } else { ControlFlow::Continue(()) };
    let options = ParseOptions::new().progress_callback(&mut on_progress);
    parser.parse_with_options(&mut |at, _| bytes.get(at..).unwrap_or_default(), None, Some(options))
}

pub fn children(node: Node<'_>) -> Vec<Node<'_>> {
    node.children(&mut node.walk()).filter(|child| child.kind() != "comment" && !child.is_missing()).collect()
}

pub fn is_redirect(node: &Node<'_>) -> bool {
    node.kind().ends_with("_redirect")
}

pub fn text_of<'a>(node: Node<'_>, source: &'a str) -> &'a str {
    source.get(node.byte_range()).unwrap_or_default().trim_start()
}
