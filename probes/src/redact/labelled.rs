//! Judges a value after a label such as `password:` or `--token`. Code and prose use the same words, so the verdict
//! rests on three things: how surely the label names a secret, the syntax around it, and how the value looks.

use std::ops::Range;

/// The words that a label ends with, in any case.
pub const LAST_WORDS: &str =
    "pass password passwd passphrase pwd secret token key key_base key-data auth authorization credential credentials";

/// Labels that end so name a secret wherever they stand. Case, `-` and `_` are ignored.
const SURE_LABELS: &str = "password passwd passphrase sshpass dbpass storepass keypass mysqlpwd secret apikey accesskey \
    secretkey privatekey accountkey masterkey secretkeybase keydata authorization accesstoken authtoken apitoken \
    refreshtoken sessiontoken bottoken privatetoken";
const HARMLESS_LABELS: &str =
    "publickey pubkey sortkey primarykey foreignkey partitionkey cachekey hotkey bypass oldpwd";
/// Types, literals, and the words that follow a label in prose.
const ORDINARY_WORDS: &str = "true false null none undefined string boolean number object unknown bytes required \
    optional missing invalid expired incorrect failed passed changed empty unset hidden redacted enabled disabled default \
    value flag flags option options argument parameter switch support handling instead bearer basic token header from write read inherit";
/// A line with one of these is taken for prose.
const PROSE_WORDS: &str = "a an the to is are be for of and or with when if not no that";
/// How far the text around a label is read, in bytes.
const REACH: usize = 80;

fn is_among(list: &str, word: &str) -> bool {
    list.split(' ').any(|listed| listed.eq_ignore_ascii_case(word))
}

fn letters(text: &str) -> String {
    text.chars().filter(char::is_ascii_alphabetic).map(|letter| letter.to_ascii_lowercase()).collect()
}

fn is_name_part(character: char) -> bool {
    character.is_ascii_alphanumeric() || character == '_'
}

/// Whether the value only stands for a secret, as `$TOKEN`, `{password}`, `<key>` and `****` do.
pub fn is_placeholder(value: &str) -> bool {
    let is_variable = value.strip_prefix('$').is_some_and(|name| {
        name.starts_with(['{', '('])
            || name.chars().all(|part| part.is_ascii_alphabetic() || "_->:".contains(part))
            || !name.contains(char::is_lowercase)
    });
    is_variable
        || (value.starts_with(['<', '{', '[', '(']) && (value.contains(['>', '}', ']', ')']) || !looks_random(value)))
        || ["#{", "%(", "%s", "..."].iter().any(|start| value.starts_with(start))
        || value.chars().all(|part| !part.is_alphanumeric() || part == 'x')
}

fn is_path(value: &str) -> bool {
    ["./", "../", "~/"].iter().any(|start| value.starts_with(start))
        || (value.starts_with('/') && !value.contains(char::is_uppercase))
        || value.rsplit_once('.').is_some_and(|(_, extension)| is_among("pem key crt json txt pub", extension))
}

/// Whether an unquoted value is a call, an index, a field or a type.
fn is_code(value: &str) -> bool {
    let value = value.trim_start_matches(['*', '!', '+', '-', '@', '#']);
    let (name, rest) = value.split_at(value.find(|part| !is_name_part(part)).unwrap_or(value.len()));
    let is_random_word = |word: &str| word.len() >= 20 && looks_random(word);
    let has_field =
        rest.strip_prefix('.').is_some_and(|field| field.starts_with(|part: char| part.is_alphabetic() || part == '_'));
    let is_sized_type = ["8", "16", "32", "64", "128", "256", "512", "509", "25519"].iter().any(|size| {
        name.split_once(size).is_some_and(|(kind, rest)| {
            is_among("u i int uint float utf base sha aes x ed pkcs", kind)
                && rest.chars().all(|part| part.is_alphabetic() || part == '_')
        })
    });
    is_sized_type
        || (!name.split('_').any(is_random_word)
            && ["(", "[", "<", "::", "->", "?.", "!(", "!."].iter().any(|start| rest.starts_with(start)))
        || (has_field && (value.contains('(') || !value.split(['.', '_']).any(is_random_word)))
}

/// Whether the value mixes letters with digits, or changes case more often than a name does.
fn looks_random(value: &str) -> bool {
    let humps = value.as_bytes().windows(2).filter(|pair| pair[0].is_ascii_lowercase() && pair[1].is_ascii_uppercase());
    let is_mixed = value.contains(|part: char| part.is_ascii_digit()) && value.contains(char::is_alphabetic);
    (value.len() >= 6 && is_mixed) || (value.len() >= 16 && humps.count() * 5 >= value.len())
}

