//! The kernels that guests boot: Debian's, one built from its source, or an image of the user's.

mod built;

use std::ffi::OsStr;
use std::path::{self, Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};

pub use self::built::RECIPES;
use crate::arch::Arch;
use crate::debian::Archive;
use crate::{cache, files, packages, process};

/// A preemption model, as `preempt=` names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Model {
    None,
    Voluntary,
    Full,
    Lazy,
}

impl Model {
    pub fn name(self) -> &'static str {
        match self {
            Self::None => "none",
            Self::Voluntary => "voluntary",
            Self::Full => "full",
            Self::Lazy => "lazy",
        }
    }
}

/// A kernel that Debian ships.
pub struct Stock {
    pub name: &'static str,
    pub suite: &'static str,
    /// What follows `linux-image-` in the name of the package that tracks the newest release.
    flavour: &'static str,
    pub arch: Arch,
    /// The default comes first.
    pub models: &'static [Model],
    /// Whether to fetch the headers that the test module is built against.
    headers: bool,
}

#[rustfmt::skip]
pub const STOCK: [Stock; 6] = {
    use {Arch::*, Model::*};
    [
        Stock { name: "5.10",      suite: "bullseye",          flavour: "amd64",    arch: Amd64, headers: false, models: &[Voluntary] },
        Stock { name: "6.1",       suite: "bookworm-security", flavour: "amd64",    arch: Amd64, headers: true,  models: &[Voluntary, None, Full] },
        Stock { name: "6.12",      suite: "trixie",            flavour: "amd64",    arch: Amd64, headers: true,  models: &[Voluntary, None, Full] },
        Stock { name: "7.x",       suite: "trixie-backports",  flavour: "amd64",    arch: Amd64, headers: true,  models: &[Lazy, Full] },
        Stock { name: "7.x-rt",    suite: "forky",             flavour: "rt-amd64", arch: Amd64, headers: true,  models: &[Full, Lazy] },
        Stock { name: "7.x-arm64", suite: "trixie-backports",  flavour: "arm64",    arch: Arm64, headers: true,  models: &[Lazy] },
    ]
};

/// The drivers that are of use without real hardware. Indexing the rest would take a minute.
const KEPT_DRIVERS: [&str; 9] =
    ["block", "char", "crypto", "dax", "md", "net", "vhost", "virt", "virtio"];

/// A kernel on this machine's disk, ready to boot.
#[derive(Clone)]
pub struct Kernel {
    pub name: String,
    pub arch: Arch,
    /// The models that it offers, the default first; empty where they are not known.
    pub models: &'static [Model],
    pub image: PathBuf,
    /// The folder that holds `modules.dep`.
    pub modules: Option<PathBuf>,
    pub config: Option<PathBuf>,
    pub headers: Option<Headers>,
}

/// Debian's header packages, unpacked, or the same files from a kernel that was built here.
#[derive(Clone)]
pub struct Headers {
    /// The folder that they were unpacked into.
    pub tree: PathBuf,
    /// What follows `linux-headers-` in the name of their folder.
    pub release: String,
}

/// The architecture of the kernel `name`, which this neither fetches nor builds.
pub fn arch_of(name: &str) -> Result<Arch> {
    match RECIPES.iter().find(|recipe| recipe.name == name) {
        Some(recipe) => Ok(recipe.arch),
        None => Ok(Stock::named(name)?.arch),
    }
}

impl Stock {
    fn named(name: &str) -> Result<&'static Self> {
        let found = STOCK.iter().find(|stock| stock.name == name);
        found.with_context(|| {
            let stock = STOCK.map(|stock| stock.name).join(", ");
            let built = RECIPES.map(|recipe| recipe.name).join(", ");
            format!("there is no kernel {name}; name one of {stock}, {built}, or an image file")
        })
    }

    fn fetch_into(&self, tree: &Path) -> Result<()> {
        packages::install(&["kmod", "xz-utils", "zstd"])?;
        let release = self.unpack(tree)?;
        // Older packages keep their modules outside /usr.
        if tree.join("lib").is_dir() {
            let modules = format!("lib/modules/{release}");
            let merged = tree.join("usr").join(&modules);
            files::make_folder(&tree.join("usr/lib/modules"))?;
            std::fs::rename(tree.join(modules), merged)?;
        }
        let modules = tree.join("usr/lib/modules").join(&release);
        drop_hardware_drivers(&modules.join("kernel"))?;
        process::capture(
            Command::new("depmod")
                .arg("--basedir")
                .args([tree.join("usr").as_os_str(), release.as_ref()])
                .env("PATH", process::search_path(&[])?),
        )?;
        let packed =
            first_file([tree.join(format!("boot/vmlinuz-{release}")), modules.join("vmlinuz")])
                .context("its packages hold no image")?;
        // Unpacking itself would take an emulated kernel longer than the rest of its boot.
        files::write(&tree.join("image"), uncompressed(files::read(&packed)?)?)?;
        files::write(&tree.join("release"), release)
    }

    /// Unpacks the packages of the newest release, and returns that release.
    fn unpack(&self, tree: &Path) -> Result<String> {
        let archive = Archive::open(self.suite, self.arch)?;
        let tracker = format!("linux-image-{}", self.flavour);
        let release = archive
            .dependencies(&tracker)?
            .iter()
            .find_map(|name| Some(name.strip_prefix("linux-image-")?.to_owned()))
            .with_context(|| format!("{tracker} depends on no image"))?;

        // From 6.19 an image is split into several packages, each named after the release.
        let image = format!("linux-image-{release}");
        let mut wanted = archive.dependencies(&image)?;
        wanted.retain(|name| name.ends_with(&release));
        wanted.push(image);
        let mut build_tools = Vec::new();
        if self.headers {
            let headers = format!("linux-headers-{release}");
            for name in archive.dependencies(&headers)? {
                if name.starts_with("linux-headers-") {
                    wanted.push(name);
                } else if name.starts_with("linux-kbuild-") {
                    build_tools.push(name);
                }
            }
            wanted.push(headers);
        }
        archive.unpack(&wanted, tree)?;
        drop(archive);
        if self.headers {
            // These run on this machine, whatever the kernel's architecture.
            Archive::open(self.suite, Arch::Amd64)?.unpack(&build_tools, tree)?;
        }
        Ok(release)
    }
}

