//! The functions that a BPF program can be attached to, in the kernel and in its modules.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

use super::btf::{self, Btf};
use crate::incident::bare_function;

const NEAR_MATCHES: usize = 3;
const NEAR_ENOUGH: f64 = 0.6;

pub struct Function {
    /// Its name in BTF, which may be an alias of the one that was asked for.
    pub name: String,
    pub btf_id: u32,
    pub module: Option<String>,
}

pub struct Functions {
    kernel: Btf,
    modules: Vec<(String, Btf)>,
}

impl Functions {
    pub fn read() -> Result<Self> {
        let read = |path: &Path| Btf::parse(fs::read(path)?);
        let path = Path::new(btf::PATH);
        let files = fs::read_dir(path.with_file_name("")).context("cannot list the BTF files")?;
        // A module can be unloaded at any moment.
        let modules = files.flatten().filter(|file| file.path() != path).filter_map(|file| {
            Some((file.file_name().into_string().ok()?, read(&file.path()).ok()?))
        });
        let kernel = read(path).with_context(|| format!("cannot read {}", btf::PATH))?;
        Ok(Self { kernel, modules: modules.collect() })
    }

    fn all(&self) -> impl Iterator<Item = (u32, &str, Option<&String>)> {
        let in_modules = self.modules.iter().flat_map(|(module, btf)| {
            btf.numbered_functions(Some(&self.kernel))
                .map(move |(id, name)| (id, name, Some(module)))
        });
        self.kernel.numbered_functions(None).map(|(id, name)| (id, name, None)).chain(in_modules)
    }

    pub fn find(&self, name: &str) -> Result<Function> {
        let described = |name: &str| {
            let (btf_id, _, module) = self.all().find(|(_, found, _)| *found == name)?;
            Some(Function { name: name.into(), btf_id, module: module.cloned() })
        };
        if let Some(function) = described(name) {
            return Ok(function);
        }
        let kallsyms = fs::read_to_string("/proc/kallsyms").unwrap_or_default();
        aliases(name, &kallsyms).find_map(described).with_context(|| {
            format!("{}; {}", why_undescribed(name, &kallsyms), self.alternatives(name))
        })
    }

    /// What to name in place of a function that cannot be used.
    pub fn alternatives(&self, name: &str) -> String {
        alternatives(name, self.all().map(|(_, name, _)| name))
    }
}

/// Each address, as text, with its name.
fn symbols(kallsyms: &str) -> impl Iterator<Item = (&str, &str)> {
    kallsyms
        .lines()
        .map(str::split_ascii_whitespace)
        .filter_map(|mut fields| fields.next().zip(fields.nth(1)))
}

/// Every name of a function. BTF has only one, and for a syscall it may not be the usual one.
fn aliases<'a>(name: &str, kallsyms: &'a str) -> impl Iterator<Item = &'a str> {
    let is_shown = |address: &&str| address.bytes().any(|digit| digit != b'0');
    let own = symbols(kallsyms)
        .find(|(_, symbol)| *symbol == name)
        .map(|(address, _)| address)
        .filter(is_shown);
    symbols(kallsyms).filter(move |(address, _)| Some(*address) == own).map(|(_, symbol)| symbol)
}

/// Why BTF has no function of this name.
fn why_undescribed(name: &str, kallsyms: &str) -> String {
    let symbols = symbols(kallsyms).map(|(_, symbol)| symbol);
    let related = symbols.filter(|symbol| *symbol == name || bare_function(symbol) == name);
    match related.min_by_key(|symbol| symbol.len()) {
        Some(symbol) if symbol == name => "the kernel's BTF does not describe it".into(),
        Some(clone) => format!("the compiler has replaced it with {clone}, which cannot be hooked"),
        None => "it is unknown, inlined everywhere, or in a module that is not loaded".into(),
    }
}

/// Advice that offers the `known` functions whose names are most like `name`.
pub fn alternatives<'a>(name: &str, known: impl Iterator<Item = &'a str>) -> String {
    let likeness = |other: &str| match other.ends_with(name) || other.starts_with(name) {
        true => NEAR_ENOUGH + (1.0 - NEAR_ENOUGH) * name.len() as f64 / other.len() as f64,
        false if other.len().abs_diff(name.len()) > name.len() / 2 => 0.0,
        false => strsim::normalized_levenshtein(name, other),
    };
    let mut near: Vec<_> = known
        .filter(|other| *other != name)
        .map(|other| (likeness(other), other))
        .filter(|(likeness, _)| *likeness >= NEAR_ENOUGH)
        .collect();
    near.sort_by(|a, b| b.0.total_cmp(&a.0).then(a.1.cmp(b.1)));
    near.dedup();
    let near: Vec<_> = near.iter().take(NEAR_MATCHES).map(|(_, name)| *name).collect();
    match near[..] {
        [] => "name its caller instead".to_owned(),
        _ => format!("name its caller, or one of {}", near.join(", ")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_function_gets_the_reason_that_the_symbols_show() {
        let why = |name| why_undescribed(name, "ff T memcpy\nff t zap.isra.0\t[mod]\n");
        assert!(why("memcpy").contains("BTF") && why("zap").contains("zap.isra.0"));
        assert!(why("za").contains("inlined"));
    }

    #[test]
    fn names_at_one_address_are_aliases_unless_addresses_are_hidden() {
        let of_a = |kallsyms| aliases("a", kallsyms).collect::<Vec<_>>();
        assert_eq!(of_a("f0 t b\nf0 T a\nf8 T c\n"), ["b", "a"]);
        assert!(of_a("00 t b\n00 T a\n").is_empty());
    }

    #[test]
    fn near_matches_cover_typos_and_missing_prefixes() {
        let near = |name| alternatives(name, ["vfs_read", "__x64_sys_munmap", "kfree"].into_iter());
        assert!(near("vfs_raed").ends_with("one of vfs_read"));
        assert!(near("munmap").ends_with("one of __x64_sys_munmap"));
        assert_eq!(near("zzz"), "name its caller instead");
    }
}
