//! The part of `cuda.h` that is used, under its own names. The test below has a C compiler compare the two.

#![allow(non_camel_case_types, non_snake_case, clippy::upper_case_acronyms)]

use std::ffi::{CStr, c_char, c_int, c_uchar, c_uint, c_ulonglong, c_void};

macro_rules! declarations {
    (
        $(type $alias:ident = $meaning:ty;)*
        $(const $constant:ident: $kind:ty = $value:literal;)*
        $(struct $structure:ident { $($field:ident $(as $spelling:literal)?: $field_type:ty,)* })*
        required { $(fn $name:ident @ $version:literal ($($argument:ty),*);)* }
        optional { $(fn $later:ident @ $later_version:literal ($($later_argument:ty),*);)* }
    ) => {
        $(pub type $alias = $meaning;)*
        $(pub const $constant: $kind = $value;)*
        $(#[derive(Default)] #[repr(C)] pub struct $structure { $(pub $field: $field_type,)* })*

        /// Each is asked for in a stated version, since a later one of the same name can have other arguments.
        pub struct Functions {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> CUresult,)*
            $(pub $later: Option<unsafe extern "C" fn($($later_argument),*) -> CUresult>,)*
        }

        impl Functions {
            /// Fails with the name of one that is missing.
            ///
            /// # Safety
            ///
            /// `find` gives the driver's function of that name and version, which stays loaded.
            pub unsafe fn find(find: impl Fn(&CStr, c_int) -> Option<Function>) -> Result<Self, &'static str> {
                let find = |name: &str, version| find(CStr::from_bytes_with_nul(name.as_bytes()).ok()?, version);
                // SAFETY: the caller's promise, and each has the type that `cudaTypedefs.h` gives that version.
                unsafe {
                    Ok(Self {
                        $($name: std::mem::transmute::<Function, unsafe extern "C" fn($($argument),*) -> CUresult>(
                            find(concat!(stringify!($name), "\0"), $version).ok_or(stringify!($name))?,
                        ),)*
                        $($later: find(concat!(stringify!($later), "\0"), $later_version).map(|found| {
                            std::mem::transmute::<Function, unsafe extern "C" fn($($later_argument),*) -> CUresult>(found)
                        }),)*
                    })
                }
            }
        }

        /// Conditions in C that hold if the header agrees.
        #[cfg(test)]
        fn claims() -> Vec<String> {
            use std::mem::offset_of;
            vec![
                $(format!("sizeof({}) == {}", stringify!($alias), size_of::<$alias>()),)*
                $(format!("{} == {}", stringify!($constant), $value),)*
                $(format!("sizeof({}) == {}", stringify!($structure), size_of::<$structure>()),)*
                $($(tests::field_claim(
                    stringify!($structure),
                    &[stringify!($field) $(, $spelling)?],
                    offset_of!($structure, $field),
                    size_of::<$field_type>(),
                ),)*)*
                $(tests::function_claim(stringify!($name), $version, &[$(stringify!($argument)),*]),)*
                $(tests::function_claim(stringify!($later), $later_version, &[$(stringify!($later_argument)),*]),)*
            ]
        }
    };
}

/// A function of any type.
pub type Function = unsafe extern "C" fn();
/// The symbol `cuGetProcAddress`, which every driver since 11.3 has with these arguments.
pub type GetProcAddress = unsafe extern "C" fn(*const c_char, *mut Option<Function>, c_int, u64) -> CUresult;

