//! Incidents as entries of the systemd journal, with fields to filter on.

use std::os::unix::net::UnixDatagram;

use anyhow::{Context, Result};
use serde_json::Value;

use super::{Sink, output};
use crate::daemon::health::Dropped;
use crate::incident::{Format, Incident, Severity, State};

const SOCKET: &str = "/run/systemd/journal/socket";
/// An entry is one datagram, which must fit the socket's buffer. The store has the whole record.
const LONGEST_MESSAGE_BYTES: usize = 128 << 10;

pub fn sink(format: Format) -> Result<Sink> {
    let socket = UnixDatagram::unbound().context("cannot make a socket for the journal")?;
    Ok(Sink::new(Dropped::Journal, move |incident| {
        socket
            .send_to(&entry(incident, format)?, SOCKET)
            .map(drop)
            .context("cannot write to the journal (see whether systemd-journald is running)")
    }))
}

/// The kernel logs its own soft lockups at the highest priority there is, which goes to every terminal.
fn priority(incident: &Incident) -> i32 {
    match (incident.severity, incident.state) {
        (Severity::Lockup, State::Open | State::Abandoned) => libc::LOG_CRIT,
        (Severity::Lockup, State::Closed) => libc::LOG_ERR,
        (Severity::Slow, _) => libc::LOG_WARNING,
    }
}

fn entry(incident: &Incident, format: Format) -> Result<Vec<u8>> {
    let mut entry = Vec::new();
    // Each value is preceded by its length, so nothing in it can start another field.
    let mut field = |name: &str, value: &str| {
        entry.extend(
            [name.as_bytes(), b"\n", &(value.len() as u64).to_le_bytes(), value.as_bytes(), b"\n"]
                .concat(),
        );
    };
    let mut message = output::render(incident, format)?;
    let mut shorter = incident.clone();
    while message.len() > LONGEST_MESSAGE_BYTES && shorter.stacks.pop().is_some() {
        message = output::render(&shorter, format)?;
    }
    field("MESSAGE", message.trim_end());
    field("PRIORITY", &priority(incident).to_string());
    field("SYSLOG_IDENTIFIER", "kspan");
    add_fields("KSPAN", &serde_json::to_value(incident)?, &mut field);
    Ok(entry)
}

/// Gives each text, number and truth value a field, such as `KSPAN_WAITS_FOR_PID`. Lists have none.
fn add_fields(name: &str, value: &Value, field: &mut impl FnMut(&str, &str)) {
    match value {
        Value::String(text) => field(name, text),
        Value::Number(_) | Value::Bool(_) => field(name, &value.to_string()),
        Value::Object(members) => {
            for (key, member) in members {
                add_fields(&format!("{name}_{}", key.to_uppercase()), member, field);
            }
        }
        Value::Array(_) | Value::Null => {}
    }
}
