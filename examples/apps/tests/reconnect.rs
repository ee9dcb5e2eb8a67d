//! An application with reconnect logic, and tests that prove it against the mock's faults.
//!
//! A [`Shipper`] sends records to a [`Collector`], each exactly once, however often the connection ends. A flushed send
//! may or may not have arrived, so the shipper does not guess: each accept tells it how many records the collector has.
//!
//! Neither side blocks or reads a clock, so the same code runs on a device and on a test's clock.

use std::time::Duration;

use udapl::mock::{Fabric, Message, Mishap};
use udapl::{
    Adapter, Address, Close, ConnChange, DtoStatus, Endpoint, EndpointConfig, EpState, Event, EventQueue, Listener,
    Result, Zone,
};

const QUALIFIER: u64 = 7000;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// The records in flight, and the receives posted for them.
const WINDOW: usize = 4;
const LONGEST_RECORD: usize = 256;

struct Socket {
    zone: Zone,
    queue: EventQueue,
    endpoint: Endpoint,
}

impl Socket {
    fn new(adapter: &Adapter) -> Result<Self> {
        let (zone, queue) = (adapter.create_zone()?, adapter.create_queue(64)?);
        Ok(Self { endpoint: adapter.create_endpoint(&EndpointConfig::new(&zone, &queue))?, zone, queue })
    }
}

struct Shipper {
    socket: Socket,
    collector: Address,
    records: Vec<String>,
    /// The records before these have been posted, and have arrived.
    posted: usize,
    arrived: usize,
    connect_at: Option<Duration>,
    pause: Duration,
    /// Why each connection or attempt ended.
    endings: Vec<ConnChange>,
}

impl Shipper {
    fn new(adapter: &Adapter, collector: Address, records: Vec<String>) -> Result<Self> {
        let (socket, connect_at, endings) = (Socket::new(adapter)?, Some(Duration::ZERO), Vec::new());
        Ok(Self { socket, collector, records, posted: 0, arrived: 0, connect_at, pause: FIRST_PAUSE, endings })
    }

    fn poll(&mut self, now: Duration) -> Result<()> {
        let Socket { zone, queue, endpoint } = &self.socket;
        while let Some(event) = queue.try_next()? {
            match event {
                Event::Completion(done) if done.result.is_ok() => self.arrived += 1,
                Event::Connection(event) if event.change == ConnChange::Established => {
                    let collected = event.private_data.first_chunk().map_or(0, |count| u64::from_be_bytes(*count));
                    (self.posted, self.arrived, self.pause) = (collected as usize, collected as usize, FIRST_PAUSE);
                }
                // Every failed send is followed by this one event, so this is the only place that handles failure.
                Event::Connection(event) => {
                    self.endings.push(event.change);
                    self.connect_at = Some(now + self.pause);
                    self.pause = LONGEST_PAUSE.min(2 * self.pause);
                }
                _ => {}
            }
        }
        if self.connect_at.take_if(|at| *at <= now).is_some() {
            endpoint.reset()?;
            endpoint.connect(self.collector, QUALIFIER, &[], Some(CONNECT_TIMEOUT))?;
            // Nothing is sent until the accept says where to resume.
            self.posted = usize::MAX;
        }
        while self.connect_at.is_none() && self.posted < self.records.len().min(self.arrived + WINDOW) {
            endpoint.post_send(zone.buffer_from(self.records[self.posted].as_bytes())?, 0)?;
            self.posted += 1;
        }
        Ok(())
    }
}

struct Collector {
    socket: Socket,
    _listener: Listener,
    /// What a real one would keep on disk.
    records: Vec<String>,
}

impl Collector {
    fn new(adapter: &Adapter, records: Vec<String>) -> Result<Self> {
        let socket = Socket::new(adapter)?;
        Ok(Self { _listener: adapter.listen(QUALIFIER, &socket.queue)?, socket, records })
    }

    fn poll(&mut self) -> Result<()> {
        let (Socket { zone, queue, endpoint }, mut newest_request) = (&self.socket, None);
        while let Some(event) = queue.try_next()? {
            match event {
                Event::Completion(done) if done.result.is_ok() => {
                    self.records.push(String::from_utf8_lossy(&done.buffers[0]).into());
                    endpoint.post_recv(done.buffers, 0)?;
                }
                // The shipper may notice a dead connection first. Ending it here delivers what it still holds.
                Event::Request(request) => {
                    if endpoint.state() != EpState::Unconnected {
                        endpoint.disconnect(Close::Abrupt)?;
                    }
                    newest_request = Some(request);
                }
                _ => {}
            }
        }
        // Only now, with the queue empty, is the count final.
        let Some(request) = newest_request else { return Ok(()) };
        endpoint.reset()?;
        for _ in 0..WINDOW {
            endpoint.post_recv(zone.buffer(LONGEST_RECORD)?, 0)?;
        }
        request.accept(endpoint, &(self.records.len() as u64).to_be_bytes())
    }
}

