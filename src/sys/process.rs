//! Facts about this process and its threads. Above all it tells a forked child from its parent, whose RDMA objects
//! the child must neither use nor destroy.

use std::ffi::c_void;
use std::marker::PhantomData;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicPtr, AtomicU32};

pub use super::clock::nap;
use super::files;
pub use super::symbols::library_name;

static GENERATION: AtomicU32 = AtomicU32::new(0);
static PID: AtomicI32 = AtomicI32::new(0);
static IS_CONFINED: AtomicBool = AtomicBool::new(false);

/// Registers the fork handler that tells this process from its children. Only the first call does anything.
pub fn follow_forks() {
    extern "C" fn in_child() {
        GENERATION.fetch_add(1, Relaxed);
        if !IS_CONFINED.load(Relaxed) {
            PID.store(pid(), Relaxed);
        }
    }
    if PID.compare_exchange(0, pid(), Relaxed, Relaxed).is_ok() {
        // SAFETY: the handler only stores to atomics.
        unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
    }
}

pub fn pid() -> i32 {
    rustix::process::getpid().as_raw_pid()
}

/// True in a child that was made without running fork handlers, as by vfork. Its memory may be its parent's, so it
/// must not change the library's state.
pub fn skipped_fork_handlers() -> bool {
    let owner = PID.load(Relaxed);
    owner != 0 && !IS_CONFINED.load(Relaxed) && owner != pid()
}

/// Records that a seccomp filter may kill the process for any system call that the library makes for itself.
pub fn confine() {
    IS_CONFINED.store(true, Relaxed);
}

pub fn is_confined() -> bool {
    IS_CONFINED.load(Relaxed)
}

/// The last part of the name by which the program was run.
pub fn program_name() -> String {
    unsafe extern "C" {
        static program_invocation_short_name: *const std::ffi::c_char;
    }
    // SAFETY: the C library sets it to a C string before any other code runs.
    unsafe { std::ffi::CStr::from_ptr(program_invocation_short_name) }.to_string_lossy().into_owned()
}

/// Whether the program is setuid or the like, and so must not trust its environment.
pub fn is_privileged() -> bool {
    // SAFETY: getauxval has no preconditions.
    unsafe { libc::getauxval(libc::AT_SECURE) != 0 }
}

/// The text of a file under /proc, or none if it cannot be read.
pub fn read_proc(path: &str) -> String {
    super::low_fd::opening_own_fds(|| std::fs::read_to_string(path)).unwrap_or_default()
}

/// The id that stands for every user who has no mapping in this user namespace, or `u32::MAX` if all have one.
static OVERFLOW_USER: AtomicU32 = AtomicU32::new(65534);

/// Reads how users are mapped. The answer is kept for a time when /proc is out of reach, as after `chroot`.
pub fn read_user_map() {
    let mut maps_all = false;
    let visit = |line: &[u8]| maps_all |= line.ends_with(b" 0 4294967295");
    if files::for_each_line(c"/proc/self/uid_map", visit).is_ok() {
        let overflow = || files::number(c"/proc/sys/kernel/overflowuid").unwrap_or(65534) as u32;
        OVERFLOW_USER.store(if maps_all { u32::MAX } else { overflow() }, Relaxed);
    }
}

/// The process may be about to enter another user namespace.
pub fn forget_user_map() {
    let _ = OVERFLOW_USER.compare_exchange(u32::MAX, 65534, Relaxed, Relaxed);
}

/// False for the overflow user id, which could be anybody.
pub fn is_mapped_user(user: u32) -> bool {
    if user == OVERFLOW_USER.load(Relaxed) {
        super::low_fd::opening_own_fds(read_user_map);
    }
    user != OVERFLOW_USER.load(Relaxed)
}

pub fn thread_id() -> i32 {
    // The C library has this call only from glibc 2.30 on.
    rustix::thread::gettid().as_raw_nonzero().get()
}

/// Whether the caller is the only living thread, after the main thread has ended. The kernel still counts that one.
pub fn is_last_thread() -> bool {
    let status = read_proc("/proc/self/status");
    status.contains("\nState:\tZ") && status.contains("\nThreads:\t2\n")
}

pub fn thread_count() -> Option<usize> {
    read_proc("/proc/self/status").split_once("\nThreads:")?.1.split_whitespace().next()?.parse().ok()
}

/// Whether the kernel still has this thread, as it does for a moment after the thread has been joined.
pub fn has_thread(id: i32) -> bool {
    // SAFETY: signal 0 sends nothing.
    unsafe { libc::syscall(libc::SYS_tgkill, pid(), id, 0) == 0 }
}

/// Identifies the process in which something was made, by how many forks separate it from the first process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ForkGeneration(u32);

