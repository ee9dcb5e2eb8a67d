//! What a transport implements.
//!
//! A provider moves bytes and reports what happened. The core owns endpoint states, cookies, suppression, flushing,
//! overflow, waiting, connect timeouts and the checks against [`Attributes`], so that all providers behave alike.
//!
//! | Trait | Is |
//! |---|---|
//! | [`Ia`] | An open adapter |
//! | [`Zone`], [`Region`], [`Window`], [`Memory`] | Protection and registration |
//! | [`Ep`] | The two work queues of one connection. The core makes a new one for each connection |
//! | [`Evd`] | A completion queue |
//! | [`Cno`] | What a completion queue wakes. The core implements it |
//! | [`Listener`], [`Request`] | The passive side of connecting |
//! | [`Srq`] | A shared receive queue |
//!
//! # Reporting
//!
//! Completions are polled. All other events go to a sink ([`ConnSink`], [`ListenerSink`], [`FaultSink`], [`Cno`],
//! [`Host`]). A sink only queues its event, so call it from any thread and under any lock; an event for an object that has
//! gone is dropped. The core acts on it when its current call into the provider returns, or in [`Host::run`], which
//! the provider's thread calls after each pass **with no lock held**.
//!
//! # Lifetimes
//!
//! Any method, `drop` included, can run on any thread: on the provider's own too, from inside [`Host::run`]. Children
//! are normally dropped before their parents, but must keep alive what they need of them. Objects that the core hands
//! back, such as [`EpConfig::zone`], always come from the same adapter, and [`downcast`] recovers their type.
//!
//! # Revoking
//!
//! [`Region::revoke`], [`Window::revoke`], [`Srq::close`] and [`Ep::close`] succeed only once the memory is out of
//! reach. After a failure the core keeps the object and the memory, and **calls again** any number of times, even after
//! [`Ia::close`]. So a failure must not forget what is still to be revoked, and a later call must not need the
//! provider's thread. After a success, the core does not call again.
//!
//! These, [`Ep::bind`] and [`Ep::disconnect`] may wait briefly for a peer, since the core holds no lock across them but
//! the object's own and, for a bind, the window's. A wait still keeps the calling thread from other connections, and
//! holds up the adapter's events if that thread is acting on one, or if one is for this endpoint.

mod admission;
mod compat;
mod env;
mod fifo;
pub mod fork;
mod list;
mod memory;
mod progress;
mod sharing;
mod sinks;
#[cfg(target_os = "linux")]
mod standby;
mod timers;
mod words;
mod work;

use std::any::Any;
use std::sync::Arc;
use std::time::Instant;

#[doc(hidden)]
pub use admission::{Admission, SocketQuota};
pub use compat::{First, ShortCuts};
pub use env::env_number;
pub use fifo::Fifo;
pub use inventory;
pub use list::{ListResult, MAX_LIST, RecvEntry, SendEntry, post_each};
pub(crate) use memory::check_possible;
pub use memory::{Memory, heap_memory};
pub use progress::{Poller, ProgressThread};
#[doc(hidden)]
pub use sharing::yield_processor;
pub use sinks::{ConnSink, End, FaultSink, Host, Incoming, ListenerSink};
pub(crate) use sinks::{FaultTarget, Reporter};
pub use timers::{TimerKey, Timers};
pub use words::{load_words, store_words};
pub use work::{Completion, Completions, WorkId};

pub use crate::work::Segment;
use crate::{Access, Address, Attributes, EndpointShape, Error, OpenError, PostFlags, Result, Work};

/// On tcp, this plus a number from 1 to 1023 is the qualifier of that very port.
#[doc(hidden)]
pub const PRIVILEGED_PORTS: u64 = 0x7544_4154_706f_0000;

/// A provider that is linked in. Register it with `inventory::submit!`, and the registry opens it by name.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Entry {
    /// The name in `builtin:NAME`, `NAME` and `NAME:PARAMETERS`.
    pub name: &'static str,
    /// Opens an adapter.
    pub open: OpenFn,
    /// Lists the parameters of each adapter on this host, in the form that follows `NAME:`; `""` for plain `NAME`.
    pub discover: fn() -> Vec<String>,
}

