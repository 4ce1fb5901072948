//! The shared-memory link, between two processes of one host.
//!
//! Two processes set up a *link group* once (`rendezvous`, `queue`, `place`, `proof`), and each of their connections then takes a slot in
//! it from inside the program's own calls (`join`, `trial`). A `group` has the memory and the wake-up socket, and `space` divides
//! the memory among the lanes. `groups` lists those of this process.
//!
//! Locks are taken in this order: a lane's, the rendezvous queue, the list of groups, one group's space, the index.

mod engine;
mod group;
mod groups;
mod index;
mod join;
mod link;
mod memory;
mod place;
mod proof;
mod queue;
mod rendezvous;
mod slot;
mod space;
mod trial;
pub(super) mod waker;

pub use groups::any_exists as has_groups;
pub use groups::collect_marks;
pub use join::{Join, has_partner};
pub use link::Owner;
pub use place::{FOLDER, has_folder};
pub use rendezvous::decline;
