//! Every shape of batch, between every two kinds of memory.

use udapl::Access;
use udapl::bulk::{Agent, Batch, ErrorKind, Span, Strided};
use udapl::gpu::cuda;

use crate::program::{self, Context};
use crate::rig::{BOTH_RIGHTS, Buffer, Pair, Rig, pages, span};

crate::cases! {
    every_shape_moves_between_any_two_kinds_of_memory,
    one_batch_has_memories_and_loans_of_both_kinds,
    a_notification_comes_after_a_kernel_can_see_the_data,
    pages_of_a_gpus_pool_are_lent_for_one_request,
    each_kind_of_allocation_is_registered_in_place,
    the_programs_own_copies_have_ended_when_they_return,
    what_is_not_a_gpus_memory_is_refused;
    a_context_of_the_programs_is_used_and_no_other_made,
    staging_buffers_are_pinned,
}

fn every_shape_moves_between_any_two_kinds_of_memory(rig: &Rig) {
    let len = rig.scale(8 << 20);
    let strided =
        |len, count, local_stride, remote_stride| Strided { count, local_stride, remote_stride, ..span(3, 5, len) };
    let shapes = [
        vec![span(7, 9, 1)],
        vec![span(1, 2, len - 3)],
        pages(len, 4096),
        vec![strided(100, len / 400, 100, 300)],
        vec![strided(48, len / 400, 304, 48)],
        vec![strided(2000, len / 8000, 2048, 6000), span(len - 70_000, len - 70_001, 70_000)],
    ];
    let gpu = Some(rig.staged_gpu());
    for places in [(gpu, None), (None, gpu), (gpu, gpu), (Some(0), gpu)] {
        let pair = rig.pair(places, len);
        shapes.iter().for_each(|spans| rig.check_both_ways(&pair, spans));
    }
}

fn one_batch_has_memories_and_loans_of_both_kinds(rig: &Rig) {
    let places = [None, Some(0), Some(rig.staged_gpu())];
    let all = places.iter().flat_map(|own| places.map(|theirs| (*own, theirs)));
    let pairs: Vec<_> = all.map(|places| rig.pair(places, 16 << 10)).collect();
    for is_write in [true, false] {
        let mut builder = if is_write { Batch::writes() } else { Batch::reads() };
        for pair in &pairs {
            builder.add(&pair.own.memory, &pair.descriptor, [span(0, 0, 16 << 10)]).unwrap();
        }
        let sources = pairs.iter().map(|pair| if is_write { &pair.own } else { &pair.theirs }.scramble());
        let sources: Vec<_> = sources.collect();
        rig.run(&builder.build().unwrap());
        assert!(
            pairs.iter().zip(sources).all(|(pair, source)| pair.own.read() == source && pair.theirs.read() == source)
        );
    }
}

fn a_notification_comes_after_a_kernel_can_see_the_data(rig: &Rig) {
    let pair = rig.pair((None, Some(rig.staged_gpu())), 64 << 10);
    for round in 1..=20 {
        pair.own.fill(round);
        let transfer = rig.peer.run(&pair.whole(true).send(&[round]));
        assert_eq!(rig.borrower.notification().wait().unwrap(), Some(vec![round]));
        assert!(pair.theirs.is_all(round));
        transfer.wait().unwrap();
    }
}

fn pages_of_a_gpus_pool_are_lent_for_one_request(rig: &Rig) {
    let pair = rig.pair((None, Some(rig.staged_gpu())), 3 * 4096);
    let lent = rig.borrower.lend([(&pair.loan, 8192..12288), (&pair.loan, 0..4096)], BOTH_RIGHTS).unwrap();
    let source = pair.own.scramble();
    let batch = Batch::write(&pair.own.memory, &lent.descriptor(), [Span { local: 0, remote: 0, len: 8192 }]).unwrap();
    rig.run(&batch);
    assert!(pair.theirs.read() == [&source[4096..8192], &[0; 4096], &source[..4096]].concat());
    lent.revoke().unwrap();
    assert_eq!(rig.peer.run(&batch).wait().unwrap_err().kind(), ErrorKind::Stale);
}

