//! Event dispatchers.

use std::sync::Arc;

use dat_abi::*;
use dat_core::{Error, EventQueue, Streams};

use super::retire_if_freed;
use crate::arguments::{self, Output, count, to_count};
use crate::events;
use crate::failure::{Blame, Failure, Result};
use crate::handle::{Ref, Unpinned, from_context};
use crate::instance::Instance;
use crate::objects::{Cno, Evd, Ia};

const STREAMS: [(DAT_EVD_FLAGS, Streams); 5] = [
    (DAT_EVD_SOFTWARE_FLAG, Streams::SOFTWARE),
    (DAT_EVD_CR_FLAG, Streams::REQUESTS),
    (DAT_EVD_DTO_FLAG | DAT_EVD_RMR_BIND_FLAG | DAT_IB_EVD_EXTENSION_FLAG, Streams::COMPLETIONS),
    (DAT_EVD_CONNECTION_FLAG, Streams::CONNECTIONS),
    (DAT_EVD_ASYNC_FLAG, Streams::ASYNC),
];

fn streams(flags: DAT_EVD_FLAGS) -> Result<Streams> {
    if flags == 0 || STREAMS.iter().fold(flags, |rest, (known, _)| rest & !known) != 0 {
        return Err(Failure::argument(4, format_args!("{flags:#x} is not a set of DAT_EVD_ flags")));
    }
    Ok(STREAMS.into_iter().filter(|(known, _)| flags & known != 0).map(|(_, stream)| stream).collect())
}

/// The queue of an EVD that is an argument, which must take `stream` if it is not null.
pub(super) unsafe fn queue_for(
    instance: &Arc<Instance>,
    evd: DAT_HANDLE,
    stream: Streams,
    subtype: DAT_RETURN_SUBTYPE,
) -> Result<Option<EventQueue>> {
    // SAFETY: the contract.
    let evd = unsafe {
        match stream {
            // Programs gather the connection events of several adapters on one EVD, which the original allows.
            Streams::CONNECTIONS if !evd.is_null() => Some(instance.sibling::<Evd>(evd, subtype)?),
            _ => instance.optional::<Evd>(evd, subtype)?,
        }
    };
    match evd {
        Some(evd) if !evd.queue.streams().contains(stream) => {
            Err(Failure::new(DAT_INVALID_HANDLE, subtype, Error::NeedsQueue(stream)))
        }
        evd => Ok(evd.map(|evd| evd.queue.clone())),
    }
}

pub(super) fn evd_handle(queue: Option<&EventQueue>) -> DAT_HANDLE {
    from_context(queue.map_or(0, EventQueue::context))
}

pub unsafe fn evd_create_func(
    ia: DAT_HANDLE,
    length: DAT_COUNT,
    cno: DAT_HANDLE,
    flags: DAT_EVD_FLAGS,
    evd: *mut DAT_HANDLE,
) -> Result {
    // SAFETY: the contract.
    let (ia, out) = unsafe { (Ref::<Ia>::get(ia)?, Output::new(evd, 5)?) };
    // SAFETY: the contract.
    let cno = unsafe { ia.instance().optional::<Cno>(cno, DAT_INVALID_HANDLE_CNO) }?;
    let queue = match ia.instance().adapter.create_queue_for(streams(flags)?, count(length, 2)?) {
        Err(error @ Error::TooLarge { .. }) => Err(Failure::new(DAT_INSUFFICIENT_RESOURCES, DAT_RESOURCE_TEVD, error)),
        created => created.blame(2),
    }?;
    queue.set_notifier(cno.as_ref().map(|cno| &cno.notifier))?;
    out.set(publish_evd(ia.instance(), Evd::new(queue, flags)).handle());
    Ok(())
}

pub(super) fn publish_evd(instance: &Arc<Instance>, evd: Evd) -> Ref<Evd> {
    let evd = Ref::publish(instance, evd);
    evd.queue.set_context(evd.context());
    evd.unpinned().set_queue(evd.queue.dequeuer(), evd.empty_code());
    evd
}

#[inline(always)]
pub unsafe fn evd_dequeue_func(evd: DAT_HANDLE, event: *mut DAT_EVENT) -> Result {
    // SAFETY: the contract.
    if let Some(slot) = unsafe { Unpinned::of(evd) }
        // SAFETY: the contract.
        && let Some(out) = unsafe { Output::unless_null(event) }
        && let Some(found) = slot.dequeuer().dequeue_with(
            evd.addr() as u64,
            #[inline(always)]
            |event| events::deliver_work(evd, event, &out),
        )
    {
        return Failure::unless_success(slot.count_dequeue(found.is_some()));
    }
    // SAFETY: the contract.
    unsafe { dequeue_pinned(evd, event) }
}

#[inline(never)]
unsafe fn dequeue_pinned(evd: DAT_HANDLE, event: *mut DAT_EVENT) -> Result {
    // SAFETY: the contract.
    let (evd, out) = unsafe { (Ref::<Evd>::get(evd)?, Output::new(event, 2)?) };
    let found = evd.queue.try_next()?.map(|event| events::deliver(&evd, event, &out));
    Failure::unless_success(evd.unpinned().count_dequeue(found.is_some()))
}

