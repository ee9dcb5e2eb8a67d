//! What every process of a soak does: echo for those who call, and call others.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use udapl::{
    Adapter, Address, Buffer, Close, ConnRequest, Error, Event, EventQueue, Op, Pool, RemoteMemory, Work, Zone,
};

use super::session::Session;
use crate::harness::time_limit;
use crate::outcome::Outcome;
use crate::rig::{EVERY_RIGHT, pattern, same_bytes};

const LONGEST: usize = 300_000;
/// The messages that a caller has in flight.
const WINDOW: usize = 3;

pub(super) struct Node {
    pub adapter: Adapter,
    zone: Zone,
    pub connections: AtomicU64,
    pub operations: AtomicU64,
    pub verified: AtomicU64,
}

fn take(pool: &Pool) -> Outcome<Buffer> {
    let Some(buffer) = pool.take() else { fail!("a buffer was not returned") };
    Ok(buffer)
}

/// The message that both ends of a connection expect.
fn message(connection: u64, index: u64) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(connection.wrapping_add(index));
    let longest = [64, 64, 1000, 1000, 20_000, LONGEST][random.usize(..6)];
    pattern(random.u64(..), random.usize(..=longest))
}

impl Node {
    pub fn new(adapter: Adapter) -> Outcome<Self> {
        let [connections, operations, verified] = Default::default();
        Ok(Self { zone: adapter.create_zone()?, adapter, connections, operations, verified })
    }

    fn verify(&self, actual: &[u8], expected: &[u8]) -> Outcome {
        self.verified.fetch_add(actual.len() as u64, Relaxed);
        same_bytes(actual, expected)
    }

    fn close(&self, session: Session, how: Close) -> Outcome {
        self.connections.fetch_add(1, Relaxed);
        self.operations.fetch_add(session.close(how)?, Relaxed);
        Ok(())
    }

    /// Echoes for each request on a thread of its own, until the queue is made unwaitable.
    pub fn serve(&self, requests: &EventQueue, report: &(impl Fn(Outcome) + Sync)) {
        std::thread::scope(|scope| {
            loop {
                match requests.wait(None) {
                    Ok(Event::Request(request)) => drop(scope.spawn(move || report(self.echo(&request)))),
                    Err(Error::Unwaitable) => return,
                    other => return report((|| fail!("a listener's queue gave {other:?}"))()),
                }
            }
        });
    }

    fn echo(&self, request: &ConnRequest) -> Outcome {
        let Some(seed) = request.private_data().first_chunk().copied().map(u64::from_le_bytes) else {
            fail!("a request lost its private data")
        };
        let (mut session, pool) = (Session::new(&self.adapter, &self.zone)?, self.zone.pool(WINDOW, LONGEST)?);
        let exposed = self.zone.expose(WINDOW * LONGEST, EVERY_RIGHT)?;
        (0..WINDOW).try_for_each(|_| session.post(None, take(&pool)?))?;
        request.accept(&session.endpoint, &exposed.remote().to_bytes())?;
        let mut echoed = 0;
        while session.ended.is_none() {
            match session.step()? {
                Some(done) if done.op == Op::Receive => {
                    self.verify(&done.buffers[0], &message(seed, echoed))?;
                    echoed += 1;
                    session.post(Some(Work::Send), done.buffers)?;
                }
                Some(done) => session.post(None, done.buffers)?,
                None => {}
            }
        }
        self.close(session, Close::Abrupt)
    }

    /// Makes one connection, uses it for a while, and ends it in some way. Only a killed peer may end it sooner.
    pub fn call(&self, (address, qualifier): (Address, u64), was_killed: impl Fn() -> bool) -> Outcome {
        let (seed, mut session) = (fastrand::u64(..), Session::new(&self.adapter, &self.zone)?);
        session.endpoint.connect(address, qualifier, &seed.to_le_bytes(), Some(time_limit()))?;
        if fastrand::u8(..16) > 0 {
            session.step()?;
        }
        if let Some(established) = &session.established {
            let remote = RemoteMemory::from_bytes(&established.private_data)?;
            self.transfer(&mut session, seed, remote)?;
        }
        if let Some(event) = session.ended.as_ref().filter(|_| !was_killed()) {
            fail!("a connection to a live peer ended with {:?}: {}", event.change, event.cause);
        }
        self.close(session, if fastrand::bool() { Close::Abrupt } else { Close::Graceful })
    }

    /// Sends each message for its echo, and writes it and reads it back. It may leave the last ones in flight.
    fn transfer(&self, session: &mut Session, seed: u64, remote: RemoteMemory) -> Outcome {
        let pool = self.zone.pool(4 * WINDOW, LONGEST)?;
        for round in 0..fastrand::u64(..20) {
            let messages: Vec<_> =
                (0..WINDOW as u64).map(|index| message(seed, round * WINDOW as u64 + index)).collect();
            for (index, message) in messages.iter().enumerate() {
                let (at, blank) = (remote.at((index * LONGEST) as u64), &vec![0; message.len()]);
                let posts = [
                    (None, blank),
                    (Some(Work::Send), message),
                    (Some(Work::Write(at)), message),
                    (Some(Work::Read(at)), blank),
                ];
                for (work, contents) in posts {
                    let mut buffer = take(&pool)?;
                    buffer.assign(contents)?;
                    session.post(work, buffer)?;
                }
            }
            if fastrand::u8(..24) == 0 {
                break;
            }
            while pool.available() < 4 * WINDOW && session.ended.is_none() {
                if let Some(done) = session.step()? {
                    let index = if done.op == Op::Receive { done.cookie } else { done.cookie / 3 };
                    self.verify(&done.buffers[0], &messages[index as usize % WINDOW])?;
                }
            }
            if session.ended.is_some() {
                break;
            }
        }
        Ok(())
    }
}
