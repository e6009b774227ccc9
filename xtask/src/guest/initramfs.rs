//! The guest's first file system: busybox, the init script, and the modules that reach the host.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::arch::Arch;
use crate::debian::{Archive, TOOLS_SUITE};
use crate::kernel::Kernel;
use crate::{cache, files};

/// Those that a kernel lacks are taken to be built in.
const BOOT_MODULES: [&str; 5] = ["virtio_pci", "virtio_console", "9pnet_virtio", "9p", "overlay"];

/// A static busybox for `arch`.
pub fn busybox(arch: Arch) -> Result<PathBuf> {
    let tree = cache::entry(&format!("busybox-{arch}"), |tree| {
        Archive::open(TOOLS_SUITE, arch)?.unpack(&["busybox-static"], tree)
    });
    Ok(tree.context("cannot fetch busybox")?.join("usr/bin/busybox"))
}

/// The archive for `kernel`. `settings` is shell code that tells the scripts what to do.
pub fn build(kernel: &Kernel, settings: &str) -> Result<Vec<u8>> {
    let mut archive = Cpio::default();
    archive.add("busybox", &files::read(&busybox(kernel.arch)?)?);
    archive.add("init", include_bytes!("init.sh"));
    archive.add("session", include_bytes!("session.sh"));
    archive.add("settings", settings.as_bytes());
    if let Some(folder) = &kernel.modules {
        let index = String::from_utf8(files::read(&folder.join("modules.dep"))?)?;
        for (position, path) in load_order(&index, &BOOT_MODULES).iter().enumerate() {
            let module = files::read_uncompressed(&folder.join(path))?;
            archive.add(&format!("{position:02}-{}.ko", module_name(path)), &module);
        }
    }
    Ok(archive.finish())
}

/// The files to load for the modules `wanted`, by `index`, the text of a `modules.dep`.
fn load_order<'a>(index: &'a str, wanted: &[&str]) -> Vec<&'a str> {
    let by_name: HashMap<_, _> = index
        .lines()
        .filter_map(|line| line.split_once(':'))
        .map(|(path, needs)| (module_name(path), (path, needs)))
        .collect();
    let mut order = Vec::new();
    for &(module, needs) in wanted.iter().filter_map(|name| by_name.get(name)) {
        // depmod lists all that a module needs, the last to be loaded first.
        for path in needs.split_whitespace().rev().chain([module]) {
            if !order.contains(&path) {
                order.push(path);
            }
        }
    }
    order
}

fn module_name(path: &str) -> &str {
    let file = Path::new(path).file_prefix();
    file.and_then(|name| name.to_str()).unwrap_or(path)
}

/// An archive in cpio's "newc" format, of executable files in one folder.
#[derive(Default)]
struct Cpio(Vec<u8>);

impl Cpio {
    fn add(&mut self, name: &str, contents: &[u8]) {
        let inode = self.0.len();
        let mode = 0o100_755;
        let links = 1;
        let size = contents.len();
        let name_size = name.len() + 1;
        // The zeros are the owner, the time, the device numbers and the checksum.
        let fields = [inode, mode, 0, 0, links, 0, size, 0, 0, 0, 0, name_size, 0];
        let header = fields.map(|field| format!("{field:08x}")).concat();
        self.append_aligned(format!("070701{header}{name}\0").as_bytes());
        self.append_aligned(contents);
    }

    fn append_aligned(&mut self, bytes: &[u8]) {
        self.0.extend(bytes);
        self.0.resize(self.0.len().next_multiple_of(4), 0);
    }

    fn finish(mut self) -> Vec<u8> {
        self.add("TRAILER!!!", &[]);
        self.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn modules_load_once_and_after_what_they_need() {
        let index = "fs/a.ko.xz: net/b.ko.xz lib/c.ko.xz\nnet/b.ko.xz: lib/c.ko.xz\nlib/c.ko.xz:";
        assert_eq!(
            load_order(index, &["b", "built_in", "a"]),
            ["lib/c.ko.xz", "net/b.ko.xz", "fs/a.ko.xz"],
        );
    }
}
