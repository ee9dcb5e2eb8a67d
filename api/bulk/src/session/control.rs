//! Taking in a rail's events, and sending and acting on messages.

use std::sync::Arc;

use dat_core::{Completion, ConnChange, ConnEvent, DtoStatus, Event, Op};
use zerocopy::FromBytes;

use super::rail::Keys;
use super::{Role, Session, Stage};
use crate::memory::Lent;
use crate::message::{Header, Message};
use crate::{Descriptor, Error, ErrorKind, PathState};

/// The notifications that a peer's program may leave untaken. Later ones wait, and so do their batches' outcomes.
pub(super) const CREDIT: u64 = 4096;
/// The peer is told each time that the program has taken this many.
pub(crate) const CREDIT_STEP: u64 = 64;

impl Session {
    /// Returns whether there were events.
    pub(super) fn read_rail(&mut self, path: usize, may_poll: bool, events: &mut Vec<Event>) -> bool {
        let Some(rail) = self.rail(path) else { return false };
        let mut cause = rail.read_events(may_poll, events).err().map(|error| error.to_string());
        if events.is_empty() && cause.is_none() {
            return false;
        }
        self.now = std::time::Instant::now();
        for event in events.drain(..) {
            match &event {
                Event::Completion(Completion { result: Err(DtoStatus::Flushed), .. }) => {
                    cause.get_or_insert_with(|| "the device failed the endpoint".into());
                }
                Event::Completion(Completion { result: Err(status), .. }) => cause = Some(status.to_string()),
                _ => self.take_event(path, event),
            }
        }
        cause.inspect(|cause| self.fail_rail(path, cause));
        true
    }

    fn take_event(&mut self, path: usize, event: Event) {
        let Some(rail) = self.rail(path) else { return };
        match event {
            Event::Connection(event) if event.change == ConnChange::Established => self.establish(path, &event),
            Event::Connection(event) => self.disconnected(path, &event),
            Event::Completion(_) if !rail.is_up => rail.early.push(event),
            Event::Completion(done) if done.op == Op::Receive => self.receive(path, done),
            Event::Completion(done) if done.op != Op::Send => self.finish_piece(path),
            _ => {}
        }
    }

    fn establish(&mut self, path: usize, event: &ConnEvent) {
        if !self.check_acceptance(path, event) {
            return;
        }
        let Some(rail) = self.rail(path) else { return };
        rail.is_up = true;
        let early = std::mem::take(&mut rail.early);
        self.has_exited &= path != 0;
        self.update_path(path, |path| path.state = PathState::Up);
        self.note_life(path);
        std::mem::take(&mut self.pathless).into_iter().for_each(|id| self.make_runnable(id));
        early.into_iter().for_each(|event| self.take_event(path, event));
    }

    fn receive(&mut self, path: usize, done: Completion) {
        let bytes = done.buffers.first().map_or(&[][..], |buffer| &buffer[..]);
        let Ok((header, rest)) = Header::read_from_prefix(bytes) else {
            return self.broke_protocol("a message is short");
        };
        let is_new = !rest.is_empty() && header.number.get() >= self.channel.received;
        let message = is_new.then(|| Message::decode(rest).filter(|_| header.number.get() == self.channel.received));
        let Some(rail) = self.rail(path) else { return };
        rail.take_header(&header);
        let reposted = rail.endpoint.post_recv(done.buffers, 0);
        if !self.channel.take_ack(header.ack.get()) {
            return self.broke_protocol("it acknowledged a message that was not sent");
        }
        self.note_life(path);
        match message {
            Some(Some(message)) => {
                self.channel.received += 1;
                self.act_on(message);
            }
            Some(None) => self.broke_protocol("a message is unknown or out of order"),
            None => {}
        }
        self.advance_answered();
        reposted.unwrap_or_else(|refused| self.end_rail(path, &refused.why.to_string()));
    }

    fn broke_protocol(&mut self, how: &str) {
        self.end(Error::new(ErrorKind::PeerLost, format_args!("the peer broke the protocol: {how}")));
    }

