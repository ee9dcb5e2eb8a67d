//! Processes in user and PID namespaces that share one network namespace. Each is this program, started again with a role.

#[cfg(target_os = "linux")]
fn main() -> std::process::ExitCode {
    linux::main()
}

#[cfg(not(target_os = "linux"))]
fn main() {}

#[cfg(target_os = "linux")]
mod linux {
    use std::io::{self, BufRead, BufReader};
    use std::process::{Child, ChildStdout, Command, ExitCode, Stdio};
    use std::time::Duration;
    use std::{env, fs};

    use dat_core::{Adapter, AdapterOptions, EndpointConfig, Event};
    use libtest_mimic::{Arguments, Trial};
    use rustix::process::{DumpableBehavior, Signal, Uid, set_dumpable_behavior, set_parent_process_death_signal};
    use rustix::thread::{UnshareFlags, set_thread_uid, unshare_unsafe};

    const QUALIFIER: u64 = 7000;
    const OVERFLOW: &str = "overflow";
    /// Stands for a container that has its own PID namespace, and the host's users.
    const OWN_PIDS: &str = "own-pids";

    /// A user, and the uid that it has in a container, or `host`.
    type Who = (u32, &'static str);

    fn unshare(flags: UnshareFlags) -> io::Result<()> {
        // SAFETY: the descriptor table is never unshared, so every descriptor stays valid on every thread.
        Ok(unsafe { unshare_unsafe(flags) }?)
    }

    fn assume(role: &str, user: u32, inside: &str) -> io::Result<()> {
        if inside == OWN_PIDS {
            // Only a child enters the namespace.
            unshare(UnshareFlags::NEWPID)?;
            std::process::exit(command(role, (user, "host")).status()?.code().unwrap_or(1));
        }
        set_thread_uid(Uid::from_raw(user))?;
        set_parent_process_death_signal(Some(Signal::KILL))?;
        if inside == "host" {
            return Ok(());
        }
        let overflow = fs::read_to_string("/proc/sys/kernel/overflowuid")?;
        // Without this, the process's files in /proc would still belong to root.
        set_dumpable_behavior(DumpableBehavior::Dumpable)?;
        unshare(UnshareFlags::NEWUSER)?;
        fs::write("/proc/self/uid_map", format!("{} {user} 1", inside.replace(OVERFLOW, overflow.trim())))
    }

    /// Prints a line for each outcome. A listener answers until it is killed.
    fn play(role: &str) -> Result<(), Box<dyn std::error::Error>> {
        let adapter = Adapter::from_provider("shm", &AdapterOptions::default(), |it| udapl_provider_shm::open("", it))?;
        let (zone, queue) = (adapter.create_zone()?, adapter.create_queue(16)?);
        let endpoint = adapter.create_endpoint(&EndpointConfig::new(&zone, &queue))?;
        let _listener = (role == "listen").then(|| adapter.listen(QUALIFIER, &queue)).transpose()?;
        match role {
            "connect" | "connect-and-fork" => endpoint.connect(adapter.address(), QUALIFIER, &[], None)?,
            _ => println!("ready"),
        }
        loop {
            match queue.wait(Some(Duration::from_secs(30)))? {
                Event::Request(request) => request.accept(&endpoint, &[])?,
                Event::Connection(event) => {
                    if role == "connect-and-fork" {
                        fork_idle_child();
                    }
                    println!("{:?} {}", event.change, event.cause);
                }
                _ => {}
            }
        }
    }

    /// The child keeps this process's sockets open until its standard input ends.
    fn fork_idle_child() {
        // SAFETY: the child makes only system calls, and reads into its own byte.
        unsafe {
            // Unlike `fork`, this runs no handlers, so the child keeps the socket.
            if libc::syscall(libc::SYS_clone, libc::SIGCHLD, 0, 0, 0, 0) == 0 {
                libc::read(libc::STDIN_FILENO, [0u8].as_mut_ptr().cast(), 1);
                libc::_exit(0);
            }
        }
    }

    struct Process(Child, BufReader<ChildStdout>);

    impl Process {
        fn line(&mut self) -> String {
            let mut line = String::new();
            self.1.read_line(&mut line).unwrap();
            line
        }
    }

    impl Drop for Process {
        fn drop(&mut self) {
            let _ = (self.0.kill(), self.0.wait());
        }
    }

    fn command(role: &str, (user, inside): Who) -> Command {
        let mut command = Command::new(env::current_exe().unwrap());
        command.args(["--role", role, &user.to_string(), inside]);
        command
    }

    /// Returns the process with its first line.
    fn start(role: &str, who: Who) -> (Process, String) {
        let mut child = command(role, who).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let output = BufReader::new(child.stdout.take().unwrap());
        let mut process = Process(child, output);
        let line = process.line();
        (process, line)
    }

    #[track_caller]
    fn expect(role: &str, who: Who, outcome: &str) -> Process {
        let (process, line) = start(role, who);
        assert!(line.contains(outcome), "{role} as {who:?} gave `{line}`, not `{outcome}`");
        process
    }

    fn one_users_host_process_and_containers_find_each_other() {
        for pair in [["host", "0"], ["0", "host"], ["0", "5"]] {
            let _listener = expect("listen", (1000, pair[0]), "ready");
            expect("connect", (1000, pair[1]), "Established");
        }
    }

    fn each_user_has_the_name_that_it_has_on_the_host() {
        let _listeners = [(1000, "0"), (1001, "0"), (1002, "host")].map(|who| expect("listen", who, "ready"));
        let sockets = fs::read_to_string("/proc/thread-self/net/unix").unwrap();
        (1000..=1002).for_each(|user| assert!(sockets.contains(&format!("@udapl-shm/{user}/{QUALIFIER}\n"))));
        expect("connect", (1003, "0"), "NonPeerRejected");
    }

    fn an_unmapped_user_is_not_taken_for_the_overflow_user() {
        use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketType};
        // Root takes the user's name, and reads as the overflow uid in the container.
        let impostor = net::socket(AddressFamily::UNIX, SocketType::SEQPACKET, None).unwrap();
        let name = SocketAddrUnix::new_abstract_name(format!("udapl-shm/1000/{QUALIFIER}").as_bytes()).unwrap();
        net::bind(&impostor, &name).and_then(|()| net::listen(&impostor, 1)).unwrap();
        expect("connect", (1000, OVERFLOW), "may be any user");

        let nobody = fs::read_to_string("/proc/sys/kernel/overflowuid").unwrap().trim().parse().unwrap();
        let _listener = expect("listen", (nobody, "host"), "ready");
        expect("connect", (nobody, "host"), "Established");
    }

