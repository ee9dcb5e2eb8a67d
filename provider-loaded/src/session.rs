//! One open adapter of a library: the lock on its calls, and the life of its objects.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use dat_abi::*;
use dat_core::provider::fork::PerProcess;
use dat_core::provider::{FaultSink, Host, ListenerSink, ProgressThread};
use dat_core::{Attributes, Error, ObjectKind, Result};
use locks::{MappedMutexGuard, Mutex, MutexGuard, RwLock};

use crate::datagram::Routes;
use crate::endpoint::Link;
use crate::lanes::Lanes;
use crate::library::Lease;
use crate::queue::QueueState;
use crate::table::{Failure, Handle, Status, Table, call, log_failure};

/// The thread of each open adapter. An agent finds it here, because one may still be running after the close.
static THREADS: PerProcess<RwLock<BTreeMap<Handle, ProgressThread>>> = PerProcess::new();

/// Whether `handle` is an adapter that this crate has open.
pub fn owns_ia(handle: DAT_HANDLE) -> bool {
    THREADS.get().read().contains_key(&Handle(handle))
}

/// It runs under the library's locks, and perhaps under the session's, so it can only wake the thread.
extern "C" fn agent(ia: *mut c_void, _evd: DAT_HANDLE) {
    if let Some(thread) = THREADS.get().read().get(&Handle(ia)) {
        thread.wake();
    }
}

pub struct Session {
    pub attributes: Attributes,
    /// It also keeps the core's queue of deferred calls alive, so that dropping a sink under the lock drops nothing else.
    pub host: Host,
    /// Empty once the library has closed the adapter, and with it every object.
    state: Mutex<Option<State>>,
}

/// Whoever has this may call the library, and every handle in it is live. It holds no [`Object`], since dropping one
/// takes the lock.
pub struct State {
    pub ia: OpenIa,
    /// The EVD of every listener.
    pub request_evd: Handle,
    pub connection_evds: Lanes,
    pub queues: BTreeMap<u64, QueueState>,
    pub endpoints: BTreeMap<Handle, Link>,
    pub listeners: BTreeMap<Handle, ListenerSink>,
    pub shared_queues: BTreeMap<Handle, FaultSink>,
    pub routes: Routes,
}

/// An adapter that is closed when dropped.
pub struct OpenIa {
    pub table: Table,
    pub handle: Handle,
    pub async_evd: Handle,
    /// Every EVD is attached to this one.
    pub cno: Handle,
    /// Why an EVD that nothing of ours uses could not be freed. The original leaks a queue pair when an accept fails.
    /// The EVDs of that queue pair stay for ever, and its `dat_ia_close` would abort the process on finding them.
    stuck_evd: Cell<Option<Failure>>,
    lease: Option<Lease>,
}

impl OpenIa {
    pub fn new(lease: Lease, async_capacity: DAT_COUNT, thread: ProgressThread) -> Status<Self> {
        let (table, name) = (lease.table, lease.name.as_ptr().cast_mut());
        let [mut handle, mut async_evd] = [Handle::default(); 2];
        // SAFETY: the lease keeps the table valid, and the library only reads the name.
        unsafe { call!(table, ia_open_func(name, async_capacity, &mut async_evd.0, &mut handle.0)) }?;
        THREADS.get().write().insert(handle, thread);
        Ok(Self { table, handle, async_evd, cno: Handle::default(), stuck_evd: Cell::new(None), lease: Some(lease) })
    }

    fn agent(&self) -> DAT_OS_WAIT_PROXY_AGENT {
        DAT_OS_WAIT_PROXY_AGENT { instance_data: self.handle.0, proxy_agent_func: Some(agent) }
    }

    pub fn create_cno(&mut self) -> Status {
        // SAFETY: the handles are live, and the agent is sound with any argument.
        unsafe {
            call!(self.table, cno_create_func(self.handle.0, self.agent(), &mut self.cno.0))?;
            call!(self.table, evd_modify_cno_func(self.async_evd.0, self.cno.0))
        }
    }

    /// Has the thread woken by the next event. A CNO forgets its agent when triggered, and stays so until a wait.
    pub fn rearm_cno(&self) {
        // SAFETY: the CNO is live, and the agent is sound with any argument.
        unsafe {
            log_failure(call!(self.table, cno_modify_agent_func(self.cno.0, self.agent())));
            // It fails if there was no trigger.
            let _ = call!(self.table, cno_wait_func(self.cno.0, 0, &mut Handle::default().0));
        }
    }

