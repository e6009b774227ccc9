//! Access to tracefs, whether or not the machine has it mounted.

use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsmount, fsopen};

pub struct Tracefs {
    root: PathBuf,
    /// A mount that is in no mount table, and goes when this is closed.
    private: Option<OwnedFd>,
}

impl Drop for Tracefs {
    fn drop(&mut self) {
        if let Some(mount) = self.private.take() {
            super::waiting::explain("unmount tracefs", || drop(mount));
        }
    }
}

impl Tracefs {
    pub fn open() -> Result<Self> {
        let usual = ["/sys/kernel/tracing", "/sys/kernel/debug/tracing"].map(Path::new);
        if let Some(root) = usual.into_iter().find(|root| root.join("events").is_dir()) {
            return Ok(Self { root: root.into(), private: None });
        }
        let mount = || {
            let context = fsopen("tracefs", FsOpenFlags::FSOPEN_CLOEXEC)?;
            fsconfig_create(&context)?;
            fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())
        };
        let mount = mount()
            .context("tracefs is not readable at /sys/kernel/tracing, and cannot be mounted")?;
        Ok(Self {
            root: format!("/proc/self/fd/{}", mount.as_raw_fd()).into(),
            private: Some(mount),
        })
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    /// The id of an event such as `raw_syscalls/sys_enter`.
    pub fn event_id(&self, event: &str) -> Result<u64> {
        let id = std::fs::read_to_string(self.root().join("events").join(event).join("id"));
        let id = id.with_context(|| format!("cannot read the event {event} in tracefs"))?;
        id.trim().parse().with_context(|| format!("the id of the event {event} is not a number"))
    }
}
