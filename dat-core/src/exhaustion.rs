//! Finds out which of Linux's limits made a call fail. One error number stands for several, so it looks at what the
//! process and the system are using. The process may be out of memory or mappings, so it allocates little.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::path::Path;

use rustix::event::{EventfdFlags, epoll, eventfd};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use crate::error::Demand;

/// What ran out, and the words that follow "the call failed".
type Shortage = (&'static str, String);

/// More than a thread's stack, or anything that a library allocates for itself in one call.
const INCIDENTAL_BYTES: u64 = 16 << 20;
/// One call can need several mappings, and gives up those that it got when it fails.
const INCIDENTAL_MAPPINGS: u64 = 8;

pub(crate) fn diagnose(call: &str, demand: Demand, error: &io::Error) -> Option<Shortage> {
    let out_of_memory = (error.kind() == io::ErrorKind::OutOfMemory).then_some(Errno::NOMEM);
    match (Errno::from_io_error(error).or(out_of_memory)?, demand) {
        (Errno::MFILE, _) => own_limit("file descriptors", "open-files", Resource::Nofile, 'n'),
        (Errno::NFILE, _) => Some(system_limit("the system's open files", "fs.file-max")),
        // The kernel lets a user have as many descriptors in sockets' queues as one process may have open.
        (Errno::TOOMANYREFS, _) => own_limit("descriptors in flight", "open-files", Resource::Nofile, 'n'),
        (Errno::FBIG, _) => own_limit("file size", "file-size", Resource::Fsize, 'f'),
        (Errno::NOSPC, _) if is_out_of_watches() => Some(system_limit("epoll watches", "fs.epoll.max_user_watches")),
        (Errno::AGAIN, Demand::Thread) => mappings().or_else(|| private_memory(INCIDENTAL_BYTES)).or_else(threads),
        // After `mlockall`, every new mapping is locked.
        (Errno::AGAIN, _) if call == "mmap" => own_limit("locked memory", "locked-memory", Resource::Memlock, 'l'),
        (Errno::NOMEM, _) => Some(
            mappings()
                .or_else(|| match demand {
                    Demand::Heap(len) => private_memory((len as u64).saturating_add(INCIDENTAL_BYTES)),
                    // A shared mapping is not data, and takes no memory until it is touched.
                    _ if call == "mmap" => address_space(),
                    _ => private_memory(INCIDENTAL_BYTES),
                })
                .unwrap_or_else(real_memory),
        ),
        _ => None,
    }
}

/// `None` if the process has no such limit, which then is not the cause.
fn own_limit(resource: &'static str, name: &str, limit: Resource, option: char) -> Option<Shortage> {
    let limit = getrlimit(limit).current?;
    Some((resource, format!("under the {name} limit of {limit}; raise it with `ulimit -{option}`")))
}

fn system_limit(resource: &'static str, name: &str) -> Shortage {
    let value = setting(name).map(|value| format!(" of {value}")).unwrap_or_default();
    (resource, format!("under the system's limit{value}; raise it with `sysctl {name}`"))
}

fn setting(name: &str) -> Option<u64> {
    number_in(Path::new("/proc/sys").join(name.replace('.', "/")))
}

fn number_in(file: impl AsRef<Path>) -> Option<u64> {
    fs::read_to_string(file).ok()?.trim().parse().ok()
}

/// A size from a file whose lines read `Name: 123 kB`, in bytes.
fn size_in(file: &str, name: &str) -> Option<u64> {
    let text = fs::read_to_string(file).ok()?;
    let line = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))?;
    Some(line.split_whitespace().next()?.parse::<u64>().ok()? * 1024)
}

/// The kernel does not say how many watches a user has, so this asks for one more.
fn is_out_of_watches() -> bool {
    let watch = || {
        let (poller, source) = (epoll::create(epoll::CreateFlags::CLOEXEC)?, eventfd(0, EventfdFlags::CLOEXEC)?);
        epoll::add(&poller, &source, epoll::EventData::new_u64(0), epoll::EventFlags::IN)
    };
    watch() == Err(Errno::NOSPC)
}

fn mappings() -> Option<Shortage> {
    const SETTING: &str = "vm.max_map_count";
    let limit = setting(SETTING)?;
    let used = BufReader::new(File::open("/proc/self/maps").ok()?).split(b'\n').map_while(Result::ok).count() as u64;
    (used + INCIDENTAL_MAPPINGS >= limit).then(|| system_limit("memory mappings", SETTING))
}

fn address_space() -> Option<Shortage> {
    own_limit("memory", "address-space", Resource::As, 'v')
}

/// The tighter of the process's two limits on memory, if that leaves less than `wanted` bytes.
fn private_memory(wanted: u64) -> Option<Shortage> {
    let room = |limit, used| {
        let used = || size_in("/proc/self/status", used).unwrap_or(0);
        getrlimit(limit).current.map_or(u64::MAX, |limit| limit.saturating_sub(used()))
    };
    let (space, data) = (room(Resource::As, "VmSize"), room(Resource::Data, "VmData"));
    match space.min(data) {
        least if least >= wanted => None,
        least if least == space => address_space(),
        _ => own_limit("memory", "data-size", Resource::Data, 'd'),
    }
}

