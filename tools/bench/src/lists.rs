//! Lists of 8-byte writes for a profiler, each posted and dequeued in a `counted_*` function, as in `cost.c`.

use std::time::Duration;

use anyhow::{Result, bail};
use udapl::{
    Access, Completion, ConnChange, Endpoint, EndpointConfig, Event, EventQueue, RemoteMemory, Work, WorkRequest,
};

pub const LIST_LEN: usize = 16;
const WARM_UP: usize = 500;
/// A list finishes meanwhile, so that the count holds no empty polls.
const PAUSE: Duration = Duration::from_millis(30);

#[inline(never)]
fn counted_post(endpoint: &Endpoint, list: &mut Vec<WorkRequest>) -> udapl::Result<()> {
    std::hint::black_box(endpoint.post_list(list))
}

#[inline(never)]
fn counted_dequeue(queue: &EventQueue, events: &mut Vec<Event>) -> udapl::Result<()> {
    std::hint::black_box(queue.try_next_many(events))
}

fn refill(list: &mut Vec<WorkRequest>, events: &mut Vec<Event>, target: RemoteMemory) -> Result<()> {
    for event in events.drain(..) {
        let Event::Completion(Completion { result: Ok(()), buffers, .. }) = event else {
            bail!("unexpected {event:?}")
        };
        list.push(WorkRequest::new(Work::Write(target), buffers, 0));
    }
    Ok(())
}

pub fn run(name: &str, count: usize) -> Result<()> {
    let adapter = udapl::open(name)?;
    let (zone, queue) = (adapter.create_zone()?, adapter.create_queue(64)?);
    let (mut config, listener) = (EndpointConfig::new(&zone, &queue), adapter.listen(None, &queue)?);
    config.shape.max_requests = LIST_LEN as u32;
    let (near, far) = (adapter.create_endpoint(&config)?, adapter.create_endpoint(&config)?);
    near.connect(adapter.address(), listener.qualifier(), &[], None)?;
    for _ in 0..3 {
        match queue.wait(Some(Duration::from_secs(60)))? {
            Event::Request(request) => request.accept(&far, &[])?,
            Event::Connection(event) if event.change == ConnChange::Established => {}
            other => bail!("unexpected {other:?}"),
        }
    }
    let (target, pool) = (zone.expose(8, Access::REMOTE_WRITE)?, zone.pool(LIST_LEN, 8)?);
    let write = |buffer| WorkRequest::new(Work::Write(target.remote()), buffer, 0);
    let (mut list, mut events): (Vec<_>, _) = (std::iter::from_fn(|| pool.take()).map(write).collect(), Vec::new());
    for turn in 0..WARM_UP + count {
        if turn < WARM_UP {
            near.post_list(&mut list)?;
        } else {
            counted_post(&near, &mut list)?;
            std::thread::sleep(PAUSE);
        }
        while events.len() < LIST_LEN {
            if turn < WARM_UP { queue.try_next_many(&mut events) } else { counted_dequeue(&queue, &mut events) }?;
        }
        refill(&mut list, &mut events, target.remote())?;
    }
    Ok(())
}
