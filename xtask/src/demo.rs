//! `cargo xtask demo`: one long syscall, on a kernel that reports it and on one that does not.

use std::fs;
use std::io::{self, Write};

use anyhow::{Context, Result, ensure};

use crate::binaries::Binaries;
use crate::guest::Guest;
use crate::kernel::{Kernel, Model};
use crate::{files, workspace};

/// With this threshold, the kernel and kspan both call 2 s a lockup.
const SCRIPT: &str = r#"
    cd "$KSPAN_GUEST_SHARE"
    modprobe algif_hash
    modprobe -q sha512 || true
    echo 1 > /proc/sys/kernel/watchdog_thresh
    echo 1 > /proc/sys/kernel/printk
    "$KSPAN_BIN" trace --comm hash --output kspan -- "$KSPAN_WORKLOAD" hash 800 --name hash > log 2>&1
    dmesg -t > dmesg
    uname -r > release
"#;

/// What was said in one guest.
struct Outcome {
    title: String,
    soft_lockups: Vec<String>,
    /// kspan's report of the lockup, from while it was still running.
    lockup: String,
    length: String,
}

pub fn run() -> Result<()> {
    let binaries = Binaries::native()?;
    let before = hash_in_guest(&binaries, "6.1", Model::None)?;
    let now = hash_in_guest(&binaries, "7.x", Model::Lazy)?;

    let mut out = io::stdout().lock();
    writeln!(out, "\nOne sendmsg hashes 800 MiB, with kernel.watchdog_thresh=1.\n")?;
    let mut row = |label: &str, cell: fn(&Outcome) -> String| {
        writeln!(out, "{label:<18}{:<30}{}", cell(&before), cell(&now))
    };
    row("", |outcome| outcome.title.clone())?;
    row("the call ran for", |outcome| outcome.length.clone())?;
    row("the kernel said", |outcome| match outcome.soft_lockups.len() {
        0 => "nothing".into(),
        count => format!("\"soft lockup\" x {count}"),
    })?;
    row("kspan said", |outcome| format!("LOCKUP after {}", length_in(&outcome.lockup)))?;
    if let Some(warning) = before.soft_lockups.first() {
        writeln!(out, "\n{}, in dmesg:\n\n{warning}", before.title)?;
    }
    writeln!(out, "\n{}, from kspan:\n\n{}", now.title, now.lockup)?;
    Ok(())
}

fn hash_in_guest(binaries: &Binaries, kernel: &str, model: Model) -> Result<Outcome> {
    eprintln!("xtask: hashing in a guest with Linux {kernel} and preempt={}", model.name());
    let share = workspace::target().join("demo").join(kernel);
    files::remove_folder(&share)?;
    files::make_folder(&share)?;
    let mut guest = Guest::new(Kernel::fetch(kernel)?);
    guest.preempt(model).share(&share);
    for (name, path) in binaries.variables()? {
        guest.env(name, path);
    }
    let status = guest.run(&["sh", "-ec", SCRIPT])?.status;
    ensure!(status == 0, "the guest's workload failed; see {}", share.join("log").display());

    let read = |name| fs::read_to_string(share.join(name));
    let reports = read("kspan")?;
    let dmesg = read("dmesg")?;
    let release = read("release")?;
    let lockups: Vec<_> =
        reports.split("\n\n").filter(|report| report.starts_with("LOCKUP")).collect();
    let (first, last) = lockups
        .first()
        .zip(lockups.last())
        .with_context(|| format!("kspan reported no lockup; see {}", share.display()))?;
    let version: Vec<_> = release.split('.').take(2).collect();
    Ok(Outcome {
        title: format!("Linux {}, preempt={}", version.join("."), model.name()),
        soft_lockups: dmesg
            .lines()
            .filter(|line| line.contains("soft lockup"))
            .map(Into::into)
            .collect(),
        lockup: first.trim_end().into(),
        length: length_in(last).into(),
    })
}

/// The duration in a report's first line.
fn length_in(report: &str) -> &str {
    let rest = report.split_once("spent ").map_or("", |(_, rest)| rest);
    rest.split_once(" in ").map_or(rest, |(length, _)| length)
}
