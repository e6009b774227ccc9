//! The raw calls that the workloads are made of.

use std::ffi::CString;
use std::time::{Duration, Instant};

/// This is the size in the kernels that the tests run on.
pub const PAGE: usize = if cfg!(target_arch = "powerpc64") { 64 << 10 } else { 4 << 10 };
pub const MIB: usize = 1 << 20;

/// Makes a syscall that must succeed. Each argument is an integer or a pointer.
macro_rules! call {
    ($number:ident $(, $argument:expr)* $(,)?) => {{
        let arguments = [$($argument as usize),*];
        let result = $crate::sys::try_call(libc::$number, &arguments);
        assert!(result >= 0, "{}: {}", stringify!($number), std::io::Error::last_os_error());
        result as usize
    }};
}
pub(crate) use call;

pub fn try_call(number: libc::c_long, arguments: &[usize]) -> libc::c_long {
    let at = |index: usize| arguments.get(index).copied().unwrap_or(0);
    // SAFETY: the workloads pass only pointers to their own live memory, of the sizes that the calls expect.
    unsafe { libc::syscall(number, at(0), at(1), at(2), at(3), at(4), at(5)) }
}

pub fn pin(cpu: usize) {
    let mut mask = [0u64; 128];
    mask[cpu / 64] = 1 << (cpu % 64);
    call!(SYS_sched_setaffinity, 0, size_of_val(&mask), &raw const mask);
}

pub fn set_policy(policy: i32, priority: i32) {
    call!(SYS_sched_setscheduler, 0, policy, &raw const priority);
}

pub fn set_name(name: impl AsRef<[u8]>) {
    let name = CString::new(name.as_ref()).unwrap();
    call!(SYS_prctl, libc::PR_SET_NAME, name.as_ptr());
}

pub fn thread_cpu_ns() -> u64 {
    let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    call!(SYS_clock_gettime, libc::CLOCK_THREAD_CPUTIME_ID, &raw mut now);
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}

/// Repeats `step` for `length`, and returns how often.
pub fn repeat(length: Duration, mut step: impl FnMut()) -> u64 {
    let started = Instant::now();
    let mut steps = 0;
    while started.elapsed() < length {
        step();
        steps += 1;
    }
    steps
}

/// Maps memory that stays until the process ends.
pub fn map(bytes: usize, flags: i32, fd: i32) -> &'static mut [u8] {
    let anonymous = if fd < 0 { libc::MAP_ANONYMOUS } else { 0 };
    let access = libc::PROT_READ | libc::PROT_WRITE;
    // The raw call would not do, since on s390 it takes its arguments in memory.
    // SAFETY: the kernel picks the address.
    let start =
        unsafe { libc::mmap(std::ptr::null_mut(), bytes, access, flags | anonymous, fd, 0) };
    assert_ne!(start, libc::MAP_FAILED, "mmap: {}", std::io::Error::last_os_error());
    // SAFETY: the mapping is new and has this length.
    unsafe { std::slice::from_raw_parts_mut(start.cast(), bytes) }
}

/// Private memory in small pages, all of them present.
pub fn small_pages(bytes: usize, flags: i32) -> &'static mut [u8] {
    let memory = map(bytes, libc::MAP_PRIVATE | flags, -1);
    // A kernel without huge pages refuses the advice, and has no need of it.
    try_call(libc::SYS_madvise, &[memory.as_ptr() as usize, bytes, libc::MADV_NOHUGEPAGE as usize]);
    touch(memory);
    memory
}

/// One short fault for each page.
pub fn touch(memory: &mut [u8]) {
    for page in memory.chunks_mut(PAGE) {
        page[0] = 1;
        std::hint::black_box(page);
    }
}

/// Runs `body` in a child process, and returns its pid.
pub fn fork(body: impl FnOnce()) -> usize {
    // SAFETY: the workloads that fork have one thread.
    let pid = unsafe { libc::fork() };
    assert!(pid >= 0);
    if pid == 0 {
        call!(SYS_prctl, libc::PR_SET_PDEATHSIG, libc::SIGKILL);
        body();
        call!(SYS_exit_group, 0);
    }
    pid as usize
}

/// Waits for a child, and returns its raw status.
pub fn reap(pid: usize) -> i32 {
    let mut status = 0;
    call!(SYS_wait4, pid, &raw mut status, 0, 0);
    status
}
