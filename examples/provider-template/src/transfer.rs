//! Carrying out requests. A bad key, range or right fails its entry, and breaks the connection.
//!
//! The work is in the core's rings. The adapter's thread stands in for a device: it reads the oldest entry, carries that
//! out, and moves the ring's cursor. It holds one endpoint's lock at a time.

use dat_core::provider::{End, Qp, QpLock, Rings, Segment, Side};
use dat_core::{Access, DtoStatus, Error, RemoteMemory, Work};

use crate::fabric::{self, Id};
use crate::memory::{gather, scatter};

pub struct QueuePair {
    pub id: Id,
    pub zone: Id,
}

impl Qp for QueuePair {
    fn post_requests(&mut self, rings: &mut Rings) -> Result<(), Box<Error>> {
        rings.requests.set_started(rings.requests.posted());
        fabric::lock().ring_doorbell(self.id);
        Ok(())
    }

    /// The peer may have a send that waits for this.
    fn post_receives(&mut self, _: &mut Rings) -> Result<(), Box<Error>> {
        let fabric = fabric::lock();
        fabric.peer_of(self.id).inspect(|peer| fabric.ring_doorbell(*peer));
        Ok(())
    }
}

/// Finishes an endpoint's requests in order, until one has to wait. So a fence asks for nothing more.
pub fn run_requests(id: Id) -> Option<()> {
    loop {
        let (peer, ours, theirs) = fabric::lock().connection(id)?;
        let result = carry_out_oldest(&ours, &theirs)?;
        ours.enter(|_, rings| match result {
            Ok(()) => rings.requests.complete(),
            Err(status) => rings.fail(Side::Requests, status),
        });
        let mut fabric = fabric::lock();
        fabric.wake(peer);
        if let Err(status) = result {
            fabric.end(id, End::Broken(status.to_string()));
            fabric.end(peer, End::Broken(format!("a request of the peer's failed: {status}")));
        }
    }
}

/// Gives `None` if there is no request, if it must wait, or if either side has disconnected.
fn carry_out_oldest(ours: &QpLock<QueuePair>, theirs: &QpLock<QueuePair>) -> Option<Result<(), DtoStatus>> {
    let (work, len, data) = ours.enter(|qp, rings| {
        let (ring, oldest) = (&rings.requests, rings.requests.done());
        let work = ring.work(oldest).filter(|_| ring.has_work())?;
        Some((work, ring.entry(oldest).byte_len(), gather(qp.zone, ring.segments(oldest), Access::empty())))
    })??;
    let Some(data) = data else { return Some(Err(DtoStatus::LocalProtection)) };
    let remote = |at: RemoteMemory| [Segment { address: at.address, len, key: at.key }];
    match work {
        // A send waits without limit for a receive, and holds up the requests behind it.
        Work::Send => theirs.enter(|qp, rings| rings.receives.has_work().then(|| deliver(qp.zone, rings, &data)))?,
        Work::Write(to) => theirs
            .enter(|qp, _| scatter(qp.zone, &remote(to), Access::REMOTE_WRITE, &data).ok_or(DtoStatus::RemoteAccess)),
        Work::Read(from) => {
            let Some(data) = theirs.enter(|qp, _| gather(qp.zone, &remote(from), Access::REMOTE_READ))? else {
                return Some(Err(DtoStatus::RemoteAccess));
            };
            ours.enter(|qp, rings| {
                let local = rings.requests.segments(rings.requests.done());
                scatter(qp.zone, local, Access::LOCAL_WRITE, &data).ok_or(DtoStatus::LocalProtection)
            })
        }
        // Any other work needs an ability, and the adapter declares none.
        _ => Some(Err(DtoStatus::LocalEndpoint)),
    }
}

/// Puts a message in the oldest receive, and ends that. Returns what the sender is told.
fn deliver(zone: Id, rings: &mut Rings, data: &[u8]) -> Result<(), DtoStatus> {
    let segments = rings.receives.segments(rings.receives.done());
    let result = if data.len() as u64 > Segment::total(segments) {
        Err(DtoStatus::LocalLength)
    } else {
        scatter(zone, segments, Access::LOCAL_WRITE, data).ok_or(DtoStatus::LocalProtection)
    };
    match result {
        Ok(()) => rings.receives.complete_receive(data.len() as u32),
        Err(status) => rings.fail(Side::Receives, status),
    }
    result.map_err(|_| DtoStatus::RemoteResponder)
}
