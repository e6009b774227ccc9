//! `cargo xtask`: sets up, builds, runs and tests kspan.

mod arch;
mod bench;
mod binaries;
mod cache;
mod debian;
mod demo;
mod dist;
mod ebpf;
mod files;
mod guest;
mod install;
mod kernel;
mod kubernetes;
mod module;
mod packages;
mod process;
mod run;
mod sandbox;
mod service;
mod shell;
mod stress;
mod suite;
mod test;
mod test_tools;
mod toolchain;
mod vm;
mod workspace;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

/// Sets up, builds, runs and tests kspan.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Build kspan and start the daemon
    Run {
        /// More arguments for `kspan run`
        #[arg(last = true)]
        arguments: Vec<String>,
    },
    /// Run the lints and the tests, on this machine's kernel and in guests
    Test(test::Options),
    /// Measure kspan's cost beside its peers', and judge it by the targets
    Bench(bench::Options),
    /// Try to break kspan under load, here and in a guest
    Stress(stress::Options),
    /// Run a command or a shell in a throwaway guest
    Vm(vm::Options),
    /// Show a soft lockup that lazy preemption hides from the kernel and not from kspan
    Demo,
    /// Build the .deb, the .rpm, the tarball and the container image for each architecture, in target/dist
    Dist,
    /// Rebuild the checked-in BPF object
    BuildEbpf {
        /// Write nothing, and fail if the checked-in object differs
        #[arg(long)]
        check: bool,
    },
    /// Rewrite the rules in deploy/kubernetes from those in deploy/prometheus
    BuildRules,
    /// Lint the BPF programs
    ClippyEbpf,
}

fn main() -> ExitCode {
    perform(Task::parse()).unwrap_or_else(|error| {
        eprintln!("xtask: {error:#}");
        ExitCode::FAILURE
    })
}

fn perform(task: Task) -> Result<ExitCode> {
    match task {
        Task::Run { arguments } => match run::run(&arguments)? {},
        Task::Test(options) => test::run(&options)?,
        Task::Bench(options) => bench::run(&options)?,
        Task::Stress(options) => stress::run(&options)?,
        Task::Vm(options) => return vm::run(&options),
        Task::Demo => demo::run()?,
        Task::Dist => dist::run()?,
        Task::BuildEbpf { check: true } => ebpf::check()?,
        Task::BuildEbpf { check: false } => ebpf::build()?,
        Task::BuildRules => kubernetes::write_rules()?,
        Task::ClippyEbpf => ebpf::clippy()?,
    }
    Ok(ExitCode::SUCCESS)
}
