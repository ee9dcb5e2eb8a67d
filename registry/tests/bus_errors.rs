//! The handler that `Agent::map` installs hides no fault of the program's own.
#![cfg(target_os = "linux")]

use udapl::Access;
use udapl::bulk::{Agent, Options};

#[test]
fn the_programs_own_access_past_the_end_of_a_file_still_raises_sigbus() {
    let file = tempfile::tempfile().unwrap();
    file.set_len(1 << 20).unwrap();
    let memory = Agent::new(Options::default()).unwrap().map(&file, Access::empty()).unwrap();
    file.set_len(0).unwrap();
    let mut status = 0;
    // SAFETY: the child makes only system calls, and reads a byte of a mapping that it has.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::prctl(libc::PR_SET_DUMPABLE, 0);
            libc::_exit(memory.as_ptr().read_volatile().into());
        }
        assert_eq!(libc::waitpid(child, &mut status, 0), child);
    }
    assert!(libc::WIFSIGNALED(status) && libc::WTERMSIG(status) == libc::SIGBUS, "the status was {status:#x}");
}
