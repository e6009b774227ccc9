//! The order in which incidents are listed, and a place in it.

use std::fmt::{self, Display};
use std::str::FromStr;
use std::time::UNIX_EPOCH;

use anyhow::Context;

use super::line::Head;

/// A place in the order of incidents. It stays good when incidents come and go.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cursor {
    started_ms: u128,
    id: String,
}

impl Cursor {
    pub(super) fn of(head: &Head) -> Self {
        let started_ms = head.started_at.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis();
        Self { started_ms, id: crate::text::untrusted::text(head.id.as_bytes()) }
    }
}

impl Display for Cursor {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}_{}", self.started_ms, self.id)
    }
}

impl serde::Serialize for Cursor {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl FromStr for Cursor {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let parts = text.split_once('_');
        let cursor =
            parts.and_then(|(ms, id)| Some(Self { started_ms: ms.parse().ok()?, id: id.into() }));
        cursor.context("this is not a cursor; give the one that the last page ended with")
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded(2000))]

        #[test]
        fn a_cursor_reads_back(started_ms: u128, id in ".*") {
            let cursor = Cursor { started_ms, id };
            prop_assert_eq!(cursor.to_string().parse().ok(), Some(cursor));
        }
    }
}
