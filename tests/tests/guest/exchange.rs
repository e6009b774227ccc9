//! What one architecture has stored, another of the opposite byte order reads.

use std::fs;
use std::path::Path;

use kspan_tests::*;

/// What kspan makes of the store and the recording in `share`.
fn read(share: &Path) -> String {
    let incidents = stored(&share.join("state"), &[]);
    let [incident] = &incidents[..] else { panic!("{incidents:#?}") };
    incident.assert_is(&[("name", "write"), ("culprit", "kspan_stall_spin [kspan_stall]")]);
    let recording = share.join("recording.json");
    let comparison = succeed(kspan(&["compare"]).arg(&recording).arg("--with").arg(&recording));
    assert!(comparison.contains("ks-naps"), "{comparison}");
    format!("{}\n{comparison}", incident.0)
}

fn write(share: &Path) {
    Stall::load_module();
    let folder = tempfile::tempdir().unwrap();
    let state = folder.path().join("state");
    let mut kspan = Daemon::run_in(&state, &["--comm=ks-stall"]);
    Stall::start("syscall", 1000).finish();
    kspan.await_record(&[("name", "write"), ("state", "closed")]);
    kspan.stop();
    succeed(shell(r#"cp -r "$0" "$1""#).arg(state).arg(share));
    let recording = Recording::of_workload("naps 500");
    fs::copy(&recording.path, share.join("recording.json")).unwrap();
}

/// This runs twice, in two guests that share a folder. The first writes, and both read.
#[test]
fn a_store_and_a_recording_read_the_same_in_either_byte_order() {
    let share = variable("KSPAN_GUEST_SHARE");
    let share = Path::new(&share);
    let own_order = share.join(if cfg!(target_endian = "big") { "big" } else { "little" });
    assert!(!own_order.exists(), "both guests have the same byte order");
    fs::write(own_order, "").unwrap();

    let first_reading = share.join("first-reading");
    if first_reading.exists() {
        assert_eq!(read(share), fs::read_to_string(first_reading).unwrap());
    } else {
        write(share);
        fs::write(first_reading, read(share)).unwrap();
    }
}
