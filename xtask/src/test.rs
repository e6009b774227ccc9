//! `cargo xtask test`: the lints, the unit tests, and the end-to-end tests here and in guests.

mod report;

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;

use anyhow::{Context, Result, anyhow, ensure};

use self::report::Report;
use crate::arch::Arch;
use crate::binaries::{self, Binaries, Executable};
use crate::dist::deb;
use crate::guest::{self, Guest, stale_breakpoint};
use crate::kernel::{self, Kernel};
use crate::suite::{BOOTS, Boot, HOST_IN_LIGHT_MODE, Mode};
use crate::{ebpf, install, kubernetes, module, process, service, shell, test_tools, workspace};

const STEPS: [&str; 13] = [
    "fmt",
    "clippy",
    "ebpf",
    "sparse",
    "shellcheck",
    "manifests",
    "unit",
    "host",
    "packages",
    "service",
    "ports",
    "guests",
    "install",
];
/// The steps that need the native build, besides the guests.
const STEPS_AFTER_BUILD: [&str; 5] = ["unit", "host", "packages", "service", "ports"];
/// Ends the tests on this machine if one of them hangs.
const HOST_TIMEOUT: &str = "30m";
/// A guest spends most of its time starting kspan, which keeps only one of its CPUs busy.
const GUESTS_AT_ONCE: usize = 2;

#[derive(clap::Args)]
pub struct Options {
    /// Boot every kernel in every model, not only the default few
    #[arg(long)]
    all: bool,
    /// Run only these: fmt, clippy, ebpf, sparse, shellcheck, manifests, unit, host, packages,
    /// service, ports, guests, install, a kernel, or a guest
    #[arg(long, value_name = "STEP_OR_GUEST", num_args = 1..)]
    only: Vec<String>,
    /// Run only the tests whose names contain any of these
    #[arg(last = true)]
    test_filters: Vec<String>,
}

impl Options {
    fn names(&self, name: &str) -> bool {
        self.only.iter().any(|named| named == name)
    }

    fn wants(&self, step: &str) -> bool {
        self.only.is_empty() || self.names(step)
    }

    fn boots(&self) -> Vec<&'static Boot> {
        let wanted = |boot: &&Boot| {
            let in_this_run = self.wants("guests") && (self.all || !boot.only_in_all);
            in_this_run || self.names(boot.name) || boot.kernels().any(|kernel| self.names(kernel))
        };
        BOOTS.iter().filter(wanted).collect()
    }

    fn validate(&self) -> Result<()> {
        let guests: Vec<_> = BOOTS.iter().map(|boot| boot.name).collect();
        for name in self.only.iter().map(String::as_str) {
            let is_kernel = BOOTS.iter().any(|boot| boot.kernel == name);
            ensure!(
                STEPS.contains(&name) || guests.contains(&name) || is_kernel,
                "there is no step or guest {name}; name a step ({}), a kernel, or a guest ({})",
                STEPS.join(", "),
                guests.join(", "),
            );
        }
        Ok(())
    }
}

pub fn run(options: &Options) -> Result<()> {
    options.validate()?;
    let report = Report::new();
    let tests = Tests { filters: &options.test_filters, selected: AtomicUsize::new(0) };
    let boots = options.boots();

    let native = thread::scope(|scope| {
        let downloads = scope.spawn(|| download(options, &boots));
        let built = lint_and_build(options, &boots, &report);
        // The end-to-end tests measure time, so only work at the lowest priority may run beside them.
        report.step("await-downloads", || {
            downloads.join().map_err(|_| anyhow!("the thread that downloads panicked"))
        });
        built
    });
    if let Some(native) = &native {
        if options.wants("unit") {
            report.step("unit", || tests.unit(native));
        }
        let foreign = thread::scope(|scope| {
            // These steps leave a CPU idle.
            let builds = scope.spawn(|| build_foreign_when_idle(options, &boots, &report));
            if options.wants("host") {
                report.step("host", || tests.host(native, Mode::Full, &[""]));
                report.step("host-light", || tests.host(native, Mode::Light, HOST_IN_LIGHT_MODE));
            }
            if options.wants("packages") {
                report.step("packages", || service::check_packages(native));
            }
            if options.wants("service") {
                report.step("service", || tests.service(native));
            }
            builds.join().unwrap_or_default()
        });
        let builds = Builds { native, foreign };
        if !boots.is_empty() {
            report.step("guest-list", || ensure_every_test_has_a_guest(native));
        }
        let is_only_guest = boots.len() == 1;
        let boot = |boot: &&Boot| {
            report.step(boot.name, || tests.guest(boot, &builds, is_only_guest));
        };
        // A guest with more CPUs keeps them all spinning, which would starve the CPUs of another.
        let (large, usual): (Vec<&Boot>, Vec<&Boot>) =
            boots.iter().partition(|boot| boot.cpus > guest::DEFAULT_CPUS);
        large.iter().for_each(boot);
        for_each_at_once(&usual, GUESTS_AT_ONCE, boot);
    }
    // It comes last because it replaces the binary that the others use.
    if options.names("install") || (options.only.is_empty() && options.test_filters.is_empty()) {
        report.step("install", install::check);
    }
    report.finish()?;
    ensure!(
        tests.selected.load(Relaxed) > 0 || options.test_filters.is_empty(),
        "no test in these steps has {} in its name",
        tests.filters.join(" or "),
    );
    Ok(())
}

