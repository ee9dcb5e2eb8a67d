//! What a transport implements.
//!
//! A provider moves bytes and reports what happened. The core owns the work rings and their lock, endpoint states, cookies, suppression, flushing,
//! overflow, waiting, connect timeouts and the checks against [`Attributes`], so that all providers behave alike.
//!
//! | Trait | Is |
//! |---|---|
//! | [`Ia`] | An open adapter |
//! | [`Zone`], [`Region`], [`Window`], [`Memory`] | Protection and registration |
//! | [`Ep`] | Makes and ends one connection. The core makes a new one for each |
//! | [`Qp`] | Carries that connection's work, by moving the cursors of its [`Rings`] |
//! | [`Evd`] | A device's completion queue, if it has such things |
//! | [`Cno`] | What that queue wakes. The core implements it |
//! | [`Listener`], [`Request`] | The passive side of connecting |
//! | [`Srq`] | A shared receive queue |
//!
//! # Reporting
//!
//! Work ends when its ring's [`done`](Ring::done) passes it or, if the provider has [`Evd`]s, when one gives its
//! [`Completion`]. All other events go to a sink ([`ConnSink`], [`ListenerSink`], [`FaultSink`], [`Cno`],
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
//! These, [`Window::prepare_bind`] and [`Ep::disconnect`] may wait briefly for a peer, since the core holds no lock across them but
//! the object's own and, for a bind, the window's. A wait still keeps the calling thread from other connections, and
//! holds up the adapter's events if that thread is acting on one, or if one is for this endpoint.

mod env;
pub mod fork;
mod memory;
mod progress;
mod ring;
mod rings;
mod sharing;
mod sinks;
#[cfg(target_os = "linux")]
mod stand_in;
#[cfg(target_os = "linux")]
mod standby;
mod timers;
mod words;
mod work;

use std::any::Any;
use std::sync::Arc;
use std::time::Instant;

pub use env::{env_number, trusted_variable};
pub use inventory;
pub(crate) use memory::check_possible;
pub use memory::{Memory, heap_memory};
pub use progress::{Poller, ProgressThread};
pub(crate) use ring::EntryFlags;
pub use ring::{Ring, Side, WorkEntry};
pub use rings::Rings;
pub(crate) use rings::{Attention, Sides};
#[doc(hidden)]
pub use sharing::yield_processor;
pub use sinks::{ConnSink, End, FaultSink, Host, Incoming, ListenerSink};
pub(crate) use sinks::{FaultTarget, Reporter};
pub use timers::{TimerKey, Timers};
pub use words::{load_words, store_words};
pub use work::{Completion, WorkId};

pub use crate::endpoint::QpLock;
pub use crate::memory::DeviceRange;
pub use crate::queue::Completions;
pub use crate::work::Segment;
use crate::{Access, Address, Attributes, EndpointShape, Error, OpenError, Result};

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
/// - A posted segment is touched only until its entry is done or its [`Ep::close`] (for a shared receive,
///   [`Srq::close`]) succeeds, and never if its post is refused. Only receives, reads and atomics write to one.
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

    /// Makes a device's completion queue with room for `capacity` completions. A provider that moves the rings' cursors
    /// itself has none.
    fn create_evd(&self, _capacity: u32, _cno: Arc<dyn Cno>) -> Result<Option<Box<dyn Evd>>> {
        Ok(None)
    }

    /// Makes an endpoint that can take receives at once.
    fn create_ep(&self, config: EpConfig<'_>) -> Result<(Arc<dyn Ep>, Box<dyn Qp>)>;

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

    /// The provider's thread, if it serves this adapter alone and its passes are brief enough for a consumer to make. One
    /// that has to sleep then does so on the thread's descriptor, and is woken with no thread in between.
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

    /// Registers a device's memory, which only the card may then touch: not even a short write is copied inline. Needs
    /// [`Abilities::DEVICE_MEMORY`](crate::Abilities::DEVICE_MEMORY).
    ///
    /// # Safety
    ///
    /// As for [`register`](Self::register).
    unsafe fn register_device(&self, _range: DeviceRange, _access: Access) -> Result<Arc<dyn Region>> {
        Err(Error::Unsupported("device memory"))
    }

    /// Says that the bytes of later regions may be written in any order, before the completion that follows them.
    fn relax_ordering(&self) {}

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

    /// Comes before each [`Qp::bind`], with the endpoint's lock not held, for a provider that must wait for a peer in
    /// order to end the present binding.
    fn prepare_bind(&self) -> Result<()> {
        Ok(())
    }
}

