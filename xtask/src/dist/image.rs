//! The container image: an archive in the OCI image layout, with one layer.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use serde_json::{Value, json};

use super::payload::{self, Linkage, Payload};
use crate::{files, process, workspace};

const MANIFEST_TYPE: &str = "application/vnd.oci.image.manifest.v1+json";

/// The same files always give the same bytes, and so the same digest.
fn tar(folder: &Path) -> Result<Vec<u8>> {
    let mut tar = Command::new("tar");
    tar.args(["--create", "--sort=name", "--mtime=@0", "--owner=root:0", "--group=root:0", "."]);
    process::capture_bytes(tar.current_dir(folder))
}

/// Stores `bytes` under their digest, and returns the descriptor that refers to them.
fn add_blob(layout: &Path, media_type: &str, bytes: &[u8]) -> Result<Value> {
    let digest = files::digest(bytes);
    files::write(&layout.join("blobs/sha256").join(&digest), bytes)?;
    Ok(
        json!({ "mediaType": media_type, "digest": format!("sha256:{digest}"), "size": bytes.len() }),
    )
}

fn layer(payload: &Payload) -> Result<Vec<u8>> {
    let root = tempfile::tempdir()?;
    let root = root.path();
    payload.write_program(&root.join("usr/bin"))?;
    for name in ["LICENSE-APACHE", "LICENSE-MIT"] {
        files::copy(&workspace::root().join(name), &root.join("usr/share/doc/kspan").join(name))?;
    }
    files::make_folder(&root.join("var/lib/kspan"))?;
    if payload.linkage == Linkage::Dynamic {
        let listing = process::capture(Command::new("ldd").arg(payload.program))?;
        for library in listing.split_whitespace().filter_map(|word| word.strip_prefix('/')) {
            files::copy(&Path::new("/").join(library), &root.join(library))?;
        }
    }
    payload::set_modes(root)?;
    tar(root)
}

/// Builds the archive in `folder`, and returns its path.
pub fn build(payload: &Payload, folder: &Path) -> Result<PathBuf> {
    let layout = tempfile::tempdir()?;
    let layout = layout.path();
    let layer = add_blob(layout, "application/vnd.oci.image.layer.v1.tar", &layer(payload)?)?;
    let architecture = payload.arch.facts().oci;
    let config = json!({
        "architecture": architecture,
        "os": "linux",
        "config": { "Entrypoint": ["/usr/bin/kspan"], "Cmd": ["run"], "Env": ["PATH=/usr/bin"] },
        "rootfs": { "type": "layers", "diff_ids": [layer["digest"]] },
    });
    let config = add_blob(
        layout,
        "application/vnd.oci.image.config.v1+json",
        config.to_string().as_bytes(),
    )?;
    let manifest = json!({ "schemaVersion": 2, "mediaType": MANIFEST_TYPE, "config": config, "layers": [layer] });
    let mut manifest = add_blob(layout, MANIFEST_TYPE, manifest.to_string().as_bytes())?;
    manifest["platform"] = json!({ "architecture": architecture, "os": "linux" });
    manifest["annotations"] = json!({
        "org.opencontainers.image.ref.name": payload.version,
        "io.containerd.image.name": format!("localhost/kspan:{}", payload.version),
    });
    let index = json!({ "schemaVersion": 2, "manifests": [manifest] });
    files::write(&layout.join("index.json"), index.to_string())?;
    files::write(&layout.join("oci-layout"), json!({ "imageLayoutVersion": "1.0.0" }).to_string())?;
    payload::set_modes(layout)?;

    let archive = folder.join(format!("kspan-{}-{architecture}.oci.tar", payload.version));
    files::write(&archive, tar(layout)?)?;
    Ok(archive)
}
