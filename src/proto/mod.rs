//! State machines and wire formats. Nothing here does I/O, reads a clock or uses `unsafe`.

#![forbid(unsafe_code)]

#[cfg(any(test, fuzzing))]
pub mod fuzz;
pub mod lane;
pub mod pacer;
pub mod route;
pub mod rsocket;