impl Kernel {
    /// The kernel `name`, which is fetched or built unless it is in the cache.
    pub fn fetch(name: &str) -> Result<Self> {
        if let Some(recipe) = RECIPES.iter().find(|recipe| recipe.name == name) {
            return recipe.kernel();
        }
        let stock = Stock::named(name)?;
        let tree = cache::entry(&format!("kernel-{name}"), |tree| stock.fetch_into(tree))
            .with_context(|| format!("cannot fetch kernel {name} from Debian's {}", stock.suite))?;
        let release = String::from_utf8(files::read(&tree.join("release"))?)?;
        let modules = tree.join("usr/lib/modules").join(&release);
        Ok(Self {
            name: name.to_owned(),
            arch: stock.arch,
            models: stock.models,
            image: tree.join("image"),
            config: first_file([
                tree.join(format!("boot/config-{release}")),
                modules.join("config"),
            ]),
            modules: Some(modules),
            headers: stock.headers.then_some(Headers { tree, release }),
        })
    }

    /// An image of the user's. A `vmlinuz-RELEASE` brings the `config-RELEASE` beside it.
    pub fn from_image(image: &Path, modules: Option<&Path>) -> Result<Self> {
        if let Some(modules) = modules {
            ensure!(
                modules.join("modules.dep").is_file(),
                "{} holds no modules.dep; name a folder such as lib/modules/RELEASE, after depmod",
                modules.display(),
            );
        }
        let image = path::absolute(image)?;
        let name = image.file_name().unwrap_or_default().to_string_lossy();
        let config = name
            .strip_prefix("vmlinuz-")
            .map(|release| image.with_file_name(format!("config-{release}")));
        let is_arm64 = files::read(&image)?.get(0x38..0x3c) == Some(b"ARM\x64");
        Ok(Self {
            name: name.into_owned(),
            arch: if is_arm64 { Arch::Arm64 } else { Arch::Amd64 },
            models: &[],
            modules: modules.map(path::absolute).transpose()?,
            config: first_file(config),
            headers: None,
            image,
        })
    }

    /// The model that a guest runs when it asks for `wanted`.
    pub fn model(&self, wanted: Option<Model>) -> Result<Option<Model>> {
        match wanted {
            Some(model) if !self.models.is_empty() && !self.models.contains(&model) => bail!(
                "kernel {} does not offer the model {}; choose from: {}",
                self.name,
                model.name(),
                model_names(self.models),
            ),
            _ => Ok(wanted.or(self.models.first().copied())),
        }
    }
}

pub fn model_names(models: &[Model]) -> String {
    let names: Vec<_> = models.iter().map(|model| model.name()).collect();
    names.join(", ")
}

fn first_file(candidates: impl IntoIterator<Item = PathBuf>) -> Option<PathBuf> {
    candidates.into_iter().find(|path| path.is_file())
}

fn drop_hardware_drivers(modules: &Path) -> Result<()> {
    files::remove_folder(&modules.join("sound"))?;
    for folder in ["ethernet", "wireless"] {
        files::remove_folder(&modules.join("drivers/net").join(folder))?;
    }
    for folder in files::list(&modules.join("drivers"))? {
        let name = folder.file_name().and_then(OsStr::to_str);
        if !KEPT_DRIVERS.contains(&name.unwrap_or_default()) {
            files::remove_folder(&folder)?;
        }
    }
    Ok(())
}

/// The kernel inside an x86 bzImage or an EFI zboot image; any other image as it is.
fn uncompressed(image: Vec<u8>) -> Result<Vec<u8>> {
    let Some(payload) = compressed_payload(&image) else {
        return Ok(image);
    };
    let packed = tempfile::NamedTempFile::new()?;
    files::write(packed.path(), payload)?;
    files::read_uncompressed(packed.path())
}

fn compressed_payload(image: &[u8]) -> Option<&[u8]> {
    let word = |at: usize| Some(u32::from_le_bytes(*image.get(at..)?.first_chunk()?) as usize);
    if image.get(0x202..0x206)? == b"HdrS" {
        let setup_sectors = usize::from(image[0x1f1]);
        let start = (setup_sectors + 1) * 512 + word(0x248)?;
        // The payload's last word is its uncompressed size.
        image.get(start..)?.get(..word(0x24c)?.checked_sub(4)?)
    } else if image.get(4..8)? == b"zimg" {
        image.get(word(8)?..)?.get(..word(12)?)
    } else {
        None
    }
}
