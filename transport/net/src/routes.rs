//! Which interface a packet leaves by, from the kernel's routing tables.

use std::io;
use std::net::IpAddr;

use netlink_packet_core::{NLM_F_ACK, NLM_F_DUMP, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload};
use netlink_packet_route::route::{RouteAttribute, RouteHeader, RouteMessage, RouteType};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage};
use netlink_sys::Socket;
use netlink_sys::protocols::NETLINK_ROUTE;

/// The index of the default route's interface, in the calling thread's network namespace. IPv4's route comes first.
pub fn default_interface() -> Option<u32> {
    // A sandbox may withhold the table, and it decides only the order of the interfaces.
    [AddressFamily::Inet, AddressFamily::Inet6].into_iter().find_map(|family| cheapest(&default_routes(family).ok()?))
}

/// The index of the interface that a packet from `source` to `destination` leaves by. Rules that pick a table by source count.
pub fn route_interface(source: IpAddr, destination: IpAddr) -> Option<u32> {
    let (family, bits) = if source.is_ipv4() { (AddressFamily::Inet, 32) } else { (AddressFamily::Inet6, 128) };
    let mut query = RouteMessage::default();
    query.header.address_family = family;
    query.header.source_prefix_length = bits;
    query.header.destination_prefix_length = bits;
    query.attributes = vec![RouteAttribute::Source(source.into()), RouteAttribute::Destination(destination.into())];
    let route = ask(query, NLM_F_ACK, |_| true).ok()?.pop()?;
    route.attributes.iter().find_map(|it| if let RouteAttribute::Oif(index) = it { Some(*index) } else { None })
}

fn default_routes(family: AddressFamily) -> io::Result<Vec<RouteMessage>> {
    let mut query = RouteMessage::default();
    query.header.address_family = family;
    // A kernel without the family answers with the routes of all the others.
    ask(query, NLM_F_DUMP, |header| header.address_family == family && header.destination_prefix_length == 0)
}

fn ask(query: RouteMessage, flags: u16, is_wanted: impl Fn(&RouteHeader) -> bool) -> io::Result<Vec<RouteMessage>> {
    let mut request = NetlinkMessage::from(RouteNetlinkMessage::GetRoute(query));
    request.header.flags = NLM_F_REQUEST | flags;
    request.finalize();
    let mut bytes = vec![0; request.buffer_len()];
    request.serialize(&mut bytes);
    let socket = Socket::new(NETLINK_ROUTE)?;
    socket.send(&bytes, 0)?;

    let mut routes = Vec::new();
    loop {
        let (datagram, _) = socket.recv_from_full()?;
        let mut rest = &datagram[..];
        while !rest.is_empty() {
            let message = NetlinkMessage::deserialize(rest).map_err(io::Error::other)?;
            rest = rest.get(message.header.length.next_multiple_of(4) as usize..).unwrap_or_default();
            match message.payload {
                NetlinkPayload::InnerMessage(RouteNetlinkMessage::NewRoute(route)) if is_wanted(&route.header) => {
                    routes.push(route)
                }
                NetlinkPayload::Error(error) if error.code.is_some() => return Err(error.to_io()),
                // An error with no code is an acknowledgement.
                NetlinkPayload::Done(_) | NetlinkPayload::Error(_) => return Ok(routes),
                _ => {}
            }
        }
    }
}

/// Other tables serve only the traffic that a rule selects, and other kinds of route refuse packets.
fn cheapest(routes: &[RouteMessage]) -> Option<u32> {
    let usable = routes
        .iter()
        .filter(|it| it.header.table == RouteHeader::RT_TABLE_MAIN && it.header.kind == RouteType::Unicast);
    let ranked = usable.filter_map(|route| {
        let (mut metric, mut interface) = (0, None);
        for attribute in &route.attributes {
            match attribute {
                RouteAttribute::Priority(priority) => metric = *priority,
                RouteAttribute::Oif(index) => interface = Some(*index),
                RouteAttribute::MultiPath(hops) => interface = hops.first().map(|hop| hop.interface_index),
                _ => {}
            }
        }
        Some((metric, interface?))
    });
    ranked.min_by_key(|(metric, _)| *metric).map(|(_, interface)| interface)
}

#[cfg(test)]
mod tests {
    use netlink_packet_route::route::RouteNextHop;

    use super::*;

    fn route(table: u8, kind: RouteType, metric: u32, way: RouteAttribute) -> RouteMessage {
        let mut route = RouteMessage::default();
        (route.header.table, route.header.kind) = (table, kind);
        route.attributes = vec![RouteAttribute::Priority(metric), way];
        route
    }

    #[test]
    fn the_default_route_is_the_cheapest_that_leads_somewhere() {
        let (main, mut hop) = (RouteHeader::RT_TABLE_MAIN, RouteNextHop::default());
        hop.interface_index = 5;
        let routes = [
            route(main, RouteType::Unreachable, 5, RouteAttribute::Oif(1)),
            route(100, RouteType::Unicast, 0, RouteAttribute::Oif(2)),
            route(main, RouteType::Unicast, 600, RouteAttribute::Oif(3)),
            route(main, RouteType::Unicast, 100, RouteAttribute::Oif(4)),
            route(main, RouteType::Unicast, 50, RouteAttribute::MultiPath(vec![hop])),
        ];
        assert_eq!([2, 3, 4, 5].map(|count| cheapest(&routes[..count])), [None, Some(3), Some(4), Some(5)]);
    }
}
