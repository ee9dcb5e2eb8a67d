//! Endpoints: their settings and their connections.

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use dat_abi::*;
use dat_core::{Address, Endpoint, EndpointConfig, EndpointShape, EpState, Error, SharedRecvQueue, Streams, Zone};

use super::dispatchers::{evd_handle, queue_for};
use super::retire_if_freed;
use crate::address::{self, StableAddress};
use crate::arguments::{self, Output, count, input, offer, private_data, to_count};
use crate::failure::{Blame, Failure, Result};
use crate::handle::{Ref, from_context};
use crate::instance::Instance;
use crate::objects::{Echo, Ep, EpDetails, Ia, ep_state};

const QUEUE_FIELDS: u64 =
    DAT_EP_FIELD_RECV_EVD_HANDLE | DAT_EP_FIELD_REQUEST_EVD_HANDLE | DAT_EP_FIELD_CONNECT_EVD_HANDLE;

pub fn default_attributes(instance: &Instance, datagram: bool) -> DAT_EP_ATTR {
    let (shape, limits) = (EndpointShape::default(), &instance.adapter.attributes().limits);
    let segments = to_count(shape.max_request_segments.min(limits.max_segments));
    DAT_EP_ATTR {
        service_type: if datagram { DAT_IB_SERVICE_TYPE_UD } else { DAT_SERVICE_TYPE_RC },
        max_message_size: if datagram { limits.mtu } else { limits.max_message },
        max_rdma_size: limits.max_message,
        max_recv_dtos: to_count(shape.max_receives.min(limits.max_depth)),
        max_request_dtos: to_count(shape.max_requests.min(limits.max_depth)),
        max_recv_iov: segments,
        max_request_iov: segments,
        max_rdma_read_iov: segments.min(to_count(limits.max_read_segments)),
        max_rdma_write_iov: segments,
        max_rdma_read_in: to_count(shape.max_reads_in.min(limits.max_reads_in)),
        max_rdma_read_out: to_count(shape.max_reads_out.min(limits.max_reads_out)),
        srq_soft_hw: DAT_WATERMARK_INFINITE,
        ..Default::default()
    }
}

/// The sizes of messages are left out: programs set them carelessly, because the original ignores them.
fn shape_of(attributes: &DAT_EP_ATTR, instance: &Instance, position: u32) -> Result<EndpointShape> {
    if attributes.recv_completion_flags & DAT_COMPLETION_SUPPRESS_FLAG != 0 {
        return Err(Failure::argument(position, "the completion of a receive cannot be suppressed"));
    }
    let mut shape = EndpointShape::default();
    shape.datagram = match attributes.service_type {
        DAT_SERVICE_TYPE_RC => false,
        DAT_IB_SERVICE_TYPE_UD => true,
        other => return Err(Failure::argument(position, format_args!("{other} is no DAT_SERVICE_TYPE"))),
    };
    // It ignores these two as well, so they can hold anything, and only ever widen what a request may have.
    let most_segments = to_count(instance.adapter.attributes().limits.max_segments);
    let for_rdma = attributes.max_rdma_read_iov.max(attributes.max_rdma_write_iov).clamp(0, most_segments);
    shape.max_request_segments = count(attributes.max_request_iov, position)?.max(for_rdma.unsigned_abs());
    shape.max_recv_segments = count(attributes.max_recv_iov, position)?;
    shape.max_requests = count(attributes.max_request_dtos, position)?;
    shape.max_receives = count(attributes.max_recv_dtos, position)?;
    shape.max_reads_in = count(attributes.max_rdma_read_in, position)?;
    shape.max_reads_out = count(attributes.max_rdma_read_out, position)?;
    shape.report_release = true;
    Ok(shape)
}

