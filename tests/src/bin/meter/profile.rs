//! What a server's CPU spends on hooks, which resolves far smaller costs than its throughput can.
//!
//! `perf` finds the share of the CPU under tracepoints. It cannot see the hooks that run with
//! interrupts off, so the rates of switches and interrupts are measured too.

use std::process::Stdio;
use std::thread::sleep;
use std::time::{Duration, Instant};

use kspan_tests::{Running, succeed};

use crate::contender::{Contender, Field};
use crate::load::Load;
use crate::sample;
use crate::sandbox::{load_cpu, tool};

const ROUNDS: usize = 3;
const PROFILE: &str = "/tmp/perf.data";
/// A sample is a hook's if the name of one of its frames starts with any of these.
const HOOK_FRAMES: [&str; 9] = [
    "__bpf_trace_",
    "__traceiter_",
    "bpf_prog_",
    "bpf_trace_run",
    "perf_syscall_",
    "perf_trace_",
    "syscall_exit_work",
    "syscall_trace_enter",
    "trace_call_bpf",
];

pub fn measure(length: Duration, mut contenders: Vec<Contender>, loads: &str) {
    let field = Field::survey(&mut contenders);
    for load in Load::each_of(loads) {
        let Load::Server { name, .. } = load else { continue };
        for round in 1..=ROUNDS {
            eprintln!("profiles of {name}: round {round} of {ROUNDS}");
            for &contender in contenders.iter().filter(|contender| !contender.is_classic()) {
                let attached = field.attach(contender);
                let [switches, interrupts] = rates(length / 4);
                sample(contender, &format!("switches:{name}"), switches);
                sample(contender, &format!("interrupts:{name}"), interrupts);
                sample(contender, &format!("hook-percent:{name}"), hook_percent(length));
                attached.detach();
            }
        }
    }
}

/// The machine's context switches and interrupts in a second. Nearly all are on the load's CPU.
fn rates(length: Duration) -> [f64; 2] {
    let totals = || {
        let stat = std::fs::read_to_string("/proc/stat").unwrap();
        ["ctxt ", "intr "].map(|key| {
            let figures = stat.lines().find_map(|line| line.strip_prefix(key)).unwrap();
            figures.split(' ').next().unwrap().parse::<f64>().unwrap()
        })
    };
    let started = Instant::now();
    let before = totals();
    sleep(length);
    let after = totals();
    [0, 1].map(|at| (after[at] - before[at]) / started.elapsed().as_secs_f64())
}

fn hook_percent(length: Duration) -> f64 {
    let options = "-e cpu-clock -F 4999 -g --no-buildid --synth=no --quiet";
    let line = format!("/usr/bin/perf record {options} -C {} -o {PROFILE}", load_cpu());
    let mut perf = Running::spawn(&mut tool(&line));
    sleep(length);
    perf.signal(libc::SIGINT);
    perf.0.wait().unwrap();

    let mut script = tool(&format!("/usr/bin/perf script --no-inline -F ip,sym -i {PROFILE}"));
    let stacks = succeed(script.stdout(Stdio::piped()));
    let stacks: Vec<_> = stacks.trim().split("\n\n").collect();
    assert!(
        stacks.iter().any(|stack| stack.contains("do_syscall_64")),
        "perf found no kernel stack"
    );
    let is_hook = |function: &str| HOOK_FRAMES.iter().any(|start| function.starts_with(start));
    let in_hooks = stacks.iter().filter(|stack| stack.split_whitespace().any(is_hook)).count();
    100.0 * in_hooks as f64 / stacks.len() as f64
}
