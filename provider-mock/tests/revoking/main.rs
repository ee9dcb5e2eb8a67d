//! What the core does when a provider cannot end access to memory, or takes its time.

mod loans;
mod stubborn;

use std::sync::{Arc, mpsc};
use std::time::Duration;

use dat_core::{
    Access, Adapter, Close, Completion, ConnChange, DtoStatus, Endpoint, EndpointConfig, Error, Event, EventQueue,
    Exposed, ObjectKind, PostFlags, RemoteMemory, Result, SharedRecvQueue, Window, Work, Zone,
};
use stubborn::{Call, Controls};
use udapl_provider_mock::Fabric;

const TIME_LIMIT: Duration = Duration::from_secs(30);

struct Host {
    adapter: Adapter,
    zone: Zone,
    queue: EventQueue,
    endpoint: Endpoint,
}

impl Host {
    fn new(adapter: Adapter) -> Self {
        let (zone, queue) = (adapter.create_zone().unwrap(), adapter.create_queue(16).unwrap());
        let endpoint = adapter.create_endpoint(&EndpointConfig::new(&zone, &queue)).unwrap();
        Self { adapter, zone, queue, endpoint }
    }

    fn next(&self) -> Event {
        self.queue.wait(Some(TIME_LIMIT)).unwrap()
    }

    fn completion(&self) -> Completion {
        let Event::Completion(done) = self.next() else { panic!("no completion") };
        done
    }

    fn write(&self, to: RemoteMemory) -> Result<(), DtoStatus> {
        self.endpoint.post_write(self.zone.buffer_from(b"data").unwrap(), to, 0).unwrap();
        self.completion().result
    }
}

/// A stubborn host, and a plain one as its peer.
struct Rig {
    host: Host,
    controls: Arc<Controls>,
    peer: Host,
}

impl Rig {
    fn unconnected() -> Self {
        let fabric = format!("{:?}", std::thread::current().id());
        let (adapter, controls) = stubborn::open(&fabric);
        Self { host: Host::new(adapter), controls, peer: Host::new(Fabric::named(&fabric).open().unwrap()) }
    }

    fn connect(self) -> Self {
        let Self { host, peer, .. } = &self;
        let listener = peer.adapter.listen(None, &peer.queue).unwrap();
        host.endpoint.connect(peer.adapter.address(), listener.qualifier(), &[], None).unwrap();
        let Event::Request(request) = peer.next() else { panic!("no request") };
        request.accept(&peer.endpoint, &[]).unwrap();
        for side in [host, peer] {
            assert!(matches!(side.next(), Event::Connection(event) if event.change == ConnChange::Established));
        }
        self
    }

    fn new() -> Self {
        Self::unconnected().connect()
    }

    fn with_shared_receives() -> (Self, SharedRecvQueue) {
        let rig = Self::unconnected();
        let shared = rig.host.zone.create_shared_recv_queue(4, 1).unwrap();
        let mut config = rig.host.endpoint.config().unwrap();
        config.shared_recv = Some(shared.clone());
        rig.host.endpoint.modify(&config).unwrap();
        (rig.connect(), shared)
    }

    fn bound_window(&self) -> (Exposed, Window, RemoteMemory) {
        let Host { zone, endpoint, .. } = &self.host;
        let (memory, window) = (zone.expose(64, Access::empty()).unwrap(), zone.create_window().unwrap());
        let binding = memory.binding(0, 64, Access::REMOTE_WRITE).unwrap();
        let remote = endpoint.bind(&window, &binding, 0, PostFlags::empty()).unwrap();
        assert!(matches!(self.host.next(), Event::Bound(done) if done.result.is_ok()));
        (memory, window, remote)
    }

    /// Shows that `attempt` fails for as long as the provider refuses, and succeeds once it does not.
    #[track_caller]
    fn succeeds_only_with_the_provider(&self, attempt: impl Fn() -> Result<()>) {
        stays_refused(&attempt);
        self.controls.relent();
        attempt().unwrap();
    }

    /// Has another thread read the host's queue during the next such call, and yields whether it could.
    fn read_during(&self, call: Call, read: fn(&EventQueue) -> bool) -> mpsc::Receiver<bool> {
        let (queue, (verdict, verdicts)) = (self.host.queue.clone(), mpsc::channel());
        self.controls.during(call, move || {
            let (result, results) = mpsc::channel();
            std::thread::spawn(move || result.send(read(&queue)));
            verdict.send(results.recv_timeout(TIME_LIMIT) == Ok(true)).unwrap();
        });
        verdicts
    }
}

