//! Adapters, and the calls that take a handle of any kind.

use std::ffi::{CStr, c_char};
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

use dat_abi::*;
use dat_core::AdapterOptions;

use crate::arguments::{self, Output, offer};
use crate::attributes;
use crate::failure::{Failure, Result};
use crate::handle::{Pinned, Ref, from_context};
use crate::instance::Instance;
use crate::objects::{Evd, Ia};
use crate::table::{Table, open_adapter};

/// An overflow of the asynchronous EVD is for good, and programs ask for a few slots whatever their size.
const LEAST_ASYNC_LENGTH: u32 = 1024;

pub unsafe fn ia_open_func(
    name: *mut c_char,
    length: DAT_COUNT,
    async_evd: *mut DAT_HANDLE,
    ia: *mut DAT_HANDLE,
) -> Result {
    // SAFETY: the contract.
    let (name, given, async_evd, out) = unsafe {
        (adapter_name(name, 1)?, arguments::input(async_evd, 3)?, Output::new(async_evd, 3)?, Output::new(ia, 4)?)
    };
    let mut options = AdapterOptions::default();
    let shared = if given.is_null() {
        if length <= 0 {
            return Err(Failure::argument(2, "a new asynchronous EVD needs a length of at least 1"));
        }
        options.async_capacity = length.unsigned_abs().max(LEAST_ASYNC_LENGTH);
        None
    } else {
        // SAFETY: the contract.
        let shared = unsafe { share_async_evd(given) }?;
        options.async_queue = Some(shared.queue.clone());
        Some(shared)
    };
    let adapter = open_adapter(&name.to_string_lossy(), &options);
    let opened = adapter.and_then(|adapter| Ok((adapter.async_queue()?, adapter)));
    let (queue, adapter) = opened.inspect_err(|_| shared.iter().for_each(leave_async_evd))?;
    let instance = Arc::new(Instance::new(adapter, Table::named(name)));
    let evd = shared.unwrap_or_else(|| {
        super::dispatchers::publish_evd(&instance, Evd { adapters: 1.into(), ..Evd::new(queue, DAT_EVD_ASYNC_FLAG) })
    });
    let ia = Ref::publish(&instance, Ia { async_evd: evd.context(), baseline: Default::default() });
    instance.adapter.set_context(ia.context());
    async_evd.set(evd.handle());
    out.set(ia.handle());
    Ok(())
}

unsafe fn adapter_name<'a>(name: *const c_char, position: u32) -> Result<&'a CStr> {
    // SAFETY: the contract.
    let name = (!name.is_null()).then(|| unsafe { CStr::from_ptr(name) });
    name.filter(|name| name.count_bytes() < DAT_NAME_MAX_LENGTH).ok_or_else(|| {
        Failure::argument(position, format_args!("an adapter's name is a string of under {DAT_NAME_MAX_LENGTH} bytes"))
    })
}

unsafe fn share_async_evd(handle: DAT_HANDLE) -> Result<Ref<Evd>> {
    let join = |evd: &Ref<Evd>| evd.adapters.fetch_update(AcqRel, Acquire, |count| (count > 0).then_some(count + 1));
    // SAFETY: the contract.
    unsafe { Ref::get(handle) }.ok().filter(|evd| join(evd).is_ok()).ok_or_else(|| {
        let cause = format_args!("{handle:p} is neither null nor the asynchronous EVD of an open adapter");
        Failure::new(DAT_INVALID_HANDLE, DAT_INVALID_HANDLE_EVD_ASYNC, cause)
    })
}

fn leave_async_evd(evd: &Ref<Evd>) {
    if evd.adapters.fetch_sub(1, AcqRel) == 1 {
        // This wakes its waiter. It fails only if the queue has ended already.
        let _ = evd.queue.free();
        evd.retire();
    }
}

pub unsafe fn ia_close_func(ia: DAT_HANDLE, flags: DAT_CLOSE_FLAGS) -> Result {
    // SAFETY: the contract.
    let Some(ia) = unsafe { Ref::<Ia>::get_to_free(ia) }? else { return Ok(()) };
    ia.instance().adapter.close(arguments::close(flags, 2)?)?;
    // The handle decides which of two threads tidies up.
    if ia.retire() {
        ia.instance().retire_all(from_context(ia.async_evd));
        // SAFETY: the context is that of the EVD's handle.
        unsafe { Ref::from_context(ia.async_evd) }.iter().for_each(leave_async_evd);
    }
    Ok(())
}

pub unsafe fn ia_query_func(
    ia: DAT_HANDLE,
    async_evd: *mut DAT_HANDLE,
    ia_mask: u64,
    ia_attr: *mut DAT_IA_ATTR,
    provider_mask: u64,
    provider_attr: *mut DAT_PROVIDER_ATTR,
) -> Result {
    // SAFETY: the contract.
    unsafe {
        let ia = Ref::<Ia>::get(ia)?;
        offer(async_evd, from_context(ia.async_evd));
        if ia_mask != 0 || !ia_attr.is_null() {
            Output::new(ia_attr, 4)?.set(attributes::of_adapter(ia.instance()));
        }
        if provider_mask != 0 || !provider_attr.is_null() {
            Output::new(provider_attr, 6)?.set(attributes::of_provider(ia.instance()));
        }
    }
    Ok(())
}

/// No adapter is a path of another.
pub unsafe fn ia_ha_related_func(ia: DAT_HANDLE, name: *mut c_char, related: *mut DAT_BOOLEAN) -> Result {
    // SAFETY: the contract.
    let (_ia, _name, related) = unsafe { (Ref::<Ia>::get(ia)?, adapter_name(name, 2)?, Output::new(related, 3)?) };
    related.set(DAT_FALSE);
    Ok(())
}

pub unsafe fn set_consumer_context_func(object: DAT_HANDLE, context: DAT_CONTEXT) -> Result {
    // SAFETY: the contract.
    let (object, _) = unsafe { Pinned::any(object) }?;
    object.consumer_context().store(context, Relaxed);
    Ok(())
}

pub unsafe fn get_consumer_context_func(object: DAT_HANDLE, context: *mut DAT_CONTEXT) -> Result {
    // SAFETY: the contract.
    let ((object, _), out) = unsafe { (Pinned::any(object)?, Output::new(context, 2)?) };
    out.set(object.consumer_context().load(Relaxed));
    Ok(())
}

pub unsafe fn get_handle_type_func(object: DAT_HANDLE, kind: *mut DAT_HANDLE_TYPE) -> Result {
    // SAFETY: the contract.
    let ((_, kind), out) = unsafe { (Pinned::any(object)?, Output::new(kind, 2)?) };
    out.set(kind);
    Ok(())
}
