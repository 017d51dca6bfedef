//! Finds which of a folder's transcripts a process writes, for a CLI that holds no file open and records no pid.
//!
//! Each transcript has a mark that only its writer has in memory. Nothing that is read from that memory is kept.

use crate::files::list;
use crate::processes::{Entry, is_portable, is_running};
use jiff::Timestamp;
use procfs_core::FromRead;
use procfs_core::process::{MMPermissions, MMapPath, MemoryMaps};
use regex::bytes::RegexSet;
use serde_json::Value;
use std::collections::HashMap;
use std::fs::{File, Metadata};
use std::io::{BufRead, BufReader, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

/// A search takes a few tenths of a second, so each transcript is searched for at most this many times.
const TRIES: u8 = 3;
const TRY_EVERY: Duration = Duration::from_secs(2);
const CHUNK: usize = 1 << 20;
const OVERLAP: usize = 128;

/// A transcript that may be the process's.
pub struct Candidate {
    pub conversation: String,
    pub mark: String,
    pub began: Option<Timestamp>,
}

pub struct MemorySearch {
    process_start: SystemTime,
    /// For each transcript: how many searches failed to find it, and its length at the last search.
    tries: HashMap<PathBuf, (u8, u64)>,
    next_try: Instant,
    has_found_any: bool,
}

/// The first row of a transcript.
pub fn header(file: &Path) -> Option<Value> {
    let line = BufReader::new(File::open(file).ok()?.take(CHUNK as u64)).lines().next()?.ok()?;
    serde_json::from_str(&line).ok()
}

impl MemorySearch {
    pub fn new(process: &Entry) -> Self {
        let process_start = SystemTime::now() - process.age();
        Self { process_start, tries: HashMap::new(), next_try: Instant::now(), has_found_any: false }
    }

    /// The transcripts that were written since the process began and are worth a search, each with its length.
    fn unsettled(&self, folder: &Path) -> impl Iterator<Item = (PathBuf, u64)> {
        list(folder).filter_map(|file| {
            let is_recent = |found: &Metadata| found.modified().is_ok_and(|at| at >= self.process_start);
            let length = file.metadata().ok().filter(|found| found.is_file() && is_recent(found))?.len();
            let is_settled = self.tries.get(&file).is_some_and(|(tries, known)| *tries >= TRIES || *known == length);
            (!is_settled).then_some((file, length))
        })
    }

    /// A transcript of `process` that has not been found before, with its conversation. `process` is `None` once it has ended.
    pub fn find(
        &mut self,
        folder: &Path,
        process: Option<&Entry>,
        describe: impl Fn(&Path) -> Option<Candidate>,
    ) -> Option<(PathBuf, String)> {
        let files: Vec<_> = self.unsettled(folder).collect();
        let is_untried = files.iter().any(|(file, _)| !self.tries.contains_key(file));
        if !is_untried && process.is_some() && Instant::now() < self.next_try {
            return None;
        }
        let mut candidates: Vec<_> =
            files.into_iter().filter_map(|(file, length)| Some((describe(&file)?, file, length))).collect();
        let began = candidates.first()?.0.began.and_then(|at| SystemTime::try_from(at).ok());
        let marks = RegexSet::new(candidates.iter().map(|(candidate, ..)| regex::escape(&candidate.mark))).ok()?;
        let index = match process.and_then(|process| search_memory(process, &marks)) {
            Some(found) => found,
            // Memory cannot be searched. If exactly one conversation began after the process did, take that one.
            None if !self.has_found_any && process.is_none_or(|process| is_portable() || !has_memory(process)) => {
                (candidates.len() == 1 && began >= Some(self.process_start)).then_some(0)
            }
            None => None,
        };
        self.next_try = Instant::now() + TRY_EVERY;
        for (position, (_, file, length)) in candidates.iter().enumerate() {
            let tries =
                if Some(position) == index { TRIES } else { self.tries.get(file).map_or(0, |(tries, _)| *tries) + 1 };
            self.tries.insert(file.clone(), (tries, *length));
        }
        let (candidate, file, _) = candidates.swap_remove(index?);
        self.has_found_any = true;
        Some((file, candidate.conversation))
    }
}

/// The index of the first mark found in the heap. `None` when the heap cannot be read.
#[expect(clippy::option_option, reason = "unreadable is not the same as absent")]
fn search_memory(process: &Entry, marks: &RegexSet) -> Option<Option<usize>> {
    let memory = File::open(process.detail("mem")?).ok()?;
    let regions = MemoryMaps::from_file(process.detail("maps")?).ok()?.into_iter();
    let heaps = regions.filter(|region| {
        region.perms.contains(MMPermissions::WRITE) && matches!(region.pathname, MMapPath::Heap | MMapPath::Anonymous)
    });
    let mut chunk = vec![0; CHUNK];
    for (start, end) in heaps.map(|region| region.address) {
        for address in (start..end).step_by(CHUNK - OVERLAP) {
            let wanted = usize::try_from(end - address).map_or(CHUNK, |rest| rest.min(CHUNK));
            let length = memory.read_at(&mut chunk[..wanted], address).unwrap_or(0);
            if marks.is_match(&chunk[..length]) {
                return Some(marks.matches(&chunk[..length]).iter().next());
            }
        }
    }
    has_memory(process).then_some(None)
}

/// An exiting process loses its memory, and its arguments with it, while it still counts as running.
fn has_memory(process: &Entry) -> bool {
    is_running(process.id) && !process.arguments().is_empty()
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;
    use std::process::{Command, Stdio};

    #[test]
    fn the_only_new_transcript_is_taken_from_a_process_that_is_exiting_and_not_from_one_that_lacks_its_mark() {
        // A large buffer makes the exit slow.
        let mut child = Command::new("dd").args(["if=/dev/zero", "bs=100M"]).stdout(Stdio::piped()).spawn().unwrap();
        child.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
        let (process, folder) = (Entry::read(child.id().cast_signed()).unwrap(), tempfile::tempdir().unwrap());
        let [mut while_running, mut while_exiting] = [(); 2].map(|()| MemorySearch::new(&process));
        File::create(folder.path().join("transcript")).unwrap().set_modified(SystemTime::now()).unwrap();
        let describe = |_: &Path| {
            Some(Candidate { conversation: "one".into(), mark: "not in memory".into(), began: Some(Timestamp::now()) })
        };
        assert_eq!(while_running.find(folder.path(), Some(&process), describe), None);
        child.kill().unwrap();
        while !process.arguments().is_empty() {
            std::thread::yield_now();
        }
        assert_eq!(while_exiting.find(folder.path(), Some(&process), describe).unwrap().1, "one");
        child.wait().unwrap();
    }
}
