//! An error names the limit that was hit, when others that give the same error number are set too.
//!
//! Limits belong to the whole process, so the cases run one at a time on the main thread.

#[cfg(not(target_os = "linux"))]
fn main() {}

#[cfg(target_os = "linux")]
fn main() -> std::process::ExitCode {
    linux::main()
}

#[cfg(target_os = "linux")]
mod linux {
    use std::ffi::c_void;
    use std::process::ExitCode;

    use dat_core::Error;
    use dat_core::provider::{Poller, heap_memory};
    use libtest_mimic::{Arguments, Trial};
    use rustix::io::Errno;
    use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};
    use rustix::process::{Resource, Rlimit, Uid, getrlimit, getuid, setrlimit};

    const GIB: u64 = 1 << 30;
    /// A limit on bytes that no case comes near.
    const AMPLE: u64 = 1 << 46;

    fn under<T>(limits: &[(Resource, u64)], action: impl FnOnce() -> T) -> T {
        let Some((&(resource, limit), others)) = limits.split_first() else { return action() };
        let before = getrlimit(resource);
        setrlimit(resource, Rlimit { current: Some(limit), ..before }).unwrap();
        let result = under(others, action);
        setrlimit(resource, before).unwrap();
        result
    }

    #[track_caller]
    fn blames(error: Error, words: &[&str]) {
        assert!(matches!(error, Error::Exhausted { .. }), "{error:?}");
        assert!(words.iter().all(|word| error.to_string().contains(word)), "`{error}` lacks one of {words:?}");
    }

    fn allocate(len: u64) -> Error {
        heap_memory(len as usize).err().expect("the allocation succeeded")
    }

    fn map(len: u64, rights: ProtFlags, sharing: MapFlags) -> Result<*mut c_void, Error> {
        // SAFETY: the kernel picks the address, so nothing is replaced.
        unsafe { mmap_anonymous(std::ptr::null_mut(), len as usize, rights, sharing) }
            .map_err(|error| Error::os("mmap", error))
    }

    fn start_thread() -> Error {
        Poller::new().unwrap().spawn("refused", |_| None).expect_err("the thread started")
    }

    fn max_map_count() -> usize {
        std::fs::read_to_string("/proc/sys/vm/max_map_count").unwrap().trim().parse().unwrap()
    }

    fn address_space() {
        let limits = [(Resource::As, GIB), (Resource::Data, AMPLE)];
        blames(under(&limits, || allocate(2 * GIB)), &["ulimit -v", "limit of 1073741824"]);
        // The lower limit does not apply to a shared mapping.
        let limits = [(Resource::As, GIB), (Resource::Data, GIB / 2)];
        blames(under(&limits, || map(2 * GIB, ProtFlags::WRITE, MapFlags::SHARED).unwrap_err()), &["ulimit -v"]);
    }

    fn data_size() {
        let limits = [(Resource::As, AMPLE), (Resource::Data, GIB)];
        blames(under(&limits, || allocate(2 * GIB)), &["ulimit -d", "limit of 1073741824"]);
        blames(under(&[(Resource::Data, 4096)], start_thread), &["ulimit -d"]);
    }

    fn real_memory() {
        // No address space is this large, whatever the system's rule for overcommitting.
        blames(under(&[(Resource::As, 1 << 62)], || allocate(1 << 60)), &["out of memory", "its memory and swap"]);
        blames(under(&[(Resource::As, AMPLE)], || Error::os("ibv_create_qp", Errno::NOMEM)), &["system"]);
    }

    fn mappings() {
        let mut pages = Vec::with_capacity(max_map_count() + 2);
        let errors = under(&[(Resource::As, AMPLE)], || {
            // Neighbours with different rights are not merged.
            let mut rights = [ProtFlags::READ, ProtFlags::empty()].into_iter().cycle();
            loop {
                match map(1, rights.next().unwrap(), MapFlags::PRIVATE) {
                    Ok(page) => pages.push(page),
                    Err(error) => break [error, start_thread()],
                }
            }
        });
        // SAFETY: nothing refers to these pages.
        pages.into_iter().for_each(|page| unsafe { munmap(page, 1) }.unwrap());
        for error in errors {
            blames(error, &["vm.max_map_count", &format!("limit of {}", max_map_count())]);
        }
    }

    fn threads() {
        let unprivileged = || {
            // The limit does not apply to root.
            if getuid().is_root() {
                rustix::thread::set_thread_uid(Uid::from_raw(65_534)).unwrap();
            }
            under(&[(Resource::Nproc, 1)], start_thread)
        };
        blames(std::thread::spawn(unprivileged).join().unwrap(), &["ulimit -u", "limit of 1;"]);
    }

    /// Reaching these would take from other processes.
    fn limits_of_the_system_and_the_user() {
        blames(Error::os("socket", Errno::NFILE), &["fs.file-max"]);
        blames(Error::os("sendmsg", Errno::TOOMANYREFS), &["in flight", "ulimit -n"]);
        blames(under(&[(Resource::Memlock, 0)], || Error::os("mmap", Errno::AGAIN)), &["ulimit -l"]);
        for error in [Errno::NOSPC, Errno::AGAIN] {
            assert!(matches!(Error::os("write", error), Error::Os { .. }), "{error} blames a limit that was not hit");
        }
    }

    pub fn main() -> ExitCode {
        let trial = |name: &str, case: fn()| {
            Trial::test(name, move || {
                case();
                Ok(())
            })
        };
        let is_only_root = getuid().is_root()
            && std::fs::read_to_string("/proc/self/uid_map").unwrap().split_whitespace().skip(2).eq(["1"]);
        let trials = vec![
            trial("address_space", address_space),
            trial("data_size", data_size),
            trial("real_memory", real_memory),
            trial("mappings_if_there_are_at_most_two_million", mappings).with_ignored_flag(max_map_count() > 1 << 21),
            trial("limits_of_the_system_and_the_user", limits_of_the_system_and_the_user),
            // It comes last, since the C library keeps a finished thread's stack for the next.
            trial("threads_if_there_is_a_user_besides_root", threads).with_ignored_flag(is_only_root),
        ];
        libtest_mimic::run(&Arguments { test_threads: Some(1), ..Arguments::from_args() }, trials).exit_code()
    }
}
