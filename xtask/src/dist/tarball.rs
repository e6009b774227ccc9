//! The archive for any other distribution: `etc` and `usr/local`, in one folder.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use super::Payload;
use crate::process;

/// Builds the archive in `folder`, and returns its path.
pub fn build(payload: &Payload, folder: &Path) -> Result<PathBuf> {
    let name = format!("kspan-{}-linux-{}", payload.version, payload.arch.facts().machine);
    let scratch = tempfile::tempdir()?;
    payload.lay_out(&scratch.path().join(&name), "usr/local")?;
    let archive = folder.join(format!("{name}.tar.gz"));
    process::capture(
        Command::new("tar")
            .args(["--create", "--gzip", "--sort=name", "--owner=root:0", "--group=root:0"])
            .arg("--file")
            .arg(&archive)
            .arg(name)
            .current_dir(scratch.path()),
    )?;
    Ok(archive)
}
