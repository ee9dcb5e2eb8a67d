//! An adapter's description, as `dat_ia_query` gives it.

use std::ffi::{CStr, CString};

use dat_abi::*;
use dat_core::{Abilities, Attributes};

use crate::arguments::to_count;
use crate::export;
use crate::instance::Instance;

/// Objects that only memory limits. Programs size arrays by such numbers, so it is not the largest count.
const PLENTY: DAT_COUNT = 1 << 20;
/// The place of asynchronous errors among the six streams. They have an EVD of their own.
const ASYNC_STREAM: usize = 5;

/// The provider-specific attributes, which consumers are given pointers to.
pub struct NamedAttributes {
    list: Vec<DAT_NAMED_ATTR>,
    _values: Vec<CString>,
}

// SAFETY: the pointers lead to literals and into `_values`, and nothing changes either.
unsafe impl Send for NamedAttributes {}
// SAFETY: as for `Send`.
unsafe impl Sync for NamedAttributes {}

impl NamedAttributes {
    pub fn new(attributes: &Attributes) -> Self {
        let has = |ability| if attributes.abilities.contains(ability) { "TRUE" } else { "FALSE" };
        let pairs: [(&CStr, &str); 14] = [
            (c"DAT_IB_PROVIDER_NAME", &attributes.provider),
            (c"DAT_IB_DEVICE_NAME", &attributes.device),
            (c"DAT_IB_PORT_STATUS", "ACTIVE"),
            (c"DAT_IB_TRANSPORT_MTU", &attributes.limits.mtu.to_string()),
            (c"DAT_EXTENSION_INTERFACE", "TRUE"),
            (c"DAT_IB_RDMA_READ", "TRUE"),
            (c"DAT_IB_FETCH_AND_ADD", has(Abilities::ATOMICS)),
            (c"DAT_IB_CMP_AND_SWAP", has(Abilities::ATOMICS)),
            (c"DAT_IB_IMMED_DATA", has(Abilities::IMMEDIATE)),
            (c"DAT_IB_UD", has(Abilities::DATAGRAMS)),
            (c"DAT_COUNTERS", "TRUE"),
            (c"UDAPL_CROSS_PROCESS", has(Abilities::CROSS_PROCESS)),
            (c"UDAPL_ORDERED_WRITES", has(Abilities::ORDERED_WRITES)),
            (c"UDAPL_WAITING_SENDS", has(Abilities::WAITING_SENDS)),
        ];
        let values: Vec<_> = pairs.iter().map(|(_, value)| CString::new(*value).unwrap_or_default()).collect();
        let list = pairs
            .iter()
            .zip(&values)
            .map(|((name, _), value)| DAT_NAMED_ATTR { name: name.as_ptr(), value: value.as_ptr() });
        Self { list: list.collect(), _values: values }
    }
}

pub fn of_adapter(instance: &Instance) -> DAT_IA_ATTR {
    let Attributes { device, vendor, hardware_version, abilities, limits, .. } = instance.adapter.attributes();
    let with = |ability, count| if abilities.contains(ability) { count } else { 0 };
    let all_endpoints = |each: u32| to_count(u64::from(each) * u64::from(limits.max_endpoints));
    DAT_IA_ATTR {
        adapter_name: name_field(device),
        vendor_name: name_field(vendor),
        hardware_version_major: *hardware_version,
        ia_address_ptr: instance.address.as_ptr(),
        max_eps: to_count(limits.max_endpoints),
        max_dto_per_ep: to_count(limits.max_depth),
        max_rdma_read_per_ep_in: to_count(limits.max_reads_in),
        max_rdma_read_per_ep_out: to_count(limits.max_reads_out),
        max_evds: PLENTY,
        max_evd_qlen: to_count(limits.max_events),
        max_iov_segments_per_dto: to_count(limits.max_segments),
        max_lmrs: PLENTY,
        max_lmr_block_size: limits.max_region.try_into().unwrap_or(u32::MAX),
        max_lmr_virtual_address: u64::MAX,
        max_pzs: PLENTY,
        max_message_size: limits.max_message,
        max_rdma_size: limits.max_message,
        max_rmrs: with(Abilities::WINDOWS, PLENTY),
        max_rmr_target_address: u64::MAX,
        max_srqs: with(Abilities::SHARED_RECEIVES, PLENTY),
        max_ep_per_srq: with(Abilities::SHARED_RECEIVES, to_count(limits.max_endpoints)),
        max_recv_per_srq: with(Abilities::SHARED_RECEIVES, to_count(limits.max_shared_depth)),
        max_iov_segments_per_rdma_read: to_count(limits.max_read_segments),
        max_iov_segments_per_rdma_write: to_count(limits.max_segments),
        max_rdma_read_in: all_endpoints(limits.max_reads_in),
        max_rdma_read_out: all_endpoints(limits.max_reads_out),
        max_rdma_read_per_ep_in_guaranteed: DAT_TRUE,
        max_rdma_read_per_ep_out_guaranteed: DAT_TRUE,
        extension_supported: DAT_EXTENSION_IB,
        extension_version: DAT_IB_EXTENSION_VERSION,
        ..Default::default()
    }
}

pub fn of_provider(instance: &Instance) -> DAT_PROVIDER_ATTR {
    let Attributes { provider, abilities, limits, .. } = instance.adapter.attributes();
    let shares = abilities.contains(Abilities::SHARED_RECEIVES);
    let merges = |a, b| DAT_BOOLEAN::from(a == b || (a != ASYNC_STREAM && b != ASYNC_STREAM));
    DAT_PROVIDER_ATTR {
        provider_name: name_field(provider),
        provider_version_major: env!("CARGO_PKG_VERSION_MAJOR").parse().unwrap_or(0),
        provider_version_minor: env!("CARGO_PKG_VERSION_MINOR").parse().unwrap_or(0),
        dapl_version_major: DAT_VERSION_MAJOR,
        dapl_version_minor: DAT_VERSION_MINOR,
        lmr_mem_types_supported: DAT_MEM_TYPE_VIRTUAL | DAT_MEM_TYPE_LMR | DAT_MEM_TYPE_SHARED_VIRTUAL,
        iov_ownership_on_return: DAT_IOV_CONSUMER,
        dat_qos_supported: DAT_QOS_BEST_EFFORT,
        completion_flags_supported: DAT_COMPLETION_SUPPRESS_FLAG
            | DAT_COMPLETION_SOLICITED_WAIT_FLAG
            | DAT_COMPLETION_BARRIER_FENCE_FLAG,
        is_thread_safe: export::reports_thread_safety(instance.adapter.name()).into(),
        max_private_data_size: to_count(
            limits.max_request_data.min(limits.max_accept_data).min(limits.max_reject_data),
        ),
        ep_creator: DAT_PSP_CREATES_EP_IFASKED,
        pz_support: DAT_PZ_UNIQUE,
        optimal_buffer_alignment: DAT_OPTIMAL_ALIGNMENT,
        evd_stream_merging_supported: std::array::from_fn(|a| std::array::from_fn(|b| merges(a, b))),
        srq_supported: shares.into(),
        // The lowest bit of each stands for the low watermark, and for the count of outstanding receives.
        srq_watermarks_supported: shares.into(),
        srq_info_supported: shares.into(),
        ep_recv_info_supported: 1,
        rmr_scope_supported: DAT_RMR_SCOPE_EP,
        num_provider_specific_attr: to_count(instance.named.list.len()),
        provider_specific_attr: instance.named.list.as_ptr().cast_mut(),
        ..Default::default()
    }
}
