//! Finds credentials by their shape: a vendor's prefix, or a place in a URL, header or command.
//!
//! The prefixes and the forms of webhook URLs are facts taken from the rules of gitleaks
//! (<https://github.com/gitleaks/gitleaks>). So is the method: one pass finds keywords, and a pattern is compiled and
//! run only for a line that has its keyword. That keeps compilation out of most runs' start.

use super::{Ranges, labelled};
use aho_corasick::{AhoCorasick, AhoCorasickKind};
use regex::bytes::{Captures, Regex};
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{LazyLock, OnceLock};

/// Each list of prefixes, with how many letters and digits must follow directly. Prefixes that also start ordinary
/// names need many.
const PREFIXES: [(&str, usize); 3] = [
    (
        "sk- sk_live_ sk_test_ sk_prod_ rk_live_ rk_test_ whsec_ ghp_ gho_ ghu_ ghs_ ghr_ github_pat_ glpat- glptt- \
         gldt- glrt- glcbt- gloas- glsa_ xoxa- xoxb- xoxe- xoxp- xoxr- xoxs- xapp- AIza GOCSPX- ya29. eyJ ops_eyJ \
         AGE-SECRET-KEY-1 pypi-AgE dop_v1_ doo_v1_ dor_v1_ dckr_pat_ dp.pt. hvs. hvb. lin_api_ pscale_ PMAK- HRKU- \
         shpat_ shpss_ sntrys_ sntryu_ tskey- xkeysib- sha256~",
        0,
    ),
    ("AKIA ASIA SG.", 16),
    ("hf_ npm_ gsk_ xai- pplx- dapi glc_ ntn_ pul- rubygems_ AKCp ABSK fm2_", 30),
];

struct Rule {
    /// In any case, with commas between.
    keywords: &'static str,
    /// `SEP` is a space, or the NUL between two arguments. `WORD` is one argument, and `ARGUMENTS` any number of them.
    /// The last group that matches is the secret.
    pattern: &'static str,
}