#[derive(Clone, Copy, PartialEq)]
enum Syntax {
    /// `NAME=value`, `--name=value`, `?name=value`, a quoted header, or a flag and the next argument. Code is rarely so.
    Setting,
    /// `name=value`, which may be a keyword argument.
    Tight,
    /// `name: value` or `name = value`.
    Spaced,
    /// `--name value`, which may be prose about the flag.
    Flag,
}

struct Label<'a> {
    /// The text before the name.
    before: &'a str,
    name: &'a str,
    separator: &'a str,
    syntax: Syntax,
    is_sure: bool,
}

impl<'a> Label<'a> {
    /// `text` ends with the label's name, of which `word` is the last word.
    fn parse(text: &'a str, word: &str, separator: &'a str) -> Option<Self> {
        let before = text.trim_end_matches(|part| is_name_part(part) || part == '-');
        let name = &text[before.len()..];
        let is_flag = name.starts_with('-');
        let is_upper = !name.contains(char::is_lowercase);
        let syntax = match separator {
            " " | "\0" if !is_flag => return None,
            " " => Syntax::Flag,
            "\0" => Syntax::Setting,
            "=" if is_flag || is_upper || before.ends_with(['?', '&']) => Syntax::Setting,
            "=" => Syntax::Tight,
            ":" | ": "
                if before.ends_with(['"', '\'', '\0'])
                    && (name.contains('-') || word.eq_ignore_ascii_case("authorization")) =>
            {
                Syntax::Setting
            }
            _ => Syntax::Spaced,
        };
        let plain = letters(name);
        let ends_with_any = |list: &str| list.split(' ').any(|end| plain.ends_with(end));
        let is_alone = plain.len() == word.len();
        let is_sure = ends_with_any(SURE_LABELS)
            || (syntax == Syntax::Setting && (is_upper && !is_alone || plain.ends_with("token")))
            || (syntax == Syntax::Flag && plain.ends_with("token"))
            || (plain == "pwd" && before.ends_with(';'));
        // Test runners print `PASS: name`, and most keys are those of maps.
        let is_common_word = match word.to_ascii_lowercase().as_str() {
            "key" => !is_flag && (is_alone || !is_upper),
            "pass" => is_alone && is_upper && syntax != Syntax::Setting || !(is_alone || is_flag || name.contains('_')),
            "pwd" => is_alone && is_upper,
            "auth" => is_alone && separator == ": ",
            _ => false,
        };
        (!ends_with_any(HARMLESS_LABELS) && (is_sure || !is_common_word)).then_some(Self {
            before,
            name,
            separator,
            syntax,
            is_sure,
        })
    }

    /// Whether the value is a name for the secret, as in `API_KEY = "api_key"` or `password=new_password`.
    fn is_named_by(&self, value: &str) -> bool {
        let plain = letters(value);
        let is_compound = value.contains(['_', '-', '.'])
            || (value.contains(char::is_uppercase) && value.contains(char::is_lowercase));
        !looks_random(value)
            && !plain.is_empty()
            && (letters(self.name).ends_with(&plain)
                || (is_compound
                    && ["password", "token", "key", "secret"].iter().any(|word| plain.ends_with(word))
                    && !value.contains('-')))
    }

    fn hides_quoted(&self, value: &str) -> bool {
        if value.contains(' ') {
            // A passphrase, unless it is a message about one or the code between two strings.
            let is_words = !value.starts_with([' ', ',', ')']) && !letters(value).contains("pass");
            return self.is_sure && is_words && (self.syntax == Syntax::Setting || letters(self.name).contains("pass"));
        }
        if self.is_sure {
            self.syntax == Syntax::Setting || !self.is_named_by(value)
        } else {
            let is_long = value.len() >= 12 && letters(self.name).ends_with("token") && !value.contains('_');
            (looks_random(value) || (is_long && !self.is_named_by(value))) && !is_code(value)
        }
    }

    /// `after` is the text that follows the value.
    fn hides_bare(&self, value: &str, after: &str) -> bool {
        let is_password = self.is_sure && letters(self.name).contains("pass");
        let starts_line = self.before.trim_start_matches([' ', '\t', '-', '+']).is_empty();
        if is_code(value) {
            // A line of a `.env` file, whose password happens to have a dot or a bracket.
            return self.syntax == Syntax::Setting
                && !value.ends_with(['(', '[', ')', ']'])
                && !after.starts_with([',', ')']);
        }
        // A match arm, or the type of a constant.
        if self.separator.contains("=>") || after.starts_with(" = ") {
            return false;
        }
        if value.chars().all(|part| part.is_ascii_digit()) {
            return is_password || (self.is_sure && value.len() >= 8);
        }
        let has_symbol = value.trim_end_matches('!').contains(['@', '!', '#', '$', '%', '^']);
        if looks_random(value) || (is_password && has_symbol) {
            return self.is_sure || value.len() >= 16 || !after.starts_with([',', ';', ')']);
        }
        let is_free_text = (self.is_sure || self.syntax == Syntax::Tight) && !self.is_named_by(value);
        match self.syntax {
            Syntax::Setting => self.is_sure,
            Syntax::Tight => is_free_text && !after.starts_with([',', ')', '}']) && (self.is_sure || value.len() >= 8),
            Syntax::Spaced => {
                let shortest = if self.separator.contains(':') { 6 } else { 8 };
                let is_word =
                    value.len() >= shortest && value.chars().all(|part| part.is_ascii_lowercase() || part == '-');
                is_free_text && is_word && starts_line && after.trim().is_empty()
            }
            Syntax::Flag => {
                let is_prose = self.before.split(' ').chain(after.split(' ')).any(|word| is_among(PROSE_WORDS, word));
                is_free_text && value.len() >= 6 && value.contains(char::is_lowercase) && !is_prose
            }
        }
    }
}

