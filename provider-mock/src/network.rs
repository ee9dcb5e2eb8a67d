//! What a fabric's adapters share: who is where, who can reach whom, and the faults that await connection messages.
//!
//! Locks nest in this order: a handshake, a queue pair, a wire, the network, then a port's agenda.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::{IpAddr, Ipv4Addr};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use dat_core::provider::fork::PerProcess;
use dat_core::provider::{Host, ListenerSink, ProgressThread};
use dat_core::{Address, Error, Result};
use locks::Mutex;

use crate::clock::Clock;
use crate::handshake::Handshake;
use crate::port::Port;
use crate::wire::Wire;
use crate::{Message, Mishap};

/// On a test's clock each adapter is a host of its own, numbered from 1 in this network.
const SUBNET: Ipv4Addr = Ipv4Addr::new(10, 0, 0, 0);
/// The same for all connection messages, so that they keep their order unless a test says otherwise.
const MESSAGE_LATENCY: Duration = Duration::from_micros(20);

type Delivery = Arc<dyn Fn() + Send + Sync>;

pub struct Network {
    pub clock: Clock,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    opened: u32,
    ports: BTreeMap<u64, Arc<Port>>,
    listeners: BTreeMap<(Address, u64), (u64, ListenerSink)>,
    /// Pairs of ports, the lower first.
    partitions: BTreeSet<(u64, u64)>,
    outages: BTreeMap<u64, Outage>,
    wires: Vec<Weak<Wire>>,
    handshakes: Vec<Weak<Handshake>>,
    mishaps: VecDeque<(Message, Mishap)>,
    /// By the port that they are for: messages that wait to be overtaken.
    overtaken: BTreeMap<u64, Vec<Delivery>>,
}

/// Why an adapter is out of use for good.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Outage {
    /// Its process ended, and its host says so to those who ask.
    Killed,
    /// Nothing reaches it or leaves it.
    Failed,
}

impl Outage {
    pub fn cause(self) -> &'static str {
        match self {
            Self::Killed => "the test killed this adapter's process",
            Self::Failed => "the test failed this adapter",
        }
    }
}

fn remember<T>(list: &mut Vec<Weak<T>>, item: &Arc<T>) {
    if list.len() == list.capacity() {
        list.retain(|item| item.strong_count() > 0);
        list.reserve(list.len());
    }
    list.push(Arc::downgrade(item));
}

fn alive<T>(list: &[Weak<T>]) -> Vec<Arc<T>> {
    list.iter().filter_map(Weak::upgrade).collect()
}

fn ordered(one: &Port, other: &Port) -> (u64, u64) {
    (one.number.min(other.number), one.number.max(other.number))
}

impl Network {
    pub fn new(seed: Option<u64>) -> Arc<Self> {
        Arc::new(Self { clock: Clock::new(seed), state: Mutex::default() })
    }

    /// The real-time network of this name, which lasts while anything uses it.
    pub fn named(name: &str) -> Arc<Self> {
        // A forked child has none of its parent's threads, so it must not join its parent's networks.
        static NAMED: PerProcess<Mutex<BTreeMap<String, Weak<Network>>>> = PerProcess::new();
        let mut named = NAMED.get().lock();
        named.get(name).and_then(Weak::upgrade).unwrap_or_else(|| {
            let network = Self::new(None);
            named.retain(|_, network| network.strong_count() > 0);
            named.insert(name.to_owned(), Arc::downgrade(&network));
            network
        })
    }

    pub fn add_port(self: &Arc<Self>, host: Host, thread: Option<ProgressThread>) -> Arc<Port> {
        static NEXT_NUMBER: AtomicU64 = AtomicU64::new(0);
        let mut state = self.state.lock();
        state.opened = state.opened.saturating_add(1);
        let own = IpAddr::V4(SUBNET.to_bits().wrapping_add(state.opened).into());
        let address = if self.clock.is_real() { Address::LOOPBACK } else { own.into() };
        let number = NEXT_NUMBER.fetch_add(1, Ordering::Relaxed);
        let port = Arc::new(Port::new(number, address, self.clone(), host, thread));
        state.ports.insert(number, port.clone());
        port
    }

    pub fn remove_port(&self, port: &Port) {
        let mut state = self.state.lock();
        let _dropped_unlocked = (state.ports.remove(&port.number), state.overtaken.remove(&port.number));
        drop(state);
    }

    pub fn ports(&self) -> Vec<Arc<Port>> {
        self.state.lock().ports.values().cloned().collect()
    }

    /// When the next thing is due on a test's clock.
    pub fn next_due(&self) -> Option<Instant> {
        let (ports, now) = (self.ports(), self.clock.now());
        // Asking the core runs what it has waiting, which may give any port a task.
        let alarm = ports.iter().filter_map(|port| port.host.run(now)).min();
        ports.iter().filter_map(|port| port.next_task()).chain(alarm).min()
    }

    /// Runs all that is due on a test's clock.
    pub fn run_due(&self) {
        for port in self.ports() {
            port.pass();
        }
    }

    pub fn add_wire(&self, wire: &Arc<Wire>) {
        remember(&mut self.state.lock().wires, wire);
    }

