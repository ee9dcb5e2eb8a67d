//! The library is a good guest in its process.

use std::process::Command;

use dat_core::Close;

use crate::rig::{Outcome, Pair, count, in_child, open};

pub fn the_last_close_leaves_no_thread_or_descriptor() -> Outcome {
    let before = (count("fd")?, count("task")?);
    for _ in 0..2 {
        let (first, second) = (open("eth0")?, open("eth0")?);
        assert_eq!(count("task")?, before.1 + 1, "all adapters share one thread");
        drop(first);
        let pair = Pair::connect(&second)?;
        pair.exchange(100)?;
        second.close(Close::Abrupt)?;
        assert_eq!(count("fd")?, before.0);
        // A thread that has been joined stays listed for a moment.
        let settled = (0..100).any(|_| {
            std::thread::sleep(std::time::Duration::from_millis(20));
            count("task").is_ok_and(|threads| threads == before.1)
        });
        assert!(settled, "a thread is left");
    }
    Ok(())
}

pub fn descriptors_close_on_exec() -> Outcome {
    let inherited = || Command::new("ls").arg("/proc/self/fd").output().map(|output| output.stdout);
    let before = inherited()?;
    let _pair = Pair::connect(&open("eth0")?)?;
    assert_eq!(inherited()?, before);
    Ok(())
}

pub fn a_forked_child_leaves_its_parent_alone() -> Outcome {
    let adapter = open("eth0")?;
    let mut pair = Some(Pair::connect(&adapter)?);
    in_child(|| {
        pair.take();
        adapter.close(Close::Abrupt)?;
        Pair::connect(&open("eth0")?)?.exchange(5000)
    })?;
    pair.ok_or("the parent keeps its pair")?.exchange(5000)?;
    Pair::connect(&adapter)?.exchange(5000)
}
