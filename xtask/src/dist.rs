//! `cargo xtask dist`: a .deb, an .rpm, a tarball and a container image for each architecture.

pub mod deb;
pub mod image;
mod payload;
mod rpm;
mod tarball;

use std::fmt::Write;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

pub use self::payload::{Linkage, Payload};
use crate::arch::Arch;
use crate::binaries::Binaries;
use crate::{files, workspace};

/// Every package of the workspace has the same version.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");

pub fn run() -> Result<()> {
    ensure!(cfg!(target_arch = "x86_64"), "packages are built on x86-64; run this there");
    let folder = workspace::target().join("dist");
    files::remove_folder(&folder)?;
    files::make_folder(&folder)?;

    let native = Binaries::for_release(Arch::Amd64)?;
    let mut packages = Vec::new();
    for arch in Arch::ALL {
        let binaries = Binaries::for_release(arch)?;
        let payload = Payload {
            version: VERSION,
            arch,
            program: binaries.kspan()?,
            linkage: Linkage::Static,
            native_program: native.kspan()?,
        };
        let deb = deb::build(&payload, deb::Compression::Small, &folder)?;
        deb::lint(&deb)?;
        packages.extend([deb, rpm::build(&payload, &folder)?, tarball::build(&payload, &folder)?]);
        packages.push(image::build(&payload, &folder)?);
    }
    write_checksums(&packages, &folder)?;
    packages.iter().for_each(|package| println!("{}", package.display()));
    Ok(())
}

/// Builds the formats that no guest installs, which fails if a file is missing or left over.
pub fn rehearse(payload: &Payload, folder: &Path) -> Result<()> {
    rpm::build(payload, folder)?;
    tarball::build(payload, folder).map(drop)
}

fn write_checksums(packages: &[PathBuf], folder: &Path) -> Result<()> {
    let mut text = String::new();
    for package in packages {
        let name = package.strip_prefix(folder)?.display();
        writeln!(text, "{}  {name}", files::digest(&files::read(package)?))?;
    }
    files::write(&folder.join("SHA256SUMS"), text)
}
