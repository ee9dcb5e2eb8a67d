//! Many peers and one listener, on a network that loses, copies and reorders.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use udapl_cm_protocol::Ending;
use udapl_cm_protocol::datagram::{Config, DatagramCm, Event, Id};
use udapl_cm_protocol::wire::Message;

use crate::fixtures::{PORT, adapter, offer};

const LISTENER: u32 = 0;
const LOSS: f64 = 0.2;
const DUPLICATION: f64 = 0.2;
const REORDERING: f64 = 0.2;
/// A host takes this long over a message, and holds a ring of this many. Later ones are lost.
const SERVICE_TIME: Duration = Duration::from_micros(10);
const RING: u32 = 500;

enum Step {
    Arrive(Vec<u8>),
    Receive(Vec<u8>),
    Wake,
}

struct Host {
    manager: DatagramCm,
    busy_until: Instant,
    wake_at: Option<Instant>,
}

/// What the two consumers of one peer's connection were told.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Seen {
    requests: u32,
    established: [u32; 2],
    disconnected: [u32; 2],
}

struct World {
    now: Instant,
    random: fastrand::Rng,
    agenda: BTreeMap<(Instant, u64), (u32, Step)>,
    steps: u64,
    hosts: Vec<Host>,
    seen: Vec<Seen>,
    /// For each peer, its id of the connection and the listener's.
    ids: Vec<[Option<Id>; 2]>,
    peer_of: HashMap<Id, u32>,
    listener_messages: u64,
    most_visits: u64,
    overflows: u64,
    /// What the listener's consumer was told of its connections, in order.
    told: Vec<Event>,
    /// A peer ends all of its connections as soon as it has confirmed this many.
    peer_closes_at: Option<usize>,
    confirmed: HashMap<u32, Vec<Id>>,
}

impl World {
    fn new(peers: u32, seed: u64) -> World {
        let (now, mut random) = (Instant::now(), fastrand::Rng::with_seed(seed));
        let host = |number| Host {
            manager: DatagramCm::new(Config::default(), adapter(number), true, random.u64(..), now),
            busy_until: now,
            wake_at: None,
        };
        let hosts: Vec<Host> = (0..=peers).map(host).collect();
        World {
            now,
            random,
            agenda: BTreeMap::new(),
            steps: 0,
            seen: vec![Seen::default(); hosts.len()],
            ids: vec![[None; 2]; hosts.len()],
            hosts,
            peer_of: HashMap::new(),
            listener_messages: 0,
            most_visits: 0,
            overflows: 0,
            told: Vec::new(),
            peer_closes_at: None,
            confirmed: HashMap::new(),
        }
    }

    fn manager(&mut self, host: u32) -> &mut DatagramCm {
        &mut self.hosts[host as usize].manager
    }

    fn schedule(&mut self, at: Instant, host: u32, step: Step) {
        self.steps += 1;
        self.agenda.insert((at, self.steps), (host, step));
    }

    fn run(&mut self) {
        while let Some(((now, _), (number, step))) = self.agenda.pop_first() {
            let host = &mut self.hosts[number as usize];
            match step {
                Step::Arrive(_) if host.busy_until > now + SERVICE_TIME * RING => self.overflows += 1,
                Step::Arrive(bytes) => {
                    host.busy_until = host.busy_until.max(now) + SERVICE_TIME;
                    let served = host.busy_until;
                    self.schedule(served, number, Step::Receive(bytes));
                }
                Step::Receive(bytes) => {
                    self.now = now;
                    let before = host.manager.load().visits;
                    host.manager.handle_message(&Message::decode(&bytes).unwrap(), now);
                    self.most_visits = self.most_visits.max(host.manager.load().visits - before);
                    self.listener_messages += u64::from(number == LISTENER);
                    self.serve(number);
                }
                Step::Wake if host.wake_at == Some(now) => {
                    self.now = now;
                    host.wake_at = None;
                    host.manager.handle_timeout(now);
                    self.serve(number);
                }
                Step::Wake => {}
            }
        }
    }

    fn serve(&mut self, host: u32) {
        let now = self.now;
        while let Some((id, event)) = self.manager(host).poll_event() {
            self.consume(host, id, event);
        }
        while let Some(transmit) = self.manager(host).poll_transmit(now) {
            self.listener_messages += u64::from(host == LISTENER);
            self.carry(transmit.to.gid.to_bits() as u16, transmit.message.encode());
        }
        let wake_at = self.manager(host).poll_timeout(now).map(|at| at.max(now));
        if std::mem::replace(&mut self.hosts[host as usize].wake_at, wake_at) != wake_at
            && let Some(at) = wake_at
        {
            self.schedule(at, host, Step::Wake);
        }
    }

    fn carry(&mut self, to: u16, bytes: Vec<u8>) {
        if self.random.f64() < LOSS {
            return;
        }
        for _ in 0..1 + u32::from(self.random.f64() < DUPLICATION) {
            let micros = if self.random.f64() < REORDERING { self.random.u64(100..100_000) } else { 100 };
            self.schedule(self.now + Duration::from_micros(micros), to.into(), Step::Arrive(bytes.clone()));
        }
    }

