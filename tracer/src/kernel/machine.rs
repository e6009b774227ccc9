//! What a kernel developer asks about the machine that a report comes from.

use std::fs;
use std::path::Path;
use std::time::SystemTime;

use super::preemption::{self, UNKNOWN, Watcher};
use crate::text::untrusted;

/// The letter of each bit of `kernel.tainted`, as an oops prints it.
const TAINT_LETTERS: &str = "PFSRMBUDAWCIOELKXTNJ";

/// The machine as it is now.
pub struct Machine {
    pub release: String,
    pub version: String,
    pub architecture: String,
    pub hz: String,
    /// `None` without access to debugfs.
    pub scheduler_features: Option<String>,
    pub taint: String,
    pub virtualisation: String,
    pub booted_at: SystemTime,
}

impl Machine {
    pub fn read() -> Self {
        let uname = rustix::system::uname();
        let cpuinfo = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let dmi = |name| line(&Path::new("/sys/class/dmi/id").join(name));
        let platform = (dmi("sys_vendor").zip(dmi("product_name")))
            .map(|(vendor, product)| format!("{vendor} {product}"))
            .or_else(|| line(Path::new("/sys/firmware/devicetree/base/model")));
        let hypervisor = line(Path::new("/sys/hypervisor/type")).or_else(hypervisor_signature);
        Self {
            release: super::release(),
            version: untrusted::text(uname.version().to_bytes()),
            architecture: untrusted::text(uname.machine().to_bytes()),
            hz: Watcher::new().read().hz,
            scheduler_features: preemption::scheduler_features(),
            taint: super::sysctl("tainted").map_or(UNKNOWN.into(), taint),
            virtualisation: virtualisation(&cpuinfo, hypervisor, platform),
            booted_at: booted_at(),
        }
    }
}

pub fn booted_at() -> SystemTime {
    SystemTime::now().checked_sub(super::uptime()).unwrap_or(SystemTime::UNIX_EPOCH)
}

/// Whether Hyper-V's own timer interrupts this machine. Neither it nor VMBus has a tracepoint.
pub fn has_hyper_v_interrupts() -> bool {
    let interrupts = fs::read("/proc/interrupts").unwrap_or_default();
    String::from_utf8_lossy(&interrupts).lines().any(|row| row.trim_start().starts_with("HVS:"))
}

fn line(path: &Path) -> Option<String> {
    let text = fs::read_to_string(path).ok()?;
    let text = text.trim_matches(['\n', '\0', ' ']);
    (!text.is_empty()).then(|| untrusted::text(text.as_bytes()))
}

fn taint(mask: u64) -> String {
    if mask == 0 {
        return "not tainted".into();
    }
    let set = TAINT_LETTERS.chars().enumerate().filter(|(bit, _)| mask >> bit & 1 == 1);
    format!("{} ({mask})", set.map(|(_, letter)| letter).collect::<String>())
}

#[cfg(target_arch = "x86_64")]
fn hypervisor_signature() -> Option<String> {
    use std::arch::x86_64::__cpuid;
    let is_guest = __cpuid(1).ecx >> 31 == 1;
    let leaf = __cpuid(0x4000_0000);
    let signature = [leaf.ebx, leaf.ecx, leaf.edx].map(u32::to_le_bytes).concat();
    is_guest.then(|| match &signature[..] {
        b"KVMKVMKVM\0\0\0" => "KVM".into(),
        b"TCGTCGTCGTCG" => "QEMU emulation".into(),
        b"Microsoft Hv" => "Hyper-V".into(),
        b"VMwareVMware" => "VMware".into(),
        b"XenVMMXenVMM" => "Xen".into(),
        other => untrusted::text(other),
    })
}

#[cfg(not(target_arch = "x86_64"))]
fn hypervisor_signature() -> Option<String> {
    None
}

/// Only x86 has a CPU flag for it. Elsewhere the platform's name is all that there is to go by.
fn virtualisation(cpuinfo: &str, hypervisor: Option<String>, platform: Option<String>) -> String {
    let has_flags = cpuinfo.lines().any(|line| line.starts_with("flags"));
    let verdict = match hypervisor {
        Some(name) => format!("guest of {name}"),
        None if has_flags => "none".into(),
        None => UNKNOWN.into(),
    };
    match platform {
        Some(platform) => format!("{verdict}, on {platform}"),
        None => verdict,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn taint_has_the_letters_of_an_oops() {
        assert_eq!(taint(0), "not tainted");
        assert_eq!(taint(1 | 1 << 9 | 1 << 12 | 1 << 13 | 1 << 14), "PWOEL (29185)");
    }

    #[test]
    fn bare_metal_is_claimed_only_where_the_cpu_would_tell() {
        assert_eq!(virtualisation("flags : fpu", None, None), "none");
        let platform = Some("linux,dummy-virt".into());
        assert_eq!(virtualisation("Features : fp", None, platform), "unknown, on linux,dummy-virt");
    }
}