#[inline(always)]
pub unsafe fn evd_wait_func(
    evd: DAT_HANDLE,
    timeout: DAT_TIMEOUT,
    threshold: DAT_COUNT,
    event: *mut DAT_EVENT,
    more: *mut DAT_COUNT,
) -> Result {
    // SAFETY: the contract.
    let (evd, out, more) = unsafe { (Ref::<Evd>::get(evd)?, Output::new(event, 4)?, Output::new(more, 5)?) };
    evd.waits.add();
    match evd.queue.wait_for(count(threshold, 3)?, arguments::timeout(timeout)) {
        Ok((event, left)) => {
            events::deliver(&evd, event, &out);
            more.set(to_count(left));
            Ok(())
        }
        Err(Error::TimedOut) => {
            more.set(evd.queue.status().map_or(0, |status| to_count(status.queued)));
            Err(Failure::routine(dat_error(DAT_TIMEOUT_EXPIRED, DAT_NO_SUBTYPE)))
        }
        Err(error) => Err(interrupted_wait(error)),
    }
}

#[cold]
pub(super) fn interrupted_wait(error: Error) -> Failure {
    match error {
        Error::Freed(_) | Error::AdapterFailed(_) => Failure::new(DAT_ABORT, DAT_NO_SUBTYPE, error),
        Error::Invalid { .. } | Error::TooLarge { .. } => Failure::argument(3, error),
        _ => error.into(),
    }
}

pub unsafe fn evd_post_se_func(evd: DAT_HANDLE, event: *const DAT_EVENT) -> Result {
    // SAFETY: the contract.
    let evd = unsafe { Ref::<Evd>::get(evd) }?;
    if evd.flags & DAT_EVD_SOFTWARE_FLAG == 0 {
        return Err(Failure::argument(1, "the EVD was made without DAT_EVD_SOFTWARE_FLAG"));
    }
    // SAFETY: the contract. Consumers set these two fields alone, so no other is read.
    let pointer = unsafe {
        if event.is_null() || (&raw const (*event).event_number).read_unaligned() != DAT_SOFTWARE_EVENT {
            return Err(Failure::argument(2, "the event is not a DAT_SOFTWARE_EVENT"));
        }
        (&raw const (*event).event_data.software_event_data.pointer).read_unaligned()
    };
    Ok(evd.queue.post(pointer.expose_provenance() as u64)?)
}

pub unsafe fn evd_query_func(evd: DAT_HANDLE, _mask: DAT_EVD_PARAM_MASK, param: *mut DAT_EVD_PARAM) -> Result {
    // SAFETY: the contract.
    let (evd, out) = unsafe { (Ref::<Evd>::get(evd)?, Output::new(param, 3)?) };
    let status = evd.queue.status()?;
    let enabled = if status.enabled { DAT_EVD_STATE_ENABLED } else { DAT_EVD_STATE_DISABLED };
    let waitable = if status.waitable { DAT_EVD_STATE_WAITABLE } else { DAT_EVD_STATE_UNWAITABLE };
    out.set(DAT_EVD_PARAM {
        ia_handle: evd.instance().ia_handle(),
        evd_qlen: to_count(status.capacity),
        evd_state: enabled | waitable,
        cno_handle: from_context(status.notifier.map_or(0, |notifier| notifier.context())),
        evd_flags: evd.flags,
    });
    Ok(())
}

pub unsafe fn evd_modify_cno_func(evd: DAT_HANDLE, cno: DAT_HANDLE) -> Result {
    // SAFETY: the contract.
    let evd = unsafe { Ref::<Evd>::get(evd) }?;
    // SAFETY: the contract.
    let cno = unsafe { evd.instance().optional::<Cno>(cno, DAT_INVALID_HANDLE_CNO) }?;
    Ok(evd.queue.set_notifier(cno.as_ref().map(|cno| &cno.notifier))?)
}

pub unsafe fn evd_resize_func(evd: DAT_HANDLE, length: DAT_COUNT) -> Result {
    // SAFETY: the contract.
    unsafe { Ref::<Evd>::get(evd) }?.queue.resize(count(length, 2)?).blame(2)
}

pub unsafe fn evd_enable_func(evd: DAT_HANDLE) -> Result {
    // SAFETY: the contract.
    Ok(unsafe { Ref::<Evd>::get(evd) }?.queue.set_enabled(true)?)
}

pub unsafe fn evd_disable_func(evd: DAT_HANDLE) -> Result {
    // SAFETY: the contract.
    Ok(unsafe { Ref::<Evd>::get(evd) }?.queue.set_enabled(false)?)
}

pub unsafe fn evd_set_unwaitable_func(evd: DAT_HANDLE) -> Result {
    // SAFETY: the contract.
    Ok(unsafe { Ref::<Evd>::get(evd) }?.queue.set_waitable(false)?)
}

pub unsafe fn evd_clear_unwaitable_func(evd: DAT_HANDLE) -> Result {
    // SAFETY: the contract.
    Ok(unsafe { Ref::<Evd>::get(evd) }?.queue.set_waitable(true)?)
}

pub unsafe fn evd_free_func(evd: DAT_HANDLE) -> Result {
    // SAFETY: the contract.
    let Some(evd) = unsafe { Ref::<Evd>::get_to_free(evd) }? else { return Ok(()) };
    retire_if_freed(&evd, evd.queue.free())
}
