//! From an endpoint's rings to the library's posts.

use std::ptr::from_ref;
use std::sync::Arc;

use dat_abi::*;
use dat_core::provider::{self, Bind, Qp, Ring, Rings, Segment, WorkId, downcast};
use dat_core::{Error, PostFlags, RemoteMemory, Result, Work};

use super::{Endpoint, Phase};
use crate::events;
use crate::memory::{Region, Window, privileges};
use crate::session::{Object, State};
use crate::table::{Handle, Status, call, lend};

const _: () = assert!(size_of::<Segment>() == size_of::<DAT_LMR_TRIPLET>());

pub struct WorkQueues(pub Arc<Endpoint>);

impl Qp for WorkQueues {
    fn post_requests(&mut self, rings: &mut Rings) -> Result<(), Box<Error>> {
        let (mut state, ep) = self.0.object.lock()?;
        Ok(start_requests(&mut state, ep, &mut rings.requests)?)
    }

    fn post_receives(&mut self, rings: &mut Rings) -> Result<(), Box<Error>> {
        let ((state, ep), ring) = (self.0.object.lock()?, &mut rings.receives);
        while ring.started() != ring.posted() {
            let ((count, local), id) = (lend(ring.segments(ring.started())), ring.id(ring.started()));
            // SAFETY: the endpoint is live, and the core vouches for the segments, which are laid out as triplets.
            unsafe { call!(state.ia.table, ep_post_recv_func(ep.0, count, local, id.0, DAT_COMPLETION_DEFAULT_FLAG)) }
                .map_err(Error::from)?;
            ring.start();
        }
        Ok(())
    }

    fn bind(&mut self, rings: &mut Rings, window: &dyn provider::Window, binding: Option<Bind<'_>>) -> Result<u32> {
        bind(&self.0.object, &mut rings.requests, window, binding).inspect(|_| rings.requests.start())
    }
}

/// Posts requests up to the first bind, or leaves them in the ring while the library would not take them.
fn start_requests(state: &mut State, ep: Handle, ring: &mut Ring) -> Result<()> {
    let link = state.endpoints.get(&ep).ok_or(Error::Freed(dat_core::ObjectKind::Endpoint))?;
    let datagram = link.datagram;
    // The core counts the first message as the confirmation, and a library may refuse posts until the real one. The core
    // comes again when it hears of that. If the connection has ended, it is about to flush these.
    if link.phase == Phase::Ended || link.phase == Phase::Connecting && !datagram {
        return Ok(());
    }
    while ring.started() != ring.posted()
        && let Some(work) = ring.work(ring.started())
    {
        let number = ring.started();
        // SAFETY: the endpoint is live, and the core has checked the work and vouches for the segments.
        match unsafe { submit(state, ep, ring.id(number), &work, ring.segments(number), ring.entry(number).flags()) }? {
            // The library has begun to disconnect, and its event will follow. No later request may pass this one.
            Err(failure) if failure.kind() == DAT_INVALID_STATE && !datagram => {
                state.endpoints.entry(ep).and_modify(|link| link.phase = Phase::Ended);
                break;
            }
            status => status?,
        }
        ring.start();
    }
    Ok(())
}

