//! State machines and wire formats. Nothing here does I/O, reads a clock or uses `unsafe`.

#![forbid(unsafe_code)]

pub mod acm;
pub mod datagram;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
#[cfg(any(test, fuzzing))]
pub mod fuzz_remote;
pub mod lane;
pub mod pacer;
pub mod parts;
pub mod queue;
pub mod route;
pub mod rsocket;
pub mod sdp;
