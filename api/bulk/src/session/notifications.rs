//! Notifications, and the credit that keeps a sender from filling its peer's memory with them.

use std::collections::VecDeque;
use std::sync::Arc;

use super::jobs::Delivery;
use super::message::Message;
use super::{JobId, Session};
use crate::{Batch, Error, ErrorKind, Result};

/// What a peer's program may leave unread. Later notifications wait, and so do their batches' outcomes.
const CREDIT: Amount = Amount { count: 4096, bytes: 16 << 20 };
/// The peer is told each time that the program has taken this much.
const CREDIT_STEP: Amount = Amount { count: 64, bytes: 1 << 20 };
/// The memory that notifications which nobody waits for may take while they have no credit, and what each takes beside its text.
const MOST_WAITING: usize = 64 << 20;
const OVERHEAD: usize = 64;
/// What a peer may have sent ahead of its credit. One that closes sends all that are waiting, which would otherwise be lost.
const CREDIT_AT_CLOSE: Amount = Amount {
    count: CREDIT.count + (MOST_WAITING / OVERHEAD) as u64,
    bytes: CREDIT.bytes + (MOST_WAITING + 2 * Batch::MAX_NOTIFICATION) as u64,
};
/// No notification joins a stream that has this much unsent, so that other messages are not held up for long.
const MOST_UNSENT: usize = 64 << 10;

/// A batch's notification.
#[derive(Clone)]
pub(crate) struct Notice {
    pub bytes: Arc<[u8]>,
    /// Whether the batch's success waits until the peer has it.
    pub is_confirmed: bool,
}

#[derive(Clone, Copy, Default)]
struct Amount {
    count: u64,
    bytes: u64,
}

impl Amount {
    fn add(&mut self, bytes: &[u8]) {
        self.count += 1;
        self.bytes += bytes.len() as u64;
    }

    /// Whether it is ahead of `earlier` by as much as `step`, in either measure.
    fn leads(self, earlier: Self, step: Self) -> bool {
        self.count - earlier.count >= step.count || self.bytes - earlier.bytes >= step.bytes
    }
}

enum Waiting {
    Bytes(Box<[u8]>),
    Job(JobId),
}

#[derive(Default)]
pub(super) struct Notifications {
    waiting: VecDeque<Waiting>,
    waiting_size: usize,
    /// How many of those belong to jobs that have been aborted.
    withdrawn: usize,
    /// This side's notifications, and those of them that the peer's program is known to have taken.
    sent: Amount,
    credited: Amount,
    /// Where the last one ends in the stream, and where those end whose jobs wait for that.
    last_offset: u64,
    unconfirmed: VecDeque<(u64, JobId)>,

    unread: VecDeque<Vec<u8>>,
    /// The peer's notifications, those that the program has taken, and those that the peer knows it has.
    arrived: Amount,
    taken: Amount,
    told: Amount,
    /// The memory that unread ones may take while the peer is told that they have been taken.
    allowance: usize,
    /// How many the program may see.
    shown: u64,
}

pub(super) fn check_len(bytes: &[u8]) -> Result<()> {
    let (len, limit) = (bytes.len(), Batch::MAX_NOTIFICATION);
    if len > limit {
        return Err(Error::invalid(format_args!("the notification has {len} bytes, above the limit of {limit}")));
    }
    Ok(())
}

impl Session {
    fn has_credit(&self) -> bool {
        let credit = if self.is_closing() { CREDIT_AT_CLOSE } else { CREDIT };
        !self.notifications.sent.leads(self.notifications.credited, credit)
    }

    fn may_notify(&self) -> bool {
        self.has_credit() && self.channel.unsent() < MOST_UNSENT && self.fences.are_confirmed()
    }

    /// Sends a notification that nothing waits for.
    #[inline]
    pub fn send(&mut self, bytes: &[u8]) -> Result<()> {
        check_len(bytes)?;
        if let Some((why, _)) = &self.ending {
            return Err(why.clone());
        }
        if self.notifications.waiting.is_empty() && self.may_notify() {
            self.push_notification(bytes, false);
            return Ok(());
        }
        if self.notifications.waiting_size >= MOST_WAITING {
            let why =
                format!("{} MiB of notifications are waiting for {}", MOST_WAITING >> 20, self.notification_wait());
            return Err(Error::new(ErrorKind::Busy, why));
        }
        self.notifications.waiting_size += OVERHEAD + bytes.len();
        self.notifications.waiting.push_back(Waiting::Bytes(bytes.into()));
        Ok(())
    }

    /// Returns where it ends in the stream.
    #[inline]
    fn push_notification(&mut self, bytes: &[u8], is_confirmed: bool) -> u64 {
        let message = Message::Notification(bytes);
        let offset = if is_confirmed { self.channel.push_awaited(&message) } else { self.channel.push(&message) };
        self.notifications.sent.add(bytes);
        self.notifications.last_offset = offset;
        self.counters.notifications_sent += 1;
        offset
    }

    /// Sends the notification of a job whose bytes have moved, or has it wait for its turn.
    pub(super) fn notify_for(&mut self, id: JobId, notice: Notice) -> Delivery {
        if self.notifications.waiting.is_empty() && self.may_notify() {
            return self.deliver(id, &notice);
        }
        self.notifications.waiting.push_back(Waiting::Job(id));
        Delivery::Waiting(notice)
    }

