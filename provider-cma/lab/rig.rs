//! What the cases share.

use std::process::Command;
use std::time::Duration;

use dat_core::*;

pub type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

/// How long anything that should happen at once may take on a loaded, emulated guest.
pub const TIME_LIMIT: Option<Duration> = Some(Duration::from_secs(30));

pub fn open(parameters: &str) -> Result<Adapter, OpenError> {
    open_with(parameters, &AdapterOptions::default())
}

pub fn open_with(parameters: &str, options: &AdapterOptions) -> Result<Adapter, OpenError> {
    Adapter::from_provider("cma", options, |host| udapl_provider_cma::open(parameters, host))
}

pub fn shell(script: &str) -> Outcome {
    let status = Command::new("sh").args(["-ec", script]).status()?;
    if status.success() { Ok(()) } else { Err(format!("`{script}`: {status}").into()) }
}

/// Runs `body` in a forked child, which may then change its limits, user and environment.
pub fn in_child(body: impl FnOnce() -> Outcome) -> Outcome {
    // SAFETY: the child runs `body` and exits. glibc keeps its allocator usable after a fork.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(body));
            libc::exit(outcome.map_or(1, |result| result.map_err(|error| eprintln!("{error}")).is_err().into()));
        }
        let mut status = -1;
        libc::waitpid(child, &mut status, 0);
        if status == 0 { Ok(()) } else { Err(format!("the child ended with status {status:#x}").into()) }
    }
}

/// The entries of a folder of `/proc/self`, such as `fd` or `task`.
pub fn count(folder: &str) -> Outcome<usize> {
    Ok(std::fs::read_dir(format!("/proc/self/{folder}"))?.count())
}

/// An endpoint with a zone and an event queue of its own.
pub struct Side {
    pub zone: Zone,
    pub queue: EventQueue,
    pub endpoint: Endpoint,
}

impl Side {
    pub fn new(adapter: &Adapter) -> Outcome<Self> {
        Self::configured(adapter, |_| {})
    }

    pub fn configured(adapter: &Adapter, change: impl FnOnce(&mut EndpointConfig)) -> Outcome<Self> {
        let (zone, queue) = (adapter.create_zone()?, adapter.create_queue(64)?);
        let mut config = EndpointConfig::new(&zone, &queue);
        change(&mut config);
        Ok(Self { endpoint: adapter.create_endpoint(&config)?, zone, queue })
    }

    pub fn next_change(&self) -> Outcome<ConnChange> {
        match self.queue.wait(TIME_LIMIT)? {
            Event::Connection(event) => Ok(event.change),
            other => Err(format!("expected a connection event, not {other:?}").into()),
        }
    }

    pub fn next_completion(&self) -> Outcome<Completion> {
        match self.queue.wait(TIME_LIMIT)? {
            Event::Completion(done) => Ok(done),
            other => Err(format!("expected a completion, not {other:?}").into()),
        }
    }
}

pub struct Pair {
    pub client: Side,
    pub server: Side,
}

impl Pair {
    pub fn connect(adapter: &Adapter) -> Outcome<Self> {
        let (client, server) = (Side::new(adapter)?, Side::new(adapter)?);
        let listener = adapter.listen(None, &server.queue)?;
        client.endpoint.connect(adapter.address(), listener.qualifier(), &[], TIME_LIMIT)?;
        let Event::Request(request) = server.queue.wait(TIME_LIMIT)? else { return Err("no request came".into()) };
        assert_eq!(request.peer().0, adapter.address());
        request.accept(&server.endpoint, &[])?;
        assert_eq!([client.next_change()?, server.next_change()?], [ConnChange::Established; 2]);
        Ok(Self { client, server })
    }

    /// Sends `len` bytes, and checks what arrives.
    pub fn exchange(&self, len: usize) -> Outcome {
        let message: Vec<u8> = (0..len).map(|index| (index * 7 + len) as u8).collect();
        self.server.endpoint.post_recv(self.server.zone.buffer(len)?, 0)?;
        self.client.endpoint.post_send(self.client.zone.buffer_from(&message)?, 0)?;
        self.client.next_completion()?.result?;
        let mut received = self.server.next_completion()?;
        received.result?;
        assert_eq!(&received.buffers.pop().ok_or("the buffer was lost")?[..], message);
        Ok(())
    }
}
