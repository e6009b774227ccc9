//! Text for people: units, untrusted names, tables, and the standard streams.

pub mod diagnostics;
pub mod file;
pub mod stdout;
pub mod table;
pub mod units;
pub mod untrusted;
