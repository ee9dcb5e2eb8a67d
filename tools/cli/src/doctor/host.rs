//! The checks of the host's RDMA set-up. They read sysfs, and so work when the libraries or the permissions do not.

use std::fs;
use std::net::Ipv6Addr;
use std::path::{Path, PathBuf};

use rustix::fs::{Access, access};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use super::finding::Finding;
use crate::size::Size;

const LIBRARIES: [(&str, &str); 2] =
    [("libibverbs.so.1", "libibverbs1 ibverbs-providers"), ("librdmacm.so.1", "librdmacm1")];
/// Linux's default since 5.16. The 64 KiB of earlier kernels does not hold a connection's queues.
const LEAST_LOCKED_MEMORY: u64 = 8 << 20;
/// The bytes that IPv6, UDP and RoCE add to a packet's payload.
const ROCE_HEADERS: u32 = 96;
/// What a standard 1500-byte link gives.
const USUAL_ROCE_MTU: u32 = 1024;

pub fn check() -> Vec<Finding> {
    let root = Path::new("/");
    if children(&root.join("sys/class/infiniband")).is_empty() {
        let fix = "none is needed for shm and tcp; load the card's driver, or add Soft-RoCE with \
                   `rdma link add rxe0 type rxe netdev INTERFACE`";
        return vec![Finding::note("RDMA", "this host has no RDMA device", fix)];
    }
    let mut findings = check_libraries();
    findings.push(check_locked_memory(getrlimit(Resource::Memlock).current));
    findings.extend(check_devices(root));
    findings
}

fn check_libraries() -> Vec<Finding> {
    if !cfg!(feature = "rdma") {
        let fix = "build with the cargo feature `rdma`, as `make` does";
        return vec![Finding::problem("libraries", "this build has no RDMA provider", fix)];
    }
    let check = |(library, packages): (&str, &str)| {
        // SAFETY: rdma-core's libraries may be loaded at any time, and this one is never unloaded.
        match unsafe { libloading::Library::new(library) }.map(std::mem::forget) {
            Ok(()) => Finding::ok("libraries", format!("{library} loads")),
            Err(error) => Finding::problem("libraries", error, format!("install rdma-core (Debian: {packages})")),
        }
    };
    LIBRARIES.map(check).into()
}

fn check_locked_memory(limit: Option<u64>) -> Finding {
    let subject = "locked memory";
    let fix = "raise it with `ulimit -l unlimited`, `* - memlock unlimited` in /etc/security/limits.conf, or \
               LimitMEMLOCK=infinity in a systemd unit";
    match limit.map(Size) {
        None => Finding::ok(subject, "no limit"),
        Some(limit) if limit.0 < LEAST_LOCKED_MEMORY => {
            Finding::problem(subject, format!("the limit of {limit} is too low for queues and buffers"), fix)
        }
        Some(limit) => Finding::note(subject, format!("a process can register {limit} at most"), fix),
    }
}

fn check_devices(root: &Path) -> Vec<Finding> {
    let mut findings = vec![check_node(root, "rdma_cm", "rdma_cm", "rdma_ucm")];
    let nodes = children(&root.join("sys/class/infiniband_verbs"));
    for device in children(&root.join("sys/class/infiniband")) {
        let name = file_name(&device);
        findings.push(match nodes.iter().find(|node| read(node, "ibdev") == name) {
            Some(node) => check_node(root, &name, &file_name(node), "ib_uverbs"),
            None => Finding::problem(&name, "programs cannot reach it", "run `modprobe ib_uverbs`"),
        });
        for port in children(&device.join("ports")) {
            findings.extend(check_port(root, &format!("{name} port {}", file_name(&port)), &port));
        }
    }
    findings
}

