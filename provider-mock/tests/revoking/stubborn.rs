//! The mock, wrapped so that a test can fail or watch each call that ends access to memory.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use dat_core::provider::{
    Bind, ConnSink, Entry, Ep, EpConfig, FaultSink, Ia, Listener, ListenerSink, Memory, Qp, Region, Request, Rings,
    Segment, Srq, Window, Zone, downcast, inventory,
};
use dat_core::{Access, Adapter, AdapterOptions, Address, Attributes, Error, Result};
use locks::Mutex;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Call {
    RevokeRegion,
    RevokeWindow,
    Bind,
    CloseSrq,
    CloseEp,
}

type Watcher = Box<dyn FnOnce() + Send>;

#[derive(Default)]
pub struct Controls {
    refused: Mutex<HashSet<Call>>,
    watcher: Mutex<Option<(Call, Watcher)>>,
    allocations: AtomicUsize,
}

impl Controls {
    pub fn refuse(&self, call: Call) {
        self.refused.lock().insert(call);
    }

    pub fn relent(&self) {
        self.refused.lock().clear();
    }

    /// Runs `watcher` inside the next such call.
    pub fn during(&self, call: Call, watcher: impl FnOnce() + Send + 'static) {
        *self.watcher.lock() = Some((call, Box::new(watcher)));
    }

    /// The pieces of library memory that have not been freed.
    pub fn allocations(&self) -> usize {
        self.allocations.load(SeqCst)
    }

    fn enter(&self, call: Call) -> Result<()> {
        let watcher = self.watcher.lock().take_if(|(watched, _)| *watched == call);
        watcher.into_iter().for_each(|(_, watcher)| watcher());
        if self.refused.lock().contains(&call) { Err(Error::Provider(format!("{call:?} is refused"))) } else { Ok(()) }
    }
}

pub fn open(fabric: &str) -> (Adapter, Arc<Controls>) {
    let mock = inventory::iter::<Entry>().find(|entry| entry.name == "mock").unwrap().open;
    let controls = Arc::<Controls>::default();
    let adapter = Adapter::from_provider("stubborn", &AdapterOptions::default(), |host| {
        Ok(Box::new(Stubborn(mock(fabric, host)?, controls.clone())))
    });
    (adapter.unwrap(), controls)
}

struct Stubborn<T>(T, Arc<Controls>);

impl<T> Stubborn<T> {
    fn wrap<U>(&self, inner: U) -> Arc<Stubborn<U>> {
        Arc::new(Stubborn(inner, self.1.clone()))
    }
}

fn inner<T: ?Sized + 'static>(wrapped: &dyn std::any::Any) -> &T {
    &downcast::<Stubborn<Arc<T>>>(wrapped).unwrap().0
}

struct Counted(Box<dyn Memory>, Arc<Controls>);

// SAFETY: it is the mock's memory.
unsafe impl Memory for Counted {
    fn base(&self) -> std::ptr::NonNull<u8> {
        self.0.base()
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.1.allocations.fetch_sub(1, SeqCst);
    }
}

// SAFETY: the mock keeps the promises, and a call succeeds here only if it succeeds there.
unsafe impl Ia for Stubborn<Box<dyn Ia>> {
    fn attributes(&self) -> Attributes {
        self.0.attributes()
    }

    fn create_zone(&self) -> Result<Arc<dyn Zone>> {
        Ok(self.wrap(self.0.create_zone()?))
    }

    fn create_ep(&self, mut config: EpConfig<'_>) -> Result<(Arc<dyn Ep>, Box<dyn Qp>)> {
        (config.zone, config.srq) = (inner::<dyn Zone>(config.zone), config.srq.map(|srq| inner::<dyn Srq>(srq)));
        let (ep, qp) = self.0.create_ep(config)?;
        Ok((self.wrap(ep), Box::new(Stubborn(qp, self.1.clone()))))
    }

