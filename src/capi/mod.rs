//! The C boundary. `calls` translates between C and the socket layer for both libraries, and `rsocket`
//! offers it under the names of <rdma/rsocket.h>. `cm` and `resolve` export the rest of rsock.h.

#[macro_use]
mod export;

mod api_calls;
pub mod calls;
mod cm;
pub mod detour;
pub mod lookup;
mod outcome;
mod resolve;
pub mod rsocket;
pub mod shared_library;

#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = on_load;

extern "C" fn on_load() {
    crate::socket::lifecycle::on_load();
}

/// Runs after the program's exit handlers, which may still write.
#[used]
#[unsafe(link_section = ".fini_array")]
static ON_EXIT: extern "C" fn() = on_exit;

extern "C" fn on_exit() {
    if !shared_library::postpone_exit_work() {
        calls::before_exit();
    }
}
