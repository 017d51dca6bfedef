//! Merges the frames of a screen into one document, in which a line that stays on the screen or moves along it is once.

/// How many lines that have left the screen may wait below a line that stays on it, such as a title.
const MOST_WAITING: usize = 2000;
/// Frames are aligned line by line only if that takes at most this many comparisons.
const MOST_COMPARED: usize = 1 << 20;

/// More lines than this that change together are a new page, even if only their numbers differ.
const STATUS_LINES: usize = 2;

struct Line {
    text: String,
    is_on_screen: bool,
    /// The line was there, with this text, at the last pause.
    is_resting: bool,
    is_given: bool,
}

#[derive(Default)]
pub struct History {
    lines: Vec<Line>,
    /// The last line that was given out had text, so an empty line may follow.
    is_after_text: bool,
    owes_empty_line: bool,
}

impl Line {
    fn new(text: &str) -> Self {
        Self { text: text.to_owned(), is_on_screen: true, is_resting: false, is_given: false }
    }
}

/// Whether `new` is `old` with more typed or streamed. A status line may also get another spinner, clock or ending.
fn is_revision(old: &str, new: &str, may_be_status: bool) -> bool {
    let words = |line: &str| line.chars().filter(|letter| letter.is_alphabetic()).collect::<String>();
    let has_same_words = || {
        let (old, new) = (words(old), words(new));
        !old.is_empty() && !new.is_empty() && (new.starts_with(&old) || old.starts_with(&new))
    };
    !old.is_empty() && new.starts_with(old) || may_be_status && has_same_words()
}

/// For each new line, the place of the equal old line in a longest common subsequence. Text counts for more than gaps.
fn align(old: &[&str], new: &[&str]) -> Vec<Option<usize>> {
    let compared = new.len().min(MOST_COMPARED / old.len().max(1));
    let weight = |line: &str| if line.contains(char::is_alphanumeric) { 8 } else { 1 };
    let mut best = vec![vec![0u32; compared + 1]; old.len() + 1];
    for row in (0..old.len()).rev() {
        for column in (0..compared).rev() {
            let matched = if old[row] == new[column] { best[row + 1][column + 1] + weight(old[row]) } else { 0 };
            best[row][column] = matched.max(best[row + 1][column]).max(best[row][column + 1]);
        }
    }
    let (mut places, mut row, mut column) = (vec![None; new.len()], 0, 0);
    while row < old.len() && column < compared {
        if old[row] == new[column] {
            places[column] = Some(row);
            (row, column) = (row + 1, column + 1);
        } else if best[row + 1][column] >= best[row][column + 1] {
            row += 1;
        } else {
            column += 1;
        }
    }
    places
}

impl History {
    /// `frame` is the lines that have scrolled off since the last frame, and then the screen.
    pub fn take_frame(&mut self, frame: &[&str], scrolled: usize) {
        // A screen that was only just cleared is most likely drawn again as it was.
        if frame.is_empty() {
            return;
        }
        let shown: Vec<usize> = (0..self.lines.len()).filter(|place| self.lines[*place].is_on_screen).collect();
        let old: Vec<&str> = shown.iter().map(|place| &*self.lines[*place].text).collect();
        let matches: Vec<_> = align(&old, frame).into_iter().map(|row| Some(shown[row?])).collect();
        let mut earlier = std::mem::take(&mut self.lines).into_iter().enumerate().peekable();
        let mut column = 0;
        while column <= frame.len() {
            // The new lines up to the next match go after the old lines up to that match, and replace those they revise.
            let next = (column..frame.len()).find(|next| matches[*next].is_some()).unwrap_or(frame.len());
            let bound = matches.get(next).copied().flatten().unwrap_or(usize::MAX);
            let mut new_lines: Vec<_> = frame[column..next].iter().map(|text| Line::new(text)).collect();
            let mut revised = vec![false; new_lines.len()];
            let gone: Vec<_> =
                std::iter::from_fn(|| earlier.next_if(|(place, _)| *place < bound)).map(|(_, line)| line).collect();
            let may_be_status =
                gone.iter().filter(|line| line.is_on_screen && !line.text.is_empty()).count() <= STATUS_LINES;
            for line in gone {
                let is_revised =
                    |place: &usize| !revised[*place] && is_revision(&line.text, &new_lines[*place].text, may_be_status);
                let revision = (0..new_lines.len()).filter(|_| line.is_on_screen).find(is_revised);
                if let Some(place) = revision {
                    revised[place] = true;
                } else if !line.is_on_screen || line.text.contains(char::is_alphanumeric) {
                    self.lines.push(Line { is_on_screen: false, ..line });
                }
            }
            new_lines.extend(earlier.next().map(|(_, matched)| matched));
            for (place, line) in (column..).zip(new_lines) {
                self.lines.push(Line { is_on_screen: place >= scrolled, ..line });
            }
            column = next + 1;
        }
    }

    /// The screen is gone, so no later frame continues it.
    pub fn close(&mut self) {
        self.lines.iter_mut().for_each(|line| line.is_on_screen = false);
    }

    /// Gives out the lines at the top that have left the screen.
    pub fn take_gone(&mut self) -> String {
        let gone = self.lines.iter().position(|line| line.is_on_screen).unwrap_or(self.lines.len());
        let length = gone.max(self.lines.len().saturating_sub(MOST_WAITING));
        self.give(|place, _| place < length)
    }

    /// Gives out the lines that have left the screen, or have not changed since the last call.
    pub fn take_resting(&mut self) -> String {
        let text = self.give(|_, line| line.is_resting || !line.is_on_screen);
        self.lines.iter_mut().for_each(|line| line.is_resting = true);
        text
    }

    /// Several empty lines in a row are given as one.
    fn give(&mut self, is_ready: impl Fn(usize, &Line) -> bool) -> String {
        let mut text = String::new();
        for (_, line) in
            self.lines.iter_mut().enumerate().filter(|(place, line)| !line.is_given && is_ready(*place, line))
        {
            line.is_given = true;
            if line.text.is_empty() {
                self.owes_empty_line = self.is_after_text;
            } else {
                text.extend(std::mem::take(&mut self.owes_empty_line).then_some('\n'));
                text.extend([&line.text, "\n"]);
                self.is_after_text = true;
            }
        }
        self.lines.retain(|line| line.is_on_screen || !line.is_given);
        text
    }
}
