//! Loading NVIDIA's driver, and turning its results into errors.

use std::ffi::{CStr, c_char, c_int};
use std::sync::OnceLock;

use dat_core::provider::fork;

use super::declarations::*;
use crate::{Error, Result};

const LIBRARY: &str = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };

/// Calls a function of the driver that every version has, and names it in the error.
macro_rules! call {
    ($driver:expr, $name:ident($($argument:expr),* $(,)?)) => {
        $driver.check(stringify!($name), ($driver.functions.$name)($($argument),*))
    };
}
pub(super) use call;

pub(super) struct Driver {
    pub functions: Functions,
    _library: libloading::Library,
}

impl Driver {
    /// Loads and starts it at the first call, which makes no context. It stays loaded.
    pub fn get() -> Result<&'static Self> {
        static LOADED: OnceLock<Driver> = OnceLock::new();
        let driver = match LOADED.get() {
            Some(driver) => driver,
            None => fork::hold_off(Self::load).map(|driver| LOADED.get_or_init(|| driver))?,
        };
        // SAFETY: the call has no precondition, and can be repeated. In a forked child it fails.
        unsafe { call!(driver, cuInit(0)) }.map(|()| driver)
    }

    fn load() -> Result<Self> {
        let missing = |error| Error::Unsupported(format!("there is no CUDA driver of 11.3 or later: {error}"));
        // SAFETY: the driver's initialisers have no preconditions, and the symbol has this type. It gives each function in the
        // version that is asked for, and the library is kept beside them.
        unsafe {
            let library = libloading::Library::new(LIBRARY).map_err(missing)?;
            let look_up: GetProcAddress = *library.get(b"cuGetProcAddress\0").map_err(missing)?;
            let functions = Functions::find(|name, version| {
                let mut found = None;
                let result = look_up(name.as_ptr(), &mut found, version, CU_GET_PROC_ADDRESS_LEGACY_STREAM);
                found.filter(|_| result == CUDA_SUCCESS)
            });
            let functions = functions.map_err(|name| Error::Unsupported(format!("the CUDA driver has no {name}")))?;
            Ok(Self { functions, _library: library })
        }
    }

    pub fn check(&self, call: &str, result: CUresult) -> Result<()> {
        if result == CUDA_SUCCESS {
            return Ok(());
        }
        let mut text = c"an unknown error".as_ptr();
        // SAFETY: the call stores null or a static string.
        let text = unsafe {
            (self.functions.cuGetErrorString)(result, &mut text);
            if text.is_null() { c"an unknown error" } else { CStr::from_ptr(text) }
        };
        let message = format!("{call}: {} (CUDA error {result})", text.to_string_lossy());
        Err(match result {
            CUDA_ERROR_OUT_OF_MEMORY => Error::OutOfMemory(message),
            CUDA_ERROR_NO_DEVICE | CUDA_ERROR_STUB_LIBRARY => Error::Unsupported(message),
            _ => Error::Failed(message),
        })
    }

    pub fn count(&self) -> Result<usize> {
        let mut count = 0;
        // SAFETY: the call writes only the count.
        unsafe { call!(self, cuDeviceGetCount(&mut count)) }.map(|()| count as usize)
    }

    pub fn device(&self, ordinal: usize) -> Result<CUdevice> {
        let (count, mut device) = (self.count()?, 0);
        if ordinal >= count {
            return Err(Error::Invalid(format!("there is no cuda:{ordinal}; this process sees {count} GPUs")));
        }
        // SAFETY: the call writes only the device.
        unsafe { call!(self, cuDeviceGet(&mut device, ordinal as c_int)) }.map(|()| device)
    }

    /// One that the driver is too old to know is 0.
    pub fn attribute(&self, device: CUdevice, attribute: CUdevice_attribute) -> c_int {
        let mut value = 0;
        // SAFETY: the call writes only the value.
        unsafe { call!(self, cuDeviceGetAttribute(&mut value, attribute, device)) }.map_or(0, |()| value)
    }

    pub fn model(&self, device: CUdevice) -> Result<String> {
        // SAFETY: the call writes no more than the length.
        read_text(|text, len| unsafe { call!(self, cuDeviceGetName(text, len, device)) })
    }

    pub fn pci_address(&self, device: CUdevice) -> Result<String> {
        // SAFETY: the call writes no more than the length.
        read_text(|text, len| unsafe { call!(self, cuDeviceGetPCIBusId(text, len, device)) })
            .map(|it| it.to_lowercase())
    }

    /// Runs `work` in a context, and leaves the thread's own as it was.
    ///
    /// # Safety
    ///
    /// The context has not been destroyed.
    pub unsafe fn within<T>(&self, context: CUcontext, work: impl FnOnce() -> Result<T>) -> Result<T> {
        // SAFETY: the caller's promise.
        unsafe { call!(self, cuCtxPushCurrent(context)) }?;
        let outcome = self.outside_captures(work);
        // SAFETY: it takes off what was pushed above.
        unsafe { call!(self, cuCtxPopCurrent(&mut 0)) }.and(outcome)
    }

    /// By default, a query on any thread would spoil a graph that another thread is capturing.
    pub fn outside_captures<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let mut mode = CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the call only exchanges the mode.
        let mut exchange = || unsafe { call!(self, cuThreadExchangeStreamCaptureMode(&mut mode)) };
        exchange()?;
        let outcome = work();
        exchange().and(outcome)
    }
}

fn read_text(read: impl FnOnce(*mut c_char, c_int) -> Result<()>) -> Result<String> {
    let mut text = [0u8; 256];
    read(text.as_mut_ptr().cast(), text.len() as c_int - 1)?;
    Ok(CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy().into())
}
