//! Lanes over RDMA, between processes on two hosts.
//!
//! Two processes set up a *link group* once. The TCP client opens a port (`listeners`), the server connects to it
//! (`dial`), and the client proves itself in turn (`answer`). That gives them a TCP control connection, and one more
//! for the last `will` of each. The group's `supervisor` then gets it a `rail`, which is the one queue pair that carries
//! all its lanes, and replaces that when it fails. All of this runs on the progress thread, under the `manager`.
//!
//! A connection takes a slot in a `group` from inside the program's own calls (`join`), and that slot is its `link`.
//!
//! Locks are taken in this order: a lane's or the manager's, the list of groups, one group's, its rail's.

mod answer;
mod context;
mod devices;
mod dial;
mod group;
mod groups;
mod join;
mod link;
mod listeners;
mod manager;
mod poller;
mod rail;
mod supervisor;
mod waiting;
mod will;

pub use context::may_reach;
pub use groups::{any_exists as has_groups, end_idle_groups, has_group_with, has_partner};
pub use join::{Join, decline, release_port};
pub use listeners::{Listening, close_all as close_listeners};
