//! It counts the process's threads, and so has a process to itself. No provider is linked, so no adapter could be opened.
#![cfg(all(target_os = "linux", feature = "tokio"))]

use std::io::{self, ErrorKind};
use std::time::Duration;

use dat_core::{Endpoint, Event, EventQueue};
use udapl_connect::{Adapters, Connector, Device, Options, Prepared, Request, Service, Transport};

enum Never {}

impl Prepared for Never {
    fn endpoint(&self) -> &Endpoint {
        match *self {}
    }

    fn queue(&self) -> &EventQueue {
        match *self {}
    }

    fn keep(&mut self, _: Event) {}
}

fn make(_: &Device) -> io::Result<Never> {
    Err(ErrorKind::Unsupported.into())
}

fn threads() -> usize {
    std::fs::read_dir("/proc/self/task").unwrap().count()
}

#[test]
fn a_stream_under_tokio_starts_no_thread_and_all_listeners_share_one() {
    let connector = |options| Connector::new(Service::Stream, &options, &Adapters::kept()).unwrap();
    tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap().block_on(async {
        let (before, silent) = (threads(), std::net::TcpListener::bind("127.0.0.1:0").unwrap());
        let hasty = connector(Options { timeout: Some(Duration::from_millis(20)), ..Options::default() });
        let outcome = hasty.connect(&format!("localhost:{}", silent.local_addr().unwrap().port()), make).await;
        assert_eq!((outcome.err().map(|error| error.kind()), threads()), (Some(ErrorKind::TimedOut), before));

        for transport in [Transport::Shm, Transport::Tcp] {
            let connector = connector(Options { transports: vec![transport], ..Options::default() });
            let handler = |request: Request| async { drop(request.accept(&[], make).await) };
            let listener = connector.listen("127.0.0.1:0", handler).await.unwrap();
            let (_, route) = connector.connect(&listener.local_addr().to_string(), make).await.unwrap();
            assert_eq!((route.transport, threads()), (transport, before + 1));
        }
    });
}
