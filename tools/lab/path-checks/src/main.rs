//! The programs of `test-paths`. Both print the library's log, down to its information.
//!
//! `path-checks listen NAME` greets each client until its input ends. `path-checks connect NAME SECONDS` connects twice
//! with that timeout, awaits the greeting, and prints each route.

use std::io::{self, Read};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use connect::{Adapters, Connector, Device, Link, Options, Prepared, Request, Service, block_on};
use udapl::{Endpoint, EndpointConfig, Event, EventQueue};

const GREETING: &[u8] = b"hello";

struct End {
    endpoint: Endpoint,
    queue: EventQueue,
    early: Option<Event>,
}

impl Prepared for End {
    fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    fn queue(&self) -> &EventQueue {
        &self.queue
    }

    fn keep(&mut self, event: Event) {
        self.early.get_or_insert(event);
    }
}

fn make(device: &Device) -> io::Result<End> {
    let make = || -> udapl::Result<End> {
        let (zone, queue) = (device.create_zone()?, device.create_queue(64)?);
        let endpoint = device.create_endpoint(&EndpointConfig::new(&zone, &queue))?;
        endpoint.post_recv(zone.buffer(GREETING.len())?, 0).map_err(|refused| refused.why)?;
        Ok(End { endpoint, queue, early: None })
    };
    make().map_err(io::Error::other)
}

async fn greet(request: Request) {
    if let Ok(Link::Endpoint(mut end)) = request.accept(&[], make).await
        && end.endpoint.inject(GREETING).is_ok()
    {
        // The next event comes when the client leaves.
        let _ = std::future::poll_fn(|context| end.poll_event(context)).await;
    }
}

fn call(connector: &Connector, name: &str) -> Result<()> {
    let (Link::Endpoint(end), route) = block_on(connector.connect(name, make))? else { bail!("it gave a socket") };
    let event = end.early.map_or_else(|| end.queue.wait(Some(Duration::from_secs(30))), Ok)?;
    ensure!(matches!(&event, Event::Completion(done) if *done.buffers[0] == *GREETING), "{event:?} on {route}");
    println!("{route}");
    Ok(())
}

struct Printer;

impl log::Log for Printer {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        println!("{}: {}", record.level(), record.args());
    }

    fn flush(&self) {}
}

fn main() -> Result<()> {
    ensure!(log::set_logger(&Printer).is_ok(), "there is a logger already");
    log::set_max_level(log::LevelFilter::Info);
    let connector = |options| Connector::new(Service::Messages, &options, &Adapters::kept());
    match &Vec::from_iter(std::env::args().skip(1))[..] {
        [verb, name] if verb == "listen" => {
            let _listener = block_on(connector(Options::default())?.listen(name, greet))?;
            println!("listening");
            Ok(io::stdin().read_to_end(&mut Vec::new()).map(drop)?)
        }
        [verb, name, seconds] if verb == "connect" => {
            let timeout = Some(Duration::from_secs(seconds.parse()?));
            let connector = connector(Options { timeout, ..Options::default() })?;
            (0..2).try_for_each(|_| call(&connector, name))
        }
        _ => bail!("use: path-checks listen NAME | path-checks connect NAME SECONDS"),
    }
}
