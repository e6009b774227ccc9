//! A sandbox whose root is an unpacked Debian with its compilers.
//!
//! Kernels and modules are built in it, because their build tools need a newer C library, compiler
//! and pahole than this machine may have.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::arch::Arch;
use crate::debian::{Archive, TOOLS_SUITE};
use crate::{cache, files, packages, process};

const GCC: &str = "gcc-14";
/// What every build by Kbuild calls, besides the compiler.
const BASIC_TOOLS: [&str; 11] = [
    "bash",
    "coreutils",
    "dash",
    "diffutils",
    "findutils",
    "gawk",
    "grep",
    "libssl3t64",
    "make",
    "pahole",
    "sed",
];

/// What a whole kernel's build calls, beyond what a module's does.
const KERNEL_TOOLS: [&str; 11] = [
    "bc",
    "bison",
    "flex",
    "gzip",
    "libc6-dev",
    "libelf-dev",
    "perl-base",
    "pkgconf",
    "python3",
    "tar",
    "zlib1g-dev",
];

pub struct Sandbox {
    bwrap: Command,
}

impl Sandbox {
    /// A sandbox that can build a whole kernel for `arch`.
    pub fn for_kernels(arch: Arch) -> Result<Self> {
        Self::new(&format!("kernel-compilers-{arch}"), &[arch], &KERNEL_TOOLS)
    }

    /// A sandbox that can build a module for `arch`.
    pub fn for_modules(arch: Arch) -> Result<Self> {
        /// The default run boots Debian's kernels for these, and needs no more than this.
        const STOCK: [Arch; 2] = [Arch::Amd64, Arch::Arm64];
        if STOCK.contains(&arch) {
            Self::new("module-compilers", &STOCK, &["sparse"])
        } else {
            Self::for_kernels(arch)
        }
    }

    /// A sandbox with the compiler for each of `arches`, and with the Debian packages `tools`.
    /// They are kept in the cache under `name`.
    fn new(name: &str, arches: &[Arch], tools: &[&str]) -> Result<Self> {
        packages::install(&["bubblewrap"])?;
        process::capture(Command::new("bwrap").args(["--ro-bind", "/", "/", "true"])).context(
            "bubblewrap cannot make a sandbox; allow it user namespaces, or run as root",
        )?;
        let tree = cache::entry(name, |tree| unpack(arches, tools, tree))?;

        let mut sandbox = Self { bwrap: Command::new("bwrap") };
        sandbox.add_folders(&tree, "usr", "")?;
        sandbox.add_folders(&tree, "usr/lib", "")?;
        Ok(sandbox)
    }

    /// Shows those folders in `parent` of `tree` whose names start with `prefix`.
    pub fn add_folders(&mut self, tree: &Path, parent: &str, prefix: &str) -> Result<()> {
        for path in files::list(&tree.join(parent))? {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            // Several trees meet in these two, so they are put together from their parts.
            let is_shared = ["lib", "src"].contains(&&*name);
            if path.is_dir() && name.starts_with(prefix) && !is_shared {
                self.bwrap.arg("--ro-bind").arg(&path).arg(format!("/{parent}/{name}"));
            }
        }
        Ok(())
    }

    /// A command that runs its arguments in the sandbox, with `folder` as /build.
    pub fn command(self, folder: &Path) -> Command {
        let mut bwrap = self.bwrap;
        for name in ["bin", "lib", "lib64"] {
            bwrap.args(["--symlink", &format!("usr/{name}"), name]);
        }
        bwrap
            .args(["--dev", "/dev", "--proc", "/proc", "--tmpfs", "/tmp"])
            .arg("--bind")
            .args([folder, Path::new("/build")])
            .args(["--chdir", "/build", "--die-with-parent", "--clearenv"])
            .args(["--setenv", "PATH", "/usr/bin", "--"]);
        bwrap
    }
}

/// The variables that make Kbuild use the sandbox's compiler for `arch`.
pub fn kbuild_variables(arch: Arch) -> [String; 4] {
    let prefix = arch.tool("");
    [
        format!("ARCH={}", arch.facts().kbuild),
        format!("CROSS_COMPILE={prefix}"),
        format!("CC={prefix}{GCC}"),
        format!("HOSTCC={GCC}"),
    ]
}

fn unpack(arches: &[Arch], tools: &[&str], tree: &Path) -> Result<()> {
    let compilers: Vec<_> = arches.iter().map(|arch| arch.tool_package(GCC)).collect();
    let mut wanted = vec![GCC];
    wanted.extend(compilers.iter().map(String::as_str));
    wanted.extend(BASIC_TOOLS);
    wanted.extend(tools);
    Archive::open(TOOLS_SUITE, Arch::Amd64)?.unpack_with_dependencies(&wanted, tree)?;
    // An installation would make these links.
    let programs: PathBuf = tree.join("usr/bin");
    symlink("gawk", programs.join("awk"))?;
    symlink(GCC, programs.join("gcc"))?;
    Ok(())
}
