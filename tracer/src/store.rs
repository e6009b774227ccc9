//! The incident store: append-only segment files in the state folder. docs/store.md has the format.

mod ages;
mod line;
mod lock;
mod query;
mod reader;
mod segment;
#[cfg(test)]
mod tests;
mod writer;

use anyhow::Result;

pub use self::query::Query;
pub use self::reader::{Ambiguous, Page, Reader};
pub use self::writer::Writer;
use crate::health::Dropped;
use crate::sinks::Sink;

pub fn sink(mut writer: Writer) -> Sink {
    let write = move |incident: Option<&std::sync::Arc<_>>| -> Result<()> {
        match incident {
            Some(incident) => writer.append(incident),
            None => writer.tidy(),
        }
    };
    Sink { loss: Dropped::Store, write: Box::new(write) }
}
