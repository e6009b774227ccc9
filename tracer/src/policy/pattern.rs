//! Globs: `*` is any text, slashes included, and `?` is any one character.

use serde::de::Error;
use serde::{Deserialize, Deserializer};
use wildmatch::WildMatch;

use super::value::OneOrMany;

/// Alternatives. With none, the condition is not set.
#[derive(Clone, Debug, Default)]
pub struct Patterns(Vec<WildMatch>);

impl Patterns {
    pub fn new(globs: impl IntoIterator<Item = String>) -> Self {
        Self(globs.into_iter().map(|glob| WildMatch::new(&glob)).collect())
    }

    /// The kernel keeps 15 bytes of a name, so a longer one would never match. An odd byte is shown
    /// as four, so a name that is copied from kspan's output can be longer.
    pub fn comms(names: Vec<String>) -> Self {
        Self::new(names.into_iter().map(|mut name| {
            if !name.contains('*') && !name.contains(r"\x") {
                name.truncate(name.floor_char_boundary(15));
            }
            name
        }))
    }

    /// Matches the named cgroups, and those below them.
    pub fn cgroups(paths: &[String]) -> Self {
        Self::new(paths.iter().flat_map(|path| {
            let path = path.strip_prefix("/sys/fs/cgroup").unwrap_or(path).trim_end_matches('/');
            // A bare name, such as a unit's, may be at any depth.
            let path = if path.starts_with(['/', '*']) || path.is_empty() {
                path.to_owned()
            } else {
                format!("*/{path}")
            };
            [format!("{path}/*"), path]
        }))
    }

    pub fn is_set(&self) -> bool {
        !self.0.is_empty()
    }

    /// Whether the condition is unset, or met by one of `texts`.
    pub fn allows<'a>(&self, texts: impl IntoIterator<Item = &'a str>) -> bool {
        !self.is_set() || texts.into_iter().any(|text| self.0.iter().any(|glob| glob.matches(text)))
    }

    pub fn each(&self) -> impl Iterator<Item = &WildMatch> {
        self.0.iter()
    }
}

fn globs<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    match OneOrMany::deserialize(deserializer)?.0 {
        none if none.is_empty() => {
            Err(D::Error::custom("an empty list matches nothing; list a name, or remove the key"))
        }
        globs => Ok(globs),
    }
}

impl<'de> Deserialize<'de> for Patterns {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        globs(deserializer).map(Self::new)
    }
}

pub fn deserialize_comms<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Patterns, D::Error> {
    globs(deserializer).map(Patterns::comms)
}

pub fn deserialize_cgroups<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Patterns, D::Error> {
    globs(deserializer).map(|paths| Patterns::cgroups(&paths))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded(500))]
        #[test]
        fn a_cgroup_covers_itself_and_those_below_and_no_neighbour(
            path in "(/[a-z.@\u{e9}-]{1,8}){1,4}",
            (mount, slash, more) in ("(/sys/fs/cgroup)?", "/?", "[a-z]{1,8}"),
        ) {
            let patterns = Patterns::cgroups(&[format!("{mount}{path}{slash}")]);
            let allows = |cgroup: String| patterns.allows([cgroup.as_str()]);
            let (below, neighbour) = (format!("{path}/{more}"), format!("{path}{more}"));
            prop_assert!(allows(path) && allows(below) && !allows(neighbour));
        }
    }
}