fn check_node(root: &Path, subject: &str, node: &str, module: &str) -> Finding {
    let path = root.join("dev/infiniband").join(node);
    let shown = path.display();
    match access(&path, Access::READ_OK | Access::WRITE_OK) {
        Ok(()) => Finding::ok(subject, format!("this user may open {shown}")),
        Err(Errno::NOENT) => {
            let fix = format!("run `modprobe {module}`; in a container, pass /dev/infiniband in");
            Finding::problem(subject, format!("{shown} is missing"), fix)
        }
        Err(_) => {
            let fix = format!("run `chmod a+rw {shown}`; rdma-core's udev rules do that at each boot");
            Finding::problem(subject, format!("no permission to read and write {shown}"), fix)
        }
    }
}

fn check_port(root: &Path, subject: &str, port: &Path) -> Vec<Finding> {
    let link_layer = read(port, "link_layer");
    let is_ethernet = link_layer == "Ethernet";
    let gids: Vec<(String, Ipv6Addr)> = children(&port.join("gids"))
        .iter()
        .filter_map(|path| Some((file_name(path), fs::read_to_string(path).ok()?.trim().parse().ok()?)))
        // An unused entry has no interface part.
        .filter(|(_, gid): &(_, Ipv6Addr)| gid.to_bits() as u64 != 0)
        .collect();
    // Only RoCE names an interface. Soft-RoCE does so even while it has no GID.
    let interface =
        gids.iter().map(|(index, _)| read(&port.join("gid_attrs/ndevs"), index)).chain([read(port, "../../parent")]);
    let interface = interface.into_iter().find(|name| !name.is_empty());
    let shown = interface.as_deref().unwrap_or("INTERFACE");

    // It reads like `4: ACTIVE`.
    let state = read(port, "state");
    let (what, fix) = match state.rsplit(' ').next().unwrap_or_default() {
        "ACTIVE" => {
            let mut findings = vec![Finding::ok(subject, format!("active, on {link_layer}"))];
            findings.push(check_gids(subject, &gids, interface.is_some().then_some(shown)));
            findings.extend(interface.and_then(|interface| check_mtu(root, subject, &interface)));
            return findings;
        }
        "INIT" | "ARMED" => {
            ("the link is up, and no subnet manager has activated it", "start one, such as opensm".into())
        }
        _ if is_ethernet => ("the link is down", format!("check the cable, and run `ip link set {shown} up`")),
        _ => ("the link is down", "check the cable and the switch's port".into()),
    };
    vec![Finding::problem(subject, what, fix)]
}

fn check_gids(subject: &str, gids: &[(String, Ipv6Addr)], roce_interface: Option<&str>) -> Finding {
    let mut shown: Vec<_> = gids.iter().map(|(_, gid)| gid.to_canonical().to_string()).collect();
    shown.dedup();
    let fix = format!("run `ip address add ADDRESS/PREFIX dev {}`", roce_interface.unwrap_or("INTERFACE"));
    if gids.is_empty() {
        Finding::problem(subject, "it has no GID", fix)
    } else if roce_interface.is_some() && gids.iter().all(|(_, gid)| gid.is_unicast_link_local()) {
        Finding::note(
            subject,
            format!("its only GIDs are link-local, which no router passes: {}", shown.join(", ")),
            fix,
        )
    } else {
        Finding::ok(subject, format!("GIDs {}", shown.join(", ")))
    }
}

fn check_mtu(root: &Path, subject: &str, interface: &str) -> Option<Finding> {
    let link_mtu: u32 = read(&root.join("sys/class/net").join(interface), "mtu").parse().ok()?;
    let fix = format!("run `ip link set {interface} mtu 1500`, or 4200 if the whole path carries that");
    Some(match [4096, 2048, 1024, 512, 256].into_iter().find(|mtu| mtu + ROCE_HEADERS <= link_mtu) {
        Some(mtu @ USUAL_ROCE_MTU..) => Finding::ok(subject, format!("RDMA MTU {mtu}, from {interface}'s {link_mtu}")),
        Some(mtu) => Finding::note(subject, format!("{interface}'s MTU of {link_mtu} leaves RDMA only {mtu}"), fix),
        None => Finding::problem(subject, format!("{interface}'s MTU of {link_mtu} is too small for RDMA"), fix),
    })
}

