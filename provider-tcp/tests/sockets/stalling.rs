//! A peer that stops in the middle of a message.

use dat_core::EndpointConfig;

use crate::rig::{NOT_READY, PIECE_LEN, Rig, SEND, Side, handshake, short};

#[test]
fn a_stalled_message_gives_its_shared_receive_to_another_connection() {
    let (rig, other) = (Rig::new(), Rig::new());
    let shared = rig.zone.create_shared_recv_queue(1, 1).unwrap();
    let accept = || {
        let queue = rig.adapter.create_queue(8).unwrap();
        let mut config = EndpointConfig::new(&rig.zone, &queue);
        config.shared_recv = Some(shared.clone());
        let side = Side { endpoint: rig.adapter.create_endpoint(&config).unwrap(), queue };
        rig.request().accept(&side.endpoint, &[]).unwrap();
        side.change();
        side
    };
    let mut stalled = rig.knock();
    stalled.write(&handshake(1, rig.listener.qualifier()));
    let holder = accept();
    stalled.read(32);
    let (sender, receiver) = (other.dial(&rig), accept());
    sender.change();

    shared.post_recv(rig.zone.buffer(PIECE_LEN).unwrap(), 0).unwrap();
    stalled.write(&[short(SEND, 0, PIECE_LEN as u32), vec![1; 100]].concat());
    // Loopback has delivered those bytes by now, so this poll gives the receive to their message.
    assert!(holder.queue.try_next().unwrap().is_none());
    sender.endpoint.post_send(other.zone.buffer_from(b"alive").unwrap(), 0).unwrap();
    assert_eq!(receiver.completion().buffers[0][..], *b"alive");
    assert_eq!(stalled.read(12), short(NOT_READY, 0, 0));
}