#[track_caller]
fn stays_refused(attempt: impl Fn() -> Result<()>) {
    for _ in 0..3 {
        let result = attempt();
        assert!(matches!(result, Err(Error::Provider(_))), "{result:?}");
    }
}

#[test]
fn a_region_stays_usable_until_it_is_revoked() {
    let rig = Rig::new();
    let memory = rig.host.zone.expose(64, Access::REMOTE_WRITE).unwrap();
    rig.controls.refuse(Call::RevokeRegion);
    stays_refused(|| memory.free());
    assert_eq!(rig.peer.write(memory.remote()), Ok(()));
    let (window, binding) = (rig.host.zone.create_window().unwrap(), memory.binding(0, 8, Access::empty()).unwrap());
    rig.host.endpoint.bind(&window, &binding, 0, PostFlags::empty()).unwrap();
    window.free().unwrap();
    rig.succeeds_only_with_the_provider(|| memory.free());
    assert!(matches!(memory.free(), Err(Error::Freed(ObjectKind::Region))));
    assert_eq!(rig.peer.write(memory.remote()), Err(DtoStatus::RemoteAccess));
}

#[test]
fn a_window_keeps_its_region_until_it_is_revoked() {
    let rig = Rig::new();
    let (memory, window, remote) = rig.bound_window();
    rig.controls.refuse(Call::RevokeWindow);
    rig.controls.refuse(Call::Bind);
    stays_refused(|| window.free());
    stays_refused(|| rig.host.endpoint.unbind(&window, 1, PostFlags::empty()));
    assert_eq!((window.bound(), rig.peer.write(remote)), (Some((remote, Access::REMOTE_WRITE)), Ok(())));
    assert_eq!(rig.host.endpoint.status().unwrap().requests, 0);
    assert!(matches!(memory.free(), Err(Error::InUse(ObjectKind::Region))));
    rig.succeeds_only_with_the_provider(|| window.free());
    memory.free().unwrap();
}

#[test]
fn the_end_of_its_connection_does_not_stand_in_for_revoking_a_window() {
    let rig = Rig::new();
    let (memory, _window, _) = rig.bound_window();
    rig.controls.refuse(Call::RevokeWindow);
    rig.host.endpoint.disconnect(Close::Abrupt).unwrap();
    rig.succeeds_only_with_the_provider(|| memory.free());
}

#[test]
fn freeing_a_region_tries_its_dropped_window_again() {
    let rig = Rig::new();
    let (memory, window, _) = rig.bound_window();
    rig.controls.refuse(Call::RevokeWindow);
    drop(window);
    assert!(matches!(memory.free(), Err(Error::InUse(ObjectKind::Region))));
    rig.controls.relent();
    memory.free().unwrap();
}

#[test]
fn a_close_fails_and_keeps_the_memory_while_a_dropped_object_cannot_be_revoked() {
    for call in [Call::RevokeRegion, Call::RevokeWindow] {
        let rig = Rig::new();
        let objects = rig.bound_window();
        rig.controls.refuse(call);
        drop(objects);
        stays_refused(|| rig.host.adapter.close(Close::Graceful));
        stays_refused(|| rig.host.adapter.close(Close::Abrupt));
        assert!(matches!(rig.host.queue.try_next(), Err(Error::Freed(_))));
        assert_eq!(rig.controls.allocations(), 1);
        rig.succeeds_only_with_the_provider(|| rig.host.adapter.close(Close::Abrupt));
        assert_eq!(rig.controls.allocations(), 0);
        assert!(matches!(rig.host.adapter.close(Close::Abrupt), Err(Error::Freed(ObjectKind::Adapter))));
    }
}

#[test]
fn a_failed_close_leaves_a_region_under_its_window() {
    let rig = Rig::new();
    let (memory, window, _) = rig.bound_window();
    rig.controls.refuse(Call::RevokeWindow);
    stays_refused(|| rig.host.adapter.close(Close::Abrupt));
    stays_refused(|| memory.free());
    rig.succeeds_only_with_the_provider(|| window.free());
    memory.free().unwrap();
    rig.host.adapter.close(Close::Graceful).unwrap();
}

#[test]
fn dropped_memory_is_freed_unasked_once_it_can_be_revoked() {
    let rig = Rig::unconnected();
    rig.controls.refuse(Call::RevokeRegion);
    drop(rig.host.zone.expose(64, Access::REMOTE_WRITE).unwrap());
    assert_eq!(rig.controls.allocations(), 1);
    rig.controls.relent();
    let start = std::time::Instant::now();
    while rig.controls.allocations() > 0 {
        assert!(start.elapsed() < TIME_LIMIT, "the memory was never freed");
        std::thread::sleep(Duration::from_millis(10));
    }
}

