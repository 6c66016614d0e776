//! Keeps memory that has been freed from staying resident.

use std::time::Duration;

const TRIM_PERIOD: Duration = Duration::from_secs(10);

/// Left alone, glibc learns to keep freed pages of lists and reports in its heap, and what one thread has freed is
/// of no use to the others. Call it before any other thread starts.
#[allow(unsafe_code)]
pub fn configure() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it only sets options, and no other thread runs yet.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 128 * 1024);
        libc::mallopt(libc::M_ARENA_MAX, 1);
    };
}

/// By itself glibc gives back only the top of the heap, and a burst of work leaves free pages all through it.
#[allow(unsafe_code)]
pub async fn keep_trimmed() {
    loop {
        tokio::time::sleep(TRIM_PERIOD).await;
        #[cfg(target_env = "gnu")]
        // SAFETY: it takes the allocator's lock, and touches only memory that is free.
        unsafe {
            libc::malloc_trim(0)
        };
    }
}
