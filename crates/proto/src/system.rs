//! Two calls that every part makes in the same way.

use std::sync::{Mutex, MutexGuard, PoisonError};

use rustix::rand::{GetRandomFlags, getrandom};

/// Locks a mutex. A panic ends the process, and so poisons nothing.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Up to 256 bytes from the kernel's generator.
pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom(&mut bytes[..], GetRandomFlags::empty()).expect("Linux has getrandom");
    bytes
}
