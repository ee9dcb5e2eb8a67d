//! Panics of the program's own code, where the library calls it.

use std::panic::resume_unwind;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Wake, Waker};

use futures_core::Stream;
use udapl::bulk::Batch;
use udapl::task::Events;

use super::batches;
use super::prelude::*;

pub(super) const CASES: &[Case] = &[
    pair!(completions_go_on_after_an_agent_and_a_waker_panic, FAIL_13),
    solo!(a_task_is_woken_beside_one_whose_waker_panics, FAIL_13, EVD_17),
    solo!(a_peer_outlasts_wakers_that_panic, FAIL_13).needs(crate::rig::bulk::NEEDS),
];

/// Notes that it was called, and then panics if it is to.
struct Callee {
    is_called: AtomicBool,
    panics: bool,
}

impl Callee {
    fn new(panics: bool) -> (Arc<Self>, Waker) {
        let callee = Arc::new(Self { is_called: AtomicBool::new(false), panics });
        (callee.clone(), callee.into())
    }

    fn await_call(&self) -> Outcome {
        eventually("the call", || Ok(self.is_called.load(Ordering::SeqCst)))
    }
}

impl Wake for Callee {
    fn wake(self: Arc<Self>) {
        self.is_called.store(true, Ordering::SeqCst);
        if self.panics {
            // This spares the report a message from the panic hook.
            resume_unwind(Box::new("the program's own fault"));
        }
    }
}

/// The passive side makes no call while it waits, so each round needs the provider's thread.
fn completions_go_on_after_an_agent_and_a_waker_panic(rig: &Rig) -> Outcome {
    let link = rig.connect()?;
    if rig.is_active() {
        return (0..2).try_for_each(|cookie| rig.meet().and_then(|()| rig.send_all(&link, cookie..cookie + 1)));
    }
    let notifier = rig.notifier_on(&link.receives)?;
    rig.post_receives(&link, 0..2)?;
    for cookie in 0..2 {
        let ((agent, as_agent), (task, as_task)) = (Callee::new(true), Callee::new(true));
        notifier.set_agent(move |_| as_agent.wake())?;
        check!(link.receives.poll_next(&mut Context::from_waker(&as_task)).is_pending());
        rig.meet()?;
        agent.await_call()?;
        task.await_call()?;
        notifier.take()?;
        link.received_all(cookie..cookie + 1)?;
    }
    Ok(())
}

fn a_task_is_woken_beside_one_whose_waker_panics(rig: &Rig) -> Outcome {
    let queue = rig.queue(4)?;
    let mut events = Events::new(queue.clone());
    let ((_, faulty), (sound, waker)) = (Callee::new(true), Callee::new(false));
    check!(Pin::new(&mut events).poll_next(&mut Context::from_waker(&faulty)).is_pending());
    let mut next = std::pin::pin!(events.next());
    check!(next.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
    queue.post(1)?;
    sound.await_call()
}

fn a_peer_outlasts_wakers_that_panic(rig: &Rig) -> Outcome {
    let [near, far] = batches::connect(rig)?;
    let (listening, waker) = Callee::new(true);
    let mut notification = far.peer.notification();
    check!(Pin::new(&mut notification).poll(&mut Context::from_waker(&waker)).is_pending());
    near.peer.notify(b"first").wait()?;
    listening.await_call()?;
    check_eq!(notification.wait()?.as_deref(), Some(&b"first"[..]));

    let loan = far.agent.register(pattern(1, 64)).lend(.., Access::REMOTE_READ)?;
    let (memory, span) = (near.agent.register(vec![0; 64]), udapl::bulk::Span { local: 0, remote: 0, len: 64 });
    let batch = Batch::read(&memory, &loan.descriptor(), [span])?;
    // A batch may have finished by its first poll, and then wakes nobody.
    eventually("a batch to be pending", || {
        let ((running, waker), mut transfer) = (Callee::new(true), near.peer.run(&batch));
        if Pin::new(&mut transfer).poll(&mut Context::from_waker(&waker)).is_ready() {
            return Ok(false);
        }
        running.await_call()?;
        transfer.wait()?;
        Ok(true)
    })?;
    Ok(near.peer.run(&batch).wait()?)
}
