//! Links that are slow, lossy, congested or cut, and connections over them.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::ledger::Cells;
use crate::session::{Ending, Piece, RailId, Reach, STAGING_SLOTS};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Condition {
    Sound,
    /// It passes nothing, and nobody is told.
    BlackHole,
    /// It passes only short frames.
    MtuHole,
    /// It passes nothing, and this side can see that.
    Down(usize),
}

pub struct Link {
    pub condition: Condition,
    /// In bytes per second.
    pub speed: f64,
    pub latency: Duration,
    /// The share of packets that come late, and by how much at most.
    pub loss: (f64, Duration),
    /// How its device at each side reaches that side's memory.
    pub reach: [Reach; 2],
    /// When it will have sent all that each side has given it.
    pub free_at: [Instant; 2],
}

pub enum Packet {
    Frame(Vec<u8>),
    /// A write's data, or the request for a read's.
    Request(Piece),
    /// The answer to a frame, or to that request.
    Response(Option<Piece>),
    End(Ending),
}

/// What an endpoint has for its driver.
pub enum Event {
    Frame(Vec<u8>),
    FrameSent,
    PieceDone,
    Ended(Ending),
}

/// Packets arrive in order, and none is lost for good while the receiver's end is open. So they can outlive their sender's.
pub struct Connection {
    pub id: RailId,
    pub path: usize,
    pub is_open: [bool; 2],
    /// What the peer has written to each side's staging buffer.
    pub slots: [[Option<Cells>; STAGING_SLOTS]; 2],
    /// By their sender, each with its length and the time from which it can arrive.
    pub packets: [VecDeque<(Packet, u64, Instant)>; 2],
}

impl Link {
    pub fn passes(&self, bytes: u64) -> bool {
        self.condition == Condition::Sound || self.condition == Condition::MtuHole && bytes <= 1500
    }

    /// Returns when a packet can arrive.
    pub fn send(&mut self, side: usize, bytes: u64, now: Instant, random: &mut fastrand::Rng) -> Instant {
        self.free_at[side] = self.free_at[side].max(now) + Duration::from_secs_f64(bytes as f64 / self.speed);
        let delay = if random.f64() < self.loss.0 { self.loss.1.mul_f64(random.f64()) } else { Duration::ZERO };
        self.free_at[side] + self.latency + delay
    }
}
