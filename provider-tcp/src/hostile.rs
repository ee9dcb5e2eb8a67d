//! What must hold whatever bytes arrive, and however they are split. The property tests and the fuzz target run this.

use socket2::MaybeUninitSlice;
use soft::{CloseFrame, Down, Frame};

use crate::inbound::{Inbound, Source};
use crate::wire::{PIECE_LEN, Record};

const GUARD: u8 = 0xA5;
const GUARD_LEN: usize = 16;
/// Bounds what a fuzzer's input grows to.
const LONGEST_STREAM: usize = 3 << 20;

/// All that a stream says: its frames with what came of their payloads, and how it ends.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Story {
    pub frames: Vec<(Frame, Vec<u8>)>,
    pub close_frame: Option<CloseFrame>,
    pub is_nonsense: bool,
}

/// Checks the stream that `input` describes. Its first 8 bytes say how to split the rest, in which `0xff` and two more
/// bytes stand for that many bytes of filler, so that short inputs reach the ends of pieces.
pub fn check(input: &[u8]) {
    let Some((splits, mut script)) = input.split_first_chunk::<8>() else { return };
    let mut bytes = Vec::new();
    while bytes.len() < LONGEST_STREAM {
        script = match script {
            [0xff, low, high, rest @ ..] => {
                bytes.extend((0..=u16::from_le_bytes([*low, *high])).map(|index| (index % 251) as u8));
                rest
            }
            [byte, rest @ ..] => {
                bytes.push(*byte);
                rest
            }
            [] => break,
        };
    }
    let mut sizes = splits.iter().cycle().map(|split| usize::from(split & 15) << (split >> 4));
    check_stream(&bytes, || sizes.next().unwrap_or_default());
}

/// Checks that the parser agrees with a plain reading of `bytes`, whatever sizes of arrival and of memory it is given.
pub(crate) fn check_stream(bytes: &[u8], mut size: impl FnMut() -> usize) -> Story {
    let expected = read_plainly(bytes);
    let mut source = Trickle { bytes, next_len: 0 };
    let (mut inbound, mut story) = (Inbound::default(), Story::default());
    let mut owed = 0;
    let down = (0..).find_map(|step| {
        // Sizes of 0 must not stall it, nor sizes of 1 make a long stream slow.
        let mut size = || size().max(step / 16);
        source.next_len = size();
        if step % 5 == 0 {
            inbound.shrink();
        }
        let Some((_, payload)) = story.frames.last_mut().filter(|_| owed > 0) else {
            let frame = inbound.next(&mut source);
            for frame in frame.iter().flatten() {
                owed = frame.payload_len() as usize;
                story.frames.push((*frame, Vec::new()));
            }
            return frame.err();
        };
        let first = size().clamp(1, owed);
        let read = read_between_guards(&mut inbound, &mut source, [first, size().min(owed - first)]);
        for bytes in read.iter() {
            owed -= bytes.len();
            payload.extend(bytes);
        }
        read.err()
    });
    match down {
        Some(Down::Closed(close_frame)) => story.close_frame = Some(close_frame),
        other => story.is_nonsense = other != Some(Down::Gone),
    }
    assert!(story == expected, "the parser and the plain reading differ");
    story
}

fn read_between_guards(inbound: &mut Inbound, source: &mut Trickle<'_>, lens: [usize; 2]) -> Result<Vec<u8>, Down> {
    let mut places = lens.map(|len| vec![GUARD; len + 2 * GUARD_LEN]);
    let spans = places.iter_mut().zip(lens).map(|(place, len)| (place[GUARD_LEN..].as_mut_ptr(), len));
    // SAFETY: each span lies in its vector, and the caller keeps their sum between 1 and what is owed.
    let count = unsafe { inbound.read(source, spans, lens[0] + lens[1]) };
    let mut bytes = Vec::new();
    for (place, len) in places.iter().zip(lens) {
        let mut guards = place[..GUARD_LEN].iter().chain(&place[GUARD_LEN + len..]);
        assert!(guards.all(|byte| *byte == GUARD), "the parser wrote outside its place");
        bytes.extend(&place[GUARD_LEN..][..len]);
    }
    count.map(|count| bytes[..count].to_vec())
}

fn read_plainly(mut bytes: &[u8]) -> Story {
    let (mut story, mut owed) = (Story::default(), 0);
    loop {
        // Within a payload, no header is long.
        let visible = if owed > 0 { bytes.len().min(crate::wire::SHORT_LEN) } else { bytes.len() };
        let (record, len) = match Record::decode(&bytes[..visible]) {
            Ok(Some(found)) => found,
            Ok(None) if owed == 0 || visible < crate::wire::SHORT_LEN => return story,
            _ => return Story { is_nonsense: true, ..story },
        };
        match (record, owed) {
            (Record::Close(close_frame), _) => return Story { close_frame: Some(close_frame), ..story },
            (Record::Frame(frame), 0) => {
                owed = frame.payload_len() as usize;
                story.frames.push((frame, Vec::new()));
            }
            (Record::Ping | Record::Pong, 0) | (Record::More, 1..) => {}
            _ => return Story { is_nonsense: true, ..story },
        }
        let piece;
        (piece, bytes) = bytes[len..].split_at(owed.min(PIECE_LEN).min(bytes.len() - len));
        story.frames.last_mut().into_iter().for_each(|(_, payload)| payload.extend(piece));
        owed -= piece.len();
    }
}

/// Gives up to `next_len` bytes, and then nothing until that is set again.
struct Trickle<'a> {
    bytes: &'a [u8],
    next_len: usize,
}

// SAFETY: it writes each byte that it counts, in order.
unsafe impl Source for Trickle<'_> {
    fn receive(&mut self, into: &mut [MaybeUninitSlice<'_>]) -> Result<usize, Down> {
        if self.bytes.is_empty() {
            return Err(Down::Gone);
        }
        let places = into.iter_mut().flat_map(|slice| slice.iter_mut());
        let count =
            places.zip(self.bytes).take(self.next_len).map(|(place, byte)| *place.write(*byte)).fold(0, |n, _| n + 1);
        (self.bytes, self.next_len) = (&self.bytes[count..], self.next_len - count);
        Ok(count)
    }
}
