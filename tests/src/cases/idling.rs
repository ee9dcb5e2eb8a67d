//! What doing nothing costs.

use std::time::Duration;

use super::prelude::*;
use crate::os::processor_time;

pub(super) const CASES: &[Case] = &[pair!(idle_connections_use_almost_no_processor_time, IDLE_1).on_request()];

fn idle_connections_use_almost_no_processor_time(rig: &Rig) -> Outcome {
    let queue = rig.queue(512)?;
    for _ in 0..100 {
        let link = rig.connect_with(|config| *config = EndpointConfig::new(&rig.zone, &queue))?;
        rig.post_receives(&link, 0..1)?;
    }
    let notifier = rig.notifier_on(&queue)?;
    rig.meet()?;
    let before = processor_time()?;
    check_matches!(notifier.wait(Some(Duration::from_secs(10))), Err(Error::TimedOut));
    let used = processor_time()? - before;
    eprint!("[{used:.1?}] ");
    check!(used < Duration::from_millis(20), "the process used {used:.1?}");
    Ok(())
}
