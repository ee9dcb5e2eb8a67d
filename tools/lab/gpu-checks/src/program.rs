//! The calls that a program makes to CUDA by itself, and the stand-in's controls.

use std::ffi::{c_int, c_uint, c_void};
use std::sync::LazyLock;
use std::sync::mpsc::{Receiver, Sender, channel};

use libloading::Library;

/// The stand-in's GPUs, beside the first, which has dma-buf and needs no flush.
pub const NEEDS_FLUSHES: usize = 1;
pub const NO_DMA_BUF: usize = 2;
pub const NO_GPUDIRECT: usize = 3;
pub const CANNOT_FLUSH: usize = 4;

// SAFETY: the driver's initialisers have no preconditions.
static DRIVER: LazyLock<Library> = LazyLock::new(|| unsafe { Library::new("libcuda.so.1") }.unwrap());

macro_rules! raw_call {
    ($name:literal ($($argument:expr => $kind:ty),*) -> $result:ty) => {
        // SAFETY: each use gives the function's own types, and pointers that are valid for it.
        unsafe { DRIVER.get::<unsafe extern "C" fn($($kind),*) -> $result>($name.as_bytes()).unwrap()($($argument),*) }
    };
}

macro_rules! call {
    ($name:literal ($($arguments:tt)*)) => {{
        let result = raw_call!($name($($arguments)*) -> c_uint);
        assert_eq!(result, 0, $name);
    }};
}

pub fn has_stand_in() -> bool {
    // SAFETY: the symbol is not used.
    unsafe { DRIVER.get::<*const c_void>(b"stand_in_hold").is_ok() }
}

fn device(ordinal: usize) -> c_int {
    let mut device = 0;
    call!("cuInit"(0 => c_uint));
    call!("cuDeviceGet"(&mut device => *mut c_int, ordinal as c_int => c_int));
    device
}

pub fn current_context() -> usize {
    let mut context = 0;
    call!("cuCtxGetCurrent"(&mut context => *mut usize));
    context
}

pub fn has_primary_context(ordinal: usize) -> bool {
    let (device, mut is_active) = (device(ordinal), 0);
    call!("cuDevicePrimaryCtxGetState"(device => c_int, &mut 0 => *mut c_uint, &mut is_active => *mut c_int));
    is_active != 0
}

/// It is current only during each call, so that the library meets threads with no context.
#[derive(Clone, Copy)]
pub struct Context(usize);

impl Context {
    pub fn primary(ordinal: usize) -> Self {
        let (device, mut context) = (device(ordinal), 0);
        call!("cuDevicePrimaryCtxRetain"(&mut context => *mut usize, device => c_int));
        Self(context)
    }

    pub fn create(ordinal: usize) -> Self {
        let (device, mut context) = (device(ordinal), 0);
        call!("cuCtxCreate_v2"(&mut context => *mut usize, 0 => c_uint, device => c_int));
        call!("cuCtxPopCurrent_v2"(&mut 0 => *mut usize));
        Self(context)
    }

    fn run(self, work: impl FnOnce()) {
        call!("cuCtxPushCurrent_v2"(self.0 => usize));
        work();
        call!("cuCtxPopCurrent_v2"(&mut 0 => *mut usize));
    }

    /// `kind` is "plain", "pooled" or "managed". It is never freed.
    pub fn allocate(self, kind: &str, len: usize) -> usize {
        let mut address = 0;
        self.run(|| match kind {
            "pooled" => call!("cuMemAllocAsync"(&mut address => *mut usize, len => usize, 0 => usize)),
            "managed" => call!("cuMemAllocManaged"(&mut address => *mut usize, len => usize, 1 => c_uint)),
            _ => call!("cuMemAlloc_v2"(&mut address => *mut usize, len => usize)),
        });
        self.synchronize();
        address
    }

    pub fn synchronize(self) {
        self.run(|| call!("cuCtxSynchronize"()));
    }

