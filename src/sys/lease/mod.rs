//! Lends a value to whichever thread next finds it in a table, with no lock and no reference count.

mod slot;
mod sync;
mod table;
#[cfg(test)]
mod tests;

pub use slot::Lease;
pub use table::LeaseTable;
