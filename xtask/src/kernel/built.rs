//! Small kernels that are built from Debian's source, for options that Debian's own images lack.

use std::collections::HashSet;
use std::path::Path;
use std::process::Command;
use std::{fs, thread};

use anyhow::{Context, Result, ensure};

use super::{Headers, Kernel, Model};
use crate::arch::Arch;
use crate::debian::Archive;
use crate::sandbox::{self, Sandbox};
use crate::{cache, files, packages, process};

const GUEST: &str = include_str!("config/guest.config");
const X86: &str = include_str!("config/x86.config");
const PPC64LE: &str = include_str!("config/ppc64le.config");
const S390X: &str = include_str!("config/s390x.config");
const PORT: &str = include_str!("config/port.config");
const LOCKDEP: &str = include_str!("config/lockdep.config");

/// How to build one kernel.
pub struct Recipe {
    pub name: &'static str,
    pub suite: &'static str,
    pub arch: Arch,
    /// The default comes first.
    pub models: &'static [Model],
    /// Fragments of a `.config`. Every option that they do not name is off, or has its default.
    options: &'static [&'static str],
    /// The file that QEMU boots. Its name is also the target that makes it.
    image: &'static str,
    /// Whether to keep the headers that the test module is built against.
    headers: bool,
}

pub const RECIPES: [Recipe; 4] = [
    Recipe {
        name: "6.1-lockdep",
        suite: "bookworm-security",
        arch: Arch::Amd64,
        models: &[Model::Full, Model::None, Model::Voluntary],
        options: &[GUEST, X86, LOCKDEP, "CONFIG_PREEMPT=y\nCONFIG_PROVE_RAW_LOCK_NESTING=y\n"],
        image: "vmlinux",
        headers: false,
    },
    Recipe {
        name: "7.x-rt-lockdep",
        suite: "forky",
        arch: Arch::Amd64,
        models: &[Model::Full, Model::Lazy],
        options: &[
            GUEST,
            X86,
            LOCKDEP,
            "CONFIG_EXPERT=y\nCONFIG_PREEMPT_RT=y\nCONFIG_PROVE_RAW_LOCK_NESTING=y\n",
        ],
        image: "vmlinux",
        headers: false,
    },
    // Debian's own kernels for these two have no BTF.
    Recipe {
        name: "7.x-ppc64le",
        suite: "trixie-backports",
        arch: Arch::Ppc64le,
        models: &[Model::Lazy, Model::Full],
        options: &[GUEST, PORT, PPC64LE],
        image: "vmlinux",
        headers: true,
    },
    Recipe {
        name: "7.x-s390x",
        suite: "trixie-backports",
        arch: Arch::S390x,
        models: &[Model::Lazy, Model::Full],
        options: &[GUEST, PORT, S390X],
        image: "arch/s390/boot/bzImage",
        headers: true,
    },
];

impl Recipe {
    /// The kernel, which is built unless it is in the cache.
    pub fn kernel(&self) -> Result<Kernel> {
        let options = self.options.concat();
        let entry = format!("kernel-{}", self.release());
        let folder = cache::entry(&entry, |folder| self.build(&options, folder))
            .with_context(|| format!("cannot build kernel {} from {}", self.name, self.suite))?;
        let headers = Headers { tree: folder.clone(), release: self.release() };
        Ok(Kernel {
            name: self.name.to_owned(),
            arch: self.arch,
            models: self.models,
            image: folder.join("image"),
            config: Some(folder.join("config")),
            modules: None,
            headers: self.headers.then_some(headers),
        })
    }

    /// A name that changes with the options, so that nothing built for other options is used.
    fn release(&self) -> String {
        format!("{}-{}", self.name, &files::digest(self.options.concat().as_bytes())[..12])
    }

