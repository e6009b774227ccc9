//! The span arithmetic on a simulated machine, with its events in every order that a kernel allows.

mod interrupted_hooks;
mod random_runs;
mod serials;
mod steal;
mod world;
