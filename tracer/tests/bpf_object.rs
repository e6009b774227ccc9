//! The checked-in BPF objects must have been built from the checked-in source.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::{fs, io};

use sha2::{Digest, Sha256};

fn digests(root: &Path, path: PathBuf, found: &mut BTreeMap<PathBuf, String>) -> io::Result<()> {
    if root.join(&path).is_dir() {
        return fs::read_dir(root.join(&path))?
            .try_for_each(|entry| digests(root, path.join(entry?.file_name()), found));
    }
    let digest = Sha256::digest(fs::read(root.join(&path))?);
    found.insert(path, format!("{digest:x}"));
    Ok(())
}

#[test]
fn the_objects_are_not_stale() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let mut actual = BTreeMap::new();
    for input in [
        "tracer-common/Cargo.toml",
        "tracer-common/src",
        "tracer-ebpf/Cargo.toml",
        "tracer-ebpf/src",
        "tracer/bpf/kspan.bpf.o",
        "tracer/bpf/kspan.bpfeb.o",
    ] {
        digests(&root, input.into(), &mut actual).unwrap();
    }
    let recorded: BTreeMap<PathBuf, String> = include_str!("../bpf/inputs.sha256")
        .lines()
        .map(|line| line.split_once("  ").unwrap())
        .map(|(digest, path)| (path.into(), digest.to_owned()))
        .collect();
    let changed: BTreeSet<_> = actual
        .keys()
        .chain(recorded.keys())
        .filter(|path| actual.get(*path) != recorded.get(*path))
        .collect();
    assert!(
        changed.is_empty(),
        "the BPF objects are stale; run `cargo xtask build-ebpf`. Changed: {changed:?}"
    );
}