/// Sets the parts of `config` that `mask` names from the handles in `given`.
unsafe fn set_parts(config: &mut EndpointConfig, instance: &Arc<Instance>, mask: u64, given: &DAT_EP_PARAM) -> Result {
    // SAFETY: the contract.
    unsafe {
        if mask & DAT_EP_FIELD_PZ_HANDLE != 0 {
            config.zone = instance.optional::<Zone>(given.pz_handle, DAT_INVALID_HANDLE_PZ)?.as_deref().cloned();
        }
        if mask & DAT_EP_FIELD_RECV_EVD_HANDLE != 0 {
            config.recv_queue =
                queue_for(instance, given.recv_evd_handle, Streams::COMPLETIONS, DAT_INVALID_HANDLE_EVD_RECV)?;
        }
        if mask & DAT_EP_FIELD_REQUEST_EVD_HANDLE != 0 {
            config.request_queue =
                queue_for(instance, given.request_evd_handle, Streams::COMPLETIONS, DAT_INVALID_HANDLE_EVD_REQUEST)?;
        }
        if mask & DAT_EP_FIELD_CONNECT_EVD_HANDLE != 0 {
            config.connection_queue =
                queue_for(instance, given.connect_evd_handle, Streams::CONNECTIONS, DAT_INVALID_HANDLE_EVD_CONN)?;
        }
    }
    Ok(())
}

pub fn publish_ep(instance: &Arc<Instance>, endpoint: Endpoint, attributes: DAT_EP_ATTR) -> DAT_HANDLE {
    // No named attribute has a meaning here, and the consumer's arrays do not outlast its call.
    let attributes = DAT_EP_ATTR {
        ep_transport_specific_count: 0,
        ep_transport_specific: ptr::null_mut(),
        ep_provider_specific_count: 0,
        ep_provider_specific: ptr::null_mut(),
        ..attributes
    };
    let details = EpDetails { attributes: Echo(attributes), ..Default::default() }.into();
    let ep = Ref::publish(instance, Ep { endpoint, details, baseline: Default::default() });
    ep.endpoint.set_context(ep.context());
    ep.unpinned().set_doorbell(ep.endpoint.doorbell());
    ep.handle()
}

/// `position` is that of the attributes, which the output follows.
unsafe fn create(
    ia: DAT_HANDLE,
    [pz_handle, recv_evd_handle, request_evd_handle, connect_evd_handle]: [DAT_HANDLE; 4],
    srq: Option<DAT_HANDLE>,
    (attr, position): (*const DAT_EP_ATTR, u32),
    ep: *mut DAT_HANDLE,
) -> Result {
    // SAFETY: the contract.
    let (ia, out, given) = unsafe { (Ref::<Ia>::get(ia)?, Output::new(ep, position + 1)?, read_optional(attr)) };
    let (instance, mut config) = (ia.instance(), EndpointConfig::default());
    let parts =
        DAT_EP_PARAM { pz_handle, recv_evd_handle, request_evd_handle, connect_evd_handle, ..Default::default() };
    // SAFETY: the contract.
    unsafe {
        set_parts(&mut config, instance, DAT_EP_FIELD_PZ_HANDLE | QUEUE_FIELDS, &parts)?;
        let srq = srq.map(|srq| instance.object::<SharedRecvQueue>(srq, DAT_INVALID_HANDLE_SRQ)).transpose()?;
        config.shared_recv = srq.as_deref().cloned();
    }
    let attributes = given.unwrap_or_else(|| {
        let defaults = default_attributes(instance, false);
        let depth = |evd: DAT_HANDLE, depth| if evd.is_null() { 0 } else { depth };
        DAT_EP_ATTR {
            max_recv_dtos: depth(recv_evd_handle, defaults.max_recv_dtos),
            max_request_dtos: depth(request_evd_handle, defaults.max_request_dtos),
            ..defaults
        }
    });
    config.shape = shape_of(&attributes, instance, position)?;
    let receives_agree = srq.is_some() || config.recv_queue.is_some() == (config.shape.max_receives > 0);
    if !receives_agree || config.request_queue.is_some() != (config.shape.max_requests > 0) {
        return Err(Failure::argument(
            position,
            "a queue's depth must be 0 if it has no EVD, and above 0 if it has one",
        ));
    }
    out.set(publish_ep(instance, instance.adapter.create_endpoint(&config).blame(position)?, attributes));
    Ok(())
}

