//! Running the scan of all tasks.

mod snapshots;

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};

use anyhow::{Context, Result};
use aya::programs::Iter;
use aya::{Btf, Ebpf};
use aya_obj::generated::{bpf_attach_type, bpf_cmd};
use tracer_common::TaskSnapshot;

use self::snapshots::Collector;
pub use self::snapshots::RawScan;
use super::{HookOff, Shared, explain_load, program};
use crate::kernel;
use crate::kernel::features::KernelFeatures;

const PROGRAM: &str = "kspan_scan";

/// The link of the iterator. Aya's own is good for one scan, and cannot leave the thread that owns
/// the programs, which the kernel may keep waiting.
pub struct TaskScanner(OwnedFd);

/// One of the commands of the `bpf` syscall that take only numbers, and return a descriptor.
fn open(command: bpf_cmd, attributes: &[u32]) -> io::Result<OwnedFd> {
    // SAFETY: the attributes have the size given, and these commands find no address in them.
    let fd = unsafe {
        libc::syscall(libc::SYS_bpf, command as u32, attributes.as_ptr(), size_of_val(attributes))
    };
    if fd < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: nothing else owns a new descriptor.
    Ok(unsafe { OwnedFd::from_raw_fd(fd as i32) })
}

impl TaskScanner {
    pub(super) fn load(
        ebpf: &mut Ebpf,
        kernel: &Btf,
        features: &KernelFeatures,
    ) -> Result<Self, HookOff> {
        if features.layout.can_read_memory == 0 {
            return Err(HookOff::Failed("lockdown forbids reading kernel memory".into()));
        }
        if features.lock_evidence.is_none() {
            return Err(HookOff::Unavailable("this kernel does not say which tasks are running"));
        }
        Ok(Self::attach(ebpf, kernel)?)
    }

    fn attach(ebpf: &mut Ebpf, kernel: &Btf) -> Result<Self> {
        let iterator = program::<Iter>(ebpf, PROGRAM)?;
        iterator.load("task", kernel).map_err(|error| explain_load(PROGRAM, error))?;
        let program = iterator.fd()?.as_fd().as_raw_fd() as u32;
        let attributes = [program, 0, bpf_attach_type::BPF_TRACE_ITER as u32];
        let link = open(bpf_cmd::BPF_LINK_CREATE, &attributes);
        link.map(Self).context("cannot attach the iterator over tasks")
    }

    /// This waits for no lock, and so for no stall.
    pub fn scan(&self, shared: &Shared) -> io::Result<RawScan> {
        let used_ns = kernel::thread_cpu_ns();
        let started_ns = kernel::now_ns();
        let mut collector = Collector::default();
        self.read(|snapshot| collector.add(snapshot))?;
        let raw = collector.finish(shared, started_ns, kernel::now_ns());
        Ok(RawScan { cost_ns: kernel::thread_cpu_ns() - used_ns, ..raw })
    }

    fn read(&self, mut visit: impl FnMut(&TaskSnapshot)) -> io::Result<()> {
        const BUFFER_BYTES: usize = 32 << 10;
        let file = File::from(open(bpf_cmd::BPF_ITER_CREATE, &[self.0.as_raw_fd() as u32, 0])?);
        let mut reader = BufReader::with_capacity(BUFFER_BYTES, file);
        let mut bytes = [0; size_of::<TaskSnapshot>()];
        loop {
            match reader.read_exact(&mut bytes) {
                Ok(()) => {}
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(()),
                // The kernel pauses after a million tasks that yield nothing.
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => continue,
                Err(error) => return Err(error),
            }
            // SAFETY: only kspan's own program writes these bytes, and it writes whole snapshots.
            visit(&unsafe { bytes.as_ptr().cast::<TaskSnapshot>().read_unaligned() });
        }
    }
}
