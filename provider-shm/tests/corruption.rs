//! Stray writes to a connection's shared segment end at that connection.
#![cfg(target_os = "linux")]

use std::time::Duration;

use dat_core::{
    Access, Adapter, AdapterOptions, Close, ConnChange, Endpoint, EndpointConfig, Event, EventQueue, Exposed,
    PostFlags, Work, Zone,
};
use udapl_provider_shm as shm;

const TIME_LIMIT: Option<Duration> = Some(Duration::from_secs(30));
const GUARD: u8 = 0xa5;
const LEN: usize = 8192;
/// The size of each of the two rings that end a segment, with its spare room.
const AREA: usize = 276 * 1024;

struct Side {
    zone: Zone,
    queue: EventQueue,
    endpoint: Endpoint,
}

impl Side {
    fn new(adapter: &Adapter) -> Self {
        let (zone, queue) = (adapter.create_zone().unwrap(), adapter.create_queue(64).unwrap());
        Self { endpoint: adapter.create_endpoint(&EndpointConfig::new(&zone, &queue)).unwrap(), zone, queue }
    }

    fn next(&self) -> Event {
        self.queue.wait(TIME_LIMIT).unwrap()
    }

    fn change(&self) -> ConnChange {
        std::iter::repeat_with(|| self.next())
            .find_map(|event| if let Event::Connection(it) = event { Some(it.change) } else { None })
            .unwrap()
    }

    fn guarded(&self, len: usize) -> Exposed {
        let memory = self.zone.expose(len, Access::empty()).unwrap();
        memory.write(0, &vec![GUARD; len]).unwrap();
        memory
    }
}

/// The start and the length of each mapping of a segment.
fn segments() -> Vec<(usize, usize)> {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let ranges = maps.lines().filter(|line| line.contains("udapl-link")).map(|line| line.split([' ', '-']));
    ranges
        .map(|mut fields| [(); 2].map(|()| usize::from_str_radix(fields.next().unwrap(), 16).unwrap()))
        .map(|[start, end]| (start, end - start))
        .collect()
}

/// Returns the two sides, and a mapping of their segment that stays when they break.
fn connect([near, far]: &[Adapter; 2]) -> (Side, Side, (usize, usize)) {
    let (client, server, before) = (Side::new(near), Side::new(far), segments());
    let listener = far.listen(None, &server.queue).unwrap();
    client.endpoint.connect(far.address(), listener.qualifier(), &[], TIME_LIMIT).unwrap();
    let Event::Request(request) = server.next() else { panic!("no request came") };
    request.accept(&server.endpoint, &[]).unwrap();
    assert_eq!([client.change(), server.change()], [ConnChange::Established; 2]);
    let (start, len) = segments().into_iter().find(|segment| !before.contains(segment)).unwrap();
    // SAFETY: with an old size of 0 this changes no mapping, and makes a second one of the same pages.
    let alias = unsafe { libc::mremap(std::ptr::without_provenance_mut(start), 0, len, libc::MREMAP_MAYMOVE) };
    assert_ne!(alias, libc::MAP_FAILED);
    (client, server, (alias.expose_provenance(), len))
}

fn scribble((start, len): (usize, usize), offset: usize, value: u8) {
    assert!(offset < len);
    // SAFETY: the byte lies in a mapping that is never removed, of pages that the library treats as changing under it at any time.
    unsafe { std::ptr::with_exposed_provenance_mut::<u8>(start + offset).write_volatile(value) };
}

fn is_untouched(memory: &Exposed, offset: usize, len: usize) -> bool {
    let mut bytes = vec![0; len];
    memory.read(offset, &mut bytes).unwrap();
    bytes.iter().all(|byte| *byte == GUARD)
}

fn delivers(from: &Side, to: &Side) -> bool {
    to.endpoint.post_recv(to.zone.buffer(8).unwrap(), 0).unwrap();
    from.endpoint.post_send(from.zone.buffer_from(b"fine").unwrap(), 0).unwrap();
    matches!((to.next(), from.next()), (Event::Completion(got), Event::Completion(sent)) if *got.buffers[0] == *b"fine" && sent.result.is_ok())
}

/// One test, since it finds a connection's segment by what is new among the process's mappings.
#[test]
fn corruption_reaches_no_other_memory_and_no_other_connection() {
    let adapters = [(); 2]
        .map(|()| Adapter::from_provider("shm", &AdapterOptions::default(), |host| shm::open("", host)).unwrap());
    let (bystander, its_peer, _) = connect(&adapters);

    let (client, server, segment) = connect(&adapters);
    (0..segment.1).for_each(|offset| scribble(segment, offset, 0x5b));
    client.endpoint.post_send(client.zone.buffer(8).unwrap(), 0).unwrap();
    let changes = [client.change(), server.change()];
    assert!(changes.contains(&ConnChange::Broken), "{changes:?}");
    drop((client, server));

    for seed in 0..300 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (client, server, segment) = connect(&adapters);
        // Only the middle third is exposed, and its neighbours in the arena are guarded too.
        let (before, target, after) = (server.guarded(LEN), server.guarded(3 * LEN), server.guarded(LEN));
        let window = server.zone.create_window().unwrap();
        let binding = target.binding(LEN, LEN, Access::all() - Access::LOCAL_WRITE).unwrap();
        let remote = server.endpoint.bind(&window, &binding, 0, PostFlags::SUPPRESS).unwrap();
        let mut outstanding = 0;
        for round in 0..4 {
            for work in [Work::Send, Work::Write(remote), Work::Read(remote), Work::WriteWithImmediate(remote, 1)] {
                let buffer = client.zone.buffer(if random.bool() { random.usize(1..100) } else { LEN }).unwrap();
                client.endpoint.post(work, buffer, 0, PostFlags::empty()).unwrap();
                outstanding += 1;
            }
            // With no receive posted yet, the round's frames still lie in the ring.
            for _ in 0..round * 8 {
                let ring = segment.1 - random.usize(1..=2) * AREA;
                let offset = if random.u8(..8) == 0 {
                    random.usize(1536..segment.1 - 2 * AREA)
                } else {
                    ring + random.usize(..1024)
                };
                scribble(segment, offset, random.u8(..));
            }
            (0..2).for_each(|_| server.endpoint.post_recv(server.zone.buffer(LEN).unwrap(), 0).unwrap());
            while server.queue.try_next().unwrap().is_some() {}
        }
        client.endpoint.disconnect(Close::Abrupt).unwrap();
        server.endpoint.disconnect(Close::Abrupt).unwrap();
        let events = std::iter::from_fn(|| client.queue.try_next().unwrap());
        assert_eq!(events.filter(|event| matches!(event, Event::Completion(_))).count(), outstanding, "seed {seed}");
        let guards = [(&before, 0), (&target, 0), (&target, 2 * LEN), (&after, 0)];
        assert!(guards.iter().all(|(memory, offset)| is_untouched(memory, *offset, LEN)), "seed {seed}");
    }
    assert!(delivers(&bystander, &its_peer) && delivers(&its_peer, &bystander));
}
