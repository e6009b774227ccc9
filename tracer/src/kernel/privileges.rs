//! The capabilities that kspan needs. Each thread has its own set.

use anyhow::{Result, bail};
use caps::{CapSet, Capability};

pub fn has(capability: Capability) -> bool {
    caps::has_cap(None, CapSet::Effective, capability).unwrap_or(false)
}

/// Refuses to go on without the right to load and attach tracing programs.
pub fn require_tracing() -> Result<()> {
    let missing: Vec<_> = [Capability::CAP_BPF, Capability::CAP_PERFMON]
        .into_iter()
        .filter(|&capability| !has(capability))
        .map(|capability| capability.to_string())
        .collect();
    if !missing.is_empty() && !has(Capability::CAP_SYS_ADMIN) {
        bail!(super::Unsupported(format!(
            "no privilege to trace the kernel (missing {}); run kspan with sudo",
            missing.join(" and ")
        )));
    }
    Ok(())
}

/// Gives up, for this thread and those that it starts, every capability but `needed`. Root keeps
/// all of them: it could take them back, and its files may belong to the user behind `sudo`.
pub fn keep_only(needed: &[Capability]) {
    if rustix::process::geteuid().is_root() {
        return;
    }
    let drop_the_rest = || {
        let mut kept = caps::read(None, CapSet::Permitted)?;
        kept.retain(|capability| needed.contains(capability));
        caps::clear(None, CapSet::Ambient)?;
        caps::clear(None, CapSet::Inheritable)?;
        caps::set(None, CapSet::Effective, &kept)?;
        caps::set(None, CapSet::Permitted, &kept)
    };
    if let Err(error) = drop_the_rest() {
        log::warn!("cannot give up capabilities: {error}");
    }
}