    /// Silence would end the connection too, but as `Broken`, after the dead-peer time.
    fn a_killed_peer_is_seen_from_another_pid_namespace_although_its_child_keeps_the_socket() {
        let mut listener = expect("listen", (1000, OWN_PIDS), "ready");
        let mut peer = expect("connect-and-fork", (1000, "host"), "Established");
        assert!(listener.line().starts_with("Established"));
        peer.0.kill().unwrap();
        assert!(listener.line().starts_with("Disconnected"));
    }

    pub fn main() -> ExitCode {
        if let [_, flag, role, user, inside] = &Vec::from_iter(env::args())[..]
            && flag == "--role"
        {
            match assume(role, user.parse().unwrap(), inside) {
                Err(error) => println!("cannot become another user in a user namespace: {error}"),
                Ok(()) if role == "probe" => {}
                Ok(()) => play(role).unwrap_or_else(|error| println!("{error}")),
            }
            return ExitCode::SUCCESS;
        }
        let obstacle = match unshare(UnshareFlags::NEWNET) {
            Err(error) => format!("cannot make a network namespace: {error}"),
            Ok(()) => start("probe", (1000, "0")).1,
        };
        if !obstacle.is_empty() {
            eprintln!("skipping the container tests: {}", obstacle.trim());
        }
        let cases: [(_, fn()); 4] = [
            ("one_user_is_found", one_users_host_process_and_containers_find_each_other),
            ("users_do_not_collide", each_user_has_the_name_that_it_has_on_the_host),
            ("unmapped_users_are_refused", an_unmapped_user_is_not_taken_for_the_overflow_user),
            ("a_death_is_seen", a_killed_peer_is_seen_from_another_pid_namespace_although_its_child_keeps_the_socket),
        ];
        let trials = cases.map(|(name, case)| {
            let run = move || unshare(UnshareFlags::NEWNET).map(|()| case()).map_err(Into::into);
            Trial::test(name, run).with_ignored_flag(!obstacle.is_empty())
        });
        // A process that is being started holds copies of the other cases' sockets.
        let arguments = Arguments { test_threads: Some(1), ..Arguments::from_args() };
        libtest_mimic::run(&arguments, trials.into()).exit_code()
    }
}