    fn act_on(&mut self, message: Message) {
        match (message, &self.role) {
            (Message::Fence(serial), _) => self.fence(serial),
            (Message::Resolve(serial, descriptor), _) => self.resolve(serial, descriptor),
            (Message::Resolved(serial, loan, memory), _) => self.take_keys(serial, loan, Some(Keys::Known(memory))),
            (Message::Refused(serial, loan, why), _) => self.take_keys(serial, loan, Some(Keys::Refused(why))),
            (Message::Stale(serial, loan), _) => self.take_keys(serial, loan, None),
            (Message::CheckFile(job, descriptor, has_broken), _) => self.answer_file_check(job, descriptor, has_broken),
            (Message::FileChecked(job, state), _) => self.take_file_state(job, state),
            (Message::Revoked(loan), _) => {
                for rail in self.paths.iter_mut().filter_map(|slot| slot.rail.as_mut()) {
                    if !matches!(rail.keys.get(&loan), Some(Keys::Asked(_))) {
                        rail.keys.remove(&loan);
                    }
                }
            }
            (Message::Notification(bytes), _) => {
                self.channel.arrived.push(bytes);
                if (self.shared.view.lock().notifications.len() + self.channel.arrived.len()) as u64 > CREDIT {
                    self.broke_protocol("it sent more notifications than it had credit for");
                }
            }
            (Message::Taken(count), _) => {
                self.channel.taken = self.channel.taken.max(count.min(self.channel.notified));
                self.advance_credited();
            }
            (Message::Close, _) => {
                self.begin_closing(
                    Error::new(ErrorKind::PeerLost, "the peer has closed the connection"),
                    Some(u64::MAX),
                );
            }
            (Message::AskPlaces, Role::Server(server)) => server.ask_places(self.id),
            (Message::Ready, Role::Server(server)) => {
                if matches!(self.stage, Stage::Connecting(_)) {
                    self.stage = Stage::Open;
                    server.note_ready(self.id);
                }
            }
            (Message::Places(places), Role::Client(_)) => self.take_places(places),
            _ => self.broke_protocol("a message is for the other side"),
        }
    }

    pub(super) fn find_loan(&self, descriptor: Descriptor) -> Option<Arc<Lent>> {
        let lent = self.shared.agent.loans.lock().get(&descriptor.id).and_then(|lent| lent.upgrade());
        lent.filter(|lent| lent.descriptor == descriptor)
    }

    /// If the rail has ended here, the peer is about to hear so.
    fn resolve(&mut self, serial: u32, descriptor: Descriptor) {
        let Some(rail) = self.path_of(serial).and_then(|path| self.paths[path].rail.as_ref()) else { return };
        let lent = self.find_loan(descriptor);
        self.channel.push(match lent.map(|lent| lent.remote_on(&rail.device, &self.shared)) {
            Some(Ok(memory)) => Message::Resolved(serial, descriptor.id, memory),
            Some(Err(error)) if error.kind() != ErrorKind::Stale => {
                Message::Refused(serial, descriptor.id, format!("the peer cannot register its memory: {error}"))
            }
            _ => Message::Stale(serial, descriptor.id),
        });
    }

    /// The path that is to carry the next message: the fastest, and among tcp's the one that carries no data.
    pub(super) fn message_path(&self) -> Option<usize> {
        let best = || self.rails().min_by_key(|(_, rail)| rail.device.transport as u8).map(|(path, _)| path);
        self.channel.busy_rail().and_then(|serial| self.path_of(serial)).or_else(best)
    }

    /// Returns whether it sent anything.
    pub(super) fn send_messages(&mut self) -> bool {
        let (carrier, now, mut has_sent) = (self.channel.next().and_then(|_| self.message_path()), self.now, false);
        for path in 0..self.paths.len() {
            while let Some(rail) = self.paths[path].rail.as_mut().filter(|rail| rail.is_up) {
                let message = self.channel.next().filter(|_| carrier == Some(path));
                let Some(buffer) = (message.is_some() || rail.owes_header()).then(|| rail.buffer()).flatten() else {
                    break;
                };
                let is_message = message.inspect(|_| _ = rail.probe(now)).is_some();
                match rail.send(buffer, self.channel.received, message) {
                    Ok(()) if is_message => self.channel.count_sent(rail.serial),
                    Ok(()) => {}
                    Err(error) => self.end_rail(path, &error.to_string()),
                }
                has_sent = true;
            }
        }
        // A program may exit as soon as it has a notification, so the acknowledgement leaves first.
        self.publish_notifications();
        has_sent
    }

    pub(super) fn publish_notifications(&mut self) {
        if !self.channel.arrived.is_empty() {
            self.shared.publish(|view| view.notifications.extend(self.channel.arrived.drain(..)));
        }
    }
}
