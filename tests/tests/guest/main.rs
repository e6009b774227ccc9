//! The built binary in a throwaway guest. `xtask/src/suite.rs` says which guest runs which test.

#![expect(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod bugs;
mod disk;
mod graph;
mod ground_truth;
mod hazards;
mod lockdep;
mod machine;
mod on_demand;
mod overload;
mod scheduler;
mod silence;
mod stress;
mod stuck;
mod watch;
