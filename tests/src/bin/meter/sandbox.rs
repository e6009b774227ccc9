//! Mounts, a loopback network and shared memory of our own, and Debian's tools in their own root.

use std::ffi::CString;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixDatagram;
use std::process::{Command, Stdio};

use kspan_tests::variable;

pub const TRACEFS: &str = "/sys/kernel/tracing";
const TOOLS: &str = "KSPAN_BENCH_TOOLS";

#[track_caller]
fn check(result: i32, what: &str) {
    assert!(result >= 0, "cannot {what}: {}", std::io::Error::last_os_error());
}

pub fn mount(source: &str, target: &str, kind: &str, flags: libc::c_ulong) {
    let [source, path, kind] = [source, target, kind].map(|text| CString::new(text).unwrap());
    // SAFETY: the strings outlive the call.
    let result = unsafe {
        libc::mount(source.as_ptr(), path.as_ptr(), kind.as_ptr(), flags, [0u8].as_ptr().cast())
    };
    check(result, &format!("mount {target}"));
}

pub fn unmount(target: &str) {
    let path = CString::new(target).unwrap();
    // SAFETY: the string outlives the call.
    check(unsafe { libc::umount2(path.as_ptr(), libc::MNT_DETACH) }, &format!("unmount {target}"));
}

/// Nothing that is mounted or listened on from here on can be seen from outside, or outlives us.
pub fn enter() {
    let namespaces = libc::CLONE_NEWNS | libc::CLONE_NEWNET | libc::CLONE_NEWIPC;
    // SAFETY: the call takes no pointer.
    check(unsafe { libc::unshare(namespaces) }, "make namespaces");
    mount("", "/", "", libc::MS_REC | libc::MS_PRIVATE);
    if !std::path::Path::new(TRACEFS).join("events").exists() {
        mount("tracefs", TRACEFS, "tracefs", 0);
    }

    let (socket, mut request) = (UnixDatagram::unbound().unwrap(), [0u8; 40]);
    request[..2].copy_from_slice(b"lo");
    request[16..18].copy_from_slice(&(libc::IFF_UP as u16).to_ne_bytes());
    // SAFETY: the request has the size of an `ifreq`.
    let result = unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS, request.as_ptr()) };
    check(result, "bring loopback up");

    if let Ok(tools) = std::env::var(TOOLS) {
        for folder in ["/dev", "/proc", "/sys"] {
            mount(folder, &format!("{tools}{folder}"), "", libc::MS_BIND | libc::MS_REC);
        }
        for folder in ["/tmp", "/dev/shm"] {
            mount("tmpfs", &format!("{tools}{folder}"), "tmpfs", 0);
        }
    }
}

/// The CPU that every load runs on: the last that we may use.
pub fn load_cpu() -> String {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let allowed = status.lines().find(|line| line.starts_with("Cpus_allowed_list")).unwrap();
    allowed.rsplit(|c: char| !c.is_ascii_digit()).next().unwrap().to_owned()
}

fn in_tools(mut chroot: Command, line: &str) -> Command {
    chroot.arg(variable(TOOLS)).args(line.split_whitespace());
    chroot.env("LC_ALL", "C").stdin(Stdio::null()).stdout(Stdio::null());
    chroot
}

/// One of Debian's tracing tools, as root.
pub fn tool(line: &str) -> Command {
    in_tools(Command::new("chroot"), line)
}

/// A server or its client, without privileges and on the loads' CPU.
pub fn service(line: &str) -> Command {
    let mut command = Command::new("taskset");
    command.args(["--cpu-list", &load_cpu(), "chroot", "--userspec=65534:65534"]);
    in_tools(command, line)
}