fn real_memory() -> Shortage {
    let size = |name| size_in("/proc/meminfo", name);
    let detail = match (setting("vm.overcommit_memory"), size("CommitLimit"), size("MemAvailable")) {
        (Some(2), Some(limit), _) => {
            format!("under the system's commit limit of {limit}; add swap, or raise `sysctl vm.overcommit_ratio`")
        }
        (.., Some(free)) => {
            format!("with {free} bytes available in the system; ask for less, add memory, or check the device's limits")
        }
        _ => "for lack of it in the system or the device; ask for less, or add memory".into(),
    };
    ("memory", detail)
}

fn threads() -> Option<Shortage> {
    if let Some((group, limit)) = full_control_group() {
        let detail = format!("under the limit of {limit} in the cgroup {group}; raise its `pids.max`, or TasksMax");
        return Some(("threads", detail));
    }
    // The fourth field is the system's running and existing threads, such as `2/345`.
    let load = fs::read_to_string("/proc/loadavg").ok()?;
    let existing: u64 = load.split(['/', ' ']).nth(4)?.parse().ok()?;
    // Process ids start again from 300 when they wrap around.
    for (name, reserved) in [("kernel.threads-max", 0), ("kernel.pid_max", 300)] {
        if setting(name).is_some_and(|limit| existing + reserved >= limit) {
            return Some(system_limit("threads", name));
        }
    }
    getrlimit(Resource::Nproc).current.filter(|limit| *limit <= existing)?;
    own_limit("threads", "user-processes", Resource::Nproc, 'u')
}

/// Where a controller's cgroups are mounted, and the process's own among them.
fn control_group(controller: &str) -> Option<(String, String)> {
    let (groups, tag) = (fs::read_to_string("/proc/self/cgroup").ok()?, format!(":{controller}:"));
    if let Some((_, own)) = groups.lines().find_map(|line| line.split_once(&tag)) {
        return Some((format!("/sys/fs/cgroup/{controller}"), own.into()));
    }
    groups.lines().find_map(|line| Some(("/sys/fs/cgroup".into(), line.strip_prefix("0::")?.into())))
}

/// The process's cgroup, or one above it, that has as many threads as it may.
fn full_control_group() -> Option<(String, u64)> {
    let (root, own) = control_group("pids")?;
    Path::new(&own).ancestors().find_map(|group| {
        let read = |file| number_in(format!("{root}{}/{file}", group.display()));
        let limit = read("pids.max")?;
        (read("pids.current")? >= limit).then(|| (group.display().to_string(), limit))
    })
}

/// The limit that `len` bytes exceed by themselves, if any. The kernel grants such a mapping if it is shared, if it
/// overcommits, or if only a cgroup stands in the way, and kills the process when the pages are used.
pub(crate) fn impossible_allocation(len: u64) -> Option<String> {
    if len <= INCIDENTAL_BYTES {
        return None;
    }
    // SAFETY: zeros are a valid `sysinfo`, and the call writes only to that.
    let system = unsafe {
        let mut system: libc::sysinfo = std::mem::zeroed();
        (libc::sysinfo(&mut system) == 0).then_some(system)
    }?;
    let [memory, swap] =
        [system.totalram, system.totalswap].map(|units| units as usize as u64 * u64::from(system.mem_unit));
    if len > memory + swap {
        return Some(format!("the host's limit of {}, its memory and swap; ask for less", memory + swap));
    }
    let (root, own) = control_group("memory")?;
    let (group, limit) = tightest_memory_group(&root, &own, swap).filter(|(_, limit)| len > *limit)?;
    Some(format!("the limit of {limit} in the cgroup {group}; ask for less, or raise its `memory.max`"))
}

/// The cgroup, from `own` upwards, that allows the least memory and swap together.
fn tightest_memory_group(root: &str, own: &str, host_swap: u64) -> Option<(String, u64)> {
    let limits = Path::new(own).ancestors().filter_map(|group| {
        let read = |file| number_in(format!("{root}{}/{file}", group.display()));
        let memory = read("memory.max").or_else(|| read("memory.limit_in_bytes"))?;
        let swap = read("memory.swap.max").map_or(host_swap, |swap| swap.min(host_swap));
        Some((group.display().to_string(), memory.saturating_add(swap)))
    });
    limits.min_by_key(|(_, limit)| *limit)
}

#[test]
fn the_tightest_cgroup_counts_with_the_swap_that_it_may_use() {
    let root = tempfile::tempdir().unwrap();
    fs::create_dir_all(root.path().join("pod/job")).unwrap();
    let set = |file, text| fs::write(root.path().join(file), text).unwrap();
    let tightest = || tightest_memory_group(root.path().to_str().unwrap(), "/pod/job", 50);
    set("pod/job/memory.max", "max\n");
    assert_eq!(tightest(), None);
    set("pod/memory.max", "1000\n");
    assert_eq!(tightest(), Some(("/pod".into(), 1050)));
    set("pod/job/memory.max", "1010\n");
    set("pod/job/memory.swap.max", "0\n");
    assert_eq!(tightest(), Some(("/pod/job".into(), 1010)));
}
