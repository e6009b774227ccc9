//! `cargo xtask stress`: the long form of the tests that try to break kspan.

use std::ffi::OsString;
use std::time::Duration;

use anyhow::{Result, ensure};

use crate::binaries::{Binaries, KspanChoice};
use crate::guest::Guest;
use crate::kernel::{Kernel, Model};
use crate::suite::Mode;
use crate::{files, process, test_tools, workspace};

/// The scenarios are the tests whose names contain one of these.
const SCENARIOS: &[&str] = &["stress::", "idle_and_slow_clients", "a_stuck_disk"];
const MINUTES: &str = "KSPAN_STRESS_MINUTES";

#[derive(clap::Args)]
pub struct Options {
    /// How long stress-ng runs; the other scenarios repeat in proportion, and add about a third
    #[arg(long, value_name = "N", default_value_t = 30, value_parser = clap::value_parser!(u64).range(1..=1440))]
    minutes: u64,
    /// The mode that kspan runs in
    #[arg(long, value_enum, default_value_t = Mode::Full)]
    mode: Mode,
    #[command(flatten)]
    kspan: KspanChoice,
    /// Run only the scenarios whose names contain this
    #[arg(last = true)]
    filter: Option<String>,
}

pub fn run(options: &Options) -> Result<()> {
    let targets = ["--bin=workload", "--test=host", "--test=guest"];
    let binaries = Binaries::for_measuring(&options.kspan, &targets)?;
    let scenarios = |target| {
        let mut names = binaries.end_to_end(target)?.test_names()?;
        names.retain(|name| SCENARIOS.iter().any(|part| name.contains(part)));
        names.retain(|name| name.contains(options.filter.as_deref().unwrap_or_default()));
        anyhow::Ok(names)
    };
    let here = scenarios("host")?;
    let in_guest = scenarios("guest")?;
    ensure!(here.len() + in_guest.len() > 0, "no scenario has that in its name");
    test_tools::for_workloads()?;
    let mut variables = binaries.variables()?.map(|(name, path)| (name, path.into())).to_vec();
    variables.push((MINUTES, OsString::from(options.minutes.to_string())));
    let (name, value) = options.mode.variable();
    variables.push((name, value.into()));
    let arguments = ["--test-threads=1", "--nocapture", "--exact"];

    let mut failed = Vec::new();
    if !here.is_empty() {
        let tests = binaries.end_to_end("host")?;
        let mut command = process::as_root(&tests.path, &variables)?;
        command.args(arguments).args(&here).current_dir(&tests.package_folder);
        failed.extend(process::run(&mut command).err().map(|_| "on this machine"));
    }
    if !in_guest.is_empty() {
        let folder = workspace::target().join("stress");
        files::remove_folder(&folder)?;
        let mut guest = Guest::new(Kernel::fetch("7.x")?);
        guest.preempt(Model::Lazy).share(&folder);
        guest.timeout(Duration::from_secs(60 * (2 * options.minutes + 15)));
        for (name, value) in &variables {
            guest.env(name, value);
        }
        let tests = binaries.end_to_end("guest")?.path.to_string_lossy();
        let names = in_guest.iter().map(String::as_str);
        let command: Vec<_> = [&*tests].into_iter().chain(arguments).chain(names).collect();
        failed.extend((guest.run(&command)?.status != 0).then_some("in the guest"));
        eprintln!("What the guest saved is in {}.", folder.display());
    }
    ensure!(failed.is_empty(), "scenarios failed {}", failed.join(" and "));
    Ok(())
}
