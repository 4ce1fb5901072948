//! Living beside the run-time libraries of `-fsanitize`, which interpose on the C library too.

use std::ffi::c_char;

use rsock::hooks::{FallbackCause, fall_back_for_good, symbols};

/// AddressSanitizer ends the program if another library comes before its own, in case that one replaces `malloc`.
/// This one does not. A program's own definition takes the place of this, and then `rsock run` has set the option.
#[unsafe(no_mangle)]
extern "C" fn __asan_default_options() -> *const c_char {
    c"verify_asan_link_order=0".as_ptr()
}

/// ThreadSanitizer learns the order of events from the reads and writes that reach it, and MemorySanitizer which
/// bytes are initialized. A lane would hide those calls, and both would report faults that the program does not have.
pub fn on_load() {
    if symbols::is_interposed(b"__tsan_init") || symbols::is_interposed(b"__msan_init") {
        fall_back_for_good(FallbackCause::Sanitizer);
    }
}