/// The length of an unquoted value. `&`, `,` and `;` end it if another setting or a space follows them.
fn bare_length(text: &str, syntax: Syntax) -> usize {
    let word = text.split(|part: char| part.is_whitespace() || part.is_control() || "\"'`\\".contains(part)).next();
    let mut parts = word.unwrap_or_default().split(['&', ',', ';']);
    let first = parts.next().unwrap_or_default();
    let more = parts.take_while(|part| syntax == Syntax::Setting && !part.is_empty() && !part.contains('='));
    let value = &text[..first.len() + more.map(|part| part.len() + 1).sum::<usize>()];
    if value.contains(['(', '[', '{']) { value.len() } else { value.trim_end_matches([')', ']', '}', '.', ':']).len() }
}

/// The valid UTF-8 at the start of the bytes.
fn valid_start(bytes: &[u8]) -> &str {
    std::str::from_utf8(bytes).unwrap_or_else(|_| bytes.utf8_chunks().next().map_or("", |chunk| chunk.valid()))
}

/// The length of what parts a label from its value, such as `": `, `=` or the space after a flag.
fn separator_length(text: &[u8]) -> Option<usize> {
    let closers = text.iter().take(3).take_while(|byte| b"\\\"']".contains(byte)).count();
    let blanks = |from: usize| from + text[from..].iter().take_while(|byte| b" \t".contains(byte)).count();
    let at = blanks(closers);
    let sign = [":=", "=>", "=", ":"].into_iter().find(|sign| text[at..].starts_with(sign.as_bytes()));
    sign.map(|sign| blanks(at + sign.len())).or_else(|| matches!(text.first(), Some(b' ' | 0)).then_some(1))
}

/// The secret after a label, if there is one. `word` is where one of `LAST_WORDS` was found.
pub fn secret_after(text: &[u8], word: Range<usize>) -> Option<Range<usize>> {
    let mut start = word.end + separator_length(&text[word.end..])?;
    let before = String::from_utf8_lossy(&text[word.start.saturating_sub(REACH)..word.end]);
    let before = before.rsplit('\n').next()?;
    let mut label = Label::parse(before, valid_start(&text[word.clone()]), valid_start(&text[word.end..start]))?;
    let line = &text[start..text.len().min(start + super::LONGEST_SECRET)];
    let mut rest = valid_start(&line[..memchr::memchr(b'\n', line).unwrap_or(line.len())]);
    // `==`, `::`, or the next flag.
    if rest.starts_with(['=', ':']) || (rest.starts_with('-') && label.separator.trim_matches([' ', '\0']).is_empty()) {
        return None;
    }
    let quote = ["\\\"", "\"", "'", "b\"", "b'"].into_iter().find(|quote| rest.starts_with(quote)).unwrap_or_default();
    let scheme = ["bearer ", "basic ", "token "]
        .into_iter()
        .find(|scheme| rest[quote.len()..].get(..scheme.len()).is_some_and(|start| start.eq_ignore_ascii_case(scheme)));
    let skipped = quote.len() + scheme.map_or(0, str::len);
    start += skipped;
    rest = &rest[skipped..];
    let has_scheme = scheme.is_some() && letters(label.name).ends_with("authorization");
    if has_scheme {
        label.syntax = Syntax::Setting;
    }
    let quoted_length = rest.find(quote.trim_start_matches('b')).filter(|_| !quote.is_empty());
    let (value, after) = rest.split_at(quoted_length.unwrap_or_else(|| bare_length(rest, label.syntax)));
    let shortest = if label.separator == "\0" { 1 } else { 4 };
    if value.len() < shortest
        || value.contains('\0')
        || is_placeholder(value)
        || is_path(value)
        || is_among(ORDINARY_WORDS, value)
    {
        return None;
    }
    let is_secret = has_scheme
        || if quoted_length.is_some() {
            label.hides_quoted(value)
        } else {
            label.hides_bare(value, &after[..after.floor_char_boundary(REACH)])
        };
    is_secret.then(|| start..start + value.len())
}