/// Works through `items` in order, on `threads` threads.
fn for_each_at_once<T: Sync>(items: &[T], threads: usize, work: impl Fn(&T) + Sync) {
    let next = AtomicUsize::new(0);
    thread::scope(|scope| {
        for _ in 0..threads {
            scope.spawn(|| {
                while let Some(item) = items.get(next.fetch_add(1, Relaxed)) {
                    work(item);
                }
            });
        }
    });
}

/// Fills the cache while the compiler works. The step that needs a download reports its failure.
fn download(options: &Options, boots: &[&Boot]) {
    if options.wants("host") {
        let _ = test_tools::for_host();
    } else if !boots.is_empty() {
        let _ = test_tools::for_workloads();
    }
    if options.wants("manifests") {
        let _ = kubernetes::validator();
    }
    if options.wants("packages") {
        let _ = deb::provide_lintian();
    }
    if options.wants("service") {
        let _ = service::prepare();
    }
    if options.wants("ports") {
        let _ = Arch::ALL.into_iter().try_for_each(binaries::provide_cross_compiler);
    }
    for boot in boots {
        for kernel in boot.kernels() {
            let _ = Kernel::fetch(kernel).and_then(|kernel| guest::prepare(&kernel));
        }
    }
}

/// The executables for each architecture.
struct Builds<'a> {
    native: &'a Binaries,
    foreign: BTreeMap<Arch, Binaries>,
}

impl Builds<'_> {
    fn of(&self, arch: Arch) -> Result<&Binaries> {
        if arch == Arch::Amd64 {
            return Ok(self.native);
        }
        self.foreign.get(&arch).with_context(|| format!("the build for {arch} failed"))
    }
}

/// Builds for each other architecture that a guest has, and lints the code for all of them.
fn build_foreign_when_idle(
    options: &Options,
    boots: &[&Boot],
    report: &Report,
) -> BTreeMap<Arch, Binaries> {
    // SAFETY: the call takes no pointer. It affects only this thread and what that starts.
    unsafe { libc::nice(19) };
    let kernels = boots.iter().flat_map(|boot| boot.kernels());
    let booted: BTreeSet<_> = kernels.filter_map(|name| kernel::arch_of(name).ok()).collect();
    let mut builds = BTreeMap::new();
    for arch in Arch::ALL.into_iter().filter(|&arch| arch != Arch::Amd64) {
        let machine = arch.facts().machine;
        if booted.contains(&arch) {
            let built = report.step(&format!("build-{machine}"), || Binaries::foreign(arch));
            builds.extend(built.map(|binaries| (arch, binaries)));
        }
        if options.wants("ports") {
            report.step(&format!("clippy-{machine}"), || binaries::clippy_for(arch));
        }
    }
    builds
}

/// Returns the native executables, if they are needed and could be built.
fn lint_and_build(options: &Options, boots: &[&Boot], report: &Report) -> Option<Binaries> {
    if options.wants("fmt") {
        report.step("fmt", || process::run(workspace::cargo("fmt").args(["--all", "--check"])));
    }
    if options.wants("clippy") {
        report.step("clippy", || {
            let arguments = ["--all-targets", "--", "-D", "warnings"];
            process::run(binaries::native_cargo("clippy").args(arguments))?;
            ebpf::clippy()
        });
    }
    if options.wants("ebpf") {
        report.step("ebpf", ebpf::check);
    }
    let mut native = None;
    if STEPS_AFTER_BUILD.iter().any(|step| options.wants(step)) || !boots.is_empty() {
        native = report.step("build", Binaries::native);
    }
    if options.wants("sparse") {
        report.step("sparse", module::lint);
    }
    if options.wants("shellcheck") {
        report.step("shellcheck", shell::lint);
    }
    if options.wants("manifests") {
        report.step("manifests", kubernetes::check);
    }
    native
}

/// Runs the tests that pass the user's filters, and counts them.
struct Tests<'a> {
    filters: &'a [String],
    selected: AtomicUsize,
}

