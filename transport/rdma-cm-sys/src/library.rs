//! The functions, found at run time.

use std::ffi::{c_char, c_int, c_void};

use ibverbs_sys::{ibv_context, ibv_event_type, ibv_qp_attr};
use libc::sockaddr;

use crate::types::{
    rdma_cm_event, rdma_cm_event_type, rdma_cm_id, rdma_conn_param, rdma_event_channel, rdma_port_space,
};

/// The name that [`Library::load`] gives the dynamic loader.
pub const SONAME: &str = "librdmacm.so.1";

macro_rules! functions {
    ($(fn $name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        /// A loaded librdmacm. Its functions must not be called once it is dropped.
        ///
        /// Those that return `c_int` give 0, or -1 with the cause in `errno`.
        pub struct Library {
            $(
                #[doc = concat!("See `", stringify!($name), "(3)`.")]
                pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,
            )*
            _handle: libloading::Library,
        }

        impl Library {
            /// Loads [`SONAME`].
            ///
            /// # Errors
            /// The library is not installed, or is too old to have every function.
            pub fn load() -> Result<Self, libloading::Error> {
                // SAFETY: librdmacm's initialisers have no preconditions, and each type below is the one in its header.
                unsafe {
                    let handle = libloading::Library::new(SONAME)?;
                    Ok(Self { $($name: *handle.get(concat!(stringify!($name), "\0").as_bytes())?,)* _handle: handle })
                }
            }
        }
    };
}

functions! {
    fn rdma_create_event_channel() -> *mut rdma_event_channel;
    fn rdma_destroy_event_channel(*mut rdma_event_channel);
    fn rdma_get_cm_event(*mut rdma_event_channel, *mut *mut rdma_cm_event) -> c_int;
    fn rdma_ack_cm_event(*mut rdma_cm_event) -> c_int;
    fn rdma_event_str(rdma_cm_event_type) -> *const c_char;
    fn rdma_create_id(*mut rdma_event_channel, *mut *mut rdma_cm_id, *mut c_void, rdma_port_space) -> c_int;
    fn rdma_destroy_id(*mut rdma_cm_id) -> c_int;
    fn rdma_set_option(*mut rdma_cm_id, c_int, c_int, *mut c_void, usize) -> c_int;
    fn rdma_bind_addr(*mut rdma_cm_id, *const sockaddr) -> c_int;
    fn rdma_listen(*mut rdma_cm_id, c_int) -> c_int;
    fn rdma_resolve_addr(*mut rdma_cm_id, *const sockaddr, *const sockaddr, c_int) -> c_int;
    fn rdma_resolve_route(*mut rdma_cm_id, c_int) -> c_int;
    fn rdma_init_qp_attr(*mut rdma_cm_id, *mut ibv_qp_attr, *mut c_int) -> c_int;
    fn rdma_connect(*mut rdma_cm_id, *mut rdma_conn_param) -> c_int;
    fn rdma_accept(*mut rdma_cm_id, *mut rdma_conn_param) -> c_int;
    fn rdma_reject(*mut rdma_cm_id, *const c_void, u8) -> c_int;
    fn rdma_establish(*mut rdma_cm_id) -> c_int;
    fn rdma_notify(*mut rdma_cm_id, ibv_event_type) -> c_int;
    fn rdma_disconnect(*mut rdma_cm_id) -> c_int;
    fn rdma_get_devices(*mut c_int) -> *mut *mut ibv_context;
    fn rdma_free_devices(*mut *mut ibv_context);
}

impl Library {
    /// Drops this reference, and says whether the library has thereby left the process.
    ///
    /// librdmacm never closes the device contexts that it opens. Once it has left, nothing else refers to them.
    pub fn unload(self) -> bool {
        drop(self);
        // SAFETY: with `RTLD_NOLOAD` nothing is loaded, so no initialiser runs.
        unsafe { libloading::os::unix::Library::open(Some(SONAME), libc::RTLD_LAZY | libc::RTLD_NOLOAD) }.is_err()
    }
}
