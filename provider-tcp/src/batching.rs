//! Decides when small frames may wait for company, since a system call costs more than all else about them.
//!
//! Nothing waits unless another turn is certain to come. A request waits only behind others whose answer has not been
//! read, and that answer causes one. An acknowledgement waits only on a link that is left to polls and watchdog checks.

/// The posts of a burst that leave at once. A write and the send that announces it are not worth delaying.
const PROMPT_POSTS: u32 = 2;
/// The turns that a bare acknowledgement waits for a frame to ride on.
const ACK_TURNS: u32 = 3;

/// What happened in one hold of the queue pair's lock.
#[derive(Clone, Copy, Default)]
pub struct Turn {
    /// A frame other than a bare acknowledgement was written.
    pub wrote: bool,
    /// The queue pair looked for input.
    pub looked: bool,
    /// It took in some of a frame, and some of a frame that is neither a bare acknowledgement nor a response.
    pub took_input: bool,
    pub took_request: bool,
    /// It took in the latter, and has begun no frame since.
    pub unanswered: bool,
    /// It is the progress thread's, so no consumer is about to reply.
    pub serviced: bool,
    /// The watchdog armed the link, so whatever there was to do had been waiting.
    pub checked: bool,
    /// It began the response to a read or an atomic.
    pub answered: bool,
    /// The payload bytes that were taken.
    pub payload: usize,
}

#[derive(Default)]
pub struct Batching {
    /// The turns that wrote since one looked for input.
    burst: u32,
    /// The acknowledgement that waits, and the turns that it has waited.
    ack: Option<(u32, u32)>,
}

impl Batching {
    #[inline]
    pub fn keep_ack(&mut self, ack: u32) {
        self.ack = Some((ack, self.ack.map_or(0, |(_, turns)| turns)));
    }

    /// Every frame acknowledges all that a waiting acknowledgement does.
    #[inline]
    pub fn forget_ack(&mut self) {
        self.ack = None;
    }

    /// The acknowledgement that must leave at the end of this turn, if any.
    #[inline]
    pub fn due_ack(&mut self, turn: Turn, watched: bool) -> Option<u32> {
        let (ack, turns) = self.ack.as_mut()?;
        *turns = turns.saturating_add(1);
        (watched || turn.serviced || *turns > ACK_TURNS).then_some(*ack)
    }

    /// Whether what has been written may wait past the end of this turn.
    #[inline]
    pub fn may_wait(&mut self, turn: Turn) -> bool {
        self.burst = if turn.looked { 0 } else { self.burst.saturating_add(turn.wrote.into()) };
        turn.wrote && self.burst > PROMPT_POSTS
    }
}
