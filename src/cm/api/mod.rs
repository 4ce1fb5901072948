//! The public API: the steps of a connect and an accept as types that a program holds.

pub mod connection;
pub mod incoming;
pub mod messages;
pub mod outgoing;
mod registry;
pub mod types;
