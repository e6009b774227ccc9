//! The incident store: append-only segment files in the state folder. docs/store.md has the format.

mod ages;
pub mod export;
mod line;
mod lock;
mod moment;
mod order;
mod overview;
pub mod paths;
mod query;
mod reader;
mod segment;
mod span_filter;
pub mod summary;
#[cfg(test)]
mod tests;
mod typed;
mod writer;

use std::path::PathBuf;
use std::time::Duration;

pub use self::order::Order;
pub use self::overview::{CulpritGroup, Overview};
pub use self::query::Query;
pub use self::reader::{Ambiguous, Page, Reader};
pub use self::span_filter::SpanFilter;
pub use self::writer::Writer;

pub const DEFAULT_STATE_DIR: &str = "/var/lib/kspan";

/// Where the store is, and its limits.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Storage {
    pub dir: PathBuf,
    pub max_bytes: u64,
    pub max_age: Duration,
}
