//! A long run of connects, verified transfers and kills.
//!
//! The survivor is the process that the user started. It calls its victims and they call it, each from several threads,
//! while it kills and replaces them.
//!
//! It fails on a wrong byte, a lost or repeated completion, or the end of a connection to a live peer. Afterwards the
//! process must hold no more descriptors, threads or shared mappings than before, and little more heap. All but the
//! mappings are also compared before the adapter closes, against the end of a warm-up.

mod session;
mod traffic;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed, Ordering::SeqCst};
use std::time::{Duration, Instant};

use locks::Mutex;
use traffic::Node;
use udapl::{Abilities, AdapterOptions, Address, Close, EventQueue, Listener};

use crate::Subject;
use crate::harness::{Line, Message, Verdict, Worker};
use crate::os::{Holdings, heap_in_use, holdings};
use crate::outcome::{Outcome, Stop};
use crate::rig::{Peer, listen_by};

const VICTIMS: usize = 3;
const SURVIVOR_CALLERS: usize = 6;
const VICTIM_CALLERS: usize = 2;
/// For tables that have grown to the most connections that they have had at once, and the allocator's caches.
const HEAP_SLACK: u64 = 512 << 10;

fn listen(subject: &Subject) -> Outcome<(Node, Listener, EventQueue)> {
    let node = Node::new((subject.open)(&AdapterOptions::default())?)?;
    check!(node.adapter.attributes().abilities.contains(Abilities::CROSS_PROCESS), "a soak needs other processes");
    let requests = node.adapter.create_queue(1024)?;
    let listener = listen_by(|qualifier| node.adapter.listen(qualifier, &requests))?;
    Ok((node, listener, requests))
}

/// Serves and calls the survivor until it is killed.
pub(crate) fn be_victim(subject: &Subject, line: &Line) {
    let report = |outcome: Outcome| {
        if let Err(stop) = outcome {
            line.send(&Message::Verdict(Verdict::Failed(stop.to_string())));
        }
    };
    let live = || -> Outcome {
        let (survivor, (node, listener, requests)) = (Peer::new(false, Some(line.clone())), listen(subject)?);
        survivor.tell(node.adapter.address());
        survivor.tell(listener.qualifier());
        let place = (survivor.hear()?, survivor.hear()?);
        std::thread::scope(|scope| {
            for _ in 0..VICTIM_CALLERS {
                scope.spawn(|| report(std::iter::repeat(place).try_for_each(|place| node.call(place, || false))));
            }
            node.serve(&requests, &report);
        });
        Ok(())
    };
    report(live());
}

/// Where a victim listens, and whether it still lives.
#[derive(Clone)]
struct Listing {
    place: (Address, u64),
    killed: Arc<AtomicBool>,
}

struct Victim {
    process: Worker,
    line: Line,
    listing: Listing,
}

impl Victim {
    fn start(subject: &Subject, (address, qualifier): (Address, u64)) -> Outcome<Self> {
        let (line, far) = Line::pair()?;
        let (process, peer) =
            (Worker::start("victim:0", &subject.environment, far)?, Peer::new(true, Some(line.clone())));
        peer.tell(address);
        peer.tell(qualifier);
        Ok(Self { process, line, listing: Listing { place: (peer.hear()?, peer.hear()?), killed: Arc::default() } })
    }

    fn kill(mut self) -> Outcome {
        check!(self.process.is_running(), "a peer ended by itself: {}", self.process.fate());
        self.listing.killed.store(true, SeqCst);
        drop(self.process);
        match self.line.control.recv() {
            Ok(Message::Verdict(Verdict::Failed(what))) => fail!("in a peer: {what}"),
            _ => Ok(()),
        }
    }
}

/// Runs everything for `duration`, and returns the number of kills once nothing is connected any more.
fn storm(
    subject: &Subject,
    (node, listener, requests): &(Node, Listener, EventQueue),
    duration: Duration,
) -> Outcome<u64> {
    let place = (node.adapter.address(), listener.qualifier());
    let mut victims = (0..VICTIMS).map(|_| Victim::start(subject, place)).collect::<Outcome<Vec<_>>>()?;
    let listings = Mutex::new(victims.iter().map(|victim| victim.listing.clone()).collect::<Vec<_>>());
    let (first_failure, end) = (Mutex::new(None::<Stop>), Instant::now() + duration);
    let goes_on = || Instant::now() < end && first_failure.lock().is_none();
    let report = |outcome: Outcome| {
        if let Err(stop) = outcome {
            first_failure.lock().get_or_insert(stop);
        }
    };
    let mut kills = 0;
    let mut replace_one = |victims: &mut Vec<Victim>| {
        std::thread::sleep(Duration::from_millis(fastrand::u64(..300)));
        let (index, successor) = (fastrand::usize(..VICTIMS), Victim::start(subject, place)?);
        listings.lock()[index] = successor.listing.clone();
        kills += 1;
        std::mem::replace(&mut victims[index], successor).kill()
    };
    requests.set_waitable(true)?;
    std::thread::scope(|scope| {
        scope.spawn(|| node.serve(requests, &report));
        for _ in 0..SURVIVOR_CALLERS {
            scope.spawn(|| {
                while goes_on() {
                    let Listing { place, killed } = listings.lock()[fastrand::usize(..VICTIMS)].clone();
                    report(node.call(place, || killed.load(SeqCst)));
                }
            });
        }
        while goes_on() {
            report(replace_one(&mut victims));
        }
        victims.drain(..).for_each(|victim| report(victim.kill()));
        report(requests.set_waitable(false).map_err(Stop::from));
    });
    first_failure.into_inner().map_or(Ok(kills + VICTIMS as u64), Err)
}

/// Waits until the process holds what it did `before`, and returns the growth of its heap.
fn settle(before: (Holdings, u64), tidy: impl Fn()) -> Outcome<i64> {
    before.0.are_regained_after(tidy)?;
    let heap = heap_in_use()?;
    check!(heap <= before.1 + HEAP_SLACK, "the heap grew from {} to {heap} bytes", before.1);
    Ok(heap as i64 - before.1 as i64)
}

/// Returns a summary.
pub(crate) fn survive(subject: &Subject, duration: Duration) -> Outcome<String> {
    let at_start = (holdings()?, heap_in_use()?);
    let listening = listen(subject)?;
    let (node, _, requests) = &listening;
    // Requests from the last victims may still be on their way.
    let refuse_the_rest = || while let Ok(Some(_)) = requests.try_next() {};

    // Closing an adapter would hide what it leaks for each connection, so the open adapter is compared with itself.
    let mut kills = storm(subject, &listening, duration / 10)?;
    std::thread::sleep(Duration::from_millis(200));
    refuse_the_rest();
    let warmed_up = (holdings()?.with_any_mappings(), heap_in_use()?);
    kills += storm(subject, &listening, duration - duration / 10)?;
    let open_growth = settle(warmed_up, refuse_the_rest)?;

    let [connections, operations, verified] =
        [&node.connections, &node.operations, &node.verified].map(|count| count.load(Relaxed));
    check!(verified > 0, "nothing was transferred");
    node.adapter.close(Close::Abrupt)?;
    drop(listening);
    let closed_growth = settle(at_start, || {})?;
    Ok(format!(
        "{connections} connections, {operations} operations, {} MiB verified, {kills} kills; descriptors, threads and \
         mappings are back; the heap grew by {open_growth} bytes after the warm-up, and by {closed_growth} in all",
        verified >> 20
    ))
}
