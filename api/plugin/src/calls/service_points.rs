//! Service points, and the connection requests that reach them.

use std::ffi::c_void;

use dat_abi::*;
use dat_core::{Error, EventQueue, Listener, Streams};

use super::dispatchers::{evd_handle, queue_for};
use super::retire_if_freed;
use crate::address::{self, StableAddress};
use crate::arguments::{Output, input, private_data, to_count};
use crate::events::ep_of;
use crate::failure::{Blame, Failure, Result};
use crate::handle::{Kind, Ref, from_context};
use crate::objects::{Cr, Csp, Ep, Ia, Psp, Rsp};

/// Starts a listener with `listen`, and gives it the handle of the service point that `wrap` makes of it.
unsafe fn publish<T: Kind>(
    ia: &Ref<Ia>,
    evd: DAT_HANDLE,
    listen: impl FnOnce(&EventQueue) -> Result<Listener>,
    wrap: impl FnOnce(Listener) -> T,
) -> Result<Ref<T>> {
    // SAFETY: the contract.
    let queue = unsafe { queue_for(ia.instance(), evd, Streams::REQUESTS, DAT_INVALID_HANDLE_EVD_CR) }?;
    let listeners = ia.instance().listeners.lock();
    let listener = listen(&queue.ok_or(Error::NeedsQueue(Streams::REQUESTS))?)?;
    let id = listener.id();
    let point = Ref::publish(ia.instance(), wrap(listener));
    listeners.borrow_mut().insert(id, point.context());
    Ok(point)
}

fn free<T: Kind>(point: &Ref<T>, listener: &Listener) -> Result {
    let freed = listener.free();
    point.instance().listeners.lock().borrow_mut().remove(&listener.id());
    retire_if_freed(point, freed)
}

unsafe fn create_public(
    ia: &Ref<Ia>,
    qualifier: Option<u64>,
    evd: DAT_HANDLE,
    flags: DAT_PSP_FLAGS,
) -> Result<Ref<Psp>> {
    let adapter = &ia.instance().adapter;
    let listen = |queue: &EventQueue| match flags {
        DAT_PSP_CONSUMER_FLAG => adapter.listen(qualifier, queue).blame(2),
        DAT_PSP_PROVIDER_FLAG => adapter.listen_with_endpoints(qualifier, queue).blame(2),
        _ => Err(Failure::argument(4, format_args!("{flags:#x} is no DAT_PSP_ flag"))),
    };
    // SAFETY: the contract.
    unsafe { publish(ia, evd, listen, |listener| Psp { listener, flags }) }
}

pub unsafe fn psp_create_func(
    ia: DAT_HANDLE,
    qualifier: DAT_CONN_QUAL,
    evd: DAT_HANDLE,
    flags: DAT_PSP_FLAGS,
    psp: *mut DAT_HANDLE,
) -> Result {
    // SAFETY: the contract.
    unsafe {
        let (ia, out) = (Ref::<Ia>::get(ia)?, Output::new(psp, 5)?);
        out.set(create_public(&ia, Some(qualifier), evd, flags)?.handle());
    }
    Ok(())
}

pub unsafe fn psp_create_any_func(
    ia: DAT_HANDLE,
    qualifier: *mut DAT_CONN_QUAL,
    evd: DAT_HANDLE,
    flags: DAT_PSP_FLAGS,
    psp: *mut DAT_HANDLE,
) -> Result {
    // SAFETY: the contract.
    let (ia, qualifier, out) = unsafe { (Ref::<Ia>::get(ia)?, Output::new(qualifier, 2)?, Output::new(psp, 5)?) };
    // SAFETY: the contract.
    let psp = unsafe { create_public(&ia, None, evd, flags) }?;
    ia.instance().tally.add(DCNT_IA_PSP_CREATE_ANY);
    qualifier.set(psp.listener.qualifier());
    out.set(psp.handle());
    Ok(())
}

pub unsafe fn psp_query_func(psp: DAT_HANDLE, _mask: DAT_PSP_PARAM_MASK, param: *mut DAT_PSP_PARAM) -> Result {
    // SAFETY: the contract.
    let (psp, out) = unsafe { (Ref::<Psp>::get(psp)?, Output::new(param, 3)?) };
    out.set(DAT_PSP_PARAM {
        ia_handle: psp.instance().ia_handle(),
        conn_qual: psp.listener.qualifier(),
        evd_handle: evd_handle(Some(&psp.listener.queue()?)),
        psp_flags: psp.flags,
    });
    Ok(())
}