/// Opens an adapter. The text is dat.conf's parameter field (`"eth0 0"`), or what follows `NAME:` (`eth0`), or empty.
pub type OpenFn = fn(&str, Host) -> Result<Box<dyn Ia>, OpenError>;

impl Entry {
    /// Describes a provider.
    pub const fn new(name: &'static str, open: OpenFn, discover: fn() -> Vec<String>) -> Self {
        Self { name, open, discover }
    }
}

inventory::collect!(Entry);

/// Recovers the type of an object that this provider made.
pub fn downcast<T: Any>(object: &dyn Any) -> Result<&T> {
    object.downcast_ref().ok_or_else(|| Error::Provider("the object comes from another provider".into()))
}

/// An open adapter.
///
/// # Safety
///
/// Safe consumers rely on this object, and on all that it makes, to keep these promises:
///
/// - A posted segment is touched only until its [`Completion`] is polled or its [`Ep::close`] (for a shared receive,
///   [`Srq::close`]) succeeds, and never if the post returns an error. Only receives, reads and atomics write to one.
/// - A peer reaches only memory registered or bound with the right that it uses, and only until
///   [`Region::revoke`] succeeds.
/// - The memory that [`allocate`](Self::allocate) returns was allocated for at least the `len` of that call.
///
/// The other traits are safe because the core gets their objects only from this one. So whoever implements this vouches
/// for them too, and must not hand out an object that safe code has supplied.
pub unsafe trait Ia: Send + Sync {
    /// Describes the adapter. The core asks once.
    fn attributes(&self) -> Attributes;

    /// Makes a protection zone.
    fn create_zone(&self) -> Result<Arc<dyn Zone>>;

    /// Makes a completion queue with room for `capacity` completions.
    fn create_evd(&self, capacity: u32, cno: Arc<dyn Cno>) -> Result<Box<dyn Evd>>;

    /// Makes an endpoint that can take receives at once.
    fn create_ep(&self, config: EpConfig<'_>) -> Result<Arc<dyn Ep>>;

    /// Starts listening, or fails with [`Error::QualifierInUse`].
    fn listen(&self, qualifier: u64, sink: ListenerSink) -> Result<Box<dyn Listener>>;

    /// Allocates zeroed memory for buffers. Override it if some memory is faster to share.
    fn allocate(&self, len: usize) -> Result<Box<dyn Memory>> {
        heap_memory(len)
    }

    /// The clock that the core's timeouts follow.
    fn now(&self) -> Instant {
        Instant::now()
    }

    /// Has [`Host::run`] called again soon, on another thread or later on this one: the next deadline has moved.
    fn wake(&self);

    /// The provider's thread, if it serves this adapter alone and its passes are brief enough for an executor to make.
    #[doc(hidden)]
    fn progress_thread(&self) -> Option<ProgressThread> {
        None
    }

    /// Stops the provider's thread and closes its descriptors. The core has ended the other objects, but for those
    /// that it [could not revoke](self#revoking).
    fn close(&self);
}

/// A protection zone: an endpoint, and its peer, reach only memory of the endpoint's zone.
pub trait Zone: Any + Send + Sync {
    /// Registers `len` bytes, at least 1. Local reads are always allowed.
    ///
    /// # Safety
    ///
    /// The memory stays valid until [`Region::revoke`] succeeds.
    unsafe fn register(&self, address: *mut u8, len: usize, access: Access) -> Result<Arc<dyn Region>>;

    /// Makes an unbound window. Needs [`Abilities::WINDOWS`](crate::Abilities::WINDOWS).
    fn create_window(&self) -> Result<Arc<dyn Window>> {
        Err(Error::Unsupported("windows"))
    }

    /// Makes a shared receive queue. Needs [`Abilities::SHARED_RECEIVES`](crate::Abilities::SHARED_RECEIVES).
    fn create_srq(&self, _depth: u32, _max_segments: u32, _sink: FaultSink) -> Result<Arc<dyn Srq>> {
        Err(Error::Unsupported("shared receive queues"))
    }
}

/// Registered memory.
pub trait Region: Any + Send + Sync {
    /// The key that local segments carry.
    fn local_key(&self) -> u32;

