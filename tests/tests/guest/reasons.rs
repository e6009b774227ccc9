//! The counts that say why a walk is long. They are of the whole machine, so these run in a guest.

use kspan_tests::*;

/// The number that follows `words` in the reason of the last incident in `syscall`.
#[track_caller]
fn count_in_reason(records: &[Record], syscall: &str, words: &str) -> usize {
    let is_explained =
        |record: &&Record| record.is(&[("name", syscall)]) && record.0["why"].is_string();
    // Records are not written in order if one of them has to wait for symbols.
    let last = records.iter().filter(is_explained).max_by_key(|record| record.text("started_at"));
    let record = last.unwrap_or_else(|| panic!("{records:#?}"));
    assert!(record.text("why").contains(words), "{record:?}");
    let (_, rest) = record.text("why").split_once(words).unwrap();
    rest.split(' ').next().unwrap().parse().unwrap()
}

#[test]
fn a_walk_of_mounts_or_of_dentries_says_how_many_there_are() {
    const NAMES: usize = 400_000;
    let mut kspan =
        Daemon::trace(&["--max-kernel-time=10ms", "--comm=ks-mounts", "--comm=ks-holder"]);
    perform("mounts 14");
    perform(&format!("watched-folder /sys/kernel {NAMES}"));
    let records = kspan.stop();
    // The last call doubles 2^13 mounts, and the guest has a few dozen of its own.
    let mounts = count_in_reason(&records, "mount", "Its mount namespace has ");
    assert!((1 << 13..(1 << 14) + 100).contains(&mounts), "{mounts}");
    let dentries = count_in_reason(&records, "inotify_add_watch", "The machine has ");
    assert!((NAMES..2 * NAMES).contains(&dentries), "{dentries}");
}

#[test]
fn a_walk_of_memory_cgroups_says_how_many_there_are() {
    const CGROUPS: usize = 1500;
    succeed(&mut shell(&format!(
        "cd /sys/fs/cgroup; echo +memory >cgroup.subtree_control; mkdir many; cd many
        echo +memory >cgroup.subtree_control; seq {CGROUPS} | xargs mkdir"
    )));
    let mut kspan = Daemon::trace(&["--max-kernel-time=10ms", "--comm=sh"]);
    // There is nothing to reclaim, which the kernel finds out by walking them all, many times over.
    finish(&mut shell("echo 1M >/sys/fs/cgroup/many/memory.reclaim"));
    let count = count_in_reason(&kspan.stop(), "write", "The machine has ");
    assert!((CGROUPS..CGROUPS + 10).contains(&count), "{count}");
}