    fn listen(&self, qualifier: u64, sink: ListenerSink) -> Result<Box<dyn Listener>> {
        self.0.listen(qualifier, sink)
    }

    fn allocate(&self, len: usize) -> Result<Box<dyn Memory>> {
        let memory = self.0.allocate(len)?;
        self.1.allocations.fetch_add(1, SeqCst);
        Ok(Box::new(Counted(memory, self.1.clone())))
    }

    fn wake(&self) {
        self.0.wake();
    }

    fn close(&self) {
        self.0.close();
    }
}

impl Zone for Stubborn<Arc<dyn Zone>> {
    unsafe fn register(&self, address: *mut u8, len: usize, access: Access) -> Result<Arc<dyn Region>> {
        // SAFETY: the caller's promise is passed on.
        Ok(self.wrap(unsafe { self.0.register(address, len, access) }?))
    }

    fn create_window(&self) -> Result<Arc<dyn Window>> {
        Ok(self.wrap(self.0.create_window()?))
    }

    fn create_srq(&self, depth: u32, max_segments: u32, sink: FaultSink) -> Result<Arc<dyn Srq>> {
        Ok(self.wrap(self.0.create_srq(depth, max_segments, sink)?))
    }
}

impl Region for Stubborn<Arc<dyn Region>> {
    fn local_key(&self) -> u32 {
        self.0.local_key()
    }

    fn remote_key(&self) -> u32 {
        self.0.remote_key()
    }

    fn revoke(&self) -> Result<()> {
        self.1.enter(Call::RevokeRegion).and_then(|()| self.0.revoke())
    }
}

impl Window for Stubborn<Arc<dyn Window>> {
    fn revoke(&self) -> Result<()> {
        self.1.enter(Call::RevokeWindow).and_then(|()| self.0.revoke())
    }

    fn prepare_bind(&self) -> Result<()> {
        self.1.enter(Call::Bind).and_then(|()| self.0.prepare_bind())
    }
}

impl Srq for Stubborn<Arc<dyn Srq>> {
    unsafe fn post(&self, slot: u32, segments: &[Segment]) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.0.post(slot, segments) }
    }

    fn resize(&self, depth: u32) -> Result<()> {
        self.0.resize(depth)
    }

    fn close(&self) -> Result<()> {
        self.1.enter(Call::CloseSrq).and_then(|()| self.0.close())
    }
}

impl Qp for Stubborn<Box<dyn Qp>> {
    fn post_requests(&mut self, rings: &mut Rings) -> Result<(), Box<Error>> {
        self.0.post_requests(rings)
    }

    fn post_receives(&mut self, rings: &mut Rings) -> Result<(), Box<Error>> {
        self.0.post_receives(rings)
    }

    fn bind(&mut self, rings: &mut Rings, window: &dyn Window, mut bind: Option<Bind<'_>>) -> Result<u32> {
        bind.iter_mut().for_each(|bind| bind.region = inner::<dyn Region>(bind.region));
        self.0.bind(rings, inner::<dyn Window>(window), bind)
    }

    fn progress(&mut self, rings: &mut Rings) {
        self.0.progress(rings);
    }

    fn arm(&mut self, rings: &mut Rings) {
        self.0.arm(rings);
    }

    fn wrapped(&mut self) -> Option<&mut dyn Qp> {
        Some(&mut *self.0)
    }
}

impl Ep for Stubborn<Arc<dyn Ep>> {
    fn connect(&self, address: Address, qualifier: u64, private_data: &[u8], sink: ConnSink) -> Result<()> {
        self.0.connect(address, qualifier, private_data, sink)
    }

    fn accept(&self, request: Box<dyn Request>, private_data: &[u8], sink: ConnSink) {
        self.0.accept(request, private_data, sink);
    }

    fn disconnect(&self) {
        self.0.disconnect();
    }

    fn close(&self) -> Result<()> {
        self.1.enter(Call::CloseEp).and_then(|()| self.0.close())
    }
}
