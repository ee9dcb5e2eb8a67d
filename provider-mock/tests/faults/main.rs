//! What a consumer sees of the test clock and of each fault.

mod clock;
mod messages;
mod outages;
mod real_time;
mod reports;
mod rig;
