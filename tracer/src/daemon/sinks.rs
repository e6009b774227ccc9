//! Where incident records go. Each sink has a thread and a queue of its own.

pub mod journal;
pub mod kmsg;
pub mod output;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;

use crate::daemon::health::Dropped;
use crate::incident::Incident;
use crate::store::Writer;

/// A sink is called this often even if there is no record.
pub const IDLE: Duration = Duration::from_secs(60);

type Write = dyn FnMut(Option<&Arc<Incident>>) -> Result<()> + Send;

pub struct Sink {
    /// Its records that are dropped or fail are counted under this reason.
    pub loss: Dropped,
    /// Takes each record, and `None` at a SIGHUP or after [`IDLE`] without one.
    /// A failure is logged and counted.
    pub write: Box<Write>,
}

impl Sink {
    /// A sink with nothing to do between records.
    pub fn new(
        loss: Dropped,
        mut write: impl FnMut(&Arc<Incident>) -> Result<()> + Send + 'static,
    ) -> Self {
        Self { loss, write: Box::new(move |incident| incident.map_or(Ok(()), &mut write)) }
    }
}

pub fn store(mut writer: Writer) -> Sink {
    let write = move |incident: Option<&Arc<_>>| -> Result<()> {
        match incident {
            Some(incident) => writer.append(incident),
            None => writer.tidy(),
        }
    };
    Sink { loss: Dropped::Store, write: Box::new(write) }
}
