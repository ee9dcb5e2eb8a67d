//! Close frames, and peers that leave without one.

use std::time::{Duration, Instant};

use dat_core::{Close, ConnChange, DtoStatus, RemoteMemory};

use crate::rig::{CLOSE, MORE, PIECE_LEN, PING, PONG, Raw, Rig, SEND, Side, TIME_LIMIT, WRITE, long, short};

/// More than any socket buffers.
const HUGE: usize = 128 << 20;

/// A connection that is stuck in the middle of a message to a peer that does not read.
fn stuck(rig: &Rig) -> (Side, Raw) {
    let (side, raw) = rig.connect_raw();
    side.endpoint.post_send(rig.zone.buffer(HUGE).unwrap(), 0).unwrap();
    (side, raw)
}

/// Reads the pieces of the stuck message, and returns the record that follows them.
fn past_the_pieces(raw: &mut Raw) -> Vec<u8> {
    assert_eq!(raw.read(12), short(SEND, 0, HUGE as u32));
    loop {
        assert!(raw.read(PIECE_LEN).iter().all(|byte| *byte == 0));
        let header = raw.read(12);
        if header[0] != MORE {
            return header;
        }
    }
}

#[test]
fn a_close_frame_cuts_into_a_frame_although_input_is_unread() {
    let rig = Rig::new();
    let (side, mut raw) = stuck(&rig);
    side.endpoint.post_recv(rig.zone.buffer(8).unwrap(), 0).unwrap();
    raw.write(&short(SEND, 0, 0));
    assert_eq!(side.completion().result, Ok(()));
    side.endpoint.disconnect(Close::Abrupt).unwrap();

    raw.write(&vec![7; 16 << 20]);
    assert_eq!(past_the_pieces(&mut raw), short(CLOSE, 1, 0));
    raw.await_end();
}

#[test]
fn a_fault_reaches_a_peer_that_goes_on_writing() {
    let rig = Rig::new();
    let (side, mut raw) = stuck(&rig);
    raw.write(&[long(WRITE, HUGE as u32, RemoteMemory::default()), vec![7; 16 << 20]].concat());
    assert_eq!(side.change().change, ConnChange::Broken);
    assert_eq!(past_the_pieces(&mut raw)[..8], [CLOSE, 1, 0, 0, 0, 0, 0, 0]);
}

#[test]
fn a_close_frame_in_mid_frame_completes_what_it_acknowledges() {
    let rig = Rig::new();
    let (side, mut raw) = rig.connect_raw();
    side.endpoint.post_recv(rig.zone.buffer(4 * PIECE_LEN).unwrap(), 2).unwrap();
    (0..2).for_each(|cookie| side.endpoint.post_send(rig.zone.buffer(8).unwrap(), cookie).unwrap());
    raw.write(&[short(SEND, 0, 4 * PIECE_LEN as u32), vec![7; PIECE_LEN], short(CLOSE, 1, 0)].concat());
    let results = [(); 3].map(|()| side.completion()).map(|done| (done.cookie, done.result));
    assert_eq!(results, [(0, Ok(())), (1, Err(DtoStatus::Flushed)), (2, Err(DtoStatus::Flushed))]);
    assert_eq!(side.change().change, ConnChange::Disconnected);
}

#[test]
fn an_end_is_found_behind_a_message_that_has_no_receive() {
    let rig = Rig::new();
    let (side, mut raw) = rig.connect_raw();
    raw.write(&[short(SEND, 0, 60_000), vec![7; 60_000]].concat());
    drop(raw);
    assert_eq!(side.change().change, ConnChange::Disconnected);
}

#[test]
fn a_silent_peer_is_pinged_and_given_up() {
    const DEAD_PEER_TIME: Duration = Duration::from_millis(400);
    let rig = Rig::on("", DEAD_PEER_TIME);
    let start = Instant::now();
    let ((idle, mut raw), (sending, _deaf)) = (rig.connect_raw(), stuck(&rig));
    assert_eq!(raw.read(12), short(PING, 0, 0));
    assert_eq!(sending.completion().result, Err(DtoStatus::Transport));
    for event in [idle.change(), sending.change()] {
        assert!(event.change == ConnChange::Broken && event.cause.contains("400ms"), "{event:?}");
    }
    assert!(start.elapsed() >= DEAD_PEER_TIME / 2);
}

#[test]
fn a_ping_is_answered_with_no_call_from_the_consumer() {
    let rig = Rig::new();
    let (_side, mut raw) = rig.connect_raw();
    raw.write(&short(PING, 0, 0));
    assert_eq!(raw.read(12), short(PONG, 0, 0));
}

#[test]
fn a_living_peer_with_another_dead_peer_time_is_kept_although_it_takes_nothing() {
    let (hasty, patient) = (Rig::on("", Duration::from_secs(2)), Rig::on("", 100 * TIME_LIMIT));
    let (sender, receiver) = hasty.connect(&patient);
    sender.endpoint.post_send(hasty.zone.buffer(16 << 20).unwrap(), 0).unwrap();
    assert!(sender.queue.wait(Some(Duration::from_secs(3))).is_err());
    receiver.endpoint.post_recv(patient.zone.buffer(16 << 20).unwrap(), 0).unwrap();
    assert_eq!((receiver.completion().len, sender.completion().result), (16 << 20, Ok(())));
}

/// Rust programs ignore SIGPIPE, but C programs die of it.
#[cfg(unix)]
#[test]
fn writing_to_a_peer_that_has_gone_raises_no_signal() {
    use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
    static RAISED: AtomicBool = AtomicBool::new(false);
    extern "C" fn note(_: libc::c_int) {
        RAISED.store(true, SeqCst);
    }
    // SAFETY: the handler only stores to an atomic. The other tests' own sockets never raise the signal.
    unsafe { libc::signal(libc::SIGPIPE, note as extern "C" fn(_) as libc::sighandler_t) };
    let rig = Rig::new();
    for len in [8, 1 << 20].repeat(10) {
        let (side, raw) = rig.connect_raw();
        let buffers = [(); 4].map(|()| rig.zone.buffer(len).unwrap());
        // Polling keeps the progress thread from finding the end first.
        (0..64).for_each(|_| assert!(side.queue.try_next().unwrap().is_none()));
        drop(raw);
        buffers.into_iter().for_each(|buffer| side.endpoint.post_send(buffer, 0).unwrap());
        assert_eq!(side.change().change, ConnChange::Disconnected);
    }
    assert!(!RAISED.load(SeqCst));
}
