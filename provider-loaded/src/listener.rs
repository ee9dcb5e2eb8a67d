//! Service points, and the requests that reach them.

use std::sync::Arc;

use dat_abi::*;
use dat_core::provider::{self, Incoming, ListenerSink};
use dat_core::{Error, ObjectKind, Result};

use crate::attributes::read_address;
use crate::session::{Free, Object, Session, State};
use crate::table::{self, Handle, Status, call, copy_list, lend, log_failure};

/// The table can only reject a request, so this private data stands for a request that was dropped unanswered.
const REFUSAL: &[u8] = b"\0udapl: unanswered";

struct Listener {
    _object: Object,
}

impl provider::Listener for Listener {}

pub struct Request {
    pub object: Object,
    pub data: Vec<u8>,
}

pub fn create(session: &Arc<Session>, qualifier: u64, sink: ListenerSink) -> Result<Box<dyn provider::Listener>> {
    let mut state = session.lock()?;
    let (ia, evd) = (&state.ia, state.request_evd.0);
    // SAFETY: the adapter and the EVD are live, and the new handle has this one owner.
    unsafe {
        let point = table::create(|point| {
            call!(ia.table, psp_create_func(ia.handle.0, qualifier, evd, DAT_PSP_CONSUMER_FLAG, point))
        })
        .map_err(|failure| match failure.kind() {
            DAT_CONN_QUAL_IN_USE | DAT_CONN_QUAL_UNAVAILABLE => Error::QualifierInUse(qualifier),
            _ => failure.into(),
        })?;
        state.listeners.insert(point, sink);
        let free: Free = |session, state, point| {
            state.listeners.remove(&point);
            call!(state.ia.table, psp_free_func(point.0))?;
            crate::events::forget_freed(session, state);
            Ok(())
        };
        Ok(Box::new(Listener { _object: Object::new(session, ObjectKind::Listener, point, free) }))
    }
}

/// Passes on a request, or refuses it if its listener has gone.
///
/// # Safety
///
/// The arrival has just been dequeued.
pub unsafe fn arrived(session: &Arc<Session>, state: &mut State, arrival: DAT_CR_ARRIVAL_EVENT_DATA, datagram: bool) {
    let (request, mut asked) = (Handle(arrival.cr_handle), DAT_CR_PARAM::default());
    // SAFETY: a request, and what its query points to, is live until it is answered. The new object owns it.
    unsafe {
        log_failure(call!(state.ia.table, cr_query_func(request.0, DAT_CR_FIELD_ALL, &mut asked)));
        let address = read_address(asked.remote_ia_address_ptr, session.attributes.address);
        let (Some(sink), Some(address)) = (state.listeners.get(&Handle(arrival.sp_handle)), address) else {
            return log_failure(refuse(session, state, request));
        };
        let data = copy_list(asked.private_data.cast::<u8>(), asked.private_data_size);
        let request =
            Request { object: Object::new(session, ObjectKind::ConnRequest, request, refuse), data: data.clone() };
        let mut incoming = Incoming::new(Box::new(request), address, &data);
        (incoming.port, incoming.datagram) = (asked.remote_port_qual, datagram);
        sink.request(incoming);
    }
}

/// Whether a rejection's private data, which the transport may have padded, is that of [`refuse`].
pub fn is_refusal(data: &[u8]) -> bool {
    data.starts_with(REFUSAL)
}

/// # Safety
///
/// The request is live.
unsafe fn refuse(session: &Arc<Session>, state: &mut State, request: Handle) -> Status {
    let fits = REFUSAL.len() <= session.attributes.limits.max_reject_data as usize;
    // SAFETY: the caller's promise.
    unsafe { reject(state, request, if fits { REFUSAL } else { &[] }) };
    // Whether a failure leaves the request live is not known, so it counts as freed either way.
    Ok(())
}

/// # Safety
///
/// The request is live.
unsafe fn reject(state: &State, request: Handle, data: &[u8]) {
    let (size, data) = lend(data);
    // SAFETY: the caller's promise; the library copies the data.
    log_failure(unsafe { call!(state.ia.table, cr_reject_func(request.0, size, data)) });
}

impl provider::Request for Request {
    fn reject(self: Box<Self>, private_data: &[u8]) {
        let Ok((state, request)) = self.object.lock() else { return };
        // SAFETY: the request is live.
        unsafe { reject(&state, request, private_data) };
        self.object.consumed(&state);
    }
}