#[test]
fn dropping_everything_leaks_what_cannot_be_revoked() {
    let Rig { host, controls, .. } = Rig::unconnected();
    controls.refuse(Call::RevokeRegion);
    drop((host.zone.expose(64, Access::REMOTE_WRITE).unwrap(), host));
    assert_eq!(controls.allocations(), 1);
}

#[test]
fn a_shared_queue_keeps_its_buffers_until_it_closes() {
    let rig = Rig::unconnected();
    let shared = rig.host.zone.create_shared_recv_queue(4, 1).unwrap();
    rig.controls.refuse(Call::CloseSrq);
    stays_refused(|| shared.free());
    shared.post_recv(rig.host.zone.buffer(64).unwrap(), 0).unwrap();
    stays_refused(|| rig.host.adapter.close(Close::Abrupt));
    assert_eq!(rig.controls.allocations(), 1);
    rig.succeeds_only_with_the_provider(|| shared.free());
    assert_eq!(rig.controls.allocations(), 0);
}

#[test]
fn the_buffer_of_a_failed_request_waits_for_its_endpoint_to_close() {
    let rig = Rig::new();
    rig.controls.refuse(Call::CloseEp);
    let nowhere = RemoteMemory { address: 8, len: 64, key: 1 };
    rig.host.endpoint.post_write(rig.host.zone.buffer(64).unwrap(), nowhere, 0).unwrap();
    let done = rig.host.completion();
    assert_eq!((done.result, done.buffers.len(), rig.controls.allocations()), (Err(DtoStatus::RemoteAccess), 0, 1));
    rig.succeeds_only_with_the_provider(|| rig.host.endpoint.free());
    assert_eq!(rig.controls.allocations(), 0);
}

#[test]
fn the_buffer_of_a_failed_shared_receive_waits_for_its_endpoint_to_close() {
    let (rig, shared) = Rig::with_shared_receives();
    rig.controls.refuse(Call::CloseEp);
    shared.post_recv(rig.host.zone.buffer(8).unwrap(), 0).unwrap();
    rig.peer.endpoint.post_send(rig.peer.zone.buffer(64).unwrap(), 0).unwrap();
    let done = rig.host.completion();
    assert_eq!((done.result, done.buffers.len(), rig.controls.allocations()), (Err(DtoStatus::LocalLength), 0, 1));
    rig.succeeds_only_with_the_provider(|| rig.host.adapter.close(Close::Abrupt));
    assert_eq!(rig.controls.allocations(), 0);
}

#[test]
fn a_queue_can_be_read_while_a_bind_waits() {
    let rig = Rig::new();
    let ((_memory, window, _), inbox) = (rig.bound_window(), rig.peer.zone.expose(64, Access::REMOTE_WRITE).unwrap());
    rig.host.endpoint.post_write(rig.host.zone.buffer(64).unwrap(), inbox.remote(), 1).unwrap();
    let could = rig.read_during(Call::Bind, |queue| matches!(queue.wait(None), Ok(Event::Completion(_))));
    rig.host.endpoint.unbind(&window, 2, PostFlags::empty()).unwrap();
    assert_eq!(could.recv(), Ok(true));
    assert!(matches!(rig.host.next(), Event::Bound(done) if done.cookie == 2 && done.result.is_ok()));
}

#[test]
fn a_queue_can_be_read_while_finished_work_gives_up_a_region() {
    let rig = Rig::new();
    let ((memory, window, _), inbox) = (rig.bound_window(), rig.peer.zone.expose(64, Access::REMOTE_WRITE).unwrap());
    let Host { zone, endpoint, .. } = &rig.host;
    let could = rig.read_during(Call::RevokeRegion, |queue| queue.status().is_ok());
    drop(memory);
    endpoint.unbind(&window, 1, PostFlags::empty()).unwrap();
    assert!(matches!(rig.host.next(), Event::Bound(_)));
    assert_eq!(could.recv(), Ok(true));

    let could = rig.read_during(Call::RevokeRegion, |queue| queue.status().is_ok());
    endpoint.post(Work::Write(inbox.remote()), zone.buffer(64).unwrap(), 2, PostFlags::SUPPRESS).unwrap();
    endpoint.unbind(&window, 3, PostFlags::empty()).unwrap();
    assert!(matches!(rig.host.next(), Event::Bound(_)));
    assert_eq!(could.recv(), Ok(true));
}
