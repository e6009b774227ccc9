//! `kspan top`. The daemon takes snapshots; the command turns them into rates, tables and a screen.

mod history;
mod plain;
mod screen;
mod session;
mod tables;

pub use self::plain::plain;
pub use self::session::Session;
