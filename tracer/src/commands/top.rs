//! `kspan top`: a live view in a terminal, and one snapshot anywhere else.

use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::Args;

use super::stop::Stop;
use crate::store::DEFAULT_STATE_DIR;
use crate::text::stdout;
use crate::top;

#[derive(Args)]
pub struct Top {
    /// The folder of the daemon to show
    #[arg(long, value_name = "DIR", default_value = DEFAULT_STATE_DIR)]
    state_dir: PathBuf,
}

impl Top {
    pub async fn run(self) -> Result<ExitCode> {
        let is_dumb = std::env::var_os("TERM").is_some_and(|term| term == "dumb");
        if !io::stdout().is_terminal() || is_dumb {
            stdout::write(top::plain(&self.state_dir)?)?;
            return Ok(ExitCode::SUCCESS);
        }
        let session = top::Session::connect(&self.state_dir)?;
        let mut stop = Stop::catch()?;
        tokio::select! {
            ended = session.run() => ended?,
            _ = stop.wait(None) => {}
        }
        Ok(ExitCode::SUCCESS)
    }
}
