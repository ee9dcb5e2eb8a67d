//! Consumer notification objects.

use std::ffi::c_int;
use std::os::fd::AsRawFd;

use dat_abi::*;
use dat_core::{Error, EventQueue, Notifier};

use super::dispatchers::{evd_handle, interrupted_wait};
use super::retire_if_freed;
use crate::arguments::{self, Output};
use crate::failure::{Failure, Result};
use crate::handle::Ref;
use crate::objects::{Cno, Echo, Ia};

fn publish(ia: &Ref<Ia>, notifier: Notifier, descriptor: Option<c_int>) -> Ref<Cno> {
    let cno = Ref::publish(ia.instance(), Cno { notifier, descriptor, agent: Default::default() });
    cno.notifier.set_context(cno.context());
    cno
}

fn set_agent(cno: &Cno, agent: DAT_OS_WAIT_PROXY_AGENT) -> Result {
    let agent = Echo(agent);
    let mut current = cno.agent.lock();
    match agent.0.proxy_agent_func {
        Some(function) => cno.notifier.set_agent(move |queue| call_agent(function, agent, &queue))?,
        None => cno.notifier.clear_agent()?,
    }
    *current = agent;
    Ok(())
}

fn call_agent(function: DAT_AGENT_FUNC, agent: Echo<DAT_OS_WAIT_PROXY_AGENT>, queue: &EventQueue) {
    // SAFETY: the consumer gave this function and its data to be called so, on any thread.
    unsafe { function(agent.0.instance_data, evd_handle(Some(queue))) }
}

pub unsafe fn cno_create_func(ia: DAT_HANDLE, agent: DAT_OS_WAIT_PROXY_AGENT, cno: *mut DAT_HANDLE) -> Result {
    // SAFETY: the contract.
    let (ia, out) = unsafe { (Ref::<Ia>::get(ia)?, Output::new(cno, 3)?) };
    let cno = publish(&ia, ia.instance().adapter.create_notifier()?, None);
    out.set(cno.handle());
    set_agent(&cno, agent)
}

pub unsafe fn cno_fd_create_func(ia: DAT_HANDLE, descriptor: *mut c_int, cno: *mut DAT_HANDLE) -> Result {
    // SAFETY: the contract.
    let (ia, descriptor_out, out) = unsafe { (Ref::<Ia>::get(ia)?, Output::new(descriptor, 2)?, Output::new(cno, 3)?) };
    let notifier = ia.instance().adapter.create_notifier()?;
    let descriptor = notifier.descriptor()?.as_raw_fd();
    descriptor_out.set(descriptor);
    out.set(publish(&ia, notifier, Some(descriptor)).handle());
    Ok(())
}

pub unsafe fn cno_modify_agent_func(cno: DAT_HANDLE, agent: DAT_OS_WAIT_PROXY_AGENT) -> Result {
    // SAFETY: the contract.
    set_agent(&*unsafe { Ref::<Cno>::get(cno) }?, agent)
}

pub unsafe fn cno_query_func(cno: DAT_HANDLE, _mask: DAT_CNO_PARAM_MASK, param: *mut DAT_CNO_PARAM) -> Result {
    // SAFETY: the contract.
    let (cno, out) = unsafe { (Ref::<Cno>::get(cno)?, Output::new(param, 3)?) };
    let mut param = DAT_CNO_PARAM { ia_handle: cno.instance().ia_handle(), ..Default::default() };
    if let Some(descriptor) = cno.descriptor {
        param.proxy_type = DAT_PROXY_TYPE_FD;
        param.proxy.fd = descriptor;
    } else if cno.notifier.has_agent() {
        param.proxy_type = DAT_PROXY_TYPE_AGENT;
        param.proxy.agent = cno.agent.lock().0;
    }
    out.set(param);
    Ok(())
}

fn not_triggered() -> Failure {
    Failure::routine(dat_error(DAT_QUEUE_EMPTY, DAT_NO_SUBTYPE))
}

pub unsafe fn cno_wait_func(cno: DAT_HANDLE, timeout: DAT_TIMEOUT, evd: *mut DAT_HANDLE) -> Result {
    // SAFETY: the contract.
    let (cno, out) = unsafe { (Ref::<Cno>::get(cno)?, Output::new(evd, 3)?) };
    let woken = cno.notifier.wait(arguments::timeout(timeout));
    out.set(evd_handle(woken.as_ref().ok().and_then(Option::as_ref)));
    match woken {
        Ok(_) => Ok(()),
        Err(Error::TimedOut) => Err(not_triggered()),
        Err(error) => Err(interrupted_wait(error)),
    }
}

pub unsafe fn cno_trigger_func(cno: DAT_HANDLE, evd: *mut DAT_HANDLE) -> Result {
    // SAFETY: the contract.
    let (cno, out) = unsafe { (Ref::<Cno>::get(cno)?, Output::new(evd, 2)?) };
    let queue = cno.notifier.take()?;
    out.set(evd_handle(queue.as_ref()));
    queue.map(drop).ok_or_else(not_triggered)
}

pub unsafe fn cno_free_func(cno: DAT_HANDLE) -> Result {
    // SAFETY: the contract.
    let Some(cno) = unsafe { Ref::<Cno>::get_to_free(cno) }? else { return Ok(()) };
    retire_if_freed(&cno, cno.notifier.free())
}
