//! Fetches and unpacks packages of any Debian suite, without installing them.
//!
//! apt does the work and checks the signatures, in a state folder of its own: the machine's
//! sources and package lists are left alone, and its proxy settings apply.

use std::env;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail};

use crate::arch::Arch;
use crate::{cache, files, packages, process};

/// The suite that supplies QEMU, busybox and the compiler for kernel modules.
pub const TOOLS_SUITE: &str = "trixie";
/// A suite whose signature old keyrings can check, and whose keyring knows the newer suites.
const KEYRING_SUITE: &str = "bookworm";
const KEYRING_PACKAGE: &str = "debian-archive-keyring";
const KEYRING: &str = "usr/share/keyrings/debian-archive-keyring.gpg";

/// One suite for one architecture, with its package list up to date.
pub struct Archive {
    state: PathBuf,
    _lock: File,
}

impl Archive {
    pub fn open(suite: &str, arch: Arch) -> Result<Self> {
        let keyring = cache::entry(KEYRING_PACKAGE, |folder| {
            packages::install(&[KEYRING_PACKAGE])?;
            Self::open_with(KEYRING_SUITE, Arch::Amd64, &Path::new("/").join(KEYRING))?
                .unpack(&[KEYRING_PACKAGE], folder)
        })?;
        Self::open_with(suite, arch, &keyring.join(KEYRING))
    }

    fn open_with(suite: &str, arch: Arch, keyring: &Path) -> Result<Self> {
        let name = format!("apt-{suite}-{arch}");
        let archive = Self { state: cache::root()?.join(&name), _lock: cache::lock(&name)? };
        let mirror = mirror(suite)?;
        let state = &archive.state;
        files::make_folder(&state.join("lists/partial"))?;
        files::make_folder(&state.join("empty"))?;
        files::write(&state.join("status"), "")?;
        let keyring = keyring.display();
        files::write(
            &state.join("sources.list"),
            format!("deb [signed-by={keyring} target=Packages] {mirror} {suite} main\n"),
        )?;
        let state = state.display();
        files::write(
            &archive.state.join("apt.conf"),
            format!(
                r#"Dir::State "{state}";
                Dir::State::status "{state}/status";
                Dir::Cache "{state}";
                Dir::Cache::pkgcache "pkgcache.bin";
                Dir::Etc::sourcelist "{state}/sources.list";
                Dir::Etc::sourceparts "{state}/empty";
                Dir::Etc::preferences "{state}/status";
                Dir::Etc::preferencesparts "{state}/empty";
                #clear APT::Architectures;
                #clear APT::Default-Release;
                #clear APT::Update::Pre-Invoke;
                #clear APT::Update::Post-Invoke;
                #clear APT::Update::Post-Invoke-Success;
                APT::Architecture "{arch}";
                APT::Architectures "{arch}";
                APT::Install-Recommends "false";
                APT::Sandbox::User "root";
                APT::Update::Error-Mode "any";
                Acquire::Retries "3";
                "#
            ),
        )?;
        process::capture(archive.apt("apt-get").arg("update")).with_context(|| {
            format!(
                "cannot read Debian's {suite}; check the network, upgrade {KEYRING_PACKAGE}, \
                 or name another mirror in {}",
                mirror_variable(suite),
            )
        })?;
        Ok(archive)
    }

    /// The names of the packages that the newest version of `package` depends on.
    pub fn dependencies(&self, package: &str) -> Result<Vec<String>> {
        let mut show = self.apt("apt-cache");
        let record = process::capture(show.args(["show", "--no-all-versions", package]))?;
        Ok(parse_dependencies(&record))
    }

    /// Unpacks exactly `packages` into `folder`.
    pub fn unpack(&self, packages: &[impl AsRef<str>], folder: &Path) -> Result<()> {
        let downloads = folder.join("downloads");
        files::make_folder(&downloads)?;
        process::capture(
            self.apt("apt-get")
                .arg("download")
                .args(packages.iter().map(AsRef::as_ref))
                .current_dir(&downloads),
        )?;
        for package in files::list(&downloads)? {
            let mut dpkg = Command::new("dpkg-deb");
            process::capture(dpkg.arg("--extract").arg(package).arg(folder))?;
        }
        files::remove_folder(&downloads)
    }

