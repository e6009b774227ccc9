//! Ways to get code out of the compiler that the verifier accepts and that is cheap in BPF.

use core::arch::asm;

/// Assembly that does nothing with a register. In BPF it must be an instruction, which the JIT
/// drops: the kernel refuses a program that has two source lines for one instruction.
#[cfg(target_arch = "bpf")]
macro_rules! nothing {
    () => {
        "{0} = {0}"
    };
}
#[cfg(not(target_arch = "bpf"))]
macro_rules! nothing {
    () => {
        "/* {0} */"
    };
}

/// Keeps the compiler from moving an access to `value` across this point, or remembering one.
#[inline(always)]
pub(crate) fn barrier<T>(value: &mut T) {
    // SAFETY: it changes nothing.
    unsafe { asm!(nothing!(), in(reg) &raw mut *value, options(nostack, preserves_flags)) };
}

/// `number`, of which the compiler then knows nothing. `black_box` would take it through the stack.
#[inline(always)]
fn opaque(mut number: usize) -> usize {
    // SAFETY: it changes nothing.
    unsafe { asm!(nothing!(), inout(reg) number, options(pure, nomem, nostack, preserves_flags)) };
    number
}

/// `array[index]`, with a bounds check that survives optimisation. The compiler drops a check that
/// an enum's range makes needless, but the verifier knows nothing of enums.
#[inline(always)]
pub fn element<T, const N: usize>(array: &mut [T; N], index: usize) -> Option<&mut T> {
    array.get_mut(opaque(index))
}

/// `*place = value`, as one store. The BPF back end would join stores of zero into a loop over bytes.
#[inline(always)]
pub(crate) fn store<T: Copy>(place: &mut T, value: T) {
    // SAFETY: the reference is valid.
    unsafe { (&raw mut *place).write_volatile(value) };
}

/// Zeroes a struct, word by word for the same reason.
///
/// # Safety
/// `T` must consist of `u64`s alone.
#[inline(always)]
pub(crate) unsafe fn clear_words<T>(words: &mut T) {
    for index in 0..size_of::<T>() / size_of::<u64>() {
        // SAFETY: the word lies inside `words`.
        unsafe { (&raw mut *words).cast::<u64>().add(index).write_volatile(0) };
    }
}

/// `*to = *from`, which too would become a loop over bytes.
#[inline(always)]
pub fn copy_words<T: Copy>(from: &T, to: &mut T) {
    type Word = core::mem::MaybeUninit<u64>;
    const { assert!(align_of::<T>() == align_of::<Word>()) };
    let from = (&raw const *from).cast::<Word>();
    let to = (&raw mut *to).cast::<Word>();
    for index in 0..size_of::<T>() / size_of::<Word>() {
        // SAFETY: the word lies inside both, and may be padding.
        unsafe { to.add(index).write_volatile(from.add(index).read_volatile()) };
    }
}
