//! The preemption model in force, which can change at run time.

use std::fs::{self, File};
use std::io::{ErrorKind, Read};
use std::os::unix::fs::OpenOptionsExt;

use rustix::time::{ClockId, clock_getres};
use serde::{Deserialize, Serialize};

const MODELS: [&str; 4] = ["none", "voluntary", "full", "lazy"];
pub const UNKNOWN: &str = "unknown";

/// Each field is `unknown` where it cannot be read.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Preemption {
    pub model: String,
    /// Where `model` came from: `debugfs`, `kmsg`, `cmdline`, `config` or `uname`.
    pub source: String,
    pub hz: String,
    /// `on` or `off`.
    pub hrtick: String,
}

impl Preemption {
    /// Whether kernel code may be preempted at any point.
    pub fn preempts_kernel(&self) -> bool {
        !matches!(self.model.as_str(), "none" | "voluntary")
    }
}

/// A file of the scheduler's in debugfs, which is read again and again unless that is refused.
struct DebugFile {
    name: &'static str,
    was_refused: bool,
}

impl DebugFile {
    fn new(name: &'static str) -> Self {
        Self { name, was_refused: false }
    }

    fn read(&mut self) -> Option<String> {
        if self.was_refused {
            return None;
        }
        let text = fs::read_to_string(format!("/sys/kernel/debug/sched/{}", self.name));
        self.was_refused = text.as_ref().is_err_and(super::is_refusal);
        Some(text.ok()?.trim().to_owned())
    }
}

/// Follows the model through the best source that can be read.
pub struct Watcher {
    model: DebugFile,
    features: DebugFile,
    log: Option<File>,
    logged: Option<&'static str>,
    at_boot: Option<Option<(&'static str, &'static str)>>,
}

impl Watcher {
    pub fn new() -> Self {
        let log = File::options().read(true).custom_flags(libc::O_NONBLOCK).open("/dev/kmsg").ok();
        Self {
            model: DebugFile::new("preempt"),
            features: DebugFile::new("features"),
            log,
            logged: None,
            at_boot: None,
        }
    }

    pub fn read(&mut self) -> Preemption {
        let live = self.model.read();
        let (model, source) = None
            .or_else(|| Some((from_debugfs(&live?)?, "debugfs")))
            .or_else(|| Some((self.follow_log()?, "kmsg")))
            .or_else(|| *self.at_boot.get_or_insert_with(at_boot))
            .unwrap_or((UNKNOWN, UNKNOWN));
        // The coarse clock moves once a tick.
        let hz = 1e9 / clock_getres(ClockId::MonotonicCoarse).tv_nsec as f64;
        let hrtick = match self.features.read() {
            Some(features) if features.split_whitespace().any(|feature| feature == "HRTICK") => {
                "on"
            }
            Some(_) => "off",
            None => UNKNOWN,
        };
        Preemption {
            model: model.into(),
            source: source.into(),
            hz: format!("{hz:.0}"),
            hrtick: hrtick.into(),
        }
    }

    fn follow_log(&mut self) -> Option<&'static str> {
        let mut entry = [0; 8192];
        loop {
            match self.log.as_ref()?.read(&mut entry) {
                Ok(length @ 1..) => {
                    self.logged =
                        from_log(&String::from_utf8_lossy(&entry[..length])).or(self.logged)
                }
                // Entries were overwritten before they were read; the next read goes on.
                Err(error) if error.kind() == ErrorKind::BrokenPipe => {}
                _ => return self.logged,
            }
        }
    }
}

pub fn scheduler_features() -> Option<String> {
    DebugFile::new("features").read()
}

fn model(name: &str) -> Option<&'static str> {
    MODELS.into_iter().find(|model| *model == name)
}

fn from_debugfs(text: &str) -> Option<&'static str> {
    model(text.split_once('(')?.1.split_once(')')?.0)
}

fn from_log(entry: &str) -> Option<&'static str> {
    let (header, message) = entry.split_once(';')?;
    // What a process writes to the log has a facility above the kernel's.
    let from_kernel = header.split(',').next()?.parse::<u32>().ok()? < 8;
    model(message.strip_prefix("Dynamic Preempt: ")?.trim()).filter(|_| from_kernel)
}

fn at_boot() -> Option<(&'static str, &'static str)> {
    let cmdline = fs::read_to_string("/proc/cmdline").unwrap_or_default();
    from_boot(
        &cmdline,
        &build_config().unwrap_or_default(),
        &rustix::system::uname().version().to_string_lossy(),
    )
}