// Handles are pointers that only the driver follows, so they are numbers here.
declarations! {
    type size_t = usize;
    type CUresult = c_uint;
    type CUdevice = c_int;
    type CUdeviceptr = u64;
    type CUcontext = usize;
    type CUstream = usize;
    type CUevent = usize;
    type CUarray = usize;
    type CUdevice_attribute = c_uint;
    type CUpointer_attribute = c_uint;
    type CUmemorytype = c_uint;
    type CUstreamCaptureMode = c_uint;
    type CUstreamCaptureStatus = c_uint;
    type CUmemRangeHandleType = c_uint;
    type CUflushGPUDirectRDMAWritesTarget = c_uint;
    type CUflushGPUDirectRDMAWritesScope = c_uint;

    const CUDA_SUCCESS: CUresult = 0;
    const CUDA_ERROR_OUT_OF_MEMORY: CUresult = 2;
    const CUDA_ERROR_STUB_LIBRARY: CUresult = 34;
    const CUDA_ERROR_NO_DEVICE: CUresult = 100;
    const CUDA_ERROR_NOT_READY: CUresult = 600;
    const CU_GET_PROC_ADDRESS_LEGACY_STREAM: u64 = 1;
    const CU_DEVICE_ATTRIBUTE_MAX_PITCH: CUdevice_attribute = 11;
    const CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED: CUdevice_attribute = 116;
    const CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS: CUdevice_attribute = 117;
    const CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING: CUdevice_attribute = 118;
    const CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED: CUdevice_attribute = 124;
    const CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST: c_int = 1;
    const CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER: c_int = 100;
    const CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX: CUflushGPUDirectRDMAWritesTarget = 0;
    const CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER: CUflushGPUDirectRDMAWritesScope = 100;
    const CU_POINTER_ATTRIBUTE_CONTEXT: CUpointer_attribute = 1;
    const CU_POINTER_ATTRIBUTE_MEMORY_TYPE: CUpointer_attribute = 2;
    const CU_POINTER_ATTRIBUTE_SYNC_MEMOPS: CUpointer_attribute = 6;
    const CU_POINTER_ATTRIBUTE_IS_MANAGED: CUpointer_attribute = 8;
    const CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: CUpointer_attribute = 9;
    const CU_MEMORYTYPE_DEVICE: CUmemorytype = 2;
    const CU_MEMORYTYPE_UNIFIED: CUmemorytype = 4;
    const CU_STREAM_NON_BLOCKING: c_uint = 1;
    const CU_STREAM_CAPTURE_MODE_RELAXED: CUstreamCaptureMode = 2;
    const CU_STREAM_CAPTURE_STATUS_NONE: CUstreamCaptureStatus = 0;
    const CU_EVENT_DISABLE_TIMING: c_uint = 2;
    const CU_MEMHOSTREGISTER_PORTABLE: c_uint = 1;
    const CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD: CUmemRangeHandleType = 1;
    const CU_MEMCPY_SRC_ACCESS_ORDER_STREAM: c_uint = 1;

    struct CUDA_MEMCPY2D {
        srcXInBytes: size_t,
        srcY: size_t,
        srcMemoryType: CUmemorytype,
        srcHost: usize,
        srcDevice: CUdeviceptr,
        srcArray: CUarray,
        srcPitch: size_t,
        dstXInBytes: size_t,
        dstY: size_t,
        dstMemoryType: CUmemorytype,
        dstHost: usize,
        dstDevice: CUdeviceptr,
        dstArray: CUarray,
        dstPitch: size_t,
        WidthInBytes: size_t,
        Height: size_t,
    }
    struct CUmemLocation {
        kind as "type": c_uint,
        id: c_int,
    }
    struct CUmemcpyAttributes {
        srcAccessOrder: c_uint,
        srcLocHint: CUmemLocation,
        dstLocHint: CUmemLocation,
        flags: c_uint,
    }

    required {
        fn cuInit @ 2000 (c_uint);
        fn cuGetErrorString @ 6000 (CUresult, *mut *const c_char);
        fn cuDeviceGetCount @ 2000 (*mut c_int);
        fn cuDeviceGet @ 2000 (*mut CUdevice, c_int);
        fn cuDeviceGetName @ 2000 (*mut c_char, c_int, CUdevice);
        fn cuDeviceGetPCIBusId @ 4010 (*mut c_char, c_int, CUdevice);
        fn cuDeviceGetAttribute @ 2000 (*mut c_int, CUdevice_attribute, CUdevice);
        fn cuDevicePrimaryCtxRetain @ 7000 (*mut CUcontext, CUdevice);
        fn cuDevicePrimaryCtxRelease @ 11000 (CUdevice);
        fn cuDevicePrimaryCtxGetState @ 7000 (CUdevice, *mut c_uint, *mut c_int);
        fn cuCtxGetCurrent @ 4000 (*mut CUcontext);
        fn cuCtxPushCurrent @ 4000 (CUcontext);
        fn cuCtxPopCurrent @ 4000 (*mut CUcontext);
        fn cuThreadExchangeStreamCaptureMode @ 10010 (*mut CUstreamCaptureMode);
        fn cuPointerGetAttributes @ 7000 (c_uint, *mut CUpointer_attribute, *mut *mut c_void, CUdeviceptr);
        fn cuPointerSetAttribute @ 6000 (*const c_void, CUpointer_attribute, CUdeviceptr);
        fn cuMemAlloc @ 3020 (*mut CUdeviceptr, size_t);
        fn cuMemFree @ 3020 (CUdeviceptr);
        fn cuMemsetD8Async @ 3020 (CUdeviceptr, c_uchar, size_t, CUstream);
        fn cuMemHostRegister @ 6050 (*mut c_void, size_t, c_uint);
        fn cuMemHostUnregister @ 4000 (*mut c_void);
        fn cuMemcpyAsync @ 4000 (CUdeviceptr, CUdeviceptr, size_t, CUstream);
        fn cuMemcpy2DAsync @ 3020 (*const CUDA_MEMCPY2D, CUstream);
        fn cuStreamCreate @ 2000 (*mut CUstream, c_uint);
        fn cuStreamDestroy @ 4000 (CUstream);
        fn cuStreamSynchronize @ 2000 (CUstream);
        fn cuStreamWaitEvent @ 3020 (CUstream, CUevent, c_uint);
        fn cuStreamGetCtx @ 9020 (CUstream, *mut CUcontext);
        fn cuStreamIsCapturing @ 10000 (CUstream, *mut CUstreamCaptureStatus);
        fn cuEventCreate @ 2000 (*mut CUevent, c_uint);
        fn cuEventRecord @ 2000 (CUevent, CUstream);
        fn cuEventQuery @ 2000 (CUevent);
        fn cuEventDestroy @ 4000 (CUevent);
    }
    optional {
        fn cuFlushGPUDirectRDMAWrites @ 11030 (CUflushGPUDirectRDMAWritesTarget, CUflushGPUDirectRDMAWritesScope);
        fn cuMemGetHandleForAddressRange @ 11070 (*mut c_void, CUdeviceptr, size_t, CUmemRangeHandleType, c_ulonglong);
        fn cuMemcpyBatchAsync @ 12080 (
            *mut CUdeviceptr, *mut CUdeviceptr, *mut size_t, size_t,
            *mut CUmemcpyAttributes, *mut size_t, size_t, *mut size_t, CUstream
        );
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::process::{Command, Stdio};

    const PRELUDE: &str = "#include <stddef.h>\n#include <cudaTypedefs.h>\n\
        typedef void c_void; typedef char c_char; typedef unsigned char c_uchar; typedef int c_int;\n\
        typedef unsigned c_uint; typedef unsigned long long c_ulonglong;\n";

    fn in_c(rust: &str) -> String {
        match rust.trim_start_matches(['*', ' ']).split_once(' ') {
            Some(("mut", target)) => format!("{} *", in_c(target)),
            Some(("const", target)) => format!("{} const *", in_c(target)),
            _ => rust.into(),
        }
    }

    pub fn function_claim(name: &str, version: u32, arguments: &[&str]) -> String {
        let arguments: Vec<_> = arguments.iter().map(|argument| in_c(argument)).collect();
        format!("__builtin_types_compatible_p(PFN_{name}_v{version}, CUresult (*)({}))", arguments.join(", "))
    }

    /// The last of `names` is the header's.
    pub fn field_claim(structure: &str, names: &[&str], offset: usize, size: usize) -> String {
        let field = names[names.len() - 1];
        format!("offsetof({structure}, {field}) == {offset} && sizeof((({structure} *)0)->{field}) == {size}")
    }

    /// Gives the compiler's complaints.
    fn compile(claims: &[String]) -> String {
        let include = std::env::var("UDAPL_CUDA_INCLUDE").expect("UDAPL_CUDA_INCLUDE names the folder of cuda.h");
        let mut compiler = Command::new("cc");
        compiler.args(["-fsyntax-only", "-I", &include, "-x", "c", "-"]).stdin(Stdio::piped()).stderr(Stdio::piped());
        let mut compiler = compiler.spawn().unwrap();
        let asserts: String = claims.iter().map(|claim| format!("_Static_assert({claim}, \"{claim}\");\n")).collect();
        compiler.stdin.take().unwrap().write_all(format!("{PRELUDE}{asserts}").as_bytes()).unwrap();
        String::from_utf8_lossy(&compiler.wait_with_output().unwrap().stderr).into()
    }

    #[test]
    #[ignore = "needs NVIDIA's cuda.h, which `make test-gpu` installs"]
    fn every_declaration_agrees_with_nvidias_header() {
        let mut claims = super::claims();
        let loader = ["*const c_char", "*mut *mut c_void", "c_int", "cuuint64_t"];
        claims.push(function_claim("cuGetProcAddress", 11030, &loader));
        assert_eq!(compile(&claims), "");
        let wrong = function_claim("cuMemAlloc", 3020, &["*mut CUdeviceptr", "c_uint"]);
        assert!(compile(&[wrong]).contains("static assertion failed"));
    }
}