    /// The key that peers use.
    fn remote_key(&self) -> u32;

    /// Ends all access, by work that is still posted too. If it fails, it is [called again](self#revoking).
    fn revoke(&self) -> Result<()>;
}

/// A memory window. It is bound through one [`Ep`] only; for another, the core revokes it and makes a new one.
pub trait Window: Any + Send + Sync {
    /// Ends its binding, if it has one, for good. If it fails, it is [called again](self#revoking), and the window may
    /// be bound meanwhile.
    fn revoke(&self) -> Result<()>;
}

/// A shared receive queue.
pub trait Srq: Any + Send + Sync {
    /// Queues a receive. Its completion goes to the receive queue of the endpoint that uses it, with the id
    /// `EpConfig::shared_id.with_slot(slot)`. `slot` is below 2^24.
    ///
    /// # Safety
    ///
    /// As for [`Ep::post`].
    unsafe fn post(&self, slot: u32, segments: &[Segment]) -> Result<()>;

    /// Changes the depth, to no less than is posted.
    fn resize(&self, depth: u32) -> Result<()>;

    /// Asks for one [`FaultSink::low_watermark`] when fewer than `mark` receives remain; 0 cancels it. The core also
    /// checks as it polls, so this serves only consumers that do not.
    fn set_low_watermark(&self, _mark: u32) -> Result<()> {
        Ok(())
    }

    /// Stops using posted receives. No endpoint uses the queue any more. If it fails, it is
    /// [called again](self#revoking).
    fn close(&self) -> Result<()>;
}

/// A completion queue. The core keeps its capacity at or above the depths of the work queues that use it, as far as
/// [`Limits::max_events`](crate::Limits::max_events) allows.
pub trait Evd: Send {
    /// What [`Ia::create_ep`] needs in order to attach an endpoint.
    fn attachment(&self) -> Arc<dyn Any + Send + Sync>;

    /// Hands over waiting completions without blocking: any number, but at least one if there is one.
    fn poll(&mut self, out: &mut Completions);

    /// The core does not call this.
    fn poll_first(&mut self, out: &mut Completions) -> First {
        self.poll(out);
        First::NONE
    }

    /// Asks for one [`Cno::notify`] when the next completion arrives. The core polls again afterwards.
    fn arm(&mut self);

    /// Says that the notification is no longer needed.
    fn disarm(&mut self) {}

    /// Grows the queue, keeping its completions.
    fn resize(&mut self, _capacity: u32) -> Result<()> {
        Ok(())
    }
}

/// The consumer's side of a completion queue: a sleeping thread, a task or a [`Notifier`](crate::Notifier).
pub trait Cno: Send + Sync {
    /// Says that the queue may hold completions, and is no longer armed. The core then polls it until it is empty.
    /// A needless call does no harm.
    fn notify(&self);

    /// Says that the device overran the queue.
    fn overrun(&self);
}

/// What an endpoint is made from.
#[non_exhaustive]
pub struct EpConfig<'a> {
    /// Its zone.
    pub zone: &'a dyn Zone,
    /// Its kind and sizes, within the adapter's limits. Any size may be 0.
    pub shape: EndpointShape,
    /// The [`Evd::attachment`] for request completions. With none, no request is posted.
    pub request_evd: Option<Arc<dyn Any + Send + Sync>>,
    /// The same for receives. It may be the same queue.
    pub recv_evd: Option<Arc<dyn Any + Send + Sync>>,
    /// Where its receives come from, if not from [`Ep::post_recv`].
    pub srq: Option<&'a dyn Srq>,
    /// The base of the ids of its shared receives.
    pub shared_id: WorkId,
    /// Where its async errors go.
    pub faults: FaultSink,
}