    /// Unpacks `packages` and all that they depend on into `folder`.
    pub fn unpack_with_dependencies(&self, packages: &[&str], folder: &Path) -> Result<()> {
        self.unpack(&self.closure(packages)?, folder)
    }

    /// `packages` and all that they depend on.
    pub fn closure(&self, packages: &[&str]) -> Result<Vec<String>> {
        let mut simulation = self.apt("apt-get");
        let plan = process::capture(simulation.args(["install", "--simulate"]).args(packages))?;
        let names = plan.lines().filter_map(|line| line.strip_prefix("Inst ")?.split(' ').next());
        Ok(names.map(str::to_owned).collect())
    }

    /// Tells the dpkg under `root` that it has `packages`, so that others can depend on them.
    pub fn record_as_installed(&self, packages: &[String], root: &Path) -> Result<()> {
        const FIELDS: [&str; 6] =
            ["Package:", "Version:", "Architecture:", "Maintainer:", "Provides:", "Description:"];
        let mut show = self.apt("apt-cache");
        let records = process::capture(show.args(["show", "--no-all-versions"]).args(packages))?;
        let mut status = String::new();
        for record in records.split("\n\n") {
            let kept = record.lines().filter(|line| FIELDS.iter().any(|f| line.starts_with(f)));
            status.extend(kept.flat_map(|line| [line, "\n"]));
            status.push_str("Status: install ok installed\n\n");
        }
        let database = root.join("var/lib/dpkg");
        files::write(&database.join("status"), status)?;
        let list = |package| database.join(format!("info/{package}.list"));
        packages.iter().try_for_each(|package| files::write(&list(package), ""))
    }

    fn apt(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.arg("-c").arg(self.state.join("apt.conf"));
        command.env("LC_ALL", "C");
        command
    }
}

/// The packages in a record's `Depends` field; of alternatives, the first.
fn parse_dependencies(record: &str) -> Vec<String> {
    let field = record.lines().find_map(|line| line.strip_prefix("Depends:"));
    field
        .unwrap_or_default()
        .split(',')
        .filter_map(|entry| entry.split_whitespace().next())
        .map(str::to_owned)
        .collect()
}

fn is_security(suite: &str) -> bool {
    suite.ends_with("-security")
}

fn mirror_variable(suite: &str) -> &'static str {
    if is_security(suite) { "KSPAN_DEBIAN_SECURITY_MIRROR" } else { "KSPAN_DEBIAN_MIRROR" }
}

fn mirror(suite: &str) -> Result<String> {
    let variable = mirror_variable(suite);
    if let Ok(mirror) = env::var(variable) {
        return Ok(mirror);
    }
    let label = if is_security(suite) { "Debian-Security" } else { "Debian" };
    if let Some(mirror) = configured_mirror(label)? {
        return Ok(mirror);
    }
    if is_security(suite) {
        return Ok(mirror(TOOLS_SUITE)?.trim_end_matches('/').to_owned() + "-security");
    }
    // apt knows whose a source is only once it has read it.
    packages::update()?;
    match configured_mirror(label)? {
        Some(mirror) => Ok(mirror),
        None => bail!(
            "this machine's apt sources name no Debian mirror, and the test kernels are Debian's; \
             set {variable} to the address of one"
        ),
    }
}

fn configured_mirror(label: &str) -> Result<Option<String>> {
    let addresses = process::capture(
        Command::new("apt-get")
            .args(["indextargets", "--format", "$(REPO_URI)"])
            .arg(format!("Label: {label}")),
    )?;
    Ok(addresses.lines().next().map(str::to_owned))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dependencies_lose_their_versions_and_alternatives() {
        let record = "Package: a\nPre-Depends: z\nDepends: b (= 1), c | d (>= 2), e\nSize: 3";
        assert_eq!(parse_dependencies(record), ["b", "c", "e"]);
        assert!(parse_dependencies("Package: a").is_empty());
    }
}
