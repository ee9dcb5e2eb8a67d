//! Real network faults, in namespaces that the case makes or on an interface that the kit has been given.

use std::net::{IpAddr, Ipv4Addr};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use udapl::AdapterOptions;

use super::Rig;
use crate::harness::is_between_hosts;
use crate::outcome::{Outcome, Stop};

pub(crate) const DEAD_PEER_TIME: Duration = Duration::from_secs(2);

/// The name of each side's interface in its own namespace.
const OWN_INTERFACE: &str = "kit0";

/// A side's address on that interface.
pub(crate) fn own_address(active: bool) -> IpAddr {
    Ipv4Addr::new(192, 0, 2, if active { 1 } else { 2 }).into()
}

/// Starts a command whose arguments have no spaces.
pub(crate) fn start(command: &str) -> Outcome<Child> {
    let mut words = command.split(' ');
    let program = words.next().unwrap_or_default();
    let started = Command::new(program).args(words).stdin(Stdio::null()).stderr(Stdio::piped()).spawn();
    started.map_err(|error| Stop::skipped(format!("the fault needs `{program}` from iproute2: {error}")))
}

#[track_caller]
pub(crate) fn run(command: &str) -> Outcome {
    let output = start(command)?.wait_with_output()?;
    check!(output.status.success(), "`{command}` failed: {}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(())
}

/// Returns the id of the calling thread, which names the namespace.
fn enter_namespace() -> Outcome<i32> {
    let thread = crate::os::enter_network_namespace()?;
    run("ip link set lo up").map(|()| thread)
}

/// An adapter on a network interface that the case may break.
pub(crate) struct Networked {
    pub rig: Rig,
    pub interface: String,
    /// Whether the interface is in a namespace of the case's own, and so need not be repaired.
    pub disposable: bool,
}

impl Rig {
    /// For one side alone.
    pub fn on_interface(&self) -> Outcome<Networked> {
        if self.subject.open_at.is_none() {
            return self.on_given_interface();
        }
        enter_namespace()?;
        run(&format!("ip link add {OWN_INTERFACE} type veth peer name kit1"))?;
        run("ip link set kit1 up")?;
        self.on_own_interface()
    }

    /// For both sides, which have a link between them.
    pub fn on_link(&self) -> Outcome<Networked> {
        if is_between_hosts() {
            return self.on_given_interface();
        }
        if self.subject.open_at.is_none() {
            return Err(Stop::skipped("no link lies between the sides; UDAPL_KIT_PEER puts them on two hosts"));
        }
        let own_thread = enter_namespace()?;
        if self.is_active() {
            let thread: i32 = self.hear()?;
            run(&format!("ip link add {OWN_INTERFACE} type veth peer name {OWN_INTERFACE} netns {thread}"))?;
        } else {
            self.tell(own_thread);
        }
        self.meet()?;
        self.on_own_interface()
    }

    fn on_given_interface(&self) -> Outcome<Networked> {
        let interface = std::env::var("UDAPL_KIT_INTERFACE")
            .map_err(|_| Stop::skipped("UDAPL_KIT_INTERFACE names no interface that the kit may break"))?;
        let rig = self.beside(self.open_adapter(|options| options.dead_peer_time = DEAD_PEER_TIME)?)?;
        Ok(Networked { rig, interface, disposable: false })
    }

    fn on_own_interface(&self) -> Outcome<Networked> {
        let Some(open_at) = &self.subject.open_at else { fail!("the subject does not open on an address") };
        let ip = own_address(self.is_active());
        run(&format!("ip address add {ip}/24 dev {OWN_INTERFACE}"))?;
        run(&format!("ip link set {OWN_INTERFACE} up"))?;
        // The kernel reports the carrier a moment after both ends are up.
        super::eventually("the link to come up", || {
            let shown = Command::new("ip").args(["link", "show", OWN_INTERFACE]).output()?;
            Ok(String::from_utf8_lossy(&shown.stdout).contains("state UP"))
        })?;
        let mut options = AdapterOptions::default();
        options.dead_peer_time = DEAD_PEER_TIME;
        Ok(Networked { rig: self.beside(open_at(ip, &options)?)?, interface: OWN_INTERFACE.into(), disposable: true })
    }
}

/// A link that loses all that this side sends, with no error, until this is dropped.
pub(crate) struct Silence {
    repair: String,
}

impl Networked {
    pub fn silence(&self) -> Outcome<Silence> {
        // Either way the sender believes that its frames have left, which it would not with a packet filter.
        let interface = &self.interface;
        let (cut, repair) = if self.disposable {
            // They go to a hardware address that nobody has, which needs no kernel module.
            let neighbour = format!("{} dev {interface}", own_address(!self.rig.is_active()));
            let cut = format!("ip neighbour replace {neighbour} lladdr 02:00:00:00:00:ff nud permanent");
            (cut, format!("ip neighbour delete {neighbour}"))
        } else {
            // The kernel would tell rdma_cm of a changed hardware address.
            (
                format!("tc qdisc add dev {interface} root netem loss 100%"),
                format!("tc qdisc delete dev {interface} root"),
            )
        };
        run(&cut).map(|()| Silence { repair })
    }
}

impl Drop for Silence {
    fn drop(&mut self) {
        // A link that stays cut fails whatever comes next.
        let _ = run(&self.repair);
    }
}