/// Registers the middle of an allocation of the program's.
fn register(agent: &Agent, context: Context, kind: &str, len: usize) -> Buffer {
    // SAFETY: neither the memory nor its context is ever freed.
    let memory = unsafe {
        let bytes = cuda::find(context.allocate(kind, len + 10_000) + 5001, len).unwrap();
        agent.register_gpu(bytes, Access::LOCAL_WRITE, ())
    };
    Buffer::on(context, memory.unwrap())
}

pub fn pair_in(rig: &Rig, context: Context, kind: &str) -> Pair {
    let [own, theirs] = [&rig.agent, &rig.owner].map(|agent| register(agent, context, kind, 40_000));
    let loan = theirs.memory.lend(.., BOTH_RIGHTS).unwrap();
    Pair { own, descriptor: loan.descriptor(), loan, theirs }
}

fn each_kind_of_allocation_is_registered_in_place(rig: &Rig) {
    for kind in ["plain", "pooled", "managed"] {
        rig.check_both_ways(&pair_in(rig, Context::primary(0), kind), &pages(40_000, 4000));
    }
    assert_eq!(program::current_context(), 0);
}

fn the_programs_own_copies_have_ended_when_they_return(rig: &Rig) {
    for value in 1..20 {
        let (buffer, mut seen) = (Buffer::new(&rig.agent, Some(0), 5000), [0; 4000]);
        assert!(buffer.is_all(0));
        buffer.memory.copy_from(1000, &[value; 4000]).unwrap();
        assert!(buffer.read()[1000..] == [value; 4000]);
        buffer.memory.copy_to(1000, &mut seen).unwrap();
        assert!(seen == [value; 4000]);
    }
}

fn what_is_not_a_gpus_memory_is_refused(rig: &Rig) {
    let (buffer, host) = (Buffer::new(&rig.agent, Some(0), 4096), [0u8; 16]);
    for (address, len, cause) in [
        (host.as_ptr().addr(), 16, "not in the memory of a CUDA GPU"),
        (0, 1, "not in the memory of a CUDA GPU"),
        (buffer.address(), 1 << 44, "not all in one GPU's memory"),
        (buffer.address(), usize::MAX, "not all in one GPU's memory"),
    ] {
        // SAFETY: nothing is made from the result.
        assert!(unsafe { cuda::find(address, len) }.unwrap_err().to_string().contains(cause));
    }
    assert!(buffer.memory.slice(..).unwrap_err().to_string().contains("GPU"));
    assert!(rig.agent.allocate_cuda(1000, 1).unwrap_err().to_string().contains("there is no cuda:1000"));
    let too_much = rig.agent.allocate_cuda(0, 1 << 50).unwrap_err();
    assert_eq!(too_much.kind(), ErrorKind::Io(std::io::ErrorKind::OutOfMemory));
}

fn a_context_of_the_programs_is_used_and_no_other_made(rig: &Rig) {
    let had_primary = program::has_primary_context(program::NO_DMA_BUF);
    let pair = pair_in(rig, Context::create(program::NO_DMA_BUF), "plain");
    rig.check_both_ways(&pair, &pages(40_000, 4000));
    assert!(!had_primary && !program::has_primary_context(program::NO_DMA_BUF));
}

fn staging_buffers_are_pinned(rig: &Rig) {
    let gpu = rig.staged_gpu();
    let before = program::unpinned_copies(gpu);
    rig.check_both_ways(&rig.pair((Some(gpu), Some(gpu)), 1 << 16), &pages(1 << 16, 4096));
    assert_eq!((program::unpinned_copies(gpu), rig.staged()), (before, [2 << 16; 2]));
}
