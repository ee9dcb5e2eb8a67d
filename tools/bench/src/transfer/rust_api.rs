//! udapl's Rust API: the safe calls on the library's memory, and the raw ones on the heap.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use udapl::raw::{Region, Segment};
use udapl::{
    Access, Buffer, Completion, ConnChange, Endpoint, EndpointConfig, Event, EventQueue, Op, PostFlags, RecvRequest,
    Work, WorkRequest, Zone,
};

use super::{Channel, Setup, heap_slots};
use crate::lists::LIST_LEN;

const TIME_LIMIT: Option<Duration> = Some(Duration::from_secs(60));

struct Connection {
    endpoint: Endpoint,
    zone: Zone,
    queue: EventQueue,
    events: Vec<Event>,
}

impl Connection {
    fn open(name: &str, setup: &Setup) -> Result<Self> {
        let adapter = udapl::open(name)?;
        let (zone, queue) = (adapter.create_zone()?, adapter.create_queue(2 * setup.slots as u32 + 2)?);
        let mut config = EndpointConfig::new(&zone, &queue);
        (config.shape.max_requests, config.shape.max_receives) = (setup.slots as u32, setup.slots as u32);
        let (endpoint, listener) = (adapter.create_endpoint(&config)?, adapter.listen(None, &queue)?);
        let qualifier = setup.exchange(listener.qualifier())?;
        if setup.is_client {
            endpoint.connect(adapter.address(), qualifier, &[], TIME_LIMIT)?;
        }
        loop {
            match queue.wait(TIME_LIMIT)? {
                Event::Request(request) => request.accept(&endpoint, &[])?,
                Event::Connection(event) if event.change == ConnChange::Established => break,
                other => bail!("unexpected {other:?}"),
            }
        }
        Ok(Self { endpoint, zone, queue, events: Vec::new() })
    }

    /// Passes on each completion, with 0 for a send and 1 for a receive.
    #[inline(always)]
    fn poll(&mut self, mut finish: impl FnMut(usize, Completion)) -> Result<()> {
        self.queue.try_next_many(&mut self.events)?;
        for event in self.events.drain(..) {
            match event {
                Event::Completion(done) if done.result.is_ok() => finish((done.op == Op::Receive).into(), done),
                other => bail!("unexpected {other:?}"),
            }
        }
        Ok(())
    }
}

pub struct OnBuffers {
    connection: Connection,
    /// For sends and for receives. A slot is empty while its buffer is posted.
    buffers: [Vec<Option<Buffer>>; 2],
}

impl OnBuffers {
    pub(super) fn open(name: &str, setup: &Setup) -> Result<Self> {
        let connection = Connection::open(name, setup)?;
        let pool = connection.zone.pool(2 * setup.slots, setup.size)?;
        let buffers = [(); 2].map(|()| (0..setup.slots).map(|_| pool.take()).collect());
        Ok(Self { connection, buffers })
    }

    #[inline(always)]
    fn take(&mut self, side: usize, slot: usize) -> Result<Buffer> {
        self.buffers[side][slot].take().context("the slot is in flight")
    }
}

impl Channel for OnBuffers {
    #[inline(always)]
    fn outgoing(&mut self, slot: usize) -> Option<&mut [u8]> {
        self.buffers[0][slot].as_deref_mut()
    }

    #[inline(always)]
    fn send(&mut self, slot: usize) -> Result<()> {
        let buffer = self.take(0, slot)?;
        Ok(self.connection.endpoint.post_send(buffer, slot as u64)?)
    }

    #[inline(always)]
    fn incoming(&mut self, slot: usize) -> Option<&[u8]> {
        self.buffers[1][slot].as_deref()
    }

    #[inline(always)]
    fn receive(&mut self, slot: usize) -> Result<()> {
        let buffer = self.take(1, slot)?;
        Ok(self.connection.endpoint.post_recv(buffer, slot as u64)?)
    }

    #[inline(always)]
    fn poll(&mut self) -> Result<()> {
        self.connection.poll(|side, mut done| self.buffers[side][done.cookie as usize] = done.buffers.pop())
    }
}

/// As [`OnBuffers`], but work is posted when there is a list of it, or when the loop waits.
pub struct InLists {
    single: OnBuffers,
    sends: Vec<WorkRequest>,
    receives: Vec<RecvRequest>,
}

