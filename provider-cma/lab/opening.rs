//! Each reason that an open or a registration fails has its own error.

use dat_core::{Error, OpenError};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::rig::{Outcome, Pair, count, in_child, open, shell};

fn become_nobody() {
    // SAFETY: the call has no precondition.
    assert_eq!(unsafe { libc::setuid(65_534) }, 0);
}

fn limit(resource: Resource, current: u64) -> Outcome {
    Ok(setrlimit(resource, Rlimit { current: Some(current), ..getrlimit(resource) })?)
}

pub fn each_bad_name_has_its_own_error() -> Outcome {
    shell("ip link add plain0 type dummy; ip address add 198.51.100.1/24 dev plain0")?;
    assert!(matches!(open("plain0"), Err(OpenError::PortDown { .. })));
    shell("ip link set plain0 up")?;
    for name in ["plain0", "198.51.100.1", "lo"] {
        let error = open(name).unwrap_err();
        assert!(matches!(error, OpenError::NoRdmaDevice { .. }), "{name}: {error}");
    }
    assert_eq!(udapl_provider_cma::discover(), ["eth0"]);
    shell("ip link delete plain0")?;
    assert!(matches!(open("plain0"), Err(OpenError::NoSuchInterface { .. })));
    for name in ["eth0", "eth0 0", "192.0.2.1", ""] {
        assert_eq!(open(name)?.address().to_string(), "192.0.2.1");
    }
    Ok(())
}

pub fn a_device_without_permission_is_named() -> Outcome {
    ["/dev/infiniband/uverbs0", "/dev/infiniband/rdma_cm"].into_iter().try_for_each(|node| {
        shell(&format!("chmod 600 {node}"))?;
        let outcome = in_child(|| {
            become_nobody();
            let error = open("eth0").unwrap_err();
            assert!(matches!(&error, OpenError::NoPermission { path } if path == node), "{error}");
            Ok(())
        });
        shell(&format!("chmod 666 {node}")).and(outcome)
    })
}

pub fn the_locked_memory_limit_is_named() -> Outcome {
    in_child(|| {
        limit(Resource::Memlock, 65_536)?;
        become_nobody();
        let pair = Pair::connect(&open("eth0")?)?;
        let error = pair.client.zone.buffer(1 << 20).unwrap_err();
        assert!(matches!(error, Error::LockedMemory { limit: 65_536, requested: 1_048_576.. }), "{error}");
        pair.exchange(100)
    })
}

/// Lets the open fail at each descriptor that it needs in turn.
pub fn the_descriptor_limit_is_named() -> Outcome {
    in_child(|| {
        let before = count("fd")?;
        for allowed in before - 1..before + 20 {
            limit(Resource::Nofile, allowed as u64)?;
            let opened = open("eth0");
            limit(Resource::Nofile, 1024)?;
            match opened {
                Ok(_) => return Ok(()),
                Err(OpenError::Other(Error::Exhausted { resource: "file descriptors", .. })) => {}
                Err(other) => return Err(format!("with {allowed} descriptors: {other}").into()),
            }
            assert_eq!(count("fd")?, before, "with {allowed} descriptors");
        }
        Err("20 descriptors were not enough".into())
    })
}
