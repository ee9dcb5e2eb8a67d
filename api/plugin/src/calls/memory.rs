//! Protection zones, regions and windows.

use std::ptr;

use dat_abi::*;
use dat_core::{Error, RemoteMemory, Zone};

use super::transfers::post_flags;
use super::{is_gone, retire_if_freed};
use crate::arguments::{self, Output, input, offer};
use crate::failure::{Blame, Failure, Result};
use crate::handle::{Ref, from_context};
use crate::instance::KeyedRange;
use crate::objects::{Echo, Ep, Ia, LatestBind, Lmr, Rmr};

pub unsafe fn pz_create_func(ia: DAT_HANDLE, pz: *mut DAT_HANDLE) -> Result {
    // SAFETY: the contract.
    let (ia, out) = unsafe { (Ref::<Ia>::get(ia)?, Output::new(pz, 2)?) };
    let pz = Ref::publish(ia.instance(), ia.instance().adapter.create_zone()?);
    pz.set_context(pz.context());
    out.set(pz.handle());
    Ok(())
}

pub unsafe fn pz_query_func(pz: DAT_HANDLE, _mask: DAT_PZ_PARAM_MASK, param: *mut DAT_PZ_PARAM) -> Result {
    // SAFETY: the contract.
    let (pz, out) = unsafe { (Ref::<Zone>::get(pz)?, Output::new(param, 3)?) };
    out.set(DAT_PZ_PARAM { ia_handle: pz.instance().ia_handle() });
    Ok(())
}

pub unsafe fn pz_free_func(pz: DAT_HANDLE) -> Result {
    // SAFETY: the contract.
    let Some(pz) = unsafe { Ref::<Zone>::get_to_free(pz) }? else { return Ok(()) };
    retire_if_freed(&pz, pz.free())
}

fn require_virtual_addresses(addressing: DAT_VA_TYPE, position: u32) -> Result {
    match addressing {
        DAT_VA_TYPE_VA => Ok(()),
        DAT_VA_TYPE_ZB => Err(Failure::unsupported("zero-based addresses")),
        _ => Err(Failure::argument(position, format_args!("{addressing} is no DAT_VA_TYPE"))),
    }
}

fn bytes_of(memory: RemoteMemory) -> std::ops::Range<u64> {
    memory.address..memory.address + memory.len
}

#[allow(clippy::too_many_arguments, reason = "the standard's signature")]
pub unsafe fn lmr_create_func(
    ia: DAT_HANDLE,
    kind: DAT_MEM_TYPE,
    description: DAT_REGION_DESCRIPTION,
    length: u64,
    pz: DAT_HANDLE,
    privileges: DAT_MEM_PRIV_FLAGS,
    addressing: DAT_VA_TYPE,
    lmr: *mut DAT_HANDLE,
    local_key: *mut u32,
    remote_key: *mut u32,
    registered_length: *mut u64,
    registered_address: *mut u64,
) -> Result {
    // SAFETY: the contract. Every form of description starts with a pointer.
    let (ia, out, first_word) = unsafe { (Ref::<Ia>::get(ia)?, Output::new(lmr, 8)?, description.for_va) };
    // SAFETY: the contract.
    let zone = unsafe { ia.instance().object::<Zone>(pz, DAT_INVALID_HANDLE_PZ) }?;
    require_virtual_addresses(addressing, 7)?;
    let (address, length) = match kind {
        // The id of shared memory only lets a provider save on registrations.
        DAT_MEM_TYPE_VIRTUAL | DAT_MEM_TYPE_SHARED_VIRTUAL => (first_word.cast(), length),
        DAT_MEM_TYPE_LMR => {
            // SAFETY: the contract.
            let model = unsafe { ia.instance().object::<Lmr>(first_word, DAT_INVALID_HANDLE_LMR) }?.region.remote();
            (ptr::with_exposed_provenance_mut(model.address as usize), model.len)
        }
        _ => return Err(Failure::argument(2, format_args!("{kind} is no DAT_MEM_TYPE"))),
    };
    // SAFETY: by the contract, the memory stays valid until the region is freed.
    let region = match unsafe { zone.register(address, length as usize, arguments::access(privileges)) } {
        Err(error) if length == 0 || matches!(error, Error::TooLarge { .. }) => {
            Err(Failure::new(DAT_LENGTH_ERROR, DAT_NO_SUBTYPE, error))
        }
        registered => registered.blame(3),
    }?;
    let remote = region.remote();
    let range = KeyedRange { bytes: bytes_of(remote), local_key: region.local_key(), window: None };
    // SAFETY: the contract.
    unsafe {
        offer(local_key, range.local_key);
        offer(remote_key, remote.key);
        offer(registered_length, remote.len);
        offer(registered_address, remote.address);
    }
    ia.instance().remote_keys.lock().insert(remote.key, range);
    out.set(Ref::publish(ia.instance(), Lmr { region, kind, description: Echo(description), privileges }).handle());
    Ok(())
}

