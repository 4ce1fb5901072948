//! epoll over any mix of our descriptors and the kernel's, in time proportional to what is ready.
//!
//! The program's epoll descriptor is a real one, and the kernel's descriptors live in it as usual. Each of our
//! descriptors has an *item*, which puts itself on the set's ready list when its file notifies it. A file whose
//! events can come from either side is also in the kernel's set, under a *token* in place of the program's data.
//! The token leads back to the item.
//!
//! While the kernel can report everything in a set, threads wait for it in the kernel. `mode` has the rules.

mod control;
mod exec;
mod exposure;
mod item;
mod kernel_call;
mod mode;
#[cfg(test)]
mod model;
mod set;
mod sharing;
mod wait;

pub use control::{carry_over, control, create, create_exposed, is_inherited, members, members_of_sets};
pub use exec::{before_exec, before_unknown_set};
pub use kernel_call::{KernelCall, after_fork_in_child, close_idle_descriptors, drop_tokens};
pub use sharing::{answer_contests, before_descriptors_run_out, before_fork, is_any_open};
pub use wait::wait;
