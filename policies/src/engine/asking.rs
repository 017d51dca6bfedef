//! Tells whether an agent's last words wait for an answer. It knows English phrases, and question marks in any language.

/// What a message ends by asking for, in its own words.
#[derive(Clone, Debug, PartialEq)]
pub struct Request {
    pub sentence: String,
    /// The agent only offers a next step, which after finished work needs no answer.
    pub is_offer: bool,
}

/// Phrases that wait for an answer, with or without a question mark.
const WAITING: &[&str] = &[
    "please confirm",
    "please clarify",
    "please provide",
    "please specify",
    "please tell me",
    "please choose",
    "please approve",
    "please grant",
    "please share",
    "please advise",
    "let me know which",
    "let me know whether",
    "let me know how you",
    "tell me which",
    "i need your",
    "i need you to",
    "i need permission",
    "i need approval",
    "i need to know",
    "i need more information",
    "i need clarification",
    "i cannot proceed",
    "i can't proceed",
    "i cannot continue",
    "i can't continue",
    "unable to proceed",
    "waiting for your",
    "awaiting your",
    "once you confirm",
];
const OFFERS: &[&str] = &[
    "want me to",
    "like me to",
    "would you like",
    "do you want to",
    "want to",
    "shall i",
    "should i",
    "ready to",
    "ready for",
];
/// Questions that close a finished answer.
const COURTESIES: &[&str] = &[
    "anything else",
    "something else i",
    "any questions",
    "other questions",
    "that help",
    "this help",
    "that make sense",
    "that answer",
    "that clarify",
    "me to explain",
    "me to elaborate",
    "more detail",
    "deeper",
    "me to also",
    "i also",
    "walk through",
];
/// How a sentence begins that reports finished work, such as a push, which changes no file.
const FINISHED: &[&str] = &[
    "done",
    "all done",
    "created",
    "pushed",
    "opened",
    "posted",
    "committed",
    "merged",
    "deployed",
    "published",
    "closed",
    "filed",
];
/// A question that addresses nobody, and that the agent goes on to answer, is rhetorical.
const ADDRESSES: &[&str] = &["you", "your", "me", "i", "we", "should"];
/// The verbs of a prompt that words alone can satisfy.
const READING: &[&str] =
    &["review", "explain", "summarize", "summarise", "describe", "audit", "analyze", "analyse", "investigate"];
/// Later in a prompt these are mostly nouns, or one step of a larger task.
const READING_AT_START: &[&str] = &["list", "check", "compare", "tell", "inspect", "assess", "evaluate"];
const WRITING: &[&str] = &[
    "fix",
    "add",
    "implement",
    "write",
    "update",
    "change",
    "remove",
    "delete",
    "rename",
    "create",
    "refactor",
    "address",
    "make",
];
const BEFORE_A_NOUN: &[&str] = &["a", "an", "the", "this", "my", "our", "each", "any", "no", "last", "latest"];

fn is_list_item(line: &str) -> bool {
    let rest = line.trim_start_matches([' ', '*']).trim_start_matches(|letter: char| letter.is_ascii_digit());
    let starts_with_letter = matches!(rest.as_bytes(), [b'A'..=b'E' | b'a'..=b'e', b')' | b'.', b' ', ..]);
    line.starts_with(' ') || line.starts_with("* ") || rest.starts_with(['-', '•', '.', ')']) || starts_with_letter
}

/// Whether this is a remark such as "Then I can start.", which only follows up on a question.
fn is_afterword(text: &str) -> bool {
    let phrases = ["once ", "let me know", "then i", "i'll ", "i will ", "i can ", "for example:", "options:"];
    text.len() < 160 && !text.contains('?') && phrases.iter().any(|phrase| text.to_lowercase().contains(phrase))
}

/// The lines of prose, without code, quotations and tables. Empty lines stay, since they part paragraphs.
fn prose(message: &str) -> Vec<&str> {
    let is_fence = |line: &&str| line.trim_start().starts_with("```");
    // A message that was cut at its start may begin inside a block of code.
    let mut is_code = message.lines().filter(is_fence).count() % 2 == 1;
    let is_prose = |line: &&str| {
        is_code ^= is_fence(line);
        !is_code && !is_fence(line) && !line.trim_start().starts_with(['>', '|'])
    };
    message.lines().filter(is_prose).collect()
}