pub unsafe fn ep_create_func(
    ia: DAT_HANDLE,
    pz: DAT_HANDLE,
    recv_evd: DAT_HANDLE,
    request_evd: DAT_HANDLE,
    connect_evd: DAT_HANDLE,
    attr: *const DAT_EP_ATTR,
    ep: *mut DAT_HANDLE,
) -> Result {
    // SAFETY: the contract.
    unsafe { create(ia, [pz, recv_evd, request_evd, connect_evd], None, (attr, 6), ep) }
}

#[allow(clippy::too_many_arguments, reason = "the standard's signature")]
pub unsafe fn ep_create_with_srq_func(
    ia: DAT_HANDLE,
    pz: DAT_HANDLE,
    recv_evd: DAT_HANDLE,
    request_evd: DAT_HANDLE,
    connect_evd: DAT_HANDLE,
    srq: DAT_HANDLE,
    attr: *const DAT_EP_ATTR,
    ep: *mut DAT_HANDLE,
) -> Result {
    // SAFETY: the contract.
    unsafe { create(ia, [pz, recv_evd, request_evd, connect_evd], Some(srq), (attr, 7), ep) }
}

pub unsafe fn ep_modify_func(ep: DAT_HANDLE, mask: u64, param: *const DAT_EP_PARAM) -> Result {
    // SAFETY: the contract.
    let (ep, given) = unsafe { (Ref::<Ep>::get(ep)?, input(param, 3)?) };
    if mask & !(DAT_EP_FIELD_PZ_HANDLE | QUEUE_FIELDS | DAT_EP_FIELD_EP_ATTR_ALL) != 0 {
        return Err(Failure::argument(2, "only the PZ, the EVDs and the attributes can be modified"));
    }
    let (mut config, Echo(mut attributes)) = (ep.endpoint.config()?, ep.details.lock().attributes);
    macro_rules! take {
        ($($bit:ident $field:ident),*) => { $(if mask & $bit != 0 { attributes.$field = given.ep_attr.$field; })* };
    }
    take! {
        DAT_EP_FIELD_EP_ATTR_SERVICE_TYPE service_type, DAT_EP_FIELD_EP_ATTR_QOS qos,
        DAT_EP_FIELD_EP_ATTR_MAX_MESSAGE_SIZE max_message_size, DAT_EP_FIELD_EP_ATTR_MAX_RDMA_SIZE max_rdma_size,
        DAT_EP_FIELD_EP_ATTR_RECV_COMPLETION_FLAGS recv_completion_flags,
        DAT_EP_FIELD_EP_ATTR_REQUEST_COMPLETION_FLAGS request_completion_flags,
        DAT_EP_FIELD_EP_ATTR_MAX_RECV_DTOS max_recv_dtos, DAT_EP_FIELD_EP_ATTR_MAX_REQUEST_DTOS max_request_dtos,
        DAT_EP_FIELD_EP_ATTR_MAX_RECV_IOV max_recv_iov, DAT_EP_FIELD_EP_ATTR_MAX_REQUEST_IOV max_request_iov,
        DAT_EP_FIELD_EP_ATTR_MAX_RDMA_READ_IN max_rdma_read_in, DAT_EP_FIELD_EP_ATTR_MAX_RDMA_READ_OUT max_rdma_read_out,
        DAT_EP_FIELD_EP_ATTR_MAX_RDMA_READ_IOV max_rdma_read_iov,
        DAT_EP_FIELD_EP_ATTR_MAX_RDMA_WRITE_IOV max_rdma_write_iov, DAT_EP_FIELD_EP_ATTR_SRQ_SOFT_HW srq_soft_hw
    }
    // SAFETY: the contract.
    unsafe { set_parts(&mut config, ep.instance(), mask, &given) }?;
    config.shape = shape_of(&attributes, ep.instance(), 3)?;
    ep.endpoint.modify(&config).blame(3)?;
    ep.details.lock().attributes = Echo(attributes);
    Ok(())
}