    pub fn add_handshake(&self, handshake: &Arc<Handshake>) {
        remember(&mut self.state.lock().handshakes, handshake);
    }

    pub fn listen(&self, port: &Port, qualifier: u64, sink: ListenerSink) -> Result<()> {
        self.check_usable(port)?;
        let listeners = &mut self.state.lock().listeners;
        if listeners.contains_key(&(port.address, qualifier)) {
            return Err(Error::QualifierInUse(qualifier));
        }
        listeners.insert((port.address, qualifier), (port.number, sink));
        Ok(())
    }

    pub fn stop_listening(&self, port: &Port, qualifier: u64) {
        let listeners = &mut self.state.lock().listeners;
        if listeners.get(&(port.address, qualifier)).is_some_and(|(owner, _)| *owner == port.number) {
            listeners.remove(&(port.address, qualifier));
        }
    }

    pub fn listener(&self, port: &Port, qualifier: u64) -> Option<ListenerSink> {
        let listeners = &self.state.lock().listeners;
        let (owner, sink) = listeners.get(&(port.address, qualifier))?;
        (*owner == port.number).then(|| sink.clone())
    }

    /// The port that answers a request, if the address is on this network. Where the address has no adapter to say
    /// that nothing listens, that is the requester's own.
    pub fn answerer(&self, from: &Arc<Port>, address: Address, qualifier: u64) -> Option<Arc<Port>> {
        let ip = address.socket(0)?.ip().to_canonical();
        let state = self.state.lock();
        let port = match ip {
            _ if ip.is_loopback() => {
                state.listeners.get(&(from.address, qualifier)).and_then(|(owner, _)| state.ports.get(owner))
            }
            IpAddr::V4(host)
                if !self.clock.is_real()
                    && (1..=state.opened).contains(&host.to_bits().wrapping_sub(SUBNET.to_bits())) =>
            {
                state.ports.values().find(|port| port.address == ip.into())
            }
            _ => return None,
        };
        Some(port.unwrap_or(from).clone())
    }

    pub fn reaches(&self, one: &Port, other: &Port) -> bool {
        let state = self.state.lock();
        let failed = |port: &Port| state.outages.get(&port.number) == Some(&Outage::Failed);
        !state.partitions.contains(&ordered(one, other)) && !failed(one) && !failed(other)
    }

    pub fn set_partition(&self, one: &Port, other: &Port, parted: bool) {
        let mut state = self.state.lock();
        if parted {
            state.partitions.insert(ordered(one, other));
        } else {
            state.partitions.remove(&ordered(one, other));
        }
        let wires = alive(&state.wires);
        drop(state);
        wires.iter().for_each(Wire::review);
    }

    pub fn check_usable(&self, port: &Port) -> Result<()> {
        let outage = self.state.lock().outages.get(&port.number).copied();
        outage.map_or(Ok(()), |outage| Err(Error::AdapterFailed(outage.cause().into())))
    }

    pub fn put_out_of_use(&self, port: &Port, outage: Outage) -> Result<()> {
        self.check_usable(port)?;
        let mut state = self.state.lock();
        state.outages.insert(port.number, outage);
        let (wires, handshakes) = (alive(&state.wires), alive(&state.handshakes));
        if outage == Outage::Killed {
            state.listeners.retain(|_, (owner, _)| *owner != port.number);
            drop(state);
            wires.iter().for_each(|wire| wire.kill(port));
            handshakes.iter().for_each(|handshake| handshake.refuse_for(port));
        } else {
            drop(state);
            wires.iter().for_each(Wire::review);
        }
        port.host.failed(outage.cause());
        Ok(())
    }

    pub fn plan_mishap(&self, message: Message, mishap: Mishap) {
        self.state.lock().mishaps.push_back((message, mishap));
    }

    /// Sends a connection message, whose arrival is a call of `arrive` on the port that it is for.
    pub fn send(&self, from: &Port, to: &Port, message: Message, arrive: impl Fn() + Send + Sync + 'static) {
        if !self.reaches(from, to) {
            return;
        }
        let arrive: Delivery = Arc::new(arrive);
        let mut state = self.state.lock();
        let planned = state.mishaps.iter().position(|(kind, _)| *kind == message);
        let (copies, delay) = match planned.and_then(|index| state.mishaps.remove(index)) {
            None => (1, Duration::ZERO),
            Some((_, Mishap::Drop)) => return,
            Some((_, Mishap::Delay(delay))) => (1, delay),
            Some((_, Mishap::Duplicate)) => (2, Duration::ZERO),
            Some((_, Mishap::Reorder)) if !state.ports.contains_key(&to.number) => return,
            Some((_, Mishap::Reorder)) => return state.overtaken.entry(to.number).or_default().push(arrive),
        };
        let overtaken = state.overtaken.remove(&to.number).unwrap_or_default();
        drop(state);
        let delay = if self.clock.is_real() { delay } else { delay.saturating_add(MESSAGE_LATENCY) };
        for arrive in std::iter::repeat_n(arrive, copies).chain(overtaken) {
            to.after(delay, move || arrive());
        }
    }
}