pub unsafe fn lmr_query_func(lmr: DAT_HANDLE, _mask: DAT_LMR_PARAM_MASK, param: *mut DAT_LMR_PARAM) -> Result {
    // SAFETY: the contract.
    let (lmr, out) = unsafe { (Ref::<Lmr>::get(lmr)?, Output::new(param, 3)?) };
    let remote = lmr.region.remote();
    out.set(DAT_LMR_PARAM {
        ia_handle: lmr.instance().ia_handle(),
        mem_type: lmr.kind,
        region_desc: lmr.description.0,
        length: remote.len,
        pz_handle: from_context(lmr.region.zone()?.context()),
        mem_priv: lmr.privileges,
        va_type: DAT_VA_TYPE_VA,
        lmr_context: lmr.region.local_key(),
        rmr_context: remote.key,
        registered_size: remote.len,
        registered_address: remote.address,
    });
    Ok(())
}

pub unsafe fn lmr_free_func(lmr: DAT_HANDLE) -> Result {
    // SAFETY: the contract.
    let Some(lmr) = unsafe { Ref::<Lmr>::get_to_free(lmr) }? else { return Ok(()) };
    // The entry goes first, because a new region may have the same key as soon as this one is freed.
    let (keys, key) = (&lmr.instance().remote_keys, lmr.region.remote().key);
    let entry = keys.lock().remove(&key);
    let freed = lmr.region.free();
    if let Some(entry) = entry.filter(|_| !is_gone(&freed)) {
        keys.lock().entry(key).or_insert(entry);
    }
    retire_if_freed(&lmr, freed)
}

/// Every provider's memory is coherent, which leaves only the arguments to check.
pub unsafe fn lmr_sync_rdma_read_func(ia: DAT_HANDLE, local: *const DAT_LMR_TRIPLET, count: u64) -> Result {
    // SAFETY: the contract.
    unsafe {
        Ref::<Ia>::get(ia)?;
        if count > 0 { input(local, 2).map(drop) } else { Ok(()) }
    }
}

pub use lmr_sync_rdma_read_func as lmr_sync_rdma_write_func;

pub unsafe fn rmr_create_func(pz: DAT_HANDLE, rmr: *mut DAT_HANDLE) -> Result {
    // SAFETY: the contract.
    let (pz, out) = unsafe { (Ref::<Zone>::get(pz)?, Output::new(rmr, 2)?) };
    let rmr = Ref::publish(pz.instance(), Rmr { window: pz.create_window()?, latest: Default::default() });
    rmr.window.set_context(rmr.context());
    out.set(rmr.handle());
    Ok(())
}

/// Every window serves the endpoint that binds it.
pub use rmr_create_func as rmr_create_for_ep_func;

