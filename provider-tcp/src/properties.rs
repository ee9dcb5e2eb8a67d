//! Seeded tests of the two halves of the framing, together.

use std::io::IoSlice;

use fastrand::Rng;
use soft::{CloseFrame, Frame, Kind};

use crate::hostile::{Story, check, check_stream};
use crate::outbound::{Outbound, Sink};
use crate::wire::{PIECE_LEN, Record, SHORT_LEN};

/// Mostly near the sizes at which something changes.
fn size(random: &mut Rng) -> usize {
    match random.u8(..8) {
        0..3 => random.usize(..64),
        3 => 8 * 1024 - 32 + random.usize(..64),
        4..7 => random.usize(1..4) * (PIECE_LEN + SHORT_LEN) - 64 + random.usize(..128),
        _ => 1 << random.u8(..22),
    }
}

/// A socket with little room.
struct Narrow {
    bytes: Vec<u8>,
    random: Rng,
}

impl Sink for Narrow {
    fn send(&mut self, slices: &[IoSlice<'_>]) -> usize {
        let (before, room) = (self.bytes.len(), size(&mut self.random));
        for slice in slices {
            self.bytes.extend(&slice[..slice.len().min(before + room - self.bytes.len())]);
        }
        self.bytes.len() - before
    }
}

fn any_frame(random: &mut Rng) -> Frame {
    let kind = Kind::from_number(random.u8(1..=14)).unwrap();
    let short = Frame { ack: random.u32(..), ..Frame::new(kind, size(random) as u32) };
    let [address, operand, swap] = [(); 3].map(|()| random.u64(..));
    if kind.is_short() { short } else { Frame { key: random.u32(..), address, operand, swap, ..short } }
}

/// Offers a list of writes and responses, and returns those that were taken.
fn write_list(outbound: &mut Outbound, sink: &mut Narrow, random: &mut Rng) -> Vec<(Frame, Vec<u8>)> {
    let count = random.usize(..8);
    let any = |_| {
        let mut payload = vec![0; size(random).clamp(1, 2 * PIECE_LEN)];
        random.fill(&mut payload);
        (Frame::new([Kind::Write, Kind::Response][random.usize(..2)], payload.len() as u32), payload)
    };
    let mut list: Vec<_> = (0..count).map(any).collect();
    // SAFETY: each payload has its frame's length.
    let taken = unsafe { outbound.begin_list(sink, list.iter().map(|(frame, payload)| (*frame, payload.as_ptr()))) };
    list.truncate(taken);
    list
}

/// Writes frames for some steps, and then closes wherever that leaves it.
fn conversation(random: &mut Rng) -> (Vec<u8>, Story) {
    let (mut outbound, mut sink) = (Outbound::default(), Narrow { bytes: Vec::new(), random: random.fork() });
    let (mut story, mut rest) = (Story::default(), Vec::new());
    for _ in 0..random.usize(1..16) {
        if rest.is_empty() && random.u8(..4) == 0 {
            story.frames.extend(write_list(&mut outbound, &mut sink, random));
        }
        let frame = rest.is_empty().then(|| any_frame(random));
        if let Some(frame) = frame {
            rest.resize(frame.payload_len() as usize, 0);
            random.fill(&mut rest);
            if random.bool() && outbound.has_room() {
                outbound.append(&Record::Ping);
            }
        }
        let cut = size(random).min(rest.len());
        let (first, second) = rest.split_at_mut(cut);
        let parts = [first, second].into_iter().map(|part| (part.as_mut_ptr(), part.len()));
        // SAFETY: the parts are all of `rest`, which is what the payload has left.
        let taken = unsafe {
            match frame {
                Some(frame) => outbound.begin(&mut sink, &frame, parts),
                None => Some(outbound.resume(&mut sink, parts)),
            }
        };
        let Some(taken) = taken else {
            rest.clear();
            continue;
        };
        story.frames.extend(frame.map(|frame| (frame, Vec::new())));
        story.frames.last_mut().unwrap().1.extend(rest.drain(..taken));
    }
    let close_frame = CloseFrame::from_numbers(random.u32(..), random.u8(..4));
    outbound.append(&Record::Close(close_frame));
    while !outbound.push(&mut sink) {}
    (sink.bytes, Story { close_frame: Some(close_frame), ..story })
}

#[test]
fn what_was_taken_arrives_and_then_the_close_frame() {
    let mut interrupted = 0;
    for seed in 0..300 {
        let mut random = Rng::with_seed(seed);
        let (bytes, told) = conversation(&mut random);
        assert!(check_stream(&bytes, || size(&mut random)) == told, "seed {seed}");
        interrupted +=
            told.frames.iter().filter(|(frame, payload)| payload.len() < frame.payload_len() as usize).count();
    }
    assert!(interrupted >= 30, "only {interrupted} close frames came in mid-frame");
}

#[test]
fn a_damaged_stream_is_read_the_same_however_it_is_split() {
    let mut refused = 0;
    for seed in 0..300 {
        let mut random = Rng::with_seed(seed);
        let (mut bytes, _) = conversation(&mut random);
        let at = size(&mut random) % bytes.len();
        match random.u8(..3) {
            0 => bytes[at] ^= 1 << random.u8(..8),
            1 => drop(bytes.remove(at)),
            _ => bytes.truncate(at),
        }
        refused += usize::from(check_stream(&bytes, || size(&mut random)).is_nonsense);
    }
    assert!(refused >= 30, "only {refused} streams were nonsense");
}

#[test]
fn the_fuzz_targets_check_holds_on_plausible_input() {
    const WORDS: [&[u8]; 6] = [
        b"\x06\0\0\0\0\0\0\0\x01\0\x01\0\xff\xff\xff",
        b"\x80\0\0\0\0\0\0\0\0\0\0\0x",
        b"\x82\0\0\0\0\0\0\0\0\0\0\0",
        b"\x81\x01\0\0\0\0\0\0\0\0\0\0",
        b"\x08\0\0\0\0\0\0\0\0\0\0\0",
        b"\xff\x1b\0",
    ];
    for seed in 0..500 {
        let mut random = Rng::with_seed(seed);
        let mut input = random.u64(..).to_le_bytes().to_vec();
        (0..8).for_each(|_| input.extend(WORDS[random.usize(..WORDS.len())]));
        check(&input);
    }
}