    fn consume(&mut self, host: u32, id: Id, event: Event) {
        let (now, side) = (self.now, usize::from(host == LISTENER));
        if let Event::Requested { offer, .. } = event {
            self.peer_of.insert(id, u32::from_be_bytes(offer.data[..].try_into().unwrap()));
        }
        if host == LISTENER && matches!(event, Event::Established | Event::Ended(_)) {
            self.told.push(event);
        }
        let peer = if host == LISTENER { self.peer_of[&id] } else { host };
        self.ids[peer as usize][side] = Some(id);
        let (seen, manager) = (&mut self.seen[peer as usize], &mut self.hosts[host as usize].manager);
        match event {
            Event::Requested { .. } => {
                seen.requests += 1;
                assert!(manager.accept(id, &offer(LISTENER, &peer.to_be_bytes()), now));
            }
            Event::Replied(reply) => {
                assert_eq!(*reply.data, peer.to_be_bytes(), "the reply is another peer's");
                seen.established[side] += 1;
                manager.confirm(id, now);
                let confirmed = self.confirmed.entry(peer).or_default();
                confirmed.push(id);
                if Some(confirmed.len()) == self.peer_closes_at {
                    confirmed.iter().for_each(|id| manager.close(*id, now));
                }
            }
            Event::Established => seen.established[side] += 1,
            Event::Ended(Ending::Disconnected) => seen.disconnected[side] += 1,
            Event::Ended(ending) => panic!("peer {peer}'s connection ended on host {host}: {ending:?}"),
        }
    }
}

/// The listener's costs.
#[derive(Debug)]
struct Cost {
    /// Looks at records for the costliest message received.
    most_visits: u64,
    /// All looks at records, those of timers and calls too.
    visits_per_peer: f64,
    messages_per_peer: f64,
    overflows: u64,
}

fn connect_and_disconnect(peers: u32, seed: u64) -> Cost {
    let mut world = World::new(peers, seed);
    world.manager(LISTENER).listen(PORT);
    for peer in 1..=peers {
        world.manager(peer).connect(adapter(LISTENER), PORT, &offer(peer, &peer.to_be_bytes())).unwrap();
        world.serve(peer);
    }
    world.run();
    for seen in &world.seen[1..] {
        assert_eq!(*seen, Seen { requests: 1, established: [1, 1], disconnected: [0, 0] });
    }

    // The peer, the listener or both at once disconnect. A side that does is told nothing.
    let closers = |peer: u32| [[true, false], [false, true], [true, true]][peer as usize % 3];
    for peer in 1..=peers {
        for (side, host) in [peer, LISTENER].into_iter().enumerate().filter(|(side, _)| closers(peer)[*side]) {
            let (id, now) = (world.ids[peer as usize][side].unwrap(), world.now);
            world.manager(host).close(id, now);
            world.serve(host);
        }
    }
    world.run();
    for peer in 1..=peers {
        let disconnected = closers(peer).map(|closed| u32::from(!closed));
        assert_eq!(world.seen[peer as usize], Seen { requests: 1, established: [1, 1], disconnected });
    }
    for host in &world.hosts {
        assert_eq!(host.manager.load().entries, 0, "something was left behind");
    }
    Cost {
        most_visits: world.most_visits,
        visits_per_peer: world.manager(LISTENER).load().visits as f64 / f64::from(peers),
        messages_per_peer: world.listener_messages as f64 / f64::from(peers),
        overflows: world.overflows,
    }
}

#[test]
fn ten_thousand_peers_connect_once_each_at_a_constant_cost() {
    for seed in 1..=3 {
        let [few, many] = [1_000, 10_000].map(|peers| connect_and_disconnect(peers, seed));
        println!("seed {seed}: 1,000 peers {few:.2?}; 10,000 peers {many:.2?}");
        assert!(many.overflows > 0, "the burst must overflow the listener's ring");
        assert!(many.most_visits <= few.most_visits);
        assert!(many.visits_per_peer < few.visits_per_peer * 1.1);
        assert!(many.messages_per_peer < few.messages_per_peer * 1.1);
    }
}

/// What `dtestcm` does. Its server takes its first events for establishments without looking at them.
#[test]
fn a_peer_that_confirms_all_and_then_disconnects_is_heard_in_that_order() {
    const CONNECTIONS: usize = 200;
    let expected = [[Event::Established; CONNECTIONS], [Event::Ended(Ending::Disconnected); CONNECTIONS]].concat();
    for seed in 1..=20 {
        let (mut world, peer) = (World::new(1, seed), 1);
        world.peer_closes_at = Some(CONNECTIONS);
        world.manager(LISTENER).listen(PORT);
        for _ in 0..CONNECTIONS {
            world.manager(peer).connect(adapter(LISTENER), PORT, &offer(peer, &peer.to_be_bytes())).unwrap();
        }
        world.serve(peer);
        world.run();
        let first_end = world.told.iter().position(|event| *event != Event::Established);
        assert!(world.told == expected, "seed {seed}: of {} events, number {first_end:?} is an end", world.told.len());
        assert!(world.hosts.iter().all(|host| host.manager.load().entries == 0), "something was left behind");
    }
}
