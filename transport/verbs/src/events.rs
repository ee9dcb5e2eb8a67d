//! Carries a device's asynchronous events to the objects that they concern.

use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};

use dat_core::provider::{Cno, FaultSink};
use ibverbs_sys::*;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::data_path::DataPath;
use crate::error::check;
use crate::queue_pair::QueuePair;

/// The provider's thread may take the event that a caller is waiting for, so the caller looks again this often.
const LOOK_AGAIN: Timespec = Timespec { tv_sec: 0, tv_nsec: 1_000_000 };
/// A card takes microseconds to raise the event. This only keeps one that never does from hanging its consumer.
const MOST_LOOKS: u32 = 1000;

enum Subject {
    QueuePair(Weak<QueuePair>),
    CompletionQueue(Arc<dyn Cno>),
    SharedQueue(FaultSink),
    Adapter,
}

impl DataPath {
    pub(crate) fn route_async_events(&self) {
        let context = &self.device.context;
        let mut event = ibv_async_event::default();
        // SAFETY: the context is open, and `event` is writable.
        while check(unsafe { (context.library.ibv_get_async_event)(context.as_ptr(), &mut event) }).is_ok() {
            // SAFETY: the event is not acknowledged yet.
            let subject = unsafe { self.subject_of(&event) };
            // Destroying the subject waits for this, so it comes before anything that could drop the subject.
            // SAFETY: the event has just been read.
            unsafe { (context.library.ibv_ack_async_event)(&mut event) };
            log::debug!("{}: asynchronous event {}", self.device.name(), event.event_type);
            if matches!(event.event_type, IBV_EVENT_GID_CHANGE | IBV_EVENT_LID_CHANGE) {
                self.device.note_address_change();
            }
            if let Some(subject) = subject {
                self.deliver(subject, event.event_type);
            }
        }
    }

    /// Routes events on this thread, which may be the provider's own, until `is_over` holds or the device cannot raise
    /// any. Returns false if it gave up first.
    pub(crate) fn route_async_events_until(&self, is_over: impl Fn() -> bool) -> bool {
        // SAFETY: the device keeps its descriptor open.
        let descriptor = unsafe { BorrowedFd::borrow_raw(self.device.event_descriptor()) };
        self.device.context.is_inherited()
            || (0..MOST_LOOKS).any(|_| {
                // A failure only cuts the pause short.
                let _ = poll(&mut [PollFd::new(&descriptor, PollFlags::IN)], Some(&LOOK_AGAIN));
                self.route_async_events();
                is_over() || self.has_failed()
            })
    }

    /// # Safety
    /// The event is unacknowledged, which keeps its element alive.
    unsafe fn subject_of(&self, event: &ibv_async_event) -> Option<Subject> {
        let objects = self.objects.lock();
        // SAFETY: the event's type says which member of the union is set, and the caller promises that it is alive.
        unsafe {
            Some(match event.event_type {
                IBV_EVENT_CQ_ERR => Subject::CompletionQueue(
                    objects.completion_queues.get(&(*event.element.cq).cq_context.addr())?.clone(),
                ),
                IBV_EVENT_QP_FATAL
                | IBV_EVENT_QP_REQ_ERR
                | IBV_EVENT_QP_ACCESS_ERR
                | IBV_EVENT_COMM_EST
                | IBV_EVENT_QP_LAST_WQE_REACHED => {
                    Subject::QueuePair(objects.queue_pairs.get(&(*event.element.qp).qp_num)?.clone())
                }
                IBV_EVENT_SRQ_ERR | IBV_EVENT_SRQ_LIMIT_REACHED => {
                    Subject::SharedQueue(objects.shared_queues.get(&(*event.element.srq).srq_context.addr())?.clone())
                }
                IBV_EVENT_PORT_ERR | IBV_EVENT_LID_CHANGE | IBV_EVENT_PKEY_CHANGE | IBV_EVENT_SM_CHANGE
                    if event.element.port_num == self.device.port().number.into() =>
                {
                    Subject::Adapter
                }
                IBV_EVENT_DEVICE_FATAL => Subject::Adapter,
                _ => return None,
            })
        }
    }

    fn deliver(&self, subject: Subject, event: ibv_event_type) {
        let disturbed = |what| self.host.disturbed(format!("{}: the port's {what} changed", self.device.name()));
        match (subject, event) {
            (Subject::QueuePair(queue_pair), _) => {
                let Some(queue_pair) = queue_pair.upgrade() else { return };
                match event {
                    IBV_EVENT_COMM_EST => queue_pair.data_came_early(),
                    IBV_EVENT_QP_LAST_WQE_REACHED => {
                        queue_pair.holds_shared_receive.store(false, Ordering::Release);
                        queue_pair.broke("the queue pair entered the error state");
                    }
                    IBV_EVENT_QP_REQ_ERR => queue_pair.faulted("the peer sent an invalid request"),
                    IBV_EVENT_QP_ACCESS_ERR => queue_pair.faulted("the peer used a wrong key, range or right"),
                    _ => queue_pair.faulted("the device failed the queue pair"),
                }
            }
            (Subject::CompletionQueue(cno), _) => cno.overrun(),
            (Subject::SharedQueue(faults), IBV_EVENT_SRQ_LIMIT_REACHED) => faults.low_watermark(),
            (Subject::SharedQueue(faults), _) => faults.broken("the device failed the shared receive queue"),
            (Subject::Adapter, IBV_EVENT_PORT_ERR) => self.fail("the link went down"),
            (Subject::Adapter, IBV_EVENT_LID_CHANGE) => disturbed("LID"),
            (Subject::Adapter, IBV_EVENT_PKEY_CHANGE) => disturbed("partition table"),
            (Subject::Adapter, IBV_EVENT_SM_CHANGE) => disturbed("subnet manager"),
            (Subject::Adapter, _) => self.fail("the device failed or was removed"),
        }
    }
}
