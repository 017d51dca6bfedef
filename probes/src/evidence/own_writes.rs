//! Tells whether a run may have written the new part of its output file, which other programs may append to as well.

use std::fs::File;
use std::io::Seek;

pub struct OwnWrites {
    /// The run's descriptors for the file. Only a write through a descriptor moves its position.
    descriptors: Vec<File>,
    positions: Vec<Option<u64>>,
    bytes_written: Option<u64>,
}

fn positions(descriptors: &[File]) -> Vec<Option<u64>> {
    descriptors.iter().map(|mut descriptor| descriptor.stream_position().ok()).collect()
}

impl OwnWrites {
    pub fn new(descriptors: Vec<File>) -> Self {
        Self { positions: positions(&descriptors), descriptors, bytes_written: None }
    }

    /// Whether anything shows that the run wrote to the file since the last check. In doubt the answer is yes.
    ///
    /// A process may open the file again by name, which moves none of the descriptors. `count_bytes_written` covers
    /// that case: it gives the bytes that the run's processes have written to anything, if that is known.
    pub fn may_have_happened(&mut self, count_bytes_written: impl FnOnce() -> Option<u64>) -> bool {
        if std::mem::replace(&mut self.positions, positions(&self.descriptors)) != self.positions {
            return true;
        }
        let bytes_written = count_bytes_written();
        std::mem::replace(&mut self.bytes_written, bytes_written) != bytes_written || bytes_written.is_none()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::io::Write;

    #[test]
    fn a_write_is_another_programs_only_if_no_descriptor_moved_and_the_runs_processes_wrote_nothing() {
        let log = tempfile::NamedTempFile::new().unwrap();
        let [output, errors, neighbour] = [(); 3].map(|()| File::options().append(true).open(&log).unwrap());
        let mut writes = OwnWrites::new(vec![output.try_clone().unwrap(), errors.try_clone().unwrap()]);
        let mut is_own = |mut writer: &File, bytes_written| {
            writeln!(writer, "a line").unwrap();
            writes.may_have_happened(|| bytes_written)
        };
        assert!(is_own(&neighbour, Some(5)), "there is no earlier count to compare with");
        assert!(!is_own(&neighbour, Some(5)));
        assert!(is_own(&output, Some(5)));
        assert!(is_own(&errors, Some(5)));
        assert!(!is_own(&neighbour, Some(5)));
        for count in [Some(12), Some(3), None, None] {
            assert!(is_own(&neighbour, count), "{count:?}");
        }
    }
}
