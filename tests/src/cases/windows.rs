//! Memory windows: granting part of a region, and each way of revoking it.

use super::prelude::*;
use super::protection::{SIZE, Touch, allow, refuse};

pub(super) const CASES: &[Case] = &[
    pair!(the_send_after_a_bind_can_carry_its_key, MEM_3).needs(Abilities::WINDOWS),
    pair!(a_window_grants_only_its_range_and_rights, MEM_3, MEM_2).needs(Abilities::WINDOWS),
    pair!(an_unbind_revokes_the_key, MEM_3, OBJ_4).needs(Abilities::WINDOWS),
    pair!(a_new_bind_revokes_the_old_key, MEM_3).needs(Abilities::WINDOWS),
    pair!(freeing_a_window_revokes_its_key, MEM_3, OBJ_4).needs(Abilities::WINDOWS),
    pair!(a_send_can_revoke_the_key, MEM_3, OBJ_4).needs(Abilities::WINDOWS),
    pair!(a_bind_on_another_connection_revokes_the_old_key, MEM_3).needs(Abilities::WINDOWS),
    solo!(a_binding_ends_with_its_connection_whatever_is_flushed, MEM_3, OBJ_4).needs(Abilities::WINDOWS),
    solo!(a_bind_needs_a_connection_one_zone_and_a_range, MEM_3).needs(Abilities::WINDOWS),
];

const OFFSET: usize = 1024;
const LEN: usize = 512;

#[track_caller]
fn bound(link: &Link, window: &Window, cookie: u64) -> Outcome {
    match next_event(&link.requests, "the end of a bind")? {
        Event::Bound(done) => check_eq!((done.window.id, done.cookie, done.result), (window.id(), cookie, Ok(()))),
        other => fail!("expected the end of a bind, but got {other:?}"),
    }
    Ok(())
}

/// A window on memory that has no remote right of its own.
struct Grant {
    target: Target,
    window: Window,
    remote: RemoteMemory,
}

fn grant(rig: &Rig, link: &Link, kind: Kind, access: Access) -> Outcome<Grant> {
    let (target, window) = (rig.target(kind, SIZE, Access::empty())?, rig.keep(rig.zone.create_window()?));
    let remote = link.bind(&window, &target.binding(OFFSET, LEN, access)?, 1, PostFlags::empty())?;
    bound(link, &window, 1)?;
    check_eq!(window.bound(), Some((remote, access)));
    Ok(Grant { target, window, remote })
}

fn the_send_after_a_bind_can_carry_its_key(rig: &Rig) -> Outcome {
    let link = rig.connect()?;
    for kind in Kind::BOTH {
        if rig.is_active() {
            rig.post_receives(&link, 0..1)?;
            let remote = RemoteMemory::from_bytes(&link.received(0)?.buffers[0])?;
            link.post_write(rig.message(1, LEN)?, remote, 0)?;
            link.post_read(rig.buffer(LEN)?, remote, 1)?;
            link.sent(0)?;
            same_bytes(&link.sent(1)?.buffers[0], &pattern(1, LEN))?;
            rig.meet()?;
        } else {
            let (target, window) = (rig.target(kind, SIZE, Access::empty())?, rig.zone.create_window()?);
            let binding = target.binding(OFFSET, LEN, Access::REMOTE_WRITE | Access::REMOTE_READ)?;
            let remote = link.bind(&window, &binding, 0, PostFlags::empty())?;
            link.post_send(rig.zone.buffer_from(&remote.to_bytes())?, 1)?;
            bound(&link, &window, 0)?;
            link.sent(1)?;
            rig.meet()?;
            target.holds(&[vec![0; OFFSET], pattern(1, LEN), vec![0; 8]].concat())?;
        }
    }
    Ok(())
}

fn a_window_grants_only_its_range_and_rights(rig: &Rig) -> Outcome {
    let tries = [(Touch::Write, LEN as i64 - 7), (Touch::Write, -1), (Touch::Read, 0)];
    for (kind, (touch, offset)) in Kind::BOTH.into_iter().flat_map(|kind| tries.map(|try_| (kind, try_))) {
        let link = rig.connect()?;
        if rig.is_active() {
            Touch::Write.succeeds(rig, &link)?;
            touch.is_refused(rig, &link)?;
        } else {
            let Grant { target, remote, .. } = grant(rig, &link, kind, Access::REMOTE_WRITE)?;
            allow(rig, remote.at(LEN as u64 - 8))?;
            refuse(
                rig,
                &link,
                &target,
                RemoteMemory { address: remote.address.wrapping_add_signed(offset), ..remote },
            )?;
        }
    }
    Ok(())
}

/// The active side writes through a window before and after both sides have called `revoke`.
fn revoked_by(rig: &Rig, revoke: impl Fn(&Link, Option<&Grant>) -> Outcome) -> Outcome {
    for kind in Kind::BOTH {
        let link = rig.connect()?;
        if rig.is_active() {
            Touch::Write.succeeds(rig, &link)?;
            revoke(&link, None)?;
            Touch::Write.is_refused(rig, &link)?;
        } else {
            let grant = grant(rig, &link, kind, Access::REMOTE_WRITE)?;
            allow(rig, grant.remote)?;
            check_matches!(grant.target.free(), Err(Error::InUse(ObjectKind::Region)));
            revoke(&link, Some(&grant))?;
            refuse(rig, &link, &grant.target, grant.remote)?;
            if grant.window.bound().is_none() {
                grant.target.free()?;
            }
        }
    }
    Ok(())
}

