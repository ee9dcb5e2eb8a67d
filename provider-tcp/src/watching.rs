//! Decides whether the progress thread stays interested in a socket that a consumer is polling.
//!
//! While it does, each arrival wakes it, which slows a consumer that would have taken the arrival itself. While it does
//! not, work that comes when the consumer has stopped polling waits for the watchdog. So a link whose work has once waited
//! stays watched, until the needless wake-ups have cost about as much as that wait.

use crate::batching::Turn;

/// Any unarmed link stays watched for this many turns, since many are armed again at once.
const TURNS_BEFORE_UNWATCHING: u32 = 16;
/// The watchdog comes after a millisecond or two, and a needless wake-up costs some microseconds.
const POLLS_PER_LATE_TURN: u32 = 256;
/// A read or an atomic that the thread serves gives back this many polls, which covers the poll for the answer to one
/// of this side's own. So ends that take turns at them stay watched for good.
const POLLS_PER_ANSWER: u32 = 2;

/// Who makes sure of a link's next turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Watch {
    /// The thread does, so nothing may be left for a later poll.
    Full,
    /// The consumer's polls and the watchdog checks do, but the socket keeps its events for now.
    Fading,
    /// The consumer's polls and the watchdog checks do.
    Off,
}

#[derive(Default)]
pub struct Watching {
    /// The turns that have ended since one ended armed.
    unarmed_turns: u32,
    /// The polls that must still find work before the thread does, for the consumer to be relied on again.
    polls_owed: u32,
}

impl Watching {
    /// Whether the thread makes sure of the next turn even if the link is unarmed.
    #[inline]
    pub fn is_full(&self) -> bool {
        self.polls_owed > 0
    }

    /// Whether the last turn was the first to leave the link unarmed.
    #[inline]
    pub fn needs_watchdog(&self) -> bool {
        self.unarmed_turns == 1
    }

    /// Notes a turn. It `sent` if it had bytes for the socket.
    #[inline]
    pub fn end_turn(&mut self, turn: Turn, sent: bool, armed: bool) -> Watch {
        if turn.checked && (turn.took_request || sent) {
            self.polls_owed = POLLS_PER_LATE_TURN;
        } else if self.is_full() {
            if turn.serviced && turn.answered {
                self.polls_owed = POLLS_PER_LATE_TURN.min(self.polls_owed + POLLS_PER_ANSWER);
            } else if !turn.serviced && !armed && turn.looked && (turn.took_input || turn.payload > 0) {
                self.polls_owed -= 1;
            }
        }
        self.unarmed_turns = if armed { 0 } else { self.unarmed_turns.saturating_add(1) };
        match self.unarmed_turns {
            _ if armed || self.is_full() => Watch::Full,
            ..=TURNS_BEFORE_UNWATCHING => Watch::Fading,
            _ => Watch::Off,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn poll(watching: &mut Watching, took_input: bool) -> Watch {
        watching.end_turn(Turn { looked: true, took_input, ..Turn::default() }, false, false)
    }

    fn checked(took_request: bool, sent: bool) -> Watching {
        let mut watching = Watching::default();
        watching.end_turn(Turn { checked: true, took_input: true, took_request, ..Turn::default() }, sent, true);
        watching
    }

    #[test]
    fn a_link_whose_peer_never_waited_is_soon_left_to_its_consumer() {
        let mut watching = checked(false, false);
        (0..TURNS_BEFORE_UNWATCHING).for_each(|_| assert_eq!(poll(&mut watching, false), Watch::Fading));
        assert_eq!(poll(&mut watching, false), Watch::Off);
    }

    #[test]
    fn after_a_late_request_or_acknowledgement_only_polls_that_find_work_end_the_watch() {
        for mut watching in [checked(true, false), checked(false, true)] {
            (0..100_000).for_each(|_| assert_eq!(poll(&mut watching, false), Watch::Full));
            (1..POLLS_PER_LATE_TURN).for_each(|_| assert_eq!(poll(&mut watching, true), Watch::Full));
            assert_eq!(poll(&mut watching, true), Watch::Off);
        }
    }

    #[test]
    fn ends_that_take_turns_to_read_stay_watched() {
        let (mut watching, served) = (checked(true, true), Turn { serviced: true, answered: true, ..Turn::default() });
        for _ in 0..1000 {
            (0..100).for_each(|_| assert_eq!(poll(&mut watching, true), Watch::Full));
            (0..100).for_each(|_| assert_eq!(watching.end_turn(served, true, false), Watch::Full));
        }
    }
}
