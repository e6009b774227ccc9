//! Builds the checked-in BPF objects, the same byte for byte wherever the checkout is.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::{files, process, toolchain, workspace};

pub const PACKAGE: &str = "tracer-ebpf";
/// Each object, after Rust's target for its byte order.
const OBJECTS: [(&str, &str); 2] = [
    ("bpfel-unknown-none", "tracer/bpf/kspan.bpf.o"),
    ("bpfeb-unknown-none", "tracer/bpf/kspan.bpfeb.o"),
];
/// The digests by which plain `cargo test` notices a stale object.
const DIGESTS: &str = "tracer/bpf/inputs.sha256";
/// The version that builds the checked-in objects, without its patch level.
const PINNED_RUST: &str = env!("CARGO_PKG_RUST_VERSION");
const SOURCE_CRATES: [&str; 2] = [PACKAGE, "tracer-common"];
const RUSTFLAGS: [&str; 4] = [
    // Aya insists on an architecture; the programs use nothing that depends on it.
    "--cfg=bpf_target_arch=\"x86_64\"",
    "-Cdebuginfo=2",
    "-Clink-arg=--btf",
    "-Ctarget-cpu=v3",
];

/// A path in the checkout, and what belongs there.
type Product = (&'static str, Vec<u8>);

/// Rebuilds the objects and writes them, with the digests of their inputs, into the checkout.
pub fn build() -> Result<()> {
    for (name, bytes) in products()? {
        files::write(&workspace::root().join(name), &bytes)?;
        eprintln!("xtask: wrote {name} ({} bytes)", bytes.len());
    }
    Ok(())
}

/// Rebuilds the objects and fails unless the checkout already holds the same.
pub fn check() -> Result<()> {
    let version = toolchain::rust_version()?;
    let is_ci = env::var_os("CI").is_some();
    let can_compare = can_compare(&version, is_ci)?;
    let products = products()?;
    if !can_compare {
        eprintln!(
            "xtask: WARNING: the BPF objects are built with Rust {PINNED_RUST}, so they were not \
             compared with what Rust {version} builds; the unit tests still check that they are \
             not stale"
        );
        return Ok(());
    }
    for (name, expected) in products {
        ensure!(
            files::read(&workspace::root().join(name)).is_ok_and(|found| found == expected),
            "{name} is not what the source builds with Rust {version}; \
             run `cargo xtask build-ebpf` and commit the result",
        );
    }
    Ok(())
}

fn products() -> Result<Vec<Product>> {
    let mut products = Vec::new();
    for (target, name) in OBJECTS {
        products.push((name, compile(target)?));
    }
    let digests = digests(&workspace::root(), &products)?;
    products.push((DIGESTS, digests.into_bytes()));
    Ok(products)
}

/// Whether this version of Rust builds the same bytes as the pinned one.
///
/// A developer may work with another. CI may not, because nothing else shows that the object came
/// from the source: whoever changes the object can change its digest too.
fn can_compare(version: &str, is_ci: bool) -> Result<bool> {
    let is_pinned = version.starts_with(&format!("{PINNED_RUST}."));
    ensure!(
        is_pinned || !is_ci,
        "the BPF objects are built with Rust {PINNED_RUST}, so Rust {version} cannot check them; \
         give CI Rust {PINNED_RUST}, or raise `rust-version` and run `cargo xtask build-ebpf`",
    );
    Ok(is_pinned)
}

/// Lints the programs as they are compiled: for BPF, without the standard library.
pub fn clippy() -> Result<()> {
    // The source is the same for both byte orders.
    let [(target, _), _] = OBJECTS;
    process::run(cargo("clippy", target)?.args(["--", "-D", "warnings"]))
}

fn cargo(subcommand: &str, target: &str) -> Result<Command> {
    let mut cargo = workspace::cargo(subcommand);
    cargo
        .args(["--package", PACKAGE, "--bin", PACKAGE, "--profile", "ebpf"])
        // BTF names the source file of every instruction.
        .args(["-Ztrim-paths", "--config", "profile.ebpf.trim-paths='all'"])
        .env("CARGO_TARGET_DIR", workspace::target().join("bpf"))
        .env("CARGO_INCREMENTAL", "0");
    let remaps = registry_remaps()?;
    let mut rustflags = RUSTFLAGS.to_vec();
    rustflags.extend(remaps.iter().map(String::as_str));
    toolchain::build_std(&mut cargo, target, "core", &rustflags)?;
    Ok(cargo)
}

/// Cargo's trimmed paths keep the registry's folder, whose name differs with the mirror in use.
fn registry_remaps() -> Result<Vec<String>> {
    let home = env::var_os("CARGO_HOME")
        .map(PathBuf::from)
        .or_else(|| Some(env::home_dir()?.join(".cargo")))
        .context("cannot find cargo's home folder; set CARGO_HOME")?;
    let registries = files::list(&home.join("registry/src"))?;
    Ok(registries
        .iter()
        .map(|folder| format!("--remap-path-prefix={}=/crates", folder.display()))
        .collect())
}

fn compile(target: &str) -> Result<Vec<u8>> {
    let path = process::search_path(&[&toolchain::bpf_linker()?])?;
    let strip = toolchain::llvm()?.join("llvm-strip");
    process::run(cargo("build", target)?.env("PATH", path))
        .context("cannot build the BPF programs")?;
    let linked = workspace::target().join(format!("bpf/{target}/ebpf/{PACKAGE}"));
    process::capture_bytes(Command::new(strip).args(["--strip-debug", "-o", "-"]).arg(linked))
}

/// The digests of the objects and their sources, as `sha256sum` prints them.
fn digests(root: &Path, objects: &[Product]) -> Result<String> {
    let row = |(name, bytes): &Product| (name.to_string(), files::digest(bytes));
    let mut rows: Vec<_> = objects.iter().map(row).collect();
    for folder in SOURCE_CRATES.map(|name| root.join(name)) {
        let sources = files::walk(&folder.join("src"))?;
        for path in sources.into_iter().chain([folder.join("Cargo.toml")]) {
            let name = path.strip_prefix(root)?.display().to_string();
            rows.push((name, files::digest(&files::read(&path)?)));
        }
    }
    rows.sort();
    Ok(rows.iter().map(|(name, digest)| format!("{digest}  {name}\n")).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_rust_fails_the_comparison_in_ci_and_only_skips_it_elsewhere() {
        let pinned = format!("{PINNED_RUST}.1");
        assert!(can_compare(&pinned, true).unwrap());
        assert!(can_compare(&pinned, false).unwrap());
        for other in ["2.0.0".to_owned(), format!("{PINNED_RUST}0.0")] {
            assert!(can_compare(&other, true).is_err());
            assert!(!can_compare(&other, false).unwrap());
        }
    }
}
