//! User stacks of programs whose symbols are packed or damaged.

use std::process::Command;

use kspan_tests::*;

/// Runs a copy of the workload that `script` has made, and returns its user stack and the daemon.
fn user_stack_after(script: &str) -> (Vec<String>, Daemon) {
    let folder = tempfile::tempdir().unwrap();
    succeed(shell(script).current_dir(&folder));
    let kspan = Daemon::trace(&["--comm=ks-two-files", "--lockup-time=1s"]);
    let _stall = Running::spawn(Command::new(folder.path().join("program")).arg("two-files"));
    // A look-up that is late for the first record serves this one.
    let record = kspan.await_record(&[("name", "readv"), ("severity", "lockup")]);
    (serde_json::from_value(record.0["user_stack"].clone()).unwrap(), kspan)
}

#[test]
fn symbols_that_are_packed_as_fedora_packs_them_are_read() {
    let (stack, _) = user_stack_after(
        r#"objcopy --only-keep-debug "$KSPAN_WORKLOAD" symbols
        xz symbols
        objcopy --strip-all --add-section .gnu_debugdata=symbols.xz "$KSPAN_WORKLOAD" program"#,
    );
    assert!(stack[0].contains("read_random_under_libc"), "{stack:?}");
    assert!(stack[1].contains("getppid"), "{stack:?}");
}

#[test]
fn an_unreadable_file_costs_only_its_own_frames_and_the_log_says_why() {
    for packer in ["cat", "xz"] {
        let (stack, kspan) = user_stack_after(&format!(
            r#"echo no symbols | {packer} >symbols
            objcopy --strip-all --add-section .gnu_debugdata=symbols "$KSPAN_WORKLOAD" program"#
        ));
        assert!(stack[0] == "[unresolved]" && stack[1].contains("getppid"), "{stack:?}");
        kspan.await_log("cannot read the symbols of");
    }
}
