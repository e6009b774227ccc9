//! `kspan incidents`: reads the store, whether or not the daemon is running.

mod export;
mod list;
mod show;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Args, Subcommand};

use crate::store::DEFAULT_STATE_DIR;

#[derive(Args)]
pub struct Incidents {
    /// Where incidents are stored
    #[arg(long, global = true, value_name = "DIR", default_value = DEFAULT_STATE_DIR)]
    state_dir: PathBuf,
    #[command(subcommand)]
    action: Option<Action>,
}

#[derive(Subcommand)]
enum Action {
    /// List incidents, newest first (the default)
    List(list::List),
    /// Show one incident
    Show(show::Show),
    /// Export one incident, or many merged
    Export(export::Export),
}

impl Incidents {
    pub fn run(self) -> Result<ExitCode> {
        match self.action.unwrap_or_else(|| Action::List(list::List::default())) {
            Action::List(list) => list.run(&self.state_dir),
            Action::Show(show) => show.run(&self.state_dir),
            Action::Export(export) => export.run(&self.state_dir),
        }
    }
}
