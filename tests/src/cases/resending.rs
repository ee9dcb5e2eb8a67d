//! Messages that find no receive, and so may be refused and sent again.

use super::prelude::*;

pub(super) const CASES: &[Case] =
    &[pair!(a_resent_message_completes_with_no_call_from_its_receiver, ABI_9, DTO_5).needs(Abilities::WAITING_SENDS)];

/// Both sides send before either has a receive. The passive side then polls for its message, and makes no further call.
fn a_resent_message_completes_with_no_call_from_its_receiver(rig: &Rig) -> Outcome {
    for _ in 0..4 {
        let link = rig.connect()?;
        if rig.is_active() {
            rig.meet()?;
            rig.post_sends(&link, 0..1)?;
            link.sent(0)?;
        } else {
            rig.post_sends(&link, 0..1)?;
            rig.meet()?;
            pause();
            [&link.requests, &link.receives].into_iter().try_for_each(|queue| {
                check_matches!(queue.try_next(), Ok(None));
                Ok(())
            })?;
            rig.post_receives(&link, 0..1)?;
            let deadline = std::time::Instant::now() + time_limit();
            // With no pause, so that this thread takes the message and not the provider's.
            while link.receives.try_next()?.is_none() {
                check!(std::time::Instant::now() < deadline, "polling found no completion");
            }
        }
        rig.meet()?;
    }
    Ok(())
}
