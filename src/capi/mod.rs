//! The C boundary. `calls` translates between C and the socket layer for both libraries, and `rsocket`
//! exports it under the names of <rdma/rsocket.h>. `cm` and `resolve` export the rest of rsock.h.

#[macro_use]
mod export;

pub mod calls;
mod cm;
mod outcome;
mod resolve;
mod rsocket;

#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = on_load;

extern "C" fn on_load() {
    crate::socket::lifecycle::on_load();
}

/// Runs after the program's exit handlers and destructors, which may still write.
#[used]
#[unsafe(link_section = ".fini_array")]
static ON_EXIT: extern "C" fn() = on_exit;

extern "C" fn on_exit() {
    calls::before_exit();
}
