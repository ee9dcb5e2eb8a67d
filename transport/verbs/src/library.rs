//! libibverbs, loaded at run time so that a program starts on hosts without it.
//!
//! Posting and polling are not here: they go through the table in each device context.

use std::ffi::{c_int, c_uint, c_void};
use std::sync::OnceLock;

use dat_core::OpenError;
use dat_core::provider::fork;
use ibverbs_sys::*;

use crate::error::check_descriptors;

const SONAME: &str = "libibverbs.so.1";

macro_rules! functions {
    ($(fn $name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        pub(crate) struct Library {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
            /// Since rdma-core 36.
            pub ibv_query_qp_data_in_order: Option<unsafe extern "C" fn(*mut ibv_qp, ibv_wr_opcode::Type, u32) -> c_int>,
            /// Since rdma-core 34.
            pub ibv_reg_dmabuf_mr: Option<unsafe extern "C" fn(*mut ibv_pd, u64, usize, u64, c_int, c_int) -> *mut ibv_mr>,
            _handle: libloading::Library,
        }

        fn load() -> Result<Library, libloading::Error> {
            // SAFETY: libibverbs's initialisers have no preconditions, and each type below is the one in its header.
            unsafe {
                let handle = libloading::Library::new(SONAME)?;
                Ok(Library {
                    $($name: *handle.get(concat!(stringify!($name), "\0").as_bytes())?,)*
                    ibv_query_qp_data_in_order: handle.get(b"ibv_query_qp_data_in_order\0").ok().map(|found| *found),
                    ibv_reg_dmabuf_mr: handle.get(b"ibv_reg_dmabuf_mr\0").ok().map(|found| *found),
                    _handle: handle,
                })
            }
        }
    };
}

functions! {
    fn ibv_is_fork_initialized() -> ibv_fork_status;
    fn ibv_fork_init() -> c_int;
    fn ibv_get_device_list(*mut c_int) -> *mut *mut ibv_device;
    fn ibv_free_device_list(*mut *mut ibv_device);
    fn ibv_open_device(*mut ibv_device) -> *mut ibv_context;
    fn ibv_close_device(*mut ibv_context) -> c_int;
    fn ibv_query_device(*mut ibv_context, *mut ibv_device_attr) -> c_int;
    fn ibv_query_port(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
    fn _ibv_query_gid_ex(*mut ibv_context, u32, u32, *mut ibv_gid_entry, u32, usize) -> c_int;
    fn ibv_get_pkey_index(*mut ibv_context, u8, u16) -> c_int;
    fn ibv_get_async_event(*mut ibv_context, *mut ibv_async_event) -> c_int;
    fn ibv_ack_async_event(*mut ibv_async_event);
    fn ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
    fn ibv_dealloc_pd(*mut ibv_pd) -> c_int;
    fn ibv_reg_mr(*mut ibv_pd, *mut c_void, usize, c_int) -> *mut ibv_mr;
    fn ibv_dereg_mr(*mut ibv_mr) -> c_int;
    fn ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
    fn ibv_destroy_comp_channel(*mut ibv_comp_channel) -> c_int;
    fn ibv_get_cq_event(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
    fn ibv_ack_cq_events(*mut ibv_cq, c_uint);
    fn ibv_create_cq(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
    fn ibv_resize_cq(*mut ibv_cq, c_int) -> c_int;
    fn ibv_destroy_cq(*mut ibv_cq) -> c_int;
    fn ibv_create_srq(*mut ibv_pd, *mut ibv_srq_init_attr) -> *mut ibv_srq;
    fn ibv_modify_srq(*mut ibv_srq, *mut ibv_srq_attr, c_int) -> c_int;
    fn ibv_destroy_srq(*mut ibv_srq) -> c_int;
    fn ibv_create_qp(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
    fn ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
    fn ibv_destroy_qp(*mut ibv_qp) -> c_int;
    fn ibv_create_ah(*mut ibv_pd, *mut ibv_ah_attr) -> *mut ibv_ah;
    fn ibv_init_ah_from_wc(*mut ibv_context, u8, *mut ibv_wc, *mut ibv_grh, *mut ibv_ah_attr) -> c_int;
    fn ibv_destroy_ah(*mut ibv_ah) -> c_int;
}

/// Loads the library on first use. It stays loaded, as its drivers cannot be unloaded.
pub(crate) fn library() -> Result<&'static Library, OpenError> {
    static LOADED: OnceLock<Library> = OnceLock::new();
    if let Some(library) = LOADED.get() {
        return Ok(library);
    }
    let library = fork::hold_off(load).or_else(|cause| {
        check_descriptors()?;
        Err(OpenError::LibraryMissing { library: SONAME.into(), detail: cause.to_string() })
    })?;
    // SAFETY: neither call has a precondition.
    unsafe {
        // Before Linux 5.12, `fork` can leave registered pages with the child, so that the parent's transfers go astray.
        if (library.ibv_is_fork_initialized)() == IBV_FORK_DISABLED && (library.ibv_fork_init)() != 0 {
            log::warn!("registered memory is not protected against fork: other code used libibverbs first");
        }
    }
    Ok(LOADED.get_or_init(|| library))
}