const RULES: [Rule; 8] = [
    Rule {
        keywords: "://",
        pattern: r#"
              :// [^/\s\x00:@"'\[]* : ( \d* [^/\s\x00\d"'] [^\s\x00"']* | \d+ ) @
            | :// ( [\w.~%-]{16,} ) @
            | (?: hooks\.slack\.com / (?: services | workflows | triggers ) | discord(?:app)?\.com/api/webhooks
                | webhook\.office\.com/webhookb2 | hc-ping\.com ) / ( [\w/@-]+ )"#,
    },
    Rule {
        keywords: "?key=,&key=,sig=,signature=",
        pattern: r#"[?&] (?: key | sig | (?i: [\w-]* signature ) ) = ( [^\s\x00"'&]+ )"#,
    },
    // A Telegram bot's token.
    Rule { keywords: ":AA", pattern: r"\d{6}: ( AA [\w-]{30,} )" },
    Rule {
        keywords: "cookie:,bearer ",
        pattern: r#"(?i: cookie ) :\x20 ( [\w.-]+ = [^\r\n\x00"']+ )
            | Bearer\x20 ( [\w.~+/=-]{20,} | [a-zA-Z._-]* \d [\w.~+/=-]{5,} | [a-zA-Z._-]{6,} \d [\w.~+/=-]* )"#,
    },
    Rule {
        keywords: "-u ,-u\0,--user,-proxy-user",
        pattern: r#"
              (?: docker | podman ) SEP (?: run | exec ) (?: SEP -[\w-]+ )* SEP (?: -u | --user )
            | (?: ^ | SEP ) (?: -u | --user | --proxy-user ) (?: SEP | = ) ["']? [\w.@-]+ : ( \d* [^\s\x00"'\d/] [^\s\x00"']* )
            | smbclient ARGUMENTS -U SEP [\w\\/.-]+ % WORD"#,
    },
    Rule {
        keywords: "mysql,mariadb,sshpass,7z,rar ,rar\0",
        pattern: r"\b (?: mysql[a-z]* | mariadb[a-z-]* | 7z[az]? | (?:un)?rar ) ARGUMENTS -p WORD
            | sshpass (?: SEP -v )? SEP -p SEP? WORD",
    },
    Rule {
        keywords: "-cli,login,mongo,sqlcmd,zip ,zip\0,ldap,mosquitto_,htpasswd",
        pattern: r"\b (?: (?: redis | valkey ) -cli ARGUMENTS -a
              | (?: (?: docker | podman | registry | az | oc | cf ) SEP login | mongo(?: sh | dump | restore | export | import )? )
                ARGUMENTS -p
              | (?: sqlcmd | (?:un)?zip | mosquitto_[ps]ub ) ARGUMENTS -P
              | ldap[a-z]+ ARGUMENTS -w
              | htpasswd SEP -[a-zA-Z]* (?: nb | bn ) [a-zA-Z]* SEP [^\s\x00]+
              | htpasswd SEP -[a-zA-Z]* b [a-zA-Z]* SEP [^\s\x00]+ SEP [^\s\x00]+ ) SEP WORD",
    },
    // OpenSSL, SQL, `.netrc`, XML and the AWS CLI.
    Rule {
        keywords: "pass:,identified ,password ',login ,password>,configure",
        pattern: r"
              -pass(?: in | out | word )? SEP pass: WORD
            | (?: (?i: identified \x20 (?: with \x20 \w+ \x20 )? by | (?: with | encrypted | login ) \x20 password ) | PASSWORD )
              \x20 ' ( [^'\n\x00]+ ) '
            | (?: machine \x20+ \S+ | default ) \x20+ login \x20+ \S+ \x20+ password \x20+ WORD
            | < (?i: password ) > ( [^<\s\x00]+ ) </
            | configure SEP set SEP aws_(?: secret_access_key | session_token ) SEP WORD",
    },
];

impl Rule {
    fn compile(&self) -> Regex {
        let pattern = self
            .pattern
            .replace("ARGUMENTS", r"(?: SEP+ [^\s\x00|;&]+ )*? SEP+")
            .replace(
                "WORD",
                r#"(?: '( [^'\n\x00]+ )' | \\?"( [^"\\\n\x00]+ )\\?" | ( [^\s\x00\x1b"'`\\-] [^\s\x00"'`\\]* ) )"#,
            )
            .replace("SEP", r"[\x20\x00]");
        Regex::new(&format!("(?x-u){pattern}")).expect("the pattern is valid")
    }
}

fn last_group(groups: &Captures<'_>) -> Option<Range<usize>> {
    let secret = groups.iter().skip(1).flatten().last()?;
    (!labelled::is_placeholder(&String::from_utf8_lossy(secret.as_bytes()))).then(|| secret.range())
}

