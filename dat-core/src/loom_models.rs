//! Every interleaving of posting, waiting, waking and overflow, on the real queues over a minimal device.
//!
//! A lost wake-up leaves a thread asleep for ever, which loom reports as a deadlock.

use std::any::Any;
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use loom::thread::{self, JoinHandle};

use crate::provider::{self, Cno, Completions, ConnSink, EpConfig, Host, ListenerSink, QpLock, Rings, WorkId};
use crate::sync::Mutex;
use crate::*;

/// One endpoint. Either it has a completion queue, which like a card's notifies only of completions that follow the
/// arming, or its thread moves the ring's cursor.
#[derive(Clone, Default)]
struct Device(Arc<Mutex<DeviceState>>);

#[derive(Default)]
struct DeviceState {
    has_queue: bool,
    lock: Option<QpLock<Device>>,
    posted: VecDeque<WorkId>,
    done: Vec<provider::Completion>,
    armed: bool,
    cno: Option<Arc<dyn Cno>>,
    host: Option<Host>,
}

impl Device {
    /// Completes the oldest receive, as the provider's thread would.
    fn complete(&self) {
        let mut state = self.0.lock();
        let Some(id) = state.posted.pop_front() else { return };
        if !state.has_queue {
            let (lock, host) = (state.lock.clone().unwrap(), state.host.clone().unwrap());
            drop(state);
            lock.enter(|_, rings| rings.receives.has_work().then(|| rings.receives.complete_receive(0)));
            host.run(Instant::now());
            return;
        }
        state.done.push(provider::Completion::received(id, 0));
        let woken = std::mem::take(&mut state.armed).then(|| (state.cno.clone().unwrap(), state.host.clone().unwrap()));
        drop(state);
        if let Some((cno, host)) = woken {
            cno.notify();
            host.run(Instant::now());
        }
    }
}

// SAFETY: it touches no memory.
unsafe impl provider::Ia for Device {
    fn attributes(&self) -> Attributes {
        Attributes::new("model", Address::LOOPBACK)
    }

    fn create_zone(&self) -> Result<Arc<dyn provider::Zone>> {
        Ok(Arc::new(self.clone()))
    }

    fn create_evd(&self, _: u32, cno: Arc<dyn Cno>) -> Result<Option<Box<dyn provider::Evd>>> {
        let mut state = self.0.lock();
        state.cno = Some(cno);
        Ok(state.has_queue.then(|| Box::new(self.clone()) as _))
    }

    fn create_ep(&self, config: EpConfig<'_>) -> Result<(Arc<dyn provider::Ep>, Box<dyn provider::Qp>)> {
        self.0.lock().lock = Some(config.lock.of());
        Ok((Arc::new(self.clone()), Box::new(self.clone())))
    }

    fn listen(&self, _: u64, _: ListenerSink) -> Result<Box<dyn provider::Listener>> {
        Err(Error::Unsupported("listening"))
    }

    fn wake(&self) {}

    fn close(&self) {}
}

impl provider::Zone for Device {
    unsafe fn register(&self, _: *mut u8, _: usize, _: Access) -> Result<Arc<dyn provider::Region>> {
        Err(Error::Unsupported("memory"))
    }
}

impl provider::Evd for Device {
    fn attachment(&self) -> Arc<dyn Any + Send + Sync> {
        Arc::new(())
    }

    fn poll(&mut self, out: &mut Completions<'_>) {
        let done = std::mem::take(&mut self.0.lock().done);
        done.into_iter().for_each(|completion| out.push(completion));
    }

    fn arm(&mut self) {
        self.0.lock().armed = true;
    }

    fn disarm(&mut self) {
        self.0.lock().armed = false;
    }
}

impl provider::Ep for Device {
    fn connect(&self, _: Address, _: u64, _: &[u8], sink: ConnSink) -> Result<()> {
        sink.established(&[]);
        Ok(())
    }

    fn accept(&self, _: Box<dyn provider::Request>, _: &[u8], _: ConnSink) {}

    fn disconnect(&self) {
        self.0.lock().posted.clear();
    }
}

impl provider::Qp for Device {
    fn post_requests(&mut self, _: &mut Rings) -> Result<(), Box<Error>> {
        Err(Error::Unsupported("requests").into())
    }

    fn post_receives(&mut self, rings: &mut Rings) -> Result<(), Box<Error>> {
        self.0.lock().posted.push_back(rings.receives.id(rings.receives.started()));
        rings.receives.start();
        Ok(())
    }
}

thread_local! {
    /// Which kind of device the models that are running have. loom runs all their threads on the test's own.
    static HAS_QUEUE: std::cell::Cell<bool> = const { std::cell::Cell::new(false) };
}

struct World {
    device: Device,
    adapter: Adapter,
    queue: EventQueue,
    endpoint: Endpoint,
}

impl World {
    /// A connected endpoint with receives numbered from 0, which complete on a queue of this capacity.
    fn new(capacity: u32, receives: u64) -> Self {
        let device = Device::default();
        device.0.lock().has_queue = HAS_QUEUE.get();
        let options = AdapterOptions { async_capacity: 1, ..AdapterOptions::default() };
        let adapter = Adapter::from_provider("model", &options, |host| {
            device.0.lock().host = Some(host);
            Ok(Box::new(device.clone()))
        })
        .unwrap();
        let queue = adapter.create_queue(capacity).unwrap();
        let mut config = EndpointConfig::new(&adapter.create_zone().unwrap(), &queue);
        config.connection_queue = Some(adapter.create_queue(4).unwrap());
        let endpoint = adapter.create_endpoint(&config).unwrap();
        endpoint.connect(Address::LOOPBACK, 1, &[], None).unwrap();
        (0..receives).for_each(|cookie| endpoint.post_recv(Buffers::none(), cookie).unwrap());
        Self { device, adapter, queue, endpoint }
    }

