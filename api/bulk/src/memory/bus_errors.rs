//! Surviving `SIGBUS` in the mappings that transfers use.
//!
//! A page of a mapped file raises it if the file has shrunk, or its disk is full or has failed. No check beforehand can
//! rule that out, and a copy cannot be abandoned half-way. So the handler records the fault and puts anonymous memory in
//! that page's place. The copy then finishes, and whoever asked for it [checks](Watch::has_faulted) before it reports
//! success. Any other `SIGBUS` goes to the handler that was there before.

use std::ffi::{c_int, c_void};
use std::fs::File;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::{mem, ptr};

/// One mapping. A handler can take no lock, so these are in a list that only grows, and are used again.
#[derive(Default)]
struct Entry {
    next: AtomicPtr<Entry>,
    is_taken: AtomicBool,
    /// It is odd while the range is a mapping.
    generation: AtomicUsize,
    start: AtomicUsize,
    end: AtomicUsize,
    /// Whether the program uses this mapping too.
    is_in_place: AtomicBool,
    has_faulted: AtomicBool,
}

static FIRST: AtomicPtr<Entry> = AtomicPtr::new(ptr::null_mut());
static WATCHES: AtomicUsize = AtomicUsize::new(0);
static PREVIOUS: OnceLock<libc::sigaction> = OnceLock::new();
static PAGE_SIZE: OnceLock<usize> = OnceLock::new();

pub(super) fn page_size() -> usize {
    // SAFETY: the call has no precondition.
    *PAGE_SIZE.get_or_init(|| unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize)
}

/// A thread that blocks this signal is taken to be copying for the library. The library's own threads block all but
/// `SIGBUS`, and a handler may not read thread-local storage.
fn copying_mark() -> c_int {
    // Programs use the first real-time signals, and QEMU has none of the last.
    libc::SIGRTMIN() + 20
}

fn entries() -> impl Iterator<Item = &'static Entry> {
    // SAFETY: each link is null or an entry that has been leaked.
    let follow = |link: &AtomicPtr<Entry>| unsafe { link.load(SeqCst).as_ref::<'static>() };
    std::iter::successors(follow(&FIRST), move |entry| follow(&entry.next))
}

impl Entry {
    fn take() -> &'static Self {
        entries().find(|entry| !entry.is_taken.swap(true, SeqCst)).unwrap_or_else(|| {
            let entry: &Self = Box::leak(Box::new(Self { is_taken: true.into(), ..Self::default() }));
            let _ = FIRST.fetch_update(SeqCst, SeqCst, |first| {
                entry.next.store(first, SeqCst);
                Some(ptr::from_ref(entry).cast_mut())
            });
            entry
        })
    }

    fn mapping(&self) -> Option<Range<usize>> {
        let generation = self.generation.load(SeqCst);
        let range = self.start.load(SeqCst)..self.end.load(SeqCst);
        (generation % 2 == 1 && self.generation.load(SeqCst) == generation).then_some(range)
    }
}

/// Has faults in one mapping recorded, for as long as it lives.
pub(super) struct Watch {
    entry: &'static Entry,
}

impl Watch {
    /// # Safety
    ///
    /// The range is a whole mapping of a file, which outlives this value and whose bytes may change at any time.
    pub unsafe fn new(mapping: Range<usize>) -> Self {
        Self::start(mapping, false)
    }

    /// Watches pages that the program uses too. It replaces no more than the one that faults, and only under the library's
    /// copies: the program's own faults stay its own.
    ///
    /// # Safety
    ///
    /// The range is whole pages of a mapped file.
    pub unsafe fn in_place(pages: Range<usize>) -> Self {
        Self::start(pages, true)
    }

    fn start(mapping: Range<usize>, is_in_place: bool) -> Self {
        // The handler must find it known.
        page_size();
        install_handler();
        WATCHES.fetch_add(1, SeqCst);
        let entry = Entry::take();
        entry.start.store(mapping.start, SeqCst);
        entry.end.store(mapping.end, SeqCst);
        entry.is_in_place.store(is_in_place, SeqCst);
        entry.has_faulted.store(false, SeqCst);
        entry.generation.fetch_add(1, SeqCst);
        Self { entry }
    }

    /// Whether any part of the mapping has ever been replaced.
    pub fn has_faulted(&self) -> bool {
        // The caller's copy comes first, even if it made only plain loads.
        std::sync::atomic::fence(SeqCst);
        self.entry.has_faulted.load(SeqCst)
    }

    /// Maps the file again, so that a peer which keeps trying uses up neither memory nor mappings.
    pub fn discard_replacements(&self, file: &File, is_writable: bool) {
        let Some(mapping) = self.entry.mapping() else { return };
        let rights = if is_writable { libc::PROT_READ | libc::PROT_WRITE } else { libc::PROT_READ };
        let (start, flags) = (ptr::with_exposed_provenance_mut(mapping.start), libc::MAP_FIXED | libc::MAP_SHARED);
        // SAFETY: the promise made to `new`.
        unsafe { libc::mmap(start, mapping.len(), rights, flags, file.as_raw_fd(), 0) };
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.entry.generation.fetch_add(1, SeqCst);
        self.entry.is_taken.store(false, SeqCst);
        WATCHES.fetch_sub(1, SeqCst);
    }
}

