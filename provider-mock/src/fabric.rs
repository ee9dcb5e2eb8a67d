//! The test's handle on a fabric.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use dat_core::{
    Adapter, AdapterOptions, AsyncKind, DtoStatus, Error, Event, EventQueue, ObjectId, ObjectKind, OpenError, Result,
    Streams,
};

use crate::network::{Network, Outage};
use crate::port::Port;
use crate::{Message, Mishap, adapter};

/// A network of mock adapters, with its clock and its faults. Clones are handles on the same one.
///
/// A method that is given an adapter fails with [`Error::Foreign`] unless that is open on this fabric.
#[derive(Clone)]
pub struct Fabric {
    network: Arc<Network>,
    adapter_name: String,
}

impl Fabric {
    /// Makes a fabric with no thread, on which nothing happens until [`advance`](Self::advance) or
    /// [`wait`](Self::wait) moves its clock. The same seed and the same calls give the same events at the same times.
    pub fn new(seed: u64) -> Self {
        Self { network: Network::new(Some(seed)), adapter_name: "mock".into() }
    }

    /// The real-time fabric of the adapters that this process opens as `mock:NAME`, or with `""` as `mock`.
    pub fn named(name: &str) -> Self {
        let name = name.trim();
        let adapter_name = if name.is_empty() { "mock".into() } else { format!("mock:{name}") };
        Self { network: Network::named(name), adapter_name }
    }

    /// Opens an adapter on it.
    pub fn open(&self) -> Result<Adapter, OpenError> {
        self.open_with(&AdapterOptions::default())
    }

    /// Like [`open`](Self::open), with settings.
    pub fn open_with(&self, options: &AdapterOptions) -> Result<Adapter, OpenError> {
        Adapter::from_provider(&self.adapter_name, options, |host| Ok(adapter::open(&self.network, host)?))
    }

    /// The time on its clock since it was made.
    pub fn elapsed(&self) -> Duration {
        self.network.clock.elapsed()
    }

    /// Lets `time` pass, and all that is due in it happen. On a real-time fabric it sleeps.
    pub fn advance(&self, time: Duration) {
        if self.network.clock.is_real() {
            return std::thread::sleep(time);
        }
        let end = self.network.clock.after(time);
        while self.step(end) {}
    }

    /// Lets time pass until `queue` has an event, and removes that. Use it in place of [`EventQueue::wait`], which
    /// does not move a test's clock. After `timeout` it fails with [`Error::TimedOut`].
    pub fn wait(&self, queue: &EventQueue, timeout: Duration) -> Result<Event> {
        if self.network.clock.is_real() {
            return queue.wait(Some(timeout));
        }
        let (end, mut has_time) = (self.network.clock.after(timeout), true);
        loop {
            match queue.try_next()? {
                Some(event) => return Ok(event),
                None if has_time => has_time = self.step(end),
                None => return Err(Error::TimedOut),
            }
        }
    }

    /// Moves the clock to the next thing that is due by `end` and runs it, or else moves it to `end`.
    fn step(&self, end: Instant) -> bool {
        let next = self.network.next_due().filter(|next| *next <= end);
        self.network.clock.reach(next.unwrap_or(end));
        self.network.run_due();
        next.is_some() && !self.network.clock.has_run_out()
    }

    /// Has `mishap` befall the next `message` that any adapter sends. Further calls cover the ones after it.
    pub fn disturb(&self, message: Message, mishap: Mishap) {
        self.network.plan_mishap(message, mishap);
    }

    /// Has the `nth` request that is posted on `adapter` from now on, counting from 1, complete with `status` and not
    /// be carried out. That breaks its connection. Binds and datagrams count; receives do not.
    pub fn fail_operation(&self, adapter: &Adapter, nth: u64, status: DtoStatus) -> Result<()> {
        if nth == 0 {
            return Err(Error::Invalid { name: "nth", why: "the next request is number 1".into() });
        }
        self.port(adapter).map(|port| port.plan_failure(nth, status))
    }

    /// Stops all traffic between two adapters. Their connections break after the dead-peer time, unless it is
    /// [healed](Self::heal) first.
    pub fn partition(&self, one: &Adapter, other: &Adapter) -> Result<()> {
        self.set_partition(one, other, true)
    }

    /// Ends a partition. Connections that outlasted it go on, with nothing lost.
    pub fn heal(&self, one: &Adapter, other: &Adapter) -> Result<()> {
        self.set_partition(one, other, false)
    }

    fn set_partition(&self, one: &Adapter, other: &Adapter, parted: bool) -> Result<()> {
        let (one, other) = (self.port(one)?, self.port(other)?);
        self.network.set_partition(&one, &other, parted);
        Ok(())
    }

    /// Acts as if the adapter's process had died: its peers are disconnected, and its listeners and unanswered
    /// requests are gone. The adapter itself fails, so that its buffers come back.
    pub fn kill(&self, adapter: &Adapter) -> Result<()> {
        self.report(adapter, |port| self.network.put_out_of_use(port, Outage::Killed))
    }

    /// Acts as if the adapter's device had died: its connections break and its waiters wake at once, and its peers
    /// hear nothing until the dead-peer time.
    pub fn fail_adapter(&self, adapter: &Adapter) -> Result<()> {
        self.report(adapter, |port| self.network.put_out_of_use(port, Outage::Failed))
    }

    /// Has the device report an async error for the adapter's object with this id, or for the adapter itself.
    /// [`AsyncKind::EndpointBroken`] also disconnects its endpoint, and [`AsyncKind::SharedQueueBroken`] marks its
    /// queue as broken. An id that names nothing of the adapter's is ignored, like any report on a freed object.
    pub fn raise(&self, adapter: &Adapter, kind: AsyncKind, object: ObjectId) -> Result<()> {
        self.report(adapter, |port| {
            port.host.inject(kind, object, format!("the test raised {kind:?}"));
            Ok(())
        })
    }

    /// Overflows a queue, which is reported as [`AsyncKind::Overflow`].
    ///
    /// A queue that takes software events is left full of `Event::Software(0)`, so it turns more events away until it
    /// is read. An adapter's async queue becomes [`Error::Catastrophic`]. Any other only has its overrun reported.
    pub fn overflow(&self, queue: &EventQueue) -> Result<()> {
        let (adapter, status) = (queue.adapter(), queue.status()?);
        let mut past_capacity = status.queued..=status.capacity;
        self.port(&adapter)?;
        if adapter.async_queue()? == *queue {
            past_capacity.try_for_each(|_| self.raise(&adapter, AsyncKind::Overflow, adapter.id()))
        } else if queue.streams().contains(Streams::SOFTWARE) {
            match past_capacity.try_for_each(|_| queue.post(0)) {
                Err(Error::EventQueueFull { .. }) => Ok(()),
                other => other,
            }
        } else {
            self.raise(&adapter, AsyncKind::Overflow, queue.id())
        }
    }

    /// Gives the core an adapter's event, and has it act on that.
    fn report(&self, adapter: &Adapter, event: impl FnOnce(&Port) -> Result<()>) -> Result<()> {
        let port = self.port(adapter)?;
        event(&port)?;
        port.host.run(self.network.clock.now());
        Ok(())
    }

    fn port(&self, adapter: &Adapter) -> Result<Arc<Port>> {
        let port = self.network.ports().into_iter().find(|port| port.device() == adapter.attributes().device);
        port.ok_or(Error::Foreign(ObjectKind::Adapter))
    }
}

impl fmt::Debug for Fabric {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Fabric").field("real_time", &self.network.clock.is_real()).finish_non_exhaustive()
    }
}
