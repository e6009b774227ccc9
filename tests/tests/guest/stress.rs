//! The scenarios of `cargo xtask stress` that need a guest.

mod mmap_lock;
mod soak;