pub unsafe fn ep_query_func(ep: DAT_HANDLE, _mask: u64, param: *mut DAT_EP_PARAM) -> Result {
    // SAFETY: the contract.
    let (ep, out) = unsafe { (Ref::<Ep>::get(ep)?, Output::new(param, 3)?) };
    let (instance, status, config) = (ep.instance(), ep.endpoint.status()?, ep.endpoint.config()?);
    let ia_handle = instance.ia_handle();
    let mut details = ep.details.lock();
    // Consumers follow the pointer in any state, so with no peer it leads to zeros.
    details.peer = status.peer.map(|(address, _)| StableAddress::new(address, 0)).unwrap_or_default();
    let ipv4 = instance.adapter.address().socket(0).is_some_and(|socket| socket.is_ipv4());
    out.set(DAT_EP_PARAM {
        ia_handle,
        ep_state: ep_state(status.state),
        comm: DAT_COMM {
            domain: if ipv4 { libc::AF_INET } else { libc::AF_INET6 },
            r#type: if config.shape.datagram { libc::SOCK_DGRAM } else { libc::SOCK_STREAM },
            protocol: 0,
        },
        local_ia_address_ptr: instance.address.as_ptr(),
        local_port_qual: 0,
        remote_ia_address_ptr: details.peer.as_ptr(),
        remote_port_qual: status.peer.map_or(0, |(_, qualifier)| qualifier),
        pz_handle: from_context(config.zone.as_ref().map_or(0, Zone::context)),
        recv_evd_handle: evd_handle(config.recv_queue.as_ref()),
        request_evd_handle: evd_handle(config.request_queue.as_ref()),
        connect_evd_handle: evd_handle(config.connection_queue.as_ref()),
        srq_handle: from_context(config.shared_recv.as_ref().map_or(0, SharedRecvQueue::context)),
        ep_attr: details.attributes.0,
    });
    Ok(())
}

pub unsafe fn ep_get_status_func(
    ep: DAT_HANDLE,
    state: *mut DAT_EP_STATE,
    recv_idle: *mut DAT_BOOLEAN,
    request_idle: *mut DAT_BOOLEAN,
) -> Result {
    // SAFETY: the contract.
    unsafe {
        let status = Ref::<Ep>::get(ep)?.endpoint.status()?;
        offer(state, ep_state(status.state));
        offer(recv_idle, (status.receives == 0).into());
        offer(request_idle, (status.requests == 0).into());
    }
    Ok(())
}

/// Messages arrive in order, so the buffers of an endpoint span no more than their number.
pub unsafe fn ep_recv_query_func(ep: DAT_HANDLE, allocated: *mut DAT_COUNT, span: *mut DAT_COUNT) -> Result {
    // SAFETY: the contract.
    unsafe {
        let ep = Ref::<Ep>::get(ep)?;
        let shared = ep.endpoint.config()?.shared_recv.is_some();
        let buffers = if shared { DAT_VALUE_UNKNOWN } else { to_count(ep.endpoint.status()?.receives) };
        offer(allocated, buffers);
        offer(span, buffers);
    }
    Ok(())
}

/// These marks bound the buffers that hold unfinished messages. Messages arrive one at a time, so that is one at most.
pub unsafe fn ep_set_watermark_func(ep: DAT_HANDLE, soft: DAT_COUNT, hard: DAT_COUNT) -> Result {
    // SAFETY: the contract.
    let ep = unsafe { Ref::<Ep>::get(ep) }?;
    for (mark, position) in [(soft, 2), (hard, 3)] {
        if mark != DAT_WATERMARK_INFINITE && count(mark, position)? == 0 {
            return Err(Failure::unsupported("a high watermark of 0"));
        }
    }
    ep.details.lock().attributes.0.srq_soft_hw = soft;
    Ok(())
}

