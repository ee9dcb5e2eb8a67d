//! Talking to the other side of a case, without the provider.

use std::fmt::Display;
use std::str::FromStr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crossbeam_channel::RecvTimeoutError;
use udapl::RemoteMemory;

use crate::harness::{Line, Message, Verdict, time_limit};
use crate::outcome::{Outcome, Stop};

#[derive(Clone)]
pub(crate) struct Peer {
    active: bool,
    /// Absent in a case that one side runs alone.
    line: Option<Line>,
    finished: Arc<AtomicBool>,
}

impl Peer {
    pub fn new(active: bool, line: Option<Line>) -> Self {
        Self { active, finished: Arc::new(AtomicBool::new(line.is_none())), line }
    }

    /// Whether this is the side that connects, and usually the one that sends.
    pub fn is_active(&self) -> bool {
        self.active
    }

    fn send(&self, message: &Message) {
        self.line.iter().for_each(|line| line.send(message));
    }

    /// The next message, or `None` once the other side's process has ended.
    #[track_caller]
    fn receive(&self) -> Outcome<Option<Message>> {
        let Some(line) = &self.line else { fail!("this case has no other side") };
        // The other side may be waiting out its own time limit, and will then have more to say.
        match line.talk.recv_timeout(2 * time_limit()) {
            Ok(message) => {
                self.finished.fetch_or(matches!(message, Message::Finished(_)), Ordering::Relaxed);
                Ok(Some(message))
            }
            Err(RecvTimeoutError::Disconnected) => Ok(None),
            Err(RecvTimeoutError::Timeout) => fail!("the other side is stuck in a call"),
        }
    }

    pub fn tell(&self, value: impl Display) {
        self.send(&Message::Say(value.to_string()));
    }

    #[track_caller]
    pub fn hear<T: FromStr>(&self) -> Outcome<T> {
        match self.receive()? {
            Some(Message::Say(text)) => match text.parse() {
                Ok(value) => Ok(value),
                Err(_) => fail!("the sides are out of step: the other said `{text}`"),
            },
            Some(Message::Finished(Some(why))) => Err(Stop::Skipped(why)),
            _ => fail!("the other side ended early"),
        }
    }

    /// Returns once the other side has reached its own call.
    #[track_caller]
    pub fn meet(&self) -> Outcome {
        self.tell("here");
        check_eq!(self.hear::<String>()?, "here");
        Ok(())
    }

    pub fn tell_memory(&self, RemoteMemory { address, len, key }: RemoteMemory) {
        [address, len, key.into()].into_iter().for_each(|field| self.tell(field));
    }

    #[track_caller]
    pub fn hear_memory(&self) -> Outcome<RemoteMemory> {
        Ok(RemoteMemory { address: self.hear()?, len: self.hear()?, key: self.hear()? })
    }

    /// Returns once the other side has finished too, so that closing disturbs none of its checks.
    pub(super) fn finish(&self, skipping: Option<String>) -> Outcome {
        self.send(&Message::Finished(skipping));
        while !self.finished.load(Ordering::Relaxed) {
            check!(self.receive()?.is_some(), "the other side ended early");
        }
        Ok(())
    }

    /// Passes the passive side of the case, and kills its process.
    pub fn die(&self) -> Outcome {
        self.send(&Message::Finished(None));
        self.send(&Message::Verdict(Verdict::Passed));
        crate::os::kill(std::process::id())?;
        fail!("the process survived being killed")
    }

    /// Returns when the other side's process has ended.
    #[track_caller]
    pub fn await_death(&self) -> Outcome {
        while self.receive()?.is_some() {}
        Ok(())
    }
}
