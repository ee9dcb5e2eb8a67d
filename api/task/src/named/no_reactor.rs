//! Takes the place of `reactor.rs` without tokio or epoll. The adapter's thread then wakes every task.

use std::convert::Infallible;

use dat_core::Adapter;

pub(super) type RuntimeId = Infallible;

pub(crate) struct Runtime;

pub(super) enum Helper {}

impl Runtime {
    pub fn current() -> Self {
        Self
    }

    pub fn id(&self) -> Option<RuntimeId> {
        None
    }

    pub(super) fn help(&self, _: &Adapter) -> Option<Helper> {
        None
    }
}

impl Helper {
    pub fn note_wait(&self) {
        match *self {}
    }
}