/// `position` is that of the timeout, which the size and the address of the private data follow.
unsafe fn connect(
    ep: &Ep,
    (address, qualifier): (Address, u64),
    (timeout, position): (DAT_TIMEOUT, u32),
    size: DAT_COUNT,
    data: *mut c_void,
) -> Result {
    if timeout == 0 {
        return Err(Failure::argument(position, "no connection can be made in no time"));
    }
    // SAFETY: the contract.
    let data = unsafe { private_data(size, data, position + 1) }?;
    match ep.endpoint.connect(address, qualifier, &data, arguments::timeout(timeout)) {
        Err(error @ Error::TooLarge { .. }) => Err(Failure::argument(position + 1, error)),
        started => Ok(started?),
    }
}

fn require_best_effort(qos: DAT_QOS) -> Result {
    if qos == DAT_QOS_BEST_EFFORT {
        Ok(())
    } else {
        Err(Failure::unsupported("any quality of service but best effort"))
    }
}

#[allow(clippy::too_many_arguments, reason = "the standard's signature")]
pub unsafe fn ep_connect_func(
    ep: DAT_HANDLE,
    address: DAT_IA_ADDRESS_PTR,
    qualifier: DAT_CONN_QUAL,
    timeout: DAT_TIMEOUT,
    size: DAT_COUNT,
    data: *mut c_void,
    qos: DAT_QOS,
    flags: DAT_CONNECT_FLAGS,
) -> Result {
    // SAFETY: the contract.
    unsafe {
        let ep = Ref::<Ep>::get(ep)?;
        let (address, _) = address::decode(address, ep.instance().adapter.address(), 2)?;
        require_best_effort(qos)?;
        if flags != DAT_CONNECT_DEFAULT_FLAG {
            return Err(Failure::unsupported("connections over several paths"));
        }
        connect(&ep, (address, qualifier), (timeout, 4), size, data)
    }
}

pub unsafe fn ep_dup_connect_func(
    ep: DAT_HANDLE,
    connected: DAT_HANDLE,
    timeout: DAT_TIMEOUT,
    size: DAT_COUNT,
    data: *mut c_void,
    qos: DAT_QOS,
) -> Result {
    // SAFETY: the contract.
    let ep = unsafe { Ref::<Ep>::get(ep) }?;
    // SAFETY: the contract.
    let model = unsafe { ep.instance().object::<Ep>(connected, DAT_INVALID_HANDLE_EP) }?.endpoint.status()?;
    let peer = model.peer.filter(|_| model.state == EpState::Connected);
    let peer = peer.ok_or(Error::WrongState { call: "duplicate its connection", state: model.state })?;
    require_best_effort(qos)?;
    // SAFETY: the contract.
    unsafe { connect(&ep, peer, (timeout, 3), size, data) }
}

pub unsafe fn ep_common_connect_func(
    ep: DAT_HANDLE,
    address: DAT_IA_ADDRESS_PTR,
    timeout: DAT_TIMEOUT,
    size: DAT_COUNT,
    data: *mut c_void,
) -> Result {
    // SAFETY: the contract.
    unsafe {
        let ep = Ref::<Ep>::get(ep)?;
        let (address, port) = address::decode_with_port(address, ep.instance().adapter.address(), 2)?;
        connect(&ep, (address, port.into()), (timeout, 3), size, data)
    }
}

pub unsafe fn ep_disconnect_func(ep: DAT_HANDLE, flags: DAT_CLOSE_FLAGS) -> Result {
    // SAFETY: the contract.
    unsafe { Ref::<Ep>::get(ep) }?.endpoint.disconnect(arguments::close(flags, 2)?).blame(2)
}

pub unsafe fn ep_reset_func(ep: DAT_HANDLE) -> Result {
    // SAFETY: the contract.
    Ok(unsafe { Ref::<Ep>::get(ep) }?.endpoint.reset()?)
}

pub unsafe fn ep_free_func(ep: DAT_HANDLE) -> Result {
    // SAFETY: the contract.
    let Some(ep) = unsafe { Ref::<Ep>::get_to_free(ep) }? else { return Ok(()) };
    retire_if_freed(&ep, ep.endpoint.free())
}