impl InLists {
    pub(super) fn open(name: &str, setup: &Setup) -> Result<Self> {
        Ok(Self { single: OnBuffers::open(name, setup)?, sends: Vec::new(), receives: Vec::new() })
    }

    fn post(&mut self) -> Result<()> {
        self.single.connection.endpoint.post_list(&mut self.sends)?;
        Ok(self.single.connection.endpoint.post_recv_list(&mut self.receives)?)
    }
}

impl Channel for InLists {
    #[inline(always)]
    fn outgoing(&mut self, slot: usize) -> Option<&mut [u8]> {
        self.single.outgoing(slot)
    }

    #[inline(always)]
    fn send(&mut self, slot: usize) -> Result<()> {
        self.sends.push(WorkRequest::new(Work::Send, self.single.take(0, slot)?, slot as u64));
        if self.sends.len() == LIST_LEN { self.post() } else { Ok(()) }
    }

    #[inline(always)]
    fn incoming(&mut self, slot: usize) -> Option<&[u8]> {
        self.single.incoming(slot)
    }

    #[inline(always)]
    fn receive(&mut self, slot: usize) -> Result<()> {
        self.receives.push(RecvRequest::new(self.single.take(1, slot)?, slot as u64));
        if self.receives.len() == LIST_LEN { self.post() } else { Ok(()) }
    }

    #[inline(always)]
    fn poll(&mut self) -> Result<()> {
        self.post()?;
        self.single.poll()
    }
}

pub struct OnHeap {
    connection: Connection,
    /// For sends and for receives: each slot, and whether it is not posted.
    slots: [Vec<(Segment, bool)>; 2],
    _region: Region,
}

impl OnHeap {
    pub(super) fn open(name: &str, setup: &Setup) -> Result<Self> {
        let (connection, memory) = (Connection::open(name, setup)?, heap_slots(setup.stride(), 2 * setup.slots));
        let (len, start) = (memory.len(), memory.as_mut_ptr());
        // SAFETY: the memory lasts as long as the process, and no peer gets a right to it.
        let region = unsafe { connection.zone.register(start, len, Access::LOCAL_WRITE) }?;
        let address = |index| (start.expose_provenance() + index * setup.stride()) as u64;
        let slot = |index| (Segment { address: address(index), len: setup.size as u32, key: region.local_key() }, true);
        let slots = [0, setup.slots].map(|first| (first..first + setup.slots).map(slot).collect());
        Ok(Self { connection, slots, _region: region })
    }

    #[inline(always)]
    fn unposted(&mut self, side: usize, slot: usize) -> Option<&mut [u8]> {
        let (Segment { address, len, .. }, is_ours) = self.slots[side][slot];
        let start = std::ptr::with_exposed_provenance_mut(address as usize);
        // SAFETY: the segment is in the heap's slots, and no posted work has it.
        is_ours.then(|| unsafe { std::slice::from_raw_parts_mut(start, len as usize) })
    }

    #[inline(always)]
    fn take(&mut self, side: usize, slot: usize) -> [Segment; 1] {
        let (segment, is_ours) = &mut self.slots[side][slot];
        *is_ours = false;
        [*segment]
    }
}

impl Channel for OnHeap {
    #[inline(always)]
    fn outgoing(&mut self, slot: usize) -> Option<&mut [u8]> {
        self.unposted(0, slot)
    }

    #[inline(always)]
    fn send(&mut self, slot: usize) -> Result<()> {
        let segments = self.take(0, slot);
        // SAFETY: the slot is not handed out again until its completion.
        Ok(unsafe { self.connection.endpoint.post_raw(&Work::Send, &segments, slot as u64, PostFlags::empty()) }?)
    }

    #[inline(always)]
    fn incoming(&mut self, slot: usize) -> Option<&[u8]> {
        self.unposted(1, slot).map(|bytes| &*bytes)
    }

    #[inline(always)]
    fn receive(&mut self, slot: usize) -> Result<()> {
        let segments = self.take(1, slot);
        // SAFETY: the slot is not handed out again until its completion.
        Ok(unsafe { self.connection.endpoint.post_recv_raw(&segments, slot as u64) }?)
    }

    #[inline(always)]
    fn poll(&mut self) -> Result<()> {
        self.connection.poll(|side, done| self.slots[side][done.cookie as usize].1 = true)
    }
}
