//! Every path to a listener, and why each other is missing.

use std::io;

use connect::{Adapters, Connector, Options, Path, Service, Transport, block_on};
use udapl::Abilities;
use udapl::conf::DatConf;

use super::finding::{Finding, Level};

/// An adapter's name can end in a number too, as `openib:mlx5_0:1` and `tcp:2001:db8::1` do.
pub fn is_listener(name: &str, conf: &DatConf) -> bool {
    let Some((host, port)) = name.rsplit_once(':') else { return false };
    let is_host = !host.contains(':') || host.starts_with('[') && host.ends_with(']');
    is_host && port.parse::<u16>().is_ok() && !conf.names().contains(&name)
}

/// The listener's program sees none of the calls.
pub fn check(name: &str, mut show: impl FnMut(Finding) -> io::Result<()>) -> io::Result<()> {
    let options = Options { needs: Abilities::empty(), ..Options::default() };
    let connector = Connector::new(Service::Probe, &options, &Adapters::kept());
    let remote = match connector.and_then(|connector| block_on(connector.survey(name))) {
        Ok(remote) => remote,
        Err(error) if error.is_wrong_secret() => {
            let fix = "set UDAPL_SECRET as the listener has it; one for bulk transfers that has none admits only its own \
                       user and host";
            return show(Finding::problem(name, "the listener does not admit this side", fix));
        }
        Err(error) => {
            return show(Finding::problem(name, error, "check that it listens, and that its TCP port is open"));
        }
    };
    show(Finding::ok(name, format_args!("the listener at {} admits this side", remote.peer_addr())))?;

    let mut paths: Vec<_> = remote.paths().into_iter().enumerate().filter(|(_, path)| path.carries_data).collect();
    paths.sort_by_key(|(_, path)| path.transport);
    if paths.is_empty() {
        show(Finding::problem(name, "no path can carry data", "see the notes below"))?;
    }
    for (index, path) in paths {
        show(match block_on(remote.probe(index)) {
            Ok(()) => Finding::ok(&path.name, format_args!("it answers{}", origin(&remote.paths()[index]))),
            Err(error) => Finding::problem(&path.name, error, remedy(path.transport)),
        })?;
    }
    let transports = remote.unused().into_iter().map(|(transport, why)| (transport.to_string(), why));
    for (subject, why) in transports.chain(remote.pathless()) {
        show(Finding { level: Level::Note, ..Finding::ok(&subject, format_args!("no path: {why}")) })?;
    }
    Ok(())
}

fn origin(path: &Path) -> String {
    let own = path.card.as_ref().or(path.interface.as_ref()).map(|own| format!(" from {own}"));
    own.unwrap_or_default() + if path.is_management { "; it has the default route, and so comes last" } else { "" }
}

fn remedy(transport: Transport) -> &'static str {
    match transport {
        Transport::Rdma => "check the cables, routes and VLANs of both cards, or leave one out with UDAPL_CARDS=^NAME",
        Transport::Tcp => "open the port on that link, or leave it out with UDAPL_INTERFACES=^NAME",
        _ => "run `udapl doctor shm` as the listener's user",
    }
}

#[test]
fn a_listener_is_told_from_an_adapter() {
    let is_listener = |name| is_listener(name, &DatConf::default());
    assert!(["node1:7000", "192.0.2.1:80", "[2001:db8::1]:7000"].into_iter().all(is_listener));
    assert!(!["shm", "tcp:eth0", "cma:192.0.2.1", "openib:mlx5_0:1", "tcp:2001:db8::1"].into_iter().any(is_listener));
}