    /// Leaves `image`, `config` and perhaps the headers in `folder`.
    fn build(&self, options: &str, folder: &Path) -> Result<()> {
        let source = folder.join("source");
        self.fetch_source(&source)?;
        self.configure(options, &source)?;

        eprintln!("xtask: compiling kernel {}, which takes some minutes", self.name);
        let jobs = thread::available_parallelism()?;
        let target = Path::new(self.image).file_name().unwrap_or_default();
        process::capture(self.make(&source)?.arg(format!("--jobs={jobs}")).arg(target))?;
        if self.headers {
            self.keep_headers(&source, folder)?;
        }
        // The debug information was needed only to make the BTF.
        let strip = self.arch.tool("strip");
        process::capture(self.sandbox(&source)?.args([&strip, "--strip-debug", "vmlinux"]))?;

        files::copy(&source.join(self.image), &folder.join("image"))?;
        files::copy(&source.join(".config"), &folder.join("config"))?;
        files::remove_folder(&source)
    }

    /// Lays out in `folder` what a module is built against, as Debian's header packages do.
    fn keep_headers(&self, source: &Path, folder: &Path) -> Result<()> {
        // This lists the symbols that the kernel exports.
        process::capture(self.make(source)?.arg("modules"))?;
        // With two compilers, the script would rebuild the tools to run on the guest.
        let install = "CC=$$HOSTCC scripts/package/install-extmod-build headers";
        let mut make = self.make(source)?;
        process::capture(make.arg("run-command").arg(format!("KBUILD_RUN_COMMAND={install}")))?;
        let sources = folder.join("usr/src");
        files::make_folder(&sources)?;
        files::make_folder(&folder.join("usr/lib"))?;
        let headers = sources.join(format!("linux-headers-{}", self.release()));
        Ok(fs::rename(source.join("headers"), headers)?)
    }

    /// Unpacks the suite's newest source, which has Debian's patches, into `source`.
    fn fetch_source(&self, source: &Path) -> Result<()> {
        packages::install(&["xz-utils"])?;
        let archive = Archive::open(self.suite, Arch::Amd64)?;
        let dependencies = archive.dependencies("linux-source")?;
        let package = dependencies.iter().find(|name| name.starts_with("linux-source-"));
        let package = package.context("linux-source depends on no source")?;
        let unpacked = source.join("package");
        archive.unpack(&[package], &unpacked)?;
        drop(archive);

        let tarball = unpacked.join(format!("usr/src/{package}.tar.xz"));
        let mut tar = Command::new("tar");
        tar.args(["--extract", "--no-same-owner", "--strip-components=1", "--file"]).arg(tarball);
        process::capture(tar.current_dir(source))?;
        files::remove_folder(&unpacked)
    }

    fn configure(&self, options: &str, source: &Path) -> Result<()> {
        // Starting from nothing keeps the build short. The options come on top in a second step,
        // so that whatever they bring into view gets its default, and not "no".
        process::capture(self.make(source)?.arg("allnoconfig"))?;
        let path = source.join(".config");
        files::write(&path, files::read_text(&path)? + options)?;
        process::capture(self.make(source)?.arg("olddefconfig"))?;

        // Kconfig drops an option with a missing dependency in silence. A checker that is not
        // there would pass every test.
        let config = files::read_text(&path)?;
        let missing = missing_options(options, &config);
        ensure!(missing.is_empty(), "its source does not take {}", missing.join(", "));
        Ok(())
    }

    fn make(&self, source: &Path) -> Result<Command> {
        let mut make = self.sandbox(source)?;
        make.arg("make").args(sandbox::kbuild_variables(self.arch));
        Ok(make)
    }

    fn sandbox(&self, source: &Path) -> Result<Command> {
        Ok(Sandbox::for_kernels(self.arch)?.command(source))
    }
}

/// The options that are turned on in `wanted`, and not in `config`.
fn missing_options<'a>(wanted: &'a str, config: &str) -> Vec<&'a str> {
    let present: HashSet<_> = config.lines().collect();
    let turned_on = wanted.lines().filter(|line| line.ends_with("=y"));
    turned_on.filter(|line| !present.contains(line)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_option_that_kconfig_dropped_is_missing() {
        let wanted = "# A comment.\nCONFIG_A=y\nCONFIG_B=y\nCONFIG_C=n\n";
        let config = "CONFIG_A=y\n# CONFIG_B is not set\nCONFIG_BB=y\n";
        assert_eq!(missing_options(wanted, config), ["CONFIG_B=y"]);
    }
}