impl Tests<'_> {
    fn unit(&self, native: &Binaries) -> Result<()> {
        for executable in native.unit_tests() {
            if !self.select(executable.test_names()?).is_empty() {
                process::run(
                    Command::new(&executable.path)
                        .args(self.filters)
                        .current_dir(&executable.package_folder)
                        .env("CARGO_MANIFEST_DIR", &executable.package_folder),
                )?;
            }
        }
        Ok(())
    }

    fn host(&self, native: &Binaries, mode: Mode, filters: &[&str]) -> Result<()> {
        let executable = native.end_to_end("host")?;
        let names = self.select(matching(executable, filters)?);
        if names.is_empty() {
            return Ok(());
        }
        let path = process::search_path(&[&test_tools::for_host()?])?;
        let (name, value) = mode.variable();
        let mut variables = vec![("PATH", path), (name, value.into())];
        variables.extend(native.variables()?.map(|(name, path)| (name, OsString::from(path))));
        process::run(
            process::as_root("timeout", &variables)?
                .args(["--foreground", HOST_TIMEOUT])
                .arg(&executable.path)
                // A failure is explained at once, beside its test. A captured explanation would
                // come after the last test, and be lost if the timeout ended the run.
                .args(["--test-threads=1", "--nocapture", "--exact"])
                .args(names)
                .current_dir(&executable.package_folder),
        )
    }

    fn guest(&self, boot: &Boot, builds: &Builds, is_only_guest: bool) -> Result<()> {
        let native = builds.native;
        let names = self.select(matching(native.end_to_end("guest")?, boot.filters)?);
        if names.is_empty() {
            return Ok(());
        }
        let kernel = Kernel::fetch(boot.kernel)?;
        let binaries = builds.of(kernel.arch)?;
        let mut guest = Guest::new(kernel);
        guest
            .preempt(boot.model)
            .append(boot.append)
            .memory_mb(boot.memory_mb)
            .cpus(boot.cpus)
            .timeout(boot.timeout);
        let (name, value) = boot.mode.variable();
        guest.env(name, value);
        if let Some(cpu) = boot.cpu {
            guest.cpu(cpu);
        }
        if !is_only_guest {
            guest.label_output(boot.name);
        }
        if boot.single_threaded {
            guest.single_threaded();
        }
        if boot.has_image {
            guest.env("KSPAN_IMAGE", service::image(native)?);
        }
        let share = tempfile::tempdir()?;
        if let Some(kernel) = boot.after_kernel {
            let kernel = Kernel::fetch(kernel)?;
            let binaries = builds.of(kernel.arch)?;
            let mut earlier = Guest::new(kernel);
            earlier
                .timeout(boot.timeout)
                .env(name, value)
                .share(share.path())
                .label_output(boot.name);
            run_in(&mut earlier, binaries, "guest", &names)?;
            guest.share(share.path());
        }
        run_in(&mut guest, binaries, "guest", &names)
    }

    fn service(&self, native: &Binaries) -> Result<()> {
        let names = self.select(native.end_to_end("service")?.test_names()?);
        if names.is_empty() {
            return Ok(());
        }
        run_in(&mut service::guest(native)?, native, "service", &names)
    }

    fn select(&self, mut names: Vec<String>) -> Vec<String> {
        if !self.filters.is_empty() {
            names.retain(|name| self.filters.iter().any(|filter| name.contains(filter)));
        }
        self.selected.fetch_add(names.len(), Relaxed);
        names
    }
}

/// Boots `guest`, and runs the tests `names` of the end-to-end `target` in it.
fn run_in(guest: &mut Guest, binaries: &Binaries, target: &str, names: &[String]) -> Result<()> {
    for (name, path) in binaries.variables()? {
        guest.env(name, path);
    }

    let executable = binaries.end_to_end(target)?.path.to_string_lossy();
    let mut command = vec![&*executable, "--test-threads=1", "--exact"];
    command.extend(names.iter().map(String::as_str));
    let outcome = stale_breakpoint::outlast(|| guest.run(&command))?;
    ensure!(outcome.status == 0, "its tests failed (exit status {})", outcome.status);
    ensure!(
        outcome.output.contains(&format!(" {} passed;", names.len())),
        "not all of its {} tests ran; is one ignored, or not built for this architecture?",
        names.len(),
    );
    Ok(())
}

fn ensure_every_test_has_a_guest(native: &Binaries) -> Result<()> {
    let mut names = native.end_to_end("guest")?.test_names()?;
    let filters = || BOOTS.iter().flat_map(|boot| boot.filters);
    names.retain(|name| !filters().any(|filter| name.contains(filter)));
    ensure!(names.is_empty(), "no guest runs {}; see xtask/src/suite.rs", names.join(", "));
    Ok(())
}

/// The tests whose names contain any of `filters`, each of which must match one.
fn matching(executable: &Executable, filters: &[&str]) -> Result<Vec<String>> {
    ensure!(!filters.is_empty(), "it has no filters; give it some in xtask/src/suite.rs");
    let mut names = executable.test_names()?;
    for filter in filters {
        ensure!(
            names.iter().any(|name| name.contains(filter)),
            "no test of the target {} has {filter:?} in its name; see xtask/src/suite.rs",
            executable.name,
        );
    }
    names.retain(|name| filters.iter().any(|filter| name.contains(filter)));
    Ok(names)
}
