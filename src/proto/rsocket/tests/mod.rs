//! The stream engine as a pair on a simulated fabric and virtual time.

mod behaviour;
mod fabric;
mod formats;
mod random;
