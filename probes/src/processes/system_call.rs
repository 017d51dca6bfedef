//! What each thread of a process is doing, as `/proc` shows it.

use super::Entry;

#[cfg(target_os = "linux")]
mod numbers {
    use nix::libc::{self, c_long};

    pub const READ: &[c_long] = &[libc::SYS_read];
    /// 55, 143 and 221 are fcntl, flock and fcntl64 in a 32-bit program. No 64-bit call waits under those numbers.
    pub const LOCK: &[c_long] = &[libc::SYS_flock, libc::SYS_fcntl, 55, 143, 221];
}
#[cfg(not(target_os = "linux"))]
mod numbers {
    pub const READ: &[nix::libc::c_long] = &[];
    pub const LOCK: &[nix::libc::c_long] = &[];
}

#[derive(Debug, PartialEq, Eq)]
pub enum SystemCall {
    /// The thread is on a processor, or waits for one.
    Running,
    Read {
        descriptor: i32,
    },
    /// `flock`, or `fcntl`, which also takes locks.
    Lock,
    Other,
}

impl SystemCall {
    fn parse(line: &str) -> Self {
        let mut fields = line.split_whitespace();
        let first = fields.next().unwrap_or_default();
        let descriptor = fields.next().and_then(|field| i32::from_str_radix(field.strip_prefix("0x")?, 16).ok());
        match (first.parse(), descriptor) {
            (Ok(number), Some(descriptor)) if numbers::READ.contains(&number) => Self::Read { descriptor },
            (Ok(number), _) if numbers::LOCK.contains(&number) => Self::Lock,
            _ if first == "running" => Self::Running,
            _ => Self::Other,
        }
    }
}

impl Entry {
    /// One for each thread. `None` for a thread that we are not allowed to see.
    pub fn system_calls(&self) -> impl Iterator<Item = Option<SystemCall>> {
        self.threads().map(|thread| Some(SystemCall::parse(&std::fs::read_to_string(thread.join("syscall")).ok()?)))
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;
    use nix::libc::{SYS_flock, SYS_read, SYS_write};

    #[test]
    fn a_line_is_read_by_its_call_number() {
        for (line, expected) in [
            ("running\n".to_owned(), SystemCall::Running),
            (format!("{SYS_read} 0x1a 0x7ffd2c 0x1\n"), SystemCall::Read { descriptor: 26 }),
            (format!("{SYS_flock} 0x3 0x2 0x0\n"), SystemCall::Lock),
            ("143 0x3 0x2 0x0\n".to_owned(), SystemCall::Lock),
            (format!("{SYS_write} 0x1 0x7ffd2c 0x1\n"), SystemCall::Other),
            ("-1 0x7ffd2c 0x55d1f0\n".to_owned(), SystemCall::Other),
        ] {
            assert_eq!(SystemCall::parse(&line), expected, "{line}");
        }
    }
}
