//! Short-lived threads for calls that block: looking up a name, and setting up a card.

use std::collections::VecDeque;
use std::io;

use dat_core::provider::fork::{self, PerProcess};
use locks::Mutex;

/// Further jobs wait for one of these threads.
const MOST_THREADS: usize = 64;

#[derive(Default)]
struct Pool {
    jobs: VecDeque<Box<dyn FnOnce() + Send>>,
    threads: usize,
}

static POOL: PerProcess<Mutex<Pool>> = PerProcess::new();

/// Has another thread run a job. If none can be started, the job is dropped.
pub(crate) fn in_background(job: impl FnOnce() + Send + 'static) -> io::Result<()> {
    let mut pool = POOL.get().lock();
    // The new thread waits for the lock, and so finds the job.
    let started = (pool.threads < MOST_THREADS).then(|| fork::spawn("udapl-setup", work));
    match started {
        Some(Ok(_)) => pool.threads += 1,
        Some(Err(error)) if pool.threads == 0 => {
            drop(pool);
            return Err(crate::Error::os("starting a thread", error).into());
        }
        _ => {}
    }
    pool.jobs.push_back(Box::new(job));
    Ok(())
}

fn work() {
    loop {
        let mut pool = POOL.get().lock();
        let Some(job) = pool.jobs.pop_front() else { return pool.threads -= 1 };
        drop(pool);
        log::contain_panic(job);
    }
}

/// Runs a job that may block on another thread. If the future is dropped, a job that has begun goes on, and its result is
/// dropped there.
pub async fn unblock<T: Send + 'static>(job: impl FnOnce() -> T + Send + 'static) -> io::Result<T> {
    let (sender, receiver) = futures_channel::oneshot::channel();
    in_background(move || {
        if !sender.is_canceled() {
            let _ = sender.send(job());
        }
    })?;
    receiver.await.map_err(|_| io::Error::other("the thread that set it up panicked"))
}