impl ForkGeneration {
    pub fn now() -> Self {
        Self(GENERATION.load(Relaxed))
    }

    pub fn is_here(self) -> bool {
        self == Self::now()
    }
}

/// A value that each process makes for itself. A child leaks its copy of the parent's.
pub struct PerProcess<T>(AtomicPtr<(ForkGeneration, T)>, PhantomData<T>);

impl<T: Default + Sync> PerProcess<T> {
    pub const fn new() -> Self {
        Self(AtomicPtr::new(std::ptr::null_mut()), PhantomData)
    }

    pub fn existing(&self) -> Option<&'static T> {
        // SAFETY: the pointer is null or comes from a box that is never freed.
        let (generation, value) = unsafe { self.0.load(Acquire).as_ref() }?;
        generation.is_here().then_some(value)
    }

    pub fn get(&self) -> &'static T {
        loop {
            let old = self.0.load(Acquire);
            if let Some(value) = self.existing() {
                return value;
            }
            let new = Box::into_raw(Box::new((ForkGeneration::now(), T::default())));
            if self.0.compare_exchange(old, new, AcqRel, Acquire).is_err() {
                // SAFETY: another thread won, so nobody else has seen this box.
                drop(unsafe { Box::from_raw(new) });
            }
        }
    }
}

/// Registers fork handlers. Those registered later prepare earlier, and finish later.
pub fn at_fork(prepare: extern "C" fn(), parent: extern "C" fn(), child: extern "C" fn()) {
    // SAFETY: the handlers are safe functions that live as long as this library.
    unsafe { libc::pthread_atfork(Some(prepare), Some(parent), Some(child)) };
}

/// Runs a function when a thread ends, by cancellation too. Unlike a thread-local's destructor it
/// does not run at the start of `exit`, after which exit handlers still use sockets.
pub struct ThreadExitHook(libc::pthread_key_t);

impl ThreadExitHook {
    pub fn new(hook: extern "C" fn(*mut c_void)) -> Option<Self> {
        let mut key = 0;
        // SAFETY: `key` is writable, and the hook is a safe function.
        (unsafe { libc::pthread_key_create(&mut key, Some(hook)) } == 0).then_some(Self(key))
    }

    pub fn enable_for_this_thread(&self) {
        // SAFETY: the key exists. The value is only ever compared with null.
        unsafe { libc::pthread_setspecific(self.0, std::ptr::dangling()) };
    }
}

unsafe extern "C-unwind" {
    fn pthread_setcancelstate(state: i32, old: *mut i32) -> i32;
    fn pthread_testcancel();
}

/// Turns pthread_cancel off for this thread, and returns the state to give to [`restore_cancel`].
pub fn disable_cancel() -> i32 {
    const PTHREAD_CANCEL_DISABLE: i32 = 1;
    let mut old = 0;
    // SAFETY: `old` is writable.
    unsafe { pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut old) };
    old
}

pub fn restore_cancel(state: i32) {
    // SAFETY: glibc and musl accept a null pointer for the old state.
    unsafe { pthread_setcancelstate(state, std::ptr::null_mut()) };
}

/// A cancellation point. Never call it inside `catch_unwind`.
pub fn test_cancel() {
    // SAFETY: it takes no arguments, and is declared as able to unwind.
    unsafe { pthread_testcancel() }
}

/// The number of CPUs that are online, regardless of this thread's affinity.
pub fn online_cpus() -> usize {
    // SAFETY: sysconf has no preconditions. It opens a file.
    usize::try_from(super::low_fd::opening_own_fds(|| unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) }))
        .unwrap_or(1)
}

/// How many times this thread has been preempted or has yielded its CPU.
pub fn preemptions() -> u64 {
    // SAFETY: all-zero is a valid `rusage`, and it is writable.
    unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_THREAD, &mut usage);
        usage.ru_nivcsw as u64
    }
}

/// Bytes that this process may pin; `None` if there is no limit. It is `CAP_IPC_LOCK` that lifts the limit, and not being
/// root, and only in the first user namespace.
pub fn pin_limit() -> Option<usize> {
    use rustix::process::{Resource, getrlimit};
    const CAP_IPC_LOCK: u64 = 1 << 14;
    let is_exempt = || {
        let capabilities = files::number_after(c"/proc/thread-self/status", "CapEff:", 16);
        let is_first_namespace = || read_proc("/proc/self/uid_map").contains("4294967295");
        capabilities.is_ok_and(|set| set.unwrap_or(0) & CAP_IPC_LOCK != 0) && is_first_namespace()
    };
    getrlimit(Resource::Memlock).current.filter(|_| !is_exempt()).map(|bytes| bytes as usize)
}