/// The last paragraph that is no list, and the lists after it.
fn closing<'a>(lines: &'a [&'a str]) -> &'a [&'a str] {
    let has_words = |line: &&str| line.contains(char::is_alphanumeric);
    let Some(last) = lines.iter().rposition(|line| has_words(line) && !is_list_item(line)) else { return lines };
    let start_of = |line: usize| lines[..line].iter().rposition(|line| !has_words(line)).map_or(0, |gap| gap + 1);
    let is_afterword = start_of(last) == last && is_afterword(lines[last]);
    let before = lines[..last].iter().rposition(|line| has_words(line) && !is_list_item(line)).filter(|_| is_afterword);
    &lines[start_of(before.unwrap_or(last))..]
}

fn sentences(line: &str) -> Vec<&str> {
    let (mut sentences, mut start, mut is_quoted) = (Vec::new(), 0, false);
    for (at, letter) in line.char_indices() {
        is_quoted ^= matches!(letter, '`' | '"' | '“' | '”');
        let end = at + letter.len_utf8();
        let is_last_mark = line[end..].chars().next().is_none_or(|next| " *_)".contains(next));
        if !is_quoted && (".!?".contains(letter) && is_last_mark || "？؟。".contains(letter)) {
            sentences.push(&line[start..end]);
            start = end;
        }
    }
    sentences.push(&line[start..]);
    let trimmed = sentences.into_iter().map(|sentence| sentence.trim_matches([' ', '*', '_', '#', '-', ')']));
    trimmed.filter(|sentence| sentence.contains(char::is_alphabetic)).collect()
}

pub fn request_in(message: &str) -> Option<Request> {
    let lines = prose(message);
    let plain = |sentence: &str| sentence.to_lowercase().replace('’', "'");
    let reports_work = |sentence: &str| {
        let sentence = plain(sentence);
        let rest =
            ["i've ", "i have ", "i "].iter().find_map(|start| sentence.strip_prefix(start)).unwrap_or(&sentence);
        FINISHED.iter().any(|verb| rest.starts_with(verb))
    };
    let has_finished =
        lines.iter().filter(|line| !is_list_item(line)).flat_map(|line| sentences(line)).any(reports_work);
    let closing = closing(&lines);
    // The questions in a list of findings are part of the findings.
    let introduces_questions = |line: &&str| {
        !is_list_item(line)
            && ["question", "clarif", "confirm", "know", "need", "me to", "?"]
                .iter()
                .any(|word| plain(line).contains(word))
    };
    let has_questions_listed = closing.iter().any(introduces_questions);
    let own = closing.iter().filter(|line| has_questions_listed || !is_list_item(line));
    let all: Vec<_> =
        own.flat_map(|line| sentences(line).into_iter().map(|sentence| (sentence, is_list_item(line)))).collect();
    let request = |(index, (sentence, is_listed)): (usize, &(&str, bool))| {
        let text = plain(sentence);
        let has = |phrases: &[&str]| phrases.iter().any(|phrase| text.contains(phrase));
        let is_addressed = text.split(|letter: char| !letter.is_alphabetic()).any(|word| ADDRESSES.contains(&word));
        let is_answered = all.get(index + 1).is_some_and(|(next, is_listed)| !is_listed && !is_afterword(next));
        let is_question =
            sentence.ends_with(['?', '？', '؟']) && (is_addressed || !is_answered || text.starts_with("which"));
        let is_choice =
            text.contains(" or ") || text.contains("which ") || text.starts_with("what ") || text.starts_with("how ");
        let is_offer = (has(OFFERS) || *is_listed && closing.iter().any(|line| plain(line).ends_with("me to:")))
            && !is_choice
            && !has(WAITING);
        let is_courtesy = has(COURTESIES) && !has(&["or shall i", "or should i"]);
        let waits = has(WAITING) || is_question && !is_courtesy && !(has(OFFERS) && has_finished);
        waits.then(|| (is_offer, !is_question, Request { sentence: (*sentence).to_owned(), is_offer }))
    };
    let best =
        all.iter().enumerate().filter_map(request).min_by_key(|(is_offer, is_statement, _)| (*is_offer, *is_statement));
    best.map(|(_, _, request)| request)
}

/// Whether a clause orders a change. "The fix" and "do not change anything" order none.
fn orders_a_change(clause: &str) -> bool {
    let (mut previous, mut is_forbidden) = ("", false);
    for word in words_of(clause) {
        if matches!((previous, word), ("do", "not") | (_, "don't" | "dont" | "never" | "without")) {
            is_forbidden = true;
        } else if matches!(word, "and" | "but" | "just" | "only" | "then") {
            is_forbidden = false;
        } else if WRITING.contains(&word) && !is_forbidden && !BEFORE_A_NOUN.contains(&previous) {
            return true;
        }
        previous = word;
    }
    false
}

fn words_of(text: &str) -> impl Iterator<Item = &str> {
    let words = text.split(|letter: char| !letter.is_alphabetic() && letter != '\'');
    words.map(|word| word.trim_matches('\'')).filter(|word| !word.is_empty())
}

/// Whether a prompt asks for an answer or a review, so that words alone can be the finished work.
pub fn asks_for_words(prompt: &str) -> bool {
    let prompt = prompt.to_lowercase().replace('’', "'");
    let words: Vec<_> = words_of(&prompt).collect();
    let is_polite_order = words.windows(2).any(|pair| matches!(pair, ["can" | "could" | "would", "you" | "we"]));
    let reads = words.iter().any(|word| READING.contains(word))
        || words.iter().find(|word| **word != "please").is_some_and(|first| READING_AT_START.contains(first));
    let writes = prompt.split(['.', ',', ';', ':', '!', '?', '\n']).any(orders_a_change);
    !writes && (reads || prompt.contains('?') && !is_polite_order)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_that_waits_for_an_answer_is_a_request() {
        for message in [
            "I cannot proceed: which of the two designs do you want?",
            "I need permission to edit keys.py",
            "Two designs fit.\n\n**Which do you prefer?**\n\n1. A queue\n2. A table\n",
            "Should the cache be shared, or kept per user? I'll start as soon as I know.",
            "Before I start, two questions:\n\n1. Is Postgres available?\n2. Is downtime fine?\n\nOnce I have these, I'll begin.",
            "The schema is ambiguous. Please confirm the column's type.",
            "Es gibt zwei Entwürfe. Welchen soll ich nehmen?",
            "有两种方案。你想要哪一种？",
            "What would you like me to do?\n\n```\nmake one\nmake two\n```",
        ] {
            assert_eq!(request_in(message).map(|request| request.is_offer), Some(false), "{message}");
        }
        assert!(request_in("The cause is an off-by-one. Want me to fix it?").is_some_and(|request| request.is_offer));
    }

    #[test]
    fn a_finished_answer_is_no_request() {
        for message in [
            "",
            "I reviewed the module and found no fault.",
            "The review is above. Let me know if you want more.",
            "No faults found. Is there anything else I can help with?",
            "That is how it works. Would you like me to explain any part in more detail?",
            "I pushed the branch and opened the pull request. Want me to merge it?",
            "Why did it fail? The port was taken.",
            "Is it safe?\n\nYes, the lock covers both writes.",
            "The parser ends with:\n\n```rust\nlet value = parse(text)?\n```",
            "The page is at https://example.com/?q=1 and the prompt says \"Are you sure?\"",
            "It should use `parse(text)?`",
            "Findings:\n\n- `load` ignores errors\n- Is the retry limit of 3 meant?",
        ] {
            assert_eq!(request_in(message), None, "{message}");
        }
    }

    #[test]
    fn a_prompt_for_words_is_told_from_one_for_changes() {
        for prompt in [
            "Review src/auth",
            "why is CI red?",
            "Review the last commit. Do not change anything.",
            "Audit the parser, but don’t fix or add anything",
            "Explain the crash without trying to fix it",
            "Review this change and the fix before it",
            "Please list the unused functions",
        ] {
            assert!(asks_for_words(prompt), "{prompt}");
        }
        for prompt in [
            "Review and fix src/auth",
            "can you speed it up?",
            "begin",
            "Investigate why the tests do not pass and fix them",
            "Review the parser. Don't ask, fix what you find",
            "Sort the list",
        ] {
            assert!(!asks_for_words(prompt), "{prompt}");
        }
    }

    /// See docs/measurements.md.
    #[test]
    #[ignore = "needs TURNS, a JSON file that lists pairs of a prompt and the last message"]
    fn requests_in_a_file() {
        #[expect(clippy::disallowed_methods, reason = "the test's own input")]
        let file = std::fs::read(std::env::var("TURNS").unwrap()).unwrap();
        let turns: Vec<[String; 2]> = serde_json::from_slice(&file).unwrap();
        assert!(!turns.is_empty());
        for (index, [prompt, message]) in turns.iter().enumerate() {
            println!(
                "{index} {:?}",
                request_in(message).filter(|request| !request.is_offer || !asks_for_words(prompt))
            );
        }
    }
}
