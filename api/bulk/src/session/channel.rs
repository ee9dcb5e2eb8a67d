//! Messages in order and exactly once, over rails that come and go.
//!
//! One rail carries them at a time. Each is kept until it is acknowledged, and is sent again if its rail ends first.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::message::Message;

#[derive(Default)]
pub(super) struct Channel {
    unacked: VecDeque<Message>,
    /// How many of this side's messages have been acknowledged, and how many have been sent.
    pub acked: u64,
    sent: u64,
    /// The serial number of the rail that they were sent on.
    rail: u32,
    /// How many of the peer's have been acted on.
    pub received: u64,
    /// This side's notifications, and how many of them the peer's program is known to have taken.
    pub notified: u64,
    pub taken: u64,
    /// The peer's notifications that the program has yet to be shown.
    pub arrived: Vec<Arc<[u8]>>,
}

impl Channel {
    /// Returns the value of `acked` that confirms it.
    pub fn push(&mut self, message: Message) -> u64 {
        self.unacked.push_back(message);
        self.acked + self.unacked.len() as u64
    }

    /// The rail that has messages on their way, and so must carry the next too.
    pub fn busy_rail(&self) -> Option<u32> {
        (self.sent > self.acked).then_some(self.rail)
    }

    pub fn next(&self) -> Option<(u64, &Message)> {
        self.unacked.get((self.sent - self.acked) as usize).map(|message| (self.sent, message))
    }

    pub fn count_sent(&mut self, rail: u32) {
        (self.sent, self.rail) = (self.sent + 1, rail);
    }

    pub fn forget_rail(&mut self, rail: u32) {
        if self.rail == rail {
            self.sent = self.acked;
        }
    }

    /// Returns whether there are that many messages.
    pub fn take_ack(&mut self, ack: u64) -> bool {
        let count = ack.saturating_sub(self.acked);
        if count > self.unacked.len() as u64 {
            return false;
        }
        self.unacked.drain(..count as usize);
        self.acked += count;
        self.sent = self.sent.max(self.acked);
        true
    }
}