#[allow(clippy::too_many_arguments, reason = "the standard's signature")]
pub unsafe fn rmr_bind_func(
    rmr: DAT_HANDLE,
    lmr: DAT_HANDLE,
    range: *const DAT_LMR_TRIPLET,
    privileges: DAT_MEM_PRIV_FLAGS,
    addressing: DAT_VA_TYPE,
    ep: DAT_HANDLE,
    cookie: DAT_CONTEXT,
    flags: DAT_COMPLETION_FLAGS,
    remote_key: *mut u32,
) -> Result {
    // SAFETY: the contract.
    let (rmr, range) = unsafe { (Ref::<Rmr>::get(rmr)?, input(range, 3)?) };
    // SAFETY: the contract.
    let ep = unsafe { rmr.instance().object::<Ep>(ep, DAT_INVALID_HANDLE_EP) }?;
    require_virtual_addresses(addressing, 5)?;
    if range.segment_length == 0 {
        ep.endpoint.unbind(&rmr.window, cookie, post_flags(flags))?;
        record_bind(&rmr, LatestBind::default(), None);
        // SAFETY: the contract.
        unsafe { offer(remote_key, 0) };
        return Ok(());
    }
    // SAFETY: the contract.
    let lmr = unsafe { rmr.instance().object::<Lmr>(lmr, DAT_INVALID_HANDLE_LMR) }?;
    let offset = range.virtual_address.checked_sub(lmr.region.remote().address);
    let offset = offset.ok_or_else(|| Failure::argument(3, "the range starts before the LMR"))?;
    let access = arguments::access(privileges) - dat_core::Access::LOCAL_WRITE;
    let binding = match lmr.region.binding(offset as usize, range.segment_length as usize, access) {
        Err(error @ Error::Invalid { .. }) => Err(Failure::new(DAT_PRIVILEGES_VIOLATION, DAT_PRIVILEGES_WRITE, error)),
        binding => binding.blame(3),
    }?;
    let granted = ep.endpoint.bind(&rmr.window, &binding, cookie, post_flags(flags))?;
    let local_key = lmr.region.local_key();
    let range = KeyedRange { bytes: bytes_of(granted), local_key, window: Some(rmr.window.clone()) };
    record_bind(&rmr, LatestBind { remote_key: Some(granted.key), local_key, privileges }, Some(range));
    // SAFETY: the contract.
    unsafe { offer(remote_key, granted.key) };
    Ok(())
}

fn record_bind(rmr: &Ref<Rmr>, bind: LatestBind, range: Option<KeyedRange>) {
    let mut keys = rmr.instance().remote_keys.lock();
    let earlier = std::mem::replace(&mut *rmr.latest.lock(), bind).remote_key;
    // Something else may have been given the old key since it was revoked.
    if let Some(key) = earlier.filter(|key| keys.get(key).is_some_and(|old| old.window.as_ref() == Some(&rmr.window))) {
        keys.remove(&key);
    }
    keys.extend(bind.remote_key.zip(range));
}

pub unsafe fn rmr_query_func(rmr: DAT_HANDLE, _mask: DAT_RMR_PARAM_MASK, param: *mut DAT_RMR_PARAM) -> Result {
    // SAFETY: the contract.
    let (rmr, out) = unsafe { (Ref::<Rmr>::get(rmr)?, Output::new(param, 3)?) };
    let (granted, latest) = rmr.window.bound().map(|(granted, _)| (granted, *rmr.latest.lock())).unwrap_or_default();
    out.set(DAT_RMR_PARAM {
        ia_handle: rmr.instance().ia_handle(),
        pz_handle: from_context(rmr.window.zone()?.context()),
        lmr_triplet: DAT_LMR_TRIPLET {
            virtual_address: granted.address,
            segment_length: granted.len as u32,
            lmr_context: latest.local_key,
        },
        mem_priv: latest.privileges,
        rmr_context: granted.key,
        rmr_scope: DAT_RMR_SCOPE_EP,
        va_type: DAT_VA_TYPE_VA,
    });
    Ok(())
}

pub unsafe fn rmr_free_func(rmr: DAT_HANDLE) -> Result {
    // SAFETY: the contract.
    let Some(rmr) = unsafe { Ref::<Rmr>::get_to_free(rmr) }? else { return Ok(()) };
    let freed = rmr.window.free();
    if is_gone(&freed) {
        record_bind(&rmr, LatestBind::default(), None);
    }
    retire_if_freed(&rmr, freed)
}
