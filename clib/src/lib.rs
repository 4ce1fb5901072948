//! `librsock.so`: the C API. It is a crate of its own so that its allocator is not forced on Rust programs.

#![allow(unsafe_code)]

engine::shared_library!();

macro_rules! export {
    ($($name:ident)*) => {$(
        #[unsafe(naked)]
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name() {
            std::arch::naked_asm!(engine::jump!(), sym engine::hooks::rsocket::$name);
        }
    )*};
}

engine::with_rsocket_names!(export);