/// What is in a folder, with numbered names in their order. A folder that cannot be read is empty.
fn children(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    paths.sort_by_key(|path| (path.as_os_str().len(), path.clone()));
    paths
}

fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

fn read(folder: &Path, attribute: &str) -> String {
    fs::read_to_string(folder.join(attribute)).unwrap_or_default().trim().into()
}

#[cfg(test)]
mod tests {
    use super::super::finding::Level;
    use super::*;

    const PORT: &str = "sys/class/infiniband/card0/ports/1";

    /// The findings other than `ok` for a healthy RoCE host with some files changed, or with `None` left out.
    fn complaints(changes: &[(&str, Option<&str>)]) -> Vec<(Level, String)> {
        let healthy = [
            ("dev/infiniband/rdma_cm", ""),
            ("dev/infiniband/uverbs0", ""),
            ("sys/class/infiniband_verbs/uverbs0/ibdev", "card0\n"),
            ("sys/class/net/eth7/mtu", "1500\n"),
            ("PORT/state", "4: ACTIVE\n"),
            ("PORT/link_layer", "Ethernet\n"),
            ("PORT/gids/0", "fe80:0000:0000:0000:5054:00ff:fe00:0001\n"),
            ("PORT/gids/1", "0000:0000:0000:0000:0000:ffff:c000:0201\n"),
            ("PORT/gids/2", "fe80:0000:0000:0000:0000:0000:0000:0000\n"),
            ("PORT/gid_attrs/ndevs/0", "eth7\n"),
        ];
        let root = tempfile::tempdir().unwrap();
        for (file, text) in healthy {
            let change = changes.iter().find(|(changed, _)| *changed == file);
            let Some(text) = change.map_or(Some(text), |(_, text)| *text) else { continue };
            let path = root.path().join(file.replace("PORT", PORT));
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        let findings = check_devices(root.path()).into_iter().filter(|finding| finding.level != Level::Ok);
        findings.map(|finding| (finding.level, finding.to_string())).collect()
    }

    #[track_caller]
    fn assert_one(changes: &[(&str, Option<&str>)], level: Level, words: &str) {
        let found = complaints(changes);
        assert!(matches!(&found[..], [(only, text)] if *only == level && text.contains(words)), "{found:?}");
    }

    #[test]
    fn each_fault_of_a_device_is_named_with_its_fix() {
        assert_eq!(complaints(&[]), []);
        assert_one(&[("dev/infiniband/rdma_cm", None)], Level::Problem, "modprobe rdma_ucm");
        assert_one(&[("dev/infiniband/uverbs0", None)], Level::Problem, "uverbs0 is missing");
        assert_one(&[("sys/class/infiniband_verbs/uverbs0/ibdev", None)], Level::Problem, "modprobe ib_uverbs");
        assert_one(&[("PORT/state", Some("1: DOWN"))], Level::Problem, "ip link set eth7 up");
        assert_one(&[("PORT/state", Some("2: INIT"))], Level::Problem, "subnet manager");
        assert_one(&[("PORT/gids/1", None)], Level::Note, "link-local");
        assert_one(&[("PORT/gids/0", None), ("PORT/gids/1", None)], Level::Problem, "no GID");
        assert_one(&[("sys/class/net/eth7/mtu", Some("1000"))], Level::Note, "only 512");
        assert_one(&[("sys/class/net/eth7/mtu", Some("300"))], Level::Problem, "too small");
    }

    #[test]
    fn only_a_small_locked_memory_limit_is_a_problem() {
        let levels = [Some(64 << 10), Some(8 << 20), None].map(|limit| check_locked_memory(limit).level);
        assert_eq!(levels, [Level::Problem, Level::Note, Level::Ok]);
    }
}
