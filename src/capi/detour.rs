//! Stands in front of a function of the C library without appearing on the stack.
//!
//! A detour saves the argument registers, calls a function of ours that returns where to go, restores them
//! and jumps there. The C library's function then sees the program's own stack frame.

#![allow(clippy::missing_safety_doc)]

use std::arch::naked_asm;

/// Defines `entry`, which passes its first four arguments to `choose`, and jumps to the address that it returns.
#[doc(hidden)]
#[macro_export]
macro_rules! detour_entry {
    ($(#[$attribute:meta])* $entry:ident, $choose:path) => {
        #[unsafe(naked)]
        $(#[$attribute])*
        unsafe extern "C" fn $entry() {
            #[cfg(target_arch = "x86_64")]
            std::arch::naked_asm!("lea r11, [rip + {}]", "jmp {}", sym $choose, sym $crate::hooks::detour::take);
            #[cfg(target_arch = "aarch64")]
            std::arch::naked_asm!("adrp x9, {0}", "add x9, x9, :lo12:{0}", "b {1}", sym $choose, sym $crate::hooks::detour::take);
        }
    };
}

/// Calls r11, and jumps to the address that it returns. rax counts a variadic call's vector arguments.
#[cfg(target_arch = "x86_64")]
#[unsafe(naked)]
pub unsafe extern "C" fn take() {
    naked_asm!(
        ".irp register, rdi, rsi, rdx, rcx, r8, r9, rax",
        "push \\register",
        ".endr",
        "sub rsp, 128",
        ".irp n, 0, 1, 2, 3, 4, 5, 6, 7",
        "movups [rsp + 16 * \\n], xmm\\n",
        ".endr",
        "call r11",
        "mov r11, rax",
        ".irp n, 0, 1, 2, 3, 4, 5, 6, 7",
        "movups xmm\\n, [rsp + 16 * \\n]",
        ".endr",
        "add rsp, 128",
        ".irp register, rax, r9, r8, rcx, rdx, rsi, rdi",
        "pop \\register",
        ".endr",
        "jmp r11",
    )
}

/// Calls x9, and jumps to the address that it returns.
#[cfg(target_arch = "aarch64")]
#[unsafe(naked)]
pub unsafe extern "C" fn take() {
    naked_asm!(
        "sub sp, sp, #208",
        ".irp n, 0, 1, 2, 3, 4, 5, 6, 7",
        "str q\\n, [sp, #16 * \\n]",
        "str x\\n, [sp, #128 + 8 * \\n]",
        ".endr",
        "stp x8, x30, [sp, #192]",
        "blr x9",
        "mov x16, x0",
        ".irp n, 0, 1, 2, 3, 4, 5, 6, 7",
        "ldr q\\n, [sp, #16 * \\n]",
        "ldr x\\n, [sp, #128 + 8 * \\n]",
        ".endr",
        "ldp x8, x30, [sp, #192]",
        "add sp, sp, #208",
        "br x16",
    )
}
