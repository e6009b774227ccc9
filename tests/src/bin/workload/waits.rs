//! Workloads in which one task keeps others waiting, and waits that are nobody's fault.

use std::ffi::CString;
use std::fs;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::sys::{self, MIB, PAGE, call};

/// What a process shares with its children.
struct Board {
    is_over: AtomicBool,
    longest_wait_ns: AtomicU64,
}

impl Board {
    fn new() -> &'static Self {
        // SAFETY: the mapping is aligned and stays, and all zeroes is a valid value.
        unsafe { &*sys::map(PAGE, libc::MAP_SHARED, -1).as_ptr().cast() }
    }

    /// Starts a process named `ks-victim` on CPU 1, which times `step` again and again.
    fn start_victim(&self, step: impl Fn()) -> usize {
        sys::fork(|| self.be_victim(step))
    }

    fn be_victim(&self, step: impl Fn()) {
        sys::pin(1);
        sys::set_name("ks-victim");
        while !self.is_over.load(SeqCst) {
            let started = Instant::now();
            step();
            self.longest_wait_ns.fetch_max(started.elapsed().as_nanos() as u64, SeqCst);
            std::thread::sleep(Duration::from_millis(2));
        }
    }

    fn finish(&self, children: impl IntoIterator<Item = usize>) -> Value {
        self.is_over.store(true, SeqCst);
        children.into_iter().for_each(|child| _ = sys::reap(child));
        json!({ "wait_ns": self.longest_wait_ns.load(SeqCst) })
    }
}

fn become_holder() {
    sys::pin(0);
    sys::set_name("ks-holder");
    std::thread::sleep(Duration::from_millis(300));
}

fn memory_file() -> usize {
    call!(SYS_memfd_create, c"shared".as_ptr(), 0)
}

/// A writer with the lowest priority holds a file's lock, while two busy tasks take its CPU for
/// `length`. Four others want to write to that file.
pub fn preempted_holder(mib: usize, length: Duration) -> Value {
    let board = Board::new();
    let file = memory_file();
    let write_a_byte = || _ = call!(SYS_pwrite64, file, c"x".as_ptr(), 1, 0);
    let mut children: Vec<_> = (0..4).map(|_| board.start_victim(write_a_byte)).collect();
    let block = sys::small_pages(MIB, 0);
    let parts = vec![libc::iovec { iov_base: block.as_mut_ptr().cast(), iov_len: MIB }; mib];
    become_holder();
    for _ in 0..2 {
        children.push(sys::fork(|| {
            sys::set_name("ks-busy");
            sys::repeat(length, || ());
        }));
    }
    call!(SYS_setpriority, libc::PRIO_PROCESS, 0, 19);
    call!(SYS_pwritev, file, parts.as_ptr(), parts.len(), 0, 0);
    board.finish(children)
}

/// A monitor clears the referenced bits of a process with very many pages, which keeps that process
/// from changing its mappings.
pub fn monitored(mappings: usize) -> Value {
    const BYTES: usize = 64 * MIB;
    let board = Board::new();
    let file = memory_file();
    call!(SYS_ftruncate, file, BYTES);
    let control = format!("/proc/{}/clear_refs", std::process::id());
    let (mut is_ready, ready) = std::io::pipe().unwrap();
    let monitor = sys::fork(|| {
        std::io::Read::read_exact(&mut is_ready, &mut [0]).unwrap();
        for _ in 0..3 {
            become_holder();
            fs::write(&control, "1").unwrap();
        }
        board.is_over.store(true, SeqCst);
    });
    for _ in 0..mappings {
        call!(SYS_mmap, 0, BYTES, libc::PROT_READ, libc::MAP_SHARED | libc::MAP_POPULATE, file, 0);
    }
    std::io::Write::write_all(&mut &ready, &[0]).unwrap();
    board.be_victim(|| {
        let page = sys::map(PAGE, libc::MAP_PRIVATE, -1);
        call!(SYS_munmap, page.as_ptr(), PAGE);
    });
    board.finish([monitor])
}

/// Watching a folder walks all the names that were looked for in it, under its spinlock. Another
/// task opens that folder meanwhile.
pub fn watched_folder(folder: &str, names: usize) -> Value {
    std::env::set_current_dir(folder).unwrap();
    (0..names).for_each(|name| _ = fs::exists(name.to_string()));
    let board = Board::new();
    let victim = board.start_victim(|| drop(fs::File::open(folder).unwrap()));
    let path = CString::new(folder).unwrap();
    for _ in 0..3 {
        let watcher = call!(SYS_inotify_init1, 0);
        become_holder();
        call!(SYS_inotify_add_watch, watcher, path.as_ptr(), libc::IN_MODIFY);
        call!(SYS_close, watcher);
    }
    board.finish([victim])
}

/// A parent sleeps uninterruptibly for as long as the child that shares its memory lives.
pub fn vfork(length: Duration) -> Value {
    // Without CLONE_VM the child has memory of its own, but the parent waits all the same.
    if call!(SYS_clone, libc::CLONE_VFORK | libc::SIGCHLD, 0, 0, 0, 0) == 0 {
        std::thread::sleep(length);
        call!(SYS_exit_group, 0);
    }
    json!({})
}

/// `count` threads that each write `text` to `path`, where they may have to wait.
pub fn crowd(count: usize, path: &str, text: &str) -> Value {
    std::thread::scope(|scope| {
        for _ in 0..count {
            let thread = std::thread::Builder::new().stack_size(64 << 10);
            thread.spawn_scoped(scope, || fs::write(path, text).unwrap()).unwrap();
        }
    });
    json!({})
}
