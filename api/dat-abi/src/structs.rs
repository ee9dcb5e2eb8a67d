//! Scalar types, structures and unions.

use std::ffi::{c_char, c_int, c_void};

use crate::*;

/// Any object. Its first word points to its provider's [`DAT_PROVIDER`].
pub type DAT_HANDLE = *mut c_void;
/// The result of a call.
pub type DAT_RETURN = u32;
/// A count, which C may make negative.
pub type DAT_COUNT = c_int;
/// A time in microseconds.
pub type DAT_TIMEOUT = u32;
/// The number at which a service point listens.
pub type DAT_CONN_QUAL = u64;
/// A cookie or a consumer's context. In C it is a union of 64-bit members, and is passed as this integer is.
pub type DAT_CONTEXT = u64;
/// A pointer to a `struct sockaddr`.
pub type DAT_IA_ADDRESS_PTR = *mut c_void;
/// What a CNO calls when it is triggered, with the agent's data and the EVD.
pub type DAT_AGENT_FUNC = unsafe extern "C" fn(*mut c_void, DAT_HANDLE);

/// Declares C structures and unions. All are plain data, for which zero bytes are a value.
macro_rules! records {
    ($($(#[$doc:meta])* $kind:ident $name:ident { $($field:ident: $type:ty),* $(,)? })*) => {
        $(
            $(#[$doc])*
            #[repr(C)]
            #[derive(Clone, Copy)]
            pub $kind $name {
                $(#[doc = concat!("`", stringify!($field), "` of the C type.")] pub $field: $type),*
            }

            impl Default for $name {
                #[inline]
                fn default() -> Self {
                    // SAFETY: every field is an integer, a raw pointer, an optional function or a record of those.
                    unsafe { std::mem::zeroed() }
                }
            }
        )*
        #[cfg(test)]
        pub(crate) const RECORDS: &[header_check::Record] = &[$(header_check::Record {
            name: stringify!($name),
            size: size_of::<$name>(),
            align: align_of::<$name>(),
            fields: &[$((stringify!($field), std::mem::offset_of!($name, $field), size_of::<$type>())),*],
        }),*];
    };
}

records! {
    /// An attribute given as two strings.
    struct DAT_NAMED_ATTR { name: *const c_char, value: *const c_char }
    /// A socket's domain, type and protocol.
    struct DAT_COMM { domain: c_int, r#type: c_int, protocol: c_int }
    /// The name and version under which a provider is registered.
    struct DAT_PROVIDER_INFO {
        ia_name: [c_char; DAT_NAME_MAX_LENGTH], dapl_version_major: u32, dapl_version_minor: u32,
        is_thread_safe: DAT_BOOLEAN,
    }
    /// A range of local registered memory.
    struct DAT_LMR_TRIPLET { virtual_address: u64, segment_length: u32, lmr_context: u32 }
    /// A range of a peer's registered memory.
    struct DAT_RMR_TRIPLET { virtual_address: u64, segment_length: u32, rmr_context: u32 }
    /// Memory that several processes register under one id.
    struct DAT_SHARED_MEMORY { virtual_address: *mut c_void, shared_memory_id: *mut [c_char; 40] }
    /// The memory to register.
    union DAT_REGION_DESCRIPTION { for_va: *mut c_void, for_lmr_handle: DAT_HANDLE, for_shared_memory: DAT_SHARED_MEMORY }
    /// A function for a CNO to call, and its first argument.
    struct DAT_OS_WAIT_PROXY_AGENT { instance_data: *mut c_void, proxy_agent_func: Option<DAT_AGENT_FUNC> }

    /// An adapter's identity and limits.
    struct DAT_IA_ATTR {
        adapter_name: [c_char; DAT_NAME_MAX_LENGTH], vendor_name: [c_char; DAT_NAME_MAX_LENGTH],
        hardware_version_major: u32, hardware_version_minor: u32,
        firmware_version_major: u32, firmware_version_minor: u32,
        ia_address_ptr: DAT_IA_ADDRESS_PTR,
        max_eps: DAT_COUNT, max_dto_per_ep: DAT_COUNT,
        max_rdma_read_per_ep_in: DAT_COUNT, max_rdma_read_per_ep_out: DAT_COUNT,
        max_evds: DAT_COUNT, max_evd_qlen: DAT_COUNT, max_iov_segments_per_dto: DAT_COUNT,
        max_lmrs: DAT_COUNT, max_lmr_block_size: u32, max_lmr_virtual_address: u64,
        max_pzs: DAT_COUNT, max_message_size: u32, max_rdma_size: u32,
        max_rmrs: DAT_COUNT, max_rmr_target_address: u64,
        max_srqs: DAT_COUNT, max_ep_per_srq: DAT_COUNT, max_recv_per_srq: DAT_COUNT,
        max_iov_segments_per_rdma_read: DAT_COUNT, max_iov_segments_per_rdma_write: DAT_COUNT,
        max_rdma_read_in: DAT_COUNT, max_rdma_read_out: DAT_COUNT,
        max_rdma_read_per_ep_in_guaranteed: DAT_BOOLEAN, max_rdma_read_per_ep_out_guaranteed: DAT_BOOLEAN,
        zb_supported: DAT_BOOLEAN, extension_supported: DAT_EXTENSION, extension_version: DAT_COUNT,
        num_transport_attr: DAT_COUNT, transport_attr: *mut DAT_NAMED_ATTR,
        num_vendor_attr: DAT_COUNT, vendor_attr: *mut DAT_NAMED_ATTR,
    }
    /// A provider's identity and abilities.
    struct DAT_PROVIDER_ATTR {
        provider_name: [c_char; DAT_NAME_MAX_LENGTH], provider_version_major: u32, provider_version_minor: u32,
        dapl_version_major: u32, dapl_version_minor: u32,
        lmr_mem_types_supported: DAT_MEM_TYPE, iov_ownership_on_return: DAT_IOV_OWNERSHIP, dat_qos_supported: DAT_QOS,
        completion_flags_supported: DAT_COMPLETION_FLAGS, is_thread_safe: DAT_BOOLEAN,
        max_private_data_size: DAT_COUNT, supports_multipath: DAT_BOOLEAN, ep_creator: DAT_EP_CREATOR_FOR_PSP,
        pz_support: DAT_PZ_SUPPORT, optimal_buffer_alignment: u32,
        evd_stream_merging_supported: [[DAT_BOOLEAN; 6]; 6],
        srq_supported: DAT_BOOLEAN, srq_watermarks_supported: DAT_COUNT, srq_ep_pz_difference_supported: DAT_BOOLEAN,
        srq_info_supported: DAT_COUNT, ep_recv_info_supported: DAT_COUNT,
        lmr_sync_req: DAT_BOOLEAN, dto_async_return_guaranteed: DAT_BOOLEAN,
        rdma_write_for_rdma_read_req: DAT_BOOLEAN, rdma_read_lmr_rmr_context_exposure: DAT_BOOLEAN,
        rmr_scope_supported: DAT_RMR_SCOPE, is_signal_safe: DAT_BOOLEAN,
        ha_supported: DAT_BOOLEAN, ha_loadbalancing: u32,
        num_provider_specific_attr: DAT_COUNT, provider_specific_attr: *mut DAT_NAMED_ATTR,
    }
    /// An endpoint's service and limits.
    struct DAT_EP_ATTR {
        service_type: DAT_SERVICE_TYPE, max_message_size: u32, max_rdma_size: u32, qos: DAT_QOS,
        recv_completion_flags: DAT_COMPLETION_FLAGS, request_completion_flags: DAT_COMPLETION_FLAGS,
        max_recv_dtos: DAT_COUNT, max_request_dtos: DAT_COUNT, max_recv_iov: DAT_COUNT, max_request_iov: DAT_COUNT,
        max_rdma_read_in: DAT_COUNT, max_rdma_read_out: DAT_COUNT, srq_soft_hw: DAT_COUNT,
        max_rdma_read_iov: DAT_COUNT, max_rdma_write_iov: DAT_COUNT,
        ep_transport_specific_count: DAT_COUNT, ep_transport_specific: *mut DAT_NAMED_ATTR,
        ep_provider_specific_count: DAT_COUNT, ep_provider_specific: *mut DAT_NAMED_ATTR,
    }
    /// A shared receive queue's limits.
    struct DAT_SRQ_ATTR { max_recv_dtos: DAT_COUNT, max_recv_iov: DAT_COUNT, low_watermark: DAT_COUNT }

    /// The answer to a query of an endpoint.
    struct DAT_EP_PARAM {
        ia_handle: DAT_HANDLE, ep_state: DAT_EP_STATE, comm: DAT_COMM,
        local_ia_address_ptr: DAT_IA_ADDRESS_PTR, local_port_qual: u64,
        remote_ia_address_ptr: DAT_IA_ADDRESS_PTR, remote_port_qual: u64,
        pz_handle: DAT_HANDLE, recv_evd_handle: DAT_HANDLE, request_evd_handle: DAT_HANDLE,
        connect_evd_handle: DAT_HANDLE, srq_handle: DAT_HANDLE, ep_attr: DAT_EP_ATTR,
    }
    /// The answer to a query of an EVD.
    struct DAT_EVD_PARAM {
        ia_handle: DAT_HANDLE, evd_qlen: DAT_COUNT, evd_state: DAT_EVD_STATE, cno_handle: DAT_HANDLE,
        evd_flags: DAT_EVD_FLAGS,
    }
    /// What a CNO notifies. The C union has no name.
    union DAT_CNO_PROXY { agent: DAT_OS_WAIT_PROXY_AGENT, fd: c_int, none: *mut c_void }
    /// The answer to a query of a CNO.
    struct DAT_CNO_PARAM { ia_handle: DAT_HANDLE, proxy_type: DAT_PROXY_TYPE, proxy: DAT_CNO_PROXY }
    /// The answer to a query of a protection zone.
    struct DAT_PZ_PARAM { ia_handle: DAT_HANDLE }
    /// The answer to a query of a region.
    struct DAT_LMR_PARAM {
        ia_handle: DAT_HANDLE, mem_type: DAT_MEM_TYPE, region_desc: DAT_REGION_DESCRIPTION, length: u64,
        pz_handle: DAT_HANDLE, mem_priv: DAT_MEM_PRIV_FLAGS, va_type: DAT_VA_TYPE, lmr_context: u32, rmr_context: u32,
        registered_size: u64, registered_address: u64,
    }
    /// The answer to a query of a window.
    struct DAT_RMR_PARAM {
        ia_handle: DAT_HANDLE, pz_handle: DAT_HANDLE, lmr_triplet: DAT_LMR_TRIPLET, mem_priv: DAT_MEM_PRIV_FLAGS,
        rmr_context: u32, rmr_scope: DAT_RMR_SCOPE, va_type: DAT_VA_TYPE,
    }
    /// The answer to a query of a shared receive queue.
    struct DAT_SRQ_PARAM {
        ia_handle: DAT_HANDLE, srq_state: DAT_SRQ_STATE, pz_handle: DAT_HANDLE,
        max_recv_dtos: DAT_COUNT, max_recv_iov: DAT_COUNT, low_watermark: DAT_COUNT,
        available_dto_count: DAT_COUNT, outstanding_dto_count: DAT_COUNT,
    }
    /// The answer to a query of a public service point.
    struct DAT_PSP_PARAM { ia_handle: DAT_HANDLE, conn_qual: DAT_CONN_QUAL, evd_handle: DAT_HANDLE, psp_flags: DAT_PSP_FLAGS }
    /// The answer to a query of a reserved service point.
    struct DAT_RSP_PARAM { ia_handle: DAT_HANDLE, conn_qual: DAT_CONN_QUAL, evd_handle: DAT_HANDLE, ep_handle: DAT_HANDLE }
    /// The answer to a query of a common service point.
    struct DAT_CSP_PARAM { ia_handle: DAT_HANDLE, comm: *mut DAT_COMM, address_ptr: DAT_IA_ADDRESS_PTR, evd_handle: DAT_HANDLE }
    /// The answer to a query of a connection request.
    struct DAT_CR_PARAM {
        remote_ia_address_ptr: DAT_IA_ADDRESS_PTR, remote_port_qual: u64,
        private_data_size: DAT_COUNT, private_data: *mut c_void, local_ep_handle: DAT_HANDLE,
    }

    /// A transfer ended.
    struct DAT_DTO_COMPLETION_EVENT_DATA {
        ep_handle: DAT_HANDLE, user_cookie: DAT_CONTEXT, status: DAT_DTO_COMPLETION_STATUS, transfered_length: u32,
        operation: DAT_DTOS, rmr_context: u32,
    }
    /// The binding of a window ended.
    struct DAT_RMR_BIND_COMPLETION_EVENT_DATA {
        rmr_handle: DAT_HANDLE, user_cookie: DAT_CONTEXT, status: DAT_DTO_COMPLETION_STATUS,
    }
    /// A connection request arrived. In C, `sp_handle` is a union of handles.
    struct DAT_CR_ARRIVAL_EVENT_DATA {
        sp_handle: DAT_HANDLE, local_ia_address_ptr: DAT_IA_ADDRESS_PTR, conn_qual: DAT_CONN_QUAL,
        cr_handle: DAT_HANDLE, truncate_flag: DAT_BOOLEAN,
    }
    /// A connection changed.
    struct DAT_CONNECTION_EVENT_DATA { ep_handle: DAT_HANDLE, private_data_size: DAT_COUNT, private_data: *mut c_void }
    /// Something went wrong outside any call.
    struct DAT_ASYNCH_ERROR_EVENT_DATA { dat_handle: DAT_HANDLE, reason: DAT_COUNT }
    /// The consumer's own event.
    struct DAT_SOFTWARE_EVENT_DATA { pointer: *mut c_void }
    /// The part of an event that its number selects.
    union DAT_EVENT_DATA {
        dto_completion_event_data: DAT_DTO_COMPLETION_EVENT_DATA,
        rmr_completion_event_data: DAT_RMR_BIND_COMPLETION_EVENT_DATA,
        cr_arrival_event_data: DAT_CR_ARRIVAL_EVENT_DATA,
        connect_event_data: DAT_CONNECTION_EVENT_DATA,
        asynch_error_event_data: DAT_ASYNCH_ERROR_EVENT_DATA,
        software_event_data: DAT_SOFTWARE_EVENT_DATA,
    }
    /// An event. The C type declares its extension data as eight words, which consumers cast.
    struct DAT_EVENT {
        event_number: DAT_EVENT_NUMBER, evd_handle: DAT_HANDLE, event_data: DAT_EVENT_DATA,
        event_extension_data: DAT_IB_EXTENSION_EVENT_DATA,
    }
    /// Where datagrams go. `ia_addr` is a `struct sockaddr_in6`, or a shorter address at its start.
    struct DAT_IB_ADDR_HANDLE { ah: *mut c_void, qpn: u32, ia_addr: [u8; 28] }
    /// What an extension event adds. `val` is the immediate data.
    struct DAT_IB_EXTENSION_EVENT_DATA {
        r#type: DAT_IB_EXT_TYPE, status: DAT_IB_STATUS, val: u32, remote_ah: DAT_IB_ADDR_HANDLE, context: DAT_CONTEXT,
    }
}

/// `text` as the contents of a name field, cut short if it does not fit.
pub fn name_field(text: &str) -> [c_char; DAT_NAME_MAX_LENGTH] {
    let mut field = [0; DAT_NAME_MAX_LENGTH];
    field[..DAT_NAME_MAX_LENGTH - 1].iter_mut().zip(text.bytes()).for_each(|(place, byte)| *place = byte as c_char);
    field
}

impl DAT_PROVIDER_INFO {
    /// The adapter's name, unless it lacks its NUL.
    pub fn name(&self) -> Option<&std::ffi::CStr> {
        // SAFETY: the array holds a NUL, and is borrowed for as long as the string.
        self.ia_name.contains(&0).then(|| unsafe { std::ffi::CStr::from_ptr(self.ia_name.as_ptr()) })
    }
}
