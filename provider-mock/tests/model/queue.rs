//! An event queue, read so that the events which it turned away come out in the place that they would have had.

use std::collections::VecDeque;

use dat_core::{Adapter, Event, EventQueue, Notifier};

pub struct Queue {
    pub events: EventQueue,
    notifier: Option<Notifier>,
    /// It was found empty, and its notifier has not been triggered since.
    quiet: bool,
    taken: u64,
    /// Each with the number of events that the queue had accepted before it.
    turned_away: VecDeque<(u64, Event)>,
}

impl Queue {
    pub fn new(adapter: &Adapter, capacity: u32, notifies: bool) -> Self {
        let events = adapter.create_queue(capacity).unwrap();
        let notifier = notifies.then(|| adapter.create_notifier().unwrap());
        events.set_notifier(notifier.as_ref()).unwrap();
        Self { events, notifier, quiet: true, taken: 0, turned_away: VecDeque::new() }
    }

    /// Takes the events of an overflow report. The queue has not been read since they were turned away.
    pub fn add_turned_away(&mut self, lost: Vec<Event>) {
        let status = self.events.status().unwrap();
        assert_eq!(status.queued, status.capacity, "a queue with room overflowed");
        self.turned_away.extend(lost.into_iter().map(|event| (self.taken + u64::from(status.queued), event)));
    }

    pub fn next(&mut self) -> Option<Event> {
        if self.turned_away.front().is_some_and(|(after, _)| *after == self.taken) {
            return self.turned_away.pop_front().map(|(_, event)| event);
        }
        self.quiet &= self.notifier.as_ref().is_some_and(|notifier| notifier.take().unwrap().is_none());
        let event = self.events.try_next().unwrap();
        assert!(!self.quiet || event.is_none(), "{event:?} did not trigger the notifier");
        self.quiet = event.is_none();
        self.taken += u64::from(event.is_some());
        event
    }
}
