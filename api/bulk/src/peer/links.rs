//! Whether this host's links are up.

use std::time::{Duration, Instant};

use locks::Mutex;

/// Many peers may ask at once, when one link has failed under all of them.
const LIFETIME: Duration = Duration::from_millis(5);

/// The interfaces that were down, and when they were listed.
#[derive(Default)]
pub(crate) struct Links(Mutex<Option<(Vec<String>, Instant)>>);

impl Links {
    /// A list that cannot be read proves nothing.
    pub fn is_down(&self, interface: &str) -> bool {
        let mut known = self.0.lock();
        if known.as_ref().is_none_or(|(_, at)| at.elapsed() >= LIFETIME) {
            let addresses = net::unsorted_addresses().unwrap_or_default();
            let is_up = |name: &str| addresses.iter().any(|address| address.interface() == name && address.is_up());
            let down = addresses.iter().map(net::LocalAddress::interface).filter(|name| !is_up(name));
            *known = Some((down.map(String::from).collect(), Instant::now()));
        }
        known.as_ref().is_some_and(|(down, _)| down.iter().any(|name| name == interface))
    }
}
