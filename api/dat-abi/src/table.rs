//! The provider table: the interface between the registry and a provider.

use std::ffi::{c_char, c_int, c_void};

use crate::*;

/// A provider library's `dat_provider_init`, which takes the entry's parameters.
pub type DAT_PROVIDER_INIT_FUNC = unsafe extern "C" fn(*const DAT_PROVIDER_INFO, *const c_char);
/// A provider library's `dat_provider_fini`.
pub type DAT_PROVIDER_FINI_FUNC = unsafe extern "C" fn(*const DAT_PROVIDER_INFO);

/// Passes the functions of [`DAT_PROVIDER`], in order, to the macro `$receiver`.
///
/// Each reads `field export kind (handle, argument: Type, ...);`. `export` is the call of `libdat2` that leads to
/// it, and `kind` the subtype of `DAT_INVALID_HANDLE` for a bad first argument. The four that `libdat2` does not
/// just pass on have `_` for their export. The names of this crate and of [`std::ffi`] must be in scope.
#[macro_export]
macro_rules! provider_functions {
    ($receiver:ident) => { $receiver! {
        ia_open_func _ DAT_NO_SUBTYPE (name: *mut c_char, async_length: DAT_COUNT, async_evd: *mut DAT_HANDLE,
            ia: *mut DAT_HANDLE);
        ia_query_func dat_ia_query DAT_INVALID_HANDLE_IA (ia: DAT_HANDLE, async_evd: *mut DAT_HANDLE, ia_mask: u64,
            ia_attr: *mut DAT_IA_ATTR, provider_mask: u64, provider_attr: *mut DAT_PROVIDER_ATTR);
        ia_close_func _ DAT_INVALID_HANDLE_IA (ia: DAT_HANDLE, flags: DAT_CLOSE_FLAGS);
        set_consumer_context_func dat_set_consumer_context DAT_INVALID_HANDLE1 (object: DAT_HANDLE,
            context: DAT_CONTEXT);
        get_consumer_context_func dat_get_consumer_context DAT_INVALID_HANDLE1 (object: DAT_HANDLE,
            context: *mut DAT_CONTEXT);
        get_handle_type_func dat_get_handle_type DAT_INVALID_HANDLE1 (object: DAT_HANDLE, kind: *mut DAT_HANDLE_TYPE);

        cno_create_func dat_cno_create DAT_INVALID_HANDLE_IA (ia: DAT_HANDLE, agent: DAT_OS_WAIT_PROXY_AGENT,
            cno: *mut DAT_HANDLE);
        cno_modify_agent_func dat_cno_modify_agent DAT_INVALID_HANDLE_CNO (cno: DAT_HANDLE,
            agent: DAT_OS_WAIT_PROXY_AGENT);
        cno_query_func dat_cno_query DAT_INVALID_HANDLE_CNO (cno: DAT_HANDLE, mask: DAT_CNO_PARAM_MASK,
            param: *mut DAT_CNO_PARAM);
        cno_free_func dat_cno_free DAT_INVALID_HANDLE_CNO (cno: DAT_HANDLE);
        cno_wait_func dat_cno_wait DAT_INVALID_HANDLE_CNO (cno: DAT_HANDLE, timeout: DAT_TIMEOUT, evd: *mut DAT_HANDLE);

        cr_query_func dat_cr_query DAT_INVALID_HANDLE_CR (cr: DAT_HANDLE, mask: DAT_CR_PARAM_MASK,
            param: *mut DAT_CR_PARAM);
        cr_accept_func dat_cr_accept DAT_INVALID_HANDLE_CR (cr: DAT_HANDLE, ep: DAT_HANDLE, size: DAT_COUNT,
            data: *mut c_void);
        cr_reject_func dat_cr_reject DAT_INVALID_HANDLE_CR (cr: DAT_HANDLE, size: DAT_COUNT, data: *mut c_void);
        cr_handoff_func dat_cr_handoff DAT_INVALID_HANDLE_CR (cr: DAT_HANDLE, qualifier: DAT_CONN_QUAL);

        evd_create_func dat_evd_create DAT_INVALID_HANDLE_IA (ia: DAT_HANDLE, length: DAT_COUNT, cno: DAT_HANDLE,
            flags: DAT_EVD_FLAGS, evd: *mut DAT_HANDLE);
        evd_query_func dat_evd_query DAT_INVALID_HANDLE1 (evd: DAT_HANDLE, mask: DAT_EVD_PARAM_MASK,
            param: *mut DAT_EVD_PARAM);
        evd_modify_cno_func dat_evd_modify_cno DAT_INVALID_HANDLE1 (evd: DAT_HANDLE, cno: DAT_HANDLE);
        evd_enable_func dat_evd_enable DAT_INVALID_HANDLE1 (evd: DAT_HANDLE);
        evd_disable_func dat_evd_disable DAT_INVALID_HANDLE1 (evd: DAT_HANDLE);
        evd_wait_func dat_evd_wait DAT_INVALID_HANDLE1 (evd: DAT_HANDLE, timeout: DAT_TIMEOUT, threshold: DAT_COUNT,
            event: *mut DAT_EVENT, more: *mut DAT_COUNT);
        evd_resize_func dat_evd_resize DAT_INVALID_HANDLE1 (evd: DAT_HANDLE, length: DAT_COUNT);
        evd_post_se_func dat_evd_post_se DAT_INVALID_HANDLE1 (evd: DAT_HANDLE, event: *const DAT_EVENT);
        evd_dequeue_func dat_evd_dequeue DAT_INVALID_HANDLE1 (evd: DAT_HANDLE, event: *mut DAT_EVENT);
        evd_free_func dat_evd_free DAT_INVALID_HANDLE1 (evd: DAT_HANDLE);

        ep_create_func dat_ep_create DAT_INVALID_HANDLE_IA (ia: DAT_HANDLE, pz: DAT_HANDLE, recv_evd: DAT_HANDLE,
            request_evd: DAT_HANDLE, connect_evd: DAT_HANDLE, attr: *const DAT_EP_ATTR, ep: *mut DAT_HANDLE);
        ep_query_func dat_ep_query DAT_INVALID_HANDLE_EP (ep: DAT_HANDLE, mask: u64, param: *mut DAT_EP_PARAM);
        ep_modify_func dat_ep_modify DAT_INVALID_HANDLE_EP (ep: DAT_HANDLE, mask: u64, param: *const DAT_EP_PARAM);
        ep_connect_func dat_ep_connect DAT_INVALID_HANDLE_EP (ep: DAT_HANDLE, address: DAT_IA_ADDRESS_PTR,
            qualifier: DAT_CONN_QUAL, timeout: DAT_TIMEOUT, size: DAT_COUNT, data: *mut c_void, qos: DAT_QOS,
            flags: DAT_CONNECT_FLAGS);
        ep_dup_connect_func dat_ep_dup_connect DAT_INVALID_HANDLE_EP (ep: DAT_HANDLE, connected: DAT_HANDLE,
            timeout: DAT_TIMEOUT, size: DAT_COUNT, data: *mut c_void, qos: DAT_QOS);
        ep_disconnect_func dat_ep_disconnect DAT_INVALID_HANDLE_EP (ep: DAT_HANDLE, flags: DAT_CLOSE_FLAGS);
        ep_post_send_func dat_ep_post_send DAT_INVALID_HANDLE_EP (ep: DAT_HANDLE, count: DAT_COUNT,
            local: *mut DAT_LMR_TRIPLET, cookie: DAT_CONTEXT, flags: DAT_COMPLETION_FLAGS);
        ep_post_recv_func dat_ep_post_recv DAT_INVALID_HANDLE_EP (ep: DAT_HANDLE, count: DAT_COUNT,
            local: *mut DAT_LMR_TRIPLET, cookie: DAT_CONTEXT, flags: DAT_COMPLETION_FLAGS);
        ep_post_rdma_read_func dat_ep_post_rdma_read DAT_INVALID_HANDLE_EP (ep: DAT_HANDLE, count: DAT_COUNT,
            local: *mut DAT_LMR_TRIPLET, cookie: DAT_CONTEXT, remote: *const DAT_RMR_TRIPLET,
            flags: DAT_COMPLETION_FLAGS);
        ep_post_rdma_write_func dat_ep_post_rdma_write DAT_INVALID_HANDLE_EP (ep: DAT_HANDLE, count: DAT_COUNT,
            local: *mut DAT_LMR_TRIPLET, cookie: DAT_CONTEXT, remote: *const DAT_RMR_TRIPLET,
            flags: DAT_COMPLETION_FLAGS);
        ep_get_status_func dat_ep_get_status DAT_INVALID_HANDLE_EP (ep: DAT_HANDLE, state: *mut DAT_EP_STATE,
            recv_idle: *mut DAT_BOOLEAN, request_idle: *mut DAT_BOOLEAN);
        ep_free_func dat_ep_free DAT_INVALID_HANDLE_EP (ep: DAT_HANDLE);

        lmr_create_func dat_lmr_create DAT_INVALID_HANDLE_IA (ia: DAT_HANDLE, kind: DAT_MEM_TYPE,
            memory: DAT_REGION_DESCRIPTION, length: u64, pz: DAT_HANDLE, privileges: DAT_MEM_PRIV_FLAGS,
            addressing: DAT_VA_TYPE, lmr: *mut DAT_HANDLE, local_key: *mut u32, remote_key: *mut u32,
            registered_length: *mut u64, registered_address: *mut u64);
        lmr_query_func dat_lmr_query DAT_INVALID_HANDLE_LMR (lmr: DAT_HANDLE, mask: DAT_LMR_PARAM_MASK,
            param: *mut DAT_LMR_PARAM);
        lmr_free_func dat_lmr_free DAT_INVALID_HANDLE_LMR (lmr: DAT_HANDLE);

        rmr_create_func dat_rmr_create DAT_INVALID_HANDLE_PZ (pz: DAT_HANDLE, rmr: *mut DAT_HANDLE);
        rmr_query_func dat_rmr_query DAT_INVALID_HANDLE_RMR (rmr: DAT_HANDLE, mask: DAT_RMR_PARAM_MASK,
            param: *mut DAT_RMR_PARAM);
        rmr_bind_func dat_rmr_bind DAT_INVALID_HANDLE_RMR (rmr: DAT_HANDLE, lmr: DAT_HANDLE,
            range: *const DAT_LMR_TRIPLET, privileges: DAT_MEM_PRIV_FLAGS, addressing: DAT_VA_TYPE, ep: DAT_HANDLE,
            cookie: DAT_CONTEXT, flags: DAT_COMPLETION_FLAGS, remote_key: *mut u32);
        rmr_free_func dat_rmr_free DAT_INVALID_HANDLE_RMR (rmr: DAT_HANDLE);

        psp_create_func dat_psp_create DAT_INVALID_HANDLE_IA (ia: DAT_HANDLE, qualifier: DAT_CONN_QUAL, evd: DAT_HANDLE,
            flags: DAT_PSP_FLAGS, psp: *mut DAT_HANDLE);
        psp_query_func dat_psp_query DAT_INVALID_HANDLE_PSP (psp: DAT_HANDLE, mask: DAT_PSP_PARAM_MASK,
            param: *mut DAT_PSP_PARAM);
        psp_free_func dat_psp_free DAT_INVALID_HANDLE_PSP (psp: DAT_HANDLE);
        rsp_create_func dat_rsp_create DAT_INVALID_HANDLE_IA (ia: DAT_HANDLE, qualifier: DAT_CONN_QUAL, ep: DAT_HANDLE,
            evd: DAT_HANDLE, rsp: *mut DAT_HANDLE);
        rsp_query_func dat_rsp_query DAT_INVALID_HANDLE_RSP (rsp: DAT_HANDLE, mask: DAT_RSP_PARAM_MASK,
            param: *mut DAT_RSP_PARAM);
        rsp_free_func dat_rsp_free DAT_INVALID_HANDLE_RSP (rsp: DAT_HANDLE);

        pz_create_func dat_pz_create DAT_INVALID_HANDLE_IA (ia: DAT_HANDLE, pz: *mut DAT_HANDLE);
        pz_query_func dat_pz_query DAT_INVALID_HANDLE_PZ (pz: DAT_HANDLE, mask: DAT_PZ_PARAM_MASK,
            param: *mut DAT_PZ_PARAM);
        pz_free_func dat_pz_free DAT_INVALID_HANDLE_PZ (pz: DAT_HANDLE);

        psp_create_any_func dat_psp_create_any DAT_INVALID_HANDLE_IA (ia: DAT_HANDLE, qualifier: *mut DAT_CONN_QUAL,
            evd: DAT_HANDLE, flags: DAT_PSP_FLAGS, psp: *mut DAT_HANDLE);
        ep_reset_func dat_ep_reset DAT_INVALID_HANDLE_EP (ep: DAT_HANDLE);
        evd_set_unwaitable_func dat_evd_set_unwaitable DAT_INVALID_HANDLE1 (evd: DAT_HANDLE);
        evd_clear_unwaitable_func dat_evd_clear_unwaitable DAT_INVALID_HANDLE1 (evd: DAT_HANDLE);

        lmr_sync_rdma_read_func dat_lmr_sync_rdma_read DAT_INVALID_HANDLE_IA (ia: DAT_HANDLE,
            local: *const DAT_LMR_TRIPLET, count: u64);
        lmr_sync_rdma_write_func dat_lmr_sync_rdma_write DAT_INVALID_HANDLE_IA (ia: DAT_HANDLE,
            local: *const DAT_LMR_TRIPLET, count: u64);
        ep_create_with_srq_func dat_ep_create_with_srq DAT_INVALID_HANDLE_IA (ia: DAT_HANDLE, pz: DAT_HANDLE,
            recv_evd: DAT_HANDLE, request_evd: DAT_HANDLE, connect_evd: DAT_HANDLE, srq: DAT_HANDLE,
            attr: *const DAT_EP_ATTR, ep: *mut DAT_HANDLE);
        ep_recv_query_func dat_ep_recv_query DAT_INVALID_HANDLE_EP (ep: DAT_HANDLE, allocated: *mut DAT_COUNT,
            span: *mut DAT_COUNT);
        ep_set_watermark_func dat_ep_set_watermark DAT_INVALID_HANDLE_EP (ep: DAT_HANDLE, soft: DAT_COUNT,
            hard: DAT_COUNT);
        srq_create_func dat_srq_create DAT_INVALID_HANDLE_IA (ia: DAT_HANDLE, pz: DAT_HANDLE, attr: *mut DAT_SRQ_ATTR,
            srq: *mut DAT_HANDLE);
        srq_free_func dat_srq_free DAT_INVALID_HANDLE_SRQ (srq: DAT_HANDLE);
        srq_post_recv_func dat_srq_post_recv DAT_INVALID_HANDLE_SRQ (srq: DAT_HANDLE, count: DAT_COUNT,
            local: *mut DAT_LMR_TRIPLET, cookie: DAT_CONTEXT);
        srq_query_func dat_srq_query DAT_INVALID_HANDLE_SRQ (srq: DAT_HANDLE, mask: DAT_SRQ_PARAM_MASK,
            param: *mut DAT_SRQ_PARAM);
        srq_resize_func dat_srq_resize DAT_INVALID_HANDLE_SRQ (srq: DAT_HANDLE, depth: DAT_COUNT);
        srq_set_lw_func dat_srq_set_lw DAT_INVALID_HANDLE_SRQ (srq: DAT_HANDLE, low_watermark: DAT_COUNT);

        csp_create_func dat_csp_create DAT_INVALID_HANDLE_IA (ia: DAT_HANDLE, comm: *mut DAT_COMM,
            address: DAT_IA_ADDRESS_PTR, evd: DAT_HANDLE, csp: *mut DAT_HANDLE);
        csp_query_func dat_csp_query DAT_INVALID_HANDLE_CSP (csp: DAT_HANDLE, mask: DAT_CSP_PARAM_MASK,
            param: *mut DAT_CSP_PARAM);
        csp_free_func dat_csp_free DAT_INVALID_HANDLE_CSP (csp: DAT_HANDLE);
        ep_common_connect_func dat_ep_common_connect DAT_INVALID_HANDLE_EP (ep: DAT_HANDLE, address: DAT_IA_ADDRESS_PTR,
            timeout: DAT_TIMEOUT, size: DAT_COUNT, data: *mut c_void);
        rmr_create_for_ep_func dat_rmr_create_for_ep DAT_INVALID_HANDLE_PZ (pz: DAT_HANDLE, rmr: *mut DAT_HANDLE);
        ep_post_send_with_invalidate_func dat_ep_post_send_with_invalidate DAT_INVALID_HANDLE_EP (ep: DAT_HANDLE,
            count: DAT_COUNT, local: *mut DAT_LMR_TRIPLET, cookie: DAT_CONTEXT, flags: DAT_COMPLETION_FLAGS,
            invalidate: DAT_BOOLEAN, remote_key: u32);
        ep_post_rdma_read_to_rmr_func dat_ep_post_rdma_read_to_rmr DAT_INVALID_HANDLE_EP (ep: DAT_HANDLE,
            local: *const DAT_RMR_TRIPLET, cookie: DAT_CONTEXT, remote: *const DAT_RMR_TRIPLET,
            flags: DAT_COMPLETION_FLAGS);
        cno_fd_create_func dat_cno_fd_create DAT_INVALID_HANDLE_IA (ia: DAT_HANDLE, descriptor: *mut c_int,
            cno: *mut DAT_HANDLE);
        cno_trigger_func dat_cno_trigger DAT_INVALID_HANDLE_CNO (cno: DAT_HANDLE, evd: *mut DAT_HANDLE);
        ia_ha_related_func _ DAT_INVALID_HANDLE_IA (ia: DAT_HANDLE, name: *mut c_char, related: *mut DAT_BOOLEAN);
        handle_extendedop_func _ DAT_INVALID_HANDLE1 (object: DAT_HANDLE, operation: c_int, arguments: va_list);
    } };
}

macro_rules! table {
    ($($field:ident $export:tt $kind:ident ($($argument:ident: $type:ty),*);)*) => {
        /// A provider's functions. Each takes the arguments of the `dat_` call of its name; a C provider may leave
        /// some null.
        #[repr(C)]
        #[derive(Clone, Copy)]
        pub struct DAT_PROVIDER {
            /// The name under which the provider is registered.
            pub device_name: *const c_char,
            /// The provider's own.
            pub extension: *mut c_void,
            $(
                #[doc = concat!("`", stringify!($field), "` of the C type.")]
                pub $field: Option<unsafe extern "C" fn($($argument: $type),*) -> DAT_RETURN>,
            )*
        }

        #[cfg(test)]
        pub(crate) const FUNCTIONS: &[(&str, usize, &[&str])] =
            &[$((stringify!($field), std::mem::offset_of!(DAT_PROVIDER, $field), &[$(stringify!($type)),*])),*];
    };
}

provider_functions!(table);
