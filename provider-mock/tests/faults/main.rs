//! What a consumer sees of the test clock and of each fault.

mod backlog;
mod clock;
mod messages;
mod outages;
mod real_time;
mod reports;
mod rig;