    /// # Safety
    ///
    /// `evd` is live, and is not used again.
    pub unsafe fn free_evd(&self, evd: Handle) {
        // SAFETY: the caller's promise.
        if let Err(failure) = unsafe { call!(self.table, evd_free_func(evd.0)) } {
            log::warn!("{failure}; the library's adapter will be left open");
            self.stuck_evd.set(Some(failure));
        }
    }

    /// Ends the adapter and all its objects, and gives up the library. On failure, all stay as they are.
    fn close(&mut self) -> Status<Option<Lease>> {
        if self.lease.is_some() {
            // The library may give the handle to another adapter as soon as this one closes.
            THREADS.get().write().remove(&self.handle);
            self.stuck_evd.get().map_or(Ok(()), Err)?;
            // SAFETY: the handles are live while the lease is here.
            unsafe {
                // The original frees CNOs before the async EVD, and so would leak one that is attached to it.
                if !self.cno.0.is_null() {
                    log_failure(call!(self.table, evd_modify_cno_func(self.async_evd.0, Handle::default().0)));
                }
                call!(self.table, ia_close_func(self.handle.0, DAT_CLOSE_ABRUPT_FLAG))?;
            }
        }
        Ok(self.lease.take())
    }
}

impl Drop for OpenIa {
    fn drop(&mut self) {
        if let Err(failure) = self.close() {
            log::error!("leaving a provider library loaded, since it may still be running: {failure}");
            std::mem::forget(self.lease.take());
        }
    }
}

impl Session {
    pub fn new(attributes: Attributes, host: Host, state: State) -> Arc<Self> {
        Arc::new(Self { attributes, host, state: Mutex::new(Some(state)) })
    }

    #[inline]
    pub fn lock(&self) -> Result<MappedMutexGuard<'_, State>> {
        MutexGuard::try_map(self.state.lock(), Option::as_mut).map_err(|_| Error::Freed(ObjectKind::Adapter))
    }

    pub fn close(&self) {
        let mut guard = self.state.lock();
        let close = |state: &mut State| {
            state.queues.values_mut().for_each(|queue| queue.lanes.prune(&state.ia, 0));
            state.ia.close()
        };
        match guard.as_mut().map(close) {
            Some(Ok(lease)) => {
                let state = guard.take();
                drop(guard);
                drop((state, lease));
            }
            Some(Err(failure)) => log::error!("{failure}"),
            None => {}
        }
    }
}

/// Frees an object, and whatever the state holds for it.
pub type Free = unsafe fn(&Arc<Session>, &mut State, Handle) -> Status;

/// A handle that is freed once: when asked, when dropped, or by the adapter's close.
pub struct Object {
    pub session: Arc<Session>,
    kind: ObjectKind,
    handle: Handle,
    /// Changed only under the session's lock.
    freed: AtomicBool,
    free: Free,
    /// The library refuses to free a zone that is in use, so it has to outlast this.
    _zone: Option<Arc<Object>>,
}

impl Object {
    /// # Safety
    ///
    /// `handle` is a live object of the session that nothing else frees, and `free` is sound for a live one.
    pub unsafe fn new(session: &Arc<Session>, kind: ObjectKind, handle: Handle, free: Free) -> Self {
        Self { session: session.clone(), kind, handle, freed: AtomicBool::new(false), free, _zone: None }
    }

    pub fn within(mut self, zone: &Arc<Object>) -> Self {
        self._zone = Some(zone.clone());
        self
    }

    /// Takes the session's lock. The handle is live for as long as that is held.
    #[inline]
    pub fn lock(&self) -> Result<(MappedMutexGuard<'_, State>, Handle)> {
        let state = self.session.lock()?;
        let handle = self.live(&self.session, &state)?;
        Ok((state, handle))
    }

    /// The handle, for a caller that has locked `session`.
    #[inline]
    pub fn live(&self, session: &Arc<Session>, _locked: &State) -> Result<Handle> {
        if !Arc::ptr_eq(session, &self.session) {
            return Err(Error::Foreign(self.kind));
        }
        if self.freed.load(Relaxed) { Err(Error::Freed(self.kind)) } else { Ok(self.handle) }
    }

    /// Records that a call, made under the lock that is still held, used up the handle.
    pub fn consumed(&self, _locked: &State) {
        self.freed.store(true, Relaxed);
    }

    /// On success the library no longer has the object.
    pub fn free(&self) -> Result<()> {
        let Ok((mut state, handle)) = self.lock() else { return Ok(()) };
        // SAFETY: the handle is live, which is all that `new` was promised that `free` needs.
        unsafe { (self.free)(&self.session, &mut state, handle) }?;
        self.consumed(&state);
        Ok(())
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        if let Err(error) = self.free() {
            log::warn!("leaving a {} until its adapter closes: {error}", self.kind);
        }
    }
}
