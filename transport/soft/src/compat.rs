//! Release 1's names, and what its links could implement for a second data path. Nothing here is called.
#![allow(missing_docs, reason = "it is all hidden")]

use std::ptr::NonNull;

use crate::sockets::ReactorHandle;
use crate::{Link, QueuePair};

pub type Farewell = crate::CloseFrame;

#[derive(Clone, Copy, Debug)]
pub struct Glance {
    pub ack: u32,
    pub message: Option<(NonNull<u8>, u32)>,
    pub in_flight: u32,
    pub mark: u32,
}

#[derive(Clone, Copy, Debug)]
pub struct NeedsMore;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Put {
    Nothing,
    Copied,
    Lent,
}

impl<L: Link> QueuePair<L> {
    #[doc(hidden)]
    pub fn audit(&self) -> bool {
        self.check_progress()
    }
}

impl ReactorHandle {
    #[doc(hidden)]
    pub fn audit(&self) {
        self.start_watchdog();
    }
}
