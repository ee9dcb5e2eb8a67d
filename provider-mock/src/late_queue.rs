//! A completion queue for a test's clock, which only the passing of time fills.
//!
//! The software card finishes some work inside the call that posts it, and the rest when it is polled. Here it is the
//! fabric that polls, one step after the card has something, and the consumer takes only what the fabric has found.

use std::any::Any;
use std::sync::{Arc, Weak};

use dat_core::provider::{Cno, Completions, Evd};
use parking_lot::Mutex;
use soft::Nic;

use crate::link::MockLink;
use crate::port::Port;

#[derive(Clone)]
pub struct LateQueue(Arc<Shared>);

struct Shared {
    consumer: Arc<dyn Cno>,
    state: Mutex<State>,
}

struct State {
    card: Box<dyn Evd>,
    found: Completions,
    armed: bool,
}

struct CompletionNotifier(Arc<Port>, Weak<Shared>);

impl Cno for CompletionNotifier {
    fn notify(&self) {
        let queue = self.1.clone();
        self.0.soon(move || queue.upgrade().map_or((), |queue| LateQueue(queue).collect()));
    }

    fn overrun(&self) {
        self.1.upgrade().inspect(|queue| queue.consumer.overrun());
    }
}

impl LateQueue {
    pub fn new(port: &Arc<Port>, nic: &Nic<MockLink>, consumer: Arc<dyn Cno>) -> Self {
        Self(Arc::new_cyclic(|this| {
            let mut card = nic.create_evd(Arc::new(CompletionNotifier(port.clone(), this.clone())));
            card.arm();
            Shared { consumer, state: Mutex::new(State { card, found: Completions::default(), armed: false }) }
        }))
    }

    /// Puts the card's own attachment in place of a late queue's, and returns that queue.
    pub fn unwrap(attachment: &mut Option<Arc<dyn Any + Send + Sync>>) -> Option<Self> {
        let shared = attachment.clone()?.downcast::<Shared>().ok()?;
        *attachment = Some(shared.state.lock().card.attachment());
        Some(Self(shared))
    }

    /// Takes all that the card has finished.
    pub fn collect(&self) {
        let State { card, found, armed } = &mut *self.0.state.lock();
        let mut drain = |card: &mut dyn Evd| loop {
            let mut batch = Completions::default();
            card.poll(&mut batch);
            if !found.append(&mut batch) {
                return;
            }
            if std::mem::take(armed) {
                self.0.consumer.notify();
            }
        };
        drain(&mut **card);
        card.arm();
        // Arming covers only later completions.
        drain(&mut **card);
    }
}

impl Evd for LateQueue {
    fn attachment(&self) -> Arc<dyn Any + Send + Sync> {
        self.0.clone()
    }

    fn poll(&mut self, out: &mut Completions) {
        out.append(&mut self.0.state.lock().found);
    }

    fn arm(&mut self) {
        self.0.state.lock().armed = true;
    }

    fn disarm(&mut self) {
        self.0.state.lock().armed = false;
    }
}