fn from_boot(cmdline: &str, config: &str, version: &str) -> Option<(&'static str, &'static str)> {
    let enabled = |option: &str| {
        config.lines().any(|line| {
            line.strip_prefix("CONFIG_").and_then(|rest| rest.strip_suffix("=y")) == Some(option)
        })
    };
    let says = |word| version.split_whitespace().any(|found| found == word);
    let dynamic = enabled("PREEMPT_DYNAMIC") || says("PREEMPT_DYNAMIC");
    // A kernel that cannot be built for none or voluntary ignores them on its command line too.
    let offered = |model: &&str| {
        matches!(*model, "full" | "lazy")
            || config.is_empty()
            || config.contains("CONFIG_PREEMPT_VOLUNTARY=")
            || config.contains("CONFIG_PREEMPT_VOLUNTARY ")
    };
    let asked = cmdline
        .split_whitespace()
        .take_while(|word| *word != "--")
        .filter_map(|word| model(word.strip_prefix("preempt=")?));
    if let Some(model) = asked.last().filter(|model| dynamic && offered(model)) {
        return Some((model, "cmdline"));
    }
    let built = [
        ("PREEMPT_LAZY", "lazy"),
        ("PREEMPT", "full"),
        ("PREEMPT_VOLUNTARY", "voluntary"),
        ("PREEMPT_NONE", "none"),
        ("PREEMPT_RT", "full"),
    ];
    if let Some((_, model)) = built.into_iter().find(|(option, _)| enabled(option)) {
        return Some((model, "config"));
    }
    (says("PREEMPT_RT") || says("PREEMPT")).then_some(("full", "uname"))
}

fn build_config() -> Option<String> {
    fs::read_to_string(format!("/boot/config-{}", super::release()))
        .or_else(|_| {
            std::io::read_to_string(flate2::read::GzDecoder::new(File::open("/proc/config.gz")?))
        })
        .ok()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn debugfs_marks_the_model_with_brackets() {
        assert_eq!(from_debugfs("full (lazy) \n"), Some("lazy"));
        assert_eq!(from_debugfs("(none) voluntary full\n"), Some("none"));
    }

    #[test]
    fn only_the_kernel_can_log_a_model() {
        assert_eq!(from_log("6,120,5000,-;Dynamic Preempt: full\n"), Some("full"));
        assert_eq!(from_log("14,900,5000,-;Dynamic Preempt: none\n"), None);
    }

    #[test]
    fn the_command_line_counts_only_where_the_kernel_obeys_it() {
        let old = "CONFIG_PREEMPT_VOLUNTARY=y\nCONFIG_PREEMPT_DYNAMIC=y\n";
        let new = "CONFIG_PREEMPT_LAZY=y\nCONFIG_PREEMPT_DYNAMIC=y\n";
        assert_eq!(from_boot("ro preempt=none", old, ""), Some(("none", "cmdline")));
        assert_eq!(from_boot("ro preempt=none", new, ""), Some(("lazy", "config")));
        assert_eq!(
            from_boot("preempt=full", "CONFIG_PREEMPT_LAZY=y\n", ""),
            Some(("lazy", "config"))
        );
        assert_eq!(from_boot("", "", "#1 SMP PREEMPT_RT Debian"), Some(("full", "uname")));
        assert_eq!(from_boot("", "", "#1 SMP PREEMPT_DYNAMIC Debian"), None);
    }

    proptest! {
        #![proptest_config(crate::seeded(500))]
        #[test]
        fn each_source_gives_back_the_model_in_it(
            model in prop::sample::select(&MODELS[..]),
            before in "[a-z =]{0,20}",
            after in "[a-z ]{0,20}",
            (level, sequence) in (0..8u32, any::<u64>()),
        ) {
            prop_assert_eq!(from_debugfs(&format!("{before}({model}){after}\n")), Some(model));
            let entry = |level| format!("{level},{sequence},1,-;Dynamic Preempt: {model}\n");
            prop_assert_eq!((from_log(&entry(level)), from_log(&entry(level + 8))), (Some(model), None));
            let cmdline = format!("preempt=full {before} preempt={model} {after} -- preempt=none\n");
            prop_assert_eq!(from_boot(&cmdline, "", "PREEMPT_DYNAMIC"), Some((model, "cmdline")));
        }

        #[test]
        fn no_text_gives_a_model_that_it_does_not_name(
            text in "(lazy|none|preempt=|Dynamic Preempt: |6,1;|[(); ,\n]|\\PC){0,8}",
        ) {
            let asked = from_boot(&text, "", "PREEMPT_DYNAMIC").map(|(model, _)| model);
            for model in [from_debugfs(&text), from_log(&text), asked].into_iter().flatten() {
                prop_assert!(text.contains(model));
            }
            prop_assert_eq!(from_boot("", &text, &text), None);
        }
    }
}