/// Runs `call` with `SIGBUS` unblocked, since the kernel kills a process whose thread faults while it blocks that.
/// It sets the [`copying_mark`] meanwhile.
pub(crate) fn with_bus_errors<T>(call: impl FnOnce() -> T) -> T {
    // SAFETY: a zeroed `sigset_t` is valid, and the calls write only to these two sets and this thread's mask.
    let previous = unsafe {
        let (mut only, mut previous) = (mem::zeroed(), mem::zeroed());
        libc::sigemptyset(&mut only);
        libc::sigaddset(&mut only, libc::SIGBUS);
        libc::pthread_sigmask(libc::SIG_UNBLOCK, &only, &mut previous);
        libc::sigemptyset(&mut only);
        libc::sigaddset(&mut only, copying_mark());
        libc::pthread_sigmask(libc::SIG_BLOCK, &only, ptr::null_mut());
        previous
    };
    let result = call();
    // SAFETY: `previous` is the mask that the call above filled in.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &previous, ptr::null_mut()) };
    result
}

/// The same on a thread of the program's, where it costs system calls and is needed only while a file is registered.
#[inline]
pub(crate) fn with_bus_errors_if_needed<T>(call: impl FnOnce() -> T) -> T {
    if WATCHES.load(SeqCst) == 0 { call() } else { with_bus_errors(call) }
}

fn install_handler() {
    // SAFETY: a zeroed `sigaction` is valid, and the handler has the type that `SA_SIGINFO` asks for.
    PREVIOUS.get_or_init(|| unsafe {
        let (mut ours, mut previous): (libc::sigaction, _) = (mem::zeroed(), mem::zeroed());
        ours.sa_sigaction = on_bus_error as Handler as usize;
        ours.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK | libc::SA_RESTART;
        libc::sigaction(libc::SIGBUS, &ours, &mut previous);
        previous
    });
}

type Handler = unsafe extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);

unsafe extern "C" fn on_bus_error(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel passes a valid `info`, which has an address if it is for a fault.
    let address = unsafe { ((*info).si_code > 0).then(|| (*info).si_addr().addr()) };
    // SAFETY: the kernel passes a valid context, with the mask of the code that it interrupted.
    let is_ours =
        unsafe { libc::sigismember(&raw const (*context.cast::<libc::ucontext_t>()).uc_sigmask, copying_mark()) };
    if address.is_some_and(|address| replace_page(address, is_ours == 1)) {
        return;
    }
    // A later handler, such as Python's `faulthandler`, passes a fault on by restoring this one and raising the signal.
    // Once that has returned, the copy faults again, with its address.
    // SAFETY: as above.
    if is_ours == 1 && unsafe { (*info).si_code } == libc::SI_TKILL {
        return;
    }
    // It is absent only for the instant in which the handler is being installed. The fault then comes again.
    let Some(previous) = PREVIOUS.get() else { return };
    // SAFETY: the earlier handler has the type that its flags say, and the other calls are allowed in a handler.
    unsafe {
        match previous.sa_sigaction {
            libc::SIG_IGN if address.is_none() => {}
            libc::SIG_IGN | libc::SIG_DFL => {
                libc::signal(signal, libc::SIG_DFL);
                libc::raise(signal);
            }
            handler if previous.sa_flags & libc::SA_SIGINFO != 0 => {
                mem::transmute::<usize, Handler>(handler)(signal, info, context);
            }
            handler => mem::transmute::<usize, unsafe extern "C" fn(c_int)>(handler)(signal),
        }
    }
}

/// Returns whether the address lies in a watched mapping, and can now be touched.
fn replace_page(address: usize, is_librarys_copy: bool) -> bool {
    /// A multiple of every page size.
    const PART: usize = 1 << 16;
    let holds_address = |entry: &'static Entry| Some((entry, entry.mapping().filter(|it| it.contains(&address))?));
    let mut lost = None;
    // The program may have registered the same page many times.
    for (entry, mapping) in entries().filter_map(holds_address) {
        let is_in_place = entry.is_in_place.load(SeqCst);
        if is_in_place && !is_librarys_copy {
            return false;
        }
        entry.has_faulted.store(true, SeqCst);
        let part = if is_in_place { page_size() } else { PART };
        let start = address - (address - mapping.start) % part;
        lost = Some((start, part.min(mapping.end - start)));
    }
    let Some((start, len)) = lost else { return false };
    let rights = libc::PROT_READ | libc::PROT_WRITE;
    let flags = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
    // SAFETY: the promise made to `Watch::new`. The thread that faulted is using the mapping, and so keeps it alive.
    unsafe { libc::mmap(ptr::with_exposed_provenance_mut(start), len, rights, flags, -1, 0) != libc::MAP_FAILED }
}
