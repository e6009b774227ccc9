//! What the daemon itself takes: time to start, CPU and memory at rest, and time for a scrape.

use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::thread::sleep;
use std::time::{Duration, Instant};

use kspan_tests::{Daemon, Running, bpf, kspan, stress};

use crate::contender::Contender;
use crate::sample;

const WINDOWS: u32 = 5;
const SCRAPES: u32 = 51;

pub fn measure(length: Duration, modes: Vec<Contender>) {
    for mode in modes {
        // A guest's start says little, and takes long.
        let starts = if std::env::var_os("KSPAN_GUEST_KERNEL").is_some() { 0 } else { WINDOWS };
        for _ in 0..starts {
            sample(mode, "start-ms", start_time(mode).as_secs_f64() * 1e3);
        }
        let daemon = Daemon::run(&[mode.flag()]);
        for _ in 0..WINDOWS {
            let started = Instant::now();
            let before = daemon.process.cpu_time();
            sleep(length);
            let used = daemon.process.cpu_time() - before;
            sample(mode, "cpu-percent", used.div_duration_f64(started.elapsed()) * 100.0);
        }
        for _ in 0..SCRAPES {
            let started = Instant::now();
            daemon.metrics();
            sample(mode, "scrape-ms", started.elapsed().as_secs_f64() * 1e3);
        }
        sample(mode, "resident-mb", stress::memory_bytes(&daemon.process, "VmRSS") as f64 / 1e6);
        sample(mode, "maps-mb", bpf::map_bytes(daemon.process.0.id()) as f64 / 1e6);
        let possible = std::fs::read_to_string("/sys/devices/system/cpu/possible").unwrap();
        let last: f64 = possible.trim().rsplit(['-', ',']).next().unwrap().parse().unwrap();
        sample(mode, "possible-cpus", last + 1.0);
    }
}

/// Until it says that its hooks are attached.
fn start_time(mode: Contender) -> Duration {
    let folder = tempfile::tempdir().unwrap();
    let mut command =
        kspan(&["run", mode.flag(), "--web.listen-address=127.0.0.1:0", "--state-dir"]);
    command.arg(folder.path()).stdout(Stdio::null()).stderr(Stdio::piped());
    let started = Instant::now();
    let mut process = Running::spawn(&mut command);
    let mut log = BufReader::new(process.0.stderr.take().unwrap()).lines();
    assert!(log.any(|line| line.unwrap().contains("watching for")), "kspan did not start");
    started.elapsed()
}
