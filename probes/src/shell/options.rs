//! Tells a program's options from its operands, as `getopt` does.

use super::words::Word;

#[derive(Default)]
pub struct Arguments<'a> {
    /// Each option by itself, so `-rf` gives `-r` and `-f`, with its value if it has one.
    options: Vec<(String, Option<&'a str>)>,
    pub operands: Vec<&'a str>,
}

impl<'a> Arguments<'a> {
    /// Options may come anywhere before `--`. `with_value` lists those that take a value, with spaces between them.
    pub fn of(mut words: &'a [Word], with_value: &str) -> Self {
        let mut arguments = Self::default();
        loop {
            let (taken, has_ended) = arguments.take_options(words, with_value);
            let operands = if has_ended { words.len() } else { words.len().min(taken + 1) };
            arguments.operands.extend(words[taken..operands].iter().map(|word| word.value.as_str()));
            words = &words[operands..];
            if words.is_empty() {
                return arguments;
            }
        }
    }

    /// The options before the first operand, and how many words they take.
    pub fn leading(words: &'a [Word], with_value: &str) -> (Self, usize) {
        let mut arguments = Self::default();
        let (taken, _) = arguments.take_options(words, with_value);
        (arguments, taken)
    }

    /// Returns the count of words taken, and whether the last was `--`.
    fn take_options(&mut self, words: &'a [Word], with_value: &str) -> (usize, bool) {
        let mut rest = words.iter().map(|word| word.value.as_str()).enumerate();
        while let Some((index, word)) = rest.next() {
            if word == "--" {
                return (index + 1, true);
            } else if word.starts_with("--") {
                let (name, value) = word.split_once('=').map_or((word, None), |(name, value)| (name, Some(value)));
                let value = value.or_else(|| if is_in(with_value, name) { Some(rest.next()?.1) } else { None });
                self.options.push((name.to_owned(), value));
            } else if let Some(letters) = word.strip_prefix('-') {
                for (at, letter) in letters.char_indices() {
                    let name = format!("-{letter}");
                    if is_in(with_value, &name) {
                        let attached = Some(&letters[at + letter.len_utf8()..]).filter(|value| !value.is_empty());
                        self.options.push((name, attached.or_else(|| Some(rest.next()?.1))));
                        break;
                    }
                    self.options.push((name, None));
                }
            } else {
                return (index, false);
            }
        }
        (words.len(), false)
    }

    /// Whether one of `names` is given, and not as `=false`.
    pub fn has(&self, names: &str) -> bool {
        self.options.iter().any(|(name, value)| is_in(names, name) && *value != Some("false"))
    }

    /// Like `has`, for git and the GNU tools, which take the start of a long option for the whole.
    pub fn has_abbreviated(&self, names: &str) -> bool {
        self.options.iter().any(|(given, _)| {
            names.split(' ').any(|name| name == given || given.len() > 2 && name.starts_with(given.as_str()))
        })
    }

    pub fn value(&self, names: &str) -> Option<&'a str> {
        self.values(names).last()
    }

    pub fn values(&self, names: &str) -> impl Iterator<Item = &'a str> {
        self.options.iter().filter(move |(name, _)| is_in(names, name)).filter_map(|(_, value)| *value)
    }
}

pub fn is_in(list: &str, name: &str) -> bool {
    list.split_whitespace().any(|listed| listed == name)
}
