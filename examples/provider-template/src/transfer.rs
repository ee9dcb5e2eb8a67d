//! Carrying out requests. A bad key, range or right fails in the completion, and breaks the connection.

use std::ptr;
use std::sync::atomic::{Ordering, fence};

use dat_core::provider::{Completion, End, Segment};
use dat_core::{Access, DtoStatus, RemoteMemory, Work};

use crate::fabric::{Fabric, Id};

impl Fabric {
    /// Finishes an endpoint's requests in order, until one has to wait.
    pub fn run_requests(&mut self, id: Id) {
        while let Some(peer) = self.endpoints.get(&id).and_then(|endpoint| endpoint.peer) {
            let peer_can_receive = !self.endpoints[&peer].receives.is_empty();
            let Some(endpoint) = self.endpoints.get_mut(&id) else { return };
            // A send waits without limit for a receive, and holds up the requests behind it.
            if matches!(endpoint.requests.front(), Some((Work::Send, _))) && !peer_can_receive {
                return;
            }
            let Some((work, posted)) = endpoint.requests.pop_front() else { return };
            let (zone, queue) = (endpoint.zone, endpoint.request_queue.clone());
            let result = self.carry_out(zone, peer, work, &posted.segments);
            queue.inspect(|queue| queue.complete(Completion::new(posted.id, result)));
            if let Err(status) = result {
                self.end(id, End::Broken(status.to_string()));
                self.end(peer, End::Broken(format!("a request of the peer's failed: {status}")));
            }
        }
    }

    fn carry_out(&mut self, zone: Id, peer: Id, work: Work, local: &[Segment]) -> Result<(), DtoStatus> {
        // The core has kept the total within `max_message`.
        let len = Segment::total(local) as u32;
        let remote = |at: RemoteMemory| [Segment { address: at.address, len, key: at.key }];
        let peer_zone = self.endpoints[&peer].zone;
        match work {
            Work::Send => {
                let data = self.gather(zone, local, Access::empty()).ok_or(DtoStatus::LocalProtection)?;
                self.deliver(peer, &data).map_err(|_| DtoStatus::RemoteResponder)
            }
            Work::Write(to) => {
                let data = self.gather(zone, local, Access::empty()).ok_or(DtoStatus::LocalProtection)?;
                self.scatter(peer_zone, &remote(to), Access::REMOTE_WRITE, &data).ok_or(DtoStatus::RemoteAccess)
            }
            Work::Read(from) => {
                let data = self.gather(peer_zone, &remote(from), Access::REMOTE_READ).ok_or(DtoStatus::RemoteAccess)?;
                self.scatter(zone, local, Access::LOCAL_WRITE, &data).ok_or(DtoStatus::LocalProtection)
            }
            // Any other work needs an ability, and the adapter declares none.
            _ => Err(DtoStatus::LocalEndpoint),
        }
    }

    /// Puts a message in an endpoint's oldest receive, and completes that.
    fn deliver(&mut self, id: Id, data: &[u8]) -> Result<(), DtoStatus> {
        let endpoint = self.endpoints.get_mut(&id).ok_or(DtoStatus::LocalEndpoint)?;
        let receive = endpoint.receives.pop_front().ok_or(DtoStatus::ReceiverNotReady)?;
        let (zone, queue) = (endpoint.zone, endpoint.recv_queue.clone());
        let result = if data.len() as u64 > Segment::total(&receive.segments) {
            Err(DtoStatus::LocalLength)
        } else {
            self.scatter(zone, &receive.segments, Access::LOCAL_WRITE, data).ok_or(DtoStatus::LocalProtection)
        };
        let mut completion = Completion::new(receive.id, result);
        completion.len = data.len() as u32;
        queue.inspect(|queue| queue.complete(completion));
        result
    }

    /// Copies the segments out, if the check allows it.
    fn gather(&self, zone: Id, segments: &[Segment], needed: Access) -> Option<Vec<u8>> {
        self.regions.check(zone, segments, needed).then_some(())?;
        let mut data = vec![0; Segment::total(segments) as usize];
        let mut rest = &mut data[..];
        for segment in segments {
            let part = rest.split_off_mut(..segment.len as usize)?;
            // SAFETY: the segment is empty or lies in a live region, which cannot be revoked while the fabric is locked.
            unsafe { ptr::copy_nonoverlapping(start(segment), part.as_mut_ptr(), part.len()) };
        }
        Some(data)
    }

    /// Fills the segments as far as the data goes, if the check allows it.
    fn scatter(&self, zone: Id, segments: &[Segment], needed: Access, mut data: &[u8]) -> Option<()> {
        self.regions.check(zone, segments, needed).then_some(())?;
        for segment in segments {
            let part = data.split_off(..data.len().min(segment.len as usize))?;
            let Some((last, body)) = part.split_last() else { continue };
            // SAFETY: as in `gather`, and `part` is no longer than the segment.
            unsafe {
                ptr::copy_nonoverlapping(body.as_ptr(), start(segment), body.len());
                // Programs watch a write's last byte to learn that the rest has landed.
                fence(Ordering::Release);
                start(segment).add(body.len()).write_volatile(*last);
            }
        }
        Some(())
    }
}

fn start(segment: &Segment) -> *mut u8 {
    ptr::with_exposed_provenance_mut(segment.address as usize)
}
