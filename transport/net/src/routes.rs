//! The default route, from the kernel's routing table.

use std::io;

use netlink_packet_core::{NLM_F_DUMP, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload};
use netlink_packet_route::route::{RouteAttribute, RouteHeader, RouteMessage, RouteType};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage};
use netlink_sys::Socket;
use netlink_sys::protocols::NETLINK_ROUTE;

/// The index of the default route's interface, in the calling thread's network namespace. IPv4's route comes first.
pub(crate) fn default_interface() -> Option<u32> {
    // A sandbox may withhold the table, and it decides only the order of the interfaces.
    [AddressFamily::Inet, AddressFamily::Inet6].into_iter().find_map(|family| cheapest(&default_routes(family).ok()?))
}

fn default_routes(family: AddressFamily) -> io::Result<Vec<RouteMessage>> {
    let mut query = RouteMessage::default();
    query.header.address_family = family;
    let mut request = NetlinkMessage::from(RouteNetlinkMessage::GetRoute(query));
    request.header.flags = NLM_F_REQUEST | NLM_F_DUMP;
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
                // A kernel without the family answers with the routes of all the others.
                NetlinkPayload::InnerMessage(RouteNetlinkMessage::NewRoute(route))
                    if route.header.address_family == family && route.header.destination_prefix_length == 0 =>
                {
                    routes.push(route)
                }
                NetlinkPayload::Done(_) => return Ok(routes),
                NetlinkPayload::Error(error) => return Err(error.to_io()),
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