/// Both sides, on two hosts of a fabric whose clock the test moves.
struct Test {
    fabric: Fabric,
    near: Adapter,
    far: Adapter,
    shipper: Shipper,
    collector: Collector,
}

impl Test {
    fn new(seed: u64) -> Result<Self> {
        let fabric = Fabric::new(seed);
        let (near, far) = (fabric.open().unwrap(), fabric.open().unwrap());
        let records = (0..40).map(|number| format!("record {number}")).collect();
        let (shipper, collector) = (Shipper::new(&near, far.address(), records)?, Collector::new(&far, Vec::new())?);
        Ok(Self { fabric, near, far, shipper, collector })
    }

    /// Runs both sides until `done`. Minutes on the fabric's clock take milliseconds.
    fn run_until(&mut self, done: impl Fn(&Self) -> bool) -> Result<()> {
        while !done(self) {
            assert!(self.fabric.elapsed() < Duration::from_secs(600), "stuck after {:?}", self.shipper.endings);
            self.fabric.advance(Duration::from_millis(10));
            self.shipper.poll(self.fabric.elapsed())?;
            self.collector.poll()?;
        }
        Ok(())
    }

    fn run_halfway(&mut self) -> Result<()> {
        self.run_until(|test| test.shipper.arrived >= 20)
    }

    /// Checks that every record arrives once and in order, and returns how connections ended on the way.
    fn finish(mut self) -> Result<Vec<ConnChange>> {
        self.run_until(|test| test.shipper.arrived == test.shipper.records.len())?;
        assert_eq!(self.collector.records, self.shipper.records);
        Ok(self.shipper.endings)
    }
}

#[test]
fn it_resumes_whichever_send_fails() -> Result<()> {
    for nth in 1..=40 {
        let test = Test::new(nth)?;
        test.fabric.fail_operation(&test.near, nth, DtoStatus::Transport)?;
        assert_eq!(test.finish()?, [ConnChange::Broken]);
    }
    Ok(())
}

#[test]
fn it_rides_out_a_short_partition() -> Result<()> {
    let mut test = Test::new(1)?;
    test.run_halfway()?;
    test.fabric.partition(&test.near, &test.far)?;
    test.run_until(|test| test.fabric.elapsed() > Duration::from_secs(10))?;
    test.fabric.heal(&test.near, &test.far)?;
    assert_eq!(test.finish()?, []);
    Ok(())
}

#[test]
fn it_keeps_trying_through_a_long_partition_and_repeats_no_record() -> Result<()> {
    for seed in 0..10 {
        let mut test = Test::new(seed)?;
        test.run_halfway()?;
        // The cut comes with sends in flight, at a different point of their round trip for each seed.
        test.fabric.advance(Duration::from_micros(3 * seed));
        test.fabric.partition(&test.near, &test.far)?;
        test.run_until(|test| test.shipper.endings.len() == 3)?;
        test.fabric.heal(&test.near, &test.far)?;
        assert_eq!(test.finish()?, [ConnChange::Broken, ConnChange::TimedOut, ConnChange::TimedOut]);
    }
    Ok(())
}

#[test]
fn it_finds_a_collector_that_crashed_and_came_back() -> Result<()> {
    let mut test = Test::new(1)?;
    test.run_halfway()?;
    test.fabric.kill(&test.far)?;
    test.run_until(|test| test.shipper.endings.len() == 2)?;

    // It comes back on another host, with only the records that it had saved.
    test.far = test.fabric.open().unwrap();
    test.collector = Collector::new(&test.far, test.collector.records[..5].to_vec())?;
    test.shipper.collector = test.far.address();
    assert_eq!(test.finish()?, [ConnChange::Disconnected, ConnChange::NonPeerRejected]);
    Ok(())
}

#[test]
fn it_replaces_a_connection_that_the_collector_still_believes_in() -> Result<()> {
    let test = Test::new(1)?;
    test.fabric.fail_operation(&test.near, 10, DtoStatus::Transport)?;
    (0..5).for_each(|_| test.fabric.disturb(Message::Disconnect, Mishap::Drop));
    test.fabric.disturb(Message::Request, Mishap::Duplicate);
    assert_eq!(test.finish()?, [ConnChange::Broken]);
    Ok(())
}
