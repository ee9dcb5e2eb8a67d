//! Enumerations, masks and limits.

use std::ffi::CStr;

/// Declares C enumerations: an integer type, a constant for each value, and a list of their names.
macro_rules! enumerations {
    ($($(#[$doc:meta])* $type:ident { $($name:ident $(= $value:expr)?),* $(,)? })*) => {
        /// Rust numbers the variants of an enum as C does.
        #[allow(clippy::enum_variant_names)]
        mod numbering {
            $(#[repr(u32)] pub enum $type { $($name $(= $value)?),* })*
        }
        $(
            $(#[$doc])*
            pub type $type = u32;
            $(
                #[doc = concat!("A value of [`", stringify!($type), "`].")]
                pub const $name: $type = numbering::$type::$name as u32;
            )*
        )*
        /// The values of each enumeration, with their names.
        pub mod names {
            use super::{CStr, c_string};
            $(
                #[doc = concat!("The values of [`", stringify!($type), "`](type@crate::", stringify!($type), ").")]
                pub const $type: &[(u32, &CStr)] = &[$((super::$name, c_string(concat!(stringify!($name), "\0")))),*];
            )*
        }
        #[cfg(test)]
        pub(crate) const ENUMERATIONS: &[(&str, &[(u32, &CStr)])] = &[$((stringify!($type), names::$type)),*];
    };
}

macro_rules! numbers {
    ($($(#[$doc:meta])* $name:ident: $type:ty = $value:expr;)*) => {
        $($(#[$doc])* pub const $name: $type = $value;)*
        #[cfg(test)]
        pub(crate) const NUMBERS: &[(&str, i128)] = &[$((stringify!($name), $name as i128)),*];
    };
}

const fn c_string(text: &'static str) -> &'static CStr {
    match CStr::from_bytes_with_nul(text.as_bytes()) {
        Ok(text) => text,
        Err(_) => panic!("a name holds no NUL"),
    }
}

numbers! {
    /// The major version of the interface.
    DAT_VERSION_MAJOR: u32 = 2;
    /// The minor version of the interface.
    DAT_VERSION_MINOR: u32 = 0;
    /// The version of the InfiniBand extensions.
    DAT_IB_EXTENSION_VERSION: i32 = 209;
    /// The room for a name, with its NUL.
    DAT_NAME_MAX_LENGTH: usize = 256;
    /// The buffer alignment that suits every provider.
    DAT_OPTIMAL_ALIGNMENT: u32 = 256;
    /// The bit that marks a return code as an error.
    DAT_CLASS_ERROR: u32 = 1 << 31;
    /// The bits of a return code that hold its type.
    DAT_TYPE_MASK: u32 = 0x3fff_0000;
    /// The bits of a return code that hold its subtype.
    DAT_SUBTYPE_MASK: u32 = 0xffff;
    /// A timeout that never expires.
    DAT_TIMEOUT_INFINITE: u32 = u32::MAX;
    /// A high watermark that is never reached.
    DAT_WATERMARK_INFINITE: i32 = -1;
    /// A count that the provider cannot tell.
    DAT_VALUE_UNKNOWN: i32 = -2;
    /// At open, in place of a handle: the adapter already has an asynchronous EVD.
    DAT_EVD_ASYNC_EXISTS: usize = 1;
    /// From open, in place of a handle: the asynchronous EVD belongs to someone else.
    DAT_EVD_OUT_OF_SCOPE: usize = 2;
    /// Every field of the adapter's attributes.
    DAT_IA_FIELD_ALL: u64 = (1 << 38) - 1;
    /// Every field of the provider's attributes.
    DAT_PROVIDER_FIELD_ALL: u64 = (1 << 31) - 1;
    /// Every field of an endpoint's parameters.
    DAT_EP_FIELD_ALL: u64 = (1 << 31) - 1;
    /// An endpoint's protection zone.
    DAT_EP_FIELD_PZ_HANDLE: u64 = 1 << 7;
    /// An endpoint's receive EVD.
    DAT_EP_FIELD_RECV_EVD_HANDLE: u64 = 1 << 8;
    /// An endpoint's request EVD.
    DAT_EP_FIELD_REQUEST_EVD_HANDLE: u64 = 1 << 9;
    /// An endpoint's connection EVD.
    DAT_EP_FIELD_CONNECT_EVD_HANDLE: u64 = 1 << 10;
    /// An endpoint's service type.
    DAT_EP_FIELD_EP_ATTR_SERVICE_TYPE: u64 = 1 << 12;
    /// An endpoint's largest message.
    DAT_EP_FIELD_EP_ATTR_MAX_MESSAGE_SIZE: u64 = 1 << 13;
    /// An endpoint's largest RDMA transfer.
    DAT_EP_FIELD_EP_ATTR_MAX_RDMA_SIZE: u64 = 1 << 14;
    /// An endpoint's quality of service.
    DAT_EP_FIELD_EP_ATTR_QOS: u64 = 1 << 15;
    /// An endpoint's completion flags for receives.
    DAT_EP_FIELD_EP_ATTR_RECV_COMPLETION_FLAGS: u64 = 1 << 16;
    /// An endpoint's completion flags for requests.
    DAT_EP_FIELD_EP_ATTR_REQUEST_COMPLETION_FLAGS: u64 = 1 << 17;
    /// The depth of an endpoint's receive queue.
    DAT_EP_FIELD_EP_ATTR_MAX_RECV_DTOS: u64 = 1 << 18;
    /// The depth of an endpoint's request queue.
    DAT_EP_FIELD_EP_ATTR_MAX_REQUEST_DTOS: u64 = 1 << 19;
    /// The segments in one of an endpoint's receives.
    DAT_EP_FIELD_EP_ATTR_MAX_RECV_IOV: u64 = 1 << 20;
    /// The segments in one of an endpoint's sends.
    DAT_EP_FIELD_EP_ATTR_MAX_REQUEST_IOV: u64 = 1 << 21;
    /// The reads that an endpoint serves at once.
    DAT_EP_FIELD_EP_ATTR_MAX_RDMA_READ_IN: u64 = 1 << 22;
    /// The reads that an endpoint issues at once.
    DAT_EP_FIELD_EP_ATTR_MAX_RDMA_READ_OUT: u64 = 1 << 23;
    /// An endpoint's soft high watermark.
    DAT_EP_FIELD_EP_ATTR_SRQ_SOFT_HW: u64 = 1 << 24;
    /// The segments in one of an endpoint's reads.
    DAT_EP_FIELD_EP_ATTR_MAX_RDMA_READ_IOV: u64 = 1 << 25;
    /// The segments in one of an endpoint's writes.
    DAT_EP_FIELD_EP_ATTR_MAX_RDMA_WRITE_IOV: u64 = 1 << 26;
    /// All of an endpoint's attributes.
    DAT_EP_FIELD_EP_ATTR_ALL: u64 = DAT_EP_FIELD_ALL & !0xfff;
}

enumerations! {
    /// True or false.
    DAT_BOOLEAN { DAT_FALSE, DAT_TRUE }
    /// The kind of object that a handle names.
    DAT_HANDLE_TYPE {
        DAT_HANDLE_TYPE_CR, DAT_HANDLE_TYPE_EP, DAT_HANDLE_TYPE_EVD, DAT_HANDLE_TYPE_IA, DAT_HANDLE_TYPE_LMR,
        DAT_HANDLE_TYPE_PSP, DAT_HANDLE_TYPE_PZ, DAT_HANDLE_TYPE_RMR, DAT_HANDLE_TYPE_RSP, DAT_HANDLE_TYPE_CNO,
        DAT_HANDLE_TYPE_SRQ, DAT_HANDLE_TYPE_CSP,
    }
    /// How posted work completes.
    DAT_COMPLETION_FLAGS {
        DAT_COMPLETION_DEFAULT_FLAG, DAT_COMPLETION_SUPPRESS_FLAG, DAT_COMPLETION_SOLICITED_WAIT_FLAG,
        DAT_COMPLETION_UNSIGNALLED_FLAG = 4, DAT_COMPLETION_BARRIER_FENCE_FLAG = 8,
        DAT_COMPLETION_EVD_THRESHOLD_FLAG = 16, DAT_COMPLETION_LMR_INVALIDATE_FENCE_FLAG = 32,
    }
    /// The operation that completed.
    DAT_DTOS {
        DAT_DTO_SEND, DAT_DTO_RDMA_WRITE, DAT_DTO_RDMA_READ, DAT_DTO_RECEIVE, DAT_DTO_RECEIVE_WITH_INVALIDATE,
        DAT_DTO_BIND_MW, DAT_IB_DTO_RDMA_WRITE_IMMED = 8, DAT_IB_DTO_RECV_IMMED, DAT_IB_DTO_FETCH_ADD,
        DAT_IB_DTO_CMP_SWAP, DAT_IB_DTO_RECV_MSG_IMMED, DAT_IB_DTO_SEND_UD, DAT_IB_DTO_RECV_UD,
        DAT_IB_DTO_RECV_UD_IMMED,
    }
    /// How an operation ended.
    DAT_DTO_COMPLETION_STATUS {
        DAT_DTO_SUCCESS, DAT_DTO_ERR_FLUSHED, DAT_DTO_ERR_LOCAL_LENGTH, DAT_DTO_ERR_LOCAL_EP,
        DAT_DTO_ERR_LOCAL_PROTECTION, DAT_DTO_ERR_BAD_RESPONSE, DAT_DTO_ERR_REMOTE_ACCESS,
        DAT_DTO_ERR_REMOTE_RESPONDER, DAT_DTO_ERR_TRANSPORT, DAT_DTO_ERR_RECEIVER_NOT_READY,
        DAT_DTO_ERR_PARTIAL_PACKET, DAT_RMR_OPERATION_FAILED, DAT_DTO_ERR_LOCAL_MM_ERROR,
    }
    /// Quality of service.
    DAT_QOS { DAT_QOS_BEST_EFFORT, DAT_QOS_HIGH_THROUGHPUT, DAT_QOS_LOW_LATENCY, DAT_QOS_ECONOMY = 4, DAT_QOS_PREMIUM = 8 }
    /// Whether a connection takes several paths.
    DAT_CONNECT_FLAGS { DAT_CONNECT_DEFAULT_FLAG, DAT_CONNECT_MULTIPATH_FLAG, DAT_CONNECT_MULTIPATH_REQUIRED_FLAG }
    /// How an adapter or a connection closes.
    DAT_CLOSE_FLAGS { DAT_CLOSE_ABRUPT_FLAG, DAT_CLOSE_GRACEFUL_FLAG }
    /// The streams of events that an EVD takes.
    DAT_EVD_FLAGS {
        DAT_EVD_SOFTWARE_FLAG = 1, DAT_EVD_CR_FLAG = 1 << 4, DAT_EVD_DTO_FLAG = 1 << 5,
        DAT_EVD_CONNECTION_FLAG = 1 << 6, DAT_EVD_RMR_BIND_FLAG = 1 << 7, DAT_EVD_ASYNC_FLAG = 1 << 8,
        DAT_EVD_DEFAULT_FLAG = 0x1f0, DAT_IB_EVD_EXTENSION_FLAG = 1 << 9,
    }
    /// The bits of an EVD's state.
    DAT_EVD_STATE {
        DAT_EVD_STATE_ENABLED = 1, DAT_EVD_STATE_DISABLED, DAT_EVD_STATE_WAITABLE = 4, DAT_EVD_STATE_UNWAITABLE = 8,
    }
    /// Who supplies the endpoint for a request at a public service point.
    DAT_PSP_FLAGS { DAT_PSP_CONSUMER_FLAG, DAT_PSP_PROVIDER_FLAG }
    /// What may be done to registered memory.
    DAT_MEM_PRIV_FLAGS {
        DAT_MEM_PRIV_NONE_FLAG, DAT_MEM_PRIV_LOCAL_READ_FLAG, DAT_MEM_PRIV_REMOTE_READ_FLAG,
        DAT_MEM_PRIV_LOCAL_WRITE_FLAG = 0x10, DAT_MEM_PRIV_REMOTE_WRITE_FLAG = 0x20, DAT_MEM_PRIV_ALL_FLAG = 0x33,
        DAT_IB_MEM_PRIV_REMOTE_ATOMIC = 0x40,
    }
    /// How the memory to register is described.
    DAT_MEM_TYPE { DAT_MEM_TYPE_VIRTUAL, DAT_MEM_TYPE_LMR, DAT_MEM_TYPE_SHARED_VIRTUAL }
    /// Whether a region is addressed by virtual address or from zero.
    DAT_VA_TYPE { DAT_VA_TYPE_VA, DAT_VA_TYPE_ZB }
    /// The endpoints through which a window can be reached.
    DAT_RMR_SCOPE { DAT_RMR_SCOPE_EP, DAT_RMR_SCOPE_PZ, DAT_RMR_SCOPE_ANY }
    /// Who owns a segment list once a post returns.
    DAT_IOV_OWNERSHIP { DAT_IOV_CONSUMER, DAT_IOV_PROVIDER_NOMOD, DAT_IOV_PROVIDER_MOD }
    /// Whether a provider makes endpoints for requests.
    DAT_EP_CREATOR_FOR_PSP { DAT_PSP_CREATES_EP_NEVER, DAT_PSP_CREATES_EP_IFASKED, DAT_PSP_CREATES_EP_ALWAYS }
    /// Whether processes can share a protection zone.
    DAT_PZ_SUPPORT { DAT_PZ_UNIQUE, DAT_PZ_SHAREABLE }
    /// The family of extensions that an adapter has.
    DAT_EXTENSION { DAT_EXTENSION_NONE, DAT_EXTENSION_IB, DAT_EXTENSION_IW }
    /// Connections or datagrams.
    DAT_SERVICE_TYPE { DAT_SERVICE_TYPE_RC, DAT_IB_SERVICE_TYPE_UD }
    /// What a CNO notifies besides its waiters.
    DAT_PROXY_TYPE { DAT_PROXY_TYPE_NONE, DAT_PROXY_TYPE_AGENT, DAT_PROXY_TYPE_FD }
    /// Whether two adapters are paths of one highly available adapter.
    DAT_HA_RELATIONSHIP { DAT_HA_FALSE, DAT_HA_TRUE, DAT_HA_UNKNOWN, DAT_HA_CONFLICTING }
    /// The state of an endpoint.
    DAT_EP_STATE {
        DAT_EP_STATE_UNCONNECTED, DAT_EP_STATE_UNCONFIGURED_UNCONNECTED, DAT_EP_STATE_RESERVED,
        DAT_EP_STATE_UNCONFIGURED_RESERVED, DAT_EP_STATE_PASSIVE_CONNECTION_PENDING, DAT_EP_STATE_UNCONFIGURED_PASSIVE,
        DAT_EP_STATE_ACTIVE_CONNECTION_PENDING, DAT_EP_STATE_TENTATIVE_CONNECTION_PENDING,
        DAT_EP_STATE_UNCONFIGURED_TENTATIVE, DAT_EP_STATE_CONNECTED, DAT_EP_STATE_DISCONNECT_PENDING,
        DAT_EP_STATE_DISCONNECTED, DAT_EP_STATE_COMPLETION_PENDING,
    }
    /// The state of a shared receive queue.
    DAT_SRQ_STATE { DAT_SRQ_STATE_ERROR, DAT_SRQ_STATE_OPERATIONAL, DAT_SRQ_STATE_SHUTDOWN }
    /// The fields that a query of a CNO asks for.
    DAT_CNO_PARAM_MASK { DAT_CNO_FIELD_ALL = 4 }
    /// The fields that a query of a request asks for.
    DAT_CR_PARAM_MASK { DAT_CR_FIELD_ALL = 0x1f }
    /// The fields that a query of a common service point asks for.
    DAT_CSP_PARAM_MASK { DAT_CSP_FIELD_ALL = 0xf }
    /// The fields that a query of an EVD asks for.
    DAT_EVD_PARAM_MASK { DAT_EVD_FIELD_ALL = 0x1f }
    /// The fields that a query of a region asks for.
    DAT_LMR_PARAM_MASK { DAT_LMR_FIELD_ALL = 0x7ff }
    /// The fields that a query of a public service point asks for.
    DAT_PSP_PARAM_MASK { DAT_PSP_FIELD_ALL = 0xf }
    /// The fields that a query of a protection zone asks for.
    DAT_PZ_PARAM_MASK { DAT_PZ_FIELD_ALL = 1 }
    /// The fields that a query of a window asks for.
    DAT_RMR_PARAM_MASK { DAT_RMR_FIELD_ALL = 0x7f }
    /// The fields that a query of a reserved service point asks for.
    DAT_RSP_PARAM_MASK { DAT_RSP_FIELD_ALL = 0xf }
    /// The fields that a query of a shared receive queue asks for.
    DAT_SRQ_PARAM_MASK { DAT_SRQ_FIELD_ALL = 0xff }
    /// The reason in an asynchronous event about an adapter.
    DAT_IA_ASYNC_ERROR_REASON { DAT_IA_CATASTROPHIC_ERROR, DAT_IA_OTHER_ERROR }
    /// The reason in an asynchronous event about an endpoint.
    DAT_EP_ASYNC_ERROR_REASON { DAT_EP_TRANSFER_TO_ERROR, DAT_EP_OTHER_ERROR, DAT_SRQ_SOFT_HIGH_WATERMARK_EVENT }
    /// The reason in an asynchronous event about an EVD.
    DAT_EVD_ASYNC_ERROR_REASON { DAT_EVD_OVERFLOW_ERROR, DAT_EVD_OTHER_ERROR }
    /// The reason in an asynchronous event about a shared receive queue.
    DAT_SRQ_ASYNC_ERROR_REASON { DAT_SRQ_TRANSFER_TO_ERROR, DAT_SRQ_OTHER_ERROR, DAT_SRQ_LOW_WATERMARK_EVENT }
    /// What an event reports.
    DAT_EVENT_NUMBER {
        DAT_DTO_COMPLETION_EVENT = 1,
        DAT_RMR_BIND_COMPLETION_EVENT = 0x1001,
        DAT_CONNECTION_REQUEST_EVENT = 0x2001,
        DAT_CONNECTION_EVENT_ESTABLISHED = 0x4001, DAT_CONNECTION_EVENT_PEER_REJECTED,
        DAT_CONNECTION_EVENT_NON_PEER_REJECTED, DAT_CONNECTION_EVENT_ACCEPT_COMPLETION_ERROR,
        DAT_CONNECTION_EVENT_DISCONNECTED, DAT_CONNECTION_EVENT_BROKEN, DAT_CONNECTION_EVENT_TIMED_OUT,
        DAT_CONNECTION_EVENT_UNREACHABLE,
        DAT_ASYNC_ERROR_EVD_OVERFLOW = 0x8001, DAT_ASYNC_ERROR_IA_CATASTROPHIC, DAT_ASYNC_ERROR_EP_BROKEN,
        DAT_ASYNC_ERROR_TIMED_OUT, DAT_ASYNC_ERROR_PROVIDER_INTERNAL_ERROR,
        DAT_SOFTWARE_EVENT = 0x10001,
        DAT_IB_DTO_EVENT = 0x40000, DAT_IB_UD_CONNECTION_REQUEST_EVENT, DAT_IB_UD_CONNECTION_EVENT_ESTABLISHED,
        DAT_IB_UD_CONNECTION_REJECT_EVENT, DAT_IB_UD_CONNECTION_ERROR_EVENT,
    }
    /// The operation of an extension call.
    DAT_IB_OP {
        DAT_IB_FETCH_AND_ADD_OP, DAT_IB_CMP_AND_SWAP_OP, DAT_IB_RDMA_WRITE_IMMED_OP, DAT_IB_UD_SEND_OP,
        DAT_IB_QUERY_COUNTERS_OP, DAT_IB_PRINT_COUNTERS_OP,
        DAT_IB_START_COUNTERS_OP = 26, DAT_IB_STOP_COUNTERS_OP, DAT_IB_UD_CM_FREE_OP, DAT_IB_UD_AH_FREE_OP,
        DAT_IB_OPEN_QUERY_OP = 0x1000, DAT_IB_CLOSE_QUERY_OP = 0x2000,
    }
    /// What an extension event reports.
    DAT_IB_EXT_TYPE {
        DAT_IB_FETCH_AND_ADD, DAT_IB_CMP_AND_SWAP, DAT_IB_RDMA_WRITE_IMMED, DAT_IB_RDMA_WRITE_IMMED_DATA,
        DAT_IB_RECV_IMMED_DATA, DAT_IB_UD_CONNECT_REQUEST, DAT_IB_UD_REMOTE_AH, DAT_IB_UD_PASSIVE_REMOTE_AH,
        DAT_IB_UD_SEND, DAT_IB_UD_RECV, DAT_IB_UD_CONNECT_REJECT, DAT_IB_UD_CONNECT_ERROR,
    }
    /// How an extension operation ended.
    DAT_IB_STATUS { DAT_OP_SUCCESS, DAT_IB_OP_ERR }
    /// An adapter's counters. Those of connection messages and of the link, which follow, are not named here.
    DAT_IA_COUNTERS {
        DCNT_IA_PZ_CREATE, DCNT_IA_PZ_FREE, DCNT_IA_LMR_CREATE, DCNT_IA_LMR_FREE, DCNT_IA_RMR_CREATE, DCNT_IA_RMR_FREE,
        DCNT_IA_PSP_CREATE, DCNT_IA_PSP_CREATE_ANY, DCNT_IA_PSP_FREE, DCNT_IA_RSP_CREATE, DCNT_IA_RSP_FREE,
        DCNT_IA_EVD_CREATE, DCNT_IA_EVD_FREE, DCNT_IA_EP_CREATE, DCNT_IA_EP_FREE, DCNT_IA_SRQ_CREATE, DCNT_IA_SRQ_FREE,
        DCNT_IA_SP_CR, DCNT_IA_SP_CR_ACCEPTED, DCNT_IA_SP_CR_REJECTED, DCNT_IA_ASYNC_ERROR = 23,
        DCNT_IA_ALL_COUNTERS = 85,
    }
    /// An endpoint's counters.
    DAT_EP_COUNTERS {
        DCNT_EP_CONNECT, DCNT_EP_DISCONNECT, DCNT_EP_POST_SEND, DCNT_EP_POST_SEND_DATA, DCNT_EP_POST_SEND_UD,
        DCNT_EP_POST_SEND_UD_DATA, DCNT_EP_POST_RECV, DCNT_EP_POST_RECV_DATA, DCNT_EP_POST_WRITE,
        DCNT_EP_POST_WRITE_DATA, DCNT_EP_POST_WRITE_IMM, DCNT_EP_POST_WRITE_IMM_DATA, DCNT_EP_POST_READ,
        DCNT_EP_POST_READ_DATA, DCNT_EP_POST_CMP_SWAP, DCNT_EP_POST_FETCH_ADD, DCNT_EP_RECV, DCNT_EP_RECV_DATA,
        DCNT_EP_RECV_UD, DCNT_EP_RECV_UD_DATA, DCNT_EP_RECV_IMM, DCNT_EP_RECV_IMM_DATA, DCNT_EP_RECV_RDMA_IMM,
        DCNT_EP_RECV_RDMA_IMM_DATA, DCNT_EP_ALL_COUNTERS,
    }
    /// An EVD's counters.
    DAT_EVD_COUNTERS {
        DCNT_EVD_WAIT, DCNT_EVD_WAIT_BLOCKED, DCNT_EVD_WAIT_NOTIFY, DCNT_EVD_DEQUEUE, DCNT_EVD_DEQUEUE_FOUND,
        DCNT_EVD_DEQUEUE_NOT_FOUND, DCNT_EVD_DEQUEUE_POLL, DCNT_EVD_DEQUEUE_POLL_FOUND, DCNT_EVD_CONN_CALLBACK,
        DCNT_EVD_DTO_CALLBACK, DCNT_EVD_ALL_COUNTERS,
    }
    /// The type in a return code.
    DAT_RETURN_TYPE {
        DAT_SUCCESS, DAT_ABORT = 1 << 16, DAT_CONN_QUAL_IN_USE = 2 << 16, DAT_INSUFFICIENT_RESOURCES = 3 << 16,
        DAT_INTERNAL_ERROR = 4 << 16, DAT_INVALID_HANDLE = 5 << 16, DAT_INVALID_PARAMETER = 6 << 16,
        DAT_INVALID_STATE = 7 << 16, DAT_LENGTH_ERROR = 8 << 16, DAT_MODEL_NOT_SUPPORTED = 9 << 16,
        DAT_PROVIDER_NOT_FOUND = 10 << 16, DAT_PRIVILEGES_VIOLATION = 11 << 16, DAT_PROTECTION_VIOLATION = 12 << 16,
        DAT_QUEUE_EMPTY = 13 << 16, DAT_QUEUE_FULL = 14 << 16, DAT_TIMEOUT_EXPIRED = 15 << 16,
        DAT_PROVIDER_ALREADY_REGISTERED = 16 << 16, DAT_PROVIDER_IN_USE = 17 << 16, DAT_INVALID_ADDRESS = 18 << 16,
        DAT_INTERRUPTED_CALL = 19 << 16, DAT_CONN_QUAL_UNAVAILABLE = 20 << 16, DAT_RESERVED_LMR = 21 << 16,
        DAT_PORT_IN_USE = 22 << 16, DAT_COMM_NOT_SUPPORTED = 23 << 16, DAT_NOT_IMPLEMENTED = 0x3fff << 16,
    }
    /// The subtype in a return code.
    DAT_RETURN_SUBTYPE {
        DAT_NO_SUBTYPE, DAT_SUB_INTERRUPTED,

        DAT_RESOURCE_MEMORY, DAT_RESOURCE_DEVICE, DAT_RESOURCE_TEP, DAT_RESOURCE_TEVD, DAT_RESOURCE_PROTECTION_DOMAIN,
        DAT_RESOURCE_MEMORY_REGION, DAT_RESOURCE_ERROR_HANDLER, DAT_RESOURCE_CREDITS, DAT_RESOURCE_SRQ,

        DAT_INVALID_HANDLE_IA, DAT_INVALID_HANDLE_EP, DAT_INVALID_HANDLE_LMR, DAT_INVALID_HANDLE_RMR,
        DAT_INVALID_HANDLE_PZ, DAT_INVALID_HANDLE_PSP, DAT_INVALID_HANDLE_RSP, DAT_INVALID_HANDLE_CR,
        DAT_INVALID_HANDLE_CNO, DAT_INVALID_HANDLE_EVD_CR, DAT_INVALID_HANDLE_EVD_REQUEST, DAT_INVALID_HANDLE_EVD_RECV,
        DAT_INVALID_HANDLE_EVD_CONN, DAT_INVALID_HANDLE_EVD_ASYNC, DAT_INVALID_HANDLE_SRQ, DAT_INVALID_HANDLE_CSP,
        DAT_INVALID_HANDLE1, DAT_INVALID_HANDLE2, DAT_INVALID_HANDLE3, DAT_INVALID_HANDLE4, DAT_INVALID_HANDLE5,
        DAT_INVALID_HANDLE6, DAT_INVALID_HANDLE7, DAT_INVALID_HANDLE8, DAT_INVALID_HANDLE9, DAT_INVALID_HANDLE10,

        DAT_INVALID_ARG1, DAT_INVALID_ARG2, DAT_INVALID_ARG3, DAT_INVALID_ARG4, DAT_INVALID_ARG5, DAT_INVALID_ARG6,
        DAT_INVALID_ARG7, DAT_INVALID_ARG8, DAT_INVALID_ARG9, DAT_INVALID_ARG10,

        DAT_INVALID_STATE_EP_UNCONNECTED, DAT_INVALID_STATE_EP_ACTCONNPENDING, DAT_INVALID_STATE_EP_PASSCONNPENDING,
        DAT_INVALID_STATE_EP_TENTCONNPENDING, DAT_INVALID_STATE_EP_CONNECTED, DAT_INVALID_STATE_EP_DISCONNECTED,
        DAT_INVALID_STATE_EP_RESERVED, DAT_INVALID_STATE_EP_COMPLPENDING, DAT_INVALID_STATE_EP_DISCPENDING,
        DAT_INVALID_STATE_EP_PROVIDERCONTROL, DAT_INVALID_STATE_EP_NOTREADY, DAT_INVALID_STATE_EP_RECV_WATERMARK,
        DAT_INVALID_STATE_EP_PZ, DAT_INVALID_STATE_EP_EVD_REQUEST, DAT_INVALID_STATE_EP_EVD_RECV,
        DAT_INVALID_STATE_EP_EVD_CONNECT, DAT_INVALID_STATE_EP_UNCONFIGURED, DAT_INVALID_STATE_EP_UNCONFRESERVED,
        DAT_INVALID_STATE_EP_UNCONFPASSIVE, DAT_INVALID_STATE_EP_UNCONFTENTATIVE,
        DAT_INVALID_STATE_CNO_IN_USE, DAT_INVALID_STATE_CNO_DEAD,
        DAT_INVALID_STATE_EVD_OPEN, DAT_INVALID_STATE_EVD_ENABLED, DAT_INVALID_STATE_EVD_DISABLED,
        DAT_INVALID_STATE_EVD_WAITABLE, DAT_INVALID_STATE_EVD_UNWAITABLE, DAT_INVALID_STATE_EVD_IN_USE,
        DAT_INVALID_STATE_EVD_CONFIG_NOTIFY, DAT_INVALID_STATE_EVD_CONFIG_SOLICITED,
        DAT_INVALID_STATE_EVD_CONFIG_THRESHOLD, DAT_INVALID_STATE_EVD_WAITER, DAT_INVALID_STATE_EVD_ASYNC,
        DAT_INVALID_STATE_IA_IN_USE, DAT_INVALID_STATE_LMR_IN_USE, DAT_INVALID_STATE_LMR_FREE,
        DAT_INVALID_STATE_PZ_IN_USE, DAT_INVALID_STATE_PZ_FREE,
        DAT_INVALID_STATE_SRQ_OPERATIONAL, DAT_INVALID_STATE_SRQ_ERROR, DAT_INVALID_STATE_SRQ_IN_USE,
        DAT_INVALID_STATE_SRQ_SHUTDOWN,

        DAT_PRIVILEGES_READ, DAT_PRIVILEGES_WRITE, DAT_PRIVILEGES_RDMA_READ, DAT_PRIVILEGES_RDMA_WRITE,
        DAT_PROTECTION_READ, DAT_PROTECTION_WRITE, DAT_PROTECTION_RDMA_READ, DAT_PROTECTION_RDMA_WRITE,
        DAT_INVALID_ADDRESS_UNSUPPORTED, DAT_INVALID_ADDRESS_UNREACHABLE, DAT_INVALID_ADDRESS_MALFORMED,
        DAT_NAME_NOT_REGISTERED, DAT_MAJOR_NOT_FOUND, DAT_MINOR_NOT_FOUND, DAT_THREAD_SAFETY_NOT_FOUND,
    }
}
