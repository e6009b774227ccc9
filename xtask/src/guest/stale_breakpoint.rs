//! A fault of the emulator that makes a guest panic, whatever the guest is testing.
//!
//! x86 patches code by writing an `int3` first and taking it out last, as it does whenever a hook is
//! attached or taken off. With a thread for each CPU, QEMU can now and then go on running its
//! translation of the `int3` after that. The kernel knows of no patch by then, and panics.

use std::fmt;

use anyhow::Result;

/// The fault is so rare that one which keeps coming back must be looked at.
const MOST_BOOTS: usize = 3;

/// The context of the error of a guest that panicked in this way.
#[derive(Debug)]
pub struct StaleBreakpoint;

impl fmt::Display for StaleBreakpoint {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("QEMU ran a breakpoint that was no longer in the guest's memory")
    }
}

/// Whether the console shows a trap on an `int3` that the kernel's own dump of the code lacks.
/// No real CPU does that, so a breakpoint that a kernel really left behind is never excused.
pub fn is_on(console: &str) -> bool {
    const INT3: &str = "cc";
    // The dump marks the byte after the one that trapped, as in `90 0f <1f> 44`.
    let trapped_byte = || {
        let (_, oops) = console.split_once(" int3: 0000 [#1]")?;
        let code = oops.lines().find(|line| line.contains(" Code: "))?;
        let (before_mark, _) = code.split_once(" <")?;
        before_mark.rsplit(' ').next()
    };
    trapped_byte().is_some_and(|byte| byte != INT3)
}

/// Calls `boot` again if its guest meets this fault, and says so. Any other failure stands.
pub fn outlast<T>(mut boot: impl FnMut() -> Result<T>) -> Result<T> {
    for _ in 1..MOST_BOOTS {
        match boot() {
            Err(error) if error.is::<StaleBreakpoint>() => {
                eprintln!(
                    "xtask: {error:#}\nxtask: that is QEMU's fault, so the guest boots again"
                );
            }
            outcome => return outcome,
        }
    }
    boot()
}

#[cfg(test)]
mod tests {
    use anyhow::anyhow;

    use super::*;

    fn console(trap: &str, code: &str) -> String {
        format!(
            "[  446.307646] Oops: {trap}: 0000 [#1] SMP NOPTI\r\n\
             [  446.319175] RIP: 0010:__resched_curr+0x1/0x200\r\n\
             [  446.321018] Code: 90 90 90 {code} 44 00 00 89 f1\r\n\
             [  446.333832] Code: 00 00 00 <89> 44 24 04\r\n"
        )
    }

    #[test]
    fn only_a_trap_on_a_breakpoint_that_is_not_there_is_the_emulators() {
        assert!(is_on(&console("int3", "0f <1f>")));
        assert!(!is_on(&console("int3", "cc <1f>")));
        assert!(!is_on(&console("invalid opcode", "90 <0f>")));
        assert!(!is_on("[  446.340245] Kernel panic - not syncing: Fatal exception in interrupt"));
    }

    /// How many boots there are, and whether the last passes, if the first few fail in this way.
    fn boots(failures: usize, failure: fn() -> anyhow::Error) -> (usize, bool) {
        let mut boots = 0;
        let outcome = outlast(|| {
            boots += 1;
            if boots <= failures { Err(failure()) } else { Ok(()) }
        });
        (boots, outcome.is_ok())
    }

    #[test]
    fn a_guest_boots_again_only_after_that_fault_and_not_for_ever() {
        let stale = || anyhow!("it panicked").context(StaleBreakpoint);
        assert_eq!(boots(1, stale), (2, true));
        assert_eq!(boots(9, stale), (MOST_BOOTS, false));
        assert_eq!(boots(1, || anyhow!("it panicked")), (1, false));
    }
}
