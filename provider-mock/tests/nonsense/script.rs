//! A provider on the software card whose links the test plays the far end of.

use std::collections::VecDeque;
use std::sync::Arc;

use dat_core::provider::{self, ConnSink, EpConfig, ListenerSink};
use dat_core::{Adapter, AdapterOptions, Address, Attributes, Error, Result};
use locks::Mutex;
use soft::{CloseFrame, Connector, Dial, Down, Frame, Link, Nic, PendingAccess, QueuePair, Spans};

/// Connects to the script. Any other qualifier connects an endpoint to itself.
pub const SCRIPTED: u64 = 1;

/// Frames, and their payloads run together.
#[derive(Default)]
pub struct Stream {
    pub frames: VecDeque<Frame>,
    pub bytes: VecDeque<u8>,
}

#[derive(Default)]
pub struct Script {
    pub to_card: Stream,
    pub from_card: Stream,
    /// What follows the frames.
    pub down: Option<Down>,
    /// The bytes that the card may write, and read, before it must wait. A header counts as one.
    pub room: usize,
    pub allowance: usize,
    pub can_hold: bool,
    pub closed: bool,
    /// What the card writes comes back to it.
    echoes: bool,
}

struct ScriptedLink(Arc<Mutex<Script>>);

impl Script {
    fn output(&mut self) -> &mut Stream {
        if self.echoes { &mut self.to_card } else { &mut self.from_card }
    }

    fn take(&mut self, most: usize) -> Result<Vec<u8>, Down> {
        if let Some(down) = self.down.clone().filter(|_| self.to_card.bytes.is_empty()) {
            return Err(down);
        }
        let len = most.min(self.allowance).min(self.to_card.bytes.len());
        self.allowance -= len;
        Ok(self.to_card.bytes.drain(..len).collect())
    }
}

impl Link for ScriptedLink {
    fn begin(&mut self, frame: &Frame, payload: Spans<'_>, _: bool) -> Option<usize> {
        assert_eq!(payload.len(), frame.payload_len() as usize);
        let mut script = self.0.lock();
        script.room = script.room.checked_sub(1)?;
        script.output().frames.push_back(*frame);
        drop(script);
        Some(self.resume(payload))
    }

    fn resume(&mut self, payload: Spans<'_>) -> usize {
        let (script, mut bytes) = (&mut *self.0.lock(), Vec::new());
        payload.first(script.room).append_to(&mut bytes);
        script.room -= bytes.len();
        script.output().bytes.extend(&bytes);
        bytes.len()
    }

    fn flush(&mut self, _: bool) {}

    fn next(&mut self) -> Result<Option<Frame>, Down> {
        let script = &mut *self.0.lock();
        match script.to_card.frames.pop_front() {
            None => script.down.clone().map_or(Ok(None), Err),
            frame => Ok(frame),
        }
    }

    fn read(&mut self, into: Spans<'_>) -> Result<usize, Down> {
        assert!(!into.is_empty());
        let bytes = self.0.lock().take(into.len())?;
        // SAFETY: `into` was given to be filled, and only as much of it is as `bytes` holds.
        unsafe { into.first(bytes.len()).copy_from(bytes.as_ptr()) };
        Ok(bytes.len())
    }

    fn skip(&mut self, len: usize) -> Result<usize, Down> {
        self.0.lock().take(len).map(|bytes| bytes.len())
    }

    fn can_hold(&mut self) -> bool {
        let script = self.0.lock();
        script.can_hold && script.down.is_none()
    }

    fn set_armed(&mut self, _: bool) {}

    fn recall(&mut self) {}

    fn close(&mut self, _: CloseFrame) -> Option<Arc<dyn PendingAccess>> {
        self.0.lock().closed = true;
        None
    }
}

#[derive(Clone)]
struct Provider {
    nic: Arc<Nic<ScriptedLink>>,
    script: Arc<Mutex<Script>>,
}

/// Opens an adapter with no thread: only polls run its links.
pub fn open(seed: u64) -> (Adapter, Arc<Mutex<Script>>) {
    let provider = Provider { nic: Nic::new(Some(seed)), script: Arc::default() };
    let script = provider.script.clone();
    (Adapter::from_provider("script", &AdapterOptions::default(), |_| Ok(Box::new(provider))).unwrap(), script)
}

impl Connector<ScriptedLink> for Provider {
    fn connect(&self, pair: &Arc<QueuePair<ScriptedLink>>, dial: Dial<'_>, sink: ConnSink) -> Result<()> {
        let echo = || Script { echoes: true, room: usize::MAX, allowance: usize::MAX, ..Script::default() };
        let script = if dial.qualifier == SCRIPTED { self.script.clone() } else { Arc::new(echo().into()) };
        pair.start(ScriptedLink(script), Some(sink), &[]);
        Ok(())
    }

    fn accept(&self, _: &Arc<QueuePair<ScriptedLink>>, _: Box<dyn provider::Request>, _: &[u8], _: ConnSink) {
        unreachable!("nothing listens");
    }

    fn abandon(&self, _: &Arc<QueuePair<ScriptedLink>>) {}
}

// SAFETY: only the software card touches segments and registered memory, and a link keeps no pointer.
unsafe impl provider::Ia for Provider {
    fn attributes(&self) -> Attributes {
        let mut attributes = Attributes::new("script", Address::LOOPBACK);
        attributes.abilities = soft::ABILITIES;
        attributes
    }

    fn create_zone(&self) -> Result<Arc<dyn provider::Zone>> {
        Ok(self.nic.create_zone())
    }

    fn create_ep(&self, config: EpConfig<'_>) -> Result<(Arc<dyn provider::Ep>, Box<dyn provider::Qp>)> {
        self.nic.create_ep(config, self.clone())
    }

    fn listen(&self, _: u64, _: ListenerSink) -> Result<Box<dyn provider::Listener>> {
        Err(Error::Unsupported("listening"))
    }

    fn wake(&self) {}

    fn close(&self) {}
}
