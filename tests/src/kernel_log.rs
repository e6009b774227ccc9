//! What the kernel logs during a scenario.

use std::fs::{self, File};
use std::io::{ErrorKind, Read, Seek, SeekFrom};
use std::os::unix::fs::OpenOptionsExt;

const WARNING: u32 = 4;
/// The kernel's remarks on time that it lost to an injected stall or to the emulator, and on what
/// stress-ng does on purpose.
const EXPECTED: [&str; 7] = [
    "Memory failure:",
    "LOCK_MAND",
    "hrtimer: interrupt took",
    "hogged CPU for",
    "clocksource: Long readout interval",
    "sched: DL replenish lagged",
    "sched: RT throttling activated",
];

pub struct KernelLog {
    device: File,
    taint: String,
    /// Each entry so far, with its level.
    entries: Vec<(u32, String)>,
}

fn taint() -> String {
    fs::read_to_string("/proc/sys/kernel/tainted").unwrap()
}

impl KernelLog {
    pub fn from_now() -> Self {
        let mut device =
            File::options().read(true).custom_flags(libc::O_NONBLOCK).open("/dev/kmsg").unwrap();
        device.seek(SeekFrom::End(0)).unwrap();
        Self { device, taint: taint(), entries: Vec::new() }
    }

    /// From the boot on, and so with whatever the kernel said before any test ran.
    pub fn from_boot() -> Self {
        let mut log = Self::from_now();
        log.device.seek(SeekFrom::Start(0)).unwrap();
        log
    }

    /// Everything so far, with the level of each line.
    pub fn text(&mut self) -> String {
        let mut buffer = [0; 8192];
        loop {
            let entry = match self.device.read(&mut buffer) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                length => String::from_utf8_lossy(&buffer[..length.expect("the log overflowed")]),
            };
            let (header, message) = entry.split_once(';').unwrap();
            let priority: u32 = header.split(',').next().unwrap().parse().unwrap();
            self.entries.push((priority % 8, message.trim_end().to_owned()));
        }
        self.entries.iter().map(|(level, message)| format!("<{level}> {message}\n")).collect()
    }

    #[track_caller]
    pub fn assert_clean(mut self) {
        self.text();
        self.entries.retain(|(level, message)| {
            *level <= WARNING && !EXPECTED.iter().any(|remark| message.contains(remark))
        });
        assert!(self.entries.is_empty(), "the kernel complained: {:#?}", self.entries);
        assert_eq!(taint(), self.taint, "the kernel became tainted");
    }
}
