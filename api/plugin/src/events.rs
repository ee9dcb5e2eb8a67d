//! From the core's events to `DAT_EVENT`.

use std::mem::ManuallyDrop;
use std::ptr;

use dat_abi::*;
use dat_core::{
    AsyncError, AsyncKind, BindCompletion, Completion, ConnChange, ConnEvent, ConnRequest, DtoStatus, Endpoint,
    EpState, Event, Op,
};

use crate::address::{self, StableAddress};
use crate::arguments::{Output, to_count};
use crate::handle::{Ref, from_context};
use crate::objects::{Cr, Ep, Evd, StableData};
use crate::{calls, export};

/// Going field by field spares most completions the extension's 64 bytes.
#[inline(always)]
fn write_completion(evd: DAT_HANDLE, data: DAT_DTO_COMPLETION_EVENT_DATA, out: &Output<DAT_EVENT>) {
    let out = out.as_ptr();
    // SAFETY: an `Output` can be written.
    unsafe {
        (&raw mut (*out).event_number).write_unaligned(DAT_DTO_COMPLETION_EVENT);
        (&raw mut (*out).evd_handle).write_unaligned(evd);
        (&raw mut (*out).event_data.dto_completion_event_data).write_unaligned(data);
    }
}

#[inline(always)]
fn deliver_completion(evd: DAT_HANDLE, done: &Completion, out: &Output<DAT_EVENT>) {
    const _: () = assert!(
        Op::Send as DAT_DTOS == DAT_DTO_SEND
            && Op::Write as DAT_DTOS == DAT_DTO_RDMA_WRITE
            && Op::Read as DAT_DTOS == DAT_DTO_RDMA_READ
            && Op::Receive as DAT_DTOS == DAT_DTO_RECEIVE
    );
    match done.op as DAT_DTOS {
        operation @ ..=DAT_DTO_RECEIVE if done.invalidated.is_none() => {
            deliver_described(evd, done, (operation, None), out)
        }
        _ => deliver_described(evd, done, describe(done), out),
    }
}

#[inline(always)]
fn deliver_described(
    evd: DAT_HANDLE,
    done: &Completion,
    (operation, extension): (DAT_DTOS, Option<DAT_IB_EXT_TYPE>),
    out: &Output<DAT_EVENT>,
) {
    let data = DAT_DTO_COMPLETION_EVENT_DATA {
        ep_handle: from_context(done.endpoint.context),
        user_cookie: done.cookie,
        status: status(done.result),
        transfered_length: done.len as u32,
        operation,
        rmr_context: done.invalidated.unwrap_or(0),
    };
    write_completion(evd, data, out);
    if let Some(r#type) = extension {
        let (status, val) = (done.result.map_or(DAT_IB_OP_ERR, |()| DAT_OP_SUCCESS), done.immediate.unwrap_or(0));
        let out = out.as_ptr();
        // SAFETY: an `Output` can be written.
        unsafe {
            (&raw mut (*out).event_number).write_unaligned(DAT_IB_DTO_EVENT);
            (&raw mut (*out).event_extension_data).write_unaligned(DAT_IB_EXTENSION_EVENT_DATA {
                r#type,
                status,
                val,
                ..Default::default()
            });
        }
    }
}

/// A rarer operation, and its extension type if it has one.
#[inline(always)]
fn describe(done: &Completion) -> (DAT_DTOS, Option<DAT_IB_EXT_TYPE>) {
    match done.op {
        Op::Receive => (DAT_DTO_RECEIVE_WITH_INVALIDATE, None),
        Op::WriteWithImmediate => (DAT_IB_DTO_RDMA_WRITE_IMMED, Some(DAT_IB_RDMA_WRITE_IMMED)),
        Op::ReceiveImmediate => (DAT_IB_DTO_RECV_IMMED, Some(DAT_IB_RDMA_WRITE_IMMED_DATA)),
        Op::FetchAdd => (DAT_IB_DTO_FETCH_ADD, Some(DAT_IB_FETCH_AND_ADD)),
        Op::CompareSwap => (DAT_IB_DTO_CMP_SWAP, Some(DAT_IB_CMP_AND_SWAP)),
        Op::DatagramSend => (DAT_IB_DTO_SEND_UD, Some(DAT_IB_UD_SEND)),
        // It was posted by the standard call, and consumers look for its flush under the standard number.
        Op::DatagramReceive if done.result.is_err() => (DAT_DTO_RECEIVE, None),
        Op::DatagramReceive => (DAT_IB_DTO_RECV_UD, Some(DAT_IB_UD_RECV)),
        _ => (DAT_DTO_BIND_MW, None),
    }
}

#[inline(always)]
fn status(result: Result<(), DtoStatus>) -> DAT_DTO_COMPLETION_STATUS {
    result.map_or_else(failed_status, |()| DAT_DTO_SUCCESS)
}

