//! `cargo xtask vm`: one command, or a shell, in a throwaway guest.

use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};

use crate::guest::{self, Guest};
use crate::kernel::{self, Kernel, Model};

#[derive(clap::Args)]
pub struct Options {
    /// List the kernels and their preemption models
    #[arg(long, exclusive = true)]
    list: bool,
    /// A kernel from --list, or an image file
    #[arg(long, value_name = "NAME|PATH", default_value = "7.x")]
    kernel: String,
    /// The modules of an image file: its lib/modules/RELEASE
    #[arg(long, value_name = "FOLDER")]
    modules: Option<PathBuf>,
    /// The preemption model [default: the kernel's own]
    #[arg(long, value_name = "MODEL")]
    preempt: Option<Model>,
    /// More for the kernel's command line
    #[arg(long, value_name = "ARGS")]
    append: Vec<String>,
    /// How many CPUs are online at boot
    #[arg(long, value_name = "N", default_value_t = guest::DEFAULT_CPUS)]
    cpus: u32,
    /// How many CPUs there are in all; the rest start offline [default: as --cpus]
    #[arg(long, value_name = "N")]
    possible_cpus: Option<u32>,
    /// QEMU's CPU model and flags, such as max or qemu64,+pdpe1gb
    #[arg(long, value_name = "MODEL")]
    cpu: Option<String>,
    /// The guest's memory
    #[arg(long, value_name = "MB", default_value_t = guest::DEFAULT_MEMORY_MB)]
    memory: u32,
    /// The folder that the guest can write to, as $KSPAN_GUEST_SHARE [default: a temporary one]
    #[arg(long, value_name = "FOLDER")]
    share: Option<PathBuf>,
    /// Forward this port of 127.0.0.1 to the same port of the guest's address, 10.0.2.15
    #[arg(long, value_name = "PORT")]
    forward: Option<u16>,
    /// Boot a small Debian with systemd, which sees only the checkout and the cache of this machine
    #[arg(long, requires = "command")]
    systemd: bool,
    /// Fail if the guest runs for longer
    #[arg(long, value_name = "SECONDS")]
    timeout: Option<u64>,
    /// What to run as root [default: a shell]
    #[arg(last = true)]
    command: Vec<String>,
}

pub fn run(options: &Options) -> Result<ExitCode> {
    if options.list {
        list()?;
        return Ok(ExitCode::SUCCESS);
    }
    let mut guest = Guest::new(choose_kernel(options)?);
    ensure!(
        !options.command.is_empty() || io::stdin().is_terminal(),
        "a shell in the guest needs a terminal; name a command after `--`"
    );
    guest
        .cpus(options.cpus)
        .possible_cpus(options.possible_cpus.unwrap_or(options.cpus))
        .memory_mb(options.memory)
        .append(&options.append.join(" "));
    if let Some(model) = options.preempt {
        guest.preempt(model);
    }
    if let Some(cpu) = &options.cpu {
        guest.cpu(cpu);
    }
    if let Some(folder) = &options.share {
        guest.share(folder);
    }
    if let Some(port) = options.forward {
        guest.forward(port);
    }
    if options.systemd {
        guest.systemd();
    }
    if let Some(seconds) = options.timeout {
        guest.timeout(Duration::from_secs(seconds));
    }
    Ok(guest.run(&options.command)?.status.into())
}

fn choose_kernel(options: &Options) -> Result<Kernel> {
    let image = Path::new(&options.kernel);
    if image.is_file() || options.kernel.contains('/') {
        return Kernel::from_image(image, options.modules.as_deref());
    }
    ensure!(
        options.modules.is_none(),
        "a stock kernel brings its own modules; leave --modules out, or name an image file"
    );
    Kernel::fetch(&options.kernel)
}

fn list() -> io::Result<()> {
    let mut stdout = io::stdout().lock();
    let mut row = |name, suite, models: &str| writeln!(stdout, "{name:<16}{suite:<19}{models}");
    row("kernel", "Debian suite", "models (default first)")?;
    for stock in kernel::STOCK {
        row(stock.name, stock.suite, &kernel::model_names(stock.models))?;
    }
    for recipe in kernel::RECIPES {
        row(recipe.name, recipe.suite, &kernel::model_names(recipe.models))?;
    }
    Ok(())
}