fn an_unbind_revokes_the_key(rig: &Rig) -> Outcome {
    revoked_by(rig, |link, grant| {
        let Some(Grant { window, .. }) = grant else { return Ok(()) };
        link.unbind(window, 2, PostFlags::empty())?;
        check_eq!(window.bound(), None);
        bound(link, window, 2)
    })
}

fn a_new_bind_revokes_the_old_key(rig: &Rig) -> Outcome {
    revoked_by(rig, |link, grant| {
        let Some(Grant { target, window, remote }) = grant else { return Touch::Write.succeeds(rig, link) };
        let again = link.bind(window, &target.binding(OFFSET, LEN, Access::REMOTE_WRITE)?, 2, PostFlags::empty())?;
        check!(again.key != remote.key, "a new bind kept the old key");
        bound(link, window, 2)?;
        allow(rig, again)
    })
}

fn freeing_a_window_revokes_its_key(rig: &Rig) -> Outcome {
    revoked_by(rig, |_, grant| Ok(grant.map_or(Ok(()), |grant| grant.window.free())?))
}

fn a_send_can_revoke_the_key(rig: &Rig) -> Outcome {
    revoked_by(rig, |link, grant| {
        let Some(Grant { window, remote, .. }) = grant else {
            link.post(Work::SendWithInvalidate(rig.hear()?), rig.message(3, 64)?, 3, PostFlags::empty())?;
            return link.sent(3).map(drop);
        };
        rig.post_receives(link, 3..4)?;
        rig.tell(remote.key);
        let done = link.received(3)?;
        check_eq!((done.invalidated, window.bound()), (Some(remote.key), None));
        same_bytes(&done.buffers[0], &pattern(3, 64))
    })
}

fn a_bind_on_another_connection_revokes_the_old_key(rig: &Rig) -> Outcome {
    revoked_by(rig, |_, grant| {
        let other = rig.connect()?;
        let Some(Grant { target, window, .. }) = grant else { return Touch::Write.succeeds(rig, &other) };
        let again = other.bind(window, &target.binding(OFFSET, LEN, Access::REMOTE_WRITE)?, 2, PostFlags::empty())?;
        bound(&other, window, 2)?;
        allow(rig, again)
    })
}

fn a_binding_ends_with_its_connection_whatever_is_flushed(rig: &Rig) -> Outcome {
    let window = rig.zone.create_window()?;
    // Each `true` is a rebind, and each `false` an unbind.
    for changes in [&[][..], &[true], &[false], &[true, false, true, true]] {
        let ([link, _peer], mut regions) = (rig.loopback()?, Vec::new());
        let mut bind = |cookie| -> Outcome {
            let memory = rig.zone.expose(SIZE, Access::empty())?;
            let remote =
                link.bind(&window, &memory.binding(0, LEN, Access::REMOTE_READ)?, cookie, PostFlags::empty())?;
            check_eq!(window.bound(), Some((remote, Access::REMOTE_READ)));
            regions.push(memory);
            Ok(())
        };
        bind(0)?;
        bound(&link, &window, 0)?;
        // The peer posts no receive, so nothing behind this send completes.
        rig.post_sends(&link, 1..2)?;
        for (&binds, cookie) in changes.iter().zip(2..) {
            if binds { bind(cookie)? } else { link.unbind(&window, cookie, PostFlags::empty())? }
        }
        link.disconnect(Close::Abrupt)?;
        check_eq!(window.bound(), None);
        flushed(&link.requests, 1)?;
        for _ in changes {
            let event = next_event(&link.requests, "the end of a bind")?;
            check_matches!(event, Event::Bound(done) if done.result == Err(DtoStatus::Flushed));
        }
        check_eq!(window.bound(), None);
        regions.iter().try_for_each(Exposed::free)?;
    }
    Ok(())
}

fn a_bind_needs_a_connection_one_zone_and_a_range(rig: &Rig) -> Outcome {
    let ([link, _], other_zone) = (rig.loopback()?, rig.adapter.create_zone()?);
    let (ours, theirs) = (rig.zone.expose(SIZE, Access::empty())?, other_zone.expose(SIZE, Access::empty())?);
    let bind = |link: &Link, zone: &Zone, memory: &Exposed| {
        link.bind(&zone.create_window()?, &memory.binding(0, SIZE, Access::REMOTE_READ)?, 0, PostFlags::empty())
    };
    check_matches!(bind(&rig.link()?, &rig.zone, &ours), Err(Error::WrongState { .. }));
    check_matches!(bind(&link, &other_zone, &ours), Err(Error::Foreign(ObjectKind::Window)));
    check_matches!(bind(&link, &rig.zone, &theirs), Err(Error::Foreign(ObjectKind::Region)));
    check_matches!(ours.binding(1, SIZE, Access::REMOTE_READ), Err(Error::TooLarge { .. }));
    check_matches!(
        rig.heap(8, Access::empty())?.region.binding(0, 8, Access::REMOTE_WRITE),
        Err(Error::Invalid { .. })
    );
    stays_empty(&link.requests)
}