#[cold]
fn failed_status(status: DtoStatus) -> DAT_DTO_COMPLETION_STATUS {
    match status {
        DtoStatus::Flushed => DAT_DTO_ERR_FLUSHED,
        DtoStatus::LocalLength => DAT_DTO_ERR_LOCAL_LENGTH,
        DtoStatus::LocalEndpoint => DAT_DTO_ERR_LOCAL_EP,
        DtoStatus::LocalProtection => DAT_DTO_ERR_LOCAL_PROTECTION,
        DtoStatus::BadResponse => DAT_DTO_ERR_BAD_RESPONSE,
        DtoStatus::RemoteAccess => DAT_DTO_ERR_REMOTE_ACCESS,
        DtoStatus::RemoteResponder => DAT_DTO_ERR_REMOTE_RESPONDER,
        DtoStatus::ReceiverNotReady => DAT_DTO_ERR_RECEIVER_NOT_READY,
        DtoStatus::BindFailed => DAT_RMR_OPERATION_FAILED,
        _ => DAT_DTO_ERR_TRANSPORT,
    }
}

/// Hands any event, taken from `evd`, to the consumer.
#[inline(always)]
pub fn deliver(evd: &Ref<Evd>, event: Event, target: &Output<DAT_EVENT>) {
    match event {
        Event::Completion(_) | Event::Bound(_) => deliver_work(evd.handle(), event, target),
        other => deliver_other(evd, other, target),
    }
}

/// The same for the end of posted work, which needs nothing of the EVD but its handle.
#[inline(always)]
pub fn deliver_work(evd: DAT_HANDLE, event: Event, target: &Output<DAT_EVENT>) {
    // C posts no buffers, so there is nothing to drop.
    match &*ManuallyDrop::new(event) {
        Event::Completion(done) => deliver_completion(evd, done, target),
        Event::Bound(bound) => deliver_bound(evd, bound, target),
        _ => unreachable!("no other event comes from an endpoint's ring"),
    }
}

#[inline(never)]
fn deliver_bound(evd: DAT_HANDLE, bound: &BindCompletion, target: &Output<DAT_EVENT>) {
    let mut out = DAT_EVENT { event_number: DAT_RMR_BIND_COMPLETION_EVENT, evd_handle: evd, ..Default::default() };
    out.event_data.rmr_completion_event_data = DAT_RMR_BIND_COMPLETION_EVENT_DATA {
        rmr_handle: from_context(bound.window.context),
        user_cookie: bound.cookie,
        status: status(bound.result),
    };
    target.set(out);
}

#[inline(never)]
fn deliver_other(evd: &Ref<Evd>, event: Event, target: &Output<DAT_EVENT>) {
    let mut out = DAT_EVENT { evd_handle: evd.handle(), ..Default::default() };
    match event {
        Event::Software(value) => {
            out.event_number = DAT_SOFTWARE_EVENT;
            out.event_data.software_event_data.pointer = ptr::with_exposed_provenance_mut(value as usize);
        }
        Event::Request(request) => arrival(evd, request, &mut out),
        Event::Connection(change) => connection(&change, &mut out),
        Event::Async(error) => {
            evd.instance().tally.add(DCNT_IA_ASYNC_ERROR);
            asynchronous(&error, &mut out);
        }
        other => {
            log::error!("C has no form for {other:?}");
            out.event_number = DAT_ASYNC_ERROR_PROVIDER_INTERNAL_ERROR;
        }
    }
    target.set(out);
}

fn arrival(evd: &Ref<Evd>, request: ConnRequest, out: &mut DAT_EVENT) {
    let instance = evd.instance();
    instance.tally.add(DCNT_IA_SP_CR);
    out.event_number = DAT_CONNECTION_REQUEST_EVENT;
    if request.is_datagram() {
        out.event_number = DAT_IB_UD_CONNECTION_REQUEST_EVENT;
        out.event_extension_data.r#type = DAT_IB_UD_CONNECT_REQUEST;
    }
    let listener = instance.listeners.lock().borrow().get(&request.listener().id).copied();
    let endpoint = request.endpoint().map(|endpoint| {
        let made = endpoint.state() == EpState::TentativePending;
        if made {
            calls::publish_ep(instance, endpoint.clone(), calls::default_attributes(instance, request.is_datagram()));
        }
        (endpoint, made)
    });
    let ((peer, port), conn_qual) = (request.peer(), request.qualifier());
    let cr = Cr {
        address: StableAddress::new(peer, port as u16),
        data: StableData::new(request.private_data()),
        endpoint,
        request,
    };
    out.event_data.cr_arrival_event_data = DAT_CR_ARRIVAL_EVENT_DATA {
        sp_handle: from_context(listener.unwrap_or(0)),
        local_ia_address_ptr: instance.address.as_ptr(),
        conn_qual,
        cr_handle: Ref::publish(instance, cr).handle(),
        truncate_flag: DAT_FALSE,
    };
}

/// The handle of an endpoint, unless the consumer has freed it.
pub fn ep_of(endpoint: &Endpoint) -> Option<Ref<Ep>> {
    // SAFETY: only `publish_ep` sets an endpoint's context.
    unsafe { Ref::<Ep>::from_context(endpoint.context()) }.filter(|ep| ep.endpoint == *endpoint)
}

