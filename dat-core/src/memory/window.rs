//! Windows: remote access to part of a region, granted and revoked without registering again.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use locks::Mutex;

use super::region::RegionCore;
use super::{Access, Region, RemoteMemory, Zone, ZoneCore};
use crate::object::{Handle, Header, Hold, Object, identity};
use crate::provider::{self, Bind};
use crate::{Abilities, Error, ObjectKind, Origin, Result};

/// A key of its own for part of a region. [`Endpoint::bind`](crate::Endpoint::bind) grants it to that endpoint's
/// peer. An unbind, a new bind, [`Work::SendWithInvalidate`](crate::Work::SendWithInvalidate), the end of that
/// connection or freeing it revokes it.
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
    /// Harvesting takes this, so it is never held across a call to the provider.
    state: Mutex<Option<State>>,
}

struct State {
    /// It serves one connection. After that it is revoked, and the next bind makes another.
    provider: Option<Arc<dyn provider::Window>>,
    connection: Option<Connection>,
    /// What the latest bind granted.
    granted: Option<(RemoteMemory, Access)>,
    /// The regions that the device may still reach through it, oldest first.
    regions: VecDeque<BoundRegion>,
    zone: Hold<ZoneCore>,
}

/// One connection of an endpoint, as the windows that are bound through it see it.
#[derive(Clone, Default)]
pub(crate) struct Connection {
    ended: Arc<AtomicBool>,
}

impl Connection {
    pub fn end(&self) {
        self.ended.store(true, Ordering::Release);
    }

    fn has_ended(&self) -> bool {
        self.ended.load(Ordering::Acquire)
    }
}

impl PartialEq for Connection {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.ended, &other.ended)
    }
}

struct BoundRegion {
    /// That of its [`PendingBind`].
    number: u64,
    region: Hold<RegionCore>,
    /// The window's place in the region's list.
    place: usize,
}

impl BoundRegion {
    fn unlist(self) -> Hold<RegionCore> {
        self.region.windows.lock().remove(self.place);
        self.region
    }
}

/// A bind or an unbind in flight.
#[derive(Clone)]
pub(crate) struct PendingBind {
    window: Arc<WindowCore>,
    connection: Connection,
    /// Higher than those of the connection's earlier binds.
    number: u64,
}

impl Zone {
    /// Makes an unbound window.
    pub fn create_window(&self) -> Result<Window> {
        let zone = self.0.hold()?;
        zone.header.adapter.attributes().require(Abilities::WINDOWS, "windows")?;
        let header = Header::new(ObjectKind::Window, &zone.header.adapter);
        let provider = Some(zone.provider()?.create_window()?);
        let state = State { provider, connection: None, granted: None, regions: VecDeque::new(), zone };
        Handle::adopt(Arc::new(WindowCore { header, state: Mutex::new(Some(state)) })).map(Window)
    }
}

impl Window {
    /// Its zone.
    pub fn zone(&self) -> Result<Zone> {
        self.0.with_state(|state| Zone(state.zone.handle()))
    }

    /// What its latest bind grants, if that still stands. Nothing does once the connection has ended, which it has
    /// when a bind fails or is flushed.
    pub fn bound(&self) -> Option<(RemoteMemory, Access)> {
        self.0.state.lock().as_ref().filter(|state| !state.has_lapsed())?.granted
    }

    /// Ends it now, and with it any binding.
    ///
    /// If the provider cannot yet assure that no peer uses its key, it fails, and the window stays and keeps its
    /// region in use. Call it again.
    pub fn free(&self) -> Result<()> {
        self.0.free()
    }

    pub(crate) fn pending_bind(&self, connection: &Connection, number: u64) -> PendingBind {
        PendingBind { window: Arc::clone(&self.0), connection: connection.clone(), number }
    }
}

impl State {
    fn has_lapsed(&self) -> bool {
        self.connection.as_ref().is_some_and(Connection::has_ended)
    }

    fn withdraw_grant(&mut self, window: &WindowCore) {
        let Some((RemoteMemory { key, .. }, _)) = self.granted.take() else { return };
        let mut windows = self.zone.windows.lock();
        // A key that died with its connection may be another window's by now.
        if windows.get(&key).is_some_and(|listed| std::ptr::eq(listed.as_ptr(), window)) {
            windows.remove(&key);
        }
    }

    /// Lets go of the regions of the binds before `number`. The caller may hold a queue's lock.
    fn release_regions_before(&mut self, number: u64) {
        let count = self.regions.partition_point(|bound| bound.number < number);
        self.regions.drain(..count).for_each(|bound| bound.unlist().release_later());
    }
}