/// A shared receive queue.
pub trait Srq: Any + Send + Sync {
    /// Queues a receive, with no endpoint's lock held. The endpoint that uses it calls [`Rings::take_shared`], or its
    /// device reports the id `EpConfig::shared_id.with_slot(slot)`. `slot` is below 2^24.
    ///
    /// # Safety
    ///
    /// The segments are as [`Ring::segments`] promises.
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

/// A device's completion queue. The core keeps its capacity at or above the depths of the work queues that use it, as far as
/// [`Limits::max_events`](crate::Limits::max_events) allows.
pub trait Evd: Send {
    /// What [`Ia::create_ep`] needs in order to attach an endpoint.
    fn attachment(&self) -> Arc<dyn Any + Send + Sync>;

    /// Hands over waiting completions without blocking: any number, but at least one if there is one.
    fn poll(&mut self, out: &mut Completions<'_>);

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
    /// How the provider's thread reaches the [`Qp`].
    pub lock: QpLock,
    /// The [`Evd::attachment`] for request completions, if the provider makes such queues and requests can be posted.
    pub request_evd: Option<Arc<dyn Any + Send + Sync>>,
    /// The same for receives. It may be the same queue.
    pub recv_evd: Option<Arc<dyn Any + Send + Sync>>,
    /// Where its receives come from, if they are not posted on it.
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

/// The data path of one connection. Every call is made under the endpoint's lock, so it needs no lock or queue of its
/// own, and must not block.
///
/// Work succeeds in the order of its ring, until some [fails](Rings::fail) or the connection ends. The core flushes the
/// rest itself, and never exceeds the shape. A bad key or range fails its entry, and is no reason to refuse the post.
pub trait Qp: Any + Send {
    /// Requests have been posted. Starts as many from [`started`](Ring::started) on as it can. An error refuses all that
    /// are left, and the consumer gets them back. It is called again when the connection is established, if any are left.
    fn post_requests(&mut self, rings: &mut Rings) -> Result<(), Box<Error>>;

    /// The same for receives. A provider that takes them from the ring as messages arrive need not start them.
    fn post_receives(&mut self, _rings: &mut Rings) -> Result<(), Box<Error>> {
        Ok(())
    }

    /// As [`post_requests`](Self::post_requests), when the newest request is to end the window's binding, if any, and make
    /// `bind`, if any. Returns the new key, or 0.
    fn bind(&mut self, _rings: &mut Rings, _window: &dyn Window, _bind: Option<Bind<'_>>) -> Result<u32> {
        Err(Error::Unsupported("windows"))
    }

    /// Moves what it can, for a consumer's poll. The core polls an endpoint for as long as these calls
    /// now and then call [`Rings::keep_polling`], unless the provider has an [`Evd`].
    fn progress(&mut self, _rings: &mut Rings) {}

    /// Says that a queue with many busy endpoints is about to make [progress](Self::progress) on this one. It may ask the
    /// processor for the cache lines that it will need.
    fn prefetch(&self) {}

    /// Says that a side [is no longer polled](Rings::is_polled), so the provider's thread must move its work.
    fn arm(&mut self, _rings: &mut Rings) {}

    /// For one that wraps another provider's: the inner one, which that provider's [`QpLock`] leads to.
    fn wrapped(&mut self) -> Option<&mut dyn Qp> {
        None
    }
}

/// Makes and ends one connection. Its calls are made with the endpoint's lock not held.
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

    /// Stops all transfers and attempts, and tells the peer if it does not know. It is called once, in any state,
    /// and does not depend on the peer. Work that had finished is done, or can be polled, when it returns.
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