fn connection(event: &ConnEvent, out: &mut DAT_EVENT) {
    let ep_handle = from_context(event.endpoint.context);
    out.event_number = match event.change {
        ConnChange::Established => DAT_CONNECTION_EVENT_ESTABLISHED,
        ConnChange::PeerRejected => DAT_CONNECTION_EVENT_PEER_REJECTED,
        ConnChange::NonPeerRejected => DAT_CONNECTION_EVENT_NON_PEER_REJECTED,
        ConnChange::Unreachable => DAT_CONNECTION_EVENT_UNREACHABLE,
        ConnChange::TimedOut => DAT_CONNECTION_EVENT_TIMED_OUT,
        ConnChange::AcceptFailed => DAT_CONNECTION_EVENT_ACCEPT_COMPLETION_ERROR,
        ConnChange::Disconnected => DAT_CONNECTION_EVENT_DISCONNECTED,
        _ => DAT_CONNECTION_EVENT_BROKEN,
    };
    if !matches!(event.change, ConnChange::Established | ConnChange::Disconnected) {
        let name = name_of(names::DAT_EVENT_NUMBER, out.event_number).unwrap_or_default().to_string_lossy();
        log::warn!("{name} on EP {ep_handle:p}: {}", event.cause);
    }
    let mut data = DAT_CONNECTION_EVENT_DATA { ep_handle, ..Default::default() };
    // SAFETY: only `publish_ep` sets an endpoint's context.
    let ep = unsafe { Ref::<Ep>::from_context(event.endpoint.context) };
    // Private data lives in the endpoint, so it has gone if that has.
    if let Some(ep) = ep.filter(|ep| ep.endpoint.id() == event.endpoint.id) {
        let mut details = ep.details.lock();
        data.private_data_size = to_count(event.private_data.len());
        if event.datagram.is_some() {
            let stable = StableData::new(&event.private_data);
            data.private_data = stable.as_ptr();
            out.event_extension_data.context = stable.as_ptr().addr() as u64;
            details.links.insert(out.event_extension_data.context, stable);
        } else if matches!(event.change, ConnChange::Established | ConnChange::PeerRejected) {
            details.data.fill(&event.private_data);
            data.private_data = details.data.as_ptr();
        }
        if details.attributes.0.service_type == DAT_IB_SERVICE_TYPE_UD {
            datagram_connection(event, out);
        }
    }
    out.event_data.connect_event_data = data;
}

fn datagram_connection(event: &ConnEvent, out: &mut DAT_EVENT) {
    let extension = &mut out.event_extension_data;
    (out.event_number, extension.r#type, extension.status) = match (&event.datagram, event.change) {
        (Some(link), _) => {
            extension.remote_ah = DAT_IB_ADDR_HANDLE {
                ah: ptr::without_provenance_mut(link.peer.route as usize),
                qpn: link.peer.queue_pair,
                ia_addr: address::encode(link.address, 0),
            };
            let side = if link.passive { DAT_IB_UD_PASSIVE_REMOTE_AH } else { DAT_IB_UD_REMOTE_AH };
            (DAT_IB_UD_CONNECTION_EVENT_ESTABLISHED, side, DAT_OP_SUCCESS)
        }
        (_, ConnChange::PeerRejected) => (DAT_IB_UD_CONNECTION_REJECT_EVENT, DAT_IB_UD_CONNECT_REJECT, DAT_IB_OP_ERR),
        _ => (DAT_IB_UD_CONNECTION_ERROR_EVENT, DAT_IB_UD_CONNECT_ERROR, DAT_IB_OP_ERR),
    };
}

fn asynchronous(error: &AsyncError, out: &mut DAT_EVENT) {
    let object = from_context(error.object.context);
    let ia = export::consumers_handle(from_context(error.adapter.context));
    let (number, dat_handle, reason) = match error.kind {
        AsyncKind::Overflow => (DAT_ASYNC_ERROR_EVD_OVERFLOW, ia, DAT_EVD_OVERFLOW_ERROR),
        AsyncKind::EndpointBroken => (DAT_ASYNC_ERROR_EP_BROKEN, object, DAT_EP_TRANSFER_TO_ERROR),
        AsyncKind::EndpointReleased => (DAT_ASYNC_ERROR_EP_BROKEN, object, DAT_EP_OTHER_ERROR),
        // The standard has no event number for a shared queue. The original reports such events under its endpoints'.
        AsyncKind::SharedQueueBroken => (DAT_ASYNC_ERROR_EP_BROKEN, object, DAT_SRQ_TRANSFER_TO_ERROR),
        AsyncKind::LowWatermark => (DAT_ASYNC_ERROR_EP_BROKEN, object, DAT_SRQ_LOW_WATERMARK_EVENT),
        AsyncKind::AdapterCatastrophic => (DAT_ASYNC_ERROR_IA_CATASTROPHIC, ia, DAT_IA_CATASTROPHIC_ERROR),
        _ => (DAT_ASYNC_ERROR_PROVIDER_INTERNAL_ERROR, ia, DAT_IA_OTHER_ERROR),
    };
    out.event_number = number;
    out.event_data.asynch_error_event_data = DAT_ASYNCH_ERROR_EVENT_DATA { dat_handle, reason: to_count(reason) };
}
