//! Connections one after another, between two guests.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use dat_core::{Address, Close, ConnChange, Event};

use crate::Outcome;
use crate::side::{Side, TIME_LIMIT};

const QUALIFIER: u64 = 20_000;

/// Each connection must be requested, established and disconnected exactly once.
pub fn listen(adapter: &str, count: usize, flag: &str) -> Outcome {
    let side = Side::open(adapter)?;
    let _listener = side.listen(QUALIFIER)?;
    std::fs::write(flag, "")?;
    let (mut live, mut requested, mut ended) = (HashMap::new(), 0_usize, 0);
    while ended < count {
        match side.next()? {
            Event::Request(request) if request.private_data() == requested.to_be_bytes() => {
                let endpoint = side.endpoint()?;
                request.accept(&endpoint, &requested.to_be_bytes())?;
                live.insert(endpoint.id(), (endpoint, false));
                requested += 1;
            }
            Event::Connection(event) => match (event.change, live.remove(&event.endpoint.id)) {
                (ConnChange::Established, Some((endpoint, false))) => {
                    drop(live.insert(endpoint.id(), (endpoint, true)))
                }
                (ConnChange::Disconnected, Some((_, true))) => ended += 1,
                _ => return Err(format!("after {requested} requests: {event:?}").into()),
            },
            other => return Err(format!("after {requested} requests: {other:?}").into()),
        }
    }
    println!("{adapter}: accepted {count} connections");
    Ok(())
}

/// Times each from the call to the event. The listener must be there already.
pub fn connect(adapter: &str, address: Address, count: usize) -> Outcome {
    let side = Side::open(adapter)?;
    let mut times = Vec::new();
    for number in 0..count {
        let endpoint = side.endpoint()?;
        let start = Instant::now();
        endpoint.connect(address, QUALIFIER, &number.to_be_bytes(), TIME_LIMIT)?;
        let established = side.expect(ConnChange::Established)?;
        times.push(start.elapsed());
        assert_eq!(established.private_data, number.to_be_bytes());
        endpoint.disconnect(Close::Abrupt)?;
        side.expect(ConnChange::Disconnected)?;
    }
    // The last disconnect may have to be sent again.
    std::thread::sleep(Duration::from_secs(1));
    times.sort();
    let percentile = |percent: usize| times[(count * percent).div_ceil(100) - 1].as_secs_f64() * 1e3;
    let [median, p90, p99, most] = [50, 90, 99, 100].map(percentile);
    println!("{adapter}: made {count} connections; ms: median {median:.1} p90 {p90:.1} p99 {p99:.1} max {most:.1}");
    Ok(())
}