pub unsafe fn psp_free_func(psp: DAT_HANDLE) -> Result {
    // SAFETY: the contract.
    let Some(psp) = unsafe { Ref::<Psp>::get_to_free(psp) }? else { return Ok(()) };
    free(&psp, &psp.listener)
}

pub unsafe fn rsp_create_func(
    ia: DAT_HANDLE,
    qualifier: DAT_CONN_QUAL,
    ep: DAT_HANDLE,
    evd: DAT_HANDLE,
    rsp: *mut DAT_HANDLE,
) -> Result {
    // SAFETY: the contract.
    unsafe {
        let (ia, out) = (Ref::<Ia>::get(ia)?, Output::new(rsp, 5)?);
        let ep = ia.instance().object::<Ep>(ep, DAT_INVALID_HANDLE_EP)?;
        let listen = |queue: &EventQueue| ia.instance().adapter.listen_once(qualifier, &ep.endpoint, queue).blame(2);
        out.set(publish(&ia, evd, listen, |listener| Rsp { listener, ep: ep.context() })?.handle());
    }
    Ok(())
}

pub unsafe fn rsp_query_func(rsp: DAT_HANDLE, _mask: DAT_RSP_PARAM_MASK, param: *mut DAT_RSP_PARAM) -> Result {
    // SAFETY: the contract.
    let (rsp, out) = unsafe { (Ref::<Rsp>::get(rsp)?, Output::new(param, 3)?) };
    out.set(DAT_RSP_PARAM {
        ia_handle: rsp.instance().ia_handle(),
        conn_qual: rsp.listener.qualifier(),
        evd_handle: evd_handle(Some(&rsp.listener.queue()?)),
        ep_handle: from_context(rsp.ep),
    });
    Ok(())
}

pub unsafe fn rsp_free_func(rsp: DAT_HANDLE) -> Result {
    // SAFETY: the contract.
    let Some(rsp) = unsafe { Ref::<Rsp>::get_to_free(rsp) }? else { return Ok(()) };
    free(&rsp, &rsp.listener)
}

/// A common service point is a public one whose qualifier is the port of a socket address.
pub unsafe fn csp_create_func(
    ia: DAT_HANDLE,
    comm: *mut DAT_COMM,
    address: DAT_IA_ADDRESS_PTR,
    evd: DAT_HANDLE,
    csp: *mut DAT_HANDLE,
) -> Result {
    // SAFETY: the contract.
    let (ia, comm, out) = unsafe { (Ref::<Ia>::get(ia)?, input(comm, 2)?, Output::new(csp, 5)?) };
    let (adapter, own) = (&ia.instance().adapter, ia.instance().adapter.address());
    if ![libc::AF_INET, libc::AF_INET6].contains(&comm.domain) || comm.r#type != libc::SOCK_STREAM {
        let cause = "a common service point takes SOCK_STREAM over AF_INET or AF_INET6";
        return Err(Failure::new(DAT_COMM_NOT_SUPPORTED, DAT_NO_SUBTYPE, cause));
    }
    // SAFETY: the contract.
    let (address, port) = unsafe { address::decode_with_port(address, own, 3) }?;
    if address != own && !address.socket(0).is_some_and(|socket| socket.ip().is_unspecified()) {
        return Err(Error::InvalidAddress(format!("this adapter listens at {own}, not {address}")).into());
    }
    let listen = |queue: &EventQueue| match adapter.listen((port != 0).then_some(port.into()), queue) {
        Err(error @ Error::QualifierInUse(_)) => Err(Failure::new(DAT_PORT_IN_USE, DAT_NO_SUBTYPE, error)),
        listening => listening.blame(3),
    };
    let wrap = |listener: Listener| Csp {
        address: StableAddress::new(own, listener.qualifier() as u16),
        comm: comm.into(),
        listener,
    };
    // SAFETY: the contract.
    out.set(unsafe { publish(&ia, evd, listen, wrap) }?.handle());
    Ok(())
}

