//! One connection of a soak, with the books that show each post to complete exactly once.

use udapl::{
    Adapter, Buffers, Close, Completion, ConnChange, ConnEvent, Endpoint, EndpointConfig, Event, EventQueue, Op,
    PostFlags, Work, Zone,
};

use crate::outcome::Outcome;
use crate::rig::next_event;

pub(super) struct Session {
    pub endpoint: Endpoint,
    queue: EventQueue,
    /// Requests, then receives.
    books: [Book; 2],
    pub established: Option<ConnEvent>,
    pub ended: Option<ConnEvent>,
}

#[derive(Clone, Copy, Default)]
struct Book {
    posted: u64,
    completed: u64,
    failed: bool,
}

impl Session {
    pub fn new(adapter: &Adapter, zone: &Zone) -> Outcome<Self> {
        let queue = adapter.create_queue(64)?;
        let endpoint = adapter.create_endpoint(&EndpointConfig::new(zone, &queue))?;
        Ok(Self { endpoint, queue, books: Default::default(), established: None, ended: None })
    }

    /// Posts `work`, or a receive.
    pub fn post(&mut self, work: Option<Work>, buffers: impl Into<Buffers>) -> Outcome {
        let book = &mut self.books[usize::from(work.is_none())];
        match work {
            Some(work) => self.endpoint.post(work, buffers, book.posted, PostFlags::empty()),
            None => self.endpoint.post_recv(buffers, book.posted),
        }?;
        book.posted += 1;
        Ok(())
    }

    /// Enters an event in the books, and returns it if it is a success.
    fn enter(&mut self, event: Event) -> Outcome<Option<Completion>> {
        match event {
            Event::Completion(done) => {
                let book = &mut self.books[usize::from(done.op == Op::Receive)];
                check!(done.cookie == book.completed && !done.buffers.is_empty(), "{done:?} is out of turn");
                check!(done.result.is_err() || !book.failed, "{done:?} follows a failure");
                (book.completed, book.failed) = (book.completed + 1, done.result.is_err());
                return Ok(Some(done).filter(|done| done.result.is_ok()));
            }
            Event::Connection(event) => {
                check!(self.ended.is_none(), "{event:?} follows the end of its connection");
                let slot =
                    if event.change == ConnChange::Established { &mut self.established } else { &mut self.ended };
                check!(slot.replace(event).is_none(), "a connection was established twice");
            }
            other => fail!("unexpected {other:?}"),
        }
        Ok(None)
    }

    /// Waits for one event, and returns it if it is a successful completion.
    pub fn step(&mut self) -> Outcome<Option<Completion>> {
        self.enter(next_event(&self.queue, "an event")?)
    }

    /// Disconnects if need be, and checks that the books balance. Returns the number of operations.
    pub fn close(mut self, how: Close) -> Outcome<u64> {
        self.endpoint.disconnect(how)?;
        while self.ended.is_none() {
            self.step()?;
        }
        self.endpoint.free()?;
        while let Some(event) = self.queue.try_next()? {
            self.enter(event)?;
        }
        for Book { posted, completed, .. } in self.books {
            check!(posted == completed, "{completed} of {posted} posts completed");
        }
        Ok(self.books.iter().map(|book| book.posted).sum())
    }
}
