//! One measurement's settings, and their form in a connection request.

use std::fmt;

use anyhow::{Result, anyhow, ensure};
use clap::ValueEnum;
use udapl::{Limits, RemoteMemory};
use zerocopy::big_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::size::Size;

/// A mark and the format's version.
const SIGNATURE: [u8; 5] = *b"perf\x02";
/// More buffers than this would measure the memory bus, where other tools reuse one buffer in the cache.
const BYTES_IN_FLIGHT: u32 = 2 << 20;
const DEFAULT_WINDOW: u32 = 64;
const MOST_BYTES_IN_FLIGHT: u64 = 2 << 30;
/// So few reads are followed by a notice that the 99th percentile does not show those.
const LATENCY_SLOTS: u32 = 1024;
/// Requests beyond the window, for notices and for the empty messages between phases.
pub const SPARE_REQUESTS: u32 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Operation {
    Send,
    Write,
    Read,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Mode {
    /// One message at a time
    Latency,
    /// A window of messages at a time, which gives the message rate too
    #[value(alias = "rate")]
    Bandwidth,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    WarmUp,
    Timed,
    /// The same traffic, with every byte checked even in a case that has `same_bytes`.
    Verifying,
}

pub const PHASES: [Phase; 3] = [Phase::WarmUp, Phase::Timed, Phase::Verifying];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Case {
    pub operation: Operation,
    pub mode: Mode,
    pub size: u32,
    /// The requests that the initiator may have in flight.
    pub window: u32,
    /// Whether the sides wait for events, in place of polling.
    pub waits: bool,
    /// Whether a stream of sends stops after each window until the responder has receives again, as iWARP needs.
    pub uses_credits: bool,
    /// Whether at most the last 8 bytes of each timed message are written and checked, in place of all.
    pub same_bytes: bool,
    /// Whether the responder ends after this case.
    pub last: bool,
    /// The number of the first message, so that nothing left from another case can pass for this one's.
    pub seed: u64,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Request {
    signature: [u8; 5],
    operation: u8,
    mode: u8,
    /// Bit 0 is `waits`, bit 1 `uses_credits`, and bit 2 `same_bytes`.
    manner: u8,
    last: u8,
    size: U32,
    window: U32,
    seed: U64,
    memory: [u8; RemoteMemory::ENCODED_LEN],
}

impl Case {
    pub fn new(operation: Operation, mode: Mode, size: u32, limits: &Limits) -> Self {
        let window = match mode {
            // A reply can come before the completion that gives the last buffer back.
            Mode::Latency => 2,
            Mode::Bandwidth => buffers_for(size, DEFAULT_WINDOW),
        };
        let window = window.min(limits.max_depth.saturating_sub(SPARE_REQUESTS));
        Self {
            operation,
            mode,
            size,
            window,
            waits: false,
            uses_credits: false,
            same_bytes: false,
            last: false,
            seed: fastrand::u32(..).into(),
        }
    }

    /// The receives that the side which takes this case's sends keeps posted. With more than the window, a device
    /// seldom finds none and backs off.
    pub fn receives(&self, limits: &Limits) -> u32 {
        buffers_for(self.size, 4 * self.window).max(self.window).min(limits.max_depth)
    }

    /// Whether the responder must be told when to check or refill its memory.
    #[inline]
    pub fn uses_slots(&self) -> bool {
        !self.same_bytes
            && matches!((self.operation, self.mode), (Operation::Read, _) | (Operation::Write, Mode::Bandwidth))
    }

    /// The messages in each half of that memory.
    pub fn slots_per_half(&self) -> u32 {
        match self.mode {
            _ if !self.uses_slots() => 0,
            Mode::Latency => buffers_for(self.size, LATENCY_SLOTS),
            Mode::Bandwidth => self.window,
        }
    }

    pub fn check(&self, limits: &Limits) -> Result<()> {
        let [size, max_size] = [self.size, limits.max_message].map(|bytes| Size(bytes.into()));
        ensure!((1..=max_size.0).contains(&size.0), "the size {size} is outside the adapter's 1 B to {max_size}");
        let (window, max_window) = (self.window, limits.max_depth.saturating_sub(SPARE_REQUESTS));
        ensure!((1..=max_window).contains(&window), "the window {window} is outside the adapter's 1 to {max_window}");
        let most = Size(MOST_BYTES_IN_FLIGHT);
        ensure!(size.0 * u64::from(window) <= most.0, "{window} buffers of {size} are more than the limit of {most}");
        Ok(())
    }

    /// The private data that asks for this case. `memory` is where the initiator takes writes.
    pub fn encode(&self, memory: RemoteMemory) -> Vec<u8> {
        let request = Request {
            signature: SIGNATURE,
            operation: self.operation as u8,
            mode: self.mode as u8,
            manner: u8::from(self.waits) | u8::from(self.uses_credits) << 1 | u8::from(self.same_bytes) << 2,
            last: self.last.into(),
            size: self.size.into(),
            window: self.window.into(),
            seed: self.seed.into(),
            memory: memory.to_bytes(),
        };
        request.as_bytes().to_vec()
    }

    pub fn decode(bytes: &[u8]) -> Result<(Self, RemoteMemory)> {
        let foreign = || anyhow!("the request is not from this version of udapl perf");
        let (request, _padding) = Request::ref_from_prefix(bytes).map_err(|_| foreign())?;
        ensure!(request.signature == SIGNATURE, foreign());
        let case = Self {
            operation: *Operation::value_variants().get(usize::from(request.operation)).ok_or_else(foreign)?,
            mode: *Mode::value_variants().get(usize::from(request.mode)).ok_or_else(foreign)?,
            size: request.size.get(),
            window: request.window.get(),
            waits: request.manner & 1 != 0,
            uses_credits: request.manner & 2 != 0,
            same_bytes: request.manner & 4 != 0,
            last: request.last != 0,
            seed: request.seed.get(),
        };
        Ok((case, RemoteMemory::from_bytes(&request.memory)?))
    }
}

fn buffers_for(size: u32, most: u32) -> u32 {
    (BYTES_IN_FLIGHT / size.max(1)).min(most).max(2)
}

impl Operation {
    pub fn name(self) -> &'static str {
        ["send", "write", "read"][self as usize]
    }
}

impl Mode {
    pub fn name(self) -> &'static str {
        ["latency", "bandwidth"][self as usize]
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} at {}", self.operation.name(), self.mode.name(), Size(self.size.into()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_fits_rdma_cm_and_survives_its_padding() {
        let case = Case { last: true, ..Case::new(Operation::Read, Mode::Bandwidth, 4096, &Limits::default()) };
        let memory = RemoteMemory { address: 1, len: 2, key: 3 };
        let mut bytes = case.encode(memory);
        assert!(bytes.len() <= 56);
        bytes.resize(56, 0);
        assert_eq!(Case::decode(&bytes).unwrap(), (case, memory));

        assert!(Case::decode(&bytes[..20]).is_err());
        for field in 0..7 {
            let mut other = bytes.clone();
            other[field] = 9;
            assert!(Case::decode(&other).is_err(), "byte {field}");
        }
    }
}
