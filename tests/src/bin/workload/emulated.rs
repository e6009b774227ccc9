//! A workload that enters the kernel again and again with the very same registers.

use std::time::Duration;

use serde_json::{Value, json};

use crate::sys::{self, call};

/// A child calls the legacy vsyscall `getcpu` in a tight loop. Each call is a page fault that the
/// kernel emulates, and that moves no counter.
pub fn vsyscalls(length: Duration) -> Value {
    const GETCPU: usize = 0xffff_ffff_ff60_0800;
    let child = sys::fork(|| {
        // SAFETY: the call writes nothing through null pointers, and the loop never returns.
        unsafe {
            std::arch::asm!("2:", "call r12", "jmp 2b", in("r12") GETCPU, in("rdi") 0, in("rsi") 0,
                in("rdx") 0, options(noreturn));
        }
    });
    std::thread::sleep(length);
    call!(SYS_kill, child, libc::SIGKILL);
    assert_eq!(sys::reap(child), libc::SIGKILL, "this kernel has no legacy vsyscalls");
    json!({})
}
