//! The process's id, with no system call. It is kept in a page that the kernel empties in any child, however that is made.

use std::ptr::{self, null_mut};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicPtr, AtomicU32};

use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous, munmap};

const LEN: usize = size_of::<AtomicU32>();
/// Stands for a page that cannot be had. It stays 0.
static NO_PAGE: AtomicU32 = AtomicU32::new(0);
/// No lock guards its making, since a child could inherit that lock held.
static PAGE: AtomicPtr<AtomicU32> = AtomicPtr::new(null_mut());

#[inline]
pub fn get() -> u32 {
    // SAFETY: what is stored there is `NO_PAGE`, or a page that stays mapped.
    let page = unsafe { PAGE.load(Acquire).as_ref() }.unwrap_or_else(make_page);
    match page.load(Relaxed) {
        0 => ask_kernel(page),
        id => id,
    }
}

#[cold]
fn ask_kernel(page: &AtomicU32) -> u32 {
    let id = std::process::id();
    if !ptr::eq(page, &NO_PAGE) {
        page.store(id, Relaxed);
    }
    id
}

#[cold]
fn make_page() -> &'static AtomicU32 {
    let protection = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the mapping is new, and is unmapped only if nothing else has seen it. Zeroed bytes are an `AtomicU32`.
    unsafe {
        let Ok(page) = mmap_anonymous(null_mut(), LEN, protection, MapFlags::PRIVATE) else { return &NO_PAGE };
        // QEMU's user mode accepts any advice, even this invalid one, and follows none.
        let is_wiped = libc::madvise(page, LEN, -1) != 0 && madvise(page, LEN, Advice::LinuxWipeOnFork).is_ok();
        let ours = if is_wiped { page.cast() } else { ptr::from_ref(&NO_PAGE).cast_mut() };
        let kept = PAGE.compare_exchange(null_mut(), ours, AcqRel, Acquire).map_or_else(|first| first, |_| ours);
        if kept != page.cast() {
            _ = munmap(page, LEN);
        }
        &*kept
    }
}

#[test]
fn a_child_that_ran_no_fork_handler_has_an_id_of_its_own() {
    assert_eq!(get(), std::process::id());
    // SAFETY: the child takes no lock, and exits at once.
    unsafe {
        let child = libc::syscall(libc::SYS_clone, libc::SIGCHLD, 0, 0, 0, 0) as libc::pid_t;
        if child == 0 {
            libc::_exit((get() != std::process::id()).into());
        }
        let mut status = -1;
        assert_eq!((libc::waitpid(child, &mut status, 0), status), (child, 0));
    }
}
