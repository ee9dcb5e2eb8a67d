//! What doing nothing costs.

use std::time::Duration;

use super::prelude::*;

pub(super) const CASES: &[Case] = &[pair!(idle_connections_use_almost_no_processor_time, IDLE_1).on_request()];

fn processor_time() -> Outcome<Duration> {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the call writes only to `time`.
    check_eq!(unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time) }, 0);
    Ok(Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
}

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