pub unsafe fn csp_query_func(csp: DAT_HANDLE, _mask: DAT_CSP_PARAM_MASK, param: *mut DAT_CSP_PARAM) -> Result {
    // SAFETY: the contract.
    let (csp, out) = unsafe { (Ref::<Csp>::get(csp)?, Output::new(param, 3)?) };
    out.set(DAT_CSP_PARAM {
        ia_handle: csp.instance().ia_handle(),
        comm: csp.comm.data_ptr(),
        address_ptr: csp.address.as_ptr(),
        evd_handle: evd_handle(Some(&csp.listener.queue()?)),
    });
    Ok(())
}

pub unsafe fn csp_free_func(csp: DAT_HANDLE) -> Result {
    // SAFETY: the contract.
    let Some(csp) = unsafe { Ref::<Csp>::get_to_free(csp) }? else { return Ok(()) };
    free(&csp, &csp.listener)
}

pub unsafe fn cr_query_func(cr: DAT_HANDLE, _mask: DAT_CR_PARAM_MASK, param: *mut DAT_CR_PARAM) -> Result {
    // SAFETY: the contract.
    let (cr, out) = unsafe { (Ref::<Cr>::get(cr)?, Output::new(param, 3)?) };
    out.set(DAT_CR_PARAM {
        remote_ia_address_ptr: cr.address.as_ptr(),
        remote_port_qual: cr.request.peer().1,
        private_data_size: to_count(cr.request.private_data().len()),
        private_data: cr.data.as_ptr(),
        local_ep_handle: from_context(cr.endpoint.as_ref().map_or(0, |(endpoint, _)| endpoint.context())),
    });
    Ok(())
}

pub unsafe fn cr_accept_func(cr: DAT_HANDLE, ep: DAT_HANDLE, size: DAT_COUNT, data: *mut c_void) -> Result {
    // SAFETY: the contract.
    let (cr, data) = unsafe { (Ref::<Cr>::get(cr)?, private_data(size, data, 3)?) };
    // SAFETY: the contract.
    let given = unsafe { cr.instance().optional::<Ep>(ep, DAT_INVALID_HANDLE_EP) }?;
    let endpoint = match (given.as_ref().map(|ep| &ep.endpoint), &cr.endpoint) {
        (Some(given), None) => given,
        (given, Some((own, _))) if given.is_none_or(|given| given == own) => own,
        _ => {
            let cause = "name an endpoint if the request came without one, and no other if it came with one";
            return Err(Failure::new(DAT_INVALID_HANDLE, DAT_INVALID_HANDLE_EP, cause));
        }
    };
    match cr.request.accept(endpoint, &data) {
        Err(error @ Error::TooLarge { .. }) => Err(Failure::argument(3, error)),
        accepted => accepted.blame(2),
    }?;
    cr.instance().tally.add(DCNT_IA_SP_CR_ACCEPTED);
    cr.retire();
    Ok(())
}

/// Retires a request that was not accepted, with the endpoint that was made for it.
fn retire_unaccepted(cr: &Ref<Cr>) {
    if let Some(ep) = cr.endpoint.as_ref().filter(|(_, made)| *made).and_then(|(endpoint, _)| ep_of(endpoint)) {
        ep.retire();
    }
    cr.retire();
}

pub unsafe fn cr_reject_func(cr: DAT_HANDLE, size: DAT_COUNT, data: *mut c_void) -> Result {
    // SAFETY: the contract.
    let (cr, data) = unsafe { (Ref::<Cr>::get(cr)?, private_data(size, data, 2)?) };
    cr.request.reject(&data).blame(2)?;
    cr.instance().tally.add(DCNT_IA_SP_CR_REJECTED);
    retire_unaccepted(&cr);
    Ok(())
}

pub unsafe fn cr_handoff_func(cr: DAT_HANDLE, qualifier: DAT_CONN_QUAL) -> Result {
    // SAFETY: the contract.
    let cr = unsafe { Ref::<Cr>::get(cr) }?;
    let handed = cr.request.hand_off(qualifier);
    // A full queue refuses the request, which is as final as passing it on.
    if matches!(handed, Ok(()) | Err(Error::EventQueueFull { .. })) {
        retire_unaccepted(&cr);
    }
    handed.blame(2)
}
