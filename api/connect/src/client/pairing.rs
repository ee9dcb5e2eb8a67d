//! Which of this host's cards reaches which of a listener's. Names and addresses only say what to try first.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::io::ErrorKind;
use std::net::IpAddr;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use dat_core::provider::fork::PerProcess;
use locks::Mutex;

use super::call::{Call, Caller, Way, summarize};
use crate::endpoints::{Make, Place, Trial};
use crate::error::Cause;
use crate::host::Card;
use crate::waiting::{first_success, in_background};
use crate::wire::{Accepted, Pick, Port};
use crate::{Connector, Error, Link, Prepared, Result, Service};

/// How long the outcome of a try is taken to hold.
const MEMORY_TIME: Duration = Duration::from_secs(60);

/// By this side's card and the id of the other.
type Outcomes = HashMap<(String, String), (Instant, Result<()>)>;

static OUTCOMES: PerProcess<Mutex<Outcomes>> = PerProcess::new();

/// A card at each end.
#[derive(Clone)]
pub(super) struct Pair {
    pub own: Card,
    pub theirs: Port,
}

/// The leading bits that two addresses of one family share.
pub(super) fn common_bits(one: IpAddr, other: IpAddr) -> Option<u32> {
    match (one, other) {
        (IpAddr::V4(one), IpAddr::V4(other)) => Some((one.to_bits() ^ other.to_bits()).leading_zeros()),
        (IpAddr::V6(one), IpAddr::V6(other)) => Some((one.to_bits() ^ other.to_bits()).leading_zeros()),
        _ => None,
    }
}

/// The pairs that could work, the likeliest first. There is at least one. Cards that other paths have `taken` come late.
pub(super) fn candidates(own: &[Card], theirs: &[Port], taken: &[String]) -> Result<Vec<Pair>> {
    let mut pairs = Vec::new();
    for port in theirs {
        let alike = own.iter().filter(|card| card.port.is_infiniband == port.is_infiniband);
        pairs.extend(alike.map(|card| Pair { own: card.clone(), theirs: port.clone() }));
    }
    pairs.sort_by_cached_key(|pair| {
        let (own, theirs) = (&pair.own.port, &pair.theirs);
        let (shares_subnet, bits, _) = pair.nearest().unwrap_or((false, 0, IpAddr::from([0; 4])));
        // Every card of a data fabric comes before a management card, but a path to one begins with its like.
        let management =
            u8::from(own.is_management || theirs.is_management) + u8::from(own.is_management != theirs.is_management);
        // Hosts of one kind give the cards of one rail the same name.
        (management, !shares_subnet, taken.contains(&own.name), own.name != theirs.name, Reverse(bits))
    });
    if pairs.is_empty() {
        return Err(Error::new(
            ErrorKind::HostUnreachable,
            "one side has only InfiniBand, and the other only Ethernet",
        ));
    }
    Ok(pairs)
}

impl Pair {
    /// The other card's routable address that is nearest to one of this card's, after whether they share a subnet, and
    /// how many bits.
    fn nearest(&self) -> Option<(bool, u32, IpAddr)> {
        let routable = self.own.held.iter().filter(|own| !own.needs_scope());
        let each = routable.flat_map(|own| {
            let compare = |ip: &IpAddr| Some((own.shares_subnet_with(*ip), common_bits(own.ip(), *ip)?, *ip));
            self.theirs.addresses.iter().filter_map(compare)
        });
        each.max_by_key(|(shares_subnet, bits, ip)| (*shares_subnet, ip.is_ipv4(), *bits))
    }

    fn key(&self) -> (String, String) {
        (self.own.port.name.clone(), self.theirs.id.clone())
    }

    /// How it last fared, if that was lately.
    pub fn outcome(&self) -> Option<Result<()>> {
        let outcomes = OUTCOMES.get().lock();
        outcomes.get(&self.key()).filter(|(since, _)| since.elapsed() < MEMORY_TIME).map(|(_, outcome)| outcome.clone())
    }

    fn remember(&self, outcome: Result<()>) {
        let mut outcomes = OUTCOMES.get().lock();
        if outcomes.len() == outcomes.capacity() {
            outcomes.retain(|_, (since, _)| since.elapsed() < MEMORY_TIME);
        }
        outcomes.insert(self.key(), (Instant::now(), outcome));
    }

    pub fn describe(&self) -> String {
        format!("from {} to {}", self.own.port.name, self.theirs.name)
    }