    /// What a kernel that started now would see.
    pub fn read(self, address: usize, len: usize) -> Vec<u8> {
        let mut bytes = vec![0u8; len];
        self.run(|| call!("cuMemcpy"(bytes.as_mut_ptr() => *mut u8, address => usize, len => usize)));
        bytes
    }

    pub fn write(self, address: usize, bytes: &[u8]) {
        self.run(|| {
            call!("cuMemcpy"(address => usize, bytes.as_ptr() => *const u8, bytes.len() => usize));
            call!("cuStreamSynchronize"(0 => usize));
        });
    }

    pub fn stream(self) -> Stream {
        let mut handle = 0;
        self.run(|| call!("cuStreamCreate"(&mut handle => *mut usize, 1 => c_uint)));
        Stream { context: self, handle }
    }
}

pub struct Stream {
    context: Context,
    pub handle: usize,
}

impl Stream {
    /// Its later work waits until the result is dropped, as behind a long kernel.
    pub fn block(&self) -> Sender<()> {
        unsafe extern "C" fn wait(gate: *mut Receiver<()>) {
            // SAFETY: it is the box that was made below, and the driver calls this once.
            let _ = unsafe { Box::from_raw(gate) }.recv();
        }

        let (key, gate) = channel();
        let gate = Box::into_raw(Box::new(gate));
        self.context.run(|| {
            call!("cuLaunchHostFunc"(
                self.handle => usize, wait => unsafe extern "C" fn(*mut Receiver<()>), gate => *mut Receiver<()>
            ));
        });
        key
    }

    pub fn fill(&self, address: usize, value: u8, len: usize) {
        self.context
            .run(|| call!("cuMemsetD8Async"(address => usize, value => u8, len => usize, self.handle => usize)));
    }

    /// An event of the program's, which is never destroyed.
    pub fn record(&self) -> usize {
        let mut event = 0;
        self.context.run(|| {
            call!("cuEventCreate"(&mut event => *mut usize, 0 => c_uint));
            call!("cuEventRecord"(event => usize, self.handle => usize));
        });
        event
    }

    /// It panics if the capture has been spoilt.
    pub fn capture(&self, work: impl FnOnce()) {
        self.context.run(|| call!("cuStreamBeginCapture_v2"(self.handle => usize, 0 => c_uint)));
        work();
        self.context.run(|| call!("cuStreamEndCapture"(self.handle => usize, &mut 0 => *mut usize)));
    }
}

/// Keeps one of the stand-in's GPUs from making the library's copies, while it lives.
pub struct Hang(usize);

impl Hang {
    pub fn of(ordinal: usize) -> Self {
        raw_call!("stand_in_hold"(ordinal as c_int => c_int, true => bool) -> ());
        Self(ordinal)
    }

    pub fn await_copy(&self) {
        crate::rig::await_that("a copy is queued", || queued_copies(self.0) > 0);
    }
}

impl Drop for Hang {
    fn drop(&mut self) {
        raw_call!("stand_in_hold"(self.0 as c_int => c_int, false => bool) -> ());
    }
}

pub fn queued_copies(ordinal: usize) -> u32 {
    raw_call!("stand_in_queued"(ordinal as c_int => c_int) -> u32)
}

pub fn unpinned_copies(ordinal: usize) -> u32 {
    raw_call!("stand_in_unpinned_copies"(ordinal as c_int => c_int) -> u32)
}

/// Has the driver refuse the copy of that number from now, counting from 1.
pub fn fail_copy(ordinal: usize, number: u32) {
    raw_call!("stand_in_fail_copy"(ordinal as c_int => c_int, number => u32) -> ());
}

/// Writes a byte as a card would, with no flush.
pub fn write_as_card(address: usize, value: u8) {
    let view = raw_call!("stand_in_card_view"(address => usize) -> *mut u8);
    // SAFETY: the caller's memory is alive, and the stand-in has mapped it there.
    unsafe { view.write_volatile(value) };
}
