//! An event queue, read so as to check that each event triggers its notifier.

use dat_core::{Adapter, Event, EventQueue, Notifier};

pub struct Queue {
    pub events: EventQueue,
    notifier: Option<Notifier>,
    /// It was found empty, and its notifier has not been triggered since.
    quiet: bool,
}

impl Queue {
    pub fn new(adapter: &Adapter, capacity: u32, notifies: bool) -> Self {
        let events = adapter.create_queue(capacity).unwrap();
        let notifier = notifies.then(|| adapter.create_notifier().unwrap());
        events.set_notifier(notifier.as_ref()).unwrap();
        Self { events, notifier, quiet: true }
    }

    pub fn next(&mut self) -> Option<Event> {
        self.quiet &= self.notifier.as_ref().is_some_and(|notifier| notifier.take().unwrap().is_none());
        let event = self.events.try_next().unwrap();
        assert!(!self.quiet || event.is_none(), "{event:?} did not trigger the notifier");
        self.quiet = event.is_none();
        event
    }
}