    pub fn pick(&self, data: &[u8]) -> Pick {
        Pick { place: Some(self.theirs.name.clone()), path_name: Some(self.own.port.path_name()), data: data.into() }
    }

    /// Connects the two cards through a call that makes this [pick](Self::pick), and remembers how that went.
    pub async fn link<T: Prepared>(
        &self,
        connector: &Connector,
        call: impl Future<Output = Result<(Call, Accepted)>>,
        make: Make<T>,
    ) -> Result<(Link<T>, Accepted)> {
        let address = self.nearest().map(|(.., ip)| ip).or(self.theirs.addresses.last().copied());
        let ends = (Place::Card(self.own.clone()), address.map(Into::into));
        let link = async {
            let (call, accepted) = call.await?;
            Ok((call.link(connector, &accepted, ends, make).await?, accepted))
        };
        let linked: Result<_> = link.await;
        match &linked {
            Ok(_) => self.remember(Ok(())),
            Err(error) if error.cause == Cause::Unpaired => self.remember(Err(error.clone())),
            Err(_) => {}
        }
        linked
    }

    /// Connects endpoints of its own, which the listener's program never sees.
    async fn try_out(&self, caller: &Caller, ways: &[Way]) -> Result<()> {
        let trial = self.link(&caller.connector, caller.request(ways, &self.pick(&[])), Arc::new(Trial::make)).await?;
        Ok(in_background(move || drop(trial))?)
    }
}

/// Picks a pair that works, trying them in overlapping turns. One that is alone is left for its use to try.
pub(super) async fn choose(caller: &Caller, ways: &[Way], mut pairs: Vec<Pair>) -> Result<Pair> {
    // What has just failed gets its turn last.
    pairs.sort_by_cached_key(|pair| pair.outcome().is_some_and(|outcome| outcome.is_err()));
    if pairs.len() == 1 || pairs[0].outcome().is_some_and(|outcome| outcome.is_ok()) {
        return Ok(pairs.swap_remove(0));
    }
    let (prober, mut failures) = (Caller { service: Service::Probe, ..caller.clone() }, Vec::new());
    let trials =
        |range: Range<usize>| range.map(|index| (index, pairs[index].try_out(&prober, ways))).collect::<Vec<_>>();
    // The first goes alone. Where every pair works, a worse one could otherwise win while this one's cards are opening.
    let mut won = first_success(trials(0..1), &mut failures).await?;
    if won.is_none() {
        won = first_success(trials(1..pairs.len()), &mut failures).await?;
    }
    let Some((index, ())) = won else { return Err(summarize(failures, |index| pairs[index].describe())) };
    // Those that had an earlier turn and have not ended would otherwise be tried first at every connect.
    for overtaken in pairs[..index].iter().filter(|pair| pair.outcome().is_none()) {
        overtaken.remember(Err(Error::new(ErrorKind::TimedOut, "another pair of cards answered first")));
    }
    Ok(pairs.swap_remove(index))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn port(name: &str) -> Port {
        let (is_infiniband, is_management) = (name.starts_with("ib"), name.starts_with("management"));
        Port { name: name.into(), id: String::new(), addresses: Vec::new(), is_infiniband, is_management }
    }

    fn order(own: &[&str], theirs: &[&str], taken: &[&str]) -> Result<Vec<String>> {
        let card =
            |name| Card { port: port(name), interfaces: Vec::new(), held: Vec::new(), is_active: true, has_node: true };
        let own: Vec<_> = own.iter().copied().map(card).collect();
        let theirs: Vec<_> = theirs.iter().copied().map(port).collect();
        let taken: Vec<_> = taken.iter().map(|name| name.to_string()).collect();
        Ok(candidates(&own, &theirs, &taken)?
            .iter()
            .map(|it| format!("{}-{}", it.own.port.name, it.theirs.name))
            .collect())
    }

    #[test]
    fn every_pair_of_one_link_layer_is_tried_and_a_management_card_last() {
        let both = ["management", "a", "b", "ib"];
        let tried = order(&both, &both, &[]).unwrap();
        assert_eq!(tried[..6], ["a-a", "b-b", "ib-ib", "b-a", "a-b", "management-management"]);
        assert_eq!(tried.len(), 10);
        assert!(order(&["ib"], &["a"], &[]).unwrap_err().to_string().contains("only InfiniBand"));
    }

    #[test]
    fn a_card_that_another_path_has_comes_after_a_free_one() {
        assert_eq!(order(&["a", "b"], &["a"], &["a"]).unwrap(), ["b-a", "a-a"]);
    }
}