enum Keyword {
    Prefix { prefix: &'static str, alphanumerics: usize },
    Label,
    OfRule(usize),
}

fn keywords(kind: AhoCorasickKind) -> (AhoCorasick, Vec<Keyword>) {
    let prefixes = PREFIXES.into_iter().flat_map(|(prefixes, alphanumerics)| {
        prefixes.split(' ').map(move |prefix| (prefix, Keyword::Prefix { prefix, alphanumerics }))
    });
    let labels = labelled::LAST_WORDS.split(' ').map(|word| (word, Keyword::Label));
    let of_rules = RULES.iter().enumerate();
    let of_rules =
        of_rules.flat_map(|(index, rule)| rule.keywords.split(',').map(move |word| (word, Keyword::OfRule(index))));
    let (words, keywords): (Vec<_>, _) = prefixes.chain(labels).chain(of_rules).unzip();
    let searcher = AhoCorasick::builder().ascii_case_insensitive(true).kind(Some(kind)).build(words);
    (searcher.expect("the keywords are few"), keywords)
}

/// A DFA searches faster, but building it would slow every run's start, when only short texts are redacted.
const LONG_TEXT: usize = 16 << 10;
/// The DFA is also built once this many bytes of short texts have been searched, as in `scan`.
const MUCH_TEXT: usize = 4 << 20;
static FOR_SHORT_TEXT: LazyLock<(AhoCorasick, Vec<Keyword>)> =
    LazyLock::new(|| keywords(AhoCorasickKind::NoncontiguousNFA));
static FOR_LONG_TEXT: LazyLock<(AhoCorasick, Vec<Keyword>)> = LazyLock::new(|| keywords(AhoCorasickKind::DFA));
static COMPILED: [OnceLock<Regex>; RULES.len()] = [const { OnceLock::new() }; RULES.len()];

/// The token that starts at `start`, if what follows its prefix is more than a few words.
fn prefixed_token(text: &[u8], start: usize, prefix: &str, alphanumerics: usize) -> Option<Range<usize>> {
    let (before, token) = text.split_at(start);
    let rest = token.strip_prefix(prefix.as_bytes())?;
    let is_inside_word = before.last().is_some_and(|byte| byte.is_ascii_alphanumeric() || *byte == b'_');
    // `\n` in JSON ends a word, and a data URL that starts like a JWT is a source map.
    if (is_inside_word && !before.ends_with(br"\n")) || before.ends_with(b"base64,") {
        return None;
    }
    let is_base64 = matches!(prefix, "ABSK" | "fm2_" | "glc_" | "sntrys_" | "ops_eyJ");
    let belongs =
        |byte: &&u8| byte.is_ascii_alphanumeric() || b"_.-".contains(byte) || (is_base64 && b"+/=".contains(byte));
    let rest = &rest[..rest.iter().take(super::LONGEST_SECRET).take_while(belongs).count()];
    let rest = rest.strip_suffix(b".").unwrap_or(rest);
    let runs = || rest.split(|byte| b"_.-".contains(byte)).map(<[u8]>::len);
    let is_token = rest.len() >= 16
        && runs().next() >= Some(alphanumerics)
        && (rest.iter().any(u8::is_ascii_digit) || (prefix != "SG." && runs().max() >= Some(16)));
    is_token.then(|| start..start + prefix.len() + rest.len())
}

pub fn find(text: &[u8], found: &mut Ranges) {
    static SEARCHED: AtomicUsize = AtomicUsize::new(0);
    let is_little = text.len() < LONG_TEXT && SEARCHED.fetch_add(text.len(), Relaxed) < MUCH_TEXT;
    let (searcher, keywords) = if is_little { &*FOR_SHORT_TEXT } else { &*FOR_LONG_TEXT };
    let mut line = 0..0;
    let mut has_run = [false; RULES.len()];
    for hit in searcher.find_overlapping_iter(text) {
        match keywords[hit.pattern()] {
            Keyword::Prefix { prefix, alphanumerics } => {
                found.extend(prefixed_token(text, hit.start(), prefix, alphanumerics));
            }
            Keyword::Label => found.extend(labelled::secret_after(text, hit.range())),
            Keyword::OfRule(index) => {
                if hit.start() >= line.end {
                    let start = memchr::memrchr(b'\n', &text[..hit.start()]).map_or(0, |at| at + 1);
                    line = start..memchr::memchr(b'\n', &text[start..]).map_or(text.len(), |at| start + at);
                    has_run.fill(false);
                }
                if !std::mem::replace(&mut has_run[index], true) {
                    let secrets = find_in_line(index, &text[line.clone()]);
                    found.extend(secrets.map(|secret| line.start + secret.start..line.start + secret.end));
                }
            }
        }
    }
}

fn find_in_line(index: usize, line: &[u8]) -> impl Iterator<Item = Range<usize>> {
    let pattern = COMPILED[index].get_or_init(|| RULES[index].compile());
    pattern.captures_iter(line).filter_map(|groups| last_group(&groups))
}