/// The outer result is this crate's verdict on the work, and the inner one the library's.
///
/// # Safety
///
/// The endpoint is live, the adapter has the ability that `work` needs, and the segments are as
/// [`Ring::segments`] promises.
#[inline]
unsafe fn submit(
    state: &State,
    ep: Handle,
    id: WorkId,
    work: &Work,
    segments: &[Segment],
    flags: PostFlags,
) -> Result<Status> {
    let (table, ep, cookie, flags) = (state.ia.table, ep.0, id.0, completion_flags(flags));
    let (count, local) = lend::<_, DAT_LMR_TRIPLET>(segments);
    // The core has kept the total within 32 bits.
    let segment_length = Segment::total(segments) as u32;
    let remote =
        |at: &RemoteMemory| DAT_RMR_TRIPLET { virtual_address: at.address, segment_length, rmr_context: at.key };
    // SAFETY: the caller's promise. The library reads what the arguments point to only during the call, and each
    // extension's list is that of its macro in dat_ib_extensions.h.
    Ok(unsafe {
        let extension = |operation: DAT_IB_OP, arguments: &[u64]| {
            va_list::with(arguments, |list| call!(table, handle_extendedop_func(ep, operation.cast_signed(), list)))
        };
        let (list, options) = ([count as u64, local.expose_provenance() as u64], u64::from(flags));
        match work {
            Work::Send => call!(table, ep_post_send_func(ep, count, local, cookie, flags)),
            Work::SendWithInvalidate(key) => {
                call!(table, ep_post_send_with_invalidate_func(ep, count, local, cookie, flags, DAT_TRUE, *key))
            }
            Work::Write(to) => call!(table, ep_post_rdma_write_func(ep, count, local, cookie, &remote(to), flags)),
            Work::Read(from) => call!(table, ep_post_rdma_read_func(ep, count, local, cookie, &remote(from), flags)),
            Work::WriteWithImmediate(to, value) => extension(
                DAT_IB_RDMA_WRITE_IMMED_OP,
                &[list[0], list[1], cookie, pointer(&remote(to)), u64::from(*value), options],
            ),
            Work::FetchAdd(at, addend) => {
                extension(DAT_IB_FETCH_AND_ADD_OP, &[*addend, list[1], cookie, pointer(&remote(at)), options])
            }
            Work::CompareSwap { at, expected, new } => {
                extension(DAT_IB_CMP_AND_SWAP_OP, &[*expected, *new, list[1], cookie, pointer(&remote(at)), options])
            }
            Work::SendTo(peer) => {
                extension(DAT_IB_UD_SEND_OP, &[list[0], list[1], pointer(&state.routes.get(*peer)?), cookie, options])
            }
            _ => return Err(Error::Unsupported("this operation through a provider library")),
        }
    })
}

fn pointer<T>(value: &T) -> u64 {
    from_ref(value).expose_provenance() as u64
}

/// Suppression is left out: the core must learn of the last request's end, and drops the unwanted events itself.
#[inline]
fn completion_flags(flags: PostFlags) -> DAT_COMPLETION_FLAGS {
    let flag = |ours, theirs| if flags.contains(ours) { theirs } else { DAT_COMPLETION_DEFAULT_FLAG };
    flag(PostFlags::SOLICITED, DAT_COMPLETION_SOLICITED_WAIT_FLAG)
        | flag(PostFlags::FENCE, DAT_COMPLETION_BARRIER_FENCE_FLAG)
}

fn bind(endpoint: &Object, ring: &mut Ring, window: &dyn provider::Window, bind: Option<Bind<'_>>) -> Result<u32> {
    let session = &endpoint.session;
    let (mut state, ep) = endpoint.lock()?;
    if state.endpoints.get(&ep).is_some_and(|link| link.phase == Phase::Connecting) {
        // A bind returns its key, so it cannot wait as other requests do. The event is likely to be there by now.
        events::deliver(session, &mut state);
    }
    start_requests(&mut state, ep, ring)?;
    let (id, flags) = (ring.id(ring.started()), ring.entry(ring.started()).flags());
    if ring.started().wrapping_add(1) != ring.posted() {
        return Err(Error::WrongState { call: "bind a window", state: dat_core::EpState::CompletionPending });
    }
    let window = downcast::<Window>(window)?.0.live(session, &state)?;
    let (region, range, rights) = match &bind {
        Some(bind) => {
            let region: &Region = downcast(bind.region)?;
            let segment_length = u32::try_from(bind.len).map_err(|_| Error::TooLarge {
                what: "the window's length",
                size: bind.len,
                limit: u32::MAX.into(),
            })?;
            let lmr_context = provider::Region::local_key(region);
            let range = DAT_LMR_TRIPLET { virtual_address: bind.address, segment_length, lmr_context };
            (region.object.live(session, &state)?, range, privileges(session, bind.access))
        }
        None => Default::default(),
    };
    let (flags, mut key) = (completion_flags(flags), 0);
    // SAFETY: the handles are live, but for the region's, which an empty range does not need.
    unsafe {
        call!(
            state.ia.table,
            rmr_bind_func(window.0, region.0, &range, rights, DAT_VA_TYPE_VA, ep.0, id.0, flags, &mut key)
        )
    }?;
    Ok(if bind.is_some() { key } else { 0 })
}
