//! What only a real device shows of the data path.

use dat_core::{Access, DtoStatus, Event, PostFlags};

use crate::rig::{Outcome, Pair, TIME_LIMIT, in_child, open, shell};

fn with_variables(variables: &[(&str, &str)], body: impl FnOnce() -> Outcome) -> Outcome {
    in_child(|| {
        // SAFETY: a forked child has one thread.
        variables.iter().for_each(|(name, value)| unsafe { std::env::set_var(name, value) });
        body()
    })
}

pub fn ipv6_addresses_connect() -> Outcome {
    shell("ip address add 2001:db8::1/64 dev eth0 nodad; ip address add fe80::77/64 dev eth0 nodad; sleep 0.5")?;
    for address in ["2001:db8::1", "fe80::77"] {
        let adapter = open(address)?;
        assert!(adapter.address().to_string().starts_with(address));
        Pair::connect(&adapter)?.exchange(5000)?;
    }
    Ok(())
}

pub fn every_size_around_the_inline_limit_arrives() -> Outcome {
    // The last is more than the device takes.
    ["0", "64", "4096"].into_iter().try_for_each(|limit| {
        with_variables(&[("DAPL_MAX_INLINE", limit)], || {
            let pair = Pair::connect(&open("eth0")?)?;
            [1, 63, 64, 65, 511, 512, 513, 4096].into_iter().try_for_each(|len| pair.exchange(len))
        })
    })
}

pub fn variables_out_of_range_are_clamped() -> Outcome {
    let variables = [
        ("DAPL_ACK_RETRY", "10"),
        ("DAPL_ACK_TIMER", "0x40"),
        ("DAPL_RNR_RETRY", "99"),
        ("DAPL_RNR_TIMER", "-1"),
        ("DAPL_CM_TOS", "300"),
        ("DAPL_CM_ARP_TIMEOUT_MS", "soon"),
        ("DAPL_WR_MAX", "20"),
    ];
    with_variables(&variables, || {
        let adapter = open("eth0")?;
        assert_eq!(adapter.attributes().limits.max_depth, 20);
        Pair::connect(&adapter)?.exchange(5000)
    })
}

/// Past the 256 keys that one window has.
pub fn a_window_can_be_bound_again_and_again() -> Outcome {
    let Pair { client, server } = Pair::connect(&open("eth0")?)?;
    let memory = server.zone.expose(4096, Access::LOCAL_WRITE)?;
    let window = server.zone.create_window()?;
    let write = |target, value: u64| -> Outcome<_> {
        client.endpoint.post_write(client.zone.buffer_from(&value.to_ne_bytes())?, target, 0)?;
        Ok(client.next_completion()?.result)
    };
    let mut targets = Vec::new();
    for turn in 0..260 {
        let binding = memory.binding(8 * turn, 8, Access::REMOTE_WRITE)?;
        targets.push(server.endpoint.bind(&window, &binding, 0, PostFlags::empty())?);
        let Event::Bound(bound) = server.queue.wait(TIME_LIMIT)? else {
            return Err("the bind did not complete".into());
        };
        bound.result?;
        if turn % 43 == 0 {
            write(targets[turn], turn as u64 + 1)??;
            assert_eq!(memory.load(8 * turn)?, turn as u64 + 1);
        }
    }
    assert_eq!(write(targets[258], 1)?, Err(DtoStatus::RemoteAccess));
    Ok(())
}
