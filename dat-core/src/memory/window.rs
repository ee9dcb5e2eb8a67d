//! Windows: remote access to part of a region, granted and revoked without registering again.

use std::sync::Arc;

use parking_lot::Mutex;

use super::region::RegionCore;
use super::{Access, Region, RemoteMemory, Zone, ZoneCore};
use crate::object::{Handle, Header, Hold, Object, identity};
use crate::provider::{self, Bind, WorkId};
use crate::{Abilities, Error, ObjectKind, Origin, PostFlags, Result};

/// A key of its own for part of a region. [`Endpoint::bind`](crate::Endpoint::bind) grants it to that endpoint's
/// peer; an unbind, a new bind, [`Work::SendWithInvalidate`](crate::Work::SendWithInvalidate) or freeing it revokes it.
#[derive(Clone)]
#[doc(alias = "RMR")]
pub struct Window(Handle<WindowCore>);
identity!(Window);

/// A range of a region, and the rights that a window gives to it.
#[derive(Clone, Debug)]
pub struct Binding {
    pub(super) region: Region,
    pub(super) address: u64,
    pub(super) len: u64,
    pub(super) access: Access,
}

pub(crate) struct WindowCore {
    header: Header,
    state: Mutex<Option<State>>,
}

struct State {
    provider: Arc<dyn provider::Window>,
    bound: Option<Bound>,
    zone: Hold<ZoneCore>,
}

pub(super) struct Bound {
    region: Hold<RegionCore>,
    remote: RemoteMemory,
    access: Access,
}

/// A bind in flight. It holds the old region, which the device still uses until the bind is carried out.
pub(crate) struct PendingBind {
    window: Arc<WindowCore>,
    previous: Option<Bound>,
    pub remote: RemoteMemory,
}

impl Zone {
    /// Makes an unbound window.
    pub fn create_window(&self) -> Result<Window> {
        let zone = self.0.hold()?;
        zone.header.adapter.attributes().require(Abilities::WINDOWS, "windows")?;
        let header = Header::new(ObjectKind::Window, &zone.header.adapter);
        let state = State { provider: zone.provider()?.create_window()?, bound: None, zone };
        Handle::adopt(Arc::new(WindowCore { header, state: Mutex::new(Some(state)) })).map(Window)
    }
}

impl Window {
    /// Its zone.
    pub fn zone(&self) -> Result<Zone> {
        let state = self.0.state.lock();
        state.as_ref().map(|state| Zone(state.zone.handle())).ok_or_else(|| self.0.header.freed())
    }

    /// What its latest bind grants, if that still stands.
    pub fn bound(&self) -> Option<(RemoteMemory, Access)> {
        self.0.state.lock().as_ref()?.bound.as_ref().map(|bound| (bound.remote, bound.access))
    }

    /// Ends it now, and with it any binding.
    pub fn free(&self) -> Result<()> {
        self.0.free()
    }

    pub(crate) fn post_bind(
        &self,
        (endpoint, zone): (&dyn provider::Ep, &Arc<ZoneCore>),
        id: WorkId,
        binding: Option<&Binding>,
        flags: PostFlags,
    ) -> Result<PendingBind> {
        let mut state = self.0.state.lock();
        let state = state.as_mut().ok_or_else(|| self.0.header.freed())?;
        if !Arc::ptr_eq(&state.zone, zone) {
            return Err(Error::Foreign(ObjectKind::Window));
        }
        let bound = match binding {
            Some(&Binding { ref region, address, len, access }) => {
                let (hold, region) = (region.0.hold()?, region.0.provider_in(zone)?);
                let key = endpoint.bind(
                    id,
                    &*state.provider,
                    Some(Bind { region: &*region, address, len, access }),
                    flags,
                )?;
                Some(Bound { region: hold, remote: RemoteMemory { address, len, key }, access })
            }
            None => endpoint.bind(id, &*state.provider, None, flags).map(|_| None)?,
        };
        let remote = bound.as_ref().map(|bound| bound.remote).unwrap_or_default();
        Ok(PendingBind { window: Arc::clone(&self.0), previous: state.replace(&self.0, bound), remote })
    }
}

impl State {
    fn replace(&mut self, window: &Arc<WindowCore>, bound: Option<Bound>) -> Option<Bound> {
        self.unlist();
        if let Some(bound) = &bound {
            self.zone.windows.lock().insert(bound.remote.key, Arc::downgrade(window));
        }
        std::mem::replace(&mut self.bound, bound)
    }

    fn unlist(&self) {
        if let Some(bound) = &self.bound {
            self.zone.windows.lock().remove(&bound.remote.key);
        }
    }
}

impl WindowCore {
    /// Changes the recorded binding, unless a later bind than the one with `key` (0 for none) has done so.
    pub(super) fn replace_if(self: &Arc<Self>, key: u32, bound: Option<Bound>) {
        if let Some(state) = &mut *self.state.lock()
            && state.bound.as_ref().map_or(0, |bound| bound.remote.key) == key
        {
            state.replace(self, bound);
        }
    }
}

impl PendingBind {
    /// Records the outcome, and names the window.
    pub fn finish(self, succeeded: bool) -> Origin {
        if !succeeded {
            self.window.replace_if(self.remote.key, self.previous);
        }
        self.window.header.origin()
    }
}

impl Object for WindowCore {
    fn header(&self) -> &Header {
        &self.header
    }

    fn destroy(&self) -> Result<()> {
        let Some(state) = self.state.lock().take() else { return Ok(()) };
        state.unlist();
        state.provider.revoke().inspect_err(|_| {
            // The peer may still reach the region through the window.
            std::mem::forget(state.bound.map(|bound| bound.region));
        })
    }
}