    fn complete_in_background(&self, count: usize) -> JoinHandle<()> {
        let device = self.device.clone();
        spawn(move || (0..count).for_each(|_| device.complete()))
    }

    fn post_in_background(&self, value: u64) -> JoinHandle<bool> {
        let queue = self.queue.clone();
        spawn(move || queue.post(value).is_ok())
    }
}

fn spawn<T: Send + 'static>(body: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    thread::Builder::new().stack_size(1 << 16).spawn(body).unwrap()
}

fn model(body: fn()) {
    let mut builder = loom::model::Builder::new();
    (builder.preemption_bound, builder.max_branches) = (Some(3), 10_000);
    for has_queue in [true, false] {
        HAS_QUEUE.set(has_queue);
        builder.check(move || spawn(body).join().unwrap());
    }
}

fn value(event: Event) -> u64 {
    match event {
        Event::Software(value) => value,
        Event::Completion(done) => done.cookie,
        other => panic!("unexpected {other:?}"),
    }
}

fn drain(queue: &EventQueue) -> Vec<u64> {
    std::iter::from_fn(|| queue.try_next().unwrap()).map(value).collect()
}

#[test]
fn a_post_wakes_the_waiter() {
    model(|| {
        let world = World::new(2, 0);
        let poster = world.post_in_background(7);
        assert_eq!(value(world.queue.wait(None).unwrap()), 7);
        assert!(poster.join().unwrap());
    });
}

#[test]
fn completions_wake_the_waiter_in_order() {
    model(|| {
        let world = World::new(1, 2);
        let device = world.complete_in_background(2);
        assert_eq!([0, 1].map(|_| value(world.queue.wait(None).unwrap())), [0, 1]);
        device.join().unwrap();
    });
}

#[test]
fn a_threshold_is_met_by_two_producers() {
    model(|| {
        let world = World::new(2, 1);
        let (device, poster) = (world.complete_in_background(1), world.post_in_background(7));
        let (first, remaining) = world.queue.wait_for(2, None).unwrap();
        assert_eq!((value(first) + drain(&world.queue)[0], remaining), (7, 1));
        device.join().unwrap();
        assert!(poster.join().unwrap());
    });
}

#[test]
fn making_a_queue_unwaitable_wakes_its_waiter() {
    model(|| {
        let world = World::new(1, 1);
        let queue = world.queue.clone();
        let other = spawn(move || queue.set_waitable(false).unwrap());
        assert!(matches!(world.queue.wait(None), Err(Error::Unwaitable)));
        other.join().unwrap();
    });
}

#[test]
fn completions_trigger_the_notifier_even_after_filling_the_queue() {
    model(|| {
        let world = World::new(1, 2);
        let notifier = world.adapter.create_notifier().unwrap();
        world.queue.set_notifier(Some(&notifier)).unwrap();
        let device = world.complete_in_background(2);
        let mut seen = Vec::new();
        while seen.len() < 2 {
            seen.extend(notifier.wait(None).unwrap().unwrap().try_next().unwrap().map(value));
        }
        assert_eq!(seen, [0, 1]);
        device.join().unwrap();
    });
}

#[test]
fn an_overflow_hands_over_exactly_the_event_that_it_turned_away() {
    model(|| {
        let world = World::new(1, 0);
        let poster = world.post_in_background(1);
        let mine_fitted = world.queue.post(2).is_ok();
        let Event::Async(report) = world.adapter.async_queue().unwrap().wait(None).unwrap() else { panic!() };
        assert_ne!(poster.join().unwrap(), mine_fitted);
        let (kept, lost) = if mine_fitted { (2, 1) } else { (1, 2) };
        assert_eq!((report.kind, report.object.id), (AsyncKind::Overflow, world.queue.id()));
        assert_eq!(report.lost.into_iter().map(value).collect::<Vec<_>>(), [lost]);
        assert_eq!(drain(&world.queue), [kept]);
    });
}

#[test]
fn two_overflows_at_once_are_catastrophic_for_an_async_queue_of_one() {
    model(|| {
        let world = World::new(1, 0);
        world.queue.post(0).unwrap();
        let poster = world.post_in_background(1);
        assert!(world.queue.post(2).is_err() && !poster.join().unwrap());
        assert!(matches!(world.adapter.async_queue().unwrap().try_next(), Err(Error::Catastrophic)));
        assert_eq!(drain(&world.queue), [0]);
    });
}

#[test]
fn work_that_races_a_disconnect_completes_once() {
    model(|| {
        let world = World::new(4, 1);
        let device = world.complete_in_background(1);
        let endpoint = world.endpoint.clone();
        let poster = spawn(move || endpoint.post_recv(Buffers::none(), 1).unwrap());
        world.endpoint.disconnect(Close::Abrupt).unwrap();
        device.join().unwrap();
        poster.join().unwrap();
        assert_eq!(drain(&world.queue), [0, 1]);
    });
}
