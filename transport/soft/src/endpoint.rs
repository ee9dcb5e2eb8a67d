//! The core's endpoint trait, over a queue pair and a provider's way of connecting.

use std::sync::Arc;

use dat_core::provider::{
    self, Bind, ConnSink, ListResult, RecvEntry, Segment, SendEntry, Window as _, WorkId, downcast, post_each,
};
use dat_core::{Address, DtoStatus, Error, PostFlags, Result, Work};

use crate::keys::{Binding, Window};
use crate::{Link, Nic, QueuePair};

/// Where a connect goes.
#[derive(Clone, Copy, Debug)]
pub struct Dial<'a> {
    /// The peer adapter.
    pub address: Address,
    /// The listener.
    pub qualifier: u64,
    /// The request's private data.
    pub private_data: &'a [u8],
}

/// Sets up one endpoint's links. For a reliable endpoint, success is [`QueuePair::start`]. For a datagram one it is
/// [`ConnSink::resolved`], after [`Nic::add_route`] on both sides unless the requester [has one](Nic::has_route).
pub trait Connector<L>: Send + Sync + 'static {
    /// Serves [`Ep::connect`](provider::Ep::connect).
    fn connect(&self, pair: &Arc<QueuePair<L>>, dial: Dial<'_>, sink: ConnSink) -> Result<()>;

    /// Serves [`Ep::accept`](provider::Ep::accept).
    fn accept(
        &self,
        pair: &Arc<QueuePair<L>>,
        request: Box<dyn provider::Request>,
        private_data: &[u8],
        sink: ConnSink,
    );

    /// Gives up the attempts of a queue pair that has been disconnected.
    fn abandon(&self, pair: &Arc<QueuePair<L>>);

    /// A status with which the next request is to fail, for a provider that injects faults.
    #[inline]
    fn injected_failure(&self) -> Option<DtoStatus> {
        None
    }

    /// Nothing calls this any more.
    #[doc(hidden)]
    fn plans_failures(&self) -> bool {
        false
    }
}

pub(crate) struct Endpoint<L, C> {
    pub nic: Arc<Nic<L>>,
    pub pair: Arc<QueuePair<L>>,
    pub connector: C,
}

impl<L: Link, C: Connector<L>> Endpoint<L, C> {
    #[inline(never)]
    fn send_datagrams(&self, list: &[SendEntry<'_>]) -> ListResult {
        post_each(list, |entry| {
            let Work::SendTo(peer) = *entry.work else { return Err(Error::Unsupported("this operation")) };
            let route = self.nic.route_to(peer)?;
            let bytes = self.pair.take_datagram(entry.id, entry.segments, self.connector.injected_failure());
            if let Some((route, bytes)) = route.zip(bytes) {
                route.forward_datagram(peer.queue_pair, bytes);
            }
            Ok(())
        })
    }
}

impl<L: Link, C: Connector<L>> provider::Ep for Endpoint<L, C> {
    fn connect(&self, address: Address, qualifier: u64, private_data: &[u8], sink: ConnSink) -> Result<()> {
        self.connector.connect(&self.pair, Dial { address, qualifier, private_data }, sink)
    }

    fn accept(&self, request: Box<dyn provider::Request>, private_data: &[u8], sink: ConnSink) {
        self.connector.accept(&self.pair, request, private_data, sink);
    }

    unsafe fn post(&self, id: WorkId, work: &Work, segments: &[Segment], flags: PostFlags) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.post_list(&[SendEntry::new(id, work, segments, flags)]) }.map_err(|(_, why)| why)
    }

    unsafe fn post_recv(&self, id: WorkId, segments: &[Segment]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.post_recv_list(&[RecvEntry::new(id, segments)]) }.map_err(|(_, why)| why)
    }

    unsafe fn post_list(&self, list: &[SendEntry<'_>]) -> ListResult {
        if self.pair.is_datagram() {
            return self.send_datagrams(list);
        }
        self.pair.post(
            &mut self.pair.state.lock(),
            #[inline(always)]
            |engine, link| {
                list.iter().for_each(
                    #[inline(always)]
                    |entry| engine.post(link, entry, self.connector.injected_failure()),
                )
            },
        );
        Ok(())
    }

    unsafe fn post_recv_list(&self, list: &[RecvEntry<'_>]) -> ListResult {
        self.pair.post_receives(list);
        Ok(())
    }

    /// No earlier request of this side can depend on a window, so a bind takes effect at once and only completes in turn.
    fn bind(&self, id: WorkId, window: &dyn provider::Window, bind: Option<Bind<'_>>, _: PostFlags) -> Result<u32> {
        let window = downcast::<Window>(window)?;
        let state = &mut match self.connector.injected_failure() {
            Some(status) => {
                self.pair.post_ended(&mut self.pair.state.lock(), id, Err(status));
                return Ok(0);
            }
            None => window.revoke().map(|()| self.pair.state.lock())?,
        };
        let binding = bind.map(|Bind { address, len, access, .. }| Binding {
            user: self.pair.dependant(),
            key: state.engine.keys.add_window(address, len, access),
            memory: address..address + len,
        });
        let key = binding.as_ref().map_or(0, |binding| binding.key);
        *window.bound.lock() = binding;
        self.pair.post_ended(state, id, Ok(()));
        Ok(key)
    }

    fn disconnect(&self) {
        self.pair.disconnect();
        if self.pair.is_datagram() {
            self.nic.remove_datagram_pair(self.pair.number());
        }
        self.connector.abandon(&self.pair);
    }

    fn close(&self) -> Result<()> {
        self.pair.fence_peer()
    }
}