impl WindowCore {
    fn with_state<T>(&self, action: impl FnOnce(&mut State) -> T) -> Result<T> {
        self.state.lock().as_mut().map(action).ok_or_else(|| self.header.freed())
    }

    /// A peer revoked this key, which counts unless a later bind has replaced it.
    pub(super) fn invalidated(&self, key: u32) {
        if let Some(state) = &mut *self.state.lock()
            && state.granted.is_some_and(|(remote, _)| remote.key == key)
        {
            state.withdraw_grant(self);
            state.release_regions_before(u64::MAX);
        }
    }

    /// Lets go of its regions if its connection has ended. A peer may have been using the key at that moment, and only
    /// the provider's revocation shows that it has stopped.
    pub(super) fn revoke_if_lapsed(&self) -> Result<()> {
        let _revoking = self.header.revoking.lock();
        let lapsed = self.state.lock().as_ref().is_some_and(State::has_lapsed);
        if lapsed { self.revoke_provider() } else { Ok(()) }
    }

    /// Leaves it unbound, with no provider's window. The caller holds [`Header::revoking`].
    fn revoke_provider(&self) -> Result<()> {
        let provider = self.with_state(|state| state.provider.clone())?;
        provider.as_ref().map_or(Ok(()), |provider| provider.revoke())?;
        let regions = self.with_state(|state| {
            state.withdraw_grant(self);
            (state.provider, state.connection) = (None, None);
            std::mem::take(&mut state.regions)
        })?;
        drop(provider);
        regions.into_iter().for_each(|bound| drop(bound.unlist()));
        Ok(())
    }

    /// The provider's window for a bind on `connection`. The caller holds [`Header::revoking`].
    fn provider_for(&self, connection: &Connection, zone: &ZoneCore) -> Result<Arc<dyn provider::Window>> {
        // The old key must die even if this bind is never carried out.
        if self.with_state(|state| state.connection.as_ref().is_some_and(|own| own != connection))? {
            self.revoke_provider()?;
        }
        let provider = match self.with_state(|state| state.provider.clone())? {
            Some(provider) => provider,
            None => zone.provider()?.create_window()?,
        };
        self.with_state(|state| {
            state.connection = Some(connection.clone());
            state.provider.insert(provider).clone()
        })
    }
}

impl PendingBind {
    /// Has `post` hand it to the provider, and returns what it grants. The caller holds no queue's lock.
    pub fn post(
        &self,
        zone: &Arc<ZoneCore>,
        binding: Option<&Binding>,
        post: impl FnOnce(&dyn provider::Window, Option<Bind<'_>>) -> Result<u32>,
    ) -> Result<RemoteMemory> {
        let window = &self.window;
        let _revoking = window.header.revoking.lock();
        if !window.with_state(|state| Arc::ptr_eq(&state.zone, zone))? {
            return Err(Error::Foreign(ObjectKind::Window));
        }
        let hold = binding.map(|binding| binding.region.0.hold()).transpose()?;
        let region = hold.as_ref().map(|region| region.provider_in(zone)).transpose()?;
        let bind = binding.zip(region.as_deref()).map(|(binding, region)| Bind {
            region,
            address: binding.address,
            len: binding.len,
            access: binding.access,
        });
        let provider = window.provider_for(&self.connection, zone)?;
        provider.prepare_bind()?;
        let key = post(&*provider, bind)?;
        window.with_state(|state| {
            state.withdraw_grant(window);
            let Some((&Binding { address, len, access, .. }, region)) = binding.zip(hold) else {
                return RemoteMemory::default();
            };
            let place = region.windows.lock().insert(Arc::downgrade(window));
            state.regions.push_back(BoundRegion { number: self.number, region, place });
            zone.windows.lock().insert(key, Arc::downgrade(window));
            state.granted.insert((RemoteMemory { address, len, key }, access)).0
        })
    }

    /// Records the outcome, and names the window. A failure needs no record, since its connection has ended.
    #[cold]
    pub fn finish(self, succeeded: bool) -> Origin {
        if let Some(state) = &mut *self.window.state.lock()
            && succeeded
            && state.connection.as_ref() == Some(&self.connection)
        {
            state.release_regions_before(self.number);
        }
        self.window.header.origin()
    }
}

impl Object for WindowCore {
    fn header(&self) -> &Header {
        &self.header
    }

    fn revoke(&self) -> Result<()> {
        self.revoke_provider()?;
        let state = self.state.lock().take();
        drop(state);
        Ok(())
    }
}
