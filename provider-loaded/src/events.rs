//! The adapter's thread: it turns connection events, requests and async errors into reports for the core.

use std::sync::Arc;
use std::time::Instant;

use dat_abi::*;
use dat_core::provider::End;

use crate::attributes::read_address;
use crate::datagram::take_attempt;
use crate::lanes::dequeue;
use crate::listener;
use crate::session::{Session, State};
use crate::table::{Handle, copy_list};

/// Returns when the next pass is due.
pub fn pass(session: &Arc<Session>) -> Option<Instant> {
    if let Ok(mut state) = session.lock() {
        // The CNO names only the first EVD that triggered it, so all are looked at, after it can trigger again.
        state.ia.rearm_cno();
        deliver(session, &mut state);
        let State { ia, queues, endpoints, .. } = &mut *state;
        queues.values_mut().for_each(|queue| queue.notify_if_due(ia, endpoints));
    }
    session.host.run(Instant::now())
}

/// Follows the freeing of an object. The library may reuse its handle, so no event that names it may be left.
pub fn forget_freed(session: &Arc<Session>, state: &mut State) {
    deliver(session, state);
}

/// The events that this takes have triggered the CNO, so a pass follows and runs the core, whichever thread calls it.
pub fn deliver(session: &Arc<Session>, state: &mut State) {
    // An error may only echo a connection's end. Taking errors first, and acting on them last, keeps that order.
    // SAFETY: the async EVD lasts as long as the adapter.
    let errors: Vec<_> = std::iter::from_fn(|| unsafe { dequeue(&state.ia, state.ia.async_evd) }).collect();
    let mut changes = Vec::new();
    state.connection_evds.dequeue(&state.ia, usize::MAX, |event| changes.push(*event));
    changes.iter().for_each(|event| on_connection(session, state, event));
    errors.iter().for_each(|event| on_async_error(session, state, event));
    // SAFETY: this EVD too lasts as long as the adapter, and all its events are arrivals.
    unsafe {
        while let Some(event) = dequeue(&state.ia, state.request_evd) {
            let datagram = event.event_number == DAT_IB_UD_CONNECTION_REQUEST_EVENT;
            listener::arrived(session, state, event.event_data.cr_arrival_event_data, datagram);
        }
    }
}

fn on_connection(session: &Session, state: &mut State, event: &DAT_EVENT) {
    // SAFETY: every member is plain data, and the event was zeroed before the library filled it in.
    let change = unsafe { event.event_data.connect_event_data };
    let handle = Handle(change.ep_handle);
    let Some(link) = state.endpoints.get_mut(&handle) else { return };
    // SAFETY: an event's data lives in its endpoint, which is live while listed.
    let data = unsafe { copy_list(change.private_data.cast::<u8>(), change.private_data_size) };
    if !link.datagram {
        match event.event_number {
            DAT_CONNECTION_EVENT_ESTABLISHED => link.established(&data),
            number => link.end(ending(number, data, link.accepted)),
        }
        return;
    }
    let mut extension = event.event_extension_data;
    // SAFETY: the field has room for an address of any family.
    let address = unsafe { read_address((&raw mut extension.remote_ah.ia_addr).cast(), session.attributes.address) };
    if event.event_number == DAT_IB_UD_CONNECTION_EVENT_ESTABLISHED {
        let passive = extension.r#type == DAT_IB_UD_PASSIVE_REMOTE_AH;
        if let Some(sink) = take_attempt(&mut link.attempts, Some(passive), address, &data) {
            sink.resolved(state.routes.add(handle, &extension.remote_ah), if passive { &[] } else { &data });
        }
    } else if let Some(sink) = take_attempt(&mut link.attempts, None, address, &data) {
        // The core would connect again after `NoListener`, and the attempt may be another than the one that failed.
        sink.ended(ending(event.event_number, data, !link.attempts.is_empty()));
    }
}

fn ending(number: DAT_EVENT_NUMBER, data: Vec<u8>, no_retry: bool) -> End {
    let cause = || format!("the provider library reported {}", event_name(number));
    match number {
        DAT_CONNECTION_EVENT_PEER_REJECTED | DAT_IB_UD_CONNECTION_REJECT_EVENT => {
            if listener::is_refusal(&data) {
                End::Refused
            } else {
                End::Rejected(data)
            }
        }
        DAT_CONNECTION_EVENT_NON_PEER_REJECTED | DAT_IB_UD_CONNECTION_ERROR_EVENT => {
            if no_retry {
                End::Refused
            } else {
                End::NoListener
            }
        }
        DAT_CONNECTION_EVENT_UNREACHABLE | DAT_CONNECTION_EVENT_TIMED_OUT => End::Unreachable(cause()),
        DAT_CONNECTION_EVENT_ACCEPT_COMPLETION_ERROR => End::AcceptFailed(cause()),
        DAT_CONNECTION_EVENT_DISCONNECTED => End::Disconnected,
        _ => End::Broken(cause()),
    }
}

fn on_async_error(session: &Session, state: &mut State, event: &DAT_EVENT) {
    // SAFETY: every member is plain data, and the event was zeroed before the library filled it in.
    let error = unsafe { event.event_data.asynch_error_event_data };
    let handle = Handle(error.dat_handle);
    let cause = format!("the provider library reported {}", event_name(event.event_number));
    if let Some(link) = state.endpoints.get_mut(&handle) {
        link.fault(cause);
    } else if let Some(sink) = state.shared_queues.get(&handle) {
        if error.reason == DAT_SRQ_LOW_WATERMARK_EVENT as DAT_COUNT { sink.low_watermark() } else { sink.broken(cause) }
    } else if event.event_number != DAT_ASYNC_ERROR_EP_BROKEN {
        // The original calls a new subnet manager catastrophic too, so connections are left to report their own end.
        session.host.disturbed(cause);
    }
}

fn event_name(number: DAT_EVENT_NUMBER) -> String {
    name_of(names::DAT_EVENT_NUMBER, number)
        .map_or_else(|| format!("event {number:#x}"), |name| name.to_string_lossy().into())
}