    fn deliver(&mut self, id: JobId, notice: &Notice) -> Delivery {
        let offset = self.push_notification(&notice.bytes, notice.is_confirmed);
        if !notice.is_confirmed {
            return Delivery::Done;
        }
        self.notifications.unconfirmed.push_back((offset, id));
        Delivery::Unconfirmed
    }

    /// Follows the abort of a job whose notification was waiting.
    pub(super) fn withdraw_notification(&mut self) {
        let Notifications { waiting, withdrawn, .. } = &mut self.notifications;
        *withdrawn += 1;
        if 2 * *withdrawn >= waiting.len() {
            let is_waiting = |id| self.jobs.get(id).is_some_and(|job| matches!(job.delivery, Delivery::Waiting(_)));
            let kept = waiting.iter().map(|it| if let Waiting::Job(id) = it { is_waiting(id) } else { true });
            let mut kept = kept.collect::<Vec<_>>().into_iter();
            waiting.retain(|_| kept.next() == Some(true));
            *withdrawn = 0;
        }
    }

    #[inline]
    pub(super) fn admit_notifications(&mut self) {
        while !self.notifications.waiting.is_empty() && self.may_notify() {
            match self.notifications.waiting.pop_front() {
                Some(Waiting::Bytes(bytes)) => {
                    self.notifications.waiting_size -= OVERHEAD + bytes.len();
                    self.push_notification(&bytes, false);
                }
                Some(Waiting::Job(id)) => match self.jobs.get(&id).map(|job| job.delivery.clone()) {
                    Some(Delivery::Waiting(notice)) => {
                        let delivery = self.deliver(id, &notice);
                        self.set_delivery(id, delivery);
                    }
                    _ => self.notifications.withdrawn -= 1,
                },
                None => {}
            }
        }
    }

    /// Follows an acknowledgement.
    #[inline]
    pub(super) fn confirm_notifications(&mut self) {
        while let Some(&(_, id)) = self.notifications.unconfirmed.front().filter(|it| it.0 <= self.channel.acked) {
            self.notifications.unconfirmed.pop_front();
            self.set_delivery(id, Delivery::Done);
        }
    }

    pub(super) fn take_credit(&mut self, count: u64, bytes: u64) {
        let Notifications { sent, credited, .. } = &mut self.notifications;
        *credited = Amount { count: count.min(sent.count), bytes: bytes.min(sent.bytes) };
        self.admit_notifications();
    }

    /// What keeps a notification from being sent.
    pub(super) fn notification_wait(&self) -> String {
        let Notifications { sent, credited, .. } = &self.notifications;
        if !self.has_credit() {
            let (count, bytes) = (sent.count - credited.count, sent.bytes - credited.bytes);
            format!("the peer's program, which has left {count} notifications of {bytes} bytes unread")
        } else if !self.fences.are_confirmed() {
            "the peer to confirm that it has closed a connection".into()
        } else {
            "earlier messages to leave".into()
        }
    }

    pub(super) fn unsent_notifications(&self) -> usize {
        self.notifications.waiting.len() - self.notifications.withdrawn
    }

    /// Whether notifications that nothing waited for are not known to have arrived.
    pub fn may_have_lost_notifications(&self) -> bool {
        let Notifications { waiting_size, last_offset, unconfirmed, .. } = &self.notifications;
        *waiting_size > 0 || *last_offset > self.channel.acked && unconfirmed.is_empty()
    }

    #[inline]
    pub(super) fn take_arrival(&mut self, bytes: &[u8]) {
        let notifications = &mut self.notifications;
        if notifications.arrived.leads(notifications.told, CREDIT_AT_CLOSE) || check_len(bytes).is_err() {
            return self.broke_protocol("it sent more notifications than it had credit for");
        }
        notifications.arrived.add(bytes);
        notifications.unread.push_back(bytes.into());
        self.counters.notifications_received += 1;
        self.give_credit();
    }

    pub fn with_unread_allowance(mut self, bytes: usize) -> Self {
        self.notifications.allowance = bytes;
        self
    }

    #[inline]
    fn give_credit(&mut self) {
        let (count, bytes) = self.unread();
        let Notifications { arrived, taken, told, allowance, .. } = &mut self.notifications;
        let settled = if count * OVERHEAD + bytes < *allowance { *arrived } else { *taken };
        if settled.count > told.count && settled.leads(*told, CREDIT_STEP) {
            *told = settled;
            self.channel.push(&Message::Taken(settled.count, settled.bytes));
        }
    }

    /// How many notifications have arrived, if the program may not see all of them yet.
    #[inline]
    pub fn hidden_notifications(&self) -> Option<u64> {
        Some(self.notifications.arrived.count).filter(|arrived| *arrived > self.notifications.shown)
    }

    /// Lets the program see so many in all. A program may exit as soon as it has one, so the acknowledgement leaves first.
    pub fn show_notifications(&mut self, count: u64) {
        self.notifications.shown = self.notifications.shown.max(count);
    }

    #[inline]
    pub fn has_notification(&self) -> bool {
        self.notifications.taken.count < self.notifications.shown
    }

    #[inline]
    pub fn take_notification(&mut self) -> Option<Vec<u8>> {
        let bytes = self.has_notification().then(|| self.notifications.unread.pop_front())??;
        self.notifications.taken.add(&bytes);
        self.give_credit();
        Some(bytes)
    }

    /// The number of notifications that the program has not taken, and their bytes.
    pub fn unread(&self) -> (usize, usize) {
        let Notifications { unread, arrived, taken, .. } = &self.notifications;
        (unread.len(), (arrived.bytes - taken.bytes) as usize)
    }
}
