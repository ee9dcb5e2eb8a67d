//! What a library says of its adapter.

use std::collections::HashMap;
use std::ffi::{CStr, c_char};

use dat_abi::*;
use dat_core::{Abilities, Address, Attributes, Limits};

use crate::library::check_version;
use crate::session::OpenIa;
use crate::table::{Handle, Status, call, copy_list, create, field_text};

/// The smallest MTU of InfiniBand, for a library that tells none.
const LEAST_MTU: u32 = 256;

/// The error says why the library cannot be used.
pub fn query(ia: &OpenIa) -> Result<Attributes, String> {
    let (mut adapter, mut provider) = (DAT_IA_ATTR::default(), DAT_PROVIDER_ATTR::default());
    let (mut async_evd, all) = (Handle::default(), (DAT_IA_FIELD_ALL, DAT_PROVIDER_FIELD_ALL));
    // SAFETY: the adapter is live, and the outputs are whole structures.
    unsafe { call!(ia.table, ia_query_func(ia.handle.0, &mut async_evd.0, all.0, &mut adapter, all.1, &mut provider)) }
        .map_err(|failure| failure.to_string())?;
    check_version((provider.dapl_version_major, provider.dapl_version_minor))?;

    // SAFETY: what a query points to lasts as long as the adapter.
    let (address, named) = unsafe {
        let lists = [
            copy_list(adapter.transport_attr, adapter.num_transport_attr),
            copy_list(provider.provider_specific_attr, provider.num_provider_specific_attr),
        ];
        (read_address(adapter.ia_address_ptr, Address::LOOPBACK), read_named(&lists.concat()))
    };
    let address = address.ok_or("its adapter's address is neither AF_INET nor AF_INET6")?;
    let or_named = |name: &str, field: &[_]| named.get(name).cloned().unwrap_or_else(|| field_text(field));
    let mut attributes = Attributes::new(&or_named("DAT_IB_PROVIDER_NAME", &provider.provider_name), address);
    attributes.device = or_named("DAT_IB_DEVICE_NAME", &adapter.adapter_name);
    attributes.vendor = field_text(&adapter.vendor_name);
    attributes.hardware_version = adapter.hardware_version_major;
    attributes.limits = limits(&adapter, &provider);
    attributes.limits.mtu = named.get("DAT_IB_TRANSPORT_MTU").and_then(|mtu| mtu.parse().ok()).unwrap_or(LEAST_MTU);

    let says = |name: &str, value: &str| named.get(name).is_some_and(|said| said == value);
    let extends = |name| adapter.extension_supported == DAT_EXTENSION_IB && says(name, "TRUE");
    let abilities = &mut attributes.abilities;
    abilities.set(Abilities::ATOMICS, extends("DAT_IB_FETCH_AND_ADD") && extends("DAT_IB_CMP_AND_SWAP"));
    abilities.set(Abilities::IMMEDIATE, extends("DAT_IB_IMMED_DATA"));
    abilities.set(Abilities::DATAGRAMS, extends("DAT_IB_UD"));
    abilities.set(Abilities::SHARED_RECEIVES, provider.srq_supported == DAT_TRUE);
    abilities.set(Abilities::WINDOWS, adapter.max_rmrs > 0 && try_window(ia).is_ok());
    abilities.set(Abilities::CROSS_PROCESS, !says("UDAPL_CROSS_PROCESS", "FALSE"));
    abilities.set(Abilities::ORDERED_WRITES, says("UDAPL_ORDERED_WRITES", "TRUE"));
    abilities.set(Abilities::WAITING_SENDS, says("UDAPL_WAITING_SENDS", "TRUE"));
    Ok(attributes)
}

fn limits(adapter: &DAT_IA_ATTR, provider: &DAT_PROVIDER_ATTR) -> Limits {
    let count = |count: DAT_COUNT| u32::try_from(count).unwrap_or(0);
    // Libraries leave a limit that they do not know at 0.
    let least =
        |limits: &[u32], otherwise| limits.iter().copied().filter(|limit| *limit > 0).min().unwrap_or(otherwise);
    let segments = [adapter.max_iov_segments_per_dto, adapter.max_iov_segments_per_rdma_write];
    let mut limits = Limits::default();
    limits.max_endpoints = least(&[count(adapter.max_eps)], limits.max_endpoints);
    limits.max_events = least(&[count(adapter.max_evd_qlen)], limits.max_events);
    // One EVD must hold all that an endpoint can have posted, since a library drops what does not fit.
    limits.max_depth = least(&[count(adapter.max_dto_per_ep), limits.max_events / 2], limits.max_depth);
    limits.max_shared_depth = count(adapter.max_recv_per_srq);
    limits.max_segments = least(&segments.map(count), limits.max_segments);
    limits.max_read_segments = least(&[count(adapter.max_iov_segments_per_rdma_read)], limits.max_segments);
    limits.max_message = least(&[adapter.max_message_size, adapter.max_rdma_size], limits.max_message);
    // The field has 32 bits, so its largest value stands for anything larger too.
    if !matches!(adapter.max_lmr_block_size, 0 | u32::MAX) {
        limits.max_region = adapter.max_lmr_block_size.into();
    }
    limits.max_reads_in = count(adapter.max_rdma_read_per_ep_in);
    limits.max_reads_out = count(adapter.max_rdma_read_per_ep_out);
    [limits.max_request_data, limits.max_accept_data, limits.max_reject_data] =
        [count(provider.max_private_data_size); 3];
    limits
}

/// The original's providers report the device's number of windows, and can make none.
fn try_window(ia: &OpenIa) -> Status {
    // SAFETY: each handle is used between its creation and its one free.
    unsafe {
        let zone = create(|zone| call!(ia.table, pz_create_func(ia.handle.0, zone)))?;
        let window = create(|window| call!(ia.table, rmr_create_func(zone.0, window)));
        let tried = window.and_then(|window| call!(ia.table, rmr_free_func(window.0)));
        call!(ia.table, pz_free_func(zone.0)).and(tried)
    }
}

/// # Safety
///
/// Each name and value is null or a string.
unsafe fn read_named(list: &[DAT_NAMED_ATTR]) -> HashMap<String, String> {
    // SAFETY: the caller's promise.
    let text =
        |text: *const c_char| (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_string_lossy().into());
    list.iter().filter_map(|pair| text(pair.name).zip(text(pair.value))).collect()
}

/// Reads an address that an adapter at `own` was given.
///
/// # Safety
///
/// `address` is null, or a socket address of the family that it declares.
pub unsafe fn read_address(address: DAT_IA_ADDRESS_PTR, own: Address) -> Option<Address> {
    // SAFETY: the caller's promise.
    unsafe { udapl_plugin::read_address(address, own) }.map(|(address, _port)| address)
}