/// A window's new binding.
#[non_exhaustive]
pub struct Bind<'a> {
    /// The region, which is in the endpoint's zone and covers the range.
    pub region: &'a dyn Region,
    /// The first byte.
    pub address: u64,
    /// The number of bytes, at least 1.
    pub len: u64,
    /// The remote rights.
    pub access: Access,
}

/// The work queues of one connection.
///
/// Every post that succeeds gets one completion, in the order of its queue, until the connection fails or closes.
/// The core flushes the rest itself, and ignores a provider's own flushed completions. It never exceeds the shape.
///
/// A reliable endpoint sees one [`connect`](Self::connect) or [`accept`](Self::accept), and requests only once it is
/// established or has received data. A datagram endpoint sees any number, and each only resolves a peer.
pub trait Ep: Send + Sync {
    /// Starts connecting. An error here fails the consumer's call; later ones go to `sink`.
    fn connect(&self, address: Address, qualifier: u64, private_data: &[u8], sink: ConnSink) -> Result<()>;

    /// Accepts a request of this endpoint's kind. Failures go to `sink`.
    fn accept(&self, request: Box<dyn Request>, private_data: &[u8], sink: ConnSink);

    /// Says that data arrived before the requester's confirmation, so the core has established the connection.
    fn confirm(&self) {}

    /// Queues a request. A bad key or range fails in the completion, not here.
    ///
    /// # Safety
    ///
    /// Until the work completes, those segments that lie in a live region of the zone, and all segments small enough
    /// to be copied inline, are valid memory that the consumer leaves alone.
    unsafe fn post(&self, id: WorkId, work: &Work, segments: &[Segment], flags: PostFlags) -> Result<()>;

    /// Queues a receive.
    ///
    /// # Safety
    ///
    /// As for [`post`](Self::post).
    unsafe fn post_recv(&self, id: WorkId, segments: &[Segment]) -> Result<()>;

    /// Queues from 1 to [`MAX_LIST`] requests. The core makes every post through this, so override it if a list can
    /// share a lock or a doorbell.
    ///
    /// # Safety
    ///
    /// As for [`post`](Self::post).
    unsafe fn post_list(&self, list: &[SendEntry<'_>]) -> ListResult {
        // SAFETY: the caller's promise.
        post_each(list, |it| unsafe { self.post(it.id, it.work, it.segments, it.flags & PostFlags::all()) })
    }

    /// The same for receives.
    ///
    /// # Safety
    ///
    /// As for [`post`](Self::post).
    unsafe fn post_recv_list(&self, list: &[RecvEntry<'_>]) -> ListResult {
        // SAFETY: the caller's promise.
        post_each(list, |it| unsafe { self.post_recv(it.id, it.segments) })
    }

    /// The core does not call this.
    fn short_cuts(&self) -> Option<&dyn ShortCuts> {
        None
    }

    /// Queues a request that ends the window's binding, if any, and makes `bind`, if any. Returns the new key, or 0.
    /// After an error, the core takes the old binding to stand.
    fn bind(&self, _id: WorkId, _window: &dyn Window, _bind: Option<Bind<'_>>, _flags: PostFlags) -> Result<u32> {
        Err(Error::Unsupported("windows"))
    }

    /// Stops all transfers and attempts, and tells the peer if it does not know. It is called once, in any state,
    /// and does not depend on the peer. Work that had finished can be polled when it returns.
    fn disconnect(&self);

    /// Follows [`disconnect`](Self::disconnect) and a poll. On success no posted segment is touched again. Only then
    /// does the consumer get back the buffers of work that failed. If it fails, it is [called again](self#revoking).
    fn close(&self) -> Result<()> {
        Ok(())
    }
}

/// A listening qualifier. Dropping it stops the listening, and leaves its requests and connections alone.
pub trait Listener: Send {}

/// An unanswered connection request. Dropping it gives the requester [`End::Refused`].
pub trait Request: Any + Send {
    /// Gives the requester [`End::Rejected`].
    fn reject(self: Box<Self>, private_data: &[u8]);

    /// Whether the requester is known to have given up. It must not block or report.
    fn is_withdrawn(&self) -> bool {
        false
    }
}
