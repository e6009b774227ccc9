//! Workloads that spend seconds in the kernel, in spans that are each too short to report.

use std::fs::{self, File};
use std::net::{TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::time::Duration;

use serde_json::{Value, json};

use crate::sys::{self, PAGE, call};

/// Uses up the ports of a private network, and then keeps trying to connect. Each try searches them all.
pub fn exhausted_ports(length: Duration) -> Value {
    call!(SYS_unshare, libc::CLONE_NEWNET);
    // SAFETY: all zeroes is a valid request.
    let mut loopback: libc::ifreq = unsafe { std::mem::zeroed() };
    loopback.ifr_name[..2].copy_from_slice(&[b'l' as _, b'o' as _]);
    loopback.ifr_ifru.ifru_flags = libc::IFF_UP as _;
    let socket = call!(SYS_socket, libc::AF_INET, libc::SOCK_DGRAM, 0);
    call!(SYS_ioctl, socket, libc::SIOCSIFFLAGS, &raw const loopback);
    fs::write("/proc/sys/net/ipv4/ip_local_port_range", "20000 22999").unwrap();
    fs::write("/proc/sys/net/ipv4/tcp_tw_reuse", "0").unwrap();
    let server = TcpListener::bind("127.0.0.1:80").unwrap();
    let started_ns = sys::thread_cpu_ns();
    // The client closes first, so its port stays taken for a minute. The last ports are slow to find.
    while let Ok(client) = TcpStream::connect("127.0.0.1:80") {
        let accepted = server.accept().unwrap();
        drop(client);
        drop(accepted);
    }
    sys::repeat(length, || drop(TcpStream::connect("127.0.0.1:80").unwrap_err()));
    json!({ "cpu_ns": sys::thread_cpu_ns() - started_ns })
}

/// Reads the pages of a mapped file in no order. Under a memory limit, nearly each read is a fault.
pub fn thrash(length: Duration, path: &str) -> Value {
    let file = File::options().read(true).write(true).open(path).unwrap();
    let memory =
        sys::map(file.metadata().unwrap().len() as usize, libc::MAP_SHARED, file.as_raw_fd());
    let mut page = std::process::id() as usize;
    let steps = sys::repeat(length, || {
        page = (page + 7919) % (memory.len() / PAGE);
        std::hint::black_box(memory[page * PAGE]);
    });
    json!({ "steps": steps })
}

/// Takes a new name before each of very many short calls.
pub fn renamed_calls(length: Duration) -> Value {
    let mut random = [0u8; 16 << 10];
    let mut number = 0;
    let steps = sys::repeat(length, || {
        number += 1;
        sys::set_name(format!("ks-{number}"));
        call!(SYS_getrandom, random.as_mut_ptr(), random.len(), 0);
    });
    json!({ "steps": steps })
}
