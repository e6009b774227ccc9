//! Asks a running QEMU about its guest, over the QEMU Machine Protocol.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};

/// The name of QEMU's socket in a guest's control folder.
pub const SOCKET: &str = "qmp";
const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Qmp {
    stream: BufReader<UnixStream>,
}

impl Qmp {
    pub fn connect(control: &Path) -> Result<Self> {
        let stream = UnixStream::connect(control.join(SOCKET)).context("cannot reach QEMU")?;
        stream.set_read_timeout(Some(ANSWER_TIMEOUT))?;
        let mut qmp = Self { stream: BufReader::new(stream) };
        qmp.execute("qmp_capabilities", &json!({}))?;
        Ok(qmp)
    }

    /// Runs a command of QEMU's human monitor, and returns what it prints.
    pub fn human(&mut self, line: &str) -> Result<String> {
        let answer = self.execute("human-monitor-command", &json!({ "command-line": line }))?;
        Ok(answer.as_str().context("QEMU's answer is not text")?.to_owned())
    }

    fn execute(&mut self, command: &str, arguments: &Value) -> Result<Value> {
        let request = json!({ "execute": command, "arguments": arguments });
        writeln!(self.stream.get_ref(), "{request}")?;
        // A greeting and events may come before the answer.
        for line in (&mut self.stream).lines() {
            let message: Value = serde_json::from_str(&line?)?;
            if let Some(error) = message.get("error") {
                bail!("QEMU refused {request}: {error}");
            }
            if let Some(answer) = message.get("return") {
                return Ok(answer.clone());
            }
        }
        bail!("QEMU ended before it answered {request}")
    }
}
