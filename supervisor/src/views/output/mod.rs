//! Turns a run's log into text that a person can read.
//!
//! Output that is written line by line keeps its bytes, apart from terminal control and the earlier states of a progress
//! bar. Output that moves the cursor between lines is played on a virtual screen.

mod history;
mod screen;

use loopwarden_probes::escapes;
use screen::VirtualScreen;

/// A line with no end is printed once it is this long, so that following a log takes bounded memory.
const LONGEST_HELD: usize = 1 << 20;

/// The whole of a log, or its end.
pub fn readable(log: &[u8]) -> String {
    let mut renderer = Renderer::default();
    String::from_utf8_lossy(&[renderer.push(log), renderer.finish()].concat()).into_owned()
}

#[derive(Default)]
pub struct Renderer {
    screen: Option<VirtualScreen>,
    /// The last line, until it ends.
    unfinished: Vec<u8>,
    /// The text of that line at the last pause, and the text that has been given out for it.
    seen: Vec<u8>,
    given: Vec<u8>,
}

impl Renderer {
    /// Returns the text that these bytes complete.
    pub fn push(&mut self, bytes: &[u8]) -> Vec<u8> {
        self.unfinished.extend(bytes);
        let mut text = Vec::new();
        if self.screen.is_none() && screen::is_needed_for(&self.unfinished) {
            text.extend((!std::mem::take(&mut self.given).is_empty()).then_some(b'\n'));
            self.screen = Some(VirtualScreen::default());
        }
        if let Some(screen) = &mut self.screen {
            text.extend(screen.push(&mut self.unfinished));
            return text;
        }
        let last_line_end = self.unfinished.iter().rposition(|byte| *byte == b'\n').map(|place| place + 1);
        let Some(length) = last_line_end.or(Some(self.unfinished.len()).filter(|length| *length > LONGEST_HELD)) else {
            return text;
        };
        let rest = self.unfinished.split_off(length);
        let lines = escapes::last_drawn(&std::mem::replace(&mut self.unfinished, rest));
        self.not_yet_given(&lines)
    }

    /// Returns unfinished text that is as it was at the last pause, such as a prompt. Call it at intervals.
    pub fn pause(&mut self) -> Vec<u8> {
        if let Some(screen) = &mut self.screen {
            return screen.pause();
        }
        let line = escapes::last_drawn(&self.unfinished);
        if std::mem::replace(&mut self.seen, line.clone()) != line {
            return Vec::new();
        }
        let text = self.not_yet_given(&line);
        self.given = line;
        text
    }

    pub fn finish(&mut self) -> Vec<u8> {
        match &mut self.screen {
            Some(screen) => screen.finish(),
            None => self.not_yet_given(&escapes::last_drawn(&self.unfinished)),
        }
    }

    /// The rest of text whose start has been given out. If that line was redrawn since, it is repeated below.
    fn not_yet_given(&mut self, text: &[u8]) -> Vec<u8> {
        let given = std::mem::take(&mut self.given);
        text.strip_prefix(&given[..]).map_or_else(|| [b"\n", text].concat(), <[u8]>::to_vec)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn plain_output_keeps_its_tabs_and_long_lines() {
        let log = format!("a\tb\n\n{}\nno line end", "x".repeat(5000));
        assert_eq!(readable(log.as_bytes()), log);
    }

    #[test]
    fn redrawn_lines_are_shown_once_and_words_keep_their_spaces() {
        for (log, expected) in [
            ("pull\na 1%\nb 1%\n\x1b[2A\x1b[2Ka done\n\x1b[2Kb done\nend\n", "pull\na done\nb done\nend\n"),
            ("⏸\x1b[3Gmanual\x1b[10Gmode\r\n\x1b[1A\x1b[15Gon\r\n", "⏸ manual mode on\n"),
            ("\x1b[?1049h\x1b[3;1Hbelow\x1b[1;1Htop\x1b[1;6Hright\x1b[?1049lbye\r\n", "top  right\n\nbelow\nbye\n"),
            ("first page\r\n\x1b[H\x1b[2Janother one\r\n", "first page\nanother one\n"),
        ] {
            assert_eq!(readable(log.as_bytes()), expected, "{log:?}");
        }
    }

    #[test]
    fn what_a_full_screen_program_scrolled_away_is_kept_in_order_under_one_header() {
        let words = ["one", "two", "three", "four", "five", "six"];
        let frame = |(second, shown): (usize, &[&str])| {
            let rows = ["Title", shown[0], shown[1], shown[2], &format!("Working ({second}s)")];
            (1..)
                .zip(rows)
                .fold("\x1b[?2026h".to_owned(), |frame, (row, text)| format!("{frame}\x1b[{row};1H{text}\x1b[K"))
                + "\x1b[?2026l"
        };
        let log = "\x1b[?1049h".to_owned() + &words.windows(3).enumerate().map(frame).collect::<String>();
        assert_eq!(readable(log.as_bytes()), format!("Title\n{}\nWorking (3s)\n", words.join("\n")));
    }

    #[test]
    fn a_page_is_not_taken_for_a_revision_of_the_page_before() {
        assert_eq!(readable(b"\x1b[Hitem 1\nitem 2\nitem 3\x1b[Hitem 4\nitem 5\nitem 6").lines().count(), 6);
    }

    #[test]
    fn a_long_log_on_a_screen_loses_no_line_however_it_is_cut() {
        let lines: String = (0..300).map(|line| format!("line {}\n", line / 7)).collect::<Vec<_>>().concat();
        let log = format!("\x1b[H{lines}");
        assert_eq!(readable(log.as_bytes()), lines);
        let mut renderer = Renderer::default();
        let followed: Vec<_> = log.as_bytes().chunks(2).flat_map(|chunk| renderer.push(chunk)).collect();
        assert_eq!([followed, renderer.finish()].concat(), lines.as_bytes());
    }

    #[test]
    fn a_secret_that_was_drawn_in_pieces_is_redacted() {
        assert!(!readable(b"\x1b[2;10Hhunter22@example.com\x1b[2;1Hhttp://a:").contains("hunter22"));
    }

    #[test]
    fn a_follower_sees_a_prompt_once_it_rests_and_never_twice() {
        let mut renderer = Renderer::default();
        let given =
            [renderer.push(b"Name? "), renderer.pause(), renderer.pause(), renderer.pause(), renderer.push(b"Ann\n")];
        assert_eq!(given.map(|text| String::from_utf8(text).unwrap()), ["", "", "Name? ", "", "Ann\n"]);
    }
}
