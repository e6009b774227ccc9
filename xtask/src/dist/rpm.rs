//! The package for Fedora, RHEL and SUSE.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use super::Payload;
use crate::{packages, process, workspace};

/// Builds the package in `folder`, and returns its path.
pub fn build(payload: &Payload, folder: &Path) -> Result<PathBuf> {
    packages::provide(&[("rpmbuild", "rpm")])?;
    let scratch = tempfile::tempdir()?;
    let tree = scratch.path().join("tree");
    payload.lay_out(&tree, "usr")?;

    let machine = payload.arch.facts().machine;
    let name = format!("kspan-{}-1.{machine}.rpm", payload.version);
    let mut rpmbuild = Command::new("rpmbuild");
    for definition in [
        format!("kspan_version {}", payload.version),
        format!("kspan_tree {}", tree.display()),
        format!("_topdir {}", scratch.path().display()),
        format!("_dbpath {}/database", scratch.path().display()),
        format!("_rpmdir {}", folder.display()),
        format!("_rpmfilename {name}"),
        "_buildhost localhost".to_owned(),
    ] {
        rpmbuild.args(["--define", &definition]);
    }
    rpmbuild.args(["-bb", "--target", &format!("{machine}-linux")]);
    process::capture(rpmbuild.arg(workspace::root().join("deploy/rpm/kspan.spec")))?;
    Ok(folder.join(name))
}
