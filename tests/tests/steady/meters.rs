//! Counts of this process's allocations and system calls.

use std::alloc::{GlobalAlloc, Layout, System};
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, sock_filter};

static ALLOCATIONS: AtomicU64 = AtomicU64::new(0);
static SYSTEM_CALLS: AtomicU64 = AtomicU64::new(0);

pub fn allocations() -> u64 {
    ALLOCATIONS.load(Relaxed)
}

pub fn system_calls() -> u64 {
    SYSTEM_CALLS.load(Relaxed)
}

/// The times that this thread has lost its processor to another.
pub fn preemptions() -> u64 {
    // SAFETY: zeros are a valid `rusage`, which is all that the call writes to.
    unsafe {
        let mut usage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_THREAD, &mut usage);
        usage.ru_nivcsw as u64
    }
}

struct Counting;

// SAFETY: the system's allocator does the work. The default `realloc` and `alloc_zeroed` go through `alloc`.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Relaxed);
        // SAFETY: the caller's promise is passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise is passed on.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Stands in for the C library's. Under the filter, a yield would wake the counting thread, and so find a busy processor.
#[unsafe(no_mangle)]
extern "C" fn sched_yield() -> libc::c_int {
    SYSTEM_CALLS.fetch_add(1, Relaxed);
    // SAFETY: the call has no arguments.
    unsafe { libc::syscall(libc::SYS_sched_yield) as libc::c_int }
}

/// Counts the system calls of this thread, and of the threads that it starts from now on.
pub fn count_system_calls() -> io::Result<()> {
    // The counter starts first, so that the filter does not apply to it. Waking it would be a system call, which only
    // it could let through, so it looks for the listener by itself.
    let listener = Arc::new(OnceLock::<Option<OwnedFd>>::new());
    let for_counter = listener.clone();
    std::thread::spawn(move || {
        while for_counter.get().is_none() {
            std::thread::sleep(Duration::from_millis(1));
        }
        for_counter.get().into_iter().flatten().for_each(count);
    });

    let statement = |code: u32, k| sock_filter { code: code as u16, jt: 0, jf: 0, k };
    let mut filter = vec![statement(BPF_LD | BPF_W | BPF_ABS, 0)];
    // Yields are counted above. `getrusage` follows a yield, or is this test's own. Only some clocks need a call.
    for uncounted in [libc::SYS_sched_yield, libc::SYS_getrusage, libc::SYS_clock_gettime] {
        filter.push(sock_filter { jf: 1, ..statement(BPF_JMP | BPF_JEQ | BPF_K, uncounted as u32) });
        filter.push(statement(BPF_RET | BPF_K, libc::SECCOMP_RET_ALLOW));
    }
    filter.push(statement(BPF_RET | BPF_K, libc::SECCOMP_RET_USER_NOTIF));
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };

    rustix::thread::set_no_new_privs(true)?;
    let (mode, flags) = (libc::SECCOMP_SET_MODE_FILTER, libc::SECCOMP_FILTER_FLAG_NEW_LISTENER);
    // SAFETY: `program` points to `filter`, and the kernel copies both.
    let number = unsafe { libc::syscall(libc::SYS_seccomp, mode, flags, &raw const program) };
    let error = io::Error::last_os_error();
    // SAFETY: the descriptor is new, and nothing else owns it.
    let made = listener.get_or_init(|| (number >= 0).then(|| unsafe { OwnedFd::from_raw_fd(number as i32) }));
    made.as_ref().map(drop).ok_or(error)
}

/// Lets each reported call go ahead, until every filtered thread has ended.
fn count(listener: &OwnedFd) {
    loop {
        let mut ready = libc::pollfd { fd: listener.as_raw_fd(), events: libc::POLLIN, revents: 0 };
        // SAFETY: zeros are valid for both structures, and each call is given the one that it expects.
        unsafe {
            if libc::poll(&mut ready, 1, -1) == 1 && ready.revents & libc::POLLIN == 0 {
                return;
            }
            let mut call: libc::seccomp_notif = std::mem::zeroed();
            if libc::ioctl(ready.fd, libc::SECCOMP_IOCTL_NOTIF_RECV, &raw mut call) == 0 {
                SYSTEM_CALLS.fetch_add(1, Relaxed);
                let flags = libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32;
                let mut answer = libc::seccomp_notif_resp { id: call.id, val: 0, error: 0, flags };
                libc::ioctl(ready.fd, libc::SECCOMP_IOCTL_NOTIF_SEND, &raw mut answer);
            }
        }
    }
}
