//! The architectures that guests and packages come in, and what each tool calls them.

use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Arch {
    Amd64,
    Arm64,
    Ppc64le,
    S390x,
}

/// What the build and the guests need to know of one architecture.
pub struct Facts {
    debian: &'static str,
    /// What `uname -m` prints, which RPM uses too.
    pub machine: &'static str,
    /// The first part of the names of Rust's target and of the GNU tools.
    pub toolchain: &'static str,
    /// The name in a container image.
    pub oci: &'static str,
    /// The value of the kernel's `ARCH` variable.
    pub kbuild: &'static str,
    pub is_big_endian: bool,
    pub qemu: Qemu,
}

pub struct Qemu {
    /// What follows `qemu-system-` in the name of the Debian package.
    pub package: &'static str,
    /// What follows it in the name of the program.
    pub program: &'static str,
    pub machine: &'static str,
    pub cpu: &'static str,
    /// Flags for this CPU model, and for any other that a guest asks for.
    pub cpu_flags: &'static str,
    /// What the kernel's command line needs on this machine.
    pub boot_arguments: &'static str,
}

const AMD64: Facts = Facts {
    debian: "amd64",
    machine: "x86_64",
    toolchain: "x86_64",
    oci: "amd64",
    kbuild: "x86_64",
    is_big_endian: false,
    qemu: Qemu {
        package: "x86",
        program: "x86_64",
        machine: "q35",
        cpu: "qemu64",
        // RDRAND seeds the kernel's generator. The other machines hand it a seed.
        cpu_flags: ",+rdrand",
        boot_arguments: "console=ttyS0 no_timer_check tsc=reliable",
    },
};

const ARM64: Facts = Facts {
    debian: "arm64",
    machine: "aarch64",
    toolchain: "aarch64",
    oci: "arm64",
    kbuild: "arm64",
    is_big_endian: false,
    qemu: Qemu {
        package: "arm",
        program: "aarch64",
        machine: "virt,gic-version=3",
        cpu: "cortex-a72",
        cpu_flags: "",
        boot_arguments: "console=ttyAMA0",
    },
};

const PPC64LE: Facts = Facts {
    debian: "ppc64el",
    machine: "ppc64le",
    toolchain: "powerpc64le",
    oci: "ppc64le",
    kbuild: "powerpc",
    is_big_endian: false,
    qemu: Qemu {
        package: "ppc",
        program: "ppc64",
        // QEMU's own small firmware boots at once. The emulator has none of these defences against
        // speculation, and warns of each that is left on.
        machine: "pseries,x-vof=on,cap-cfpc=broken,cap-sbbc=broken,cap-ibs=broken,\
                  cap-ccf-assist=off",
        // This is the first model with both ways into a syscall, `sc` and `scv`.
        cpu: "power9",
        cpu_flags: "",
        boot_arguments: "console=hvc0",
    },
};

const S390X: Facts = Facts {
    debian: "s390x",
    machine: "s390x",
    toolchain: "s390x",
    oci: "s390x",
    kbuild: "s390",
    is_big_endian: true,
    qemu: Qemu {
        package: "s390x",
        program: "s390x",
        machine: "s390-ccw-virtio",
        cpu: "qemu",
        cpu_flags: "",
        boot_arguments: "console=ttysclp0",
    },
};

impl Arch {
    pub const ALL: [Self; 4] = [Self::Amd64, Self::Arm64, Self::Ppc64le, Self::S390x];

    pub fn facts(self) -> &'static Facts {
        match self {
            Self::Amd64 => &AMD64,
            Self::Arm64 => &ARM64,
            Self::Ppc64le => &PPC64LE,
            Self::S390x => &S390X,
        }
    }

    pub fn rust_target(self) -> String {
        format!("{}-unknown-linux-gnu", self.facts().toolchain)
    }

    /// The program `name` of the GNU tools for this architecture, such as `strip`.
    pub fn tool(self, name: &str) -> String {
        format!("{}-linux-gnu-{name}", self.facts().toolchain)
    }

    /// The Debian package `name` for this architecture as a target, such as `binutils`.
    pub fn tool_package(self, name: &str) -> String {
        // Package names have a hyphen where the tool's own name has an underscore.
        format!("{name}-{}-linux-gnu", self.facts().toolchain.replace('_', "-"))
    }
}

/// Debian's name.
impl fmt::Display for Arch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.facts().debian)
    }
}
