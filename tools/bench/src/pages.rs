//! Batches of scattered pages for a profiler. Workers do some of the work, so it counts every thread between the two marks.

use std::hint::black_box;
use std::time::Duration;

use anyhow::{Result, ensure};
use udapl::Access;
use udapl::bulk::{Agent, Batch, Options, Span};
use udapl::task::Node;

/// Its caller posts a batch of this length.
pub const PAGES: usize = 1000;
/// A page's cost does not depend on its size, and an emulated card is slow.
const PAGE: usize = 256;
const WARM_UP: usize = 5;
/// A batch finishes meanwhile, so that the count holds no empty polls of the caller's.
const PAUSE: Duration = Duration::from_millis(300);

#[inline(never)]
fn mark_start() {
    black_box(1);
}

#[inline(never)]
fn mark_end() {
    black_box(2);
}

pub fn run(name: &str, count: usize) -> Result<()> {
    let node = Node::new(&udapl::open(name)?)?;
    let (reader, owner) =
        (Agent::new(Options::default().nodes([&node]))?, Agent::new(Options::default().nodes([&node]))?);
    let listener = owner.listen("127.0.0.1:0").wait()?;
    let peer = reader.connect(listener.local_addr()).wait()?;
    let loan = owner.register(vec![1; PAGES * PAGE]).lend(.., Access::REMOTE_READ)?;
    let (memory, mut order) = (reader.register(vec![0; PAGES * PAGE]), Vec::from_iter(0..PAGES));
    fastrand::Rng::with_seed(1).shuffle(&mut order);
    let spans =
        order.iter().enumerate().map(|(index, page)| Span { local: index * PAGE, remote: page * PAGE, len: PAGE });
    let batch = Batch::read(&memory, &loan.descriptor(), spans)?;
    (0..WARM_UP).try_for_each(|_| peer.run(&batch).wait())?;
    memory.slice_mut(..)?.fill(0);
    mark_start();
    for _ in 0..count {
        let transfer = peer.run(&batch);
        std::thread::sleep(PAUSE);
        transfer.wait()?;
    }
    mark_end();
    ensure!(memory.slice(..)?.iter().all(|byte| *byte == 1), "the pages are wrong");
    Ok(())
}
