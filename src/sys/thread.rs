//! A thread that never calls `malloc`. std's threads do, and the C library then reserves 64 MiB of the program's
//! address space as an arena for each.

use std::ffi::{CStr, c_int, c_void};
use std::mem::MaybeUninit;
use std::panic::catch_unwind;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::SeqCst;

use super::{Errno, Result, process, shared, signal, symbols};

const STACK: usize = 256 << 10;

/// The error for a thread that the kernel would not start. Its own EAGAIN would read as "try again".
pub const REFUSED: Errno = Errno::USERS;

/// A running thread. It must be joined, or it stays as a zombie.
pub struct Thread(libc::pthread_t);

/// The C library takes every library's thread-local variables out of a new thread's stack.
fn thread_local_bytes() -> usize {
    unsafe extern "C" fn add(library: *mut libc::dl_phdr_info, _: usize, total: *mut c_void) -> c_int {
        // SAFETY: the loader describes one library, and `total` is the counter below.
        unsafe {
            let headers = std::slice::from_raw_parts((*library).dlpi_phdr, (*library).dlpi_phnum.into());
            for header in headers.iter().filter(|header| header.p_type == libc::PT_TLS) {
                *total.cast::<usize>() += (header.p_memsz + header.p_align) as usize;
            }
        }
        0
    }
    let mut total = 0_usize;
    // SAFETY: the callback only adds to `total`, which outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(add), (&raw mut total).cast()) };
    total
}

impl Thread {
    /// The thread starts with every signal blocked, so it never takes one that is meant for the program.
    pub fn spawn(work: fn()) -> Result<Self> {
        extern "C" fn start(work: *mut c_void) -> *mut c_void {
            // SAFETY: the argument is the function that `spawn` was given.
            let _ = catch_unwind(unsafe { std::mem::transmute::<*mut c_void, fn()>(work) });
            std::ptr::without_provenance_mut(process::thread_id() as usize)
        }
        let (mut thread, mut attributes) = (0, MaybeUninit::uninit());
        let (stack, mask) = (STACK + thread_local_bytes(), signal::block(!0));
        // SAFETY: the attributes are initialised before they are used, and `start` takes this argument.
        let failure = unsafe {
            libc::pthread_attr_init(attributes.as_mut_ptr());
            libc::pthread_attr_setstacksize(attributes.as_mut_ptr(), stack);
            let failure = libc::pthread_create(&mut thread, attributes.as_ptr(), start, work as *mut c_void);
            libc::pthread_attr_destroy(attributes.as_mut_ptr());
            failure
        };
        signal::set_mask(mask);
        // The C library also gives EAGAIN when there is no room for the stack.
        match failure {
            0 => Ok(Self(thread)),
            _ if shared::Mapping::uncounted(stack).is_ok() => Err(REFUSED),
            _ => Err(Errno::NOMEM),
        }
    }

    /// Lets the thread clean up after itself.
    pub fn detach(self) {
        // SAFETY: the thread is joinable, and `self` is its only handle.
        unsafe { libc::pthread_detach(self.0) };
    }

    /// Waits for the thread to end, and returns the id that it had in the kernel.
    pub fn join(self) -> i32 {
        let (mut id, cancel_state) = (std::ptr::null_mut(), process::disable_cancel());
        // SAFETY: the thread is joinable, and `self` is its only handle.
        unsafe { libc::pthread_join(self.0, &mut id) };
        process::restore_cancel(cancel_state);
        id.addr() as i32
    }
}

/// Names the calling thread for `ps` and debuggers.
pub fn set_name(name: &CStr) {
    // SAFETY: the name is a C string.
    unsafe { libc::pthread_setname_np(libc::pthread_self(), name.as_ptr()) };
}

/// Runs `call` while the C library believes that the process has one thread. From glibc 2.36 on, `fork` goes by that.
///
/// # Safety
/// No other thread may call `malloc`, use stdio or start a thread meanwhile.
pub unsafe fn as_only_thread<T>(call: impl FnOnce() -> T) -> T {
    // The program may have a copy of this variable, but the C library reads its own.
    let Some(address) = symbols::in_libc(b"__libc_single_threaded") else { return call() };
    // SAFETY: the variable is one writable byte.
    let flag = unsafe { AtomicU8::from_ptr(std::ptr::with_exposed_provenance_mut(address)) };
    let before = flag.swap(1, SeqCst);
    let result = call();
    // A fork handler may have started a thread.
    flag.fetch_and(before, SeqCst);
    result
}
