//! The floor: programs that only return, on the same hooks as kspan's and of the same types.

use std::ffi::CString;
use std::fs;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use crate::hooks::{self, CLASSIC, Hook, address};
use crate::sandbox::TRACEFS;

const PROG_LOAD: u32 = 5;
const RAW_TRACEPOINT_OPEN: u32 = 17;
const PERF_EVENT_PROGRAM: u32 = 7;
const RAW_PROGRAM: u32 = 17;
const BTF_PROGRAM: u32 = 26;
const ATTACH_TO_BTF_TRACEPOINT: u32 = 23;
const SAMPLER_PERIOD_NS: u64 = 21_400_000;

/// The programs stay attached for as long as the descriptors are open.
pub fn attach(hooks: &[Hook]) -> Vec<OwnedFd> {
    let mut held = Vec::new();
    for Hook { tracepoint, program } in hooks {
        // Before Linux 6.0 the id is not told. A raw program is called by the same code.
        let unknown = program.kind == BTF_PROGRAM && program.btf_id == 0;
        let kind = if unknown { RAW_PROGRAM } else { program.kind };
        let empty = load(&program.name, kind, program.btf_id);
        let link = if kind == CLASSIC {
            classic_event(tracepoint, &empty)
        } else {
            let name = CString::new(tracepoint.as_str()).unwrap();
            let [low, high] = if kind == BTF_PROGRAM { [0, 0] } else { address(name.as_ptr()) };
            // SAFETY: the name outlives the call.
            unsafe {
                hooks::open(RAW_TRACEPOINT_OPEN, &mut [low, high, empty.as_raw_fd() as u32, 0])
            }
            .unwrap_or_else(|error| panic!("cannot attach to {tracepoint}: {error}"))
        };
        held.extend([link, empty]);
    }
    let sampler = load("kspan_sample", PERF_EVENT_PROGRAM, 0);
    // SAFETY: the call takes no pointer.
    let cpus = unsafe { libc::sysconf(libc::_SC_NPROCESSORS_CONF) } as i32;
    held.extend((0..cpus).filter_map(|cpu| timer(cpu, &sampler)));
    held.push(sampler);
    held
}

fn load(name: &str, kind: u32, btf_id: u32) -> OwnedFd {
    const RETURN_ZERO: [[u8; 8]; 2] = [[0xb7, 0, 0, 0, 0, 0, 0, 0], [0x95, 0, 0, 0, 0, 0, 0, 0]];
    let (code, mut padded) = (RETURN_ZERO, [0; 16]);
    padded[..name.len()].copy_from_slice(name.as_bytes());
    let mut attributes = [0; 28];
    attributes[..2].copy_from_slice(&[kind, code.len() as u32]);
    attributes[2..4].copy_from_slice(&address(code.as_ptr()));
    attributes[4..6].copy_from_slice(&address(c"Dual MIT/GPL".as_ptr()));
    for (word, bytes) in attributes[12..16].iter_mut().zip(padded.as_chunks().0) {
        *word = u32::from_ne_bytes(*bytes);
    }
    if kind == BTF_PROGRAM {
        attributes[17] = ATTACH_TO_BTF_TRACEPOINT;
        attributes[27] = btf_id;
    }
    // SAFETY: the code and the licence outlive the call.
    unsafe { hooks::open(PROG_LOAD, &mut attributes) }
        .unwrap_or_else(|error| panic!("cannot load an empty {name}: {error}"))
}

/// As kspan does it, the event stays disabled: the program runs for every task all the same.
fn classic_event(tracepoint: &str, program: &OwnedFd) -> OwnedFd {
    const TYPE_TRACEPOINT: u64 = 2;
    const DISABLED: u64 = 1;
    let mut groups = fs::read_dir(format!("{TRACEFS}/events")).unwrap();
    let id = groups
        .find_map(|group| fs::read_to_string(group.ok()?.path().join(tracepoint).join("id")).ok());
    let id = id.unwrap().trim().parse().unwrap();
    perf_event([TYPE_TRACEPOINT, id, 1, 0, 0, DISABLED, 0, 0], (0, -1), program).unwrap()
}

/// `None` for a CPU that is offline.
fn timer(cpu: i32, program: &OwnedFd) -> Option<OwnedFd> {
    const TYPE_SOFTWARE: u64 = 1;
    const CPU_CLOCK: u64 = 0;
    match perf_event(
        [TYPE_SOFTWARE, CPU_CLOCK, SAMPLER_PERIOD_NS, 0, 0, 0, 0, 0],
        (-1, cpu),
        program,
    ) {
        Err(error) if error.raw_os_error() == Some(libc::ENODEV) => None,
        event => Some(event.unwrap()),
    }
}

/// `attributes` is the first version of `perf_event_attr`, which a size of zero stands for.
fn perf_event(
    attributes: [u64; 8],
    (pid, cpu): (i32, i32),
    program: &OwnedFd,
) -> std::io::Result<OwnedFd> {
    const CLOSE_ON_EXEC: libc::c_ulong = 8;
    const SET_BPF: libc::Ioctl = libc::_IOW::<u32>(b'$' as u32, 8);
    // SAFETY: the attributes outlive the first call, whose new descriptor nothing else owns.
    unsafe {
        let fd = libc::syscall(libc::SYS_perf_event_open, &attributes, pid, cpu, -1, CLOSE_ON_EXEC);
        if fd < 0 || libc::ioctl(fd as i32, SET_BPF, program.as_raw_fd()) < 0 {
            return Err(std::io::Error::last_os_error());
        }
        Ok(OwnedFd::from_raw_fd(fd as i32))
    }
}
